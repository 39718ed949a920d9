"""Lays groups out as a pack: the input of one forward pass."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from common import distributed
from common.data.groups import Group, shared_length
from common.kernels.flash import Spans
from common.stats import as_token_sum

Layout = Literal["shared", "packed", "padded"]
"""shared: one row, a tree of prefixes. packed: one row, the prompt before each response. padded: one sequence a row."""


@dataclass
class Piece:
    """A group, or some of its responses, with its position in the batch."""

    group: Group
    index: int  # of the group in the batch
    first_response: int  # the index of its first response among all of the batch's responses

    def with_group(self, group: Group) -> "Piece":
        """A piece that has other tokens at the same position in the batch."""
        return Piece(group, self.index, self.first_response)

    @property
    def response_indices(self) -> range:
        return range(self.first_response, self.first_response + len(self.group.responses))


class Pack:
    """The tensors of one forward pass, for R responses of which the longest has L trained tokens.

    Scripts read four attributes. `groups` indexes the batch's groups, and `responses` indexes all of the batch's
    responses in order. `lengths` (R,) and `mask` (R, L) count trained tokens only.

    A filler pack has R = 0: it keeps a rank in step, and adds nothing to any sum. A pack without pieces is a filler.
    So is one `for_another_rank`, in context parallelism: this rank computes a slice, but another gets the results.
    """

    def __init__(
        self, pieces: list[Piece], layout: Layout, device: torch.device, for_another_rank: bool = False
    ) -> None:
        def put(values: object, dtype: type = np.int64) -> Tensor:
            return distributed.put(np.asarray(values, dtype), device)

        self.pieces = pieces
        self.layout = layout
        self.is_filler = for_another_rank or not pieces
        self.is_made_up = False
        groups = [piece.group for piece in pieces] or [Group([0], [[0]])]  # even a filler needs tokens to run on
        self._responses: list[Any] = [response for group in groups for response in group.responses]
        arrays = _PackArrays(groups, layout)

        # What the layers read.
        self.tokens = arrays.tokens
        self.longest = arrays.longest  # the tokens of the longest sequence, with its prompt
        rows = len(self._responses) if layout == "padded" else 1
        self.input_ids = put(np.concatenate(arrays.ids)).view(rows, -1)
        self.position_ids = put(np.concatenate(arrays.positions)).view(rows, -1)
        self.branches = arrays.branches
        # If there are more keys than tokens, some token is a key of several spans, so attention must gather its keys.
        shares_keys = layout == "shared" and arrays.key_ends[-1] > self.tokens
        self.key_index = put(np.concatenate(arrays.keys)) if shares_keys else None
        self.spans = Spans(
            arrays.query_ends, arrays.key_ends, put(arrays.query_ends, np.int32), put(arrays.key_ends, np.int32)
        )

        # What the head reads.
        self.places = {"lm": np.concatenate(arrays.predictors), "score": np.array(arrays.last)}
        """The token indices that each kind of head reads, on the host. `predictors` and `last` are device copies."""
        self.predictors = put(self.places["lm"])
        self.last = put(arrays.last)
        self.targets = put(np.concatenate(arrays.targets))

        # How the results are arranged by response.
        lengths = np.array([len(targets) for targets in arrays.targets])
        mask = np.arange(lengths.max()) < lengths[:, None]
        self._table_shape = mask.shape
        self._table_slots = put(np.flatnonzero(mask))  # each trained token's index in the flattened table
        self.count = 0 if self.is_filler else len(self._responses)  # R
        self.lengths = put(lengths[: self.count])
        self.mask = put(mask[: self.count], np.bool_)
        pieces_with_results = [] if self.is_filler else pieces
        self.groups = put([piece.index for piece in pieces_with_results])
        self.responses = put([index for piece in pieces_with_results for index in piece.response_indices])

    @cached_property
    def sampler_logp(self) -> Tensor:
        """For responses that were sampled: each trained token's log-prob as the sampler gave it, (R, L)."""
        if self.is_filler:
            logps = [np.zeros(len(self._table_slots))]
        else:
            logps = [response.logps for response in self._responses]
        return self.by_response(distributed.put(np.concatenate(logps, dtype=np.float32), self._table_slots.device))

    def sum(self, per_token: Tensor) -> Tensor:
        """The sum over each response's trained tokens: (R,) from (R, L) or (R, 1). Booleans are counted."""
        return as_token_sum((per_token * self.mask).sum(-1))

    def by_response(self, values: Tensor) -> Tensor:
        """Arrange one value for each trained token as (R, L), with zeros past each response's end."""
        rows, columns = self._table_shape
        table = values.new_zeros(rows * columns).index_copy(0, self._table_slots, values)
        return table.view(rows, columns)[: self.count]


