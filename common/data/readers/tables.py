"""Rows in a table with a header: CSV, TSV, or a spreadsheet. Every cell is text."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from common.data.readers.sheets import TextRows, open_sheets
from common.data.readers.splits import is_held_out, split_of
from common.data.readers.values import (
    MAX_ROW_CHARACTERS,
    NumberedRows,
    TooLarge,
    column_key,
    is_message,
    lines,
    structure,
)
from common.messages import Stop, require

_HEADER_SEARCH_LINES = 30
_WHOLE_ROW_COLUMNS = ("text", "messages", "conversations")  # each makes a row by itself
# A cell that is quoted as CSV does it, with each quote inside it doubled.
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
# The line under a Markdown table's header, such as |---|:--:|.
_MARKDOWN_RULE = re.compile(r"(?=.*\|)(?=.*-)[\s|:+-]+")
# The start of a list of messages or of ranked completions, told by its first key, as in [{"role": or [{'from':.
MESSAGE_LIST = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value|rank|completion)["']\s*:""")


class SheetChoice(NamedTuple):
    role: str = "any"  # as for `find_source`
    name: str = ""  # from BOOK@SHEET


def csv_rows(path: Path, text: IO[str], known_columns: Collection[str], notes: Counter[str]) -> NumberedRows:
    head = list(itertools.islice(lines(path, text), _HEADER_SEARCH_LINES))
    if not "".join(head).strip():
        return iter(())
    header_index, delimiter = _find_header(path, head, known_columns, notes)
    header = head[header_index]
    next_line = head[header_index + 1] if header_index + 1 < len(head) else ""
    is_markdown = "|" in header and _MARKDOWN_RULE.fullmatch(next_line)
    require(
        not is_markdown,
        f"{path} line {header_index + 2}: this is a Markdown table, whose cells are padded and escaped. "
        "Save it as CSV.",
    )
    # A header of one column shows no delimiter. Unless the file is named as CSV, it is then read as TSV, so that
    # commas in its cells stay text.
    if delimiter not in header and ".csv" not in path.name.lower():
        delimiter = "\t"
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    rows = _csv_cells(path, text, header, header_index, delimiter)
    return _named_rows(path, "line", rows, f"Put quotes around cells that hold {delimiter!r} or a line break", notes)


def _csv_cells(path: Path, text: IO[str], header: str, header_index: int, delimiter: str) -> TextRows:
    """The cells of the header and of each row after it, with the line in which the row starts."""

    def lines_from_header() -> Iterator[str]:
        text.seek(0)
        return itertools.islice(lines(path, text), header_index, None)

    line_ending = header[len(header.rstrip("\r\n")) :]
    is_unquoted = delimiter == "\t" and _has_bare_quotes(lines_from_header(), header.count("\t"))
    reader = csv.reader(lines_from_header(), delimiter=delimiter, quotechar=None if is_unquoted else '"', strict=True)
    line = header_index + 1
    try:
        for cells in reader:
            if "\r" in line_ending:  # whatever changed the file's line endings changed those in its cells too
                cells = [cell.replace(line_ending, "\n") for cell in cells]
            yield line, cells
            line = header_index + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise TooLarge(path, line) from None
        remedy = 'Close the quoted cell, and double each " in it.'
        raise Stop(f"{path} line {line}: the quotes do not add up ({error}). {remedy}") from None


def sheet_rows(path: Path, known_columns: Collection[str], notes: Counter[str], choice: SheetChoice) -> NumberedRows:
    with open_sheets(path) as sheets:
        heads = {}  # the first rows of each sheet that is not empty
        for name, sheet in sheets.items():
            if head := [cells for _, cells in itertools.islice(sheet.read(), _HEADER_SEARCH_LINES)]:
                heads[name] = head
        if not heads:
            return
        visible = [name for name in heads if not sheets[name].is_hidden]
        with_known_columns = [name for name in visible if _names_a_known_column(heads[name], known_columns)]
        chosen = _choose_sheet(path, choice, list(heads), with_known_columns or visible)
        notes.update(f'the sheet "{name}", not read' for name in heads if name != chosen)

        # Each row becomes one line of TSV, so the tabs and line breaks inside its cells become spaces.
        head_as_tsv = ["\t".join(" ".join(cell.split()) for cell in cells) for cells in heads[chosen]]
        header_index, _ = _find_header(path, head_as_tsv, known_columns, notes, delimiters="\t")
        rows = itertools.islice(sheets[chosen].read(), header_index, None)
        padded_rows = _padded(rows, len(heads[chosen][header_index]), notes)
        yield from _named_rows(path, "row", padded_rows, "Name every column", notes)


