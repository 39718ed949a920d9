"""Lays groups out as packs, and deals the packs to ranks so that all run the same number at about the same cost."""

import heapq
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import compress, pairwise
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from common import distributed
from common.data.groups import Group, Response, shared_length, trained_flags
from common.kernels.flash import Spans

Layout = Literal["shared", "packed", "padded"]
"""shared: one row, a tree of prefixes. packed: one row, the prompt before each response. padded: one sequence a row."""

_KEYS_PER_TOKEN = 8  # a gathered key and value cost at most this fraction of a token's activations
_QUADRATIC_AT = 16_384  # about the sequence length at which attention costs as much as the rest of a layer


@dataclass
class Piece:
    """A group, or some of its responses, with its place in the batch."""

    group: Group
    index: int
    first_response: int


class Pack:
    """The input of one forward pass.

    Scripts read `groups` and `responses` (indices into the batch's groups, and into all its responses in order),
    `lengths` (R,) and `mask` (R, L), which are of trained tokens only. A filler pack has R = 0: it keeps a rank in
    step, and adds nothing to any sum. So does a pack that is `helped`: this rank computes a slice of it for another.
    """

    def __init__(self, pieces: list[Piece], layout: Layout, device: torch.device, helped: bool = False) -> None:
        def put(values: object, dtype: type = np.int64) -> Tensor:
            return distributed.put(np.asarray(values, dtype), device)

        self.layout, self.is_filler, self.is_made_up = layout, helped or not pieces, False
        groups = [piece.group for piece in pieces] or [Group([0], [[0]])]
        responses = [response for group in groups for response in group.responses]
        self.longest = max(len(group.prompt) + len(response) for group in groups for response in group.responses)

        ids: list[int] = []
        positions: list[int] = []
        keys: list[int] = []  # for each span of queries: its whole path, which ends with the span
        predictors: list[int] = []  # for each trained token, the token before it
        last: list[int] = []
        query_ends, key_ends = [0], [0]
        self.branches: dict[int, int] = {}  # each span's first token, and the token before it
        for prompt, own_responses in groups:
            path: list[int] = []  # where the tokens of the sequence before are
            for before, response in pairwise([[], *own_responses]):
                reused = len(prompt) + shared_length(before, response) if path and layout == "shared" else 0
                new = [*prompt[reused:], *response[max(0, reused - len(prompt)) :]]
                path = [*path[:reused], *range(len(ids), len(ids) + len(new))]
                ids += new
                positions += range(reused, len(path))
                predictors += compress([0, *path][len(prompt) :], trained_flags(response))
                last.append(path[-1])
                if new:
                    self.branches[query_ends[-1]] = path[reused - 1] if reused else -1
                    keys += path
                    query_ends.append(len(ids))
                    key_ends.append(len(keys))
                if layout == "padded":
                    padding = [0] * (self.longest - len(prompt) - len(response))
                    ids += padding
                    positions += padding

        rows = len(responses) if layout == "padded" else 1
        self.tokens = len(ids)
        self.input_ids, self.position_ids = put(ids).view(rows, -1), put(positions).view(rows, -1)
        self.key_index = put(keys) if layout == "shared" and len(keys) > len(ids) else None
        self.spans = Spans(query_ends, key_ends, put(query_ends, np.int32), put(key_ends, np.int32))
        self.places = {"lm": np.array(predictors), "score": np.array(last)}  # where each head reads
        self.predictors, self.last = put(predictors), put(last)
        self.targets = put([token for response in responses for token in compress(response, trained_flags(response))])

        lengths = np.array([sum(trained_flags(response)) for response in responses])
        mask = np.arange(lengths.max()) < lengths[:, None]
        self._shape, self._slots = mask.shape, put(np.flatnonzero(mask))
        self.count = 0 if self.is_filler else len(responses)
        self.lengths, self.mask = put(lengths[: self.count]), put(mask[: self.count], np.bool_)
        pieces = [] if helped else pieces
        self.groups = put([piece.index for piece in pieces])
        self.responses = put([p.first_response + i for p in pieces for i in range(len(p.group.responses))])

    def sum(self, per_token: Tensor) -> Tensor:
        """Over each response's trained tokens: (R,) from (R, L), or from (R, 1). Of flags, it counts the true ones."""
        return (per_token * self.mask).sum(-1)

    def by_response(self, values: Tensor) -> Tensor:
        """One value for each trained token, as (R, L) with zeros past each response's end."""
        table = values.new_zeros(self._shape[0] * self._shape[1]).index_copy(0, self._slots, values)
        return table.view(self._shape)[: self.count]


