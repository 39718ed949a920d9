"""Finds the text of a conversation that a chat template leaves out, by rendering it with each piece between marks."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from common.data.turns import REASONING_FIELDS, Message

REASONING = "the reasoning"
_CALLED = ("name", "arguments")
TAG = re.compile(r"(<[^<>\s'\"]{1,40}>|\[[/g]?[A-Z_]{2,}\]|/no_?think\b|/think\b)")


def left_out(turns: list[Message], template: str, render: Callable[[list[Message]], str]) -> list[tuple[int, str]]:
    """Each piece that `render` does not show whole: the index of its turn, and what it is.

    A search for the text itself would find "5" anywhere. Tags that the template knows are markup, and stay unmarked.
    """
    pieces: list[tuple[int, str, int]] = []

    def mark(text: str, index: int, what: str) -> str:
        parts = [""]
        for number, part in enumerate(TAG.split(text)):
            parts += [parts.pop() + part] if number % 2 == 0 or part not in template else [part, ""]
        for number, part in itertools.islice(enumerate(parts), 0, None, 2):
            if core := part.strip():
                name = f"qx{len(pieces)}zj"  # plain ASCII, which no template escapes
                parts[number] = part.replace(core, f"{name}{core}{name}", 1)
                pieces.append((index, what, len("".join(core.split()))))
        return "".join(parts)

    def mark_values(value: Any, index: int) -> Any:
        if isinstance(value, dict):
            return {mark(str(key), index, "a tool call"): mark_values(item, index) for key, item in value.items()}
        if isinstance(value, list):
            return [mark_values(item, index) for item in value]
        return mark(value, index, "a tool call") if isinstance(value, str) else value

    marked = []
    for index, turn in enumerate(turns):
        role, content = turn["role"], turn["content"]
        thought, end, said = content.rpartition("</think>") if role == "assistant" else ("", "", content)
        copy = turn | {"content": mark(thought, index, REASONING) + end + mark(said, index, f"the {role}'s text")}
        fields = {turn[name]: None for name in REASONING_FIELDS if isinstance(turn.get(name), str)}
        for text in fields:  # several fields may hold the same one
            copy |= dict.fromkeys((n for n in REASONING_FIELDS if turn.get(n) == text), mark(text, index, REASONING))
        if "tool_calls" in turn:
            copy["tool_calls"] = [
                call | {"function": call["function"] | {k: mark_values(call["function"][k], index) for k in _CALLED}}
                for call in turn["tool_calls"]
            ]
        marked.append(copy)

    marks: dict[int, list[re.Match[str]]] = defaultdict(list)
    for found in re.finditer(r"qx(\d+)zj", "".join(render(marked).split())):
        marks[int(found[1])].append(found)
    return [
        (index, what)
        for number, (index, what, length) in enumerate(pieces)
        if len(ends := marks[number]) < 2 or ends[1].start() - ends[0].end() < length  # escaping may lengthen a piece
    ]


def split_reasoning(turn: Message) -> tuple[str, Message]:
    """An assistant turn's reasoning, wherever it is written, and the turn without it."""
    thought, end, said = turn["content"].rpartition("</think>")
    thoughts = [turn[name] for name in REASONING_FIELDS if isinstance(turn.get(name), str)]
    thoughts.append(thought.strip().removeprefix("<think>"))
    rest = {name: value for name, value in turn.items() if name not in REASONING_FIELDS}
    joined = "\n\n".join(dict.fromkeys(text.strip() for text in thoughts if text.strip()))
    return joined, rest | {"content": said.lstrip("\n") if end else said}
