"""All that only a CPU needs. This file calls the C kernels. Most compute what their namesakes in twins.py do.

What the C code has no case for, such as a softcap, mixed types or broadcasting, goes to the twin.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from common.kernels import twins
from common.kernels.cpu import native
from common.kernels.flash import Kernel, Options, Spans
from common.kernels.twins import ByRow, Transform

NAME = "c"
_NORM_PARTS = 16


def _suit(first: Tensor, *others: Tensor) -> bool:
    return all(other.dtype == first.dtype for other in others) and native.library(first.dtype) is not None


def _floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32)


def head_forward(logits: Tensor, targets: Tensor, transform: Transform, with_mean: bool) -> tuple[Tensor, ...]:
    if transform[0] or not _suit(logits):
        return twins.head_forward(logits, targets, transform, with_mean)
    lse, picked, mean = _floats(3, len(logits))
    inputs = logits.contiguous(), targets.long().contiguous()
    native.call("head_forward", logits.dtype, lse, picked, mean, *inputs, *logits.shape, transform[1])
    return lse, picked, mean if with_mean else mean.zero_()


def head_backward(logits: Tensor, targets: Tensor, by_row: ByRow, transform: Transform, dtype: torch.dtype) -> Tensor:
    if transform[0] or not _suit(logits):
        return twins.head_backward(logits, targets, by_row, transform, dtype)
    dlogits = logits.new_empty(logits.shape)
    floats = (None if values is None else values.float().contiguous() for values in by_row)
    inputs = logits.contiguous(), targets.long().contiguous(), *floats
    native.call("head_backward", logits.dtype, dlogits, *inputs, *logits.shape, transform[1])
    return dlogits.to(dtype)


def rms_norm_forward(x: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    if not _suit(x, weight) or weight.shape != x.shape[1:]:
        return twins.rms_norm_forward(x, weight, eps, offset)
    y, rstd = x.new_empty(x.shape), _floats(len(x))
    native.call("rms_norm_forward", x.dtype, y, rstd, x.contiguous(), weight, *x.shape, float(eps), float(offset))
    return y, rstd


def rms_norm_backward(dy: Tensor, x: Tensor, weight: Tensor, rstd: Tensor, offset: float) -> tuple[Tensor, Tensor]:
    if not _suit(x, weight, dy) or weight.shape != x.shape[1:]:
        return twins.rms_norm_backward(dy, x, weight, rstd, offset)
    dx, dweight = x.new_empty(x.shape), _floats(_NORM_PARTS, len(weight)).zero_()
    inputs = dy.contiguous(), x.contiguous(), weight, rstd
    native.call("rms_norm_backward", x.dtype, dx, dweight, *inputs, _NORM_PARTS, *x.shape, float(offset))
    return dx, dweight.sum(0).to(weight.dtype)


def rope(x: Tensor, cos: Tensor, sin: Tensor, inverse: bool) -> Tensor:
    if not _suit(x) or len(cos) != len(x) or sin.shape != cos.shape or 2 * cos.shape[1] > x.shape[2]:
        return twins.rope(x, cos, sin, inverse)
    out, inputs = x.new_empty(x.shape), (x.contiguous(), cos.float().contiguous(), sin.float().contiguous())
    native.call("rope", x.dtype, out, *inputs, *x.shape, cos.shape[1], -1.0 if inverse else 1.0)
    return out


def swiglu_forward(gate: Tensor, up: Tensor) -> Tensor:
    if not _suit(gate, up) or gate.shape != up.shape:
        return twins.swiglu_forward(gate, up)
    y = gate.new_empty(gate.shape)
    native.call("swiglu_forward", y.dtype, y, gate.contiguous(), up.contiguous(), y.numel())
    return y


def swiglu_backward(dy: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    if not _suit(gate, up, dy) or gate.shape != up.shape:
        return twins.swiglu_backward(dy, gate, up)
    dgate, dup = gate.new_empty(gate.shape), gate.new_empty(gate.shape)
    inputs = dy.contiguous(), gate.contiguous(), up.contiguous()
    native.call("swiglu_backward", dy.dtype, dgate, dup, *inputs, dy.numel())
    return dgate, dup


def decode_attention(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, rows: Tensor, ends: Tensor, options: Options
) -> tuple[Tensor, Tensor]:
    if not _suit(q, k, v):
        return twins.decode_attention(q, k, v, table, rows, ends, options)
    outputs, inputs = (_floats(1, *q.shape), _floats(1, *q.shape[:2])), (q.contiguous(), k, v, table, rows, ends)
    sizes = *q.shape[:2], *k.shape[1:], table.shape[1], options.window or table.shape[1]
    native.call(
        "decode_attention", q.dtype, *outputs, *inputs, *sizes, float(options.scale), float(options.softcap or 0)
    )
    return outputs


def thin_linear(x: Tensor, weight: Tensor, bias: Tensor | None, wide: bool) -> Tensor | None:
    """F.linear for sampling, as fp32 if `wide`. None if it cannot serve. It has no backward."""
    outputs, inputs = weight.shape
    shaped = x.shape[-1] == inputs and weight.is_contiguous() and not (inputs % 2 or outputs % 8)
    if not (shaped and _suit(x, weight, weight if bias is None else bias)):
        return None
    y = torch.empty(*x.shape[:-1], outputs, dtype=torch.float32 if wide else x.dtype)
    targets, sizes = (None, y) if wide else (y, None), (x.numel() // inputs, inputs, outputs)
    native.call("thin_linear", x.dtype, *targets, _floats(32, inputs), x.contiguous(), weight, bias, *sizes)
    return y


# Attention over a pack, in attention.c. flash.py has the contract.


def _suits_c(q: Tensor, v: Tensor, options: Options) -> bool:
    fits = q.shape[-1] == v.shape[-1] <= 256  # its working set is on the stack
    return fits and not options.softcap and native.library(q.dtype) is not None


def _c_arguments(q: Tensor, k: Tensor, v: Tensor, spans: Spans, options: Options) -> tuple[Tensor | int | float, ...]:
    _, queries, _, keys = spans.bounds[-1]
    fits = len(q) == queries and k.shape == v.shape == (keys, k.shape[1], q.shape[2]) and not q.shape[1] % k.shape[1]
    assert fits and q.dtype == k.dtype == v.dtype, "the queries, keys and values do not match the pack"
    sizes = len(spans.bounds), spans.max_queries, *q.shape[:2], *k.shape[1:]
    return spans.cu_queries, spans.cu_keys, *sizes, options.window or spans.max_keys, float(options.scale)


def _c_forward(q: Tensor, k: Tensor, v: Tensor, spans: Spans, options: Options) -> tuple[Tensor, Tensor]:
    out, lse = torch.empty_like(q), q.new_empty(q.shape[1], len(q), dtype=torch.float32)
    native.call("attention_forward", q.dtype, out, lse, q, k, v, *_c_arguments(q, k, v, spans, options))
    return out, lse


def _c_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, spans: Spans, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    width = q.shape[-1]
    padded = width + -width % 64  # it writes whole blocks
    dq, (dk, dv) = torch.empty_like(q), k.new_zeros(2, *k.shape[:2], padded, dtype=torch.float32)
    inputs = dout, q, k, v, out, lse, padded
    native.call("attention_backward", q.dtype, dq, dk, dv, *inputs, *_c_arguments(q, k, v, spans, options))
    return dq, dk[..., :width], dv[..., :width]


FLASH = Kernel("cpu flash", _suits_c, _c_forward, _c_backward)
