"""Which rows each step trains on: a function of (seed, step), so a resumed run needs no data-loader state."""

import math
from fractions import Fraction
from itertools import accumulate

import numpy as np

from common.data.rows import Rows
from common.messages import require, say

MAX_STEPS = 10_000_000
MAX_BATCH_SIZE = 1_000_000

_FIRST_SOURCE_STREAM = 2  # in the seed of a source's shuffle. Other uses of a generator have 0 and 1 in that place


class Order:
    """The batches of a run. Each epoch is a fresh shuffle of all rows, so its last batch may be smaller.

    Random generators are seeded with [seed, step or epoch, ...], where the "..." are constants that differ for each
    use, so that no two uses share a stream.
    """

    def __init__(
        self,
        rows: int,
        batch_size: int,
        seed: int,
        epochs: float = 1,
        max_steps: int | None = None,
        shuffle: bool = True,
    ) -> None:
        self._row_count = rows
        self._batch_size = batch_size
        self.seed = seed
        self._shuffle = shuffle
        self.steps_per_epoch = math.ceil(rows / batch_size)
        # Rounding keeps a floating-point error, as in 1.1 * 50, from adding a step.
        steps = round(epochs * self.steps_per_epoch, 9) if max_steps is None else max_steps
        require(batch_size <= MAX_BATCH_SIZE, f"--batch-size may be {MAX_BATCH_SIZE:,} at most. Lower it.")
        require(
            steps <= MAX_STEPS,
            f"A run may have {MAX_STEPS:,} steps at most. Lower --{'epochs' if max_steps is None else 'max-steps'}: "
            "a run with --lr-schedule constant can be extended later.",
        )
        self.steps = math.ceil(steps)
        self._latest_shuffles: dict[int | None, tuple[int, np.ndarray]] = {}  # by source: an epoch, and its shuffle

    def rows(self, step: int) -> list[int]:
        """The batch of `step`, counted from 1."""
        epoch, batch_index = divmod(step - 1, self.steps_per_epoch)
        start = batch_index * self._batch_size
        return self._shuffled(self._row_count, epoch)[start : start + self._batch_size].tolist()

    def spare_rows(self, step: int, count: int) -> list[int]:
        """Up to `count` random rows outside the batch of `step`. Drawing them shifts no later batch."""
        batch = set(self.rows(step))
        generator = np.random.default_rng([self.seed, step, 1])
        drawn = generator.choice(self._row_count, min(self._row_count, count + len(batch)), replace=False)
        return [row for row in drawn.tolist() if row not in batch][:count]

    def deal(self, step: int, count: int, minibatches: int) -> list[list[int]]:
        """Split the numbers below `count` at random into mini-batches. Those that would be empty are left out."""
        shuffled = np.random.default_rng([self.seed, step, 0, 1]).permutation(count).tolist()
        return [sorted(shuffled[first::minibatches]) for first in range(min(minibatches, count))]

    def rows_seen(self, step: int) -> int:
        """The number of rows trained on once `step` is done, repeats included."""
        full_epochs, steps_into_epoch = divmod(step, self.steps_per_epoch)
        return full_epochs * self._row_count + steps_into_epoch * self._batch_size

    def used_rows(self) -> list[int]:
        """Every row that the run trains on, each once: as much of the first epoch as the run reaches."""
        return self._shuffled(self._row_count, 0)[: self.steps * self._batch_size].tolist()

    def first_batches(self, after: int = 0) -> list[list[int]]:
        """Batches of the first epoch that together hold every row that is still needed once step `after` is done."""
        if self.steps > self.steps_per_epoch:  # a later epoch may need any row of the first
            after = 0
        return [self.rows(step) for step in range(after + 1, min(self.steps, self.steps_per_epoch) + 1)]

    def _shuffled(self, count: int, epoch: int, source: int | None = None) -> np.ndarray:
        """The order in `epoch` of the `count` rows of one source, or of all rows if `source` is None."""
        if source in self._latest_shuffles:
            latest_epoch, order = self._latest_shuffles[source]
            if latest_epoch == epoch:
                return order
        seed = [self.seed, epoch] if source is None else [self.seed, epoch, _FIRST_SOURCE_STREAM + source]
        order = np.random.default_rng(seed).permutation(count) if self._shuffle else np.arange(count)
        self._latest_shuffles[source] = epoch, order
        return order


