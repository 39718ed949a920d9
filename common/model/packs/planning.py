"""Deals a batch's groups to packs and ranks, by their sizes alone. All ranks run as many packs, of about equal cost.

The memory check depends on how packs are balanced here. `made_up._most_tokens_on_a_rank` assumes that no pack exceeds
one rank's share of the batch by more than one group. If you change the balancing, change that bound with it.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from common import distributed
from common.data.groups import Group, Size
from common.model.packs.packing import Layout, Piece

KEYS_PER_TOKEN = 8  # this many gathered keys and values take at most the memory of one token's activations
_QUADRATIC_AT = 16_384  # about the sequence length at which attention costs as much as the rest of a layer


class _Extent(NamedTuple):
    """The size of some neighbouring responses of a group, with their prompt."""

    sequences: int = 0
    longest: int = 0
    unshared_tokens: int = 0  # if the sequences share nothing
    tree_tokens: int = 0  # if they share all that they can

    def plus(self, prompt_length: int, response: Size) -> "_Extent":
        """The extent with one more response."""
        length = prompt_length + response.length
        # The first response brings the prompt. A later one adds only what it does not share with the one before.
        new_in_tree = response.length - response.shared if self.sequences else length
        return _Extent(
            self.sequences + 1, max(self.longest, length), self.unshared_tokens + length, self.tree_tokens + new_in_tree
        )

    def tokens(self, layout: Layout) -> int:
        if layout == "shared":
            return self.tree_tokens
        if layout == "packed":
            return self.unshared_tokens
        return self.sequences * self.longest

    def load(self, layout: Layout) -> int:
        """What the sequences take of a pack's budget: their tokens, or their keys' worth in tokens if that is more."""
        gathered_keys = self.unshared_tokens  # attention gathers a shared token once for each sequence
        return max(self.tokens(layout), gathered_keys // KEYS_PER_TOKEN)

    def cost(self, layout: Layout) -> float:
        """The time that the sequences take, in units of one token without attention."""
        return self.tokens(layout) * (1 + self.longest / _QUADRATIC_AT)


_SizedPiece = tuple[_Extent, Piece]


def plan(
    groups: Sequence[Group],
    budget: int,
    layout: Layout,
    split: bool = False,
    world: int | None = None,
    room: Sequence[int] = (),
) -> list[list[Piece]]:
    """The packs of all ranks; pack i runs on rank i % world. Some may be empty.

    `budget` is the tokens in one pack. With `split`, a group is divided by response if it exceeds the budget or one
    rank's share of the batch. Without it, a group over the budget gets a pack to itself. Groups without responses are
    left out. In `world`, ranks that share their packs count as one. Group i's prompt counts as `room[i]` tokens longer.
    """
    world = world or distributed.world()
    pieces = list(sized_pieces(groups, None, layout, room))
    if not pieces:
        return []
    piece_limit = min(budget, _fair_share(pieces, layout, world))
    if split and any(extent.load(layout) > piece_limit for extent, _ in pieces):
        pieces = list(sized_pieces(groups, piece_limit, layout, room))

    if layout == "padded":
        packs = _pack_by_length(pieces, budget, world)
    else:
        packs = _pack_by_load(pieces, budget, world, layout)
    # Ranks wait for one another at every forward pass, so packs of similar cost should run at the same time.
    packs.sort(key=lambda pack: -sum(extent.cost(layout) for extent, _ in pack))
    while len(packs) % world:
        packs.append([])
    return [[piece for _, piece in pack] for pack in packs]


def sized_pieces(
    groups: Sequence[Group], limit: int | None, layout: Layout, room: Sequence[int] = ()
) -> Iterator[_SizedPiece]:
    """Each group as one piece, with its extent.

    With a `limit`, a new piece starts at each response that would take the current piece's load past the limit.
    Group i's prompt counts as `room[i]` tokens longer than it is.
    """
    first_response = 0  # of the group, among all of the batch's responses
    for index, group in enumerate(groups):
        prompt_length = group.prompt_length + (room[index] if room else 0)
        sizes = group.sizes
        piece_start = 0  # the index in the group of the current piece's first response
        extent = _Extent()
        for response_index, size in enumerate(sizes):
            grown = extent.plus(prompt_length, size)
            if limit and extent.sequences and grown.load(layout) > limit:
                yield extent, Piece(group.part(piece_start, response_index), index, first_response + piece_start)
                piece_start = response_index
                grown = _Extent().plus(prompt_length, size)
            extent = grown
        if sizes:
            yield extent, Piece(group.part(piece_start, len(sizes)), index, first_response + piece_start)
        first_response += len(sizes)


def _fair_share(pieces: list[_SizedPiece], layout: Layout, world: int) -> int:
    """One rank's share of the load. With few large groups and many ranks, pieces of this size give every rank work."""
    return math.ceil(sum(extent.load(layout) for extent, _ in pieces) / world)


