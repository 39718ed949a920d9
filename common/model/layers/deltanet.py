"""Gated delta nets, the linear attention of Qwen3.5 and Qwen3-Next, over a tree of prefixes."""

import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.distributed import put
from common.kernels.delta import Scan
from common.private import of_transformers

_LAYER_ATTRIBUTES = ("conv1d", "A_log", "dt_bias", "norm", "out_proj", "head_k_dim", "head_v_dim", "num_k_heads")


class Inputs(NamedTuple):
    """What a layer passes to `attend.recur`, which returns (T, H, Dv)."""

    qkv: list[Tensor]  # before the convolution, each (T, heads, D)
    filters: list[Tensor]  # of the convolution, each (heads, D, taps)
    g: Tensor  # (T, H): the log of the state's decay
    beta: Tensor  # (T, H): how strongly a token writes

    def joined(self) -> Tensor:
        """Returns q, k and v side by side, (T, channels)."""
        return torch.cat([part.flatten(1) for part in self.qkv], 1)

    def convolved(self, taps: Iterable[Tensor]) -> list[Tensor]:
        """Applies the causal convolution, and returns the q, k, v, g and beta of the delta rule.

        `taps` has one (T, channels) tensor for each position of the filter: the rows of `joined` for the tokens that
        lie so many steps back. The furthest back comes first, and `joined` itself comes last.
        """
        weights = torch.cat([part.flatten(0, 1) for part in self.filters]).T.contiguous()  # (taps, channels)
        products = (tap * weight for tap, weight in zip(taps, weights, strict=True))
        activated = F.silu(functools.reduce(torch.add, products))
        parts = activated.split([part[0].numel() for part in self.qkv], 1)
        q, k, v = (part.view(unconvolved.shape) for part, unconvolved in zip(parts, self.qkv, strict=True))
        q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))  # one head for each value head
        return [q, k, v, self.g, self.beta]


def find(model: nn.Module) -> list[Any]:
    """Returns the layers that look like gated delta nets. The self-check verifies that our forward matches theirs."""
    return [module for module in model.modules() if _is_delta_net(module)]


def _is_delta_net(module: nn.Module) -> bool:
    if not all(hasattr(module, name) for name in _LAYER_ATTRIBUTES):
        return False
    return hasattr(module, "in_proj_qkv") or hasattr(module, "in_proj_qkvz")


def replace(layer: nn.Module) -> None:
    """Gives the layer our forward for packs."""
    # The original forward is the self-check's reference, so it must share no kernel with ours.
    of_transformers.use_plain_delta_rule(layer)
    layer.forward = functools.partial(_forward, layer, layer.forward)


