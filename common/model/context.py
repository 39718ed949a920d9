"""Context parallelism: some ranks each take a slice of one pack, and trade tokens for heads around the attention."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.distributed import put
from common.kernels.flash import Options
from common.model.attention import PackAttention
from common.model.deltanet import Inputs
from common.model.exchange import summed, trade


class Slice:
    """This rank's part of a row of `tokens`, and the `Attend` for it. The last slices are padded to the same length."""

    def __init__(self, whole: PackAttention, tokens: int, group: Any) -> None:
        self._whole, self._tokens, self._group = whole, tokens, group
        self._rank, self._ranks = group.rank(), group.size()
        self.length = -(-tokens // self._ranks)
        self.start = self._rank * self.length

    def of(self, row: Tensor) -> Tensor:
        return F.pad(row, (0, self.length * self._ranks - self._tokens))[:, self.start : self.start + self.length]

    def own(self, places: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
        """Which of some places in the row are here, and where. A spare one comes last, so that there always is one."""
        which = np.flatnonzero(places // self.length == self._rank)
        return put(np.append(which, len(places)), device), put(np.append(places[which] - self.start, 0), device)

    def joined(self, values: Tensor, which: Tensor, count: int) -> Tensor:
        """The values at all `count` places, given those at this rank's `own`."""
        return summed(values.new_zeros(count + 1, *values.shape[1:]).index_copy(0, which, values)[:count], self._group)

    def summed(self, value: Tensor) -> Tensor:
        """Over all slices."""
        return summed(value, self._group)

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options, sinks: Tensor | None
    ) -> Tensor:
        q, k, v = map(self._by_head, (q, k, v))
        return self._by_token(self._whole(layer, q, k, v, options, None if sinks is None else self._own_heads(sinks)))

    def recur(self, layer: nn.Module, inputs: Inputs) -> Tensor:
        qkv, filters = list(map(self._by_head, inputs.qkv)), list(map(self._own_heads, inputs.filters))
        return self._by_token(self._whole.recur(layer, Inputs(qkv, filters, *map(self._by_head, inputs[2:]))))

    def _enough(self, x: Tensor, dim: int) -> Tensor:
        """Key heads are repeated until the ranks divide them."""
        repeats = self._ranks // math.gcd(self._ranks, x.shape[dim])
        return x.repeat_interleave(repeats, dim) if repeats > 1 else x

    def _own_heads(self, weights: Tensor) -> Tensor:
        return self._enough(weights, 0).chunk(self._ranks)[self._rank]

    def _by_head(self, x: Tensor) -> Tensor:
        """(a slice, all heads, ...) to (the row, some heads, ...)"""
        parts = self._enough(x, 1).unflatten(1, (self._ranks, -1)).transpose(0, 1)
        return trade(parts.flatten(0, 1), self._group)[: self._tokens]

    def _by_token(self, x: Tensor) -> Tensor:
        padded = F.pad(x, (0, 0, 0, 0, 0, self.length * self._ranks - self._tokens))
        return trade(padded, self._group).unflatten(0, (self._ranks, -1)).transpose(0, 1).flatten(1, 2)
