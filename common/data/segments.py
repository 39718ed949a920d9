"""Tokenises a growing conversation once, and not again for each turn.

No token spans the start of a special token. So a text is cut there into segments, and those that were met before are
looked up. Decoding is spared in the same way.
"""

import re
from array import array
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np

Memo = dict[str | bytes, Any]
"""Of one conversation: each segment's ids by its text, and its text by its ids."""


class Segments:
    """`candidates` are the tokens that frame turns, and `added` all that were added to the vocabulary, by their ids."""

    def __init__(
        self,
        encode: Callable[[list[str]], list[list[int]]],
        decode: Callable[[list[int]], str],
        candidates: Collection[int],
        added: dict[int, str],
    ) -> None:
        self._encode, self._decode = encode, decode
        self._cut_ids = [token for token in candidates if self._is_a_clean_cut(added[token], added.values())]
        self._cut = re.compile("|".join(re.escape(added[token]) for token in self._cut_ids) or "(?!)")
        self.memo: Memo | None = None

    @contextmanager
    def remembering(self, memo: Memo) -> Iterator[None]:
        outer, self.memo = self.memo, memo
        try:
            yield
        finally:
            self.memo = outer

    def split(self, text: str) -> list[str]:
        cuts = [0, *(found.start() for found in self._cut.finditer(text)), len(text)]
        return [text[start:end] for start, end in pairwise(cuts) if start < end]

    def ids_of_each(self, segments: list[str], memo: Memo) -> list["array[int]"]:
        if new := [segment for segment in dict.fromkeys(segments) if segment not in memo]:
            memo.update(zip(new, (array("i", ids) for ids in self._encode(new)), strict=True))
        return [memo[segment] for segment in segments]

    def encode(self, text: str, memo: Memo) -> list[int]:
        return array("i", b"".join(self.ids_of_each(self.split(text), memo))).tolist()

    def decode(self, ids: list[int], memo: Memo) -> str:
        tokens = np.array(ids, np.int32)
        cuts = [0, *np.flatnonzero(np.isin(tokens, self._cut_ids)).tolist(), len(tokens)]
        texts = []
        for start, end in pairwise(cuts):
            if (key := tokens[start:end].tobytes()) not in memo:
                memo[key] = self._decode(ids[start:end])
            texts.append(memo[key])
        return "".join(texts)

    def _is_a_clean_cut(self, token: str, added: Collection[str]) -> bool:
        """Some swallow the space before them, some are matched only as whole words, and some lie inside another."""
        starts = tuple(token[:length] for length in range(1, len(token)))
        if any(other != token and (token in other or other.endswith(starts)) for other in added):
            return False
        for before, after in (("a", "b"), ("a ", " b"), ("a\n", "\nb"), (token, "b"), (f"{token}\n", token)):
            whole, first, second = self._encode([before + token + after, before, token + after])
            if whole != first + second or self._decode(whole) != self._decode(first) + self._decode(second):
                return False
        return True
