"""Compares an attention kernel with its plain twin at a layer's own sizes, on more keys than a short text has.

The keys reach twice as far as the window, and fill several of a kernel's tiles and splits. Few queries meet them, so
this is quick for any window. Each function returns what is wrong, or "".
"""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from common import memory
from common.distributed import put
from common.kernels import flash, twins
from common.messages import first_line

_QUERIES, _FEWEST_KEYS = 140, 300
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.02}  # relative


class Shape(NamedTuple):
    """Of one layer's attention. The functions below take two of its key heads at most."""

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
        """A window that no sequence fills needs no check."""
        window = self.options.window or longest
        return max(_FEWEST_KEYS, 2 * window if window < longest else 0)

    def random(self, queries: int, keys: int) -> list[Tensor]:
        """q, k, v and a gradient of the output. Scores are spread as a model's are, and far enough to meet any cap."""
        generator, spread = torch.Generator().manual_seed(0), max(2, (self.options.softcap or 0) / 4)
        sizes = (queries, self.heads), (keys, self.kv_heads), (keys, self.kv_heads), (queries, self.heads)
        widths = self.width, self.width, self.value_width, self.value_width
        q, *rest = (torch.randn(*size, width, generator=generator) for size, width in zip(sizes, widths, strict=True))
        return [x.to(self.device, self.dtype) for x in (q * spread / (self.options.scale * self.width**0.5), *rest)]


@functools.cache
def attention(kernel: flash.Kernel, shape: Shape, longest: int) -> str:
    """Two whole sequences, and a branch at the end of a long path."""
    queries, keys = [0, 1, 8, 8 + _QUERIES], [0, 1, 8, 8 + shape.keys(longest)]
    spans = flash.Spans(
        queries, keys, *(torch.tensor(x, dtype=torch.int32, device=shape.device) for x in (queries, keys))
    )
    q, k, v, dout = shape.random(queries[-1], keys[-1])

    def both_passes(kernel: flash.Kernel) -> list[Tensor]:
        out, lse = kernel.forward(q, k, v, spans, shape.options)
        return [out, lse, *kernel.backward(dout, q, k, v, out, lse, spans, shape.options)]

    return _compare(lambda: both_passes(kernel), both_passes(flash.PLAIN), shape.dtype)


def decoding(ops: ModuleType, shape: Shape, longest: int) -> str:
    count, width = shape.keys(longest), max(shape.width, shape.value_width)  # the cache pads the narrower
    q, k, v, _ = shape._replace(width=width, value_width=width).random(2, count)
    table = torch.randperm(count, generator=torch.Generator().manual_seed(0), dtype=torch.int32)[None].to(shape.device)
    given = q, k, v, table, put([0, 0], shape.device), put([count, 70], shape.device), shape.options
    expected = twins.merged(*twins.decode_attention(*given))
    return _compare(lambda: [twins.merged(*ops.decode_attention(*given))], [expected], shape.dtype)


def _compare(run: Callable[[], Sequence[Tensor]], expected: Sequence[Tensor], dtype: torch.dtype) -> str:
    try:
        pairs = [(found.float(), wanted.float()) for found, wanted in zip(run(), expected, strict=True)]
        worst = torch.stack([(found - wanted).norm() / wanted.norm() for found, wanted in pairs]).max().item()
    except Exception as error:
        if memory.is_out_of_memory(error):
            raise
        return f"it raised {type(error).__name__}: {first_line(error)}"
    return "" if worst <= _TOLERANCES[dtype] else f"it differs from plain attention by {worst:.1%}"
