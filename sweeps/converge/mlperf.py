"""MLPerf Training's reference convergence points (RCPs): their JSON, their result logs, and their verdict."""

import json
import math
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from scipy.special import stdtrit

from common.messages import Stop

BENCHMARK = "qwen35_397b_grpo"  # MLPerf's checker reads only the names of its own benchmarks
_RUNS = {
    "gpt3": 3,
    "llama31_405b": 3,
    "deepseekv3_671b": 3,
    BENCHMARK: 3,
    "maskrcnn": 5,
    "resnet": 5,
    "ssd": 5,
    "retinanet": 5,
}
_RUNS_ELSEWHERE = 10


class Point(NamedTuple):
    batch: int
    mean: float  # without the fastest and the slowest run
    deviation: float  # of all runs
    runs: int


def read_points(path: Path, content: dict[str, Any]) -> list[dict[str, Any]]:
    """The entries of an RCP file as {benchmark, batch, flags, samples}."""
    points = []
    for name, entry in content.items():
        try:
            samples = [float(value) for value in entry.get("Epochs to converge") or entry["samples to converge"]]
            if not 0 < min(samples) <= max(samples) < math.inf or int(entry["BS"]) < 1:
                raise ValueError("its numbers must be above 0")
            points.append(
                {
                    "benchmark": entry["Benchmark"],
                    "batch": int(entry["BS"]),
                    "flags": entry["Hyperparams"],
                    "samples": samples,
                }
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise Stop(
                f'{path}: "{name}" is not a reference convergence point ({error}). Each needs Benchmark, BS, '
                'Hyperparams and "Epochs to converge".'
            ) from None
    return points


def as_rcp_json(benchmark: str, samples: dict[int, list[float]], flags: dict[int, dict[str, Any]]) -> dict[str, Any]:
    return {
        f"{benchmark}_ref_{batch}": {
            "Benchmark": benchmark,
            "BS": batch,
            "Hyperparams": flags[batch],
            "Epochs to converge": values,
        }
        for batch, values in samples.items()
    }


def result_log(benchmark: str, batch: int, curve: list[tuple[int, float]], at: float | None) -> str:
    """One run as MLLOG lines, up to the evaluation that reached the target. It records no times."""
    events: list[tuple[str, str, Any, dict[str, Any]]] = [
        ("POINT_IN_TIME", "submission_benchmark", benchmark, {}),
        ("POINT_IN_TIME", "global_batch_size", batch, {}),
        ("INTERVAL_START", "run_start", None, {}),
    ]
    for samples, value in curve:
        if at is None or samples <= at:
            events.append(("POINT_IN_TIME", "eval_accuracy", value, {"samples_count": samples, "epoch_num": samples}))
    events.append(("INTERVAL_END", "run_stop", None, {"status": "aborted" if at is None else "success"}))
    lines = [
        {"namespace": "", "time_ms": 0, "event_type": kind, "key": key, "value": value, "metadata": more}
        for kind, key, value, more in events
    ]
    return "".join(f":::MLLOG {json.dumps(line)}\n" for line in lines)


def verdict(
    benchmark: str, reference: dict[int, list[float]], batch: int, checked: list[float | None]
) -> tuple[bool | None, str]:
    """What `rcp_checker` says, and why. None where it has no answer. It objects only to runs that are too fast."""
    if min(len(checked), *map(len, reference.values())) < 3:
        return None, "it needs three or more runs on each side"
    if benchmark in ("unet3d", "llama31_405b"):
        return None, f"{benchmark} has rules of its own"
    if checked.count(None) > 1:
        return False, "more than one run did not converge"
    submitted = _RUNS.get(benchmark, _RUNS_ELSEWHERE)
    points = [
        Point(size, _trimmed_mean(runs), statistics.pstdev(runs), len(runs) - 2)
        for size, runs in sorted(reference.items())
    ]
    points = _pruned(points)
    below, above = [p for p in points if p.batch <= batch], [p for p in points if p.batch >= batch]
    if not above:
        return False, f"it has no reference point at or above batch size {batch}"
    point, how = above[0], f"the point at batch size {above[0].batch}"
    if below and point.batch != batch:
        point = _between(below[-1], above[0], batch)._replace(runs=2 * submitted)
        how = f"a point interpolated between batch sizes {below[-1].batch} and {above[0].batch}"
    # The lowest mean that a one-sided t-test at 5% would not call faster than the reference.
    error = point.deviation * math.sqrt(1 / point.runs + 1 / (submitted - 2))
    floor = point.mean - (float(stdtrit(point.runs + submitted - 4, 0.95)) * error if error else 0)
    mean = _trimmed_mean([1e9 if samples is None else samples for samples in checked])
    return mean >= floor, f"the trimmed mean is {mean:,.0f} samples, and {how} allows any from {max(floor, 0):,.0f} up"


def _trimmed_mean(values: list[float]) -> float:
    return statistics.fmean(sorted(values)[1:-1])


def _between(low: Point, high: Point, batch: int) -> Point:
    share = (batch - low.batch) / (high.batch - low.batch)
    return Point(
        batch, low.mean + share * (high.mean - low.mean), low.deviation + share * (high.deviation - low.deviation), 0
    )


def _pruned(points: list[Point]) -> list[Point]:
    """Drop batch sizes below the fastest point, and points that are slower than the line between their neighbours."""
    kept, *rest = points[points.index(min(points, key=lambda point: point.mean)) :]
    result = [kept]
    for point, following in zip(rest, rest[1:], strict=False):
        if point.mean <= _between(result[-1], following, point.batch).mean:
            result.append(point)
    return result + rest[-1:]
