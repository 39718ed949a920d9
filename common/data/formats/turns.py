"""The forms that a row's text takes once it is read, and the two ways in which reading it can fail."""

import json
import math
import re
from collections.abc import Iterable
from typing import Any

from common.data.readers.values import WrittenFloat, structure
from common.messages import shorten

Message = dict[str, Any]
"""A turn has `role` and `content`, both text, and may have more, such as an assistant's `tool_calls` and reasoning."""

Text = str | list[Message]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_DECIMAL_COMMA = re.compile(r"\s*[-+]?\d+,\d+\s*")
_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2},\d{3}\s*")


class Malformed(Exception):
    """The row is wrong and the run must stop. The caller adds the file and line."""


class Unusable(Exception):
    """The row is well formed but cannot be trained on. It is dropped and counted under this reason."""


def as_messages(text: Text, role: str) -> list[Message]:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def is_empty(text: Text) -> bool:
    """Whether no turn has text, a tool call or reasoning."""
    for turn in as_messages(text, "user"):
        if turn["content"].strip() or turn.get("tool_calls") or any(map(turn.get, REASONING_FIELDS)):
            return False
    return True


def all_turns(texts: Iterable[Text]) -> list[Message]:
    """The turns of several texts in one list. A string counts as a user's turn."""
    return [turn for text in texts for turn in as_messages(text, "user")]


def as_string(value: Any, name: str) -> str:
    """Text, or a number as it was written. `name` is the column to blame for any other value."""
    if isinstance(value, WrittenFloat):
        return value.text
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
        return str(value)
    raise Malformed(f'"{name}" must be text or messages, but it is {shorten(repr(value), 60)}. Correct the row.')


def as_number(value: Any, name: str) -> float:
    """A finite number. A decimal comma is accepted, unless it could also separate thousands."""
    if isinstance(value, str) and _THOUSANDS.fullmatch(value):
        readings = f"{value.replace(',', '.')} or {value.replace(',', '')}"
        raise Malformed(f'"{name}" is {value}, which could mean {readings}. Write one of those.')
    if isinstance(value, str) and _DECIMAL_COMMA.fullmatch(value):
        value = value.replace(",", ".")
    try:
        if not isinstance(value, bool) and abs(float(value)) < 1e30:  # NaN and infinity fail this test too
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise Malformed(f'"{name}" must be a finite number such as 0.5, but it is {shorten(repr(value), 60)}. Correct it.')


def as_structure(value: Any, name: str) -> Any:
    """Decodes text that spells JSON or Python, however often it was encoded. Other values come back as they are."""
    while isinstance(value := structure(value), str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise Malformed(f'"{name}" is not valid JSON: {shorten(value, 60)!r}. Correct the row.') from None
    return value
