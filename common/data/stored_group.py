"""A group in the token cache. Its sizes are at hand, and its ids are read when they are first used."""

from collections.abc import Hashable
from functools import cached_property

import numpy as np

from common.data.groups import Group, Response, Size


class StoredGroup(Group):
    """`tokens` and `sizes` are a row's entries in the cache. Once read, its ids count, as a fork may edit them."""

    def __init__(self, tokens: np.ndarray, sizes: np.ndarray, place: Hashable, chosen: range | None = None) -> None:
        self._tokens, self._sizes, self._place = tokens, sizes.tolist(), place
        self._chosen = range(len(sizes)) if chosen is None else chosen  # of the row's responses

    @cached_property
    def prompt(self) -> list[int]:  # type: ignore[override]
        return read_ids(self._tokens[: self.prompt_length])

    @cached_property
    def responses(self) -> list[list[int]]:  # type: ignore[override]
        start, found = self._start_of(self._chosen.start), []
        for size in self.sizes:
            found.append(read_ids(self._tokens[start + 1 : start + 1 + size.length]))
            start += 1 + size.length
        return found

    @property
    def prompt_length(self) -> int:
        return len(self.prompt) if "prompt" in vars(self) else self._start_of(0)

    @property
    def sizes(self) -> list[Size]:
        if "responses" in vars(self):
            return super().sizes
        sizes = [Size(*self._sizes[at]) for at in self._chosen]
        return [sizes[0]._replace(shared=0), *sizes[1:]] if self._chosen.start else sizes

    @property
    def place(self) -> Hashable:
        return super().place if self._is_read else (self._place, self._chosen)

    def part(self, start: int, stop: int) -> Group:
        if self._is_read:
            return super().part(start, stop)
        part = object.__new__(StoredGroup)
        vars(part).update(vars(self), _chosen=self._chosen[start:stop])
        return part

    @property
    def _is_read(self) -> bool:
        return "prompt" in vars(self) or "responses" in vars(self)

    def _start_of(self, response: int) -> int:
        """Where the mark before it stands."""
        return len(self._tokens) - sum(1 + length for length, *_ in self._sizes[response:])


def read_ids(stored: np.ndarray) -> list[int]:
    if stored.min(initial=0) >= 0:
        return stored.tolist()
    return Response(np.maximum(stored, ~stored).tolist(), (stored >= 0).tolist())
