"""What each kernel in gpu.py computes, in plain torch. These run on CPU, so they avoid needless passes over memory."""

import torch
import torch.nn.functional as F
from torch import Tensor

from common.flash import Options, plain_tile

NAME = "torch"


def head_forward(
    logits: Tensor, targets: Tensor, scale: float, softcap: float, temperature: float, with_mean: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Softmax statistics of one tile of the vocabulary, (T, C). `targets` count from the tile's first column.

    With z = softcap(logits * scale) / temperature, returns for each row: logsumexp(z), z at the target (0 if that is
    in another tile), and the mean of z under softmax(z) (0 unless `with_mean`). `logits` may be overwritten.
    """
    z = transform_logits(logits, scale, softcap, temperature)
    inside = (targets >= 0) & (targets < z.shape[1])
    picked = z.gather(1, (targets * inside)[:, None]).squeeze(1).where(inside, 0)
    top = z.amax(1)
    z = z.sub_(top[:, None])
    weights = z.exp() if with_mean else z.exp_()
    total = weights.sum(1)
    mean = weights.mul_(z).sum(1) / total + top if with_mean else torch.zeros_like(top)
    return top + total.log(), picked, mean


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
    """The gradient of one tile of logits. `lse` and `mean` are those of the whole vocabulary."""
    z = transform_logits(logits, scale, softcap, temperature)
    slope = 1 - (z * (temperature / softcap)).square() if softcap else None
    pull = dlogp[:, None] if dentropy is None else dlogp[:, None] + dentropy[:, None] * (z - mean[:, None])
    dz = z.sub_(lse[:, None]).exp_().mul_(pull * (-scale / temperature))
    inside = (targets >= 0) & (targets < z.shape[1])
    dz.scatter_add_(1, (targets * inside)[:, None], (dlogp * inside * (scale / temperature))[:, None])
    return (dz if slope is None else dz.mul_(slope)).to(dtype)


def transform_logits(logits: Tensor, scale: float, softcap: float, temperature: float) -> Tensor:
    """softcap(logits * scale) / temperature in fp32, in place if `logits` is fp32 already."""
    z = logits.float()
    if softcap:
        return z.mul_(scale / softcap).tanh_().mul_(softcap / temperature)
    return z if scale == temperature else z.mul_(scale / temperature)


def rms_norm_forward(x: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    """x / rms(x) * (weight + offset) for x (T, D), in fp32. Also returns 1 / rms(x), (T,)."""
    y = x.to(torch.float32, copy=True)
    rstd = torch.linalg.vector_norm(y, dim=1).square_().div_(x.shape[1]).add_(eps).rsqrt_()
    return y.mul_(rstd[:, None]).mul_(weight.float() + offset).to(x.dtype), rstd


def rms_norm_backward(dy: Tensor, x: Tensor, weight: Tensor, rstd: Tensor, offset: float) -> tuple[Tensor, Tensor]:
    gain, dy = weight.float() + offset, dy.to(torch.float32, copy=True)
    unit = x.to(torch.float32, copy=True).mul_(rstd[:, None])
    product = dy * unit
    along = product @ gain / x.shape[1]  # the part of the gradient that would only change the length of x
    dx = dy.mul_(gain).addcmul_(unit, along[:, None], value=-1).mul_(rstd[:, None])
    return dx.to(x.dtype), product.sum(0).to(weight.dtype)


def rope(x: Tensor, cos: Tensor, sin: Tensor, inverse: bool) -> Tensor:
    """Rotate x (T, H, D) by each token's own angles, (T, R / 2). Feature i pairs with i + R / 2; those past R stay.

    The gradient is the `inverse` rotation.
    """
    half, sign = cos.shape[1], -1 if inverse else 1
    cos, sin = cos[:, None], sin[:, None]
    out = (x * F.pad(torch.cat([cos, cos], -1), (0, x.shape[2] - 2 * half), value=1)).contiguous()
    out[..., :half].addcmul_(x[..., half : 2 * half], sin, value=-sign)
    out[..., half : 2 * half].addcmul_(x[..., :half], sin, value=sign)
    return out.to(x.dtype)


def swiglu_forward(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate).mul_(up)


def swiglu_backward(dy: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ops.aten.silu_backward(dy * up, gate), F.silu(gate).mul_(dy)


def decode_attention(
    q: Tensor, k: Tensor, v: Tensor, slots: Tensor, starts: Tensor, ends: Tensor, options: Options
) -> tuple[Tensor, Tensor]:
    """One query a sequence, (B, H, D), against k[slots[b], :, starts[b] : ends[b]] of a cache (slots, Hkv, L, D).

    Returns fp32 partial results to be merged by their log-sum-exp: (parts, B, H, D) and (parts, B, H). An empty range
    gets a log-sum-exp far below any real one.
    """
    mask = range_mask(starts, ends, k.shape[2])[:, None, None]
    out, lse = plain_tile(q[:, :, None].float(), k[slots].float(), v[slots].float(), mask, options)
    return out[None, :, :, 0], lse[None, :, :, 0]


def range_mask(starts: Tensor, ends: Tensor, length: int) -> Tensor:
    """(..., length): 0 inside [start, end), and outside it a value that is finite, so an empty range gives no NaN."""
    at = torch.arange(length, device=starts.device)
    return ((at < starts[..., None]) | (at >= ends[..., None])) * -1e30
