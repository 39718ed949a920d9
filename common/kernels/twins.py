"""What each kernel in gpu.py computes, in plain torch. These run on CPU, so they avoid needless passes over memory."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from common.kernels.flash import Options, plain_tile

NAME = "torch"
_IN_CACHE = 2**17  # logits that a CPU works on at a time

Transform = tuple[float, float]
"""(inner, outer): logits become z = outer * tanh(inner * logits), or outer * logits if inner is 0."""
ByRow = tuple[Tensor, Tensor, Tensor, Tensor | None]
"""The whole vocabulary's logsumexp(z) and mean of z, then the gradients of the log-prob and of the entropy."""


class Divergence(NamedTuple):
    """of_student * KL(student || m) + of_teacher * KL(teacher || m), for the mixture m that has `teacher_share`."""

    of_student: float
    of_teacher: float
    teacher_share: float

    @property
    def log_shares(self) -> tuple[float, float]:
        """The student's and the teacher's. They stay finite, so that no product with them is NaN."""
        student, teacher = (math.log(x) if x else -1e30 for x in (1 - self.teacher_share, self.teacher_share))
        return student, teacher


def head_forward(logits: Tensor, targets: Tensor, transform: Transform, with_mean: bool) -> tuple[Tensor, ...]:
    """Softmax statistics of one tile of the vocabulary, (T, C). `targets` count from the tile's first column.

    Returns for each row: logsumexp(z), z at the target (0 if that is in another tile), and the mean of z under
    softmax(z) (0 unless `with_mean`). `logits` may be overwritten.
    """
    z = transform_logits(logits, transform)
    inside = (targets >= 0) & (targets < z.shape[1])
    picked = z.gather(1, (targets * inside)[:, None]).squeeze(1).where(inside, 0)
    top = z.amax(1)
    z = z.sub_(top[:, None])
    weights = z.exp() if with_mean else z.exp_()
    total = weights.sum(1)
    mean = weights.mul_(z).sum(1) / total + top if with_mean else torch.zeros_like(top)
    return top + total.log(), picked, mean


def head_backward(logits: Tensor, targets: Tensor, by_row: ByRow, transform: Transform, dtype: torch.dtype) -> Tensor:
    """The gradient of one tile of logits."""
    (lse, mean, dlogp, dentropy), (inner, outer) = by_row, transform
    z = transform_logits(logits, transform)
    slope = inner * (1 - (z / outer).square()) if inner else None
    pull = dlogp[:, None] if dentropy is None else dlogp[:, None] + dentropy[:, None] * (z - mean[:, None])
    dz = z.sub_(lse[:, None]).exp_().mul_(pull * -outer)
    inside = (targets >= 0) & (targets < z.shape[1])
    dz.scatter_add_(1, (targets * inside)[:, None], (dlogp * inside * outer)[:, None])
    return (dz if slope is None else dz.mul_(slope)).to(dtype)


