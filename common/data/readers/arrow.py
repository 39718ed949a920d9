"""Rows in Parquet and Arrow files."""

import json
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import IO, Any

from common.data.readers.values import MAX_ROW_CHARACTERS, NumberedRows, column_key, size_of
from common.files.text import open_bytes
from common.messages import Stop

# These are the first bytes of each kind of file.
_PARQUET = b"PAR1"
_ARROW_FILE = b"ARROW1"
_ARROW_STREAM = b"\xff\xff\xff\xff"
ARROW_MAGIC = (_PARQUET, _ARROW_FILE, _ARROW_STREAM)


def arrow_rows(path: Path, magic: bytes, known_columns: Collection[str]) -> NumberedRows:
    """The rows of a file whose first six bytes are `magic`."""
    import pyarrow

    number = 0
    try:
        with open_bytes(path) as file:
            for batch in _batches(file, magic):
                json_types = _json_columns(batch.schema)
                struct_columns = _struct_columns(batch.schema, known_columns)
                may_be_too_long = batch.nbytes > MAX_ROW_CHARACTERS  # measuring every row would be slow
                for values in batch.to_pylist():
                    number += 1
                    if may_be_too_long and size_of(values, with_bytes=False) > MAX_ROW_CHARACTERS:
                        problem = f"the row is longer than {MAX_ROW_CHARACTERS:,} characters"
                        raise Stop(f"{path} row {number}: {problem}. Remove it.")
                    decoded = {name: _decode_json(values[name], json_types[name]) for name in json_types}
                    without_nulls = {name: _without_nulls(values[name]) for name in struct_columns}
                    yield "row", number, values | without_nulls | decoded
    except (pyarrow.ArrowException, OSError) as error:
        raise Stop(f"{path} row {number + 1}: the file is damaged or cut short ({error}). Copy it again.") from None


def _batches(file: IO[bytes], magic: bytes) -> Iterable[Any]:
    import pyarrow
    import pyarrow.parquet

    if magic.startswith(_PARQUET):
        # Without these settings, a whole group of rows is read at once, and with images that can be gigabytes.
        return pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=2**20).iter_batches(batch_size=256)
    if magic == _ARROW_FILE:
        reader = pyarrow.ipc.open_file(file)
        return map(reader.get_batch, range(reader.num_record_batches))
    return pyarrow.ipc.open_stream(file)


def _struct_columns(schema: Any, known_columns: Collection[str]) -> list[str]:
    """The names of the known columns that hold objects, at any depth."""
    return [field.name for field in schema if "struct<" in str(field.type) and column_key(field.name) in known_columns]


def _without_nulls(value: Any) -> Any:
    """Remove null fields, which templates would print. Arrow pads each object to all the keys in its column."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value


def _json_columns(schema: Any) -> dict[str, Any]:
    """The type of each column that holds Arrow's JSON type, under which `datasets` stores values of mixed types."""
    return {field.name: field.type for field in schema if "arrow.json" in str(field.type)}


def _decode_json(value: Any, arrow_type: Any) -> Any:
    """Parse the JSON strings in a value whose Arrow type is `arrow_type`, at any depth."""
    if value is None or "arrow.json" not in str(arrow_type):
        return value
    if isinstance(value, str):
        return json.loads(value)
    if isinstance(value, list):
        return [_decode_json(item, arrow_type.value_type) for item in value]
    return {field.name: _decode_json(value[field.name], field.type) for field in arrow_type}
