"""Compares the checked runs of one batch size with a reference, and prints the verdict."""

import math

from common.messages import say
from sweeps.converge import mlperf
from sweeps.converge.crossings import (
    Entry,
    Reference,
    by_batch,
    crossing,
    differing_flags,
    evaluation_size,
    samples_by_batch,
    warn_about_rows,
    warn_about_schedule,
)
from sweeps.converge.drawing import describe
from sweeps.converge.verdict import Verdict, judge


def compare(reference: Reference, batch: int, checked: list[Entry], tolerated: float) -> Verdict:
    say(f"Batch size {batch}: {len(checked)} run(s), target {reference['metric']} {reference['target']:g}")
    verdict = _judge_at_batch(by_batch(reference["runs"]), batch, checked, tolerated)
    warn_about_schedule(checked, "checked", tolerated)
    warn_about_rows(checked, reference)
    if verdict.outcome == "pass":
        size = evaluation_size(checked, reference)
        if size and size.needed > 4 * size.used:
            verdict.outcome = "unclear"
            verdict.reason = (
                f"An untrained model could reach the target. {size.needed - size.used:,} more evaluation rows would "
                "tell."
            )
    say(describe(verdict, tolerated))
    say(_describe_mlperf_verdict(reference, batch, checked))
    return verdict


def _judge_at_batch(groups: dict[int, list[Entry]], batch: int, checked: list[Entry], tolerated: float) -> Verdict:
    """Judge by the reference's runs at `batch`, or else by those on either side of it. `groups` is by batch size."""
    if not min(groups) <= batch <= max(groups):
        reason = f"The reference covers batch sizes {min(groups)} to {max(groups)}. Record 6 seeds at {batch}."
        return Verdict("unclear", reason)
    lower = max(size for size in groups if size <= batch)
    upper = min(size for size in groups if size >= batch)
    if lower == upper:
        weights = {lower: 1.0}
    else:
        share = math.log(batch / lower) / math.log(upper / lower)
        weights = {upper: share, lower: 1 - share}

    weighted_runs = [(weight, [crossing(entry) for entry in groups[size]]) for size, weight in weights.items()]
    verdict = judge(weighted_runs, [crossing(entry) for entry in checked], tolerated)
    warn_about_schedule([entry for size in weights for entry in groups[size]], "reference", tolerated)
    if lower != upper:
        say(f"  The reference is interpolated between batch sizes {lower} and {upper}.")
    elif differing := differing_flags(checked, groups[batch][0]):
        say(f"  Flags that differ from the reference: {', '.join(differing)}")
    return verdict


def _describe_mlperf_verdict(reference: Reference, batch: int, checked: list[Entry]) -> str:
    samples = [entry["samples"] for entry in checked]
    passed, why = mlperf.verdict(reference["benchmark"], samples_by_batch(reference["runs"]), batch, samples)
    outcome = {None: "no verdict", True: "passed", False: "failed"}[passed]
    return f"  MLPerf's rule: {outcome} ({why})."
