"""What a run makes of its evaluations: each row's result, the goals of --stop-at and --keep-best, and export notes."""

import math
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from common import records
from common.data import Chat, Rows
from common.failure import StopTogether
from common.files import digest, read_json
from common.hub import EXPORT_NOTE, ModelSource, export_of, is_checkpoint
from common.messages import Stop, require, shorten, warn_once
from common.records import Config, Record, earlier_releases

_WORST_PAIRS = 20
_CHARACTERS_OF_A_TEXT = 4000
# Metrics that a user may want either to rise or to fall.
_NO_OBVIOUS_DIRECTION = re.compile("length|turns|count|tool_calls|score_|(?<!task)_reward$|longer_wins")
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_METRIC_EQUALS_VALUE = re.compile(rf"\s*(?P<metric>[^<>=]+?)\s*=\s*(?P<value>{_NUMBER})\s*")


def row_results(data: Rows, chat: Chat, values: dict[str, Tensor]) -> dict[str, Any]:
    """The content of evaluation.json, from (rows,) values for each metric."""
    worst = _worst_pairs(data, chat, values["eval/margin"]) if "eval/margin" in values else []
    as_lists = {metric: tensor.tolist() for metric, tensor in values.items()}
    return {"format": records.FORMAT, "rows": data.prompts_fingerprint, "values": as_lists, "worst": worst}


def _worst_pairs(data: Rows, chat: Chat, margins: Tensor) -> list[dict[str, Any]]:
    """The preference pairs that the model ranks most strongly against their label, with their texts."""
    pairs = []
    for row in margins.argsort(stable=True)[:_WORST_PAIRS].tolist():
        margin = margins[row].item()
        if margin < 0:
            group = data.groups([row])[0]
            pair = {"where": data.where(row), "margin": margin}
            for part, ids in zip(("prompt", "chosen", "rejected"), (group.prompt, *group.responses), strict=False):
                pair[part] = shorten(chat.decode(ids), _CHARACTERS_OF_A_TEXT)
            pairs.append(pair)
    return pairs


class _Goal:
    """An evaluation metric to raise or to lower. `spec` is the value of `flag`: a name that may end in :min or :max."""

    def __init__(self, flag: str, spec: str, flags: dict[str, Any]) -> None:
        self._flag = flag
        self._flags = flags
        self._lowest_reward = 0.0

        name, direction = spec.rsplit(":", 1) if spec.endswith((":min", ":max")) else (spec, "auto")
        self.metric = "eval/" + name.removeprefix("eval/")
        require(not name.startswith(("train/", "perf/")), f"{flag} {spec}: name an eval/ metric, such as eval/loss.")
        # eval/reward/NAME should rise, whichever words the user's NAME for that reward holds.
        is_a_reward = "/reward/" in self.metric
        name_shows_direction = not _NO_OBVIOUS_DIRECTION.search(name.rpartition("/")[2])
        is_obvious = is_a_reward or name_shows_direction
        require(
            direction != "auto" or is_obvious,
            f"{flag} {spec}: should it rise or fall? Write {name}:max or {name}:min.",
        )
        self._sign = -1 if records.should_fall(self.metric, direction) else 1

    def see_reward(self, reward: float) -> None:
        """Note an evaluation's lowest reward. After one below 0, a mean that scores failures as 0 no longer counts."""
        self._lowest_reward = min(self._lowest_reward, reward)

    def _hides_failures(self, record: Record) -> bool:
        return records.hides_failures(record, self.metric, self._flags, self._lowest_reward)

    def _score(self, record: Record) -> float:
        """The metric with the sign that makes higher better, or -inf for an evaluation that does not count."""
        if self._hides_failures(record):
            warn_once(
                f"{self._flag} passes over evaluations in which episodes fail, because {self.metric} has no honest "
                "score for those. Pass --failure-reward, or go by eval/pass@1."
            )
            return -math.inf
        if self.metric not in record:
            logged = ", ".join(name for name in record if name.startswith("eval/"))
            raise StopTogether(f"{self._flag}: no {self.metric} is logged. Choose from: {logged}.")
        return self._sign * record[self.metric]


class Target(_Goal):
    """The goal of --stop-at METRIC=VALUE."""

    def __init__(self, spec: str, flags: dict[str, Any]) -> None:
        match = _METRIC_EQUALS_VALUE.fullmatch(spec)
        if not match:
            raise Stop(f"--stop-at {spec}: write METRIC=VALUE, as in eval/accuracy=0.75.")
        super().__init__("--stop-at", match["metric"], flags)
        self.value = float(match["value"])
        # A reward target of 0 or less implies negative rewards, and failures that score 0 would meet it.
        if self.value <= 0:
            self.see_reward(-math.inf)

    def is_met_by(self, record: Record) -> bool:
        return "eval/count" in record and self._score(record) >= self._sign * self.value


class Best(_Goal):
    """The goal of --keep-best METRIC. The figure to beat is in the `EXPORT_NOTE` of the best model so far."""

    def __init__(self, spec: str, flags: dict[str, Any]) -> None:
        super().__init__("--keep-best", spec, flags)

    def is_beaten_by(self, record: Record, folder: Path) -> bool:
        """Whether the evaluation in `record` is better than that of the model in `folder`."""
        return self._score(record) > self._score_of_export(folder)

    def ranked(self, logged: list[Record], folder: Path) -> list[Record]:
        """The logged evaluations that are better than that of the model in `folder`, best first."""
        better = [record for record in logged if "eval/count" in record and self.is_beaten_by(record, folder)]
        return sorted(better, key=lambda record: -self._sign * record[self.metric])

    def _score_of_export(self, folder: Path) -> float:
        note = read_json(folder / EXPORT_NOTE) if (folder / EXPORT_NOTE).is_file() else {}
        figures = note.get("evaluation", {})
        figure = earlier_releases.figure_in_note(figures, exported_name(self.metric), self.metric)
        if figure is None or self._hides_failures(figures):
            return -math.inf
        return self._sign * figure


def export_note(config: Config, source: ModelSource, record: Record) -> dict[str, Any]:
    """What an export says of its training, given the metrics of its step."""
    reference = config.get("ref_model") or source.place
    reference_folder = Path(reference).expanduser()
    if is_checkpoint(reference):
        reference_folder = export_of(reference_folder)
    return {
        "step": record["step"],
        "evaluation": {exported_name(name): value for name, value in record.items() if name.startswith("eval/")},
        "reference": str(reference_folder.resolve()) if reference_folder.is_dir() else reference,
        "reference_fingerprint": config["inputs"].get("ref_model", config["inputs"].get("model")),
    }


def exported_name(metric: str) -> str:
    """A metric's name in an export. A name that holds the user's name for a source or a reward is hashed."""
    has_only_our_words = metric.count("/") == 1  # as eval/loss has, and eval/SOURCE/loss has not
    return metric if has_only_our_words else digest(metric)
