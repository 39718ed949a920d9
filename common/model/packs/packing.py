"""Lays groups out as a pack: the input of one forward pass."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common import distributed
from common.data.groups import Group, shared_length_of_arrays
from common.data.images.stand_ins import STAND_IN
from common.model.packs import paths
from common.stats import as_token_sum

Layout = Literal["shared", "packed", "padded"]
"""shared: one row, a tree of prefixes. packed: one row, the prompt before each response. padded: one sequence a row."""


class Work(NamedTuple):
    """What the layers compute."""

    tokens: float
    pairs: float  # of a query and a key that it attends to

    @classmethod
    def of_span(cls, start: int, stop: int) -> "Work":
        """The work for the tokens of a sequence from position `start` up to `stop`."""
        return cls(stop - start, (stop**2 - start**2) / 2)

    @classmethod
    def total(cls, parts: Iterable["Work"]) -> "Work":
        tokens = pairs = 0.0
        for part in parts:
            tokens += part.tokens
            pairs += part.pairs
        return cls(tokens, pairs)


class Span(NamedTuple):
    """The end of a sequence, which lies in one stretch of a forward pass's tokens."""

    ids: np.ndarray  # of the whole sequence
    start: int  # the index in `ids` of the span's first token
    place: int  # the index of that token in the forward pass

    def place_of(self, index: int) -> int:
        return self.place + index - self.start

    def indices_at(self, places: range) -> range:
        """The indices in `ids` of the span's tokens that lie at these places."""
        shift = self.start - self.place
        return range(max(self.start, places.start + shift), min(len(self.ids), places.stop + shift))


@dataclasses.dataclass
class Piece:
    """A group, or some of its responses, with its position in the batch."""

    group: Group
    index: int  # of the group in the batch
    first_response: int  # the index of its first response among all of the batch's responses
    new_work: Work = Work(math.inf, math.inf)  # at most this much of it is in no earlier piece of the batch

    def with_group(self, group: Group) -> "Piece":
        """A piece that has other tokens at the same position in the batch."""
        return dataclasses.replace(self, group=group)

    @property
    def response_indices(self) -> range:
        return range(self.first_response, self.first_response + len(self.group.responses))


