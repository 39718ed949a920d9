"""Reads rows from one file: JSON, a table, Parquet, Arrow or a document. Only a document is known by its extension.

Values come out as written. `datasets` and pandas are not used for text files, because they guess types.
"""

import lzma
import os
import re
import sys
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from common.data.readers.arrow import ARROW_MAGIC, arrow_rows
from common.data.readers.documents import document_rows, is_document
from common.data.readers.json_rows import json_rows
from common.data.readers.sheets import WORKBOOK_MAGIC
from common.data.readers.tables import SheetChoice, csv_rows, sheet_rows
from common.data.readers.values import NumberedRows
from common.files.images import UnreadableImage
from common.files.text import open_bytes, open_text
from common.messages import Stop

_HEAD_CHARACTERS = 1 << 16  # how much of a text file is read to tell its format
# A "{", or a "[" before a bracket, a string, a digit or the end. A table's header such as [id],[text] is not JSON.
_JSON_START = re.compile(r"\{|\[\s*([\[\]{\"\d]|$)")
# A first line that is a code fence or a comment, and then the start of JSON.
_JSON_AFTER_A_COMMENT = re.compile(r'(```|#|//).*\n\s*[\[{]\s*["{]')


class Row(NamedTuple):
    file: str
    unit: str  # "line" in text files, "row" in the others
    number: int
    values: dict[str, Any]
    hub_folder: Path | None = None  # for a Hub data set: where the Hub's cache has that data set's files

    def locate(self, written: str) -> Path:
        """The file that a path in this row names. Someone else's data set cannot name the files of this machine."""
        if "\0" in written:
            raise UnreadableImage("is no path. Correct it.")
        path = Path(self.file).absolute().parent / os.path.expanduser(written)
        if self.hub_folder and not path.resolve().is_relative_to(self.hub_folder.resolve()):
            raise UnreadableImage(
                "is not among the files that came with its data set. Fetch them all with `hf download --repo-type "
                "dataset`, and pass the data's file as --data."
            )
        return path

    @property
    def where(self) -> str:
        return f"{self.file} {self.unit} {self.number}"


def is_workbook(path: Path) -> bool:
    try:
        with open_bytes(path) as file:
            return file.read(4) in WORKBOOK_MAGIC
    except Exception:  # `read_rows` says what is wrong with it
        return False


def read_rows(
    path: Path, known_columns: Collection[str], notes: Counter[str], sheet: SheetChoice | None = None
) -> Iterator[Row]:
    """The file's rows. A table's header is found by `known_columns`. `notes` counts what was skipped or assumed."""
    line = 0  # the last line of a text file that gave a row, for the error message
    try:
        with open_bytes(path) as file:
            magic = file.read(6)
        if magic.startswith(ARROW_MAGIC):
            for unit, number, values in arrow_rows(path, magic, known_columns):
                yield Row(str(path), unit, number, values)
        elif magic.startswith(WORKBOOK_MAGIC):
            for unit, number, values in sheet_rows(path, known_columns, notes, sheet or SheetChoice()):
                yield Row(str(path), unit, number, values)
        else:
            with open_text(path) as text:
                for unit, line, values in _text_rows(path, text, known_columns, notes):
                    yield Row(str(path), unit, line, values)
    except UnicodeError as error:
        raise Stop(f"{path}, after line {line}: the file mixes encodings ({error}). Save it all as UTF-8.") from None
    except _read_errors() as error:
        raise Stop(f"{path} is unreadable, damaged or cut short ({error}). Check it, or copy it again.") from None


def _text_rows(path: Path, text: TextIO, known_columns: Collection[str], notes: Counter[str]) -> NumberedRows:
    # Adding 0 still creates the key, which fixes this note's position in the report.
    notes["files read as Windows-1252"] += int(text.encoding == "cp1252")
    head = text.read(_HEAD_CHARACTERS).lstrip("\ufeff").lstrip()
    text.seek(0)
    if is_document(path, head, known_columns):
        return document_rows(path, text, notes)
    if _JSON_START.match(head):
        return json_rows(path, text, head, known_columns, notes)
    if _JSON_AFTER_A_COMMENT.match(head):
        raise Stop(f"{path} line 1: JSON cannot have a comment or a code fence before it. Remove that line.")
    return csv_rows(path, text, known_columns, notes)


def _read_errors() -> tuple[type[Exception], ...]:
    """What reading and decompressing can raise. `open_bytes` imports pyzstd only once a file needs it."""
    errors = (OSError, EOFError, zlib.error, lzma.LZMAError)
    if pyzstd := sys.modules.get("pyzstd"):
        return *errors, pyzstd.ZstdError
    return errors
