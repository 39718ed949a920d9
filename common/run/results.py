"""What a run leaves besides its logs: each held-out row's result, the best model so far, and the model card."""

import json
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from common import records
from common.data import Chat, Rows
from common.failure import StopTogether
from common.files import digest, read_json
from common.hub import EXPORT_NOTE, ModelSource, name_and_revision
from common.messages import Stop, require, shorten
from common.run import edits

_WORST = 20
_NO_DIRECTION = re.compile("length|turns|count|tool_calls|score_|(?<!task)_reward$|longer_wins")


def by_row(data: Rows, chat: Chat, values: dict[str, Tensor]) -> dict[str, Any]:
    """The content of evaluation.json. Given margins, it has the pairs that go most against their label."""
    worst = []
    for row in values["eval/margin"].argsort(stable=True)[:_WORST].tolist() if "eval/margin" in values else ():
        (prompt, responses), margin = data.groups([row])[0], values["eval/margin"][row].item()
        texts = (shorten(chat.decode(ids), 4000) for ids in (prompt, *responses))
        pair = dict(zip(("prompt", "chosen", "rejected"), texts, strict=False))
        worst += [{"where": data.where(row), "margin": margin} | pair] * (margin < 0)
    listed = {name: each.tolist() for name, each in values.items()}
    return {"format": records.FORMAT, "rows": data.prompts_fingerprint, "values": listed, "worst": worst}


class _Goal:
    """An evaluation's metric, which may end in :min or :max."""

    def __init__(self, flag: str, written: str) -> None:
        name, goal = re.fullmatch("(.*?)(?::(min|max))?", written, re.DOTALL).groups()  # type: ignore[union-attr]
        self._flag, self.metric = flag, "eval/" + name.removeprefix("eval/")
        require(not name.startswith(("train/", "perf/")), f"{flag} {written}: name an eval/ metric, such as eval/loss.")
        require(
            goal or not _NO_DIRECTION.search(name.rpartition("/")[2]) or "/reward/" in self.metric,
            f"{flag} {written}: should it rise or fall? Write {name}:max or {name}:min.",
        )
        self._sign = -1 if records.should_fall(self.metric, goal or "auto") else 1

    def _merit(self, record: dict[str, Any]) -> float:
        known = ", ".join(name for name in record if name.startswith("eval/"))
        if self.metric not in record:
            raise StopTogether(f"{self._flag}: no {self.metric} is logged. Choose from: {known}.")
        return self._sign * record[self.metric]


class Target(_Goal):
    """--stop-at METRIC=VALUE."""

    def __init__(self, written: str) -> None:
        found = re.fullmatch(r"\s*([^<>=]+?)\s*=\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*", written)
        if not found:
            raise Stop(f"--stop-at {written}: write METRIC=VALUE, as in eval/accuracy=0.75.")
        super().__init__("--stop-at", found[1])
        self.value = float(found[2])

    def is_met_by(self, record: dict[str, Any]) -> bool:
        return "eval/count" in record and self._merit(record) >= self._sign * self.value


class Best(_Goal):
    """--keep-best METRIC. The figure to beat is in the note of the model that has it."""

    def __init__(self, written: str) -> None:
        super().__init__("--keep-best", written)

    def is_beaten_by(self, record: dict[str, Any], folder: Path) -> bool:
        merit = self._merit(record)
        note = read_json(folder / EXPORT_NOTE) if (folder / EXPORT_NOTE).is_file() else {}
        figures = note.get("evaluation", {})
        before = figures.get(_public_name(self.metric), figures.get(self.metric))
        return before is None or merit > self._sign * before

    def ranked(self, logged: list[dict[str, Any]], folder: Path) -> list[dict[str, Any]]:
        """The evaluations among these steps that beat it, best first."""
        better = [record for record in logged if "eval/count" in record and self.is_beaten_by(record, folder)]
        return sorted(better, key=lambda record: -self._sign * record[self.metric])


def export_note(config: dict[str, Any], source: ModelSource, record: dict[str, Any]) -> dict[str, Any]:
    """What an export says of its training, given the metrics of its step."""
    reference = config.get("ref_model") or source.place
    return {
        "step": record["step"],
        "evaluation": {_public_name(name): value for name, value in record.items() if name.startswith("eval/")},
        "reference": str(path.resolve()) if (path := Path(reference).expanduser()).is_dir() else reference,
        "reference_fingerprint": config["inputs"].get("ref_model", config["inputs"].get("model")),
    }


def model_card(config: dict[str, Any], source: ModelSource, head_kind: str, rows: int, record: dict[str, Any]) -> str:
    """People publish it, so it has only the flags that are numbers, switches or choices, and no text of the user's."""
    flags = {
        name: value
        for name, value in records.fixed_flags(config).items()
        if value not in (None, []) and (name in config["choice-flags"] or _is_numeric(value))
    }
    script = config["script"] if config["script"] in read_json(edits.STOCK)["current"] else "a fork"
    evaluation = {
        name: value for name, value in record.items() if name.startswith("eval/") and _public_name(name) == name
    }
    task = "text-classification" if head_kind == "score" else "text-generation"
    head = ["library_name: transformers", f"pipeline_tag: {task}", "tags: [plaintune]"]
    head += [] if source.is_local else [f"base_model: {name_and_revision(source.name)[0]}"]
    sections = {"Flags": {"script": script} | flags, "Evaluation": evaluation, "Versions": config["versions"]}
    lines = [
        "---",
        *head,
        "---",
        "",
        f"Trained with plaintune for {record['step']:,} steps, on a set of {rows:,} rows.",
    ]
    for title, values in sections.items():
        block = [f"    {json.dumps(name)[1:-1]}: {json.dumps(value)}" for name, value in values.items()]
        lines += ["", f"## {title}", "", *block] if block else []
    return "\n".join(lines) + "\n"


def _public_name(metric: str) -> str:
    """A metric of one source or one reward has that one's name in it, so only its hash is exported."""
    return metric if metric.count("/") == 1 else digest(metric)


def _is_numeric(value: Any) -> bool:
    return all(isinstance(item, int | float) for item in (value if isinstance(value, list) else [value]))
