"""The report's texts: rollouts, the same prompts before and after, and the pairs that a model gets wrong."""

import json
from collections.abc import Iterator
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from common import records
from common.files.text import open_text
from common.messages import Stop
from sweeps.results import Result

_ROLLOUTS, _PROMPTS, _PAIRS = 4, 20, 10

Line = dict[str, Any]


class Table(NamedTuple):
    """A cell is a list of texts, such as turns."""

    kind: str
    title: str
    header: list[str]
    rows: list[list[list[str]]]


def of_run(result: Result) -> Iterator[Table]:
    name, path = result.path.name, result.path / "rollouts.jsonl"
    trained = (line for line, *_ in records.read_backwards(path) if not line.get("eval"))
    rows = [
        [[str(line["step"])], _rewards(line), _turns(line.get("prompt")), _said(line)]
        for line in islice(trained, _ROLLOUTS)
    ]
    yield Table("rollouts", f"Last rollouts of {name}", ["step", "reward", "prompt", "completion"], rows[::-1])

    if steps := [record["step"] for record in result.having("eval/count")]:
        first = takewhile(lambda line: line["step"] <= steps[0], records.read_forwards(path))
        last = takewhile(lambda line: line["step"] >= steps[-1], (line for line, *_ in records.read_backwards(path)))
        sides = {
            f"step {step}": [line for line in lines if line.get("eval") and line["step"] == step]
            for step, lines in ((steps[0], first), (steps[-1], reversed(list(last))))
        }
        yield side_by_side(f"The first and the last evaluation of {name}", sides)

    pairs = result.by_row.get("worst", [])[:_PAIRS]
    rows = [[[f"{p['margin']:.3g}", p["where"]], [p["prompt"]], [p["chosen"]], [p["rejected"]]] for p in pairs]
    title = f"Held-out pairs that {name} gets most wrong. Check their labels"
    yield Table("pairs", title, ["margin", "prompt", "labelled better", "labelled worse"], rows)


def of_files(paths: list[Path]) -> Table:
    """As sweeps.generate writes them."""
    sides = {}
    for path in paths:
        with open_text(path) as file:
            lines = sides[str(path)] = list[Line]()
            for number, text in enumerate(islice(file, 100 * _PROMPTS), 1):
                try:
                    line = dict(json.loads(text))
                    lines += [line] * ("completion" in line)
                except (ValueError, TypeError):
                    raise Stop(
                        f"{path} line {number}: not a JSON object. Pass files that sweeps.generate wrote."
                    ) from None
    if not (table := side_by_side("Samples", sides)).rows:
        raise Stop(f"No prompt has a completion in all of {', '.join(sides)}. Generate them from the same data.")
    return table


def side_by_side(title: str, sides: dict[str, list[Line]]) -> Table:
    """Each side's first completion of the prompts that all have."""
    firsts = [{json.dumps(line.get("prompt")): line for line in reversed(lines)} for lines in sides.values()]
    shared = [key for key in reversed(firsts[0]) if all(key in first for first in firsts)][:_PROMPTS]
    rows = [
        [_turns(json.loads(key)), *(_said(first[key]) + _rewards(first[key], "reward ") for first in firsts)]
        for key in shared
    ]
    return Table("before-after", title, ["prompt", *sides], rows)


def _rewards(line: Line, label: str = "") -> list[str]:
    shown = {
        name: f"{v:.4g}" if isinstance(v, float) else v
        for name, v in line.items()
        if name.partition("/")[0] == "reward"
    }
    return [
        f"{name.removeprefix('reward/')}: {value}" if "/" in name else f"{label}{value}"
        for name, value in shown.items()
    ]


def _said(line: Line) -> list[str]:
    """sweeps.generate keeps a row's own `messages`, which are no reply."""
    return _turns(line.get("messages") if "step" in line and "messages" in line else line.get("completion"))


def _turns(text: Any) -> list[str]:
    if not isinstance(text, list) or not all(isinstance(turn, dict) and "role" in turn for turn in text):
        return [str(text)]
    shown = []
    for turn in text:
        called = (call["function"] for call in turn.get("tool_calls") or ())
        calls = [f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})" for call in called]
        thought = f"[reasoning] {turn['reasoning_content']}" if "reasoning_content" in turn else ""
        shown.append(f"{turn['role']}: " + "\n".join(map(str, filter(None, [thought, turn.get("content"), *calls]))))
    return shown
