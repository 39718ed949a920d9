"""Finds run directories and reads their curves, for the report and the convergence check."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from common import records
from common.files import digest, read_json
from common.messages import Stop, require
from common.records import earlier_releases

Record = dict[str, Any]  # one line of metrics.jsonl


@dataclass
class Result:
    """One run directory: its config.json and its metrics."""

    path: Path
    config: dict[str, Any]
    metrics: list[Record]
    _records_by_metric: dict[str, list[Record]] = field(default_factory=dict, repr=False)

    @property
    def finished(self) -> bool:
        """Whether the run's records say that it finished. A run still counts once its model has been moved away."""
        if "passed-checks" in self.config:
            return self.config["passed-checks"]
        if records.has_last_model(self.path, self.config):
            return True
        return earlier_releases.metrics_are_complete(self.config, self.metrics, records.last_step(self.config))

    def final(self, metric: str, lowest_reward: float = 0) -> Record | None:
        """The record of the last evaluation or step, if the run finished with an honest value of `metric` there."""
        with_metric = self.records_with(metric)
        if not self.finished or not with_metric:
            return None
        record = with_metric[-1]
        evaluations = self.evaluations if metric.startswith("eval/") else []
        if evaluations and evaluations[-1] != record:
            return None
        return None if records.hides_failures(record, metric, self.config, lowest_reward) else record

    def lacks_a_failure_reward(self, metric: str, lowest_reward: float) -> bool:
        """Whether the run finished with failed episodes that `metric` would hide."""
        candidates = self.evaluations if metric.startswith("eval/") else self.records_with(metric)
        if not self.finished or not candidates:
            return False
        return bool(records.hides_failures(candidates[-1], metric, self.config, lowest_reward))

    @property
    def versions(self) -> dict[str, str]:
        """Short hashes of what the flags do not show: the code that ran, and the content of the model and the data."""
        user_code = self.config.get("code-logic") or self.config.get("code")
        code = [user_code, self.config.get("common-code"), self.config.get("earlier-code")]
        return {"code version": digest(code)[:6], "input version": digest(self.config["inputs"])[:6]}

    @property
    def flags(self) -> dict[str, Any]:
        """The script, and the flags that can change the result."""
        return {"script": self.config["script"], **records.fixed_flags(self.config)}

    @cached_property
    def batch_samples(self) -> int:
        """Samples in a step: pairs, or for GRPO, completions."""
        return self.config.get("step-samples") or self.config["batch_size"] * self.config.get("group_size", 1)

    def samples(self, record: Record) -> int:
        """The samples that the run had trained on when it logged `record`."""
        return record.get("train/samples", record["step"] * self.batch_samples)

    def records_with(self, metric: str) -> list[Record]:
        """The records in which `metric` is a finite number."""
        if metric not in self._records_by_metric:
            numeric = (record for record in self.metrics if isinstance(record.get(metric), (int, float)))
            self._records_by_metric[metric] = [record for record in numeric if math.isfinite(record[metric])]
        return self._records_by_metric[metric]

    @property
    def evaluations(self) -> list[Record]:
        return self.records_with("eval/count")

    @cached_property
    def by_row(self) -> dict[str, Any]:
        """The content of evaluation.json if that describes the last evaluation in the log, and otherwise nothing."""
        path = self.path / "evaluation.json"
        if not path.is_file() or not self.evaluations:
            return {}
        evaluation = read_json(path)
        is_current = evaluation and evaluation.get("step") == self.evaluations[-1]["step"]
        return evaluation if is_current else {}


def interval_radius(record: Record, metric: str) -> float:
    """Half the width of the interval that was logged with `metric`, or 0 if there is none."""
    return (record.get(f"{metric}_high", 0) - record.get(f"{metric}_low", 0)) / 2


def find_results(paths: list[Path]) -> list[Result]:
    """Read the runs in `paths`. Each path is a run directory, or a folder with run directories anywhere below it."""
    require(paths, "Name at least one run directory, or a folder that holds some.")
    by_folder: dict[Path, Result] = {}
    for path in paths:
        for folder in _run_directories(path):
            config = records.read_config(folder)
            by_folder[folder.resolve()] = Result(folder, config, records.read_lines(folder / "metrics.jsonl"))
    results = list(by_folder.values())
    _fill_in_newer_flags([result.config for result in results])
    return results


def _run_directories(path: Path) -> list[Path]:
    markers = sorted(path.rglob("data_report.json")) or sorted(path.rglob("metrics.jsonl"))
    require(markers, f"There is no run directory in {path}. Check the path.")
    return [marker.parent for marker in markers]


def _fill_in_newer_flags(configs: list[dict[str, Any]]) -> None:
    """Give each config the flags that its script only gained later. Such a flag counts as its default."""
    defaults_by_script: dict[str, dict[str, Any]] = {}
    for config in configs:
        fixed = records.fixed_flags(config)
        defaults = {name: value for name, value in earlier_releases.flag_defaults(config).items() if name in fixed}
        defaults_by_script.setdefault(config["script"], {}).update(defaults)
    for config in configs:
        for name, default in defaults_by_script[config["script"]].items():
            config.setdefault(name, default)


def lowest_reward(results: list[Result], metric: str) -> float:
    """The lowest reward that any of the runs has logged in the split of `metric`, or 0."""
    split = metric.partition("/")[0]
    return min((records.lowest_reward(record, split) for result in results for record in result.metrics), default=0)


def has_metric(results: list[Result], metric: str) -> bool:
    """Whether any run logged `metric`, or left it out only because it would hide failures."""
    if metric == "eval/reward" and any(result.records_with("eval/min_reward") for result in results):
        return True
    return any(result.records_with(metric) for result in results)


def require_metric(results: list[Result], metric: str) -> None:
    if not has_metric(results, metric):
        logged = sorted({name for result in results for record in result.metrics for name in record} - {"step"})
        raise Stop(
            f"No run logged {metric}. Pass one of these as --metric: {', '.join(logged) or 'nothing was logged'}."
        )