class Pack:
    """The tensors of one forward pass, for R responses of which the longest has L trained tokens.

    Scripts read four attributes. `groups` indexes the batch's groups, and `responses` indexes all of the batch's
    responses in order. `lengths` (R,) and `mask` (R, L) count trained tokens only.

    A filler pack has R = 0: it keeps a rank in step, and adds nothing to any sum. A pack without pieces is a filler.
    So is one `for_another_rank`, in context parallelism: this rank computes a slice, but another gets the results.
    Checks need to know the layout beforehand. With `as_given`, responses keep their order, and pieces share nothing
    with one another. A pack that `is_made_up`, for the memory check, is always laid out so.

    A *place* is an index into the pack's tokens, with its rows laid end to end.
    """

    def __init__(
        self,
        pieces: list[Piece],
        layout: Layout,
        device: torch.device,
        for_another_rank: bool = False,
        is_made_up: bool = False,
        as_given: bool = False,
    ) -> None:
        self.pieces = pieces
        self.layout = layout
        self.is_filler = for_another_rank or not pieces
        self.is_made_up = is_made_up
        self._device = device
        groups = [piece.group for piece in pieces] or [Group([0], [[0]])]  # even a filler needs tokens to run on
        self._responses: list[Any] = [response for group in groups for response in group.responses]
        sequences = _sequences(groups)
        trees = self._trees(groups, sequences, as_given or is_made_up)
        self._row = _Row(sequences, trees, is_padded=layout == "padded")
        self._set_inputs()
        self._set_targets(groups)
        self._set_results()

    def _trees(self, groups: list[Group], sequences: list[np.ndarray], as_given: bool) -> list[Sequence[int]]:
        """The indices of `sequences` in the order of the layout. Within a list, each shares with the one before it."""
        indices = range(len(sequences))
        if self.layout != "shared":
            return [[index] for index in indices]
        if as_given:
            group_starts = [0, *accumulate(len(group.responses) for group in groups)]
            return list(map(range, group_starts, group_starts[1:]))
        # In sorted order, a sequence shares no more with any earlier one than with the one just before it.
        return [sorted(indices, key=lambda index: sequences[index].tobytes())]

    def _put(self, values: object, dtype: type = np.int64) -> Tensor:
        return distributed.put(np.asarray(values, dtype), self._device)

    def _set_inputs(self) -> None:
        """Make what the layers read."""
        row = self._row
        self.tokens = row.tokens
        self.longest = row.longest  # the tokens of the longest sequence, with its prompt
        self._ids = np.concatenate(row.ids)
        rows = len(self._responses) if self.layout == "padded" else 1
        self.input_ids = self._put(self._ids).view(rows, -1)
        self.position_ids = self._put(np.concatenate(row.positions)).view(rows, -1)
        shares_tokens = sum(map(len, row.span_paths)) > sum(row.span_lengths)
        if shares_tokens:
            calls = paths.gathering(row.span_lengths, row.span_paths, paths.KEYS_PER_TOKEN * row.tokens, self._device)
        else:
            calls = paths.without_gathering(row.span_lengths, self._device)
        self.paths = paths.Paths(calls, row.branches)
        with_images = []
        if self._ids.max() >= STAND_IN:
            with_images = [index for index, span in enumerate(row.spans) if span.ids.max() >= STAND_IN]
        self.image_spans = [row.spans[index] for index in with_images]
        """The spans of the sequences that have images."""
        self.image_paths = [row.span_paths[index] for index in with_images]

    def _set_targets(self, groups: list[Group]) -> None:
        """Make what the head reads."""
        positions = [len(group.prompt) + _trained_indices(response) for group in groups for response in group.responses]
        by_response = list(zip(self._row.paths, positions, strict=True))
        self._trained_counts = np.array([len(trained) for trained in positions])
        # These two have an entry for each trained token of each response.
        self._trained_places = np.concatenate([path[trained] for path, trained in by_response])
        self._places_before = np.concatenate([path[trained - 1] for path, trained in by_response])

        self.places = {"score": np.array([path[-1] for path in self._row.paths])}
        """The places that each kind of head reads, on the host. `predictors` and `last` are device copies."""
        self.last = self._put(self.places["score"])
        self._predict_once_for_each(self._trained_places)

    def _predict_once_for_each(self, keys: np.ndarray) -> None:
        """Give the head one target for each distinct key. `keys` has one for each trained token of each response."""
        _, first, target_index, uses = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
        self.places["lm"] = self._places_before[first]
        self.predictors = self._put(self.places["lm"])
        self.targets = self._put(self._ids[self._trained_places[first]])
        self.target_uses = self._put(uses, np.float32)
        """How many responses train each target."""
        self._target_index = self._put(target_index)

    def _set_results(self) -> None:
        """Make what arranges the results by response."""
        mask = np.arange(self._trained_counts.max()) < self._trained_counts[:, None]
        self._table_shape = mask.shape
        self._table_slots = self._put(np.flatnonzero(mask))  # each trained token's index in the flattened table
        self.count = 0 if self.is_filler else len(self._responses)  # R
        self.lengths = self._put(self._trained_counts[: self.count])
        self.mask = self._put(mask[: self.count], np.bool_)
        pieces_with_results = [] if self.is_filler else self.pieces
        self.groups = self._put([piece.index for piece in pieces_with_results])
        self.responses = self._put([index for piece in pieces_with_results for index in piece.response_indices])

    def align_targets(self, other: "Pack") -> None:
        """Give both packs the same targets, in the same order. They must train the same responses."""
        pairs_of_places = self._trained_places * other.tokens + other._trained_places
        self._predict_once_for_each(pairs_of_places)
        other._predict_once_for_each(pairs_of_places)

    def path(self, response: int) -> np.ndarray:
        """The places of the prompt's and the response's tokens, for the pack's response with this index."""
        return self._row.paths[response]

    @property
    def useful_work(self) -> Work:
        """The work without padding, and without the shared tokens that another pack of the batch is credited with."""
        done = self._row.work
        new = Work.total(piece.new_work for piece in self.pieces)
        return Work(min(done.tokens, new.tokens), min(done.pairs, new.pairs))

    @cached_property
    def sampler_logp(self) -> Tensor:
        """For responses that were sampled: each trained token's log-prob as the sampler gave it, (R, L)."""
        if self.is_filler:
            logps = [np.zeros(len(self._table_slots))]
        else:
            logps = [response.logps for response in self._responses]
        return self._as_table(distributed.put(np.concatenate(logps, dtype=np.float32), self._device))

    def sum(self, per_token: Tensor) -> Tensor:
        """The sum over each response's trained tokens: (R,) from (R, L) or (R, 1). Booleans are counted."""
        return as_token_sum((per_token * self.mask).sum(-1))

    def by_response(self, values: Tensor) -> Tensor:
        """Arrange one value for each of `targets` as (R, L), with zeros past each response's end."""
        return self._as_table(values.index_select(0, self._target_index))

    def _as_table(self, values: Tensor) -> Tensor:
        """(R, L), from one value for each trained token of each response."""
        rows, columns = self._table_shape
        table = values.new_zeros(rows * columns).index_copy(0, self._table_slots, values)
        return table.view(rows, columns)[: self.count]


