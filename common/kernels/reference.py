"""The reference kernels: what each kernel in gpu.py computes, in plain torch.

They also run on CPUs, so they avoid needless passes over memory.
"""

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
        """The logs of the student's share and of the teacher's."""
        return _finite_log(1 - self.teacher_share), _finite_log(self.teacher_share)


def _finite_log(x: float) -> float:
    """The log of 0 stays finite here, so that no product with it is NaN."""
    return math.log(x) if x else -1e30


def head_forward(logits: Tensor, targets: Tensor, transform: Transform, with_mean: bool) -> tuple[Tensor, ...]:
    """Softmax statistics of one tile of the vocabulary, (T, C). `targets` count from the tile's first column.

    Returns for each row: logsumexp(z), z at the target (0 if that is in another tile), and the mean of z under
    softmax(z) (0 unless `with_mean`). `logits` may be overwritten.
    """
    z = transform_logits(logits, transform)
    in_tile, target_columns = _locate_targets(targets, z.shape[1])
    target_z = z.gather(1, target_columns).squeeze(1).where(in_tile, 0)
    top = z.amax(1)
    z = z.sub_(top[:, None])
    weights = z.exp() if with_mean else z.exp_()
    total = weights.sum(1)
    mean = weights.mul_(z).sum(1) / total + top if with_mean else torch.zeros_like(top)
    return top + total.log(), target_z, mean


def head_backward(logits: Tensor, targets: Tensor, by_row: ByRow, transform: Transform, dtype: torch.dtype) -> Tensor:
    """Returns the gradient of one tile of logits, as `dtype`. `logits` may be overwritten."""
    lse, mean, dlogp, dentropy = by_row
    inner, outer = transform
    z = transform_logits(logits, transform)
    cap_slope = inner * (1 - (z / outer).square()) if inner else None
    pull = dlogp[:, None]  # the gradient of z is -softmax(z) * pull, and dlogp more at the target
    if dentropy is not None:
        pull = pull + dentropy[:, None] * (z - mean[:, None])
    dlogits = z.sub_(lse[:, None]).exp_().mul_(pull * -outer)
    in_tile, target_columns = _locate_targets(targets, z.shape[1])
    dlogits.scatter_add_(1, target_columns, (dlogp * in_tile * outer)[:, None])
    if cap_slope is not None:
        dlogits.mul_(cap_slope)
    return dlogits.to(dtype)


