"""Pairs that are given as two responses and a verdict, as in HelpSteer, Chatbot Arena and SHP."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from common.data.columns import CHOSEN, SIDE, Columns
from common.data.masks import ignored
from common.data.turns import Malformed, Unusable, as_number
from common.data.values import column_key, structure
from common.messages import shorten

TIED = "tied"
_ROLES = "user", "assistant"
_HELPSTEER_TURN = re.compile(r"\n?<extra_id_1>(User|Assistant)\n")
_WINNERS = {"a": -1, "model_a": -1, "response_a": -1, "b": 1, "model_b": 1, "response_b": 1}
_WINNERS |= dict.fromkeys(("tie", "tie (bothbad)", "both_bad", "draw"), 0)


def _by_sign(row: Columns, name: str) -> float:
    if abs(strength := as_number(row.take(name), name)) > 3:  # HelpSteer2 has -100
        raise Unusable("neither response is valid")
    return strength


def _by_name(row: Columns, name: str) -> float:
    if (winner := str(row.take(name)).strip().lower()) not in _WINNERS:
        raise Malformed(f'"{name}" is {shorten(repr(row.get(name)), 40)}. Write a, b or tie.')
    return _WINNERS[winner]


def _by_flags(row: Columns, name: str) -> float:
    row.take("winner_tie")
    return _flag(row, "winner_model_b") - _flag(row, name)


def _by_label(row: Columns, name: str) -> float:
    return -1 if _flag(row, name) else 1


def _flag(row: Columns, name: str) -> int:
    written = str(row.take(name)).strip().lower()
    if written not in ("0", "1", "0.0", "1.0", "false", "true"):
        raise Malformed(f'"{name}" is {shorten(repr(row.get(name)), 40)}. Write 0 or 1.')
    return int(written in ("1", "1.0", "true"))


class _Shape(NamedTuple):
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


def apply_verdict(row: Columns, meanings: dict[str, str], needs_responses: bool) -> None:
    """Makes the winner the row's `chosen`, and the other its `rejected`."""
    if row.first(CHOSEN) or "response" in meanings:
        if needs_responses:
            _refuse_a_fixed_side(row, meanings)
        return
    shape = next((each for each in _SHAPES if all(map(row.written, each[:3]))), None)
    if not shape:
        return
    if shape.first == "human_ref_a" and row.written("history") and not row.written("prompt"):
        row.stand_in("prompt", "history")
    sides = [row.get(shape.first), row.get(shape.second)]
    if shape.read is _by_sign and isinstance(prompt := row.get("prompt"), str) and _HELPSTEER_TURN.search(prompt):
        parts = ["User", *_HELPSTEER_TURN.split(prompt)]
        row.stand_in("prompt", "prompt", _turns(map(str.lower, parts[::2]), parts[1::2]))
    if shape.read is _by_flags and isinstance(questions := structure(row.get("prompt")), list):  # a text for each turn
        answers = [structure(side) for side in sides]
        if not all(isinstance(own, list) and len(own) == len(questions) for own in answers):
            raise Malformed(f'"prompt", "{shape.first}" and "{shape.second}" must list as many turns. Correct the row.')
        row.stand_in("prompt", "prompt", questions[0] if questions else "")
        sides = [
            [turn for pair in zip(questions, own, strict=True) for turn in _turns(_ROLES, pair)] for own in answers
        ]
    if needs_responses:
        if not (verdict := shape.read(row, shape.verdict)):
            raise Unusable(TIED)
        first, second = ("chosen", "rejected") if verdict < 0 else ("rejected", "chosen")
        row.stand_in(first, shape.first, sides[0])
        row.stand_in(second, shape.second, sides[1])


def _turns(roles: Any, texts: Any) -> list[dict[str, Any]]:
    return [{"role": role, "content": text or ""} for role, text in zip(roles, texts, strict=True)]


def _refuse_a_fixed_side(row: Columns, meanings: dict[str, str]) -> None:
    """As with --columns chosen=response1, which labels half of such rows backwards."""
    side = meanings.get("chosen") or meanings.get("response") or ""
    verdict = row.unused_verdict()
    if SIDE.fullmatch(side) and verdict and column_key(verdict) not in ignored(meanings):
        raise Malformed(
            f'--columns makes "{side}" the better response of every row, but "{verdict}" seems to say which is. '
            f"Leave that mapping out. If it says something else, add ignore={verdict}."
        )
