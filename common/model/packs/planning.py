"""Deals a batch to packs and ranks, without reading its tokens. All ranks run as many packs, of about equal cost."""

import heapq
import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from common import distributed
from common.data.groups import Group
from common.model.packs.packing import Layout, Piece, Work
from common.model.packs.tree import PrefixTree

_QUADRATIC_AT = 16_384  # about the sequence length at which attention costs as much as the rest of a layer
# How much a plan's total work counts beside its duration. At 0, any number of repeats would pay for the least gain.
_WEIGHT_OF_WORK = 0.5
_CLOSE_ENOUGH = 1.03  # the search for the best size of a cluster ends when its bounds are this close


class _Cluster(NamedTuple):
    """Neighbouring leaves of the tree, which go into one pack."""

    leaves: range
    tokens: int
    longest: int  # the tokens of its longest sequence

    @classmethod
    def of(cls, tree: PrefixTree, leaves: range) -> "_Cluster":
        return cls(leaves, tree.tokens(leaves), max(leaf.longest for leaf in tree.leaves_of(leaves)))


_Packs = list[list[_Cluster]]


def plan(
    groups: Sequence[Group],
    budget: int,
    layout: Layout,
    split: bool = False,
    world: int | None = None,
    room: Sequence[int] = (),
    overflow: int | None = None,
    branch_tokens: int = 0,
) -> list[list[Piece]]:
    """The packs of all ranks; pack i runs on rank i % world. Some may be empty.

    `budget` is the tokens in one pack. A pack has more only for a leaf that is larger, or to keep a long opening from
    being repeated. It then exceeds its largest leaf by up to `overflow` tokens, which is `budget` by default.

    With `split`, a group's responses may go to different packs. Groups without responses are left out. In `world`,
    ranks that share their packs count as one. `room` and `branch_tokens` are as for `PrefixTree`.
    """
    world = world or distributed.world()
    tree = PrefixTree(groups, layout, split, room, branch_tokens)
    if not tree.leaves:
        return []
    if layout == "padded":
        packs = _pack_by_length(tree, budget, world)
    else:
        packs = _pack_tree(tree, budget, budget if overflow is None else overflow, world)
    # Ranks wait for one another at every forward pass, so packs of similar cost should run at the same time.
    packs.sort(key=_cost, reverse=True)
    while len(packs) % world:
        packs.append([])
    first_responses = [0, *accumulate(group.response_count for group in groups)]
    return [list(_pieces(pack, tree, groups, first_responses)) for pack in packs]


def most_tokens_on_a_rank(group_tokens: Sequence[int], world: int) -> int:
    """No pack has more tokens than a rank's share of the batch and one more group. The memory check relies on that."""
    total = sum(group_tokens)
    return min(total // world + max(group_tokens), total)


def _pack_tree(tree: PrefixTree, budget: int, overflow: int, world: int) -> _Packs:
    """Cut the tree where memory demands it, and further for as long as the balance of ranks gains by that."""
    # On one rank, only memory limits a pack. The tree's own count may be over the batch's, with `branch_tokens`.
    most_tokens = most_tokens_on_a_rank(tree.group_tokens, world) if world > 1 else tree.tokens(range(len(tree.leaves)))
    limits = {cluster: tree.limit(cluster, budget, overflow) for cluster in tree.clusters()}

    def packs_with_clusters_up_to(tokens: int) -> _Packs:
        parts = (part for cluster, limit in limits.items() for part in tree.cut(cluster, min(limit, tokens)))
        return _pack_by_tokens([_Cluster.of(tree, part) for part in parts], min(budget, most_tokens), world)

    best = packs_with_clusters_up_to(most_tokens)
    if world == 1:
        return best
    # Bisect. Clusters need be no smaller than the mean pack, and cannot be smaller than the largest leaf.
    mean_pack = sum(cluster.tokens for pack in best for cluster in pack) // (math.ceil(len(best) / world) * world)
    too_small = max(mean_pack, *(leaf.tokens for leaf in tree.leaves)) - 1
    while _largest_cluster(best) > _CLOSE_ENOUGH * (too_small + 1):
        tokens = (too_small + _largest_cluster(best)) // 2
        candidate = packs_with_clusters_up_to(tokens)
        if _step_cost(candidate, world) < _step_cost(best, world):
            best = candidate
        else:
            too_small = tokens
    return best


def _largest_cluster(packs: _Packs) -> int:
    return max(cluster.tokens for pack in packs for cluster in pack)


def _cost(pack: list[_Cluster]) -> float:
    """The time that a pack takes, in units of one token without attention."""
    return sum(cluster.tokens * (1 + cluster.longest / _QUADRATIC_AT) for cluster in pack)


def _step_cost(packs: _Packs, world: int) -> float:
    costs = sorted(map(_cost, packs), reverse=True)
    duration = sum(costs[::world])  # of the packs that run at the same time, the slowest counts
    return duration + _WEIGHT_OF_WORK * sum(costs) / world


def _pack_by_tokens(clusters: list[_Cluster], budget: int, world: int) -> _Packs:
    """Put each cluster, largest first, into the emptiest pack. If it does not fit, first add a pack for every rank."""
    total = sum(min(cluster.tokens, budget) for cluster in clusters)  # a cluster over the budget fills just one pack
    packs_per_rank = math.ceil(total / (budget * world))
    packs: _Packs = [[] for _ in range(packs_per_rank * world)]
    emptiest_first = [(0, index) for index in range(len(packs))]  # a heap of each pack's tokens and index
    for cluster in sorted(clusters, key=lambda cluster: -cluster.tokens):
        fewest_tokens, _ = emptiest_first[0]
        if fewest_tokens > 0 and fewest_tokens + cluster.tokens > budget:  # an empty pack takes a cluster of any size
            for _ in range(world):
                heapq.heappush(emptiest_first, (0, len(packs)))
                packs.append([])
        pack_tokens, index = emptiest_first[0]
        heapq.heapreplace(emptiest_first, (pack_tokens + cluster.tokens, index))
        packs[index].append(cluster)
    return [pack for pack in packs if pack]


def _pack_by_length(tree: PrefixTree, budget: int, world: int) -> _Packs:
    """Let leaves of similar length share a pack, which keeps padding small."""
    budget = min(budget, math.ceil(sum(tree.group_tokens) / world))
    packs: _Packs = []
    rows = 0  # in the last pack, one for each sequence
    row_length = 0  # of the last pack: its first leaf is its longest, and sets the padded length
    for index, leaf in sorted(enumerate(tree.leaves), key=lambda index_and_leaf: -index_and_leaf[1].longest):
        rows += len(leaf.responses)  # as if the leaf joined the last pack
        if not packs or rows * row_length > budget:
            packs.append([])
            rows = len(leaf.responses)
            row_length = leaf.longest
        packs[-1].append(_Cluster(range(index, index + 1), leaf.tokens, leaf.longest))
    return packs


def _pieces(
    pack: list[_Cluster], tree: PrefixTree, groups: Sequence[Group], first_responses: list[int]
) -> Iterator[Piece]:
    """A piece for each group in each cluster. Group i's responses are numbered from `first_responses[i]`."""
    for cluster in pack:
        for index, leaves_of_group in groupby(tree.leaves_of(cluster.leaves), lambda leaf: leaf.group):
            leaves = list(leaves_of_group)
            start, stop = leaves[0].responses.start, leaves[-1].responses.stop
            new_work = Work.total(leaf.new_work for leaf in leaves)
            yield Piece(groups[index].part(start, stop), index, first_responses[index] + start, new_work)
