"""Which rows each step trains on: a function of (seed, step), so a resumed run needs no data-loader state."""

import math
from fractions import Fraction
from itertools import accumulate
from typing import Any

import numpy as np

from common.data.rows import Rows
from common.messages import require, say

MAX_STEPS, MAX_BATCH_SIZE = 10_000_000, 1_000_000


class Order:
    """Each epoch is a fresh shuffle that visits every row once, so its last batch may be smaller."""

    def __init__(
        self,
        rows: int,
        batch_size: int,
        seed: int,
        epochs: float = 1,
        max_steps: int | None = None,
        shuffle: bool = True,
    ) -> None:
        self._rows, self._batch_size, self.seed, self._shuffle = rows, batch_size, seed, shuffle
        self.steps_per_epoch = math.ceil(rows / batch_size)
        steps = round(epochs * self.steps_per_epoch, 9) if max_steps is None else max_steps
        require(batch_size <= MAX_BATCH_SIZE, f"--batch-size may be {MAX_BATCH_SIZE:,} at most. Lower it.")
        require(
            steps <= MAX_STEPS,
            f"A run may have {MAX_STEPS:,} steps at most. Lower --{'epochs' if max_steps is None else 'max-steps'}: "
            "a run with --lr-schedule constant can be extended later.",
        )
        self.steps = math.ceil(steps)
        self._shuffles: dict[int, tuple[int, np.ndarray]] = {}  # by source: its latest epoch, and that one's order

    def rows(self, step: int) -> list[int]:
        """The batch of `step`, counted from 1."""
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        return self._shuffled(self._rows, epoch)[index * self._batch_size :][: self._batch_size].tolist()

    def spare_rows(self, step: int, count: int) -> list[int]:
        """Up to `count` random rows outside the batch of `step`. Drawing them shifts no later batch."""
        batch = set(self.rows(step))
        generator = np.random.default_rng([self.seed, step, 1])
        drawn = generator.choice(self._rows, min(self._rows, count + len(batch)), replace=False)
        return [row for row in drawn.tolist() if row not in batch][:count]

    def deal(self, step: int, count: int, hands: int) -> list[list[int]]:
        """The numbers below `count`, dealt at random into that many `hands`, or fewer if there are not enough."""
        shuffled = np.random.default_rng([self.seed, step, 0, 1]).permutation(count).tolist()
        return [sorted(shuffled[hand::hands]) for hand in range(min(hands, count))]

    def rows_seen(self, step: int) -> int:
        """Rows trained on once `step` is done, repeats included."""
        epochs, steps = divmod(step, self.steps_per_epoch)
        return epochs * self._rows + steps * self._batch_size

    def used_rows(self) -> list[int]:
        """Every row that the run trains on."""
        return self._shuffled(self._rows, 0)[: self.steps * self._batch_size].tolist()

    def first_batches(self, after: int = 0) -> list[list[int]]:
        """The batches in which the rows of the steps past `after` first appear."""
        if self.steps > self.steps_per_epoch:
            after = 0
        return [self.rows(step) for step in range(after + 1, min(self.steps, self.steps_per_epoch) + 1)]

    def _shuffled(self, count: int, epoch: int, source: int = -1) -> np.ndarray:
        """Of all rows, or of one source's."""
        if self._shuffles.get(source, (None,))[0] != epoch:
            seed = [self.seed, epoch] if source < 0 else [self.seed, epoch, 2 + source]
            self._shuffles[source] = (
                epoch,
                np.random.default_rng(seed).permutation(count) if self._shuffle else np.arange(count),
            )
        return self._shuffles[source][1]


class Weighted(Order):
    """Sources of these `sizes` give their shares of every run of steps, to within a row. Each goes round on its own.

    An epoch has as many rows as all the sources, and every batch is full.
    """

    def __init__(self, sizes: list[int], weights: list[float], *rest: Any) -> None:
        super().__init__(sum(sizes), *rest)
        self._sizes, self._weights = sizes, [Fraction(str(weight)) for weight in weights]
        self._starts = [0, *accumulate(sizes)]
        later = list(accumulate(reversed(self._weights)))[::-1]
        self._shares = [weight and weight / total for weight, total in zip(self._weights, later, strict=True)]
        """Of the rows that the sources before leave over."""

    def taken(self, step: int) -> list[int]:
        """The rows that each source has given once `step` is done."""
        left, counts = step * self._batch_size, []
        for share in self._shares:
            counts.append((2 * left * share.numerator + share.denominator) // (2 * share.denominator))  # rounded
            left -= counts[-1]
        return counts

    def rows(self, step: int) -> list[int]:
        spans = enumerate(map(range, self.taken(step - 1), self.taken(step)))
        return [self._row(source, place) for source, places in spans for place in places]

    def spare_rows(self, step: int, count: int) -> list[int]:
        if not count:
            return []
        chances = np.repeat(
            [float(weight) / max(1, n) for weight, n in zip(self._weights, self._sizes, strict=True)], self._sizes
        )
        chances[self.rows(step)] = 0
        count, generator = min(count, int(np.count_nonzero(chances))), np.random.default_rng([self.seed, step, 1])
        return generator.choice(self._rows, count, replace=False, p=chances / chances.sum()).tolist() if count else []

    def rows_seen(self, step: int) -> int:
        return step * self._batch_size

    def used_rows(self) -> list[int]:
        """A row that a batch can hold several times is here as often."""
        counts = (
            min(n, max(size, self._batch_size)) for n, size in zip(self.taken(self.steps), self._sizes, strict=True)
        )
        return [self._row(source, place) for source, count in enumerate(counts) for place in range(count)]

    def first_batches(self, after: int = 0) -> list[list[int]]:
        batches, before = [], self.taken(0)
        for step in range(1, self.steps + 1):
            unseen = [at for at, size in enumerate(self._sizes) if self._weights[at] and before[at] < size]
            if not unseen:
                break
            now = self.taken(step)
            batches += [self.rows(step)] if any(now[at] > before[at] for at in unseen) else []
            before = now
        return batches

    def _row(self, source: int, place: int) -> int:
        epoch, index = divmod(place, self._sizes[source])
        return self._starts[source] + int(self._shuffled(self._sizes[source], epoch, source)[index])


def order_of(data: Rows, weights: list[float], *rest: Any) -> Order:
    """`rest` is as for `Order`. Without `weights`, the sources are shuffled as one."""
    if not weights:
        return Order(len(data), *rest)
    require(
        len(weights) == len(data.sizes) and all(0 <= weight < math.inf for weight in weights) and any(weights),
        f"--data-weights needs a number of 0 or more for each of the {len(data.sizes)} sources, not all 0, "
        f"but got {weights}.",
    )
    for name, size, weight in zip(data.names, data.sizes, weights, strict=True):
        require(size or not weight, f"All rows of {name} are held out. Lower --eval-size, or pass --eval-data.")
    order = Weighted(data.sizes, weights, *rest)
    for name, size, count in zip(data.names, data.sizes, order.taken(order.steps), strict=True):
        say(f"mixture: {name} gives {count:,} rows, which is {count / max(1, size):.3g} passes over its {size:,}")
    return order


def in_batches(count: int, batch_size: int) -> list[list[int]]:
    """Rows 0 to count - 1, in order, for evaluation."""
    return [list(range(start, min(start + batch_size, count))) for start in range(0, count, batch_size)]
