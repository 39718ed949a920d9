"""A spreadsheet's cells as the text that it shows, which is what it would save as CSV."""

import functools
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import date, time
from decimal import ROUND_HALF_UP, Context, Decimal
from pathlib import Path
from typing import IO, Any
from xml.etree import ElementTree

from common.data.values import MAX_ROW_CHARACTERS, UnclearCell
from common.files.text import open_bytes
from common.messages import Stop, first_line, require

Cells = Iterator[tuple[int, list[str]]]  # each row that is not blank, with its number
Sheets = dict[str, Callable[[], Cells]]

_MAX_ROWS, _MAX_COLUMNS = 1 << 20, 1 << 14
_LITERAL = r'(?:"[^"]*"|\\.|\[\$[^\]]*\]|[$€£¥ %])*'
_NUMBER_FORMAT = re.compile(rf"({_LITERAL})(#,##)?(0+)(?:\.(0+))?({_LITERAL})(?:_.)?")
_DATE_FORMATS = {"yyyy-mm-dd": "%Y-%m-%d", "yyyy-mm-dd hh:mm:ss": "%Y-%m-%d %H:%M:%S", "hh:mm:ss": "%H:%M:%S"}
_DATE_FORMATS |= {"yyyy-mm-dd h:mm:ss": "%Y-%m-%d %-H:%M:%S", "h:mm:ss": "%-H:%M:%S"}
_AS_TEXT = "Format it as text, or save the sheet as CSV."
_OFFICE, _TABLE, _TEXT = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}" for name in ("office", "table", "text")
)


@contextmanager
def open_sheets(path: Path) -> Iterator[Sheets]:
    """Of an xlsx, ods or xls file: a function that reads each sheet, by its name."""
    try:
        with open_bytes(path) as file, warnings.catch_warnings(action="ignore", category=UserWarning):
            if not zipfile.is_zipfile(file):
                yield _xls(file)
            elif "content.xml" in zipfile.ZipFile(file).namelist():
                yield _ods(zipfile.ZipFile(file))
            else:
                yield _xlsx(file)
    except (Stop, MemoryError):
        raise
    except Exception as error:  # the libraries raise whatever their parsers do
        raise Stop(
            f"{path} is a zip or a damaged spreadsheet ({first_line(error)}). Unpack it, or save it again as xlsx."
        ) from None


def _xlsx(file: IO[bytes]) -> Sheets:
    from openpyxl import load_workbook
    from openpyxl.utils.escape import unescape

    results, formulas = (load_workbook(file, read_only=True, data_only=only) for only in (True, False))

    def text(cell: Any, written: Any) -> str:
        if cell.value is None and written.data_type == "f" and cell.data_type != "str":
            remedy = "Open the file in a spreadsheet program and save it, so that it is computed."
            return _unclear(str(written.value), written.coordinate, f"holds a formula with no value. {remedy}")
        if cell.value is None:
            return ""
        if cell.data_type == "e":
            return _error(cell.value, cell.coordinate)
        return (
            unescape(cell.value)
            if isinstance(cell.value, str)
            else _shown(cell.value, cell.number_format, cell.coordinate)
        )

    def read(name: str) -> Cells:
        for book in (results, formulas):
            book[name].reset_dimensions()  # or every row is padded to the widest
        for number, (cells, written) in enumerate(zip(results[name].rows, formulas[name].rows, strict=True), 1):
            if cells and "".join(texts := list(map(text, cells, written))).strip():
                yield number, texts

    return {sheet.title: functools.partial(read, sheet.title) for sheet in results.worksheets}


def _xls(file: IO[bytes]) -> Sheets:
    import xlrd

    file.seek(0)
    book = xlrd.open_workbook(file_contents=file.read(), formatting_info=True, ragged_rows=True)

    def text(cell: Any, place: str) -> str:
        if cell.ctype == xlrd.XL_CELL_ERROR:
            return _error(xlrd.error_text_from_code[cell.value], place)
        value = bool(cell.value) if cell.ctype == xlrd.XL_CELL_BOOLEAN else cell.value
        value = xlrd.xldate_as_datetime(value, book.datemode) if cell.ctype == xlrd.XL_CELL_DATE else value
        if isinstance(value, str):
            return value
        return _shown(value, book.format_map[book.xf_list[cell.xf_index].format_key].format_str or "", place)

    def read(sheet: Any) -> Cells:
        for row, cells in enumerate(sheet.get_rows()):
            if "".join(texts := [text(cell, xlrd.cellname(row, column)) for column, cell in enumerate(cells)]).strip():
                yield row + 1, texts

    return {sheet.name: functools.partial(read, sheet) for sheet in book.sheets()}


