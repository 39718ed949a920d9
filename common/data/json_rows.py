"""Rows in JSON: one a line, in an array, indented one after another, or as a table inside one object."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import ijson

from common.data.conversations import is_message
from common.data.values import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    TooLarge,
    WrittenFloat,
    column_key,
    is_too_deep,
    lines,
    too_deep,
)
from common.messages import Stop, first_line, require

_BEFORE_A_ROW = re.compile(r"\s*[\[,]?\s*")
_BEFORE_A_MESSAGE = re.compile(r"[\s\[\],]*")
_BLOCK = 1 << 20
_NESTING = {"start_map": 1, "end_map": -1}


def json_rows(
    path: Path, text: IO[str], head: str, known: Collection[str], notes: Counter[str]
) -> Iterator[tuple[str, int, dict[str, Any]]]:
    """Each row with its unit and number. `head` is the start of `text`."""
    if re.match(r"(\[\s*)+\{", head):
        _, value, _ = next(_json_stream(path, text, in_lists=True))
        text.seek(0)
        if is_message(value):
            yield from _chats(path, text)
            return
    goes_on = re.match(r"[^\r\n]*[{\[,:][ \t]*[\r\n]", head)  # the first object, past the first line
    if head[0] == "[" or goes_on:
        values: Iterator[tuple[int, dict[str, Any]]] = ((line, value) for line, value, _ in _json_stream(path, text))
    else:
        values = _json_lines(path, text)
    first, table = [], None
    try:
        first = list(itertools.islice(values, 1))
    except TooLarge:
        text.seek(0)
        with suppress(ValueError, RecursionError, ijson.JSONError):
            if head[0] == "{" and _starts_a_table(text.read(MAX_ROW_CHARACTERS).lstrip("\ufeff"), known):
                text.seek(0)  # a table has no order to stream by, so it is read whole
                whole = _DECODER.decode((text.read() if goes_on else text.readline()).lstrip("\ufeff"))
                table = None if text.read(_BLOCK).strip() else _table_in(path, whole, known, notes)
        if not table:
            raise
    first += itertools.islice(values, 1)
    if len(first) == 1 and head[0] == "{":
        table = _table_in(path, first[0][1], known, notes)
    if table:
        yield from (("row", n, _checked(row, f"{path} row {n}")) for n, row in enumerate(table, 1))
    else:
        yield from (("line", line, row) for line, row in itertools.chain(first, values))


def _chats(path: Path, text: IO[str]) -> Iterator[tuple[str, int, dict[str, Any]]]:
    """Bare lists of messages: one on each line, or in an array."""
    start = size = 0
    messages: list[dict[str, Any]] = []
    for line, message, source in _json_stream(path, text, in_lists=True):
        if messages and "[" in source[: source.index("{")]:
            yield "line", start, {"messages": messages}
            size, messages = 0, []
        start, size = start if messages else line, size + len(source)
        if size > MAX_ROW_CHARACTERS:
            raise TooLarge(path, start)
        messages.append(message)
    yield "line", start, {"messages": messages}


def _starts_a_table(start: str, known: Collection[str]) -> bool:
    """Whether an object that is cut off at a row's limit holds many rows, and is not one row with too much in it."""
    builder, events = ijson.ObjectBuilder(), ijson.sendable_list()
    parser, encoded, quiet = ijson.basic_parse_coro(events), re.sub("NaN|Infinity", "0", start).encode(), 0
    for at in range(0, len(encoded), _BLOCK):
        parser.send(encoded[at : at + _BLOCK])
        quiet = 0 if events else quiet + _BLOCK
        for event in events:
            builder.event(*event)
        events.clear()

    def is_a_column(value: Any) -> bool:
        if isinstance(value, list):
            return not any(isinstance(item, dict) for item in value)
        return isinstance(value, dict) and not value.keys() & {"role", "from", "messages"}

    ours = [value for name, value in builder.value.items() if column_key(name) in known]
    return quiet < len(encoded) / 2 and all(map(is_a_column, ours))  # most of it is not one string