def plan(
    groups: Sequence[Group], budget: int, layout: Layout, split: bool = False, world: int | None = None
) -> list[list[Piece]]:
    """The packs of all ranks; pack i runs on rank i % world. Some may be empty.

    A group over the budget is divided by response if `split`, and otherwise gets a pack to itself. Groups without
    responses are left out. `world` counts ranks that share their packs as one.
    """
    world = world or distributed.world()
    pieces = list(_pieces(groups, min(budget, _fair_share(groups, layout, world)) if split else None, layout))
    if not pieces:
        return []
    packs = _by_length(pieces, budget, world) if layout == "padded" else _by_cost(pieces, budget, world, layout)
    packs.sort(key=lambda pack: -sum(_cost(piece.group, layout) for piece in pack))  # ranks wait at every forward
    return packs + [[] for _ in range(-len(packs) % world)]


def my_packs(packs: list[list[Piece]], layout: Layout, sharing: int = 1) -> Iterator[Pack]:
    """This rank's share of a plan. Of the ranks `sharing` a pack, the first gets its results.

    On CUDA, a thread builds the next pack while this one runs.
    """
    device, (first, helps) = distributed.device(), divmod(distributed.rank(), sharing)
    mine, build = (
        packs[first :: distributed.world() // sharing],
        partial(Pack, layout=layout, device=device, helped=helps > 0),
    )
    if device.type != "cuda" or len(mine) < 2:
        yield from map(build, mine)
        return
    with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,)) as builder:
        upcoming = builder.submit(build, mine[0])
        for pieces in mine[1:]:
            ready, upcoming = upcoming.result(), builder.submit(build, pieces)
            yield ready
        yield upcoming.result()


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
    pieces = [next(_pieces([largest], budget if split else None, layout))]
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
    if layout == "padded":
        return len(group.responses) * _longest(group)
    if layout == "packed":
        return len(group.prompt) * len(group.responses) + sum(map(len, group.responses))
    return len(group.prompt) + sum(
        len(ids) - shared_length(before, ids) for before, ids in pairwise([[], *group.responses])
    )


def _longest(group: Group) -> int:
    return len(group.prompt) + max(map(len, group.responses))


def _size(group: Group, layout: Layout) -> int:
    """What a group takes of the budget: its tokens, or a share of the keys that attention gathers for it."""
    return max(_tokens(group, layout), _tokens(group, "packed") // _KEYS_PER_TOKEN)


def _cost(group: Group, layout: Layout) -> float:
    return _tokens(group, layout) * (1 + _longest(group) / _QUADRATIC_AT)


def _fair_share(groups: Sequence[Group], layout: Layout, world: int) -> int:
    """With few large groups and many ranks, splitting at this size gives every rank work."""
    return -(-sum(_size(group, layout) for group in groups if group.responses) // world)


def _pieces(groups: Sequence[Group], limit: int | None, layout: Layout) -> Iterator[Piece]:
    first = 0
    for index, (prompt, responses) in enumerate(groups):
        start = 0
        while start < len(responses):
            end = len(responses) if limit is None else start + 1
            while limit and end < len(responses) and _size(Group(prompt, responses[start : end + 1]), layout) <= limit:
                end += 1
            yield Piece(Group(prompt, responses[start:end]), index, first + start)
            start = end
        first += len(responses)


def _by_cost(pieces: list[Piece], budget: int, world: int, layout: Layout) -> list[list[Piece]]:
    """Largest first, each into the emptiest pack; with more packs until all fit."""
    sized = sorted(((_size(piece.group, layout), piece) for piece in pieces), key=lambda entry: -entry[0])
    count = world * -(-sum(min(size, budget) for size, _ in sized) // (budget * world))
    while True:
        packs: list[list[Piece]] = [[] for _ in range(count)]
        filled = [(0, index) for index in range(count)]
        for size, piece in sized:
            used, index = filled[0]
            if used and used + size > budget:
                break
            heapq.heapreplace(filled, (used + size, index))
            packs[index].append(piece)
        else:
            return [pack for pack in packs if pack]
        count += world


def _by_length(pieces: list[Piece], budget: int, world: int) -> list[list[Piece]]:
    """Neighbours in length share a pack, which keeps padding small."""
    budget = min(budget, _fair_share([piece.group for piece in pieces], "padded", world))
    packs: list[list[Piece]] = []
    rows = 0
    for piece in sorted(pieces, key=lambda piece: -_longest(piece.group)):
        rows += len(piece.group.responses)
        if not packs or rows * _longest(packs[-1][0].group) > budget:
            packs.append([])
            rows = len(piece.group.responses)
        packs[-1].append(piece)
    return packs