def divergence(
    logits: tuple[Tensor, Tensor],
    transforms: tuple[Transform, Transform],
    kind: Divergence,
    weights: Tensor | None,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    """Of some tokens over the whole vocabulary, from the student's and the teacher's logits, both (T, V).

    Returns for each token the divergence, the student's entropy and its logsumexp(z). With `weights`, (T,), also the
    gradient of the weighted sum in the student's logits. Both logits may be overwritten.
    """
    (count, size), (inner, outer) = logits[0].shape, transforms[0]
    value, entropy, lse = logits[0].new_empty(3, count, dtype=torch.float32)
    dlogits = logits[0].new_empty(count, size if weights is not None else 0, dtype=dtype)
    at_once = count if logits[0].is_cuda else max(1, _IN_CACHE // size)
    for rows in (slice(start, start + at_once) for start in range(0, count, at_once)):
        z = transform_logits(logits[0][rows], transforms[0])
        log_p, log_q = z.log_softmax(1), transform_logits(logits[1][rows], transforms[1]).log_softmax(1)
        p, q, log_part = log_p.exp(), log_q.exp(), log_p + kind.log_shares[0]
        if kind.teacher_share in (0, 1):
            log_m = log_q if kind.teacher_share else log_p
        else:
            log_m = torch.logaddexp(log_part, log_q + kind.log_shares[1])
        terms = p * (log_p - log_m) * kind.of_student
        value[rows] = (terms + q * (log_q - log_m) * kind.of_teacher).sum(1)
        entropy[rows], lse[rows] = -(p * log_p).sum(1), z[:, 0] - log_p[:, 0]
        if weights is not None:
            # p times the derivative in p, less a multiple of p, which the softmax ignores
            pull = terms - (p * kind.of_student + q * kind.of_teacher) * (log_part - log_m).exp()
            slope = outer * inner * (1 - (z / outer).square()) if inner else outer
            dlogits[rows] = (pull - p * pull.sum(1, keepdim=True)) * (slope * weights[rows, None])
    return (value, entropy, lse) if weights is None else (value, entropy, lse, dlogits)


def transform_logits(logits: Tensor, transform: Transform) -> Tensor:
    """z in fp32, in place if `logits` is fp32 already."""
    inner, outer = transform
    z = logits.float().mul_(inner).tanh_() if inner else logits.float()
    return z if outer == 1 else z * outer if z.requires_grad else z.mul_(outer)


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


def add_norm_forward(x: Tensor, added: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, ...]:
    """The norm of x + added, its 1 / rms, and that sum, which goes on as the residual stream."""
    return *rms_norm_forward(total := x + added, weight, eps, offset), total


def add_norm_backward(
    dy: Tensor, dtotal: Tensor, total: Tensor, weight: Tensor, rstd: Tensor, offset: float
) -> tuple[Tensor, Tensor]:
    dx, dweight = rms_norm_backward(dy, total, weight, rstd, offset)
    return dx.add_(dtotal), dweight


def norm_rope_forward(
    x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    """The norm of each head of x (T, H, D), then `rope`. Also returns 1 / rms, (T * H,)."""
    y, rstd = rms_norm_forward(x.flatten(0, 1).float(), weight, eps, offset)
    return rope(y.view(x.shape), cos, sin, False).to(x.dtype), rstd


def norm_rope_backward(
    dy: Tensor, x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor, rstd: Tensor, offset: float
) -> tuple[Tensor, Tensor]:
    dx, dweight = rms_norm_backward(
        rope(dy.float(), cos, sin, True).flatten(0, 1), x.flatten(0, 1), weight, rstd, offset
    )
    return dx.view(x.shape), dweight


def swiglu_forward(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate).mul_(up)


def swiglu_backward(dy: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ops.aten.silu_backward(dy * up, gate), F.silu(gate).mul_(dy)


def decode_attention(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, rows: Tensor, ends: Tensor, options: Options
) -> tuple[Tensor, Tensor]:
    """Each query of (B, H, D) against the pages `table[rows[b], : ends[b]]` of (pages, Hkv, D), or their window.

    Returns fp32 partial results to be merged by their log-sum-exp: (parts, B, H, D) and (parts, B, H). A part without
    keys gets a log-sum-exp far below any real one.
    """
    longest = table.shape[1] if q.is_cuda else int(ends.max())
    at = ends[:, None] - 1 - torch.arange(min(longest, options.window or longest), device=q.device)
    pages = table[rows[:, None], at.clamp(min=0)]
    keys, values = (store[pages].transpose(1, 2).float() for store in (k, v))
    out, lse = plain_tile(q[:, :, None].float(), keys, values, (at < 0)[:, None, None] * -1e30, options)
    return out[None, :, :, 0], lse[None, :, :, 0]


def merged(out: Tensor, lse: Tensor, sinks: Tensor | None = None) -> Tensor:
    """The parts that `decode_attention` gives, as (B, H, D). A sink is one more part, with no value."""
    if len(out) == 1 and sinks is None:
        return out[0]
    logits = lse if sinks is None else torch.cat([lse, sinks.float().expand_as(lse[:1])])
    shares = logits.movedim(0, -1).softmax(-1).movedim(-1, 0)
    return (out * shares[: len(out), :, :, None]).sum(0)
