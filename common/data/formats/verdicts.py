"""Pairs that are given as two responses and a verdict, as in HelpSteer, Chatbot Arena and SHP."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from common.data.formats.columns import CHOSEN, SIDE, Columns
from common.data.formats.masks import ignored
from common.data.formats.turns import Malformed, Message, Unusable, as_number
from common.data.readers.values import column_key, structure
from common.messages import shorten

TIED = "tied"
_HELPSTEER_TURN = re.compile(r"\n?<extra_id_1>(User|Assistant)\n")
# As in `_Shape.read`: -1 if the first response wins, 1 if the second does, and 0 for a tie.
_WINNERS = {"a": -1, "model_a": -1, "response_a": -1, "b": 1, "model_b": 1, "response_b": 1, "1": -1, "2": 1}
_WINNERS |= dict.fromkeys(("tie", "tie (bothbad)", "both_bad", "draw"), 0)


def _by_sign(row: Columns, name: str) -> float:
    strength = as_number(row.take(name), name)
    if abs(strength) > 3:  # strengths run from -3 to 3, and HelpSteer2 writes -100 where neither is valid
        raise Unusable("neither response is valid")
    return strength


def _by_name(row: Columns, name: str) -> float:
    winner = str(row.take(name)).strip().lower().removesuffix(".0")
    if winner not in _WINNERS:
        raise Malformed(f'"{name}" is {shorten(repr(row.get(name)), 40)}. Write a, b or tie.')
    return _WINNERS[winner]


def _by_flags(row: Columns, name: str) -> float:
    """`name` is `winner_model_a`, the flag that says that the first response wins."""
    row.take("winner_tie")  # the other two flags imply it, so it only counts as used
    return _flag(row, "winner_model_b") - _flag(row, name)


def _by_label(row: Columns, name: str) -> float:
    """SHP's label is 1 if the first response wins, and 0 if the second does."""
    return -1 if _flag(row, name) else 1


def _flag(row: Columns, name: str) -> int:
    written = str(row.take(name)).strip().lower()
    if written not in ("0", "1", "0.0", "1.0", "false", "true"):
        raise Malformed(f'"{name}" is {shorten(repr(row.get(name)), 40)}. Write 0 or 1.')
    return int(written in ("1", "1.0", "true"))


class _Shape(NamedTuple):
    """The columns of the two responses and of the verdict, and the function that reads the verdict."""

    first: str
    second: str
    verdict: str
    read: Callable[[Columns, str], float]  # below 0 if the first wins, and 0 for a tie


_SHAPES = (
    _Shape("response1", "response2", "overall_preference", _by_sign),  # HelpSteer3
    _Shape("response_1", "response_2", "preference_strength", _by_sign),  # HelpSteer2
    _Shape("conversation_a", "conversation_b", "winner", _by_name),  # Chatbot Arena, in three releases
    _Shape("response_a", "response_b", "winner", _by_name),
    _Shape("response_a", "response_b", "winner_model_a", _by_flags),
    _Shape("human_ref_a", "human_ref_b", "labels", _by_label),  # SHP
)


def apply_verdict(row: Columns, columns: dict[str, str], needs_responses: bool) -> None:
    """Makes the winner the row's `chosen`, and the loser its `rejected`. A row of another shape is left alone."""
    if row.first(CHOSEN) or "response" in columns:
        if needs_responses:
            _refuse_a_fixed_side(row, columns)
        return
    shape = _shape_of(row)
    if not shape:
        return
    is_shp = shape.first == "human_ref_a"
    if is_shp and row.written("history") and not row.written("prompt"):  # SHP calls its prompt `history`
        row.alias("prompt", "history")
    responses = [row.get(shape.first), row.get(shape.second)]
    if shape.read is _by_sign:
        _split_helpsteer_prompt(row)
    elif shape.read is _by_flags:
        responses = _join_arena_turns(row, shape, responses)
    if not needs_responses:
        return
    verdict = shape.read(row, shape.verdict)
    if verdict == 0:
        raise Unusable(TIED)
    name_for_first, name_for_second = ("chosen", "rejected") if verdict < 0 else ("rejected", "chosen")
    row.alias(name_for_first, shape.first, responses[0])
    row.alias(name_for_second, shape.second, responses[1])


def _shape_of(row: Columns) -> _Shape | None:
    for shape in _SHAPES:
        if row.written(shape.first) and row.written(shape.second) and row.written(shape.verdict):
            return shape
    return None


def _split_helpsteer_prompt(row: Columns) -> None:
    """HelpSteer writes a prompt of several turns as one string with separators."""
    prompt = row.get("prompt")
    if isinstance(prompt, str) and _HELPSTEER_TURN.search(prompt):
        parts = ["User", *_HELPSTEER_TURN.split(prompt)]  # speakers and their texts alternate
        turns = [_turn(speaker.lower(), text) for speaker, text in zip(parts[::2], parts[1::2], strict=True)]
        row.alias("prompt", "prompt", turns)


def _join_arena_turns(row: Columns, shape: _Shape, responses: list[Any]) -> list[Any]:
    """Chatbot Arena may list the questions in `prompt`, and each model's answers in its column.

    The responses then become two whole conversations, and the first question becomes the prompt.
    """
    questions = structure(row.get("prompt"))
    if not isinstance(questions, list):
        return responses
    answer_lists = [structure(response) for response in responses]
    if not all(isinstance(answers, list) and len(answers) == len(questions) for answers in answer_lists):
        raise Malformed(f'"prompt", "{shape.first}" and "{shape.second}" must list as many turns. Correct the row.')
    row.alias("prompt", "prompt", questions[0] if questions else "")
    return [_interleaved(questions, answers) for answers in answer_lists]


def _interleaved(questions: list[Any], answers: list[Any]) -> list[Message]:
    turns = []
    for question, answer in zip(questions, answers, strict=True):
        turns += [_turn("user", question), _turn("assistant", answer)]
    return turns


def _turn(role: str, text: Any) -> Message:
    return {"role": role, "content": text or ""}


def _refuse_a_fixed_side(row: Columns, columns: dict[str, str]) -> None:
    """Refuses a mapping such as --columns chosen=response1, which labels half of the rows with a verdict backwards."""
    side = columns.get("chosen") or columns.get("response") or ""
    verdict = row.unused_verdict()
    if SIDE.fullmatch(side) and verdict and column_key(verdict) not in ignored(columns):
        raise Malformed(
            f'--columns makes "{side}" the better response of every row, but "{verdict}" seems to say which is. '
            f"Leave that mapping out. If it says something else, add ignore={verdict}."
        )
