"""A plain chat under a template that only appends is rendered and tokenised once, however many turns it has."""

import bisect
from array import array
from itertools import accumulate
from typing import NamedTuple

from common.data.groups import Group, Response, shared_length
from common.data.pieces import TAG
from common.data.segments import Segments
from common.data.template import Template
from common.data.turns import Message, Unusable

_HERE = "\ue000here\ue000"
_EXCHANGE = ["user", "assistant"]


class _Frames(NamedTuple):
    """What a template writes around the turns' text."""

    first: list[str]  # before any system turn, and before the first question
    before_answer: str
    before_question: str
    opening: int  # characters of `before_answer` that a generation prompt has
    closing: str  # the start of `before_question`, with which a chat ends
    trims: bool


class Appending:
    def __init__(self, template: Template, segments: Segments) -> None:
        self._template, self._segments = template, segments
        self._frames = {has_system: _frames_of(template, has_system) for has_system in (False, True)}

    def encode(self, turns: list[Message]) -> Group | None:
        """What training each answer after its own context comes to, or None if that must be worked out turn by turn."""
        has_system = turns[0]["role"] == "system"
        frames, roles = self._frames[has_system], [turn["role"] for turn in turns[has_system:]]
        if not frames or roles != _EXCHANGE * (len(roles) // 2) or not all(map(self._is_plain, turns)):
            return None
        text, bounds = _joined(frames, turns)
        if text != self._template.render(turns):
            return None

        # The text up to a bound is some whole segments, and the start of one more.
        segments = self._segments.split(text)
        starts = [0, *accumulate(map(len, segments))]
        last = [bisect.bisect_left(starts, bound) - 1 for bound in bounds]
        partial = [text[starts[at] : bound] for at, bound in zip(last, bounds, strict=True)]
        found = self._segments.ids_of_each(segments + partial, memo={})
        whole, partial_ids = found[: len(segments)], found[len(segments) :]
        agreeing = [shared_length(ids, whole[at]) for at, ids in zip(last, partial_ids, strict=True)]
        counts = [0, *accumulate(map(len, whole))]
        cuts = [counts[at] + count for at, count in zip(last, agreeing, strict=True)]
        if agreeing[1::2] != list(map(len, partial_ids[1::2])) or cuts != sorted(set(cuts)) or not cuts[0]:
            return None  # a token spans the end of a turn
        ids = array("i", b"".join(whole)).tolist()
        trained = [False] * len(ids)
        for start, end in zip(cuts[::2], cuts[1::2], strict=True):
            trained[start:end] = [True] * (end - start)
        return Group(ids[: cuts[0]], [Response(ids[cuts[0] :], trained[cuts[0] :])])

    def _is_plain(self, turn: Message) -> bool:
        text = turn["content"]
        return (
            len(turn) == 2 and bool(text.strip()) and not TAG.search(text) and not self._template.may_be_templated(text)
        )


def _joined(frames: _Frames, turns: list[Message]) -> tuple[str, list[int]]:
    """The chat's text. For each answer: where its generation prompt ends, and where the chat would end with it."""
    parts, bounds, length = list[str](), list[int](), 0
    for index, turn in enumerate(turns):
        is_answer = turn["role"] == "assistant"
        usual = frames.before_answer if is_answer else frames.before_question
        frame = frames.first[index] if index < len(frames.first) else usual
        parts.append(frame + (turn["content"].strip() if frames.trims else turn["content"]))
        if is_answer:
            bounds += length + frames.opening, length + len(parts[-1]) + len(frames.closing)
        length += len(parts[-1])
    return "".join(parts) + frames.closing, bounds


def _frames_of(template: Template, has_system: bool) -> _Frames | None:
    """None unless every start of a made-up chat, and every generation prompt in it, is a start of its whole text."""
    roles = ["system"] * has_system + _EXCHANGE * 3
    bare, spaced = ([{"role": role, "content": text} for role in roles] for text in (_HERE, f" \n{_HERE} \n"))
    try:
        around, text = template.render(bare).split(_HERE), template.render(spaced)
        if len(around) != len(roles) + 1:
            return None
        opening = template.render(bare[:-1], opening=True).rpartition(_HERE)[2]
        first, (before_question, before_answer, closing) = around[: 1 + has_system], around[-3:]
        trims = text == _HERE.join(around)
        frames = _Frames(first, before_answer, before_question, len(opening), closing, trims)
        expected, bounds = _joined(frames, spaced)
        ends = range(1 + has_system, len(roles) + 1)
        starts = [template.render(spaced[:end], opening=roles[end - 1] == "user") for end in ends]
    except Unusable:
        return None
    return frames if expected == text and starts == [text[:bound] for bound in bounds] else None
