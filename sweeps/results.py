"""Finds run directories and reads their curves, for the report and the convergence check."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from common import records
from common.files import digest, read_json
from common.messages import Stop, require


@dataclass
class Result:
    path: Path
    config: dict[str, Any]
    metrics: list[dict[str, Any]]
    _having: dict[str, list[dict[str, Any]]] = field(default_factory=dict, repr=False)

    @property
    def finished(self) -> bool:
        """By the log, so that a run still counts once its model has been moved away."""
        first, last = (self.metrics[0], self.metrics[-1]) if self.metrics else ({}, {"step": -1})
        evaluated = "eval/count" in last or "eval/count" not in first
        return records.has_last_model(self.path, self.config) or (
            last["step"] >= records.last_step(self.config) and evaluated
        )

    @property
    def versions(self) -> dict[str, str]:
        """Short hashes of what the flags do not show: the code that ran, and the content of the model and the data."""
        own = self.config.get("code-logic") or self.config.get("code")
        code = [own, self.config.get("common-code"), self.config.get("earlier-code")]
        return {"code version": digest(code)[:6], "input version": digest(self.config["inputs"])[:6]}

    @property
    def flags(self) -> dict[str, Any]:
        """Those that can change the result, and the script."""
        return {"script": self.config["script"], **records.fixed_flags(self.config)}

    @cached_property
    def batch_samples(self) -> int:
        """Samples in a step: pairs, or for GRPO, completions."""
        return self.config.get("step-samples") or self.config["batch_size"] * self.config.get("group_size", 1)

    def samples(self, record: dict[str, Any]) -> int:
        return record.get("train/samples", record["step"] * self.batch_samples)

    def having(self, metric: str) -> list[dict[str, Any]]:
        if metric not in self._having:
            found = (record for record in self.metrics if isinstance(record.get(metric), (int, float)))
            self._having[metric] = [record for record in found if math.isfinite(record[metric])]
        return self._having[metric]

    @cached_property
    def by_row(self) -> dict[str, Any]:
        """evaluation.json, if it is of the last evaluation in the log."""
        path, last = self.path / "evaluation.json", self.having("eval/count")[-1:]
        found = read_json(path) if path.is_file() and last else {}
        return found if found and found.get("step") == last[0]["step"] else {}


def find_results(paths: list[Path]) -> list[Result]:
    """Each path is a run directory, or a folder with run directories anywhere below it."""
    require(paths, "Name at least one run directory, or a folder that holds some.")
    found: dict[Path, Result] = {}
    for path in paths:
        folders = [report.parent for report in sorted(path.rglob("data_report.json"))]
        folders = folders or [log.parent for log in sorted(path.rglob("metrics.jsonl"))]
        require(folders, f"There is no run directory in {path}. Check the path.")
        for folder in folders:
            found[folder.resolve()] = Result(
                folder, records.read_config(folder), records.read_lines(folder / "metrics.jsonl")
            )
    defaults: dict[str, dict[str, Any]] = {}  # by script. A flag that did not exist yet counts as its default
    for config in (result.config for result in found.values()):
        fixed = records.fixed_flags(config)
        known = {name: value for name, value in config.get("flag-defaults", {}).items() if name in fixed}
        defaults.setdefault(config["script"], {}).update(known)
    for config in (result.config for result in found.values()):
        config |= defaults[config["script"]] | config
    return list(found.values())


def require_metric(results: list[Result], metric: str) -> None:
    if not any(result.having(metric) for result in results):
        logged = sorted({name for result in results for record in result.metrics for name in record} - {"step"})
        raise Stop(
            f"No run logged {metric}. Pass one of these as --metric: {', '.join(logged) or 'nothing was logged'}."
        )
