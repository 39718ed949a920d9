"""What a run leaves besides its logs: each held-out row's result, the best model so far, and the model card."""

import json
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from common import records
from common.data import Chat, Rows
from common.files import read_json
from common.hub import EXPORT_NOTE, name_and_revision
from common.messages import require, shorten

_WORST = 20
_NO_DIRECTION = re.compile("length|turns|count|tool_calls|score_|_reward$|longer_wins")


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


class Best:
    """--keep-best METRIC, which may end in :min or :max. The figure to beat is in the note of the model that has it."""

    def __init__(self, flag: str, folder: Path) -> None:
        name, goal = re.fullmatch("(.*?)(?::(min|max))?", flag, re.DOTALL).groups()  # type: ignore[union-attr]
        self.metric, self.folder = "eval/" + name.removeprefix("eval/"), folder
        require(
            not name.startswith(("train/", "perf/")), f"--keep-best {flag}: name an eval/ metric, such as eval/loss."
        )
        require(
            goal or not _NO_DIRECTION.search(name.rpartition("/")[2]) or "/reward/" in self.metric,
            f"--keep-best {flag}: should it rise or fall? Write {name}:max or {name}:min.",
        )
        self._sign = -1 if records.should_fall(self.metric, goal or "auto") else 1

    def is_beaten_by(self, record: dict[str, Any]) -> bool:
        known = ", ".join(name for name in record if name.startswith("eval/"))
        require(self.metric in record, f"--keep-best: no {self.metric} is logged. Choose from: {known}.")
        note = read_json(self.folder / EXPORT_NOTE) if (self.folder / EXPORT_NOTE).is_file() else {}
        before = note.get("evaluation", {}).get(self.metric)
        return before is None or self._sign * record[self.metric] > self._sign * before


def model_card(config: dict[str, Any], rows: int, step: int, evaluation: dict[str, Any]) -> str:
    """The user's text is in indented blocks, where it stays text. Of a path on this machine, only the name is shown."""

    def public(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(public, value))
        return Path(value).name if isinstance(value, str) and value.startswith(("/", "~", "..")) else value

    flags = {name: public(value) for name, value in records.fixed_flags(config).items() if value not in (None, [])}
    base = name_and_revision(str(config["model"]))[0]
    is_on_the_hub = re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", base) and not Path(base).exists()
    task = "text-classification" if config["kernels"]["head"] == "score" else "text-generation"
    head = ["library_name: transformers", f"pipeline_tag: {task}", "tags: [plaintune]"]
    head += [f"base_model: {base}"] * bool(is_on_the_hub)
    sections = {"Flags": {"script": config["script"]} | flags, "Evaluation": evaluation, "Versions": config["versions"]}
    lines = ["---", *head, "---", "", f"Trained with plaintune for {step:,} steps, on a set of {rows:,} rows."]
    for title, values in sections.items():
        block = [f"    {json.dumps(name)[1:-1]}: {json.dumps(value)}" for name, value in values.items()]
        lines += ["", f"## {title}", "", *block] * bool(block)
    return "\n".join(lines) + "\n"
