"""Finds the text that a chat template leaves out, by rendering a conversation with sentinels around each piece."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from common.data.formats.turns import REASONING_FIELDS, Message
from common.data.images.store import MARKER

REASONING = "the reasoning"
# Markup such as <think>, <|im_end|>, [INST], [gMASK] or /no_think. The group makes `split` keep the tags.
TAG = re.compile(r"(<[^<>\s'\"]{1,40}>|\[[/g]?[A-Z_]{2,}\]|/no_?think\b|/think\b)")


class Piece(NamedTuple):
    """A stretch of a conversation's text that a template must show whole."""

    turn: int  # the index of the turn that has the text
    kind: str  # in words for the report, such as "the user's text"
    length: int  # in characters, without white space


def left_out(turns: list[Message], template: str, render: Callable[[list[Message]], str]) -> list[Piece]:
    """The pieces that `render` does not show whole. `template` is the Jinja source.

    Sentinels are needed because a search for the text itself would find "5" anywhere.
    """
    sentinels = _Sentinels(template)
    rendered = render([sentinels.around_turn(turn, index) for index, turn in enumerate(turns)])

    matches_by_piece: dict[int, list[re.Match[str]]] = defaultdict(list)
    # The pattern is that of the sentinels in `_around_text`. White space is removed, as it is from `Piece.length`.
    for match in re.finditer(r"qx(\d+)zj", "".join(rendered.split())):
        matches_by_piece[int(match[1])].append(match)
    lost = []
    for number, piece in enumerate(sentinels.pieces):
        matches = matches_by_piece[number]
        # A whole piece has both its sentinels, and at least its length between them: escaping may lengthen it.
        is_whole = len(matches) >= 2 and matches[1].start() - matches[0].end() >= piece.length
        if not is_whole:
            lost.append(piece)
    return lost


class _Sentinels:
    """Puts a numbered sentinel on both sides of every piece of text, and lists the `pieces` by those numbers.

    In every method, `index` is the turn's index in the conversation.
    """

    def __init__(self, template: str) -> None:
        self._template = template
        self.pieces: list[Piece] = []

    def around_turn(self, turn: Message, index: int) -> Message:
        wrapped = turn | {"content": self._around_content(turn, index)}
        wrapped_reasoning: dict[str, str] = {}  # several fields may hold the same reasoning, which is then one piece
        for field in REASONING_FIELDS:
            reasoning = turn.get(field)
            if isinstance(reasoning, str):
                if reasoning not in wrapped_reasoning:
                    wrapped_reasoning[reasoning] = self._around_text(reasoning, index, REASONING)
                wrapped[field] = wrapped_reasoning[reasoning]
        if "tool_calls" in turn:
            wrapped["tool_calls"] = [self._around_call(call, index) for call in turn["tool_calls"]]
        return wrapped

    def _around_content(self, turn: Message, index: int) -> str:
        kind = f"the {turn['role']}'s text"
        if turn["role"] != "assistant":
            return self._around_text(turn["content"], index, kind)
        reasoning, closing_tag, answer = turn["content"].rpartition("</think>")
        return self._around_text(reasoning, index, REASONING) + closing_tag + self._around_text(answer, index, kind)

    def _around_call(self, call: dict[str, Any], index: int) -> dict[str, Any]:
        function = call["function"]
        wrapped = {key: self._around_json(function[key], index) for key in ("name", "arguments")}
        return call | {"function": function | wrapped}

    def _around_json(self, value: Any, index: int) -> Any:
        if isinstance(value, dict):
            return {self._around_json(str(key), index): self._around_json(item, index) for key, item in value.items()}
        if isinstance(value, list):
            return [self._around_json(item, index) for item in value]
        return self._around_text(value, index, "a tool call") if isinstance(value, str) else value

    def _around_text(self, text: str, index: int, kind: str) -> str:
        """Tags that the template knows are markup, so they separate pieces and belong to none."""
        parts = self._split_at_known_tags(text)
        for position in range(0, len(parts), 2):  # the odd positions hold tags
            if core := parts[position].strip():
                sentinel = f"qx{len(self.pieces)}zj"  # plain ASCII, which no template escapes
                parts[position] = parts[position].replace(core, f"{sentinel}{core}{sentinel}", 1)
                self.pieces.append(Piece(index, kind, len("".join(core.split()))))
        return "".join(parts)

    def _split_at_known_tags(self, text: str) -> list[str]:
        """Returns text at the even positions, and tags at the odd ones."""
        parts = [""]
        for position, part in enumerate(TAG.split(text)):
            is_tag = position % 2 == 1
            if is_tag and (part in self._template or MARKER.fullmatch(part)):  # a template may move an image
                parts += [part, ""]
            else:
                parts[-1] += part
        return parts


def is_plain_turn(turn: Message) -> bool:
    """Whether a turn has only a role and some text, without tags."""
    has_only_role_and_content = len(turn) == 2
    return has_only_role_and_content and bool(turn["content"].strip()) and not TAG.search(turn["content"])


def split_reasoning(turn: Message) -> tuple[str, Message]:
    """An assistant turn's reasoning, wherever it is written, and the turn without it."""
    inline, closing_tag, answer = turn["content"].rpartition("</think>")
    thoughts = [turn[name] for name in REASONING_FIELDS if isinstance(turn.get(name), str)]
    thoughts.append(inline.strip().removeprefix("<think>"))
    distinct = dict.fromkeys(text.strip() for text in thoughts if text.strip())
    rest = {name: value for name, value in turn.items() if name not in REASONING_FIELDS}
    rest["content"] = answer.lstrip("\n") if closing_tag else answer
    return "\n\n".join(distinct), rest
