"""What all readers share: limits on a row, numbers that keep their spelling, and structures written as text."""

import ast
import json
import math
import re
import shlex
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from common.messages import Stop

MAX_ROW_CHARACTERS = 16_000_000
MAX_NESTING = 64

NumberedRows = Iterator[tuple[str, int, dict[str, Any]]]
"""What a reader yields for each row: its unit ("line" or "row"), its number in the file, and its values."""


class TooLarge(Stop):
    def __init__(self, path: Path, line: int) -> None:
        super().__init__(f"{path} line {line}: the row is longer than {MAX_ROW_CHARACTERS:,} characters. Remove it.")


class WrittenFloat(float):
    """A JSON number that remembers its spelling, for when it stands where text is expected: 7.50 is not 7.5."""

    def __init__(self, text: str) -> None:
        self.text = text


class UnclearCell(str):
    """A spreadsheet's cell whose text we cannot be sure of. Reading it as part of a row stops with its `problem`."""

    problem: str


def column_key(name: str) -> str:
    """The form in which column names are compared: without regard to case or to the spaces around them."""
    return name.strip().strip("\ufeff").casefold()


def columns_flag(**mapping: str) -> str:
    """The --columns flag as it must be typed into a shell, for use in a message."""
    return shlex.join(["--columns", *(f"{standard_name}={name}" for standard_name, name in mapping.items())])


def is_null(value: Any) -> bool:
    """Whether a value is None or NaN, which pandas writes for a cell without a value."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_blank(value: Any) -> bool:
    is_white_space = isinstance(value, str) and value.strip() == ""
    return is_white_space or is_null(value)


def size_of(value: Any, with_bytes: bool) -> int:
    """About how many characters a value has, at any depth. Bytes, as of an image, count only `with_bytes`."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return sum(size_of(item, with_bytes) for item in value)
    if isinstance(value, str) or (with_bytes and isinstance(value, bytes)):
        return len(value)
    return 1


def too_deep(where: str) -> Stop:
    return Stop(f"{where}: the row is nested more than {MAX_NESTING} levels deep. Remove or flatten it.")


def is_too_deep(value: Any) -> bool:
    """Whether lists and mappings are nested more than `MAX_NESTING` levels deep, counting `value` itself."""
    level: list[Any] = [[value]]  # the lists and mappings at one depth, starting with a wrapper around `value`
    for _depth in range(1, MAX_NESTING + 2):  # anything that is found at depth MAX_NESTING + 1 is too deep
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True


def lines(path: Path, text: IO[str]) -> Iterator[str]:
    """The lines of a file, without a byte order mark. A line that is too long is refused before it is read whole."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise TooLarge(path, number)
        yield line.lstrip("\ufeff") if number == 1 else line


def structure(value: Any) -> Any:
    """The list or mapping that a text spells, as JSON or as Python prints one. Anything else comes back as it is."""
    if not isinstance(value, str) or not re.match(r"\s*[\[{]", value):
        return value
    for parse in (json.loads, _python_literal):
        try:
            with warnings.catch_warnings(action="ignore"):  # Python warns about unknown backslash escapes
                parsed = parse(value)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(parsed, list | dict) and not is_too_deep(parsed):
            return parsed
    return value


def _python_literal(text: str) -> Any:
    with_commas = re.sub(r"\}\n\s*\{", "}, {", text.strip())  # NumPy prints no commas between objects
    return ast.literal_eval(with_commas)


def is_message(value: Any) -> bool:
    """Whether `value` has the keys of a chat message. Its role may still be wrong."""
    if not isinstance(value, dict):
        return False
    return bool(value.keys() & {"role", "from"} and value.keys() & {"content", "value", "tool_calls", "function_call"})