class _Row:
    """A pack's tokens on the host. `trees` is from `Pack._trees`.

    A sequence's *path* is the places of all its tokens. Its *span* is the end of that path: the tokens that it does not
    share with the sequence laid out before it.
    """

    def __init__(self, sequences: list[np.ndarray], trees: list[Sequence[int]], is_padded: bool) -> None:
        self._is_padded = is_padded
        self.longest = max(map(len, sequences))
        self.tokens = 0  # with the padding
        self.ids: list[np.ndarray] = []
        self.positions: list[np.ndarray] = []
        self.paths = [np.arange(0)] * len(sequences)

        # For each span that is not empty.
        self.spans: list[Span] = []
        self.span_lengths: list[int] = []
        self.span_paths: list[np.ndarray] = []
        self.branches: dict[int, int] = {}  # a span's first place -> the place before it in its path (-1 if none)

        for tree in trees:
            self._add_tree({index: sequences[index] for index in tree})

    @property
    def work(self) -> Work:
        spans = zip(self.span_lengths, self.span_paths, strict=True)
        return Work.total(Work.of_span(len(path) - length, len(path)) for length, path in spans)

    def _add_tree(self, sequences: dict[int, np.ndarray]) -> None:
        previous_ids = previous_path = np.arange(0)
        for index, ids in sequences.items():
            shared_tokens = shared_length_of_arrays(ids, previous_ids)
            self.paths[index] = self._add_sequence(ids, previous_path[:shared_tokens])
            previous_ids = ids
            previous_path = self.paths[index]

    def _add_sequence(self, ids: np.ndarray, shared_path: np.ndarray) -> np.ndarray:
        """Append the tokens of a sequence past those that already lie at `shared_path`. Returns its whole path."""
        shared_tokens = len(shared_path)
        new_tokens = len(ids) - shared_tokens
        path = np.concatenate([shared_path, self.tokens + np.arange(new_tokens)])
        if new_tokens:
            self.branches[self.tokens] = int(shared_path[-1]) if shared_tokens else -1
            self.spans.append(Span(ids, shared_tokens, self.tokens))
            self.span_lengths.append(new_tokens)
            self.span_paths.append(path)

        self._append(ids[shared_tokens:], positions=np.arange(shared_tokens, len(ids)))
        if self._is_padded:
            padding = np.zeros(self.longest - len(ids), np.int64)
            self._append(padding, positions=padding)
        return path

    def _append(self, ids: np.ndarray, positions: np.ndarray) -> None:
        self.ids.append(ids)
        self.positions.append(positions)
        self.tokens += len(ids)


def _sequences(groups: list[Group]) -> list[np.ndarray]:
    """The ids of each response, after those of its prompt."""
    sequences = []
    for group in groups:
        prompt = np.asarray(group.prompt, np.int32)
        sequences += [np.concatenate([prompt, np.asarray(response, np.int32)]) for response in group.responses]
    return sequences


def _trained_indices(response: Any) -> np.ndarray:
    """The indices of a response's trained tokens. A plain list trains all of them."""
    is_trained = getattr(response, "trained", None)  # a `Response` has this list, with one bool for each token
    if not is_trained:
        return np.arange(len(response))
    return np.flatnonzero(np.frombuffer(bytes(is_trained), np.bool_))  # much faster than converting the list itself
