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

from common.data.readers.json_tables import for_ijson, starts_a_table, table_in
from common.data.readers.values import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    NumberedRows,
    TooLarge,
    WrittenFloat,
    is_message,
    is_too_deep,
    lines,
    too_deep,
)
from common.messages import Stop, first_line

_BEFORE_A_ROW = re.compile(r"\s*[\[,]?\s*")  # an array's opening bracket, or the comma after the previous row
_BEFORE_A_MESSAGE = re.compile(r"[\s\[\],]*")  # any brackets and commas, since one chat may end and the next begin
_LIST_OF_OBJECTS = re.compile(r"(\[\s*)+\{")  # as in [{ or [[{
# A first line that ends in { [ , or : is no whole row, so the file is not one row a line.
_UNFINISHED_FIRST_LINE = re.compile(r"[^\r\n]*[{\[,:][ \t]*[\r\n]")
_BLOCK = 1 << 20  # characters that are read at once
_DEPTH_CHANGE = {"start_map": 1, "end_map": -1}  # by ijson's event


def json_rows(
    path: Path, text: IO[str], head: str, known_columns: Collection[str], notes: Counter[str]
) -> NumberedRows:
    """The rows of a JSON file of any layout. `head` is the start of `text`."""
    if _holds_bare_chats(path, text, head):
        yield from _bare_chats(path, text)
        return
    starts_with_object = head[0] == "{"
    is_multiline = bool(_UNFINISHED_FIRST_LINE.match(head))
    objects: Iterator[tuple[int, dict[str, Any]]]
    if head[0] == "[" or is_multiline:
        objects = ((line, value) for line, value, _ in _json_stream(path, text))
    else:
        objects = _json_lines(path, text)

    # A file that holds exactly one object may be a table, which is allowed to be larger than a row.
    table = None
    first_objects: list[tuple[int, dict[str, Any]]] = []  # up to two, taken out of `objects`, each with its line
    try:
        first_objects += itertools.islice(objects, 1)
    except TooLarge:
        if starts_with_object:
            table = _large_table(path, text, is_multiline, known_columns, notes)
        if not table:
            raise
    else:
        first_objects += itertools.islice(objects, 1)  # the second object, if there is one
        if starts_with_object and len(first_objects) == 1:
            _, only_object = first_objects[0]
            table = table_in(path, only_object, known_columns, notes)

    if table:
        for number, row in enumerate(table, 1):
            yield "row", number, _checked_row(row, f"{path} row {number}")
    else:
        for line, row in itertools.chain(first_objects, objects):
            yield "line", line, row


def _holds_bare_chats(path: Path, text: IO[str], head: str) -> bool:
    """Whether the file's first object is a message in a list, and not a row."""
    if not _LIST_OF_OBJECTS.match(head):
        return False
    _, first_object, _ = next(_json_stream(path, text, in_lists=True))
    text.seek(0)
    return is_message(first_object)


def _bare_chats(path: Path, text: IO[str]) -> NumberedRows:
    """Rows from bare lists of messages, which stand one on each line or in an array."""
    chat_line = 0
    characters = 0
    messages: list[dict[str, Any]] = []
    for line, message, source in _json_stream(path, text, in_lists=True):
        text_before_message = source[: source.index("{")]
        opens_a_list = "[" in text_before_message
        if messages and opens_a_list:
            yield "line", chat_line, {"messages": messages}
            messages = []
        if not messages:
            chat_line = line
            characters = 0
        characters += len(source)
        if characters > MAX_ROW_CHARACTERS:
            raise TooLarge(path, chat_line)
        messages.append(message)
    yield "line", chat_line, {"messages": messages}


def _large_table(
    path: Path, text: IO[str], is_multiline: bool, known_columns: Collection[str], notes: Counter[str]
) -> list[Any] | None:
    """The rows in a first object that is too large for a row, or None unless it is a table and the whole file."""
    text.seek(0)
    with suppress(ValueError, RecursionError, ijson.JSONError):
        if not starts_a_table(text.read(MAX_ROW_CHARACTERS).lstrip("\ufeff"), known_columns, _BLOCK):
            return None
        text.seek(0)
        read_object = text.read if is_multiline else text.readline
        whole = _DECODER.decode(read_object().lstrip("\ufeff"))  # whole, since a table may be stored by column
        if not text.read(_BLOCK).strip():  # nothing follows the object
            return table_in(path, whole, known_columns, notes)
    return None


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        repeated_key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f'the key "{repeated_key}" occurs twice')
    return values