def _locate_targets(targets: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    """Returns whether each target is in the tile, (T,), and its column, (T, 1), which is 0 for one that is not."""
    in_tile = (targets >= 0) & (targets < columns)
    return in_tile, targets.where(in_tile, 0)[:, None]


def divergence(
    logits: tuple[Tensor, Tensor],
    transforms: tuple[Transform, Transform],
    kind: Divergence,
    weights: Tensor | None,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    """Compares the student's logits with the teacher's, both (T, V) over the whole vocabulary.

    Returns for each token the divergence, the student's entropy and its logsumexp(z). With `weights`, (T,), also the
    gradient of the weighted sum in the student's logits. Both logits may be overwritten.
    """
    student, teacher = logits
    student_transform, teacher_transform = transforms
    inner, outer = student_transform
    log_student_share, log_teacher_share = kind.log_shares
    tokens, vocabulary = student.shape
    value, entropy, lse = student.new_empty(3, tokens, dtype=torch.float32)
    dlogits = student.new_empty(tokens, 0 if weights is None else vocabulary, dtype=dtype)
    step = tokens if student.is_cuda else max(1, _IN_CACHE // vocabulary)
    for start in range(0, tokens, step):
        rows = slice(start, start + step)
        z = transform_logits(student[rows], student_transform)
        log_p = z.log_softmax(1)  # the student is p, the teacher q and their mixture m
        log_q = transform_logits(teacher[rows], teacher_transform).log_softmax(1)
        p, q = log_p.exp(), log_q.exp()
        log_p_in_m = log_p + log_student_share
        if kind.teacher_share == 0:
            log_m = log_p
        elif kind.teacher_share == 1:
            log_m = log_q
        else:
            log_m = torch.logaddexp(log_p_in_m, log_q + log_teacher_share)
        student_terms = p * (log_p - log_m) * kind.of_student
        value[rows] = (student_terms + q * (log_q - log_m) * kind.of_teacher).sum(1)
        entropy[rows] = -(p * log_p).sum(1)
        lse[rows] = z[:, 0] - log_p[:, 0]
        if weights is not None:
            # The pull is p times the derivative in p, less a multiple of p, which the softmax ignores.
            pull = student_terms - (p * kind.of_student + q * kind.of_teacher) * (log_p_in_m - log_m).exp()
            slope = outer * inner * (1 - (z / outer).square()) if inner else outer
            dlogits[rows] = (pull - p * pull.sum(1, keepdim=True)) * (slope * weights[rows, None])
    return (value, entropy, lse) if weights is None else (value, entropy, lse, dlogits)


def transform_logits(logits: Tensor, transform: Transform) -> Tensor:
    """Returns z in fp32. It works in place if `logits` is fp32 already."""
    inner, outer = transform
    z = logits.float()
    if inner:
        z = z.mul_(inner).tanh_()
    if outer == 1:
        return z
    return z * outer if z.requires_grad else z.mul_(outer)


def rms_norm_forward(x: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    """Returns x / rms(x) * (weight + offset) for x (T, D), computed in fp32, and 1 / rms(x), (T,)."""
    y = x.to(torch.float32, copy=True)
    rstd = torch.linalg.vector_norm(y, dim=1).square_().div_(x.shape[1]).add_(eps).rsqrt_()
    return y.mul_(rstd[:, None]).mul_(weight.float() + offset).to(x.dtype), rstd


def rms_norm_backward(dy: Tensor, x: Tensor, weight: Tensor, rstd: Tensor, offset: float) -> tuple[Tensor, Tensor]:
    """Returns the gradients of x and of the weight."""
    gain = weight.float() + offset
    dy = dy.to(torch.float32, copy=True)
    unit = x.to(torch.float32, copy=True).mul_(rstd[:, None])
    product = dy * unit
    along = product @ gain / x.shape[1]  # the part of the gradient that would only change the length of x
    dx = dy.mul_(gain).addcmul_(unit, along[:, None], value=-1).mul_(rstd[:, None])
    return dx.to(x.dtype), product.sum(0).to(weight.dtype)


def rope(x: Tensor, cos: Tensor, sin: Tensor, inverse: bool) -> Tensor:
    """Rotates x (T, H, D) by each token's angles, (T, R / 2). Feature i pairs with i + R / 2; those past R stay.

    The gradient is the `inverse` rotation.
    """
    half = cos.shape[1]
    sign = -1 if inverse else 1
    cos, sin = cos[:, None], sin[:, None]
    out = (x * F.pad(torch.cat([cos, cos], -1), (0, x.shape[2] - 2 * half), value=1)).contiguous()
    out[..., :half].addcmul_(x[..., half : 2 * half], sin, value=-sign)
    out[..., half : 2 * half].addcmul_(x[..., :half], sin, value=sign)
    return out.to(x.dtype)


def add_norm_forward(x: Tensor, added: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, ...]:
    """Returns the norm of x + added, its 1 / rms, and that sum, which goes on as the residual stream."""
    total = x + added
    y, rstd = rms_norm_forward(total, weight, eps, offset)
    return y, rstd, total


def add_norm_backward(
    dy: Tensor, dtotal: Tensor, total: Tensor, weight: Tensor, rstd: Tensor, offset: float
) -> tuple[Tensor, Tensor]:
    dx, dweight = rms_norm_backward(dy, total, weight, rstd, offset)
    return dx.add_(dtotal), dweight


def norm_rope_forward(
    x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    """Applies the norm to each head of x (T, H, D), and then `rope`. Also returns 1 / rms, (T * H,)."""
    y, rstd = rms_norm_forward(x.flatten(0, 1).float(), weight, eps, offset)
    return rope(y.view(x.shape), cos, sin, False).to(x.dtype), rstd


def norm_rope_backward(
    dy: Tensor, x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor, rstd: Tensor, offset: float
) -> tuple[Tensor, Tensor]:
    dnormed = rope(dy.float(), cos, sin, True)
    dx, dweight = rms_norm_backward(dnormed.flatten(0, 1), x.flatten(0, 1), weight, rstd, offset)
    return dx.view(x.shape), dweight


def swiglu_forward(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate).mul_(up)


def swiglu_backward(dy: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ops.aten.silu_backward(dy * up, gate), F.silu(gate).mul_(dy)


def decode_attention(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, rows: Tensor, ends: Tensor, options: Options
) -> tuple[Tensor, Tensor]:
    """Each query of (B, H, D) attends to the pages `table[rows[b], : ends[b]]` of (pages, Hkv, D), or their window.

    Returns fp32 partial results to be merged by their log-sum-exp: (parts, B, H, D) and (parts, B, H). A part without
    keys gets a log-sum-exp far below any real one.
    """
    longest = table.shape[1] if q.is_cuda else int(ends.max())
    positions = ends[:, None] - 1 - torch.arange(min(longest, options.window or longest), device=q.device)
    pages = table[rows[:, None], positions.clamp(min=0)]
    keys, values = (store[pages].transpose(1, 2).float() for store in (k, v))
    mask = (positions < 0)[:, None, None] * -1e30
    out, lse = plain_tile(q[:, :, None].float(), keys, values, mask, options)
    return out[None, :, :, 0], lse[None, :, :, 0]


def merged(out: Tensor, lse: Tensor, sinks: Tensor | None = None) -> Tensor:
    """Merges the parts that `decode_attention` gives into (B, H, D). A sink is one more part, with no value."""
    if len(out) == 1 and sinks is None:
        return out[0]
    logits = lse if sinks is None else torch.cat([lse, sinks.float().expand_as(lse[:1])])
    shares = logits.movedim(0, -1).softmax(-1).movedim(-1, 0)
    return (out * shares[: len(out), :, :, None]).sum(0)
