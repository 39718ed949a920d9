"""A batch as one tree of prefixes, known by its sizes alone, and where to cut that tree."""

import bisect
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from common.data.groups import Group, shared_length
from common.data.openings import BLOCK_TOKENS, HASH_BYTES
from common.model.packs.packing import Layout, Work

# Two groups are kept together if they share over this fraction of the second. Otherwise balancing ranks gains more.
_WORTH_SHARING = 1 / 16


class Leaf(NamedTuple):
    """What no plan divides: one response with its prompt, or a whole group if groups may not be split."""

    group: int  # its index in the batch
    responses: range  # their indices in the group
    tokens: int  # that it takes in a pack by itself
    shared: int  # how many of those it saves in a pack that has the leaf before it
    longest: int  # the tokens of its longest sequence
    new_work: Work  # what no earlier leaf has, whether or not the layout can share the rest


class PrefixTree:
    """The leaves of a batch in depth-first order, in which leaves that open alike are neighbours.

    A *cluster* is a range of leaves that go into one pack. Group i's prompt counts as `room[i]` tokens longer than it
    is. Each branch that a leaf may add counts as at least `branch_tokens`, however few of its tokens are new.
    """

    def __init__(
        self, groups: Sequence[Group], layout: Layout, split: bool, room: Sequence[int] = (), branch_tokens: int = 0
    ) -> None:
        self.leaves: list[Leaf] = []
        self.group_tokens: list[int] = []
        """The tokens that each group would take in a pack by itself."""
        room = room or [0] * len(groups)
        for index, shared_with_previous in _in_order_of_openings(groups, room):
            sequences = list(_sequences(groups[index], index, room[index], shared_with_previous, layout))
            whole_group = _joined(sequences, layout)
            self.group_tokens.append(whole_group.tokens)
            self.leaves += sequences if split else [whole_group]
        if branch_tokens:
            self.leaves = [_taking_at_least(branch_tokens, leaf) for leaf in self.leaves]
        self._added_before = [0, *accumulate(leaf.tokens - leaf.shared for leaf in self.leaves)]

    def tokens(self, cluster: range) -> int:
        """The tokens of a cluster in a pack. The pack may find that its leaves share a little more."""
        return self.leaves[cluster.start].shared + self._added(cluster.start, cluster.stop)

    def leaves_of(self, cluster: range) -> list[Leaf]:
        return self.leaves[cluster.start : cluster.stop]

    def _added(self, start: int, stop: int) -> int:
        return self._added_before[stop] - self._added_before[start]

    def clusters(self) -> Iterator[range]:
        """The tree in the parts that share next to nothing with one another. Each has whole groups."""
        group_starts = [index for index, leaf in enumerate(self.leaves) if leaf.responses.start == 0]
        starts = [
            start
            for start, group_tokens in zip(group_starts, self.group_tokens, strict=True)
            if self.leaves[start].shared <= _WORTH_SHARING * group_tokens
        ]
        return map(range, starts, [*starts[1:], len(self.leaves)])

    def limit(self, cluster: range, budget: int, overflow: int) -> int:
        """The most tokens that one part of a cluster should have.

        A cut repeats what the two parts share, and no cut makes a part smaller than its largest leaf. So a part may
        pass the budget, as long as it exceeds that leaf by less than a cut would repeat, and by `overflow` at most.
        """
        leaves = self.leaves_of(cluster)
        largest_leaf = max(leaf.tokens for leaf in leaves)
        longest_opening = max((leaf.shared for leaf in leaves[1:]), default=0)
        return max(budget, largest_leaf + min(longest_opening, overflow))

    def cut(self, cluster: range, limit: int) -> Iterator[range]:
        """The cluster in parts of up to `limit` tokens. A leaf that has more is a part by itself."""
        rest = cluster
        while len(rest) > 1 and self.tokens(rest) > limit:
            stop = self._cheapest_cut(rest, limit)
            yield range(rest.start, stop)
            rest = range(stop, rest.stop)
        yield rest

    def _cheapest_cut(self, cluster: range, limit: int) -> int:
        """Of the cuts that leave a first part within `limit`, the one that repeats least for each token it packs."""
        start = cluster.start
        most_added = self._added_before[start] + limit - self.leaves[start].shared
        last_stop = bisect.bisect(self._added_before, most_added, start, cluster.stop) - 1
        latest_first = range(max(last_stop, start + 1), start, -1)  # so that a tie gives the largest part
        return min(latest_first, key=lambda stop: self.leaves[stop].shared / max(1, self._added(start, stop)))


def _in_order_of_openings(groups: Sequence[Group], room: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The index of each group that has responses, and the tokens that it surely shares with the group before it."""
    # Room is for text that goes into the prompt at a place which is unknown here, and which ends all sharing.
    openings = {index: b"" if room[index] else group.opening_hashes for index, group in enumerate(groups)}
    previous = b""
    for index in sorted(openings, key=openings.__getitem__):
        if groups[index].response_count:
            yield index, shared_length(previous, openings[index]) // HASH_BYTES * BLOCK_TOKENS
            previous = openings[index]


def _sequences(group: Group, index: int, room: int, shared_with_previous: int, layout: Layout) -> Iterator[Leaf]:
    """A leaf for each of the group's responses."""
    prompt_length = group.prompt_length + room
    for number, size in enumerate(group.sizes):
        length = prompt_length + size.length
        common = prompt_length + size.shared if number else shared_with_previous
        shared = common if layout == "shared" else 0
        yield Leaf(index, range(number, number + 1), length, shared, length, Work.of_span(common, length))


def _joined(sequences: list[Leaf], layout: Layout) -> Leaf:
    """One leaf for all the sequences of a group."""
    first = sequences[0]
    longest = max(leaf.longest for leaf in sequences)
    if layout == "padded":
        tokens = len(sequences) * longest
    else:
        tokens = first.shared + sum(leaf.tokens - leaf.shared for leaf in sequences)
    new_work = Work.total(leaf.new_work for leaf in sequences)
    return Leaf(first.group, range(len(sequences)), tokens, first.shared, longest, new_work)


def _taking_at_least(branch_tokens: int, leaf: Leaf) -> Leaf:
    branches = len(leaf.responses) + 1  # one for each response, and one where the leaf forks off an earlier one
    most_shared = max(0, leaf.tokens - branches * branch_tokens)
    return leaf._replace(shared=min(leaf.shared, most_shared))