def _names_a_known_column(rows: list[list[str]], known_columns: Collection[str]) -> bool:
    return any(_column_names(cells).intersection(known_columns) for cells in rows)


def _padded(rows: TextRows, width: int, notes: Counter[str]) -> TextRows:
    """A sheet's rows, padded to the header's width. The gaps in their numbers are counted as blank rows."""
    previous_number = None
    for number, cells in rows:
        blank_rows = 0 if previous_number is None else max(0, number - previous_number - 1)
        notes["blank rows, skipped"] += blank_rows
        previous_number = number
        yield number, cells + [""] * (width - len(cells))


def _choose_sheet(path: Path, choice: SheetChoice, names: list[str], candidates: list[str]) -> str:
    """The sheet that the user named, or else the only candidate whose name suits the role of the rows.

    `names` has every sheet that is not empty. `candidates` has the visible ones, narrowed to those that name a known
    column if any does.
    """
    if choice.name:
        found = [name for name in names if column_key(name) == column_key(choice.name)]
        if not found and choice.name == split_of(Path(path.name), None):  # test.xlsx@test names the file's split
            found = candidates
        problem = f"has no sheet {choice.name!r}"
    else:
        found = _sheets_for_role(choice.role, candidates)
        problem = "has no one sheet that is clearly the data"
    if len(found) != 1:
        example = (found or candidates or names)[0]
        raise Stop(f"{path} {problem} (found: {', '.join(names)}). Name one, as in '{path}@{example}'.")
    return found[0]


def _sheets_for_role(role: str, names: list[str]) -> list[str]:
    for_evaluation = [name for name in names if is_held_out(split_of(Path(name), None))]
    others = [name for name in names if name not in for_evaluation]
    for_training = [name for name in others if split_of(Path(name), None)]  # the only other split is train
    if role == "train":
        return for_training or others
    if role == "eval":
        return for_evaluation or others
    return for_training or names


def _named_rows(path: Path, unit: str, rows: TextRows, remedy: str, notes: Counter[str]) -> NumberedRows:
    """Name each row's cells by the first row, the header. `remedy` is the advice for a row of the wrong width."""
    number, header = next(rows)
    keys = [column_key(name) for name in header]
    if repeated := [key for key, count in Counter(keys).items() if key and count > 1]:
        raise Stop(f'{path} {unit} {number}: two columns are named "{repeated[0]}". Rename one.')
    width = max(index for index, key in enumerate(keys) if key) + 1  # up to the last column that has a name
    for number, cells in rows:
        where = f"{path} {unit} {number}"
        if not "".join(cells).strip():
            notes["blank rows, skipped"] += 1
        elif [column_key(cell) for cell in cells] == keys:
            notes["repeated headers, skipped"] += 1
        elif len(cells) < width or "".join(cells[width:]).strip():
            raise Stop(
                f"{where}: the row has {len(cells)} cells, but the header names {width}. {remedy}, and remove notes "
                "that are not rows."
            )
        else:
            yield unit, number, _row_values(header, cells, where, notes)


def _row_values(header: list[str], cells: list[str], where: str, notes: Counter[str]) -> dict[str, Any]:
    if len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]):
        notes["rows with a space after each delimiter, which is kept as text"] += 1
    named_cells = list(zip(map(str.strip, header), cells, strict=False))
    unnamed_cells = [cell for name, cell in named_cells if not name and cell.strip()]
    notes["cells in a column without a name, skipped"] += len(unnamed_cells)
    return {name: _cell_value(cell, where) for name, cell in named_cells if name}


def _cell_value(text: str, where: str) -> Any:
    """Parse a cell that holds messages, or NeMo-RL's ranked completions. Any other cell stays text, even if JSON."""
    if not MESSAGE_LIST.match(text):
        return text
    value = structure(text)  # still a string if it does not parse
    # These keys are fewer than MESSAGE_LIST's, and may stand anywhere in the cell. An unparsed cell that has only
    # "content", "value" or "completion" stays text.
    if isinstance(value, str) and re.search(r"""["'](role|from|rank)["']\s*:""", text):
        raise Stop(f"{where}: a cell starts like a list of messages, but is not valid JSON. Save the data as JSONL.")
    if isinstance(value, list) and (is_message(value[0]) or {"rank", "completion"} <= set(value[0])):
        return value
    return text


