"""Checks that each column has one meaning in all the rows of a source, which no single row can show."""

from dataclasses import dataclass, field
from typing import Any

from common.data.readers.values import column_key

SIGNED_VERDICTS = {
    "overall_preference": ("response1", "response2"),
    "preference_strength": ("response_1", "response_2"),
}
"""HelpSteer's columns whose sign says which response wins, each with the columns of the two responses."""


@dataclass
class Meanings:
    """Records how rows use their columns, to find the ambiguous ones after a source's last row."""

    first_row_by_meaning: dict[tuple[str, str], int] = field(default_factory=dict)  # the key is (column, meaning)
    first_row_by_verdict: dict[tuple[str, str], int] = field(default_factory=dict)  # the key is (column, value)

    def note(self, meanings: dict[str, str], row: int) -> None:
        """Records one row's `Example.meanings`."""
        for column, meaning in meanings.items():
            self.first_row_by_meaning.setdefault((column, meaning), row)

    def note_verdict(self, values: dict[str, Any], row: int) -> None:
        """Records the first row with each kind of verdict: 0, 1, 2 or other.

        A column that only ever has 0, 1 and 2 may hold the winner's number instead of a signed strength.
        """
        by_key = {column_key(name): value for name, value in values.items()}
        if "chosen" in by_key:  # the winner is given already
            return
        for column, response_columns in SIGNED_VERDICTS.items():
            if by_key.keys() >= {column, *response_columns}:
                written = str(by_key[column]).strip().removesuffix(".0")
                value = written if written in ("0", "1", "2") else "other"
                self.first_row_by_verdict.setdefault((column, value), row)

    def add(self, other: "Meanings", first_row: int) -> None:
        """Adds the records of a later chunk, whose rows start at `first_row`."""
        # The right side of `|` wins, so a row of an earlier chunk stays the first.
        self.first_row_by_meaning = _shifted(other.first_row_by_meaning, first_row) | self.first_row_by_meaning
        self.first_row_by_verdict = _shifted(other.first_row_by_verdict, first_row) | self.first_row_by_verdict

    def ambiguities(self) -> dict[str, tuple[int, str]]:
        """A row and a message, by the name of each column that could be read in two ways."""
        return self._columns_with_two_meanings() | self._verdicts_without_a_sign()

    def _columns_with_two_meanings(self) -> dict[str, tuple[int, str]]:
        found = {}
        for (column, meaning), row in self.first_row_by_meaning.items():
            other_meanings = [other for name, other in self.first_row_by_meaning if name == column and other != meaning]
            # shapes.py's `_meanings` writes these two. Any other meaning reads 'beside "NAME"'.
            if meaning in ("the prompt", "the response") and other_meanings:
                message = (
                    f'"{column}" would be {meaning} of this row, but in other rows it stands {other_meanings[0]}. '
                    "Fill that column in, or remove the row."
                )
                found[column] = row, message
        return found

    def _verdicts_without_a_sign(self) -> dict[str, tuple[int, str]]:
        """Finds signed verdicts that are only ever 0, 1 or 2, where 1 and 2 might number the winner instead."""
        found = {}
        for (column, value), row in self.first_row_by_verdict.items():
            if value != "0" and (column, "other") not in self.first_row_by_verdict:
                first, second = SIGNED_VERDICTS[column]
                message = (
                    f'"{column}" is never negative, so it may name the winner. If 1 and 2 stand for {first} and '
                    f"{second}, pass --columns response_a={first} response_b={second} winner={column}. If any number "
                    f"above 0 stands for {second}, as in HelpSteer, pass --columns {column}={column}."
                )
                found[column] = row, message
        return found


def _shifted(rows: dict[tuple[str, str], int], offset: int) -> dict[tuple[str, str], int]:
    return {key: offset + row for key, row in rows.items()}
