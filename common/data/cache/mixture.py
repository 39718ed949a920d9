"""The rows of several sources, numbered consecutively, source after source."""

import bisect
from collections import Counter
from itertools import accumulate
from typing import Any

import numpy as np

from common.data.cache.contexts import Contexts
from common.data.cache.stored_group import StoredGroup
from common.data.cache.tokenised import Tokenised
from common.files import digest


class Mixture:
    """Several tables, with the part of the interface of `Tokenised` that `Rows` needs."""

    def __init__(self, tables: list[Tokenised]) -> None:
        self.tables = tables
        self.starts = [0, *accumulate(len(table.records) for table in tables)]  # each table's first row, then the total
        self.records = np.concatenate([table.records for table in tables])
        self.lengths = np.concatenate([table.lengths for table in tables])
        self.unused = dict(sum((Counter(table.unused) for table in tables), Counter()))
        self.fingerprint = _combined([table.fingerprint for table in tables])
        self.columns_fingerprint = _combined([table.columns_fingerprint for table in tables])
        self._contexts: dict[str, list[Contexts]] = {}

    def sources(self, rows: np.ndarray) -> np.ndarray:
        """For each row, the index of its table."""
        return np.searchsorted(self.starts, rows, "right") - 1

    def turns(self, rows: np.ndarray) -> np.ndarray:
        """The entries in turns.bin of `rows`, which must be in rising order."""
        is_wanted = np.zeros(len(self.records), bool)
        is_wanted[rows] = True
        all_turns = np.concatenate([table.turns for table in self.tables])
        return all_turns[np.repeat(is_wanted, self.records["turns"])]

    def group(self, row: int) -> StoredGroup:
        source, source_row = self._locate(row)
        return self.tables[source].group(source_row)

    def extra(self, row: int) -> dict[str, Any]:
        source, source_row = self._locate(row)
        return self.tables[source].extra(source_row)

    def where(self, row: int) -> str:
        source, source_row = self._locate(row)
        return self.tables[source].where(source_row)

    def context(self, column: str, row: int) -> list[int]:
        source, source_row = self._locate(row)
        return self._contexts_of(column)[source].ids(source_row)

    def context_lengths(self, column: str) -> np.ndarray:
        return np.concatenate([contexts.lengths for contexts in self._contexts_of(column)])

    def _contexts_of(self, column: str) -> list[Contexts]:
        """For each table, the ids of a column that only a teacher is shown. They are tokenised on first use."""
        if column not in self._contexts:
            self._contexts[column] = [Contexts(table, column) for table in self.tables]
        return self._contexts[column]

    def _locate(self, row: int) -> tuple[int, int]:
        """The index of the row's table, and the row's number in that table."""
        source = bisect.bisect(self.starts, row) - 1
        return source, row - self.starts[source]


def _combined(fingerprints: list[str]) -> str:
    """One fingerprint for all tables. A single table keeps its fingerprint, which saved runs have recorded."""
    return fingerprints[0] if len(fingerprints) == 1 else digest(fingerprints)
