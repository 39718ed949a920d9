"""Groups runs that differ only in their seed, and orders those groups by a metric."""

import math
import re
import statistics
from dataclasses import dataclass
from typing import Any

from common.files import digest
from common.messages import Stop
from sweeps.lib.results import Record, Result, has_metric, lowest_reward
from sweeps.report.scales import task_reward

_USUAL_METRICS = ("eval/accuracy", "eval/reward", "eval/loss", "train/reward", "train/loss")  # the first is preferred


@dataclass
class Setting:
    """Runs that differ only in their seed."""

    flags: dict[str, Any]  # the flags in which it differs from other settings
    results: list[Result]
    finals: list[Record]  # each finished run's last record with the metric
    values: list[float]  # the metric in each of `finals`

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values) if self.values else math.nan


def rank(results: list[Result], metric: str, falls: bool) -> list[Setting]:
    """The settings of `results`, best first. Those without a value of `metric` come last."""
    columns = _distinguishing_columns(results)
    lowest = lowest_reward(results, metric)
    settings = []
    for group in _group_by(results, columns):
        finals = _final_records(group, metric, lowest)
        flags = dict(zip(columns, _column_values(group[0], columns), strict=True))
        settings.append(Setting(flags, group, finals, [record[metric] for record in finals]))
    ranked = [setting for setting in settings if setting.values]
    ranked.sort(key=lambda setting: setting.mean, reverse=not falls)
    return ranked + [setting for setting in settings if not setting.values]


def _distinguishing_columns(results: list[Result]) -> list[str]:
    """The flags in which the runs differ, and any version that separates runs which the flags alone would average."""
    names = dict.fromkeys(name for result in results for name in result.flags)
    columns = []
    for name in names:
        if name != "seed" and len({digest(result.flags.get(name)) for result in results}) > 1:
            columns.append(name)
    for name in results[0].versions:
        versions_by_group = ({result.versions[name] for result in group} for group in _group_by(results, columns))
        if any(len(versions) > 1 for versions in versions_by_group):
            columns.append(name)
    return columns


def _column_values(result: Result, columns: list[str]) -> list[Any]:
    values = result.flags | result.versions
    return [values.get(name) for name in columns]


def _group_by(results: list[Result], columns: list[str]) -> list[list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(digest(_column_values(result, columns)), []).append(result)
    return list(groups.values())


def _final_records(group: list[Result], metric: str, lowest: float) -> list[Record]:
    """The final record of each finished seed. If one hides failures there are none, since the rest would flatter it."""
    if any(result.lacks_a_failure_reward(metric, lowest) for result in group):
        return []
    finals = (result.final(metric, lowest) for result in group)
    return [record for record in finals if record]


def default_metric(results: list[Result], is_weighted_alike: bool) -> str:
    """The metric to rank by when none is named. Total rewards compare only if all runs weight their parts alike."""
    if not is_weighted_alike:
        return _shared_reward(results)
    return next((name for name in _USUAL_METRICS if has_metric(results, name)), "train/loss")


def _shared_reward(results: list[Result]) -> str:
    """A reward that all runs logged. Evaluation goes before training, and then the task's reward and `math` first."""
    started = [result for result in results if result.metrics]
    logged: dict[str, Any] = {}
    for result in started:
        for record in result.metrics[:2]:
            logged |= record
    has_one_task = len({task_reward(result) for result in results}) == 1
    for split in ("eval", "train"):
        candidates = [name for name in logged if re.fullmatch(f"{split}/reward/[^/]+", name)]
        candidates.sort(key=lambda name: not name.endswith("/math"))
        if has_one_task:
            candidates.insert(0, f"{split}/task_reward")
        for name in candidates:
            if all(result.records_with(name) for result in started):
                return name
    raise Stop("These runs have no reward in common, and their totals do not compare. Choose a --metric.")
