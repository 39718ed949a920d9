"""Whether the best setting leads the next by more than the noise of seeds and of evaluation rows."""

import math
import statistics
from typing import NamedTuple

import numpy as np
from scipy import stats

from sweeps.lib.results import interval_radius
from sweeps.report.ranking import Setting


class RowMean(NamedTuple):
    """A mean over evaluation rows, such as that of one setting's metric less another's."""

    mean: float
    radius: float  # of the 95% interval
    rows: int

    @property
    def is_zero_on_every_row(self) -> bool:
        return self.mean == 0 and self.radius == 0

    def __str__(self) -> str:
        return f"{self.mean:.3g} (95%: {self.mean - self.radius:.3g} to {self.mean + self.radius:.3g})"


def row_mean(values: np.ndarray) -> RowMean | None:
    """The mean of the finite values with Student's interval, or None if there are fewer than two."""
    values = values[np.isfinite(values)]
    rows = len(values)
    if rows < 2:
        return None
    radius = stats.t.ppf(0.975, rows - 1) * values.std(ddof=1) / math.sqrt(rows)
    return RowMean(values.mean(), radius, rows)


def paired_difference(settings: list[Setting], metric: str) -> RowMean | None:
    """The first setting less the second, with seeds averaged first. None unless both have values for the same rows."""
    if len(settings) < 2 or not settings[0].values or not settings[1].values:
        return None
    sides = [[result.by_row for result in setting.results if result.finished] for setting in settings[:2]]
    evaluations = sides[0] + sides[1]
    if not all(sides) or any(metric not in evaluation.get("values", ()) for evaluation in evaluations):
        return None
    if len({evaluation["rows"] for evaluation in evaluations}) > 1:
        return None
    first, second = (np.mean([evaluation["values"][metric] for evaluation in side], 0) for side in sides)  # (rows,)
    return row_mean(first - second)


def is_eval_only(setting: Setting) -> bool:
    """Whether the setting's runs only evaluated, so that no seed of training can have moved them."""
    return all(result.config.get("eval_only") for result in setting.results)


def verdict(settings: list[Setting], metric: str) -> str:
    """A sentence that says whether the best setting can be told from the next, and what noise that covers."""
    if len(settings) < 2 or not settings[1].values:
        return "There are not two finished settings to compare."
    best, second = settings[:2]
    gap = abs(best.mean - second.mean)
    difference = paired_difference(settings, metric)
    if is_eval_only(best) and is_eval_only(second):
        return _verdict_on_fixed_models(gap, difference)
    if min(len(best.values), len(second.values)) < 2:
        return _verdict_on_one_seed(difference)

    seed_noise = _welch_radius(best.values, second.values)
    # Seeds share their evaluation rows, so no number of seeds averages that noise away.
    row_noise = difference.radius if difference else max(_logged_radius(best, metric), _logged_radius(second, metric))
    noise = max(seed_noise, row_noise)
    if gap > noise:
        covered = "seeds and evaluation rows" if row_noise else "seeds, which leaves out that of the rows"
        return f"The best setting leads the next by {gap:.3g}, beyond the noise of {noise:.3g} (95%) from {covered}."
    if seed_noise >= row_noise:
        source, remedy = "seeds", "Run more seeds"
    else:
        source, remedy = "evaluation rows", "Evaluate on more rows"
    return (
        f"The best setting cannot be told from the next: it leads by {gap:.3g}, and the noise from {source} is "
        f"{noise:.3g} (95%). {remedy}."
    )


def _welch_radius(first: list[float], second: list[float]) -> float:
    """The radius of Welch's 95% interval for the difference of two means."""
    first_variance = statistics.variance(first) / len(first)
    second_variance = statistics.variance(second) / len(second)
    variance = first_variance + second_variance
    if not variance:
        return 0.0
    freedom = variance**2 / (first_variance**2 / (len(first) - 1) + second_variance**2 / (len(second) - 1))
    return stats.t.ppf(0.975, freedom) * math.sqrt(variance)


def _logged_radius(setting: Setting, metric: str) -> float:
    return statistics.fmean(interval_radius(record, metric) for record in setting.finals)


def _verdict_on_one_seed(difference: RowMean | None) -> str:
    sentence = "The best setting cannot be told from the next: one seed shows no spread"
    if difference:
        sentence += (
            f", and the paired difference of {difference} on {difference.rows:,} rows covers only the noise of the rows"
        )
    return f"{sentence}. Run more seeds."


def _verdict_on_fixed_models(gap: float, difference: RowMean | None) -> str:
    if not difference:
        return f"The best model leads the next by {gap:.3g}. This metric has no value by row, so its noise is unknown."
    if difference.is_zero_on_every_row:
        return f"The best two models tie on each of the {difference.rows:,} rows. Try another --metric, or more rows."
    evidence = f"the paired difference on {difference.rows:,} rows is {difference}"
    if abs(difference.mean) > difference.radius:
        return f"The best model leads the next beyond the noise of the rows: {evidence}."
    return (
        f"The best model cannot be told from the next within the noise of the rows: {evidence}. Evaluate on more rows."
    )
