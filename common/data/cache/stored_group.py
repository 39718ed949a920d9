"""A group in the token cache. Its sizes are at hand, and its ids are read when they are first used."""

import copy
from collections.abc import Hashable
from functools import cached_property

import numpy as np

from common.data.groups import Group, Response, Size


class StoredGroup(Group):
    """`tokens`, `sizes` and `opening_hashes` are a row's entries in the cache, and `place` identifies the row.

    `tokens` holds the prompt, and then each response after a RESPONSE_MARK. Once the ids have been read, they take
    precedence over the stored sizes, because a user's script may edit the lists.
    """

    def __init__(self, tokens: np.ndarray, sizes: np.ndarray, opening_hashes: bytes, place: Hashable) -> None:
        self._tokens = tokens
        self._opening_hashes = opening_hashes
        self._sizes = sizes.tolist()
        self._place = place
        self._response_indices = range(len(sizes))  # the row's responses that are in this group

    @cached_property
    def prompt(self) -> list[int]:  # type: ignore[override]
        return read_ids(self._tokens[: self.prompt_length])

    @cached_property
    def responses(self) -> list[list[int]]:  # type: ignore[override]
        responses = []
        start = self._mark_offset(self._response_indices.start) + 1
        for size in self.sizes:
            stop = start + size.length
            responses.append(read_ids(self._tokens[start:stop]))
            start = stop + 1  # skips the next response's mark
        return responses

    @property
    def prompt_length(self) -> int:
        return len(self.prompt) if self._has_read("prompt") else self._mark_offset(0)

    @property
    def response_count(self) -> int:
        return len(self.responses) if self._has_read("responses") else len(self._response_indices)

    @property
    def opening_hashes(self) -> bytes:
        return super().opening_hashes if self._may_be_edited else self._opening_hashes

    @property
    def sizes(self) -> list[Size]:
        if self._has_read("responses"):
            return super().sizes
        sizes = [Size(*self._sizes[response]) for response in self._response_indices]
        if self._response_indices.start:  # this part starts mid-row, without the response that `shared` refers to
            sizes[0] = sizes[0]._replace(shared=0)
        return sizes

    @property
    def place(self) -> Hashable:
        """The row and the responses taken from it, until the ids are read and may therefore have been edited."""
        return super().place if self._may_be_edited else (self._place, self._response_indices)

    def part(self, start: int, stop: int) -> Group:
        if self._may_be_edited:
            return super().part(start, stop)
        part = copy.copy(self)  # all parts share one list of sizes, which `__init__` would build again
        part._response_indices = self._response_indices[start:stop]
        return part

    def piece(self, start: int, stop: int, bos_ids: list[int]) -> "StoredGroup":
        """Of a document, a group that trains the tokens of its response from `start` up to `stop`."""
        sizes = np.array([Size(stop - start, shared=0, leading=0)])
        place = self._place, start, stop
        if start == 0:
            return _Piece(self._tokens[: self._mark_offset(0) + 1 + stop], sizes, b"", place)
        response = self._tokens[self._mark_offset(0) + 1 :]
        return _LaterPiece(bos_ids, response[start - 1 : stop], sizes, place)

    @property
    def _may_be_edited(self) -> bool:
        return self._has_read("prompt") or self._has_read("responses")

    def _has_read(self, name: str) -> bool:
        """Whether the cached property of this name has been computed or assigned."""
        return name in self.__dict__

    def _mark_offset(self, response_index: int) -> int:
        """The offset in the row's tokens of the RESPONSE_MARK before a response, found by counting from the end."""
        return len(self._tokens) - sum(1 + length for length, *_ in self._sizes[response_index:])


class _Piece(StoredGroup):
    """A part of a long document."""

    @property
    def opening_hashes(self) -> bytes:
        """None, also once the ids are read: a rank that has read them must make the same plan as one that has not."""
        return b""


class _LaterPiece(_Piece):
    """`tokens` has the token before the piece, where other groups have their RESPONSE_MARK, and then the piece."""

    def __init__(self, bos_ids: list[int], tokens: np.ndarray, sizes: np.ndarray, place: Hashable) -> None:
        super().__init__(tokens, sizes, b"", place)
        self._bos_ids = bos_ids

    @cached_property
    def prompt(self) -> list[int]:  # type: ignore[override]
        return self._bos_ids + read_ids(self._tokens[:1])

    @property
    def prompt_length(self) -> int:
        return len(self.prompt) if self._has_read("prompt") else len(self._bos_ids) + 1


def read_ids(stored: np.ndarray) -> list[int]:
    """Decode stored tokens, among which one that is not trained is written as ~id."""
    if stored.min(initial=0) >= 0:
        return stored.tolist()
    is_trained = stored >= 0
    ids = np.maximum(stored, ~stored)  # of a number and its complement, the id is the one that is not negative
    return Response(ids.tolist(), is_trained.tolist())
