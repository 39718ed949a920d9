"""The fast path for a plain chat under a template that only appends: it is rendered and tokenised just once."""

import bisect
from itertools import accumulate
from typing import NamedTuple

from common.data.chat.lost_text import is_plain_turn
from common.data.chat.segments import Segments, concatenated
from common.data.chat.template import PLACEHOLDER, Template
from common.data.formats.turns import Message, Unusable
from common.data.groups import Group, Response, shared_length

_EXCHANGE = ["user", "assistant"]


class _Frames(NamedTuple):
    """What a template writes around the turns' text."""

    first: list[str]  # the frame before the system turn if there is one, and that before the first question
    before_answer: str
    before_question: str
    generation_prompt_length: int  # how many leading characters of `before_answer` are the generation prompt
    closing: str  # what ends an answer's turn. `before_question` starts with it
    trims: bool  # whether the template strips white space from a turn's text


class Appending:
    """Predicts a chat's text from the template's frames, and with it the place of every answer."""

    def __init__(self, template: Template, segments: Segments) -> None:
        self._template = template
        self._segments = segments
        self._frames = {has_system: _frames_of(template, has_system) for has_system in (False, True)}

    def encode(self, turns: list[Message]) -> Group | None:
        """The ids and masks that turn_by_turn.py would give, or None if the chat has to be encoded there."""
        has_system = turns[0]["role"] == "system"
        frames = self._frames[has_system]
        exchanges = turns[1:] if has_system else turns
        roles = [turn["role"] for turn in exchanges]
        roles_alternate = roles == _EXCHANGE * (len(roles) // 2)
        if not frames or not roles_alternate or not all(map(self._is_plain, turns)):
            return None
        text, character_bounds = _joined(frames, turns)
        if text != self._template.render(turns):
            return None
        tokenised = self._tokenise(text, character_bounds)
        if not tokenised:
            return None

        ids, token_bounds = tokenised
        answer_starts, answer_ends = token_bounds[::2], token_bounds[1::2]
        trained = [False] * len(ids)
        for start, end in zip(answer_starts, answer_ends, strict=True):
            trained[start:end] = [True] * (end - start)
        prompt_length = answer_starts[0]
        return Group(ids[:prompt_length], [Response(ids[prompt_length:], trained[prompt_length:])])

    def _tokenise(self, text: str, character_bounds: list[int]) -> tuple[list[int], list[int]] | None:
        """The ids of `text`, and `character_bounds` counted in tokens. Bounds alternate: an answer's start, its end.

        Returns None if a token spans the end of an answer, or if a question or an answer would get no token.
        """
        segments = self._segments.split(text)
        segment_starts = [0, *accumulate(map(len, segments))]

        # The text up to a bound is some whole segments, and a prefix of the segment that holds the bound.
        segment_indices = [bisect.bisect_left(segment_starts, bound) - 1 for bound in character_bounds]
        prefixes = [
            text[segment_starts[index] : bound] for index, bound in zip(segment_indices, character_bounds, strict=True)
        ]
        all_ids = self._segments.ids_of_each(segments + prefixes, memo={})
        segment_ids, prefix_ids = all_ids[: len(segments)], all_ids[len(segments) :]

        tokens_before_segment = [0, *accumulate(map(len, segment_ids))]
        # A prefix alone may end with other tokens than it does inside its segment. Only the shared tokens count.
        shared_tokens = [
            shared_length(ids, segment_ids[index]) for index, ids in zip(segment_indices, prefix_ids, strict=True)
        ]
        token_bounds = [
            tokens_before_segment[index] + count for index, count in zip(segment_indices, shared_tokens, strict=True)
        ]
        ends = slice(1, None, 2)  # picks the bounds at which answers end
        answers_end_cleanly = shared_tokens[ends] == [len(ids) for ids in prefix_ids[ends]]
        # Strictly, so that every question and every answer has a token.
        bounds_increase = token_bounds[0] > 0 and token_bounds == sorted(set(token_bounds))
        return (concatenated(segment_ids), token_bounds) if answers_end_cleanly and bounds_increase else None

    def _is_plain(self, turn: Message) -> bool:
        return is_plain_turn(turn) and not self._template.pretemplated.may_be_templated(turn["content"])


def _joined(frames: _Frames, turns: list[Message]) -> tuple[str, list[int]]:
    """The chat's text, and the bounds of its answers in characters.

    Each answer adds two bounds to one flat list: the end of its generation prompt, and the end of its turn.
    """
    parts = []
    bounds = []
    part_start = 0
    for index, turn in enumerate(turns):
        is_answer = turn["role"] == "assistant"
        if index < len(frames.first):
            frame = frames.first[index]
        else:
            frame = frames.before_answer if is_answer else frames.before_question
        part = frame + (turn["content"].strip() if frames.trims else turn["content"])
        if is_answer:
            bounds += [part_start + frames.generation_prompt_length, part_start + len(part) + len(frames.closing)]
        parts.append(part)
        part_start += len(part)
    return "".join(parts) + frames.closing, bounds


def _frames_of(template: Template, has_system: bool) -> _Frames | None:
    """Learns the frames from a made-up chat.

    Returns None unless the template only appends: the rendering of the chat up to any answer, and up to any generation
    prompt, must be a prefix of its whole text.
    """
    opening_roles = ["system", "user"] if has_system else ["user"]
    roles = [*opening_roles, "assistant", *_EXCHANGE, *_EXCHANGE]
    bare = [{"role": role, "content": PLACEHOLDER} for role in roles]
    spaced = [{"role": role, "content": f" \n{PLACEHOLDER} \n"} for role in roles]
    try:
        between_texts = template.render(bare).split(PLACEHOLDER)
        spaced_text = template.render(spaced)
        if len(between_texts) != len(roles) + 1:
            return None
        generation_prompt = template.render(bare[:-1], add_generation_prompt=True).rpartition(PLACEHOLDER)[2]
        prefixes = [
            template.render(spaced[:turn_count], add_generation_prompt=roles[turn_count - 1] == "user")
            for turn_count in range(len(opening_roles), len(roles) + 1)
        ]
    except Unusable:
        return None
    before_question, before_answer, closing = between_texts[-3:]
    trims = spaced_text == PLACEHOLDER.join(between_texts)
    frames = _Frames(
        between_texts[: len(opening_roles)], before_answer, before_question, len(generation_prompt), closing, trims
    )
    expected, bounds = _joined(frames, spaced)
    return frames if expected == spaced_text and prefixes == [spaced_text[:bound] for bound in bounds] else None