_DECODER = json.JSONDecoder(parse_float=WrittenFloat, object_pairs_hook=_unique_keys)


def _checked_row(value: Any, where: str, may_be_deep: bool = True) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Stop(f"{where}: a row must be a JSON object, but this is a {type(value).__name__}. Name its columns.")
    if may_be_deep and is_too_deep(value):
        raise too_deep(where)
    return value


def _bad_json(path: Path, line: int, cause: object) -> Stop:
    return Stop(f"{path} line {line}: not valid JSON ({cause}). Correct or remove the row.")


def _decode_row(
    path: Path, line: int, source: str, before: re.Pattern[str] | None = None
) -> tuple[int, dict[str, Any]]:
    """Decode the row in `source`, which starts in `line`. Returns the line in which the row itself starts, and the row.

    In a stream, `before` matches the brackets, commas and spaces that lead up to the row.
    """
    start = 0
    if before and (lead := before.match(source)):
        start = lead.end()
    row_line = line + source.count("\n", 0, start)
    if len(source) > MAX_ROW_CHARACTERS:
        raise TooLarge(path, row_line)
    if before and source.startswith("[", start):
        # The row is a list, and it lacks its end because the stream is cut after each object. An empty list takes its
        # place, so that the error says that a row must be an object, and not that the JSON is invalid.
        source = f"{source[:start]}[]"
    try:
        value = _DECODER.raw_decode(source, start)[0] if before else _DECODER.decode(source)
    except RecursionError:
        raise too_deep(f"{path} line {row_line}") from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise _bad_json(path, line + error.lineno - 1, cause) from None
    except ValueError as error:
        raise _bad_json(path, row_line, error) from None
    may_be_deep = source.count("[") + source.count("{") > MAX_NESTING  # cheaper than walking every row
    return row_line, _checked_row(value, f"{path} line {row_line}", may_be_deep)


def _json_lines(path: Path, text: IO[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(lines(path, text), 1):
        if source := line.strip().lstrip("\ufeff"):  # joining files with `cat` leaves byte order marks inside
            yield _decode_row(path, number, source)


def _json_stream(path: Path, text: IO[str], in_lists: bool = False) -> Iterator[tuple[int, dict[str, Any], str]]:
    """The objects of an array, or indented objects one after another, without holding the file in memory.

    Each object comes with its line and its text. With `in_lists`, there may be several arrays, or arrays in an array.
    ijson finds where each object ends. Its values are not used, because it respells numbers and does not know NaN.
    """
    before = _BEFORE_A_MESSAGE if in_lists else _BEFORE_A_ROW
    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events, multiple_values=True)
    line = 1
    depth = 0  # the number of open objects
    source = ""  # the text that the parser has been sent since the last object ended
    # `unsent` is the text that has been read since the last closing brace.
    unsent = text.read(1).lstrip("\ufeff")  # the first character is read alone, to drop a byte order mark
    try:
        while block := text.read(_BLOCK):
            # An object can end only at a closing brace, so the parser is sent the text up to one brace at a time.
            *pieces, unsent = (unsent + block).split("}")
            for piece in pieces:
                source += piece + "}"
                parser.send(for_ijson(piece) + b"}")
                depth += sum(_DEPTH_CHANGE.get(event, 0) for event, _ in events)
                events.clear()
                if not depth:
                    object_line, value = _decode_row(path, line, source, before)
                    yield object_line, value, source
                    line += source.count("\n")
                    source = ""
            if len(source) + len(unsent) > MAX_ROW_CHARACTERS:
                break  # `_decode_row` refuses the row below
        if (source + unsent).strip("[],\r\n\t "):  # more than an array's punctuation is left
            _decode_row(path, line, source + unsent, before)  # raises: the rest is too long, cut short, or no object
        parser.send(unsent.replace(",", "", 1).encode() + b" ")  # a comma after the last row is allowed: drop it
        parser.close()
    except ijson.JSONError as error:
        if source:  # this raises if the json module finds the fault too, and that error has the column
            line, _ = _decode_row(path, line, source, before)
        cause = "the file ends before the array's closing bracket" if "EOF" in str(error) else first_line(error)
        raise _bad_json(path, line, cause) from None
