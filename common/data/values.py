"""What all readers share: limits on a row, numbers that keep their spelling, and structures written as text."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from common.messages import Stop

MAX_ROW_CHARACTERS = 16_000_000
MAX_NESTING = 64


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
    """Column names match whatever their case and the spaces around them."""
    return name.strip().strip("\ufeff").casefold()


def too_deep(where: str) -> Stop:
    return Stop(f"{where}: the row is nested more than {MAX_NESTING} levels deep. Remove or flatten it.")


def is_too_deep(value: Any) -> bool:
    level: list[Any] = [[value]]
    for _ in range(MAX_NESTING + 1):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return False
    return True


def lines(path: Path, text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise TooLarge(path, number)
        yield line.lstrip("\ufeff") if number == 1 else line


def structure(value: Any) -> Any:
    """The list or mapping that a text spells, as JSON or as Python prints one. Anything else comes back as it is."""
    if isinstance(value, str) and re.match(r"\s*[\[{]", value):
        for parser in (json.loads, lambda text: ast.literal_eval(re.sub(r"\}\n\s*\{", "}, {", text.strip()))):
            try:
                with warnings.catch_warnings(action="ignore"):  # Python's, about backslashes
                    parsed = parser(value)  # NumPy prints no commas between objects
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
            if isinstance(parsed, list | dict) and not is_too_deep(parsed):
                return parsed
    return value
