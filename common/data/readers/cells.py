"""The text that a spreadsheet shows for a cell's value, which is what it would save as CSV."""

import re
from datetime import date, time
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

from common.data.readers.values import UnclearCell

FORMAT_AS_TEXT = "Format it as text, or save the sheet as CSV."

# Text that a format shows as it is: in quotes, after a backslash, a currency in brackets, or a bare symbol.
_LITERAL = r'(?:"[^"]*"|\\.|\[\$[^\]]*\]|[$€£¥ %])*'
# As in "$"#,##0.00: a prefix, a thousands separator, whole digits, decimal digits, a suffix, and padding such as _).
_NUMBER_FORMAT = re.compile(rf"({_LITERAL})(#,##)?(0+)(?:\.(0+))?({_LITERAL})(?:_.)?")
_DATE_FORMATS = {
    "yyyy-mm-dd": "%Y-%m-%d",
    "yyyy-mm-dd hh:mm:ss": "%Y-%m-%d %H:%M:%S",
    "yyyy-mm-dd h:mm:ss": "%Y-%m-%d %-H:%M:%S",
    "hh:mm:ss": "%H:%M:%S",
    "h:mm:ss": "%-H:%M:%S",
}


def shown_text(value: Any, number_format: str, address: str) -> str:
    """The text of a value in a cell whose `address` is like B7.

    Plain numbers, fixed decimals, percentages, currencies and ISO dates are known. Other formats depend on the locale,
    and give an `UnclearCell`.
    """
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, date | time) and (pattern := _DATE_FORMATS.get(number_format.replace("\\", "").lower())):
        return value.strftime(pattern)
    if isinstance(value, int | float):
        if (text := _number_text(value, number_format)) is not None:
            return text
        if float(value).is_integer() and abs(value) < 1e15:  # so that the message says 7 and not 7.0
            value = int(value)
    problem = f"holds {value} in the format {number_format}, which may show otherwise. {FORMAT_AS_TEXT}"
    return unclear_cell(str(value), address, problem)


def _number_text(value: float, number_format: str) -> str | None:
    """A number as its format shows it, or None if that is not certain."""
    number = Decimal(f"{value:.15g}")  # spreadsheets keep 15 digits
    needs_no_exponent = number == 0 or 1e-9 <= abs(value) < 1e15
    if number_format.lower() in ("general", "@") and needs_no_exponent:  # "@" is the format for text
        return f"{number:f}"

    # After a semicolon come separate formats for negative numbers and for zero.
    positive_format, has_other_formats, _ = number_format.partition(";")
    parts = _NUMBER_FORMAT.fullmatch(positive_format)
    takes_another_format = has_other_formats and number <= 0
    if not parts or takes_another_format:
        return None
    prefix, thousands_separator, whole_digits, decimal_digits, suffix = parts.groups("")
    # Each % multiplies the number by 100, unless it is quoted or escaped.
    percent_signs = re.sub(r'"[^"]*"|\\.', "", prefix + suffix).count("%")
    number *= 100**percent_signs
    last_decimal_place = Decimal(10) ** -len(decimal_digits)
    rounded = abs(number).quantize(last_decimal_place, ROUND_HALF_UP, Context(prec=400))  # 400 digits hold any float
    whole, point, fraction = format(rounded, ",f" if thousands_separator else "f").partition(".")
    sign = "-" if number < 0 and rounded else ""
    return f"{sign}{_literal(prefix)}{whole.zfill(len(whole_digits))}{point}{fraction}{_literal(suffix)}"


def _literal(text: str) -> str:
    """The literal part of a format as it is shown: without quotes, backslashes and the brackets of a currency."""
    # One of three groups matches: "x" gives x, \x gives x, and [$€-407] gives €.
    return re.sub(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]', r"\1\2\3", text)


def error_cell(code: str, address: str) -> UnclearCell:
    return unclear_cell(code, address, f"holds the error {code}. Correct it, or remove its row.")


def unclear_cell(text: str, address: str, problem: str) -> UnclearCell:
    cell = UnclearCell(text)
    cell.problem = f"the cell {address} {problem}"
    return cell
