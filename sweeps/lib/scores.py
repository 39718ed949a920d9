"""Samples by their prompt, and the means of their scores. Nothing here needs torch, so the report can use it."""

from array import array
from typing import Any

import numpy as np

from common.files import digest

ROW_HASH = "row_hash"
"""The column in which sweeps.generate says which row a sample is of. It is a hash of that row's columns."""
TASK_SCORE = "task_score"
"""Where a score adds up several rewards, the column with the one that says whether the task was solved."""


def hash_row(values: dict[str, Any], *image_digests: str) -> str:
    return digest(values, *image_digests)[:16]


def prompt_key(line: dict[str, Any]) -> int:
    """A number that is the same for all samples of one row. Lines without a `ROW_HASH` go by prompt and images."""
    row = line.get(ROW_HASH) or line.get("images") or line.get("image")
    return int(digest(row, line.get("prompt"))[:15], 16)


def is_score_column(name: str) -> bool:
    """Whether sweeps.score writes this column for a sample."""
    return name in ("score", TASK_SCORE) or name.startswith("score/")


class ByPrompt:
    """A value for each of many samples, in 16 bytes each."""

    def __init__(self) -> None:
        self._keys = array("q")
        self._values = array("d")

    def __len__(self) -> int:
        return len(self._values)

    def add(self, key: int, value: float) -> None:
        self._keys.append(key)
        self._values.append(value)

    @property
    def is_binary(self) -> bool:
        return bool(np.isin(self._values, (0, 1)).all())

    def totals(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The prompts' keys in rising order, and for each one the number of its values and their sum."""
        keys, prompt_of_sample, counts = np.unique(self._keys, return_inverse=True, return_counts=True)
        return keys, counts, np.bincount(prompt_of_sample, weights=self._values, minlength=len(keys))

    def means(self) -> tuple[np.ndarray, np.ndarray]:
        """The prompts' keys in rising order, and each one's mean."""
        keys, counts, sums = self.totals()
        return keys, sums / counts
