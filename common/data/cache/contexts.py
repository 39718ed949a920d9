"""The token ids of a column that only a teacher is shown. They are cached like those of the rows."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from common.data.cache.folder import Summary, cached_folder, mapped
from common.data.cache.tokenised import Tokenised
from common.data.chat.chat import Chat
from common.data.formats.turns import Malformed
from common.data.readers.values import column_key, is_blank
from common.files import digest
from common.messages import Stop

_FAR_TOO_LONG = 2**31  # a length that is past any --max-length


class Contexts:
    """For each row of a source, the *context* that a teacher is shown: its cell in `column`, then a blank line."""

    def __init__(self, table: Tokenised, column: str) -> None:
        folder, _ = cached_folder(digest(table.key, column_key(column)), partial(_write, table, column))
        self.lengths = np.fromfile(folder / "lengths.bin", np.int64)
        """In tokens, for each row. A context that is far too long has no ids, and a length past any limit."""
        self._ends = np.fromfile(folder / "id_counts.bin", np.int64).cumsum()  # where each row's ids end in ids.bin
        self._ids = mapped(folder / "ids.bin", np.int32)

    def ids(self, row: int) -> list[int]:
        start = self._ends[row - 1] if row else 0
        return self._ids[start : self._ends[row]].tolist()


def _write(table: Tokenised, column: str, folder: Path) -> Summary:
    lengths = np.zeros(len(table.records), np.int64)
    ids_per_row = np.zeros(len(table.records), np.int64)  # in ids.bin, so 0 for a context that is far too long
    limit = table.row_spec.most_tokens
    with (folder / "ids.bin").open("wb") as file:
        for row in np.flatnonzero(table.records["dropped"] == 0).tolist():
            cells = {column_key(name): value for name, value in table.extra(row)["columns"].items()}
            try:
                ids = _ids(table.chat, cells.get(column_key(column)), limit)
            except Malformed as error:
                raise Stop(f"{table.where(row)}: {error}") from None
            if ids is None:
                lengths[row] = _FAR_TOO_LONG
            else:
                lengths[row] = ids_per_row[row] = len(ids)
                file.write(np.array(ids, np.int32).tobytes())
    lengths.tofile(folder / "lengths.bin")
    ids_per_row.tofile(folder / "id_counts.bin")
    return {}


def _ids(chat: Chat, cell: Any, limit: int | None) -> list[int] | None:
    """The ids of one context, or None if it has over twice `limit` tokens."""
    if is_blank(cell):
        return []
    text = cell.strip() if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False, default=str)
    if limit and chat.has_more_tokens(text, 2 * limit):
        return None
    return chat.ids(f"{text}\n\n")
