"""Tables inside one JSON object, as pandas and `datasets` write them, and objects that wrap a list of rows."""

import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import ijson

from common.data.readers.values import column_key
from common.messages import require

_CHAT_KEYS = {"role", "from", "messages"}  # an object with one of these is a message or a chat, and not a column


def for_ijson(text: str) -> bytes:
    """JSON text as bytes that ijson accepts. It does not know NaN and Infinity, so those become 0."""
    return re.sub("NaN|Infinity", "0", text).encode()


def starts_a_table(start: str, known_columns: Collection[str], block_bytes: int) -> bool:
    """Whether an object that is cut off at a row's limit holds many rows, and is not one row with too much in it."""
    builder = ijson.ObjectBuilder()
    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events)
    encoded = for_ijson(start)
    bytes_since_event = 0  # ijson sends no event while it is inside a string
    for offset in range(0, len(encoded), block_bytes):
        parser.send(encoded[offset : offset + block_bytes])
        bytes_since_event = 0 if events else bytes_since_event + block_bytes
        for event in events:
            builder.event(*event)
        events.clear()
    known_parts = _known_parts(builder.value, known_columns)
    is_mostly_one_string = bytes_since_event >= len(encoded) / 2
    return not is_mostly_one_string and all(map(_may_be_a_column, known_parts))


def table_in(
    path: Path, whole: dict[str, Any], known_columns: Collection[str], notes: Counter[str]
) -> list[Any] | None:
    """The rows in a file's only object, or None if that object is itself a row."""
    parts = list(whole.values())  # each may be a column, a row, a list of rows, or a cell
    known_parts = _known_parts(whole, known_columns)
    if _is_indexed_columns(parts, known_parts, known_columns):  # {"prompt": {"0": ..., "1": ...}, ...}
        return [{name: column[index] for name, column in whole.items()} for index in parts[0]]
    if known_parts:
        are_equal_lists = all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts)
        if are_equal_lists and all(map(_may_be_a_column, known_parts)):  # {"prompt": [...], ...}
            return [dict(zip(whole, cells, strict=True)) for cells in zip(*parts, strict=True)]
        return None
    if all(_is_row(part, known_columns) for part in parts):  # {"0": {"prompt": ...}, "1": ...}
        return parts
    if isinstance(whole.get("columns"), list) and isinstance(whole.get("data"), list):  # pandas' orient="split"
        names = whole["columns"]
        return [dict(zip(names, row, strict=False)) if isinstance(row, list) else row for row in whole["data"]]
    return _wrapped_rows(path, whole, known_columns, notes)


def _known_parts(whole: dict[str, Any], known_columns: Collection[str]) -> list[Any]:
    """The values whose keys are names of known columns."""
    return [value for name, value in whole.items() if column_key(name) in known_columns]


def _may_be_a_column(value: Any) -> bool:
    """Whether `value` is a list or a mapping that may hold many rows' cells, and not one row's messages."""
    if isinstance(value, list):
        return not any(isinstance(item, dict) for item in value)
    return isinstance(value, dict) and not value.keys() & _CHAT_KEYS


def _is_row(value: Any, known_columns: Collection[str]) -> bool:
    return isinstance(value, dict) and any(column_key(name) in known_columns for name in value)


def _is_indexed_columns(parts: list[Any], known_parts: list[Any], known_columns: Collection[str]) -> bool:
    """Whether each of an object's `parts` is a column, which maps the same row labels as the others to cells."""
    if not parts or not all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
        return False
    first = parts[0]
    if all(key.isdigit() for key in first):
        return True
    # Keys that are not numbers may be row labels, or else the fields inside the columns of a single row.
    maps_nested_columns = any("." in name for name in known_columns)  # as in --columns prompt=input.text
    is_nested_row = first.keys() & _CHAT_KEYS or _is_row(first, known_columns) or maps_nested_columns
    return bool(known_parts) and not is_nested_row


def _wrapped_rows(
    path: Path, whole: dict[str, Any], known_columns: Collection[str], notes: Counter[str]
) -> list[Any] | None:
    """The one list of rows in an object such as {"version": 2, "data": [...]}, or None if it has no such list."""
    names = []  # the keys whose values are lists of rows
    for name, part in whole.items():
        if not isinstance(part, list) or not part:
            continue
        if _is_row(part[0], known_columns) or (name == "data" and isinstance(part[0], dict)):
            names.append(name)
    if not names:
        return None
    require(len(names) < 2, f"{path} holds several lists of rows ({', '.join(names)}). Save each in a file of its own.")
    notes.update(f'"{name}" beside the rows, skipped' for name in whole if name != names[0])
    return whole[names[0]]
