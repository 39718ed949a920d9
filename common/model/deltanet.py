"""Gated delta nets, the linear attention of Qwen3.5 and Qwen3-Next, over a tree of prefixes."""

import functools
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.distributed import put
from common.kernels.delta import Scan


class Inputs(NamedTuple):
    """What a layer hands to the `recur` of a forward pass's `attend`, which returns (T, H, Dv)."""

    qkv: list[Tensor]  # before the convolution, each (T, heads, D)
    filters: list[Tensor]  # each (heads, D, taps)
    g: Tensor  # (T, H)
    beta: Tensor

    def joined(self) -> Tensor:
        return torch.cat([part.flatten(1) for part in self.qkv], 1)

    def convolved(self, taps: Iterable[Tensor]) -> list[Tensor]:
        """The inputs of the delta rule, given what `joined` holds for each token's ancestors, and last for itself."""
        weights = torch.cat([part.flatten(0, 1) for part in self.filters]).T.contiguous()
        products = (tap * weight for tap, weight in zip(taps, weights, strict=True))
        parts = F.silu(functools.reduce(torch.add, products)).split([part[0].numel() for part in self.qkv], 1)
        q, k, v = (part.view(like.shape) for part, like in zip(parts, self.qkv, strict=True))
        q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
        return [q, k, v, self.g, self.beta]


def find(model: nn.Module) -> list[Any]:
    """The layers that `_forward` can stand in for. The self-check has the last word."""
    needed = ("conv1d", "A_log", "dt_bias", "norm", "out_proj", "head_k_dim", "head_v_dim", "num_k_heads")
    layers: list[Any] = [module for module in model.modules() if all(hasattr(module, name) for name in needed)]
    return [layer for layer in layers if hasattr(layer, "in_proj_qkv") or hasattr(layer, "in_proj_qkvz")]


def replace(layer: nn.Module) -> None:
    layer.forward = functools.partial(_forward, layer, layer.forward)


def _forward(layer: Any, own: Callable[..., Tensor], hidden_states: Tensor, *rest: Any, **named: Any) -> Tensor:
    if "attend" not in named:
        return own(hidden_states, *rest, **named)
    x, widths = hidden_states, (layer.head_k_dim, layer.head_k_dim, layer.head_v_dim)
    sizes = layer.key_dim, layer.key_dim, layer.value_dim
    if hasattr(layer, "in_proj_qkvz"):
        *qkv, z, b, a = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
    else:
        qkv, z, b, a = layer.in_proj_qkv(x).split(sizes, -1), layer.in_proj_z(x), layer.in_proj_b(x), layer.in_proj_a(x)
    qkv = [part.reshape(x.shape[1], -1, width) for part, width in zip(qkv, widths, strict=True)]
    filters = [
        part.view(-1, w, part.shape[-1]) for part, w in zip(layer.conv1d.weight.split(sizes), widths, strict=True)
    ]
    # In fp64, so that no token's rounding depends on its place in a vector.
    g, beta = -layer.A_log.double().exp() * F.softplus(a[0].double() + layer.dt_bias), b[0].double().sigmoid()
    out = named["attend"].recur(layer, Inputs(qkv, filters, g.float(), beta.float()))
    return layer.out_proj(layer.norm(out.reshape(-1, widths[2]), z.reshape(-1, widths[2])).view(1, len(out), -1))


class Tree:
    """A pack's tokens, cut at every fork. Each segment starts from the state that its parent ended with.

    `branches` has the first token of each of the pack's spans, with the token before it, or -1.
    """

    def __init__(self, branches: dict[int, int], count: int, device: torch.device) -> None:
        self._parents, self._device = np.append(np.arange(-1, count - 1), -1), device
        self._parents[list(branches)] = list(branches.values())
        levels: list[list[tuple[range, int]]] = []  # by depth: each segment's tokens, and its parent's place a level up
        places = {-1: (-1, 0)}  # by a segment's last token: its depth and place
        for start, end in pairwise(sorted({*branches, *(parent + 1 for parent in branches.values()), count})):
            depth, parent = places[int(self._parents[start])]
            levels += [[]] * (depth + 1 == len(levels))
            places[end - 1] = depth + 1, len(levels[depth + 1])
            levels[depth + 1].append((range(start, end), parent))
        order = np.concatenate([tokens for level in levels for tokens, _ in level])
        self._order, self._back = put(order, device), put(np.argsort(order), device)
        self._lengths = [[len(tokens) for tokens, _ in level] for level in levels]
        self._above = [put([parent for _, parent in level], device) for level in levels]
        self._ancestors: list[Tensor] = []  # the furthest first

    def recur(self, inputs: Inputs, scan: Scan) -> Tensor:
        ancestors = np.arange(len(self._order))
        for _ in range(0 if self._ancestors else inputs.filters[0].shape[-1] - 1):
            self._ancestors.insert(0, put((ancestors := self._parents[ancestors]) + 1, self._device))
        x = inputs.joined()
        padded = F.pad(x, (0, 0, 1, 0))
        given = inputs.convolved([*(padded.index_select(0, index) for index in self._ancestors), x])
        by_level = (part.index_select(0, self._order).split(list(map(sum, self._lengths))) for part in given)
        states, outputs = x.new_zeros(1, *given[1].shape[1:], given[2].shape[2], dtype=torch.float32), []
        for q, k, v, g, beta, above, lengths in zip(*by_level, self._above, self._lengths, strict=True):
            out, states = scan(q, k, v, g, beta, states.index_select(0, above), lengths)
            outputs.append(out)
        return torch.cat(outputs).index_select(0, self._back)