def _column_names(cells: list[str]) -> set[str]:
    """The names that these cells would give as a header."""
    return {column_key(cell).strip('"') for cell in cells} - {""}


def has_clear_header(head: list[str], known_columns: Collection[str]) -> bool:
    """Whether one of a file's first lines is surely a table's header, and no sentence or title."""
    for index, line in enumerate(head[:_HEADER_SEARCH_LINES]):
        _, names = _best_delimiter(line, known_columns, ",\t;|")
        known = names.intersection(known_columns)
        is_enough_for_a_row = len(known) > 1 or (index == 0 and not known.isdisjoint(_WHOLE_ROW_COLUMNS))
        may_be_a_sentence = "\t" not in line and 2 * len(known) < len(names)  # with commas, and a few of our words
        if is_enough_for_a_row and not may_be_a_sentence:
            return True
    return False


def _find_header(
    path: Path, head: list[str], known_columns: Collection[str], notes: Counter[str], delimiters: str = ",\t;|"
) -> tuple[int, str]:
    """The header's index in `head`, and its delimiter. The lines above it are counted as skipped."""
    found = _likeliest_header(head, known_columns, delimiters)
    if found is None:
        raise Stop(
            f"{path} line 1: this is neither JSON nor a table with a header, or the file mixes encodings. "
            "Name the columns in line 1, and save it as UTF-8."
        )
    index, delimiter = found
    skipped_lines = [line for line in head[:index] if line.strip(f"{delimiter} \r\n")]
    notes["lines above a header, skipped"] += len(skipped_lines)
    return index, delimiter


def _likeliest_header(head: list[str], known_columns: Collection[str], delimiters: str) -> tuple[int, str] | None:
    """The index and the delimiter of the line that is most likely the header.

    That is the first line that names known columns, or else the first *wide* line, which has several names of any kind.
    Below a wide line, a header must name at least two known columns.
    """
    first_wide_line = None
    for index, line in enumerate(head):
        delimiter, names = _best_delimiter(line, known_columns, delimiters)
        known_count = len(names.intersection(known_columns))
        if known_count > 1:
            return index, delimiter
        if first_wide_line is not None:  # that line may be the header, so one known word here may be mere data
            continue
        # A title may hold a known word too, but then the real header follows it.
        if known_count:
            is_title = len(names) > 1 and _header_follows(head[index + 1 :], known_columns)
            if not is_title:
                return index, delimiter
        if len(names) > 1 and not line.startswith("sep="):  # Excel may name the delimiter in a line such as "sep=;"
            first_wide_line = index, delimiter
    return first_wide_line


def _best_delimiter(line: str, known_columns: Collection[str], delimiters: str) -> tuple[str, set[str]]:
    """The delimiter that gives the most known names, or on a tie the most names, and the names that it gives."""
    names_by_delimiter = {delimiter: _column_names(line.split(delimiter)) for delimiter in delimiters}

    def score(delimiter: str) -> tuple[int, int]:
        names = names_by_delimiter[delimiter]
        return len(names.intersection(known_columns)), len(names)

    best = max(delimiters, key=score)
    return best, names_by_delimiter[best]


def _header_follows(later_lines: list[str], known_columns: Collection[str]) -> bool:
    """Whether one of the next three lines has several cells, all of which name known columns."""
    for line in later_lines[:3]:
        names = _column_names(re.split(r"[,\t;|]", line))
        if len(names) > 1 and names <= set(known_columns):
            return True
    return False


def _has_bare_quotes(tsv_lines: Iterator[str], header_tabs: int) -> bool:
    """Whether the quotes in a TSV file are plain text, because many programs write TSV with no quoting.

    In such a file each row is one line, and some quote is not where CSV would put it.
    """
    if not header_tabs:  # one column, whose quoted cells may span lines: see if it fails to parse as one column
        try:
            return any(len(cells) > 1 for cells in csv.reader(tsv_lines, delimiter="\t", strict=True))
        except csv.Error:
            return True
    found_bare_quote = False
    for line in tsv_lines:
        if line.strip() and line.count("\t") != header_tabs:
            return False  # the line is not one whole row, so a quoted cell may hold a tab or a line break
        if not found_bare_quote:
            cells = line.rstrip("\r\n").split("\t")
            found_bare_quote = any('"' in cell and not _QUOTED.fullmatch(cell) for cell in cells)
    return found_bare_quote
