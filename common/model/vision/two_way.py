"""Gemma's attention, in which the tokens of an image see one another both ways.

The kernels are causal. So the rows of those tokens are computed again, with a mask.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from common import distributed
from common.data.images.stand_ins import runs_in
from common.kernels.flash import Options
from common.model.layers.deltanet import Inputs
from common.model.packs.packing import Span


class _Run(NamedTuple):
    """One unbroken stretch of an image's tokens."""

    queries: slice  # of the forward pass's tokens
    key_index: Tensor  # where the keys of its sequence lie, from the first token up to its own last


class TwoWay:
    """For the images in `spans`. For each span, `paths` says where the key of each token of its sequence lies."""

    def __init__(self, spans: list[Span], paths: list[np.ndarray], only_in_windows: bool) -> None:
        device = distributed.device()
        self._only_in_windows = only_in_windows
        self._runs = [
            _Run(slice(span.place_of(run.start), span.place_of(run.stop)), distributed.put(path[: run.stop], device))
            for span, path in zip(spans, paths, strict=True)
            for run in runs_in(span.ids)
            if run.start >= span.start
        ]
        rows = [np.arange(run.queries.start, run.queries.stop) for run in self._runs]
        self._rows = distributed.put(np.concatenate([np.arange(0), *rows]), device)

    def corrected(self, causal: Tensor, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        """The output of `causal` attention, (T, H, D), with the rows of images replaced."""
        if not self._runs or (self._only_in_windows and not options.window):
            return causal
        # Each run gathers a copy of its keys. The backward pass gathers them again, so that the copies are not kept.
        attend = partial(checkpoint, _attend, use_reentrant=False) if torch.is_grad_enabled() else _attend
        outputs = [attend(q[run.queries], k, v, run.key_index, options) for run in self._runs]
        return causal.index_copy(0, self._rows, torch.cat(outputs))


def _attend(q: Tensor, k: Tensor, v: Tensor, key_index: Tensor, options: Options) -> Tensor:
    """The queries are the last of the keys. Each sees all keys, except any that lie a window or more behind it."""
    mask = None
    if options.window:
        visible_keys = options.window - 1 + len(q)  # from the start of the first query's window
        key_index = key_index[-visible_keys:]
        key_positions = torch.arange(len(key_index), device=q.device)
        query_positions = key_positions[-len(q) :, None]
        mask = query_positions - key_positions < options.window  # (queries, keys)
    repeats = q.shape[1] // k.shape[1]
    k, v = (tensor.index_select(0, key_index).repeat_interleave(repeats, 1) for tensor in (k, v))
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, scale=options.scale)[0].transpose(0, 1)


class TwoWayAttention:
    """The `Attend` of a pack that has such images."""

    def __init__(self, causal: Any, two_way: TwoWay) -> None:
        self._causal = causal
        self._two_way = two_way

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options, sinks: Tensor | None
    ) -> Tensor:
        return self._two_way.corrected(self._causal(layer, q, k, v, options, sinks), q, k, v, options)

    def recur(self, layer: nn.Module, inputs: Inputs) -> Tensor:
        return self._causal.recur(layer, inputs)