def _pack_by_load(pieces: list[_SizedPiece], budget: int, world: int, layout: Layout) -> list[list[_SizedPiece]]:
    """Put each piece, largest first, into the emptiest pack. If it does not fit, first add a pack for every rank."""
    loads = [extent.load(layout) for extent, _ in pieces]
    total_load = sum(min(load, budget) for load in loads)  # a piece over the budget fills just one pack
    packs_per_rank = math.ceil(total_load / (budget * world))
    packs: list[list[_SizedPiece]] = [[] for _ in range(packs_per_rank * world)]
    emptiest_first = [(0, index) for index in range(len(packs))]  # a heap of each pack's load and index
    for load, piece in sorted(zip(loads, pieces, strict=True), key=lambda load_and_piece: -load_and_piece[0]):
        least_load, _ = emptiest_first[0]
        if least_load > 0 and least_load + load > budget:  # an empty pack takes a piece of any size
            for _ in range(world):
                heapq.heappush(emptiest_first, (0, len(packs)))
                packs.append([])
        pack_load, index = emptiest_first[0]
        heapq.heapreplace(emptiest_first, (pack_load + load, index))
        packs[index].append(piece)
    return [pack for pack in packs if pack]


def _pack_by_length(pieces: list[_SizedPiece], budget: int, world: int) -> list[list[_SizedPiece]]:
    """Let pieces of similar length share a pack, which keeps padding small."""
    budget = min(budget, _fair_share(pieces, "padded", world))
    packs: list[list[_SizedPiece]] = []
    rows = 0  # in the last pack, one for each sequence
    row_length = 0  # of the last pack: its first piece is its longest, and sets the padded length
    for extent, piece in sorted(pieces, key=lambda extent_and_piece: -extent_and_piece[0].longest):
        rows += extent.sequences  # as if the piece joined the last pack
        if not packs or rows * row_length > budget:
            packs.append([])
            rows = extent.sequences
            row_length = extent.longest
        packs[-1].append((extent, piece))
    return packs


def share_of_this_rank(packs: list[list[Piece]], ranks_per_pack: int = 1) -> list[list[Piece]]:
    """This rank's packs of a plan. Every rank must call this.

    If a group has an `owner`, only that rank has its token ids, so they are fetched from there. `ranks_per_pack`
    neighbouring ranks get the same packs.
    """
    first_pack = distributed.rank() // ranks_per_pack
    packs_at_a_time = distributed.world() // ranks_per_pack
    share = packs[first_pack::packs_at_a_time]
    if all(piece.group.owner is None for piece in chain.from_iterable(packs)):
        return share
    arrived = _exchange_owned_groups(packs, ranks_per_pack)
    return [[piece.with_group(arrived.get(piece.first_response, piece.group)) for piece in pack] for pack in share]


def _exchange_owned_groups(packs: list[list[Piece]], ranks_per_pack: int) -> dict[int, Group]:
    """Send the ids that only this rank has to the ranks that run them. Returns what arrives, by `first_response`."""
    rank, world = distributed.rank(), distributed.world()
    outgoing: list[dict[int, Group]] = [{} for _ in range(world)]
    for pack_index, pack in enumerate(packs):
        owned = {  # rebuilt without an owner, since the receiver will have the ids
            piece.first_response: Group(piece.group.prompt, piece.group.responses)
            for piece in pack
            if piece.group.owner == rank
        }
        first_rank = pack_index * ranks_per_pack % world
        for receiver in range(first_rank, first_rank + ranks_per_pack):
            outgoing[receiver] |= owned

    arrived: dict[int, Group] = {}
    for groups in distributed.exchange(outgoing):
        arrived |= groups
    return arrived
