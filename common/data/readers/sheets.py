"""Reads the sheets of xlsx, xls and ods files as rows of text."""

import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple
from xml.etree import ElementTree

from common.data.readers.cells import FORMAT_AS_TEXT, error_cell, shown_text, unclear_cell
from common.data.readers.values import MAX_ROW_CHARACTERS
from common.files.text import open_bytes
from common.messages import Stop, first_line, require

TextRows = Iterator[tuple[int, list[str]]]
"""The rows of a table, each with its number and the text of its cells."""

# These are the first bytes of each kind of file.
_ZIP = b"PK\x03\x04"  # xlsx and ods
_XLS = b"\xd0\xcf\x11\xe0"
WORKBOOK_MAGIC = (_ZIP, _XLS)

_MAX_ROWS = 1 << 20
_MAX_COLUMNS = 1 << 14

# These are the XML namespaces of ods.
_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_TEXT = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}"
_STYLE = "{urn:oasis:names:tc:opendocument:xmlns:style:1.0}"


class Sheet(NamedTuple):
    read: Callable[[], TextRows]  # yields the rows that are not blank, from the top on each call
    is_hidden: bool


class Merge(NamedTuple):
    """A cell that is merged down its column. Rows count from 1, and columns from 0."""

    first_row: int
    last_row: int
    column: int


Sheets = dict[str, Sheet]


@contextmanager
def open_sheets(path: Path) -> Iterator[Sheets]:
    """The sheets of an xlsx, ods or xls file, by their names."""
    try:
        with open_bytes(path) as file, warnings.catch_warnings(action="ignore", category=UserWarning):
            if file.read(len(_XLS)) == _XLS:  # checked first, because an xls file may hold a zip too
                yield _xls_sheets(file)
            elif "content.xml" in zipfile.ZipFile(file).namelist():
                yield _ods_sheets(zipfile.ZipFile(file))
            else:
                yield _xlsx_sheets(file)
    except (Stop, MemoryError):
        raise
    except Exception as error:  # the libraries raise whatever their parsers do
        raise Stop(
            f"{path} is a zip or a damaged spreadsheet ({first_line(error)}). Unpack it, or save it again as xlsx."
        ) from None


def _has_text(texts: list[str]) -> bool:
    return bool("".join(texts).strip())


def _fill_merged_cells(rows: TextRows, merges: list[Merge]) -> TextRows:
    """Repeat the text of each merged cell in every row that it spans."""
    waiting = sorted(merges, reverse=True)  # the merge that starts next is last
    spanning: dict[Merge, str] = {}  # the text of each merge that covers the current row
    for number, texts in rows:
        while waiting and waiting[-1].first_row <= number:
            merge = waiting.pop()
            # A merge that starts in a blank row, which `rows` skips, or past the row's last cell, has no text.
            if merge.first_row == number and merge.column < len(texts):
                spanning[merge] = texts[merge.column]
        spanning = {merge: text for merge, text in spanning.items() if number <= merge.last_row}
        width = max((merge.column + 1 for merge in spanning), default=0)
        filled = texts + [""] * (width - len(texts))
        for merge, text in spanning.items():
            filled[merge.column] = text
        yield number, filled


def _xlsx_sheets(file: IO[bytes]) -> Sheets:
    """openpyxl gives either the formulas or their results, so the workbook is opened twice."""
    from openpyxl import load_workbook

    results = load_workbook(file, read_only=True, data_only=True)
    formulas = load_workbook(file, read_only=True, data_only=False)

    def read(name: str, merges: list[Merge]) -> TextRows:
        return _fill_merged_cells(_xlsx_rows(results[name], formulas[name]), merges)

    sheets = {}
    for sheet in results.worksheets:
        merges = _xlsx_merges(file, sheet)
        sheets[sheet.title] = Sheet(partial(read, sheet.title, merges), is_hidden=sheet.sheet_state != "visible")
    return sheets


def _xlsx_rows(results: Any, formulas: Any) -> TextRows:
    """`results` and `formulas` are the same sheet, opened for its computed values and for its formulas."""
    from openpyxl.utils.escape import unescape

    def cell_text(result: Any, formula: Any) -> str:
        if result.value is None:
            is_formula = formula.data_type == "f"
            gave_empty_text = result.data_type == "str"
            if is_formula and not gave_empty_text:
                remedy = "Open the file in a spreadsheet program and save it, so that it is computed."
                return unclear_cell(str(formula.value), formula.coordinate, f"holds a formula with no value. {remedy}")
            return ""
        if result.data_type == "e":
            return error_cell(result.value, result.coordinate)
        if isinstance(result.value, str):
            return unescape(result.value)
        return shown_text(result.value, result.number_format, result.coordinate)

    results.reset_dimensions()  # otherwise every row is padded to the widest
    formulas.reset_dimensions()
    for number, (result_cells, formula_cells) in enumerate(zip(results.rows, formulas.rows, strict=True), 1):
        texts = list(map(cell_text, result_cells, formula_cells))
        if _has_text(texts):
            yield number, texts


def _xlsx_merges(file: IO[bytes], sheet: Any) -> list[Merge]:
    """Read a sheet's merged cells from its XML. openpyxl reads them only if it holds a whole workbook in memory."""
    from openpyxl.utils import range_boundaries

    merges = []
    with zipfile.ZipFile(file).open(sheet._worksheet_path) as xml:
        for _, element in ElementTree.iterparse(xml):
            if element.tag.endswith("}mergeCell"):
                column, first_row, _, last_row = range_boundaries(element.attrib["ref"])
                merges.append(Merge(first_row, last_row, column - 1))
            element.clear()
    return merges


