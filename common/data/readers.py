"""Reads rows from one file: JSONL, a JSON array, CSV, TSV, Parquet or Arrow. The content decides, not the extension.

Values come out as written. `datasets` and pandas are not used for text files, because they guess types.
"""

import ast
import csv
import gzip
import itertools
import json
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import ijson

from common.files import open_bytes, open_text
from common.messages import Stop, first_line

MAX_ROW_CHARACTERS = 16_000_000
MAX_NESTING = 64
_HEADER_SEARCH_LINES = 30
_NOT_TEXT = {b"PK\x03\x04": "a zip or a spreadsheet", b"\xd0\xcf\x11\xe0": "a spreadsheet", b"(\xb5/\xfd": "zstd"}
_BEFORE_A_ROW = re.compile(r"\s*[\[,]?\s*")
_NESTING = {"start_map": 1, "end_map": -1}
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_MESSAGE_LIST = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value|rank|completion)["']\s*:""")


class Row(NamedTuple):
    file: str
    unit: str  # "line" in text files, "row" in the others
    number: int
    values: dict[str, Any]

    @property
    def where(self) -> str:
        return f"{self.file} {self.unit} {self.number}"


class WrittenFloat(float):
    """A JSON number that remembers its spelling, for when it stands where text is expected: 7.50 is not 7.5."""

    def __init__(self, text: str) -> None:
        self.text = text


def column_key(name: str) -> str:
    """Column names match whatever their case and the spaces around them."""
    return name.strip().strip("\ufeff").casefold()


def read_rows(path: Path, known_columns: Collection[str], notes: Counter[str]) -> Iterator[Row]:
    """The file's rows. `known_columns` find a table's header; `notes` counts what had to be skipped or assumed."""
    line = 0
    try:
        with open_bytes(path) as file:
            magic = file.read(6)
        if magic.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
            yield from _arrow_rows(path, magic, known_columns)
            return
        if magic[:4] in _NOT_TEXT:
            raise Stop(f"{path} is {_NOT_TEXT[magic[:4]]}, not text. Unpack it, or save it as CSV, JSONL or Parquet.")
        with open_text(path) as text:
            notes["files read as Windows-1252"] += text.encoding == "cp1252"
            head = text.read(1 << 16).lstrip("\ufeff").lstrip()
            text.seek(0)
            if re.match(r"\[\s*([\[\]{\"\d]|$)", head):
                values = _json_stream(path, text)
            elif head.startswith("{"):
                indented = head.partition("\n")[0].strip() == "{"
                values = _json_stream(path, text) if indented else _json_lines(path, text)
            elif re.match(r'(```|#|//).*\n\s*[\[{]\s*["{]', head):
                raise Stop(f"{path} line 1: JSON cannot have a comment or a code fence before it. Remove that line.")
            else:
                values = _table(path, text, known_columns, notes)
            for line, value in values:
                yield Row(str(path), "line", line, value)
    except UnicodeError as error:
        raise Stop(f"{path}, after line {line}: the file mixes encodings ({error}). Save it all as UTF-8.") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise Stop(f"{path}: the gzip data is damaged or cut short ({error}). Copy the file again.") from None


def _too_large(path: Path, line: int) -> Stop:
    return Stop(f"{path} line {line}: the row is longer than {MAX_ROW_CHARACTERS:,} characters. Remove or split it.")


def _too_deep(where: str) -> Stop:
    return Stop(f"{where}: the row is nested more than {MAX_NESTING} levels deep. Remove or flatten it.")


