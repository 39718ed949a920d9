"""The rows of several sources, numbered on from one to the next."""

import bisect
from collections import Counter
from itertools import accumulate
from typing import Any

import numpy as np

from common.data.groups import Group
from common.data.tokenised import Tokenised
from common.files import digest


class Mixture:
    """Has what `Rows` needs of a `Tokenised`. Of one table it has the very fingerprints, which stored runs hold."""

    def __init__(self, tables: list[Tokenised]) -> None:
        self.tables, self.starts = tables, [0, *accumulate(len(table.records) for table in tables)]
        self.records, self.lengths = (
            np.concatenate([getattr(table, name) for table in tables]) for name in ("records", "lengths")
        )
        self.unused = dict(sum((Counter(table.unused) for table in tables), Counter()))
        self.fingerprint, self.columns_fingerprint = (
            digest([getattr(table, name) for table in tables]) if tables[1:] else getattr(tables[0], name)
            for name in ("fingerprint", "columns_fingerprint")
        )

    def sources(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, rows, "right") - 1

    def turns(self, rows: np.ndarray) -> np.ndarray:
        """The assistant turns of these rows, which are in rising order."""
        wanted = np.zeros(len(self.records), bool)
        wanted[rows] = True
        return np.concatenate([table.turns for table in self.tables])[np.repeat(wanted, self.records["turns"])]

    def group(self, row: int) -> Group:
        table, row = self._find(row)
        return table.group(row)

    def extra(self, row: int) -> dict[str, Any]:
        table, row = self._find(row)
        return table.extra(row)

    def where(self, row: int) -> str:
        table, row = self._find(row)
        return table.where(row)

    def _find(self, row: int) -> tuple[Tokenised, int]:
        source = bisect.bisect(self.starts, row) - 1
        return self.tables[source], row - self.starts[source]
