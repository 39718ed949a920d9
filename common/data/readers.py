"""Reads rows from one file: JSON, a table, Parquet or Arrow. The content decides, not the extension.

Values come out as written. `datasets` and pandas are not used for text files, because they guess types.
"""

import json
import lzma
import re
import sys
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from common.data.json_rows import json_rows
from common.data.tables import csv_rows, sheet_rows
from common.data.values import MAX_ROW_CHARACTERS, column_key
from common.files.text import open_bytes, open_text
from common.messages import Stop


class Row(NamedTuple):
    file: str
    unit: str  # "line" in text files, "row" in the others
    number: int
    values: dict[str, Any]

    @property
    def where(self) -> str:
        return f"{self.file} {self.unit} {self.number}"


def read_rows(path: Path, known_columns: Collection[str], notes: Counter[str]) -> Iterator[Row]:
    """The file's rows. `known_columns` find a table's header; `notes` counts what had to be skipped or assumed."""
    line = 0
    try:
        with open_bytes(path) as file:
            magic = file.read(6)
        if magic.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
            yield from _arrow_rows(path, magic, known_columns)
            return
        if magic.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            yield from (Row(str(path), *row) for row in sheet_rows(path, known_columns, notes))
            return
        with open_text(path) as text:
            notes["files read as Windows-1252"] += text.encoding == "cp1252"
            head = text.read(1 << 16).lstrip("\ufeff").lstrip()
            text.seek(0)
            if re.match(r"\{|\[\s*([\[\]{\"\d]|$)", head):
                rows = json_rows(path, text, head, known_columns, notes)
            elif re.match(r'(```|#|//).*\n\s*[\[{]\s*["{]', head):
                raise Stop(f"{path} line 1: JSON cannot have a comment or a code fence before it. Remove that line.")
            else:
                rows = csv_rows(path, text, known_columns, notes)
            for unit, line, values in rows:
                yield Row(str(path), unit, line, values)
    except UnicodeError as error:
        raise Stop(f"{path}, after line {line}: the file mixes encodings ({error}). Save it all as UTF-8.") from None
    except (
        OSError,
        EOFError,
        zlib.error,
        lzma.LZMAError,
        getattr(sys.modules.get("pyzstd"), "ZstdError", EOFError),
    ) as error:
        raise Stop(f"{path} is unreadable, damaged or cut short ({error}). Check it, or copy it again.") from None


def _arrow_rows(path: Path, magic: bytes, known: Collection[str]) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        with open_bytes(path) as file:
            if magic.startswith(b"PAR1"):
                batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=256)
            elif magic == b"ARROW1":
                table = pyarrow.ipc.open_file(file)
                batches = map(table.get_batch, range(table.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(file)
            for batch in batches:
                encoded = _json_columns(batch.schema)
                structured = [
                    field.name
                    for field in batch.schema
                    if "struct<" in str(field.type) and column_key(field.name) in known
                ]
                for values in batch.to_pylist():
                    number += 1
                    where = f"{path} row {number}"
                    if batch.nbytes > MAX_ROW_CHARACTERS and len(repr(values)) > MAX_ROW_CHARACTERS:
                        raise Stop(f"{where}: the row is longer than {MAX_ROW_CHARACTERS:,} characters. Remove it.")
                    decoded = {name: _decode_json(values[name], kind) for name, kind in encoded.items()}
                    padded = {name: _without_nulls(values[name]) for name in structured}
                    yield Row(str(path), "row", number, values | padded | decoded)
    except (pyarrow.ArrowException, OSError) as error:
        raise Stop(f"{path} row {number + 1}: the file is damaged or cut short ({error}). Copy it again.") from None


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object in a column every key that any of them has, as null. Templates would print those."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _json_columns(schema: Any) -> dict[str, Any]:
    """`datasets` stores values of mixed types as JSON strings, under Arrow's JSON type."""
    return {field.name: field.type for field in schema if "arrow.json" in str(field.type)}


def _decode_json(value: Any, kind: Any) -> Any:
    if value is None or "arrow.json" not in str(kind):
        return value
    if isinstance(value, str):
        return json.loads(value)
    if isinstance(value, list):
        return [_decode_json(item, kind.value_type) for item in value]
    return {field.name: _decode_json(value[field.name], field.type) for field in kind}