def _lines(path: Path, text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise _too_large(path, number)
        yield line.lstrip("\ufeff") if number == 1 else line


# JSON


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        raise ValueError(f'the key "{Counter(key for key, _ in pairs).most_common(1)[0][0]}" occurs twice')
    return values


_DECODER = json.JSONDecoder(parse_float=WrittenFloat, object_pairs_hook=_unique_keys)


def _checked(value: Any, source: str, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Stop(f"{where}: a row must be a JSON object, but this is a {type(value).__name__}. Name its columns.")
    if source.count("[") + source.count("{") > MAX_NESTING:
        level: list[Any] = [value]
        for _ in range(MAX_NESTING):
            children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
            level = [child for child in children if isinstance(child, dict | list)]
        if level:
            raise _too_deep(where)
    return value


def _bad_json(path: Path, line: int, cause: object) -> Stop:
    return Stop(f"{path} line {line}: not valid JSON ({cause}). Correct or remove the row.")


def _decoded(path: Path, line: int, source: str, in_stream: bool = False) -> tuple[int, dict[str, Any]]:
    """The row in `source`, which starts in `line`, and the line of its first character."""
    start = _BEFORE_A_ROW.match(source).end() if in_stream else 0  # type: ignore[union-attr]
    at = line + source.count("\n", 0, start)
    if len(source) > MAX_ROW_CHARACTERS:
        raise _too_large(path, at)
    source = f"{source[:start]}[]" if in_stream and source.startswith("[", start) else source  # not cut at its end
    try:
        value = _DECODER.raw_decode(source, start)[0] if in_stream else _DECODER.decode(source)
    except RecursionError:
        raise _too_deep(f"{path} line {at}") from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise _bad_json(path, line + error.lineno - 1, cause) from None
    except ValueError as error:
        raise _bad_json(path, at, error) from None
    return at, _checked(value, source, f"{path} line {at}")


def _json_lines(path: Path, text: IO[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    lines = (line.strip().lstrip("\ufeff") for line in _lines(path, text))  # files joined by `cat` have marks inside
    return (_decoded(path, number, line) for number, line in enumerate(lines, 1) if line)


def _json_stream(path: Path, text: IO[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """The objects of an array, or indented objects one after another, without holding the file in memory.

    ijson finds where each one ends. Its values are not used, because it respells numbers and does not know NaN.
    """
    parser = ijson.basic_parse_coro(events := ijson.sendable_list(), multiple_values=True)
    line, depth, row, rest = 1, 0, "", text.read(1).lstrip("\ufeff")
    try:
        for block in iter(lambda: text.read(1 << 20), ""):
            *pieces, rest = (rest + block).split("}")
            for piece in pieces:
                row += piece + "}"
                parser.send(re.sub("NaN|Infinity", "0", piece).encode() + b"}")
                depth += sum(_NESTING.get(event, 0) for event, _ in events)
                events.clear()
                if not depth:
                    yield _decoded(path, line, row, in_stream=True)
                    line, row = line + row.count("\n"), ""
            if len(row) + len(rest) > MAX_ROW_CHARACTERS:
                break
        if (row + rest).strip("[],\r\n\t "):  # it is too long, cut short, or no object
            _decoded(path, line, row + rest, in_stream=True)
        parser.send(rest.replace(",", "", 1).encode() + b" ")  # a comma may follow the last row
        parser.close()
    except ijson.JSONError as error:
        line = _decoded(path, line, row, in_stream=True)[0] if row else line  # json's own error would have the column
        cause = "the file ends before the array's closing bracket" if "EOF" in str(error) else first_line(error)
        raise _bad_json(path, line, cause) from None


# CSV and TSV


def _names(cells: list[str]) -> set[str]:
    return {column_key(cell).strip('"') for cell in cells} - {""}


def _find_header(path: Path, lines: list[str], known: Collection[str]) -> tuple[int, str]:
    """The header's index and its delimiter: the first line that names columns we know, or else the first wide one."""
    first_wide = None
    for index, line in enumerate(lines):
        splits = {mark: _names(line.split(mark)) for mark in ",\t;|"}
        delimiter = max(splits, key=lambda mark: (len(splits[mark].intersection(known)), len(splits[mark])))
        names, matches = splits[delimiter], len(splits[delimiter].intersection(known))
        # A title may hold a known word, and so may a row of data under a header that we do not know.
        if matches > 1 or (
            matches and first_wide is None and (len(names) == 1 or not _header_follows(lines[index + 1 :], known))
        ):
            return index, delimiter
        if first_wide is None and len(names) > 1 and not line.startswith("sep="):
            first_wide = index, delimiter
    if first_wide is None:
        raise Stop(
            f"{path} line 1: this is neither JSON nor a table with a header, or the file mixes encodings. "
            "Name the columns in line 1, and save it as UTF-8."
        )
    return first_wide


def _header_follows(lines: list[str], known: Collection[str]) -> bool:
    cells = (_names(re.split(r"[,\t;|]", line)) for line in lines[:3])
    return any(len(names) > 1 and names <= set(known) for names in cells)


def _has_bare_quotes(lines: Iterator[str], tabs: int) -> bool:
    """Many programs write TSV with no quoting. Then each row is one line, and some quote is not as CSV would put it."""
    bare = False
    for line in lines:
        if line.strip() and line.count("\t") != tabs:
            return False
        cells = line.rstrip("\r\n").split("\t")
        bare = bare or any('"' in cell and not _QUOTED.fullmatch(cell) for cell in cells)
    return bare


def _table(path: Path, text: IO[str], known: Collection[str], notes: Counter[str]) -> Iterator[tuple[int, Any]]:
    head = list(itertools.islice(_lines(path, text), _HEADER_SEARCH_LINES))
    if not "".join(head).strip():
        return
    skipped, delimiter = _find_header(path, head, known)
    notes["lines above a header, skipped"] += sum(bool(line.strip(f"{delimiter} \r\n")) for line in head[:skipped])
    line_ending = head[skipped][len(head[skipped].rstrip("\r\n")) :]
    csv.field_size_limit(MAX_ROW_CHARACTERS)

    def from_header() -> Iterator[str]:
        text.seek(0)
        return itertools.islice(_lines(path, text), skipped, None)

    unquoted = delimiter == "\t" and _has_bare_quotes(from_header(), head[skipped].count("\t"))
    reader = csv.reader(from_header(), delimiter=delimiter, quotechar=None if unquoted else '"', strict=True)
    line = skipped + 1
    try:
        header = next(reader)
        names = [column_key(name) for name in header]
        if twice := [name for name, count in Counter(names).items() if name and count > 1]:
            raise Stop(f'{path} line {line}: two columns are named "{twice[0]}". Rename one.')
        width = max(index for index, name in enumerate(names) if name) + 1
        line = skipped + reader.line_num + 1
        for cells in reader:
            if not "".join(cells).strip():
                notes["blank rows, skipped"] += 1
            elif [column_key(cell) for cell in cells] == names:
                notes["repeated headers, skipped"] += 1
            elif len(cells) < width or "".join(cells[width:]).strip():
                raise Stop(
                    f"{path} line {line}: the row has {len(cells)} cells, but the header names {width}. Put quotes "
                    f"around cells that hold {delimiter!r} or a line break, and remove notes that are not rows."
                )
            else:
                if cells[1:] and all(cell.startswith(" ") for cell in cells[1:]):
                    notes["rows with a space after each delimiter, which is kept as text"] += 1
                if "\r" in line_ending:  # whatever changed the file's line endings changed those in its cells too
                    cells = [cell.replace(line_ending, "\n") for cell in cells]
                named = ((name.strip(), cell) for name, cell in zip(header, cells, strict=False) if name.strip())
                yield line, {name: _cell(cell, f"{path} line {line}") for name, cell in named}
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise _too_large(path, line) from None
        raise Stop(
            f'{path} line {line}: the quotes do not add up ({error}). Close the quoted cell, and double each " in it.'
        ) from None


def _cell(text: str, where: str) -> Any:
    """A cell is text, unless it holds a list of messages as JSON or as pandas prints one."""
    if not _MESSAGE_LIST.match(text):
        return text
    for parser in (json.loads, lambda text: ast.literal_eval(re.sub(r"\}\n\s*\{", "}, {", text))):  # NumPy omits commas
        try:
            return _checked({"cell": parser(text)}, text, where)["cell"]
        except (ValueError, SyntaxError, TypeError):
            continue
        except (RecursionError, MemoryError):
            raise _too_deep(where) from None
    raise Stop(f"{where}: a cell starts like a list of messages, but is not valid JSON. Save the data as JSONL.")


# Parquet and Arrow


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