def _table_in(path: Path, whole: dict[str, Any], known: Collection[str], notes: Counter[str]) -> list[Any] | None:
    """The rows of a file's only object, if it is a table as pandas or `datasets` write one, or wraps a list of rows."""

    def is_row(value: Any) -> bool:
        return isinstance(value, dict) and any(column_key(name) in known for name in value)

    parts, ours = list(whole.values()), [value for name, value in whole.items() if column_key(name) in known]
    if parts and all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):  # by column
        is_nested = parts[0].keys() & {"role", "from", "messages"} or is_row(parts[0]) or "." in "".join(known)
        if all(map(str.isdigit, parts[0])) or (ours and not is_nested):
            return [{name: part[index] for name, part in whole.items()} for index in parts[0]]
    if ours:
        in_lists = all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts)
        if in_lists and not any(isinstance(item, dict) for part in ours for item in part):
            return [dict(zip(whole, cells, strict=True)) for cells in zip(*parts, strict=True)]
        return None
    if all(map(is_row, parts)):  # by index
        return parts
    if isinstance(whole.get("columns"), list) and isinstance(whole.get("data"), list):
        return [
            dict(zip(whole["columns"], row, strict=False)) if isinstance(row, list) else row for row in whole["data"]
        ]
    lists = {name: part for name, part in whole.items() if isinstance(part, list) and part}
    names = [name for name, part in lists.items() if is_row(part[0]) or (name == "data" and isinstance(part[0], dict))]
    require(len(names) < 2, f"{path} holds several lists of rows ({', '.join(names)}). Save each in a file of its own.")
    notes.update(f'"{name}" beside the rows, skipped' for name in whole if names and name not in names)
    return whole[names[0]] if names else None


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        raise ValueError(f'the key "{Counter(key for key, _ in pairs).most_common(1)[0][0]}" occurs twice')
    return values


_DECODER = json.JSONDecoder(parse_float=WrittenFloat, object_pairs_hook=_unique_keys)


def _checked(value: Any, where: str, may_be_deep: bool = True) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Stop(f"{where}: a row must be a JSON object, but this is a {type(value).__name__}. Name its columns.")
    if may_be_deep and is_too_deep(value):
        raise too_deep(where)
    return value


def _bad_json(path: Path, line: int, cause: object) -> Stop:
    return Stop(f"{path} line {line}: not valid JSON ({cause}). Correct or remove the row.")


def _decoded(path: Path, line: int, source: str, before: re.Pattern[str] | None = None) -> tuple[int, dict[str, Any]]:
    """The row in `source`, which starts in `line`, and the row's own line. In a stream, `before` leads to the row."""
    start = skipped.end() if before and (skipped := before.match(source)) else 0
    at = line + source.count("\n", 0, start)
    if len(source) > MAX_ROW_CHARACTERS:
        raise TooLarge(path, at)
    source = f"{source[:start]}[]" if before and source.startswith("[", start) else source  # not cut at its end
    try:
        value = _DECODER.raw_decode(source, start)[0] if before else _DECODER.decode(source)
    except RecursionError:
        raise too_deep(f"{path} line {at}") from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise _bad_json(path, line + error.lineno - 1, cause) from None
    except ValueError as error:
        raise _bad_json(path, at, error) from None
    return at, _checked(value, f"{path} line {at}", source.count("[") + source.count("{") > MAX_NESTING)


def _json_lines(path: Path, text: IO[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    stripped = (line.strip().lstrip("\ufeff") for line in lines(path, text))  # `cat` leaves marks inside
    return (_decoded(path, number, line) for number, line in enumerate(stripped, 1) if line)


def _json_stream(path: Path, text: IO[str], in_lists: bool = False) -> Iterator[tuple[int, dict[str, Any], str]]:
    """The objects of an array, or indented objects one after another, without holding the file in memory.

    Each comes with its line and its text. With `in_lists`, there may be several arrays, or arrays in one.
    ijson finds where each one ends. Its values are not used, because it respells numbers and does not know NaN.
    """
    before = _BEFORE_A_MESSAGE if in_lists else _BEFORE_A_ROW
    parser = ijson.basic_parse_coro(events := ijson.sendable_list(), multiple_values=True)
    line, depth, row, rest = 1, 0, "", text.read(1).lstrip("\ufeff")
    try:
        for block in iter(lambda: text.read(_BLOCK), ""):
            *pieces, rest = (rest + block).split("}")
            for piece in pieces:
                row += piece + "}"
                parser.send(re.sub("NaN|Infinity", "0", piece).encode() + b"}")
                depth += sum(_NESTING.get(event, 0) for event, _ in events)
                events.clear()
                if not depth:
                    yield *_decoded(path, line, row, before), row
                    line, row = line + row.count("\n"), ""
            if len(row) + len(rest) > MAX_ROW_CHARACTERS:
                break
        if (row + rest).strip("[],\r\n\t "):  # it is too long, cut short, or no object
            _decoded(path, line, row + rest, before)
        parser.send(rest.replace(",", "", 1).encode() + b" ")  # a comma may follow the last row
        parser.close()
    except ijson.JSONError as error:
        line = _decoded(path, line, row, before)[0] if row else line  # json's own error would have the column
        cause = "the file ends before the array's closing bracket" if "EOF" in str(error) else first_line(error)
        raise _bad_json(path, line, cause) from None
