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

Layout = Literal["shared", "packed", "padded"]
"""shared: one row, a tree of prefixes. packed: one row, the prompt before each response. padded: one sequence a row."""


@dataclass
class Piece:
    """A group, or some of its responses, with its place in the batch."""

    group: Group
    index: int
    first_response: int


class Pack:
    """Scripts read `groups` and `responses` (indices into the batch's groups, and into all its responses in order),
    `lengths` (R,) and `mask` (R, L), which are of trained tokens only.

    A filler pack has R = 0: it keeps a rank in step, and adds nothing to any sum. So does a pack that is `helped`:
    this rank computes a slice of it for another.
    """

    def __init__(self, pieces: list[Piece], layout: Layout, device: torch.device, helped: bool = False) -> None:
        def put(values: object, dtype: type = np.int64) -> Tensor:
            return distributed.put(np.asarray(values, dtype), device)

        self.pieces, self.layout, self.is_filler, self.is_made_up = pieces, layout, helped or not pieces, False
        groups = [piece.group for piece in pieces] or [Group([0], [[0]])]
        self._responses: list[Any] = [response for group in groups for response in group.responses]
        self.longest = max(len(group.prompt) + len(response) for group in groups for response in group.responses)

        ids, positions, targets = list[np.ndarray](), list[np.ndarray](), list[np.ndarray]()
        keys = []  # for each span of queries: its whole path, which ends with the span
        predictors = []  # for each trained token, the token before it
        last, query_ends, key_ends = [], [0], [0]
        self.branches: dict[int, int] = {}  # each span's first token, and the token before it
        self.tokens = 0
        for group in groups:
            prompt, path = np.asarray(group.prompt, np.int64), np.arange(0)  # where the sequence before lies
            for before, response in pairwise([[], *group.responses]):
                sequence = np.concatenate([prompt, np.asarray(response, np.int64)])
                reused = len(prompt) + shared_length(before, response) if len(path) and layout == "shared" else 0
                new = len(sequence) - reused
                path = np.concatenate([path[:reused], self.tokens + np.arange(new)])
                trained = len(prompt) + _trained_places(response)
                predictors.append(path[trained - 1])
                targets.append(sequence[trained])
                last.append(path[-1])
                if new:
                    self.branches[query_ends[-1]] = int(path[reused - 1]) if reused else -1
                    keys.append(path)
                    query_ends.append(self.tokens + new)
                    key_ends.append(key_ends[-1] + len(path))
                padding = np.zeros(self.longest - len(sequence) if layout == "padded" else 0, np.int64)
                ids += sequence[reused:], padding
                positions += np.arange(reused, len(sequence)), padding
                self.tokens += new + len(padding)

        rows = len(self._responses) if layout == "padded" else 1
        self.input_ids, self.position_ids = (put(np.concatenate(parts)).view(rows, -1) for parts in (ids, positions))
        self.key_index = put(np.concatenate(keys)) if layout == "shared" and key_ends[-1] > self.tokens else None
        self.spans = Spans(query_ends, key_ends, put(query_ends, np.int32), put(key_ends, np.int32))
        self.places = {"lm": np.concatenate(predictors), "score": np.array(last)}  # where each head reads
        self.predictors, self.last, self.targets = put(self.places["lm"]), put(last), put(np.concatenate(targets))

        lengths = np.array(list(map(len, targets)))
        mask = np.arange(lengths.max()) < lengths[:, None]
        self._shape, self._slots = mask.shape, put(np.flatnonzero(mask))
        self.count = 0 if self.is_filler else len(self._responses)
        self.lengths, self.mask = put(lengths[: self.count]), put(mask[: self.count], np.bool_)
        pieces = [] if helped else pieces
        self.groups = put([piece.index for piece in pieces])
        self.responses = put([p.first_response + i for p in pieces for i in range(len(p.group.responses))])

    @cached_property
    def sampler_logp(self) -> Tensor:
        """Of responses that were sampled: each trained token's log-prob as it was then, (R, L)."""
        logps = [np.zeros(len(self._slots))] if self.is_filler else [response.logps for response in self._responses]
        return self.by_response(distributed.put(np.concatenate(logps, dtype=np.float32), self._slots.device))

    def sum(self, per_token: Tensor) -> Tensor:
        """Over each response's trained tokens: (R,) from (R, L), or from (R, 1). Of flags, it counts the true ones."""
        return (per_token * self.mask).sum(-1)

    def by_response(self, values: Tensor) -> Tensor:
        """One value for each trained token, as (R, L) with zeros past each response's end."""
        table = values.new_zeros(self._shape[0] * self._shape[1]).index_copy(0, self._slots, values)
        return table.view(self._shape)[: self.count]


def _trained_places(response: Any) -> np.ndarray:
    flags = getattr(response, "trained", None)
    return np.flatnonzero(np.frombuffer(bytes(flags), np.bool_)) if flags else np.arange(len(response))
