"""Reads a .txt or .md file as one row of plain text."""

import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import TextIO

from common.data.readers.splits import COMPRESSION
from common.data.readers.tables import has_clear_header
from common.data.readers.values import MAX_ROW_CHARACTERS, NumberedRows
from common.messages import require

EXTENSIONS = (".txt", ".md")
_JSON_ROW = re.compile(r'[\s\[]*\{\s*"')


def _extension(path: Path) -> str:
    return Path(COMPRESSION.sub("", path.name)).suffix.lower()


def has_document_extension(path: Path) -> bool:
    return _extension(path) in EXTENSIONS


def is_document(path: Path, head: str, known_columns: Collection[str]) -> bool:
    """Whether a text file that starts with `head` is a document, for a script that reads a column `text`.

    People also save rows as .txt, as Excel does, so such a file is rows if it starts as JSON or as a table.
    """
    if "text" not in known_columns or not has_document_extension(path):
        return False
    if _extension(path) == ".txt":
        return not _JSON_ROW.match(head) and not has_clear_header(head.splitlines(), known_columns)
    return True


def document_rows(path: Path, text: TextIO, notes: Counter[str]) -> NumberedRows:
    content = text.read(MAX_ROW_CHARACTERS + 1)
    require(
        len(content) <= MAX_ROW_CHARACTERS,
        f"{path} line 1: a document may have {MAX_ROW_CHARACTERS:,} characters, and this one has more. Divide it into "
        "several files, as `split -C 10M --additional-suffix .txt` does, and pass their folder.",
    )
    notes["files read as one document each"] += 1
    yield "line", 1, {"text": re.sub(r"\r\n?", "\n", content.removeprefix("\ufeff"))}
