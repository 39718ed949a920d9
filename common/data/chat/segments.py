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
"""The cache of one conversation: each segment's ids by its text, and its text by its ids."""


class Segments:
    """Cuts before each token id in `candidates` that `_is_a_clean_cut`. `added` has each added token's text, by id."""

    def __init__(
        self,
        encode: Callable[[list[str]], list[list[int]]],
        decode: Callable[[list[int]], str],
        candidates: Collection[int],
        added: dict[int, str],
    ) -> None:
        self._encode = encode
        self._decode = decode
        self._cut_ids = [token for token in candidates if self._is_a_clean_cut(added[token], added.values())]
        # (?!) never matches, whereas an empty pattern would match everywhere.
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
        boundaries = [0, *(found.start() for found in self._cut.finditer(text)), len(text)]
        return [text[start:end] for start, end in pairwise(boundaries) if start < end]

    def ids_of_each(self, segments: list[str], memo: Memo) -> list["array[int]"]:
        """The ids of each segment. Those that `memo` lacks are tokenised in one batch, and added to it."""
        new = [segment for segment in dict.fromkeys(segments) if segment not in memo]
        if new:
            for segment, ids in zip(new, self._encode(new), strict=True):
                memo[segment] = array("i", ids)
        return [memo[segment] for segment in segments]

    def encode(self, text: str, memo: Memo) -> list[int]:
        return concatenated(self.ids_of_each(self.split(text), memo))

    def decode(self, ids: list[int], memo: Memo) -> str:
        tokens = np.array(ids, np.int32)
        boundaries = [0, *np.flatnonzero(np.isin(tokens, self._cut_ids)).tolist(), len(tokens)]
        texts = []
        for start, end in pairwise(boundaries):
            key = tokens[start:end].tobytes()
            if key not in memo:
                memo[key] = self._decode(ids[start:end])
            texts.append(memo[key])
        return "".join(texts)

    def _is_a_clean_cut(self, token: str, added: Collection[str]) -> bool:
        """Whether cutting a text before `token` leaves its ids the same.

        Some tokens swallow the space before them, some are matched only as whole words, and some overlap another.
        """
        prefixes = tuple(token[:length] for length in range(1, len(token)))
        # Another added token overlaps this one if it contains it, or ends with a start of it.
        if any(other != token and (token in other or other.endswith(prefixes)) for other in added):
            return False
        for before, after in (("a", "b"), ("a ", " b"), ("a\n", "\nb"), (token, "b"), (f"{token}\n", token)):
            whole, first, second = self._encode([before + token + after, before, token + after])
            if whole != first + second or self._decode(whole) != self._decode(first) + self._decode(second):
                return False
        return True


def concatenated(arrays: list["array[int]"]) -> list[int]:
    """Joins the arrays as raw bytes, which spares a Python loop over their ids."""
    return array("i", b"".join(arrays)).tolist()
