"""Splits documents that are longer than --max-length into consecutive pieces, each of which is a row.

Every token is trained once, and only a document's last piece has its EOS. A later piece's prompt is the model's BOS,
if it has one, and the token before the piece. Documents are split after the hold-out, so each stays on one side.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from common.data.filtering import Split
from common.data.groups import Group
from common.data.rows import Rows
from common.files import digest


def piece_tokens(max_length: int, bos_ids: Sequence[int]) -> int:
    """The most trained tokens in a piece."""
    return max_length - len(bos_ids) - 1


def rows_of(split: Split, max_length: int, bos_ids: list[int], changed: dict[int, Group] | None = None) -> Rows:
    """The split's rows, with pieces in place of its long documents. `changed` is as for `Rows`."""
    lengths = split.table.records["longest"][split.kept]
    is_long = lengths > max_length  # any other row that is so long has been dropped
    if not is_long.any():
        return Rows(split.table, split.kept, split.specs, max_length, changed)
    trained_tokens = lengths - 1  # all but a document's first
    piece_counts = np.where(is_long, -(-trained_tokens // piece_tokens(max_length, bos_ids)), 1)  # rounded up
    split.note(f"documents over --max-length, split into {piece_counts[is_long].sum():,} rows", is_long)
    return _RowsWithPieces(split, piece_counts, max_length, bos_ids, changed)


class _RowsWithPieces(Rows):
    def __init__(
        self,
        split: Split,
        piece_counts: np.ndarray,
        max_length: int,
        bos_ids: list[int],
        changed: dict[int, Group] | None,
    ) -> None:
        super().__init__(split.table, split.kept.repeat(piece_counts), split.specs, max_length, changed)
        self._bos_ids = bos_ids
        self._is_piece = (piece_counts > 1).repeat(piece_counts)
        first_rows = (piece_counts.cumsum() - piece_counts).repeat(piece_counts)
        piece_numbers = np.arange(len(self)) - first_rows
        # Where each piece starts and stops among its document's trained tokens.
        size = piece_tokens(max_length, bos_ids)
        self._starts = piece_numbers * size
        self._stops = np.minimum(self._starts + size, super().longest - 1)

    def groups(self, rows: Iterable[int]) -> list[Group]:
        groups: list[Group] = []
        for row in rows:
            if self._is_piece[row]:
                document = self._table.group(int(self._indices[row]))
                groups.append(document.piece(int(self._starts[row]), int(self._stops[row]), self._bos_ids))
            else:
                groups += super().groups([row])
        return groups

    @cached_property
    def lengths(self) -> np.ndarray:
        prompt_lengths = np.where(self._starts > 0, len(self._bos_ids) + 1, 1)
        of_pieces = np.stack([prompt_lengths, self._stops - self._starts], 1)
        return np.where(self._is_piece[:, None], of_pieces, super().lengths)

    @property
    def longest(self) -> np.ndarray:
        return np.where(self._is_piece, self.lengths.sum(1), super().longest)

    @property
    def fingerprint(self) -> str:
        return digest(super().fingerprint, self._starts.tobytes())
