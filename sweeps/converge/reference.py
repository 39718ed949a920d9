"""The reference file: how many samples healthy runs needed to reach a target."""

import math
from pathlib import Path
from typing import Literal

from common.files import read_json, write_json
from common.messages import Stop, require, say, warn
from common.records import should_fall
from sweeps.converge import mlperf
from sweeps.converge.crossings import Reference, by_batch, crossing, warn_about_rows, warn_about_schedule
from sweeps.converge.verdict import TOLERATED

FORMAT = 1
_KEYS = {"format", "metric", "target", "goal", "benchmark", "runs"}


def new_reference(
    metric: str, target: float, goal: Literal["auto", "max", "min"], benchmark: str = mlperf.BENCHMARK
) -> Reference:
    """A reference that still lacks its runs."""
    require(math.isfinite(target), f"--target is {target}, but it must be a finite number.")
    direction = "min" if should_fall(metric, goal) else "max"
    return {"format": FORMAT, "metric": metric, "target": target, "goal": direction, "benchmark": benchmark}


def save_reference(path: Path, reference: Reference) -> None:
    """Summarise a reference, warn of its weaknesses, and write it."""
    for batch, entries in by_batch(reference["runs"]).items():
        samples = ", ".join(f"{entry['samples']:.0f}" for entry in entries)
        say(f"Batch size {batch}: {len(entries)} run(s) reach the target at {samples} samples")
        if len(entries) < 3:
            warn(
                f"Batch size {batch} has only {len(entries)} run(s), too few to show the spread between seeds. "
                "Six do well."
            )
    warn_about_schedule(reference["runs"], "reference", TOLERATED)
    warn_about_rows(reference["runs"], reference)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, reference)
    say(f"Wrote {path}")


def load_reference(path: Path) -> Reference:
    reference = read_json(path)
    require(
        isinstance(reference, dict) and reference.keys() >= _KEYS,
        f"{path} is not a reference file. Make one with `record`, or from MLPerf's points with `from-mlperf`.",
    )
    require(
        reference["format"] == FORMAT,
        f"{path} has format {reference['format']}, but this release reads {FORMAT}. Upgrade.",
    )
    try:
        if min(entry["samples"] * entry["batch"] * crossing(entry).estimate for entry in reference["runs"]) <= 0:
            raise ValueError("samples must be above 0")
    except (KeyError, TypeError, ValueError) as error:
        raise Stop(f"{path}: a run in it is damaged ({error!r}). Record the reference again.") from None
    return reference
