"""Where runs cross a target, and whether their evaluations were frequent and large enough to show it."""

import math
import statistics
from typing import Any, NamedTuple

from common.messages import Stop, warn
from sweeps.converge.verdict import Crossing
from sweeps.lib.results import Result, interval_radius

Reference = dict[str, Any]  # a reference file: format, metric, target, goal, benchmark, runs
Entry = dict[str, Any]  # one of its runs


class EvaluationSize(NamedTuple):
    used: int  # rows
    needed: int  # the rows that would bring the evaluation's noise under half the gain to the target


def measure(result: Result, reference: Reference) -> Entry:
    """A run's curve, and the samples at which it first reached the reference's target."""
    metric = reference["metric"]
    sign = -1 if reference["goal"] == "min" else 1
    records = result.records_with(metric)
    hit = next((record for record in records if sign * record[metric] >= sign * reference["target"]), None)
    if hit and not hit["step"]:
        raise Stop(
            f"{result.path} meets the target before any training ({metric} starts at {records[0][metric]:.4g}). "
            "Choose a harder --target."
        )
    last = hit or (records[-1] if records else {})
    return {
        "run": str(result.path),
        "batch": result.batch_samples,
        "samples": result.samples(hit) if hit else None,
        "evaluated_at": [result.samples(record) for record in records],
        "values": [record[metric] for record in records],
        "eval_rows": last.get("eval/count"),
        "eval_radius": interval_radius(last, metric) if f"{metric}_high" in last else None,
        "flags": result.flags,
    }


def crossing(entry: Entry) -> Crossing:
    reached = entry["samples"]
    short_of_target = [samples for samples in entry["evaluated_at"] if reached is None or samples < reached]
    return Crossing(max(short_of_target, default=0), reached)


def by_batch(entries: list[Entry]) -> dict[int, list[Entry]]:
    batches = sorted({entry["batch"] for entry in entries})
    return {batch: [entry for entry in entries if entry["batch"] == batch] for batch in batches}


def samples_by_batch(entries: list[Entry]) -> dict[int, list[float]]:
    return {batch: [entry["samples"] for entry in group] for batch, group in by_batch(entries).items()}


def differing_flags(entries: list[Entry], other: Entry) -> list[str]:
    """Describe each flag, apart from the seed, that one of `entries` sets differently from `other`."""
    differences = set()
    for entry in entries:
        for name, value in entry["flags"].items():
            other_value = other["flags"].get(name, value)
            if name != "seed" and other_value != value:
                differences.add(f"{name} {value} (not {other_value})")
    return sorted(differences)


def warn_about_schedule(entries: list[Entry], side: str, tolerated: float) -> None:
    """Warn if evaluations began too late or were too far apart. `side` is "reference" or "checked"."""
    crossings = [run for run in map(crossing, entries) if run.reached]
    if at_first_evaluation := sum(not run.before for run in crossings):
        warn(
            f"{at_first_evaluation} of {len(entries)} {side} runs cross the target at their first evaluation, so their "
            "samples show the evaluation schedule and not convergence. Evaluate earlier, or choose a harder target."
        )
    gaps = [(run.reached - run.before) / run.reached for run in crossings if run.before and run.reached]
    if gaps and statistics.median(gaps) >= 1 - 1 / tolerated - 1e-9:
        warn(
            f"The {side} runs' evaluations are {statistics.median(gaps):.0%} of the way to the target apart, coarser "
            f"than the {tolerated:g}x slowdown to be detected. Lower --eval-every."
        )


def evaluation_size(entries: list[Entry], reference: Reference) -> EvaluationSize | None:
    """The evaluation rows that the runs use and need, or None if their start or their noise is unknown."""
    entries = [entry for entry in entries if entry.get("eval_rows") and entry["values"]]
    if not entries:
        return None
    metric, target = reference["metric"], reference["target"]
    rows = min(entry["eval_rows"] for entry in entries)
    starts = [entry["values"][0] for entry in entries if entry["evaluated_at"][0] == 0]
    if "accuracy" in metric and 0.5 < target <= 1:
        starts = [max(0.5, start) for start in starts] or [0.5]  # a coin gets half of all pairs
    radii = [entry["eval_radius"] for entry in entries if entry["eval_radius"] is not None]
    is_proportion = ("accuracy" in metric or "pass@" in metric) and 0 < target < 1
    if not radii and is_proportion:
        radii = [1.96 * math.sqrt(target * (1 - target) / rows)]
    if not starts or not radii:
        return None
    gain = abs(target - statistics.fmean(starts))
    return EvaluationSize(used=rows, needed=math.ceil(rows * (2 * statistics.fmean(radii) / gain) ** 2))


def warn_about_rows(entries: list[Entry], reference: Reference) -> None:
    size = evaluation_size(entries, reference)
    if size and size.used < size.needed:
        warn(
            f"The evaluation set is too small for this target: noise on {size.used} rows can reach it. "
            f"Use {size.needed:,} rows or more."
        )
