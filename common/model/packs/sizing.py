"""Chooses how large a run's packs are, from how much its rows share and from the memory that there is."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from common.data import Group, Rows
from common.messages import say
from common.model.packs import made_up
from common.model.packs.cost import MOST_TOKENS
from common.model.packs.packing import Layout, Pack
from common.model.packs.tree import PrefixTree
from common.records import Workload

_TOLERATED_REPEATS = 0.1  # a default pack grows until repeated prefixes add at most this fraction to the tokens
_GROWTH = 1.25
_TOKEN_MULTIPLE = 128
_LITTLE_MEMORY = 1.25  # a pack may be this many times what it must be to save repeats, even if memory seems short
_SAMPLED_STRETCHES = 8
_ROWS_IN_A_STRETCH = 32
_OVERFLOW_IN_PACKS = 2  # the most overflow, in packs. So a lower --pack-tokens always saves memory
_REPEATS_WORTH_A_NOTE = 2  # computed tokens for each that is needed


class PackSize(NamedTuple):
    tokens: int  # on each rank
    overflow: int = 0  # as for `planning.plan`


class Demand(NamedTuple):
    """What a run's data asks of its packs."""

    lengths: np.ndarray  # as in made_up.py
    split: bool  # whether a group's responses may go to different packs
    sample: Sequence[Group] = ()  # typical groups, which show how much rows share
    longest_opening: int = 0  # of those that the sample may not show

    @classmethod
    def of_stored(cls, rows: Rows, work: Workload) -> "Demand":
        """For a run that trains on the responses in its data."""
        lengths = rows.bounds(work.rows) if work.every_turn else rows.lengths
        return cls(lengths, work.every_turn, _some_groups(rows))

    @classmethod
    def of_sampled(cls, rows: Rows | None, longest_prompt: int, work: Workload) -> "Demand":
        """For a run that samples its responses. Without `rows`, all prompts are taken to be as long as the longest."""
        lengths = np.array(work.sampled_lengths(longest_prompt))
        if work.any_context:  # the user's code writes the prompts, and any two may be nearly alike
            return cls(lengths, split=True, longest_opening=made_up.longest_sequence(lengths))
        prompts = [group.prompt for group in _some_groups(rows)] if rows else [[0] * longest_prompt]
        responses = [[number] * work.new_tokens for number in range(work.samples)]
        sample = [Group(prompt, responses) for prompt in prompts]
        return cls(lengths, True, sample, longest_prompt if work.samples > 1 else 0)


def _some_groups(rows: Rows) -> list[Group]:
    """Stretches of neighbouring rows from all over the data. They do not depend on a run's seed, length or progress."""
    stride = max(_ROWS_IN_A_STRETCH, math.ceil(len(rows) / _SAMPLED_STRETCHES))
    stretches = (range(len(rows))[start : start + _ROWS_IN_A_STRETCH] for start in range(0, len(rows), stride))
    return rows.groups(row for stretch in stretches for row in stretch)


def choose(
    demand: Demand, layout: Layout, tokens: int, may_grow: bool, tokens_that_fit: int, ranks_per_pack: int
) -> PackSize:
    """A size from `tokens` on. If it `may_grow`, it does so until few tokens are repeated, or until memory is short.

    `tokens` and the estimate `tokens_that_fit` are for each of the ranks that share a pack.
    """
    if layout != "shared":
        return PackSize(tokens)
    tree = PrefixTree(demand.sample, layout, demand.split)
    largest_leaf = made_up.largest_leaf(demand.lengths, layout, demand.split)
    longest_opening = max([demand.longest_opening, *(leaf.shared for leaf in tree.leaves)])

    def size_of(tokens: int) -> PackSize:
        budget = tokens * ranks_per_pack
        most_tokens = max(tokens_that_fit * ranks_per_pack, int(_LITTLE_MEMORY * max(budget, largest_leaf)))
        return PackSize(tokens, overflow=min(longest_opening, _OVERFLOW_IN_PACKS * budget, most_tokens - largest_leaf))

    size = size_of(tokens)
    while may_grow and _repeats_too_much(tree, size.tokens * ranks_per_pack, size.overflow):
        grown = math.ceil(size.tokens * _GROWTH / _TOKEN_MULTIPLE) * _TOKEN_MULTIPLE
        if grown > min(tokens_that_fit, MOST_TOKENS):
            break
        size = size_of(grown)
    return size


def _repeats_too_much(tree: PrefixTree, budget: int, overflow: int) -> bool:
    clusters = list(tree.clusters())
    parts = [part for cluster in clusters for part in tree.cut(cluster, tree.limit(cluster, budget, overflow))]
    return sum(map(tree.tokens, parts)) > (1 + _TOLERATED_REPEATS) * sum(map(tree.tokens, clusters))


class RepeatNotice:
    """Tells the user, once, if packs are so small that most of a batch's work on this rank is repeats."""

    def __init__(self) -> None:
        self._is_given = False

    def watching(self, packs: Iterator[Pack], pack_tokens: int) -> Iterator[Pack]:
        """Yield one batch's packs. The first is left out of the count, since each rank needs its own openings."""
        computed = needed = 0.0
        for index, pack in enumerate(packs):
            yield pack
            if index and pack.layout == "shared" and not pack.is_filler:
                computed += pack.tokens
                needed += pack.useful_work.tokens
        if computed > max(pack_tokens, _REPEATS_WORTH_A_NOTE * needed) and not self._is_given:
            self._is_given = True
            say(
                f"note: Packs of {pack_tokens:,} tokens cannot hold all rows that open alike, so their opening is "
                "computed again and again. Raise --pack-tokens if memory allows. The result is the same."
            )