def _xls_sheets(file: IO[bytes]) -> Sheets:
    import xlrd

    file.seek(0)
    book = xlrd.open_workbook(file_contents=file.read(), formatting_info=True, ragged_rows=True)

    def read(sheet: Any) -> TextRows:
        # xlrd counts rows from 0 and `bottom` is one past the last row, so counted from 1, `bottom` is the last row.
        merges = [Merge(top + 1, bottom, left) for top, bottom, left, _ in sheet.merged_cells]
        return _fill_merged_cells(_xls_rows(book, sheet), merges)

    return {sheet.name: Sheet(partial(read, sheet), is_hidden=bool(sheet.visibility)) for sheet in book.sheets()}


def _xls_rows(book: Any, sheet: Any) -> TextRows:
    import xlrd

    def cell_text(cell: Any, address: str) -> str:
        value = cell.value
        if cell.ctype == xlrd.XL_CELL_ERROR:
            return error_cell(xlrd.error_text_from_code[value], address)
        if cell.ctype == xlrd.XL_CELL_BOOLEAN:
            value = bool(value)
        elif cell.ctype == xlrd.XL_CELL_DATE:
            value = xlrd.xldate_as_datetime(value, book.datemode)
        if isinstance(value, str):
            return value
        number_format = book.format_map[book.xf_list[cell.xf_index].format_key].format_str
        return shown_text(value, number_format or "", address)

    for row, cells in enumerate(sheet.get_rows()):
        texts = [cell_text(cell, xlrd.cellname(row, column)) for column, cell in enumerate(cells)]
        if _has_text(texts):
            yield row + 1, texts


def _ods_sheets(archive: zipfile.ZipFile) -> Sheets:
    content = ElementTree.parse(archive.open("content.xml"))
    hiding_styles = {
        style.get(f"{_STYLE}name")
        for style in content.iter(f"{_STYLE}style")
        if any(properties.get(f"{_TABLE}display") == "false" for properties in style)
    }
    sheets = {}
    for table in content.iter(f"{_TABLE}table"):
        is_hidden = table.get(f"{_TABLE}style-name") in hiding_styles
        sheets[table.get(f"{_TABLE}name", "")] = Sheet(partial(_ods_rows, table, archive.filename), is_hidden)
    return sheets


def _ods_rows(table: ElementTree.Element, filename: str | None) -> TextRows:
    rows: list[tuple[int, list[str]]] = []
    merges = []
    number = 1
    for row in table.iter(f"{_TABLE}table-row"):
        copies = int(row.get(f"{_TABLE}number-rows-repeated", 1))
        texts, row_merges = _ods_row(row, number)
        merges += row_merges
        if _has_text(texts):
            require(number + copies <= _MAX_ROWS + 1, f"{filename} has over {_MAX_ROWS:,} rows. Use CSV.")
            rows += ((number + copy, texts) for copy in range(copies))
        number += copies
    return _fill_merged_cells(iter(rows), merges)


def _ods_row(row: ElementTree.Element, row_number: int) -> tuple[list[str], list[Merge]]:
    """The text of a row's cells, up to the last that has any, and the merged cells that start in the row."""
    from openpyxl.utils import get_column_letter

    texts: list[str] = []
    merges = []
    column = 0
    for cell in row:
        text = _ods_cell_text(cell, address=f"{get_column_letter(min(column + 1, _MAX_COLUMNS))}{row_number}")
        copies = min(int(cell.get(f"{_TABLE}number-columns-repeated", 1)), _MAX_COLUMNS - column)
        if text:
            texts += [""] * (column - len(texts))  # the blank cells that came before
            texts += [text] * copies
        rows_spanned = int(cell.get(f"{_TABLE}number-rows-spanned", 1))
        if rows_spanned > 1:
            merges.append(Merge(row_number, row_number + rows_spanned - 1, column))
        column += copies
    return texts, merges


def _ods_cell_text(cell: ElementTree.Element, address: str) -> str:
    """Unlike the other formats, ods stores the text that each cell shows."""
    paragraphs = cell.findall(f"{_TEXT}p")
    text = "\n".join(map(_ods_element_text, paragraphs))
    if any(name.endswith("}value-type") and kind == "error" for name, kind in cell.attrib.items()):
        return error_cell(text, address)
    if not text and (value := cell.get(f"{_OFFICE}value")):
        return unclear_cell(value, address, f"has a value, but no text for it. {FORMAT_AS_TEXT}")
    if not paragraphs and (formula := cell.get(f"{_TABLE}formula")):
        return unclear_cell(formula, address, "holds a formula with no value. Compute it, and save the file again.")
    return text


def _ods_element_text(element: ElementTree.Element) -> str:
    """The text of a paragraph or of an element in it. A tab, a line break and a run of spaces are each an element."""
    if element.tag == f"{_TEXT}s":  # a run of spaces, whose attribute "c" is their count
        text = " " * min(int(element.get(f"{_TEXT}c", 1)), MAX_ROW_CHARACTERS)
    elif element.tag == f"{_TEXT}tab":
        text = "\t"
    elif element.tag == f"{_TEXT}line-break":
        text = "\n"
    else:
        text = element.text or ""
    return text + "".join(_ods_element_text(child) + (child.tail or "") for child in element)
