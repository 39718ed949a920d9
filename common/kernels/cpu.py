"""The kernels of cpu.c. Each public function but `thin_linear` computes what its namesake in twins.py does.

What the C code has no case for, such as a softcap, mixed types or broadcasting, goes to the twin.
"""

import torch
from torch import Tensor

from common import native
from common.flash import Options
from common.kernels import twins

NAME = "c"
_NORM_PARTS = 16
_THIN_ROWS = 128  # beyond this, torch's matmul is as fast


def _suit(first: Tensor, *others: Tensor) -> bool:
    return all(other.dtype == first.dtype for other in others) and native.library(first.dtype) is not None


def _floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32)


def head_forward(
    logits: Tensor, targets: Tensor, scale: float, softcap: float, temperature: float, with_mean: bool
) -> tuple[Tensor, Tensor, Tensor]:
    if softcap or not _suit(logits):
        return twins.head_forward(logits, targets, scale, softcap, temperature, with_mean)
    lse, picked, mean = _floats(3, len(logits))
    inputs = logits.contiguous(), targets.long().contiguous()
    native.call("head_forward", logits.dtype, lse, picked, mean, *inputs, *logits.shape, scale / temperature)
    return lse, picked, mean if with_mean else mean.zero_()


def head_backward(
    logits: Tensor,
    targets: Tensor,
    lse: Tensor,
    mean: Tensor,
    dlogp: Tensor,
    dentropy: Tensor | None,
    scale: float,
    softcap: float,
    temperature: float,
    dtype: torch.dtype,
) -> Tensor:
    if softcap or not _suit(logits):
        return twins.head_backward(logits, targets, lse, mean, dlogp, dentropy, scale, softcap, temperature, dtype)
    dlogits = logits.new_empty(logits.shape)
    by_row = (None if values is None else values.float().contiguous() for values in (lse, mean, dlogp, dentropy))
    inputs = logits.contiguous(), targets.long().contiguous(), *by_row
    native.call("head_backward", logits.dtype, dlogits, *inputs, *logits.shape, scale / temperature)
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
    q: Tensor, k: Tensor, v: Tensor, slots: Tensor, starts: Tensor, ends: Tensor, options: Options
) -> tuple[Tensor, Tensor]:
    if options.softcap or not _suit(q, k, v):
        return twins.decode_attention(q, k, v, slots, starts, ends, options)
    count, heads, width = q.shape
    outputs = _floats(1, count, heads, width), _floats(1, count, heads)
    inputs = (tensor.contiguous() for tensor in (q, k, v, slots, starts, ends))
    room, sizes = _floats(count, heads, k.shape[2]), (count, heads, *k.shape[1:])
    native.call("decode_attention", q.dtype, *outputs, room, *inputs, *sizes, float(options.scale))
    return outputs


def thin_linear(x: Tensor, weight: Tensor, bias: Tensor | None, wide: bool) -> Tensor | None:
    """F.linear for the few rows of a decoding step, as fp32 if `wide`. None if it cannot serve. It has no backward."""
    outputs, inputs = weight.shape
    rows = x.numel() // inputs
    shaped = rows <= _THIN_ROWS and x.shape[-1] == inputs and not (inputs % 2 or outputs % 8)
    if not (shaped and _suit(x, weight, weight if bias is None else bias)):
        return None
    y = torch.empty(*x.shape[:-1], outputs, dtype=torch.float32 if wide else x.dtype)
    targets, room = (None, y) if wide else (y, None), _floats(32, inputs)
    native.call("thin_linear", x.dtype, *targets, room, x.contiguous(), weight, bias, rows, inputs, outputs)
    return y
