"""Which rows each step trains on: a function of (seed, step), so a resumed run needs no data-loader state."""

import math
from functools import lru_cache

import numpy as np


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


class Order:
    """Each epoch is a fresh shuffle that visits every row once, so its last batch may be smaller."""

    def __init__(self, rows: int, batch_size: int, seed: int, epochs: float = 1, max_steps: int | None = None) -> None:
        self._rows, self._batch_size, self.seed = rows, batch_size, seed
        self.steps_per_epoch = math.ceil(rows / batch_size)
        self.steps = math.ceil(round(epochs * self.steps_per_epoch, 9)) if max_steps is None else max_steps

    def rows(self, step: int) -> list[int]:
        """The batch of `step`, counted from 1."""
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        return _shuffled(self._rows, self.seed, epoch)[index * self._batch_size :][: self._batch_size].tolist()

    def spare_rows(self, step: int, count: int) -> list[int]:
        """Up to `count` random rows outside the batch of `step`. Drawing them shifts no later batch."""
        batch = set(self.rows(step))
        generator = np.random.default_rng([self.seed, step, 1])
        drawn = generator.choice(self._rows, min(self._rows, count + len(batch)), replace=False)
        return [row for row in drawn.tolist() if row not in batch][:count]

    def rows_seen(self, step: int) -> int:
        """Rows trained on once `step` is done, repeats included."""
        epochs, steps = divmod(step, self.steps_per_epoch)
        return epochs * self._rows + steps * self._batch_size

    def used_rows(self) -> list[int]:
        """Every row that the run trains on."""
        return _shuffled(self._rows, self.seed, 0)[: self.steps * self._batch_size].tolist()

    def first_batches(self, after: int = 0) -> list[list[int]]:
        """The batches in which the rows of the steps past `after` first appear."""
        if self.steps > self.steps_per_epoch:
            after = 0
        return [self.rows(step) for step in range(after + 1, min(self.steps, self.steps_per_epoch) + 1)]


def in_batches(count: int, batch_size: int) -> list[list[int]]:
    """Rows 0 to count - 1, in order, for evaluation."""
    return [list(range(start, min(start + batch_size, count))) for start in range(0, count, batch_size)]
