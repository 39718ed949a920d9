"""All that only a CPU needs. This file calls the C kernels. Most compute what their namesakes in reference.py do.

What the C code has no case for, such as a softcap, mixed types or broadcasting, goes to the reference kernel.
"""

import torch
from torch import Tensor

from common.kernels import reference
from common.kernels.cpu import native, skipping
from common.kernels.flash import Kernel, Options, Spans
from common.kernels.reference import ByRow, Transform

NAME = "c"
_NORM_PARTS = 16  # partial sums of the gradient of a norm's weight


def _has_kernels(first: Tensor, *others: Tensor) -> bool:
    """Whether all the tensors have one type, for which the C kernels are built."""
    return all(other.dtype == first.dtype for other in others) and native.library(first.dtype) is not None


def _empty_fp32(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32)


def head_forward(logits: Tensor, targets: Tensor, transform: Transform, with_mean: bool) -> tuple[Tensor, ...]:
    inner, outer = transform
    if inner or not _has_kernels(logits):
        return reference.head_forward(logits, targets, transform, with_mean)
    lse, target_z, mean = _empty_fp32(3, len(logits))
    inputs = logits.contiguous(), targets.long().contiguous()
    native.call("head_forward", logits.dtype, lse, target_z, mean, *inputs, *logits.shape, outer)
    return lse, target_z, mean if with_mean else mean.zero_()


def head_backward(logits: Tensor, targets: Tensor, by_row: ByRow, transform: Transform, dtype: torch.dtype) -> Tensor:
    inner, outer = transform
    if inner or not _has_kernels(logits):
        return reference.head_backward(logits, targets, by_row, transform, dtype)
    dlogits = logits.new_empty(logits.shape)
    fp32_by_row = [None if values is None else values.float().contiguous() for values in by_row]
    inputs = logits.contiguous(), targets.long().contiguous(), *fp32_by_row
    native.call("head_backward", logits.dtype, dlogits, *inputs, *logits.shape, outer)
    return dlogits.to(dtype)


