"""The statistics of the convergence check. docs/convergence.md explains the rules and measures their error rates."""

import math
import statistics
from dataclasses import dataclass
from typing import Literal, NamedTuple

from scipy.special import stdtrit

Outcome = Literal["pass", "regression", "unclear"]


class Crossing(NamedTuple):
    """A run was short of the target at `before` samples, and had reached it at `at`; None if it never did."""

    before: float
    at: float | None

    @property
    def estimate(self) -> float:
        return self.before if self.at is None else (self.before + self.at) / 2


@dataclass
class Verdict:
    outcome: Outcome
    reason: str
    ratio: tuple[float, float, float] | None = None  # checked samples / reference samples: low, estimate, high
    at_least: bool = False  # some runs never got there, so the ratio is only a lower bound


def judge(reference: list[tuple[float, list[Crossing]]], checked: list[Crossing], tolerated: float = 1.5) -> Verdict:
    """`reference` is one group of runs with weight 1, or two to interpolate between. All reached the target."""
    if any(len(runs) < 2 for _, runs in reference):
        return Verdict("unclear", "The reference has a single run, which shows no spread. Record it with 5 more seeds.")
    centre = sum(weight * statistics.fmean(_logs(runs)) for weight, runs in reference)
    reached = [run for run in checked if run.at is not None]
    # A run that stopped before the reference typically crosses says nothing. A later one gives a lower bound.
    counted = reached + [run for run in checked if run.at is None and run.before > math.exp(centre)]
    limit = math.exp(sum(weight * math.log(_far_beyond(runs, len(checked), tolerated)) for weight, runs in reference))
    unfinished = len(checked) - len(reached)
    go_on = f"{unfinished} run(s) stopped short of the target. Let them run past {limit:,.0f} samples."
    if bounds := [max(run.at or 0 for run in runs) for weight, runs in reference if weight and _only_bound(runs)]:
        known = (
            f"Every reference run reached the target at its first evaluation, so they give only a bound: they "
            f"converged within {max(bounds):,.0f} samples."
        )
        if late := sum(run.before > limit for run in checked):
            return Verdict("regression", f"{known} {late} run(s) were still short of it past {limit:,.0f}.")
        return Verdict("unclear", f"{known} To compare speeds, record it again with earlier evaluations.")
    if not counted:
        return Verdict("unclear", go_on)

    groups = [runs for _, runs in reference] + [reached]
    freedom = sum(len(runs) - 1 for runs in groups if runs)
    variance = sum(statistics.variance(_logs(runs)) * (len(runs) - 1) for runs in groups if runs[1:]) / freedom
    rounding = sum(weight**2 * _rounding(runs) for weight, runs in reference) + _rounding(reached)

    def radius(more_checked: int = 0, more_reference: int = 0) -> float:
        share = sum(weight**2 / (len(runs) + more_reference) for weight, runs in reference) + 1 / (
            len(counted) + more_checked
        )
        return float(stdtrit(freedom + more_checked + more_reference, 0.975)) * math.sqrt(variance * share + rounding)

    shift = statistics.fmean(_logs(counted)) - centre
    ratio = math.exp(shift - radius()), math.exp(shift), math.exp(shift + radius())

    def verdict(outcome: Outcome, reason: str) -> Verdict:
        return Verdict(outcome, reason, ratio, at_least=bool(unfinished))

    if late := sum(run.before > limit for run in checked):
        return verdict(
            "regression",
            f"{late} run(s) were still short of the target well beyond the reference, past {limit:,.0f} samples.",
        )
    if ratio[2] < tolerated and not unfinished:
        if ratio[2] < 1:
            return verdict("pass", "They are suspiciously fast: check for leaked evaluation rows, or a changed metric.")
        return verdict(
            "pass", f"They are {'slower, but' if ratio[0] > 1 else 'at worst'} less than {tolerated:g} times as slow."
        )
    if ratio[0] > 1:
        return verdict("regression", "They are slower than seeds and the evaluation schedule can explain.")
    if unfinished:
        return verdict("unclear", go_on)
    needed = max(shift, math.log(tolerated) - shift)  # a radius that would settle it one way or the other
    for both, most in ((0, 20), (1, 200)):
        if more := next((n for n in range(1, most + 1) if radius(n, both * n) < needed), None):
            return verdict("unclear", f"About {more} more seed(s){' here and in the reference' * both} would tell.")
    return verdict("unclear", "No number of seeds would tell at this evaluation schedule. Evaluate 4 times as often.")


def _only_bound(runs: list[Crossing]) -> bool:
    return not any(run.before for run in runs)


def _logs(runs: list[Crossing]) -> list[float]:
    return [math.log(run.estimate) for run in runs]


def _rounding(runs: list[Crossing]) -> float:
    """The variance of not knowing where, between two evaluations, runs crossed.

    When they cross at different evaluations, it is already part of their spread. When all cross at the same one, their
    spread is zero and this error is common to them all, so more seeds do not shrink it.
    """
    if len({run.at for run in runs}) != 1 or runs[0].at is None:
        return 0.0
    return ((runs[0].at - runs[0].before) / runs[0].estimate) ** 2 / 12


def _far_beyond(runs: list[Crossing], checked: int, tolerated: float) -> float:
    """Samples that one of `checked` healthy runs would pass about 1% of the time, within sensible bounds."""
    logs = [math.log(run.at or run.before) for run in runs]
    reach = float(stdtrit(len(runs) - 1, 1 - 0.01 / checked)) * statistics.stdev(logs) * math.sqrt(1 + 1 / len(runs))
    slowest = max(logs)
    return math.exp(max(slowest + math.log(tolerated), min(statistics.fmean(logs) + reach, slowest + math.log(3))))
