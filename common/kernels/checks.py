"""Compares a kernel with its reference kernel at a layer's real sizes, on more keys than a short text has.

The keys reach twice as far as the window, and fill several of a kernel's tiles and splits. Few queries meet them, so
a check is quick for any window. Each check returns what is wrong, or "".
"""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from common.distributed import put
from common.kernels import delta, flash, reference

_QUERIES = 140
_FEWEST_KEYS = 300
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.02}  # relative
_DELTA_RULE_TOLERANCE = 0.05  # its fast kernel, which serves bf16 alone, rounds the state in every chunk


class Shape(NamedTuple):
    """The sizes and options of one layer's attention. `of` keeps at most two key heads, which suffice for a check."""

    heads: int
    kv_heads: int
    width: int
    value_width: int
    dtype: torch.dtype
    device: torch.device
    options: flash.Options

    @classmethod
    def of(cls, q: Tensor, v: Tensor, options: flash.Options) -> "Shape":
        kv_heads = min(2, v.shape[1])
        heads = q.shape[1] // v.shape[1] * kv_heads
        return cls(heads, kv_heads, q.shape[2], v.shape[2], q.dtype, q.device, options)

    def keys(self, longest: int) -> int:
        """Returns the number of keys to check with. A window that the `longest` sequence fits in needs no check."""
        window = self.options.window
        if window and window < longest:
            return max(_FEWEST_KEYS, 2 * window)
        return _FEWEST_KEYS

    def random(self, queries: int, keys: int) -> list[Tensor]:
        """Returns q, k, v and a gradient of the output. Scores spread as a model's do, and far enough to meet a cap."""
        generator = torch.Generator().manual_seed(0)
        q = torch.randn(queries, self.heads, self.width, generator=generator)
        k = torch.randn(keys, self.kv_heads, self.width, generator=generator)
        v = torch.randn(keys, self.kv_heads, self.value_width, generator=generator)
        dout = torch.randn(queries, self.heads, self.value_width, generator=generator)
        score_std = max(2, (self.options.softcap or 0) / 4)
        q = q * score_std / (self.options.scale * self.width**0.5)
        return [tensor.to(self.device, self.dtype) for tensor in (q, k, v, dout)]


@functools.cache
def attention(kernel: flash.Kernel, shape: Shape, longest: int) -> str:
    """Checks both passes of a kernel on two whole sequences, and on a branch at the end of a long path."""
    query_ends = [0, 1, 8, 8 + _QUERIES]
    key_ends = [0, 1, 8, 8 + shape.keys(longest)]
    cu_queries = torch.tensor(query_ends, dtype=torch.int32, device=shape.device)
    cu_keys = torch.tensor(key_ends, dtype=torch.int32, device=shape.device)
    spans = flash.Spans(query_ends, key_ends, cu_queries, cu_keys)
    q, k, v, dout = shape.random(query_ends[-1], key_ends[-1])

    def both_passes(kernel: flash.Kernel) -> list[Tensor]:
        out, lse = kernel.forward(q, k, v, spans, shape.options)
        return [out, lse, *kernel.backward(dout, q, k, v, out, lse, spans, shape.options)]

    return _compare(both_passes(kernel), both_passes(flash.PLAIN), _TOLERANCES[shape.dtype])


def decoding(ops: ModuleType, shape: Shape, longest: int) -> str:
    """Checks `ops.decode_attention` on a long and a short sequence, whose pages are shuffled."""
    keys = shape.keys(longest)
    width = max(shape.width, shape.value_width)  # the cache pads the narrower of the two
    q, k, v, _ = shape._replace(width=width, value_width=width).random(2, keys)
    table = torch.randperm(keys, generator=torch.Generator().manual_seed(0), dtype=torch.int32)[None].to(shape.device)
    rows = put([0, 0], shape.device)
    ends = put([keys, 70], shape.device)
    expected = reference.merged(*reference.decode_attention(q, k, v, table, rows, ends, shape.options))
    found = reference.merged(*ops.decode_attention(q, k, v, table, rows, ends, shape.options))
    return _compare([found], [expected], _TOLERANCES[shape.dtype])


def delta_rule(scan: delta.Scan, key_width: int, value_width: int, dtype: torch.dtype, device: torch.device) -> str:
    """Checks both passes of a scan on sequences of several chunks that start from a state, and forget it slowly."""
    generator = torch.Generator().manual_seed(0)
    lengths = [3 * delta.CHUNK + 5, 7]
    tokens = sum(lengths)
    heads = 2

    def random(*shape: int) -> Tensor:
        return torch.randn(*shape, generator=generator).to(device)

    q, k, v = (random(tokens, heads, width).to(dtype) for width in (key_width, key_width, value_width))
    g = -0.01 * random(tokens, heads).abs()
    beta = 0.1 * random(tokens, heads).sigmoid()
    states = random(len(lengths), heads, key_width, value_width)
    inputs = [tensor.requires_grad_() for tensor in (q, k, v, g, beta, states)]
    output_gradients = random(*v.shape).to(dtype), random(*states.shape)

    @torch.enable_grad()
    def both_passes(scan: delta.Scan) -> list[Tensor]:
        outputs = scan(q, k, v, g, beta, states, lengths)
        return [*outputs, *torch.autograd.grad(outputs, inputs, output_gradients)]

    return _compare(both_passes(scan), both_passes(delta.plain), _DELTA_RULE_TOLERANCE)


def _compare(results: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> str:
    """Returns a message if the worst relative error is above `tolerance` or NaN, and otherwise an empty string."""
    pairs = [(found.float(), wanted.float()) for found, wanted in zip(results, expected, strict=True)]
    worst = torch.stack([(found - wanted).norm() / wanted.norm() for found, wanted in pairs]).max().item()
    return "" if worst <= tolerance else f"it differs from the reference kernel by {worst:.1%}"