def rms_norm_forward(x: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    if not _has_kernels(x, weight) or weight.shape != x.shape[1:]:
        return reference.rms_norm_forward(x, weight, eps, offset)
    y = x.new_empty(x.shape)
    rstd = _empty_fp32(len(x))
    native.call("rms_norm_forward", x.dtype, y, rstd, x.contiguous(), weight, *x.shape, float(eps), float(offset))
    return y, rstd


def rms_norm_backward(dy: Tensor, x: Tensor, weight: Tensor, rstd: Tensor, offset: float) -> tuple[Tensor, Tensor]:
    if not _has_kernels(x, weight, dy) or weight.shape != x.shape[1:]:
        return reference.rms_norm_backward(dy, x, weight, rstd, offset)
    dx = x.new_empty(x.shape)
    dweight = _empty_fp32(_NORM_PARTS, len(weight)).zero_()
    inputs = dy.contiguous(), x.contiguous(), weight, rstd
    native.call("rms_norm_backward", x.dtype, dx, dweight, *inputs, _NORM_PARTS, *x.shape, float(offset))
    return dx, dweight.sum(0).to(weight.dtype)


def rope(x: Tensor, cos: Tensor, sin: Tensor, inverse: bool) -> Tensor:
    if not _has_kernels(x) or len(cos) != len(x) or sin.shape != cos.shape or 2 * cos.shape[1] > x.shape[2]:
        return reference.rope(x, cos, sin, inverse)
    out = x.new_empty(x.shape)
    inputs = x.contiguous(), cos.float().contiguous(), sin.float().contiguous()
    native.call("rope", x.dtype, out, *inputs, *x.shape, cos.shape[1], -1.0 if inverse else 1.0)
    return out


def swiglu_forward(gate: Tensor, up: Tensor) -> Tensor:
    if not _has_kernels(gate, up) or gate.shape != up.shape:
        return reference.swiglu_forward(gate, up)
    y = gate.new_empty(gate.shape)
    native.call("swiglu_forward", y.dtype, y, gate.contiguous(), up.contiguous(), y.numel())
    return y


def swiglu_backward(dy: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    if not _has_kernels(gate, up, dy) or gate.shape != up.shape:
        return reference.swiglu_backward(dy, gate, up)
    dgate, dup = gate.new_empty(gate.shape), gate.new_empty(gate.shape)
    inputs = dy.contiguous(), gate.contiguous(), up.contiguous()
    native.call("swiglu_backward", dy.dtype, dgate, dup, *inputs, dy.numel())
    return dgate, dup


def decode_attention(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, rows: Tensor, ends: Tensor, options: Options
) -> tuple[Tensor, Tensor]:
    if not _has_kernels(q, k, v):
        return reference.decode_attention(q, k, v, table, rows, ends, options)
    out = _empty_fp32(1, *q.shape)
    lse = _empty_fp32(1, *q.shape[:2])
    inputs = q.contiguous(), k, v, table, rows, ends
    capacity = table.shape[1]
    sizes = *q.shape[:2], *k.shape[1:], capacity, options.window or capacity
    softcap = float(options.softcap or 0)
    native.call("decode_attention", q.dtype, out, lse, *inputs, *sizes, float(options.scale), softcap)
    return out, lse


def thin_linear(x: Tensor, weight: Tensor, bias: Tensor | None, wide: bool) -> Tensor | None:
    """F.linear for sampling, in fp32 if `wide`. It has no backward, and returns None for inputs that it cannot take."""
    outputs, inputs = weight.shape
    if x.shape[-1] != inputs or not weight.is_contiguous() or inputs % 2 != 0 or outputs % 8 != 0:
        return None
    parameters = [weight] if bias is None else [weight, bias]
    if not _has_kernels(x, *parameters):
        return None
    y = torch.empty(*x.shape[:-1], outputs, dtype=torch.float32 if wide else x.dtype)
    narrow_y, wide_y = (None, y) if wide else (y, None)
    scratch = _empty_fp32(32, inputs)
    sizes = x.numel() // inputs, inputs, outputs
    native.call("thin_linear", x.dtype, narrow_y, wide_y, scratch, x.contiguous(), weight, bias, *sizes)
    return y


# Attention over a pack, in attention.c. flash.py has the contract.


def _suits_c(q: Tensor, v: Tensor, options: Options) -> bool:
    fits = q.shape[-1] == v.shape[-1] <= 256  # the kernel's working set is on the stack
    return fits and not options.softcap and native.library(q.dtype) is not None


def _c_arguments(q: Tensor, k: Tensor, v: Tensor, spans: Spans, options: Options) -> tuple[Tensor | int | float, ...]:
    """Returns the last arguments of both passes. The C code checks nothing, so the shapes are checked here."""
    _, queries, _, keys = spans.bounds[-1]
    _, heads, width = q.shape
    kv_heads = k.shape[1]
    fits = len(q) == queries and k.shape == v.shape == (keys, kv_heads, width) and heads % kv_heads == 0
    assert fits and q.dtype == k.dtype == v.dtype, "the queries, keys and values do not match the pack"
    sizes = len(spans.bounds), spans.max_queries, queries, heads, kv_heads, width
    return spans.cu_queries, spans.cu_keys, *sizes, options.window or spans.max_keys, float(options.scale)


def _c_forward(q: Tensor, k: Tensor, v: Tensor, spans: Spans, options: Options) -> tuple[Tensor, Tensor]:
    out = torch.empty_like(q)
    lse = q.new_empty(q.shape[1], len(q), dtype=torch.float32)
    if skipping.is_skipping():
        return out.zero_(), lse.zero_()
    native.call("attention_forward", q.dtype, out, lse, q, k, v, *_c_arguments(q, k, v, spans, options))
    return out, lse


def _c_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, spans: Spans, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    width = q.shape[-1]
    padded_width = (width + 63) // 64 * 64  # the kernel writes whole blocks
    dq = torch.empty_like(q)
    dk, dv = k.new_zeros(2, *k.shape[:2], padded_width, dtype=torch.float32)
    if skipping.is_skipping():
        dq.zero_()
    else:
        inputs = dout, q, k, v, out, lse, padded_width
        native.call("attention_backward", q.dtype, dq, dk, dv, *inputs, *_c_arguments(q, k, v, spans, options))
    return dq, dk[..., :width], dv[..., :width]


FLASH = Kernel("cpu flash", _suits_c, _c_forward, _c_backward)
