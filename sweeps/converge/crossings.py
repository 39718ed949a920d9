"""Where runs cross a target, and whether their evaluations were frequent and large enough to show it."""

import math
import statistics
from typing import Any

from common.messages import require, warn
from sweeps.converge.verdict import Crossing
from sweeps.results import Result

Reference = dict[str, Any]  # a reference file: format, metric, target, goal, benchmark, runs
Entry = dict[str, Any]  # one of its runs


def measure(result: Result, reference: Reference) -> Entry:
    metric, sign = reference["metric"], -1 if reference["goal"] == "min" else 1
    records = result.having(metric)
    hit = next((record for record in records if sign * record[metric] >= sign * reference["target"]), None)
    require(
        hit is None or hit["step"],
        f"{result.path} meets the target before any training ({metric} starts at "
        f"{records[0][metric] if records else 0:.4g}). "
        "Choose a harder --target.",
    )
    last = hit or (records[-1] if records else {})
    return {
        "run": str(result.path),
        "batch": result.batch_samples,
        "samples": result.samples(hit) if hit else None,
        "evaluated_at": [result.samples(record) for record in records],
        "values": [record[metric] for record in records],
        "eval_rows": last.get("eval/count"),
        "eval_radius": (last[f"{metric}_high"] - last[f"{metric}_low"]) / 2 if f"{metric}_high" in last else None,
        "flags": result.flags,
    }


def crossing(entry: Entry) -> Crossing:
    at = entry["samples"]
    return Crossing(max((samples for samples in entry["evaluated_at"] if at is None or samples < at), default=0), at)


def by_batch(entries: list[Entry]) -> dict[int, list[Entry]]:
    return {
        batch: [entry for entry in entries if entry["batch"] == batch]
        for batch in sorted({e["batch"] for e in entries})
    }


def warn_about_schedule(entries: list[Entry], whose: str, tolerated: float) -> None:
    reached = [run for run in map(crossing, entries) if run.at]
    if first := sum(not run.before for run in reached):
        warn(
            f"{first} of {len(entries)} {whose} runs cross the target at their first evaluation, so their samples show "
            "the evaluation schedule and not convergence. Evaluate earlier, or choose a harder target."
        )
    gaps = [(run.at - run.before) / run.at for run in reached if run.before and run.at]
    if gaps and statistics.median(gaps) >= 1 - 1 / tolerated - 1e-9:
        warn(
            f"The {whose} runs' evaluations are {statistics.median(gaps):.0%} of the way to the target apart, coarser "
            f"than the {tolerated:g}x slowdown to be detected. Lower --eval-every."
        )


def rows_needed(entries: list[Entry], reference: Reference) -> tuple[int, int] | None:
    """The evaluation rows in use, and how many would bring their noise under half the gain to the target."""
    entries = [entry for entry in entries if entry.get("eval_rows") and entry["values"]]
    if not entries:
        return None
    metric, target, rows = reference["metric"], reference["target"], min(entry["eval_rows"] for entry in entries)
    starts = [entry["values"][0] for entry in entries if entry["evaluated_at"][0] == 0]
    if "accuracy" in metric and 0.5 < target <= 1:
        starts = [max(0.5, start) for start in starts] or [0.5]  # a coin gets half of all pairs
    radii = [entry["eval_radius"] for entry in entries if entry["eval_radius"] is not None]
    if not radii and ("accuracy" in metric or "pass@" in metric) and 0 < target < 1:
        radii = [1.96 * math.sqrt(target * (1 - target) / rows)]
    if not starts or not radii:
        return None
    return rows, math.ceil(rows * (2 * statistics.fmean(radii) / abs(target - statistics.fmean(starts))) ** 2)


def warn_about_rows(entries: list[Entry], reference: Reference) -> None:
    if (rows := rows_needed(entries, reference)) and rows[0] < rows[1]:
        warn(
            f"The evaluation set is too small for this target: noise on {rows[0]} rows can reach it. "
            f"Use {rows[1]:,} rows or more."
        )
