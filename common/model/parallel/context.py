"""Context parallelism: some ranks each take a slice of one pack, and trade tokens for heads around the attention."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.distributed import put
from common.kernels.flash import Options
from common.model.layers.deltanet import Inputs
from common.model.parallel.collectives import all_reduce, all_to_all


class Slice:
    """This rank's part of a pack's one row, which is `tokens` long. The row is padded so that all slices are equal.

    The layers take a slice as their `attend` argument, in place of the whole row's attention.
    """

    def __init__(self, row_attention: Any, tokens: int, group: Any) -> None:
        self._row_attention = row_attention
        self._tokens = tokens
        self._group = group
        self._rank = group.rank()
        self._ranks = group.size()
        self.length = math.ceil(tokens / self._ranks)
        self.start = self._rank * self.length
        self._padding = self.length * self._ranks - tokens

    def of(self, row: Tensor) -> Tensor:
        """This rank's slice, (1, length), of a whole row, (1, tokens)."""
        return F.pad(row, (0, self._padding))[:, self.start : self.start + self.length]

    def locate(self, places: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
        """Find which of `places`, which are token offsets in the row, lie in this slice.

        Returns their indices in `places`, and their offsets in the slice. Both end with a spare entry, so that neither
        is ever empty. The spare entry has the index `len(places)` and the offset 0.
        """
        rank_of_place = places // self.length
        index = np.flatnonzero(rank_of_place == self._rank)
        places_in_slice = places[index] - self.start
        return put(np.append(index, len(places)), device), put(np.append(places_in_slice, 0), device)

    def joined(self, values: Tensor, index: Tensor, count: int) -> Tensor:
        """The values at all `count` places, given this rank's values and their `index` from `locate`."""
        # Each rank fills in its places and leaves zeros elsewhere, so the sum over ranks joins the slices.
        with_spare = values.new_zeros(count + 1, *values.shape[1:]).index_copy(0, index, values)
        return all_reduce(with_spare[:count], self._group)

    def summed(self, value: Tensor) -> Tensor:
        """The sum of `value` over all slices."""
        return all_reduce(value, self._group)

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options, sinks: Tensor | None
    ) -> Tensor:
        """Softmax attention for this slice. Each rank attends over the whole row, with its share of the heads."""
        q, k, v = map(self._split_by_head, (q, k, v))
        if sinks is not None:
            sinks = self._local_heads(sinks)
        return self._split_by_token(self._row_attention(layer, q, k, v, options, sinks))

    def recur(self, layer: nn.Module, inputs: Inputs) -> Tensor:
        """Linear attention for this slice. Each rank runs over the whole row, with its share of the heads."""
        return self._split_by_token(self._row_attention.recur(layer, self._inputs_split_by_head(inputs)))

    def _inputs_split_by_head(self, inputs: Inputs) -> Inputs:
        qkv, filters, g, beta = inputs  # `filters` are weights of each head. The others have values for each token
        return Inputs(
            [self._split_by_head(part) for part in qkv],
            [self._local_heads(weights) for weights in filters],
            self._split_by_head(g),
            self._split_by_head(beta),
        )

    def _repeat_heads(self, x: Tensor, dim: int) -> Tensor:
        """Repeat the heads along `dim` until the ranks can share them evenly. Query heads already divide evenly."""
        repeats = self._ranks // math.gcd(self._ranks, x.shape[dim])
        return x.repeat_interleave(repeats, dim) if repeats > 1 else x

    def _local_heads(self, weights: Tensor) -> Tensor:
        """From weights of (all heads, ...) to (this rank's heads, ...)."""
        return self._repeat_heads(weights, 0).chunk(self._ranks)[self._rank]

    def _split_by_head(self, x: Tensor) -> Tensor:
        """From (this slice, all heads, ...) to (the whole row, this rank's heads, ...)."""
        # (ranks, this slice, one rank's heads, ...)
        by_rank = self._repeat_heads(x, 1).unflatten(1, (self._ranks, -1)).transpose(0, 1)
        return all_to_all(by_rank.flatten(0, 1), self._group)[: self._tokens]  # without the padding

    def _split_by_token(self, x: Tensor) -> Tensor:
        """From (the whole row, this rank's heads, D) to (this slice, all heads, D)."""
        padded = F.pad(x, (0, 0, 0, 0, 0, self._padding))  # along the tokens
        # (ranks, this slice, one rank's heads, D)
        by_rank = all_to_all(padded, self._group).unflatten(0, (self._ranks, -1))
        return by_rank.transpose(0, 1).flatten(1, 2)
