"""Deals a batch's groups to packs and ranks, by their sizes alone. All ranks run as many packs, of about equal cost."""

import heapq
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from common import distributed
from common.data.groups import Group, Response, Size
from common.model.packing import Layout, Piece

_KEYS_PER_TOKEN = 8  # a gathered key and value cost at most this fraction of a token's activations
_QUADRATIC_AT = 16_384  # about the sequence length at which attention costs as much as the rest of a layer


class _Extent(NamedTuple):
    """Of some neighbouring responses of a group, with their prompt."""

    sequences: int = 0
    longest: int = 0
    apart: int = 0  # tokens, if they share nothing
    as_tree: int = 0  # tokens, if they share all that they can

    def plus(self, prompt: int, response: Size) -> "_Extent":
        whole = prompt + response.length
        new = response.length - response.shared if self.sequences else whole
        return _Extent(self.sequences + 1, max(self.longest, whole), self.apart + whole, self.as_tree + new)

    def tokens(self, layout: Layout) -> int:
        return (
            self.as_tree if layout == "shared" else self.apart if layout == "packed" else self.sequences * self.longest
        )

    def load(self, layout: Layout) -> int:
        """What they take of the budget: their tokens, or a share of the keys that attention gathers for them."""
        return max(self.tokens(layout), self.apart // _KEYS_PER_TOKEN)

    def cost(self, layout: Layout) -> float:
        return self.tokens(layout) * (1 + self.longest / _QUADRATIC_AT)


_Measured = tuple[_Extent, Piece]


def plan(
    groups: Sequence[Group],
    budget: int,
    layout: Layout,
    split: bool = False,
    world: int | None = None,
    room: Sequence[int] = (),
) -> list[list[Piece]]:
    """The packs of all ranks; pack i runs on rank i % world. Some may be empty.

    A group over the budget is divided by response if `split`, and otherwise gets a pack to itself. Groups without
    responses are left out. `world` counts ranks that share their packs as one. With `room`, each group's prompt
    counts as that many tokens longer.
    """
    world = world or distributed.world()
    pieces = list(_pieces(groups, None, layout, room))
    if not pieces:
        return []
    limit = min(budget, _fair_share(pieces, layout, world))
    if split and any(extent.load(layout) > limit for extent, _ in pieces):
        pieces = list(_pieces(groups, limit, layout, room))
    packs = _by_length(pieces, budget, world) if layout == "padded" else _by_cost(pieces, budget, world, layout)
    packs.sort(key=lambda pack: -sum(extent.cost(layout) for extent, _ in pack))  # ranks wait at every forward
    return [[piece for _, piece in pack] for pack in packs] + [[] for _ in range(-len(packs) % world)]


def my_share(packs: list[list[Piece]], sharing: int = 1) -> list[list[Piece]]:
    """This rank's packs of a plan, with the ids that only another rank had. Every rank must call this."""
    rank, world = distributed.rank(), distributed.world()
    mine = packs[rank // sharing :: world // sharing]
    if all(piece.group.owner is None for piece in chain(*packs)):
        return mine
    outgoing: list[dict[int, Group]] = [{} for _ in range(world)]
    for number, pack in enumerate(packs):
        own = {piece.first_response: Group(*piece.group) for piece in pack if piece.group.owner == rank}
        for helper in range(sharing):
            outgoing[number * sharing % world + helper] |= own
    arrived = {first: group for groups in distributed.exchange(outgoing) for first, group in groups.items()}
    return [[Piece(arrived.get(p.first_response, p.group), p.index, p.first_response) for p in pack] for pack in mine]


def costliest(
    lengths: np.ndarray, batch_size: int, budget: int, layout: Layout, split: bool = False, world: int | None = None
) -> list[Piece]:
    """A made-up pack that holds as many tokens as any that `plan` can make from these rows, and the largest row.

    `lengths` is (rows, 1 + responses). Row i holds the lengths of a prompt and of its responses.
    """
    count = lengths.shape[1] - 1
    longest = lengths[:, 0] + lengths[:, 1:].max(1)
    sizes = (
        longest * count
        if layout == "padded"
        else lengths[:, 1:].sum(1) + lengths[:, 0] * (1 if layout == "shared" else count)
    )
    prompt, *responses = lengths[sizes.argmax()].tolist()
    largest = Group([0] * prompt, [[i] * length for i, length in enumerate(responses)])  # they share nothing
    parts = _pieces([largest], budget if split else None, layout)
    pieces = [max(parts, key=lambda part: part[0].tokens(layout))[1]]
    in_batch = (
        int(sizes.max()) * min(batch_size, len(sizes))
        if layout == "padded"
        else int(np.sort(sizes)[-batch_size:].sum())
    )
    room = min(budget, in_batch // (world or distributed.world()) + int(sizes.max()), in_batch) - _tokens(
        pieces[0].group, layout
    )
    while room > 0:  # fill up with shrunken copies
        scale = min(1.0, room / _tokens(largest, layout))
        copy = Group(
            [0] * max(1, round(prompt * scale)), [[i] * max(1, round(n * scale)) for i, n in enumerate(responses)]
        )
        if layout == "padded" and split:  # rows are padded to the longest, so add single full ones
            copy = Group(largest.prompt, [max(largest.responses, key=len)])
        pieces.append(Piece(copy, 0, 0))
        room -= _tokens(largest if layout == "padded" and not split else copy, layout)
    return pieces


def with_branches(pieces: list[Piece], count: int, budget: int) -> list[Piece]:
    """A made-up pack whose attention also gathers as many keys as it can for trees of `count` sequences."""
    tokens = sum(_tokens(piece.group, "shared") for piece in pieces)
    count = min(count, -(-_KEYS_PER_TOKEN * budget // tokens))

    def forks(ids: list[int]) -> list[list[int]]:
        return [ids, *(Response([*ids[:-1], ids[-1] + n], [False] * (len(ids) - 1) + [True]) for n in range(1, count))]

    groups = (Group(p.group.prompt, [fork for ids in p.group.responses for fork in forks(ids)]) for p in pieces)
    return [Piece(group, 0, 0) for group in groups]


def _tokens(group: Group, layout: Layout) -> int:
    return sum(extent.tokens(layout) for extent, _ in _pieces([group], None, layout))


def _fair_share(pieces: list[_Measured], layout: Layout, world: int) -> int:
    """With few large groups and many ranks, splitting at this size gives every rank work."""
    return -(-sum(extent.load(layout) for extent, _ in pieces) // world)


def _pieces(
    groups: Sequence[Group], limit: int | None, layout: Layout, room: Sequence[int] = ()
) -> Iterator[_Measured]:
    first = 0
    for index, group in enumerate(groups):
        prompt, sizes = group.prompt_length + (room[index] if room else 0), group.sizes
        start, extent = 0, _Extent()
        for at, size in enumerate(sizes):
            grown = extent.plus(prompt, size)
            if limit and extent.sequences and grown.load(layout) > limit:
                yield extent, Piece(group.part(start, at), index, first + start)
                start, grown = at, _Extent().plus(prompt, size)
            extent = grown
        if sizes:
            yield extent, Piece(group.part(start, len(sizes)), index, first + start)
        first += len(sizes)


def _by_cost(pieces: list[_Measured], budget: int, world: int, layout: Layout) -> list[list[_Measured]]:
    """Largest first, each into the emptiest pack. Where that has no room, every rank gets one more."""
    loads = [extent.load(layout) for extent, _ in pieces]
    rounds = -(-sum(min(load, budget) for load in loads) // (budget * world))
    packs: list[list[_Measured]] = [[] for _ in range(rounds * world)]
    filled = [(0, index) for index in range(len(packs))]
    for load, piece in sorted(zip(loads, pieces, strict=True), key=lambda entry: -entry[0]):
        if filled[0][0] and filled[0][0] + load > budget:
            for _ in range(world):
                heapq.heappush(filled, (0, len(packs)))
                packs.append([])
        used, index = filled[0]
        heapq.heapreplace(filled, (used + load, index))
        packs[index].append(piece)
    return [pack for pack in packs if pack]


def _by_length(pieces: list[_Measured], budget: int, world: int) -> list[list[_Measured]]:
    """Neighbours in length share a pack, which keeps padding small."""
    budget = min(budget, _fair_share(pieces, "padded", world))
    packs: list[list[_Measured]] = []
    rows = longest = 0
    for extent, piece in sorted(pieces, key=lambda entry: -entry[0].longest):
        rows += extent.sequences
        if not packs or rows * longest > budget:
            packs.append([])
            rows, longest = extent.sequences, extent.longest
        packs[-1].append((extent, piece))
    return packs
