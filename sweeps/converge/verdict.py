"""The statistics of the convergence check. docs/convergence.md explains the rules and measures their error rates."""

import math
import statistics
from dataclasses import dataclass
from typing import Literal, NamedTuple

from scipy.special import stdtrit

TOLERATED = 1.5  # the slowdown that a pass rules out, by default

Outcome = Literal["pass", "regression", "unclear"]


class Crossing(NamedTuple):
    """The samples at the two evaluations between which a run crossed the target."""

    before: float  # at the last evaluation that was short of the target
    reached: float | None  # None if the run never got there

    @property
    def estimate(self) -> float:
        return self.before if self.reached is None else (self.before + self.reached) / 2


WeightedRuns = list[tuple[float, list[Crossing]]]  # one group of runs with weight 1, or two to interpolate between


@dataclass
class Verdict:
    outcome: Outcome
    reason: str
    ratio: tuple[float, float, float] | None = None  # checked samples / reference samples: low, estimate, high
    at_least: bool = False  # some runs never got there, so the ratio is only a lower bound


class _Interval:
    """The 95% interval of the logarithm of (checked samples / reference samples), from a pooled variance.

    `reached` are the checked runs that reached the target, and `counted` is the number that enter the mean.
    """

    def __init__(self, reference: WeightedRuns, reached: list[Crossing], counted: int) -> None:
        self._reference = reference
        self._counted = counted
        groups = [runs for _, runs in reference] + [reached]
        self._freedom = sum(len(runs) - 1 for runs in groups if runs)
        squares = sum(statistics.variance(_logs(runs)) * (len(runs) - 1) for runs in groups if len(runs) > 1)
        self._variance = squares / self._freedom
        self._rounding = sum(weight**2 * _rounding(runs) for weight, runs in reference) + _rounding(reached)

    def radius(self, more_checked: int = 0, more_reference: int = 0) -> float:
        """The interval's radius now, or as it would be with more seeds."""
        reference_share = sum(weight**2 / (len(runs) + more_reference) for weight, runs in self._reference)
        share = reference_share + 1 / (self._counted + more_checked)
        quantile = float(stdtrit(self._freedom + more_checked + more_reference, 0.975))
        return quantile * math.sqrt(self._variance * share + self._rounding)


def judge(reference: WeightedRuns, checked: list[Crossing], tolerated: float = TOLERATED) -> Verdict:
    """Decide whether the `checked` runs are slower than the reference's, all of which reached the target."""
    if any(len(runs) < 2 for _, runs in reference):
        return Verdict("unclear", "The reference has a single run, which shows no spread. Record it with 5 more seeds.")
    log_limit = sum(weight * math.log(_far_beyond(runs, len(checked), tolerated)) for weight, runs in reference)
    limit = math.exp(log_limit)
    late = sum(run.before > limit for run in checked)
    if bound := _upper_bound_only(reference):
        return _judge_by_bound(bound, late, limit)

    centre = sum(weight * statistics.fmean(_logs(runs)) for weight, runs in reference)
    reached = [run for run in checked if run.reached is not None]
    unfinished = [run for run in checked if run.reached is None]
    # A run that stopped before the reference typically crosses says nothing. A later one gives a lower bound.
    counted = reached + [run for run in unfinished if run.before > math.exp(centre)]
    train_longer = f"{len(unfinished)} run(s) stopped short of the target. Let them run past {limit:,.0f} samples."
    if not counted:
        return Verdict("unclear", train_longer)

    interval = _Interval(reference, reached, len(counted))
    shift = statistics.fmean(_logs(counted)) - centre
    low = math.exp(shift - interval.radius())
    high = math.exp(shift + interval.radius())

    outcome: Outcome
    if late:
        outcome = "regression"
        reason = f"{late} run(s) were still short of the target well beyond the reference, past {limit:,.0f} samples."
    elif high < tolerated and not unfinished:
        outcome = "pass"
        reason = _reason_for_pass(low, high, tolerated)
    elif low > 1:
        outcome = "regression"
        reason = "They are slower than seeds and the evaluation schedule can explain."
    else:
        outcome = "unclear"
        reason = train_longer if unfinished else _what_would_tell(interval, shift, tolerated)
    return Verdict(outcome, reason, (low, math.exp(shift), high), at_least=bool(unfinished))


def _upper_bound_only(reference: WeightedRuns) -> float | None:
    """If a group's runs all crossed at their first evaluation, the samples within which they did. Otherwise None."""
    bounds = []
    for weight, runs in reference:
        if weight and not any(run.before for run in runs):
            bounds.append(max(run.reached or 0 for run in runs))
    return max(bounds, default=None)


def _judge_by_bound(bound: float, late: int, limit: float) -> Verdict:
    """The verdict if the reference gives only a bound. `late` checked runs were short of the target past `limit`."""
    known = (
        "At one batch size, every reference run reached the target at its first evaluation. That gives only a bound: "
        f"they converged within {bound:,.0f} samples."
    )
    if late:
        return Verdict("regression", f"{known} {late} run(s) were still short of it past {limit:,.0f}.")
    return Verdict("unclear", f"{known} To compare speeds, record it again with earlier evaluations.")


def _reason_for_pass(low: float, high: float, tolerated: float) -> str:
    if high < 1:
        return "They are suspiciously fast: check for leaked evaluation rows, or a changed metric."
    if low > 1:
        return f"They are slower, but less than {tolerated:g} times as slow."
    return f"Any slowdown is below {tolerated:g}x."


def _what_would_tell(interval: _Interval, shift: float, tolerated: float) -> str:
    """Advice on how to narrow the interval until it settles the verdict one way or the other."""
    decisive_radius = max(shift, math.log(tolerated) - shift)
    for seeds in range(1, 21):
        if interval.radius(more_checked=seeds) < decisive_radius:
            return f"About {seeds} more seed(s) would tell."
    for seeds in range(1, 201):
        if interval.radius(more_checked=seeds, more_reference=seeds) < decisive_radius:
            return f"About {seeds} more seed(s) here and in the reference would tell."
    return "No number of seeds would tell at this evaluation schedule. Evaluate 4 times as often."


def _logs(runs: list[Crossing]) -> list[float]:
    return [math.log(run.estimate) for run in runs]


def _rounding(runs: list[Crossing]) -> float:
    """The variance of not knowing where, between two evaluations, runs crossed.

    When they cross at different evaluations, it is already part of their spread. When all cross at the same one, their
    spread is zero and this error is common to them all, so more seeds do not shrink it.
    """
    if len({run.reached for run in runs}) != 1 or runs[0].reached is None:
        return 0.0
    return ((runs[0].reached - runs[0].before) / runs[0].estimate) ** 2 / 12


def _far_beyond(runs: list[Crossing], checked: int, tolerated: float) -> float:
    """The samples that one of `checked` healthy runs would exceed about 1% of the time.

    The result is at most 3 times the samples of the slowest of `runs`, but at least `tolerated` times.
    """
    logs = [math.log(run.reached or run.before) for run in runs]
    quantile = float(stdtrit(len(runs) - 1, 1 - 0.01 / checked))
    predicted = statistics.fmean(logs) + quantile * statistics.stdev(logs) * math.sqrt(1 + 1 / len(runs))
    slowest = max(logs)
    return math.exp(max(slowest + math.log(tolerated), min(predicted, slowest + math.log(3))))