def _ods(archive: zipfile.ZipFile) -> Sheets:
    """This format stores what each cell shows."""
    from openpyxl.utils import get_column_letter

    def text(cell: ElementTree.Element, place: str) -> str:
        shown = "\n".join(_paragraph(paragraph) for paragraph in cell.findall(f"{_TEXT}p"))
        if any(name.endswith("}value-type") and kind == "error" for name, kind in cell.attrib.items()):
            return _error(shown, place)
        if not shown and (value := cell.get(f"{_OFFICE}value")):
            return _unclear(value, place, f"has a value, but no text for it. {_AS_TEXT}")
        if not shown and (formula := cell.get(f"{_TABLE}formula")) and not cell.findall(f"{_TEXT}p"):
            return _unclear(formula, place, "holds a formula with no value. Compute it, and save the file again.")
        return shown

    def read(table: ElementTree.Element) -> Cells:
        number = 1
        for row in table.iter(f"{_TABLE}table-row"):
            texts: list[str] = []
            column, copies = 0, int(row.get(f"{_TABLE}number-rows-repeated", 1))
            for cell in row:
                shown = text(cell, f"{get_column_letter(min(column + 1, _MAX_COLUMNS))}{number}")
                repeats = min(int(cell.get(f"{_TABLE}number-columns-repeated", 1)), _MAX_COLUMNS - column)
                texts += [""] * (column - len(texts)) + [shown] * repeats if shown else []
                column += repeats
            if "".join(texts).strip():
                require(number + copies <= _MAX_ROWS + 1, f"{archive.filename} has over {_MAX_ROWS:,} rows. Use CSV.")
                yield from ((number + copy, texts) for copy in range(copies))
            number += copies

    tables = ElementTree.parse(archive.open("content.xml")).iter(f"{_TABLE}table")
    return {table.get(f"{_TABLE}name", ""): functools.partial(read, table) for table in tables}


def _paragraph(element: ElementTree.Element) -> str:
    spaces = " " * min(int(element.get(f"{_TEXT}c", 1)), MAX_ROW_CHARACTERS)
    own = {f"{_TEXT}s": spaces, f"{_TEXT}tab": "\t", f"{_TEXT}line-break": "\n"}.get(element.tag, element.text or "")
    return own + "".join(_paragraph(child) + (child.tail or "") for child in element)


def _shown(value: Any, number_format: str, place: str) -> str:
    """Plain numbers, fixed decimals, percentages, currencies and ISO dates. Other formats depend on the locale."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, date | time) and (pattern := _DATE_FORMATS.get(number_format.replace("\\", "").lower())):
        return value.strftime(pattern)
    if isinstance(value, int | float):
        number = Decimal(f"{value:.15g}")  # spreadsheets keep 15 digits
        if number_format.lower() in ("general", "@") and (not number or 1e-9 <= abs(value) < 1e15):
            return f"{number:f}"
        if (parts := _NUMBER_FORMAT.fullmatch(number_format.split(";")[0])) and (
            number > 0 or ";" not in number_format
        ):
            before, grouped, digits, decimals, after = parts.groups("")
            number *= 100 ** re.sub(r'"[^"]*"|\\.', "", before + after).count("%")
            rounded = abs(number).quantize(Decimal(10) ** -len(decimals), ROUND_HALF_UP, Context(prec=400))
            whole, point, fraction = format(rounded, ",f" if grouped else "f").partition(".")
            sign = "-" if number < 0 and rounded else ""
            return f"{sign}{_literal(before)}{whole.zfill(len(digits))}{point}{fraction}{_literal(after)}"
        value = int(value) if float(value).is_integer() and abs(value) < 1e15 else value
    return _unclear(
        str(value), place, f"holds {value} in the format {number_format}, which may show otherwise. {_AS_TEXT}"
    )


def _literal(text: str) -> str:
    return re.sub(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]', r"\1\2\3", text)


def _error(code: str, place: str) -> str:
    return _unclear(code, place, f"holds the error {code}. Correct it, or remove its row.")


def _unclear(text: str, place: str, problem: str) -> UnclearCell:
    cell = UnclearCell(text)
    cell.problem = f"the cell {place} {problem}"
    return cell