class _PackArrays:
    """A pack's arrays on the host, in parts that are appended one sequence at a time.

    A *place* is an index into the pack's tokens, with its rows laid end to end. A sequence's *path* is the places of
    all its tokens. Its *span* is the end of that path: the tokens that it does not share with the sequence before it.
    """

    def __init__(self, groups: list[Group], layout: Layout) -> None:
        self._layout = layout
        self.longest = max(len(group.prompt) + len(response) for group in groups for response in group.responses)
        self.tokens = 0  # with the padding
        self.ids: list[np.ndarray] = []
        self.positions: list[np.ndarray] = []

        # For each span that is not empty. A span's tokens are its queries, and its whole path is its keys.
        self.keys: list[np.ndarray] = []
        self.query_ends = [0]  # 0, and then the place just past each span
        self.key_ends = [0]  # 0, and then the running total of the spans' keys
        self.branches: dict[int, int] = {}  # a span's first place -> the place before it in its path (-1 if none)

        # For each response.
        self.targets: list[np.ndarray] = []  # the ids of its trained tokens
        self.predictors: list[np.ndarray] = []  # the place before each trained token
        self.last: list[int] = []  # the place of its last token

        for group in groups:
            self._add_group(group)

    def _add_group(self, group: Group) -> None:
        prompt = np.asarray(group.prompt, np.int64)
        path = np.arange(0)  # of the previous sequence, and so empty for the first
        for previous_response, response in pairwise([[], *group.responses]):
            sequence = np.concatenate([prompt, np.asarray(response, np.int64)])
            shared_tokens = 0
            if self._layout == "shared" and len(path):
                shared_tokens = len(prompt) + shared_length(previous_response, response)
            path = self._add_sequence(sequence, shared_path=path[:shared_tokens])

            trained_positions = len(prompt) + _trained_indices(response)
            self.targets.append(sequence[trained_positions])
            self.predictors.append(path[trained_positions - 1])
            self.last.append(path[-1])

    def _add_sequence(self, sequence: np.ndarray, shared_path: np.ndarray) -> np.ndarray:
        """Append the tokens of `sequence` past those that already lie at `shared_path`. Returns its whole path."""
        shared_tokens = len(shared_path)
        new_tokens = len(sequence) - shared_tokens
        path = np.concatenate([shared_path, self.tokens + np.arange(new_tokens)])
        if new_tokens:
            span_start = self.query_ends[-1]
            self.branches[span_start] = int(shared_path[-1]) if shared_tokens else -1
            self.keys.append(path)
            self.query_ends.append(self.tokens + new_tokens)
            self.key_ends.append(self.key_ends[-1] + len(path))

        self._append(sequence[shared_tokens:], positions=np.arange(shared_tokens, len(sequence)))
        if self._layout == "padded":
            padding = np.zeros(self.longest - len(sequence), np.int64)
            self._append(padding, positions=padding)
        return path

    def _append(self, ids: np.ndarray, positions: np.ndarray) -> None:
        self.ids.append(ids)
        self.positions.append(positions)
        self.tokens += len(ids)


def _trained_indices(response: Any) -> np.ndarray:
    """The indices of a response's trained tokens. A plain list trains all of them."""
    is_trained = getattr(response, "trained", None)  # a `Response` has this list, with one bool for each token
    if not is_trained:
        return np.arange(len(response))
    return np.flatnonzero(np.frombuffer(bytes(is_trained), np.bool_))  # each bool becomes one byte, 0 or 1
