"""MLPerf Training's reference convergence points (RCPs): their JSON, their result logs, and their verdict."""

import json
import math
import statistics
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from scipy.special import stdtrit

from common.messages import Stop

BENCHMARK = "qwen35_397b_grpo"  # MLPerf's checker reads only the names of its own benchmarks
_SUBMITTED_RUNS = {
    "gpt3": 3,
    "llama31_405b": 3,
    "deepseekv3_671b": 3,
    BENCHMARK: 3,
    "maskrcnn": 5,
    "resnet": 5,
    "ssd": 5,
    "retinanet": 5,
}
_DEFAULT_SUBMITTED_RUNS = 10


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


def result_log(benchmark: str, batch: int, curve: list[tuple[int, float]], reached: float | None) -> str:
    """One run as MLLOG lines, up to the evaluation that reached the target. It records no times."""
    events: list[tuple[str, str, Any, dict[str, Any]]] = [
        ("POINT_IN_TIME", "submission_benchmark", benchmark, {}),
        ("POINT_IN_TIME", "global_batch_size", batch, {}),
        ("INTERVAL_START", "run_start", None, {}),
    ]
    for samples, value in curve:
        if reached is None or samples <= reached:
            events.append(("POINT_IN_TIME", "eval_accuracy", value, {"samples_count": samples, "epoch_num": samples}))
    events.append(("INTERVAL_END", "run_stop", None, {"status": "aborted" if reached is None else "success"}))
    lines = [
        {"namespace": "", "time_ms": 0, "event_type": kind, "key": key, "value": value, "metadata": metadata}
        for kind, key, value, metadata in events
    ]
    return "".join(f":::MLLOG {json.dumps(line)}\n" for line in lines)


def verdict(
    benchmark: str, reference: dict[int, list[float]], batch: int, checked: list[float | None]
) -> tuple[bool | None, str]:
    """Whether `rcp_checker` passes the runs, or None where it has no answer, and why.

    The checker objects only to runs that are too fast.
    """
    if min(len(checked), *map(len, reference.values())) < 3:
        return None, "it needs three or more runs on each side"
    if benchmark in ("unet3d", "llama31_405b"):
        return None, f"{benchmark} has rules of its own"
    if checked.count(None) > 1:
        return False, "more than one run did not converge"
    submitted = _SUBMITTED_RUNS.get(benchmark, _DEFAULT_SUBMITTED_RUNS)
    points = [
        Point(size, _trimmed_mean(runs), statistics.pstdev(runs), len(runs) - 2)
        for size, runs in sorted(reference.items())
    ]
    points = _pruned(points)
    below = [point for point in points if point.batch <= batch]
    above = [point for point in points if point.batch >= batch]
    if not above:
        return False, f"it has no reference point at or above batch size {batch}"
    if below and above[0].batch != batch:
        point = _interpolate(below[-1], above[0], batch)._replace(runs=2 * submitted)
        origin = f"a point interpolated between batch sizes {below[-1].batch} and {above[0].batch}"
    else:
        point = above[0]
        origin = f"the point at batch size {point.batch}"
    floor = _lowest_allowed_mean(point, submitted)
    mean = _trimmed_mean([1e9 if samples is None else samples for samples in checked])
    why = f"the trimmed mean is {mean:,.0f} samples, and {origin} allows any from {max(floor, 0):,.0f} up"
    return mean >= floor, why


def _lowest_allowed_mean(point: Point, submitted: int) -> float:
    """The lowest mean of `submitted` runs that a one-sided t-test at 5% would not call faster than `point`."""
    error = point.deviation * math.sqrt(1 / point.runs + 1 / (submitted - 2))
    if not error:
        return point.mean
    return point.mean - float(stdtrit(point.runs + submitted - 4, 0.95)) * error


def _trimmed_mean(values: list[float]) -> float:
    return statistics.fmean(sorted(values)[1:-1])


def _interpolate(low: Point, high: Point, batch: int) -> Point:
    share = (batch - low.batch) / (high.batch - low.batch)
    mean = low.mean + share * (high.mean - low.mean)
    deviation = low.deviation + share * (high.deviation - low.deviation)
    return Point(batch, mean, deviation, runs=0)


def _pruned(points: list[Point]) -> list[Point]:
    """Drop batch sizes below the fastest point, and points that are slower than the line between their neighbours."""
    fastest = min(points, key=lambda point: point.mean)
    larger = points[points.index(fastest) + 1 :]
    kept = [fastest]
    for point, following in pairwise(larger):
        if point.mean <= _interpolate(kept[-1], following, point.batch).mean:
            kept.append(point)
    if larger:
        kept.append(larger[-1])
    return kept
