"""The README.md of an exported model.

People publish it, so it has only the flags that are numbers, switches or choices, and no text of the user's.
"""

import json
from typing import Any

from common import records
from common.files import read_json
from common.hub import ModelSource, name_and_revision
from common.records import Config, Record
from common.run import edits
from common.run.results import exported_name


def model_card(config: Config, source: ModelSource, head_kind: str, rows: int, record: Record) -> str:
    """The card's text, given the number of training `rows` and the metrics of the exported step."""
    script = config["script"] if config["script"] in read_json(edits.STOCK)["current"] else "a fork"
    # `exported_name` hashes a metric whose name holds the user's text. The card leaves those metrics out.
    evaluation = {
        name: value for name, value in record.items() if name.startswith("eval/") and exported_name(name) == name
    }
    lines = [
        *_front_matter(source, head_kind),
        "",
        f"Trained with plaintune for {record['step']:,} steps, on a set of {rows:,} rows.",
        *_section("Flags", {"script": script} | _publishable_flags(config)),
        *_section("Evaluation", evaluation),
        *_section("Versions", config["versions"]),
    ]
    return "\n".join(lines) + "\n"


def _front_matter(source: ModelSource, head_kind: str) -> list[str]:
    task = "text-classification" if head_kind == "score" else "text-generation"
    lines = ["library_name: transformers", f"pipeline_tag: {task}", "tags: [plaintune]"]
    if not source.is_local:
        name, _ = name_and_revision(source.name)
        lines.append(f"base_model: {name}")
    return ["---", *lines, "---"]


def _section(title: str, values: dict[str, Any]) -> list[str]:
    if not values:
        return []
    lines = ["", f"## {title}", ""]
    for name, value in values.items():
        escaped_name = json.dumps(name)[1:-1]  # without the quotes
        lines.append(f"    {escaped_name}: {json.dumps(value)}")
    return lines


def _publishable_flags(config: Config) -> dict[str, Any]:
    return {
        name: value
        for name, value in records.fixed_flags(config).items()
        if value not in (None, []) and (name in config["choice-flags"] or _is_numeric(value))
    }


def _is_numeric(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, int | float) for item in items)
