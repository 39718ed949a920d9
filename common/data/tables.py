"""Rows in a table with a header: CSV, TSV, or a spreadsheet. Every cell is text."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

from common.data.conversations import is_message
from common.data.sheets import open_sheets
from common.data.values import MAX_ROW_CHARACTERS, TooLarge, column_key, lines, structure
from common.messages import Stop

_HEADER_SEARCH_LINES = 30
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
MESSAGE_LIST = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value|rank|completion)["']\s*:""")

Table = Iterator[tuple[str, int, dict[str, Any]]]  # each row with its unit and number


def csv_rows(path: Path, text: IO[str], known: Collection[str], notes: Counter[str]) -> Table:
    head = list(itertools.islice(lines(path, text), _HEADER_SEARCH_LINES))
    if not "".join(head).strip():
        return iter(())
    skipped, delimiter = _find_header(path, head, known, notes)
    line_ending = head[skipped][len(head[skipped].rstrip("\r\n")) :]
    csv.field_size_limit(MAX_ROW_CHARACTERS)

    def from_header() -> Iterator[str]:
        text.seek(0)
        return itertools.islice(lines(path, text), skipped, None)

    def numbered() -> Iterator[tuple[int, list[str]]]:
        unquoted = delimiter == "\t" and _has_bare_quotes(from_header(), head[skipped].count("\t"))
        reader = csv.reader(from_header(), delimiter=delimiter, quotechar=None if unquoted else '"', strict=True)
        line = skipped + 1
        try:
            for cells in reader:  # whatever changed the file's line endings changed those in its cells too
                yield line, [cell.replace(line_ending, "\n") for cell in cells] if "\r" in line_ending else cells
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            if "field limit" in str(error):
                raise TooLarge(path, line) from None
            remedy = 'Close the quoted cell, and double each " in it.'
            raise Stop(f"{path} line {line}: the quotes do not add up ({error}). {remedy}") from None

    return _named(path, "line", numbered(), f"Put quotes around cells that hold {delimiter!r} or a line break", notes)


def sheet_rows(path: Path, known: Collection[str], notes: Counter[str]) -> Table:
    """Of the first sheet that names one of our columns, or else of the first that holds anything."""
    with open_sheets(path) as sheets:
        heads = {name: list(itertools.islice(read(), _HEADER_SEARCH_LINES)) for name, read in sheets.items()}
        if not (heads := {name: rows for name, rows in heads.items() if rows}):
            return
        name = max(heads, key=lambda name: any(column_key(cell) in known for _, row in heads[name] for cell in row))
        notes.update(f'the sheet "{other}", not read' for other in heads if other != name)
        as_lines = ["\t".join(" ".join(cell.split()) for cell in row) for _, row in heads[name]]
        skipped, _ = _find_header(path, as_lines, known, notes, "\t")
        last, header = heads[name][skipped]

        def padded() -> Iterator[tuple[int, list[str]]]:
            nonlocal last
            for number, cells in itertools.islice(sheets[name](), skipped, None):
                notes["blank rows, skipped"] += max(0, number - last - 1)
                last = number
                yield number, cells + [""] * (len(header) - len(cells))

        yield from _named(path, "row", padded(), "Name every column", notes)


def _named(path: Path, unit: str, rows: Iterator[tuple[int, list[str]]], remedy: str, notes: Counter[str]) -> Table:
    number, header = next(rows)
    names = [column_key(name) for name in header]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise Stop(f'{path} {unit} {number}: two columns are named "{twice[0]}". Rename one.')
    width = max(index for index, name in enumerate(names) if name) + 1
    for number, cells in rows:
        where = f"{path} {unit} {number}"
        if not "".join(cells).strip():
            notes["blank rows, skipped"] += 1
        elif [column_key(cell) for cell in cells] == names:
            notes["repeated headers, skipped"] += 1
        elif len(cells) < width or "".join(cells[width:]).strip():
            raise Stop(
                f"{where}: the row has {len(cells)} cells, but the header names {width}. {remedy}, and remove notes "
                "that are not rows."
            )
        else:
            if cells[1:] and all(cell.startswith(" ") for cell in cells[1:]):
                notes["rows with a space after each delimiter, which is kept as text"] += 1
            named = list(zip(map(str.strip, header), cells, strict=False))
            notes["cells in a column without a name, skipped"] += sum(bool(c.strip()) for name, c in named if not name)
            yield unit, number, {name: _cell(cell, where) for name, cell in named if name}


def _cell(text: str, where: str) -> Any:
    """Messages, or NeMo-RL's ranked completions. Any other JSON is text."""
    if not MESSAGE_LIST.match(text):
        return text
    value = structure(text)
    if isinstance(value, str) and re.search(r"""["'](role|from|rank)["']\s*:""", text):
        raise Stop(f"{where}: a cell starts like a list of messages, but is not valid JSON. Save the data as JSONL.")
    is_ours = isinstance(value, list) and (is_message(value[0]) or {"rank", "completion"} <= set(value[0]))
    return value if is_ours else text


def _names(cells: list[str]) -> set[str]:
    return {column_key(cell).strip('"') for cell in cells} - {""}


def _find_header(
    path: Path, head: list[str], known: Collection[str], notes: Counter[str], marks: str = ",\t;|"
) -> tuple[int, str]:
    """The header's index and its delimiter: the first line that names columns we know, or else the first wide one."""
    found = None
    for index, line in enumerate(head):
        splits = {mark: _names(line.split(mark)) for mark in marks}
        delimiter = max(splits, key=lambda mark: (len(splits[mark].intersection(known)), len(splits[mark])))
        names, matches = splits[delimiter], len(splits[delimiter].intersection(known))
        # A title may hold a known word, and so may a row of data under a header that we do not know.
        if matches > 1 or (
            matches and found is None and (len(names) == 1 or not _header_follows(head[index + 1 :], known))
        ):
            found = index, delimiter
            break
        if found is None and len(names) > 1 and not line.startswith("sep="):
            found = index, delimiter
    if found is None:
        raise Stop(
            f"{path} line 1: this is neither JSON nor a table with a header, or the file mixes encodings. "
            "Name the columns in line 1, and save it as UTF-8."
        )
    notes["lines above a header, skipped"] += sum(bool(line.strip(f"{found[1]} \r\n")) for line in head[: found[0]])
    return found


def _header_follows(head: list[str], known: Collection[str]) -> bool:
    cells = (_names(re.split(r"[,\t;|]", line)) for line in head[:3])
    return any(len(names) > 1 and names <= set(known) for names in cells)


def _has_bare_quotes(rows: Iterator[str], tabs: int) -> bool:
    """Many programs write TSV with no quoting. Then each row is one line, and some quote is not as CSV would put it."""
    bare = False
    for line in rows:
        if line.strip() and line.count("\t") != tabs:
            return False
        cells = line.rstrip("\r\n").split("\t")
        bare = bare or any('"' in cell and not _QUOTED.fullmatch(cell) for cell in cells)
    return bare