def _forward(
    layer: Any, original_forward: Callable[..., Tensor], hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    if "attend" not in kwargs:  # only a forward pass over a pack brings an `attention.Attend`
        return original_forward(hidden_states, *args, **kwargs)
    tokens = hidden_states.shape[1]
    head_widths = layer.head_k_dim, layer.head_k_dim, layer.head_v_dim
    channels = layer.key_dim, layer.key_dim, layer.value_dim

    qkv, z, b, a = _project_inputs(layer, hidden_states, channels)
    qkv = [part.reshape(tokens, -1, width) for part, width in zip(qkv, head_widths, strict=True)]
    filters = [
        part.view(-1, width, part.shape[-1])
        for part, width in zip(layer.conv1d.weight.split(channels), head_widths, strict=True)
    ]
    # The gates are computed in fp64, so that a token's rounding does not depend on its place in a SIMD vector.
    g = -layer.A_log.double().exp() * F.softplus(a[0].double() + layer.dt_bias)
    beta = b[0].double().sigmoid()

    out = kwargs["attend"].recur(layer, Inputs(qkv, filters, g.float(), beta.float()))
    gated = layer.norm(out.reshape(-1, layer.head_v_dim), z.reshape(-1, layer.head_v_dim))
    return layer.out_proj(gated.view(1, len(out), -1))


def _project_inputs(
    layer: Any, x: Tensor, channels: tuple[int, int, int]
) -> tuple[Sequence[Tensor], Tensor, Tensor, Tensor]:
    """Returns (q, k, v), the output gate z, and the b and a from which beta and g are computed."""
    if hasattr(layer, "in_proj_qkvz"):
        *qkv, z, b, a = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
        return qkv, z, b, a
    return layer.in_proj_qkv(x).split(channels, -1), layer.in_proj_z(x), layer.in_proj_b(x), layer.in_proj_a(x)


class _Segment(NamedTuple):
    """Consecutive tokens of which only the last can have several children."""

    tokens: range
    parent: int  # the index of the preceding segment, among the segments that are one level less deep


class Tree:
    """A pack's tokens as a tree of segments. Each segment starts from the state that its parent ended with.

    A span is a run of tokens that the pack stores together. It is cut into segments wherever another span branches
    off. `branches` maps each span's first token to its parent token, or to -1 if it has none. Any other token's parent
    is the token before it. A level is all the segments of one depth.
    """

    def __init__(self, branches: dict[int, int], token_count: int, device: torch.device) -> None:
        self._device = device
        # Each token's parent. The extra entry at the end makes -1 the parent of -1.
        self._parents = np.append(np.arange(-1, token_count - 1), -1)
        self._parents[list(branches)] = list(branches.values())
        levels = self._segments_by_depth(branches, token_count)
        order = np.concatenate([segment.tokens for level in levels for segment in level])
        self._to_level_order = put(order, device)
        self._to_pack_order = put(np.argsort(order), device)
        self._segment_lengths = [[len(segment.tokens) for segment in level] for level in levels]
        self._segment_parents = [put([segment.parent for segment in level], device) for level in levels]
        self._ancestors: list[Tensor] = []

    def _segments_by_depth(self, branches: dict[int, int], token_count: int) -> list[list[_Segment]]:
        # A segment starts where a span does, and right after a token that a span continues from.
        after_branch_points = {parent + 1 for parent in branches.values()}
        boundaries = sorted({*branches, *after_branch_points, token_count})
        levels: list[list[_Segment]] = []
        # Each segment's (depth, index in its level), by its last token. Token -1 stands for the initial state.
        by_last_token = {-1: (-1, 0)}
        for start, end in pairwise(boundaries):
            parent_depth, parent = by_last_token[int(self._parents[start])]
            depth = parent_depth + 1
            if depth == len(levels):
                levels.append([])
            by_last_token[end - 1] = depth, len(levels[depth])
            levels[depth].append(_Segment(range(start, end), parent))
        return levels

    def _find_ancestors(self, generations: int) -> list[Tensor]:
        """Returns each token's ancestors, the furthest first. Tokens count from 1 here, and 0 means no ancestor."""
        tokens = np.arange(len(self._to_level_order))
        ancestors: list[Tensor] = []
        for _ in range(generations):
            tokens = self._parents[tokens]
            ancestors.insert(0, put(tokens + 1, self._device))
        return ancestors

    def recur(self, inputs: Inputs, scan: Scan) -> Tensor:
        """Runs the convolution and then the delta rule, with one `scan` for each level. Returns (T, H, Dv)."""
        if not self._ancestors:
            tap_count = inputs.filters[0].shape[-1]
            self._ancestors = self._find_ancestors(generations=tap_count - 1)
        x = inputs.joined()
        padded = F.pad(x, (0, 0, 1, 0))  # row 0 is what a missing ancestor contributes
        scan_inputs = inputs.convolved([*(padded.index_select(0, index) for index in self._ancestors), x])

        _, heads, key_width = scan_inputs[1].shape  # of k
        value_width = scan_inputs[2].shape[2]  # of v
        states = x.new_zeros(1, heads, key_width, value_width, dtype=torch.float32)
        tokens_per_level = [sum(lengths) for lengths in self._segment_lengths]
        by_level = [part.index_select(0, self._to_level_order).split(tokens_per_level) for part in scan_inputs]
        outputs = []
        levels = zip(*by_level, self._segment_parents, self._segment_lengths, strict=True)
        for q, k, v, g, beta, parents, lengths in levels:
            out, states = scan(q, k, v, g, beta, states.index_select(0, parents), lengths)
            outputs.append(out)
        return torch.cat(outputs).index_select(0, self._to_pack_order)