class Weighted(Order):
    """The batches of a weighted mixture of sources, which have `sizes` rows.

    Every stretch of steps takes its share from each source, to within a row. Each source is shuffled and repeated
    independently. An epoch has as many rows as all the sources together, and every batch is full.
    """

    def __init__(
        self,
        sizes: list[int],
        weights: list[float],
        batch_size: int,
        seed: int,
        epochs: float = 1,
        max_steps: int | None = None,
        shuffle: bool = True,
    ) -> None:
        super().__init__(sum(sizes), batch_size, seed, epochs, max_steps, shuffle)
        self._sizes = sizes
        self._weights = [Fraction(str(weight)) for weight in weights]  # through `str`, 0.1 is exactly 1/10
        self._starts = [0, *accumulate(sizes)]
        self._shares: list[Fraction] = []
        """Each source's share of the rows that the sources before it leave over. Weights 1, 1, 2 give 1/4, 1/3, 1."""
        remaining_weight = sum(self._weights)
        for weight in self._weights:
            self._shares.append(weight / remaining_weight if weight else Fraction(0))
            remaining_weight -= weight

    def taken(self, step: int) -> list[int]:
        """The number of rows that each source has given once `step` is done."""
        remaining = step * self._batch_size
        counts = []
        for share in self._shares:
            # This is remaining * share, rounded half up in exact integers.
            count = (2 * remaining * share.numerator + share.denominator) // (2 * share.denominator)
            counts.append(count)
            remaining -= count
        return counts

    def rows(self, step: int) -> list[int]:
        batch = []
        for source, (start, stop) in enumerate(zip(self.taken(step - 1), self.taken(step), strict=True)):
            batch += [self._row(source, position) for position in range(start, stop)]
        return batch

    def spare_rows(self, step: int, count: int) -> list[int]:
        if not count:
            return []
        row_weights = [float(weight) / max(1, size) for weight, size in zip(self._weights, self._sizes, strict=True)]
        chances = np.repeat(row_weights, self._sizes)  # for each row, an equal part of its source's weight
        chances[self.rows(step)] = 0
        count = min(count, int(np.count_nonzero(chances)))
        if not count:
            return []
        generator = np.random.default_rng([self.seed, step, 1])
        return generator.choice(self._row_count, count, replace=False, p=chances / chances.sum()).tolist()

    def rows_seen(self, step: int) -> int:
        return step * self._batch_size

    def used_rows(self) -> list[int]:
        """Every row that the run trains on. A row that one batch can hold several times is listed as often."""
        rows = []
        for source, taken in enumerate(self.taken(self.steps)):
            # List one pass over the source, or a batch's worth if it is smaller, but no more than the run takes.
            count = min(taken, max(self._sizes[source], self._batch_size))
            rows += [self._row(source, position) for position in range(count)]
        return rows

    def first_batches(self, after: int = 0) -> list[list[int]]:
        """The batches in which some row appears for the first time, on which DPO runs its reference.

        `after` is ignored, as any row may come again.
        """
        batches = []
        taken_before = self.taken(0)
        for step in range(1, self.steps + 1):
            sources_in_first_pass = [
                source
                for source, size in enumerate(self._sizes)
                if self._weights[source] and taken_before[source] < size
            ]
            if not sources_in_first_pass:
                break
            taken_now = self.taken(step)
            if any(taken_now[source] > taken_before[source] for source in sources_in_first_pass):
                batches.append(self.rows(step))
            taken_before = taken_now
        return batches

    def _row(self, source: int, position: int) -> int:
        """The row at `position` in the endless sequence of one source's shuffles."""
        epoch, position_in_epoch = divmod(position, self._sizes[source])
        row_order = self._shuffled(self._sizes[source], epoch, source)
        return self._starts[source] + int(row_order[position_in_epoch])


def order_of(
    data: Rows,
    weights: list[float],
    batch_size: int,
    seed: int,
    epochs: float = 1,
    max_steps: int | None = None,
    shuffle: bool = True,
) -> Order:
    """The order in which a run takes its rows. Without `weights`, the sources are shuffled as one."""
    if not weights:
        if len(data) < batch_size:
            say(f"note: --batch-size is {batch_size:,}, but the data has {len(data):,} row(s). Each step is an epoch.")
        return Order(len(data), batch_size, seed, epochs, max_steps, shuffle)
    require(
        len(weights) == len(data.sizes) and all(0 <= weight < math.inf for weight in weights) and any(weights),
        f"--data-weights needs a number of 0 or more for each of the {len(data.sizes)} sources, not all 0, "
        f"but got {weights}.",
    )
    for name, size, weight in zip(data.names, data.sizes, weights, strict=True):
        require(size or not weight, f"All rows of {name} are held out. Lower --eval-size, or pass --eval-data.")
    order = Weighted(data.sizes, weights, batch_size, seed, epochs, max_steps, shuffle)
    for name, size, count in zip(data.names, data.sizes, order.taken(order.steps), strict=True):
        say(f"mixture: {name} gives {count:,} rows, which is {count / max(1, size):.3g} passes over its {size:,}")
    return order


def in_batches(count: int, batch_size: int) -> list[list[int]]:
    """Rows 0 to count - 1, in order, for evaluation."""
    return [list(range(start, min(start + batch_size, count))) for start in range(0, count, batch_size)]
