"""Triton kernels. Each public function here computes what its namesake in reference.py does.

Loads are cast to fp32 at once, and offsets are 64-bit, because tokens x vocabulary can pass 2^31.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from common.kernels.flash import Options
from common.kernels.reference import ByRow, Divergence, Transform

NAME = "triton"


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    decay = tl.exp(-2 * tl.abs(x))
    return tl.where(x < 0, -1.0, 1.0) * (1 - decay) / (1 + decay)


# The head


@triton.jit
def _head_forward(
    logits: tl.tensor,
    targets: tl.tensor,
    lse: tl.tensor,
    target_z: tl.tensor,
    mean: tl.tensor,
    columns: int,
    inner: float,  # z = outer * tanh(inner * logit) if CAPPED, else outer * logit
    outer: float,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(targets + row)
    top = tl.full((), -1e30, tl.float32)
    total, moment, chosen_z = tl.zeros((), tl.float32), tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    for start in range(0, columns, BLOCK):
        column = start + tl.arange(0, BLOCK)
        inside = column < columns
        z = tl.load(logits + row * columns + column, mask=inside, other=0.0).to(tl.float32)
        if CAPPED:
            z = _tanh(z * inner)
        z *= outer
        new_top = tl.maximum(top, tl.max(tl.where(inside, z, -1e30), 0))
        weights = tl.exp(tl.where(inside, z - new_top, -1e30))
        shrink = tl.exp(top - new_top)
        total = total * shrink + tl.sum(weights, 0)
        moment = moment * shrink + tl.sum(weights * z, 0)
        chosen_z += tl.sum(tl.where(inside & (column == target), z, 0.0), 0)
        top = new_top
    tl.store(lse + row, top + tl.log(total))
    tl.store(target_z + row, chosen_z)
    tl.store(mean + row, moment / total)


@triton.jit
def _head_backward(
    logits: tl.tensor,
    targets: tl.tensor,
    lse: tl.tensor,
    mean: tl.tensor,
    dlogp: tl.tensor,
    dentropy: tl.tensor,
    dlogits: tl.tensor,
    columns: int,
    inner: float,
    outer: float,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < columns
    z = tl.load(logits + row * columns + column, mask=inside, other=0.0).to(tl.float32)
    slope = tl.full((BLOCK,), 1.0, tl.float32) * outer
    if CAPPED:
        z = _tanh(z * inner)
        slope *= inner * (1 - z * z)
    z *= outer
    grad = tl.load(dlogp + row)
    pull = grad + tl.load(dentropy + row) * (z - tl.load(mean + row))
    probability = tl.exp(tl.where(inside, z - tl.load(lse + row), -1e30))
    dz = tl.where(column == tl.load(targets + row), grad, 0.0) - probability * pull
    tl.store(dlogits + row * columns + column, (dz * slope).to(dlogits.dtype.element_ty), mask=inside)


def _head_arguments(columns: int, transform: Transform) -> tuple[int, float, float, bool, int]:
    return columns, *transform, bool(transform[0]), min(4096, triton.next_power_of_2(columns))


def head_forward(logits: Tensor, targets: Tensor, transform: Transform, with_mean: bool) -> tuple[Tensor, ...]:
    rows, columns = logits.shape
    lse, target_z, mean = (logits.new_empty(rows, dtype=torch.float32) for _ in range(3))
    arguments = _head_arguments(columns, transform)
    _head_forward[(rows,)](logits.contiguous(), targets, lse, target_z, mean, *arguments, num_warps=8)
    return lse, target_z, mean if with_mean else mean.zero_()


def head_backward(logits: Tensor, targets: Tensor, by_row: ByRow, transform: Transform, dtype: torch.dtype) -> Tensor:
    (rows, columns), (lse, mean, dlogp, dentropy) = logits.shape, by_row
    dlogits = logits.new_empty(rows, columns, dtype=dtype)
    dentropy = torch.zeros_like(lse) if dentropy is None else dentropy.contiguous()
    arguments = _head_arguments(columns, transform)
    tensors = logits.contiguous(), targets, lse, mean, dlogp.contiguous(), dentropy, dlogits
    _head_backward[(rows, triton.cdiv(columns, arguments[-1]))](*tensors, *arguments, num_warps=8)
    return dlogits


@triton.jit
def _tempered(row: tl.tensor, column: tl.tensor, columns: int, inner: float, outer: float) -> tl.tensor:
    """Returns z at some columns of a row of logits. Past the row's end, z is far below any real value."""
    z = tl.load(row + column, mask=column < columns, other=0.0).to(tl.float32)
    if inner != 0:
        z = _tanh(z * inner)
    return tl.where(column < columns, z * outer, -1e20)


@triton.jit
def _logsumexp(row: tl.tensor, columns: int, inner: float, outer: float, BLOCK: tl.constexpr) -> tl.tensor:
    top, total = tl.full((), -1e20, tl.float32), tl.zeros((), tl.float32)
    for start in range(0, columns, BLOCK):
        z = _tempered(row, start + tl.arange(0, BLOCK), columns, inner, outer)
        new_top = tl.maximum(top, tl.max(z, 0))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(z - new_top), 0)
        top = new_top
    return top + tl.log(total)


@triton.jit
def _divergence_terms(
    log_p: tl.tensor,
    log_q: tl.tensor,
    of_student: float,
    of_teacher: float,
    log_student_share: float,
    log_teacher_share: float,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns each token's part of the divergence, and what the reference kernel calls `pull`."""
    log_p_in_m, log_q_in_m = log_p + log_student_share, log_q + log_teacher_share
    log_m = tl.maximum(log_p_in_m, log_q_in_m) + tl.log(1 + tl.exp(-tl.abs(log_p_in_m - log_q_in_m)))
    p, q = tl.exp(log_p) * of_student, tl.exp(log_q) * of_teacher
    return p * (log_p - log_m) + q * (log_q - log_m), p * (log_p - log_m) - (p + q) * tl.exp(log_p_in_m - log_m)


@triton.jit
def _divergence(
    student: tl.tensor,
    teacher: tl.tensor,
    weights: tl.tensor,
    results: tl.tensor,
    dlogits: tl.tensor,
    student_stride: int,
    teacher_stride: int,
    columns: int,
    inner: float,
    outer: float,
    teacher_inner: float,
    teacher_outer: float,
    of_student: float,
    of_teacher: float,
    log_student_share: float,
    log_teacher_share: float,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    student += row * student_stride
    teacher += row * teacher_stride
    lse = _logsumexp(student, columns, inner, outer, BLOCK)
    teacher_lse = _logsumexp(teacher, columns, teacher_inner, teacher_outer, BLOCK)
    value, entropy, total_pull = tl.zeros((), tl.float32), tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    for start in range(0, columns, BLOCK):
        column = start + tl.arange(0, BLOCK)
        log_p = _tempered(student, column, columns, inner, outer) - lse
        log_q = _tempered(teacher, column, columns, teacher_inner, teacher_outer) - teacher_lse
        terms, pull = _divergence_terms(log_p, log_q, of_student, of_teacher, log_student_share, log_teacher_share)
        value += tl.sum(terms, 0)
        entropy -= tl.sum(tl.exp(log_p) * log_p, 0)
        total_pull += tl.sum(pull, 0)
    tl.store(results + 3 * row, value)
    tl.store(results + 3 * row + 1, entropy)
    tl.store(results + 3 * row + 2, lse)
    if weights is not None:
        for start in range(0, columns, BLOCK):
            column = start + tl.arange(0, BLOCK)
            z = _tempered(student, column, columns, inner, outer)
            log_q = _tempered(teacher, column, columns, teacher_inner, teacher_outer) - teacher_lse
            _, pull = _divergence_terms(z - lse, log_q, of_student, of_teacher, log_student_share, log_teacher_share)
            dz = (pull - tl.exp(z - lse) * total_pull) * outer * tl.load(weights + row)
            if inner != 0:
                capped = tl.where(column < columns, z / outer, 0.0)
                dz *= inner * (1 - capped * capped)
            tl.store(dlogits + row * columns + column, dz.to(dlogits.dtype.element_ty), mask=column < columns)


def divergence(
    logits: tuple[Tensor, Tensor],
    transforms: tuple[Transform, Transform],
    kind: Divergence,
    weights: Tensor | None,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    (student, teacher), (rows, columns) = logits, logits[0].shape
    assert student.stride(1) == teacher.stride(1) == 1
    results = student.new_empty(rows, 3, dtype=torch.float32)
    dlogits = None if weights is None else student.new_empty(rows, columns, dtype=dtype)
    tensors = student, teacher, *_contiguous(weights), results, dlogits
    numbers = map(float, (*transforms[0], *transforms[1], kind.of_student, kind.of_teacher, *kind.log_shares))
    block = min(4096, triton.next_power_of_2(columns))
    _divergence[(rows,)](*tensors, student.stride(0), teacher.stride(0), columns, *numbers, block, num_warps=8)
    return results.unbind(1) if dlogits is None else (*results.unbind(1), dlogits)


# RMSNorm, alone, after a residual sum, or before a rotation. A pointer that is None compiles its branch away.


@triton.jit
def _rotation_factors(
    cos: tl.tensor, sin: tl.tensor, token: tl.tensor, column: tl.tensor, inside: tl.tensor, half: int
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns each feature's partner in the rotation, the factor on the feature, and the factor on the partner."""
    is_first, rotated = column < half, column < 2 * half
    partner = tl.where(is_first, column + half, tl.where(rotated, column - half, column))
    offsets = token[:, None] * half + tl.where(is_first, column, column - half)[None, :]
    cos_factor = tl.load(cos + offsets, mask=inside & rotated[None, :], other=1.0).to(tl.float32)
    sin_factor = tl.load(sin + offsets, mask=inside & rotated[None, :], other=0.0).to(tl.float32)
    return partner, cos_factor, tl.where(is_first[None, :], -sin_factor, sin_factor)


@triton.jit
def _rms_norm_forward(
    x: tl.tensor,
    added: tl.tensor,
    total: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    rstd: tl.tensor,
    rows: int,
    width: int,
    heads: int,
    half: int,
    eps: float,
    offset: float,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, BLOCK)
    offsets, inside = row[:, None] * width + column[None, :], (row < rows)[:, None] & (column < width)[None, :]
    values = tl.load(x + offsets, mask=inside, other=0.0).to(tl.float32)
    if added is not None:  # the sum is rounded first, as the backward pass will see it
        rounded = (values + tl.load(added + offsets, mask=inside, other=0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + offsets, rounded, mask=inside)
        values = rounded.to(tl.float32)
    scale = 1 / tl.sqrt(tl.sum(values * values, 1) / width + eps)
    tl.store(rstd + row, scale, mask=row < rows)
    values *= (tl.load(weight + column, mask=column < width, other=0.0).to(tl.float32) + offset)[None, :]
    if cos is not None:
        partner, cos_factor, sin_factor = _rotation_factors(cos, sin, row // heads, column, inside, half)
        paired = tl.load(x + row[:, None] * width + partner[None, :], mask=inside, other=0.0).to(tl.float32)
        paired *= (tl.load(weight + partner, mask=column < width, other=0.0).to(tl.float32) + offset)[None, :]
        values = values * cos_factor + paired * sin_factor
    tl.store(y + offsets, (values * scale[:, None]).to(y.dtype.element_ty), mask=inside)


@triton.jit
def _rms_norm_backward(
    dy: tl.tensor,
    dtotal: tl.tensor,
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    rstd: tl.tensor,
    dx: tl.tensor,
    dweight: tl.tensor,  # (programs, width): summed outside, so there are no atomics
    rows: int,
    width: int,
    heads: int,
    half: int,
    offset: float,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    column = tl.arange(0, BLOCK)
    gain = tl.load(weight + column, mask=column < width, other=0.0).to(tl.float32) + offset
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(program * ROWS, rows, tl.num_programs(0) * ROWS):
        row = tl.arange(0, ROWS).to(tl.int64) + first
        offsets, inside = row[:, None] * width + column[None, :], (row < rows)[:, None] & (column < width)[None, :]
        scale = tl.load(rstd + row, mask=row < rows, other=0.0)[:, None]
        unit = tl.load(x + offsets, mask=inside, other=0.0).to(tl.float32) * scale
        grad = tl.load(dy + offsets, mask=inside, other=0.0).to(tl.float32)
        if cos is not None:
            partner, cos_factor, sin_factor = _rotation_factors(cos, sin, row // heads, column, inside, half)
            paired = tl.load(dy + row[:, None] * width + partner[None, :], mask=inside, other=0.0).to(tl.float32)
            grad = grad * cos_factor - paired * sin_factor
        total += tl.sum(grad * unit, 0)
        grad *= gain[None, :]
        grad = (grad - unit * (tl.sum(grad * unit, 1)[:, None] / width)) * scale
        if dtotal is not None:
            grad += tl.load(dtotal + offsets, mask=inside, other=0.0).to(tl.float32)
        tl.store(dx + offsets, grad.to(dx.dtype.element_ty), mask=inside)
    tl.store(dweight + program.to(tl.int64) * width + column, total, mask=column < width)


def _norm_shapes(x: Tensor, cos: Tensor | None) -> tuple[tuple[int, int, int, int], dict[str, int]]:
    """Returns (rows, width, heads, rotated pairs), and the options of the launch."""
    width, block = x.shape[-1], triton.next_power_of_2(x.shape[-1])
    sizes = x.numel() // width, width, *((1, 1) if cos is None else (x.shape[1], cos.shape[1]))
    return sizes, {"ROWS": max(1, 2048 // block), "BLOCK": block, "num_warps": min(16, max(4, block // 512))}


def _contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _launch_norm_forward(
    x: Tensor,
    weight: Tensor,
    eps: float,
    offset: float,
    added: Tensor | None = None,
    total: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    sizes, blocks = _norm_shapes(x, cos)
    y, rstd = x.new_empty(x.shape), x.new_empty(sizes[0], dtype=torch.float32)
    tensors = _contiguous(x, added, total, cos, sin, weight, y, rstd)
    _rms_norm_forward[(triton.cdiv(sizes[0], blocks["ROWS"]),)](*tensors, *sizes, eps, offset, **blocks)
    return y, rstd


def _launch_norm_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    rstd: Tensor,
    offset: float,
    dtotal: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    sizes, blocks = _norm_shapes(x, cos)
    programs = min(512, triton.cdiv(sizes[0], blocks["ROWS"]))
    dx, dweight = x.new_empty(x.shape), x.new_empty(programs, sizes[1], dtype=torch.float32)
    tensors = _contiguous(dy, dtotal, x, cos, sin, weight, rstd, dx, dweight)
    _rms_norm_backward[(programs,)](*tensors, *sizes, offset, **blocks)
    return dx, dweight.sum(0).to(weight.dtype)


def rms_norm_forward(x: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    return _launch_norm_forward(x, weight, eps, offset)


def rms_norm_backward(dy: Tensor, x: Tensor, weight: Tensor, rstd: Tensor, offset: float) -> tuple[Tensor, Tensor]:
    return _launch_norm_backward(dy, x, weight, rstd, offset)


def add_norm_forward(x: Tensor, added: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, ...]:
    total = x.new_empty(x.shape)
    return *_launch_norm_forward(x, weight, eps, offset, added, total), total


def add_norm_backward(
    dy: Tensor, dtotal: Tensor, total: Tensor, weight: Tensor, rstd: Tensor, offset: float
) -> tuple[Tensor, Tensor]:
    return _launch_norm_backward(dy, total, weight, rstd, offset, dtotal)


def norm_rope_forward(
    x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    return _launch_norm_forward(x, weight, eps, offset, cos=cos, sin=sin)


def norm_rope_backward(
    dy: Tensor, x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor, rstd: Tensor, offset: float
) -> tuple[Tensor, Tensor]:
    return _launch_norm_backward(dy, x, weight, rstd, offset, cos=cos, sin=sin)


# RoPE


@triton.jit
def _rope(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    token_stride: int,
    head_stride: int,
    angle_stride: int,
    heads: int,
    width: int,
    half: int,
    sign: float,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS)).to(tl.int64)[:, None]
    feature = tl.arange(0, BLOCK)[None, :]
    source, target = x + token * token_stride + head * head_stride, out + (token * heads + head) * width
    rotated = (head < heads) & (feature < half)
    c = tl.load(cos + token * angle_stride + feature, mask=feature < half, other=0.0).to(tl.float32)
    s = tl.load(sin + token * angle_stride + feature, mask=feature < half, other=0.0).to(tl.float32) * sign
    first = tl.load(source + feature, mask=rotated, other=0.0).to(tl.float32)
    second = tl.load(source + half + feature, mask=rotated, other=0.0).to(tl.float32)
    tl.store(target + feature, (first * c - second * s).to(out.dtype.element_ty), mask=rotated)
    tl.store(target + half + feature, (second * c + first * s).to(out.dtype.element_ty), mask=rotated)
    rest = 2 * half + feature
    kept = (head < heads) & (rest < width)
    tl.store(target + rest, tl.load(source + rest, mask=kept, other=0.0), mask=kept)


def rope(x: Tensor, cos: Tensor, sin: Tensor, inverse: bool) -> Tensor:
    x = x if x.stride(2) == 1 else x.contiguous()
    if cos.stride() != sin.stride() or cos.stride(1) != 1:
        cos, sin = cos.contiguous(), sin.contiguous()
    (tokens, heads, width), half = x.shape, cos.shape[1]
    out, per_program = x.new_empty(x.shape), min(16, triton.next_power_of_2(heads))
    sizes = x.stride(0), x.stride(1), cos.stride(0), heads, width, half
    block = triton.next_power_of_2(max(half, width - 2 * half))
    _rope[(tokens, triton.cdiv(heads, per_program))](
        x, cos, sin, out, *sizes, -1.0 if inverse else 1.0, per_program, block
    )
    return out


# SwiGLU


@triton.jit
def _swiglu_forward(gate: tl.tensor, up: tl.tensor, y: tl.tensor, size: tl.int64, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(gate + offsets, mask=offsets < size, other=0.0).to(tl.float32)
    u = tl.load(up + offsets, mask=offsets < size, other=0.0).to(tl.float32)
    tl.store(y + offsets, (g * tl.sigmoid(g) * u).to(y.dtype.element_ty), mask=offsets < size)


@triton.jit
def _swiglu_backward(
    dy: tl.tensor, gate: tl.tensor, up: tl.tensor, dgate: tl.tensor, dup: tl.tensor, size: tl.int64, BLOCK: tl.constexpr
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(gate + offsets, mask=offsets < size, other=0.0).to(tl.float32)
    u = tl.load(up + offsets, mask=offsets < size, other=0.0).to(tl.float32)
    grad = tl.load(dy + offsets, mask=offsets < size, other=0.0).to(tl.float32)
    s = tl.sigmoid(g)
    tl.store(dgate + offsets, (grad * u * s * (1 + g * (1 - s))).to(dgate.dtype.element_ty), mask=offsets < size)
    tl.store(dup + offsets, (grad * g * s).to(dup.dtype.element_ty), mask=offsets < size)


def swiglu_forward(gate: Tensor, up: Tensor) -> Tensor:
    y, size = gate.new_empty(gate.shape), gate.numel()
    _swiglu_forward[(triton.cdiv(size, 1024),)](gate.contiguous(), up.contiguous(), y, size, 1024)
    return y


def swiglu_backward(dy: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    dgate, dup, size = gate.new_empty(gate.shape), up.new_empty(up.shape), gate.numel()
    _swiglu_backward[(triton.cdiv(size, 1024),)](
        dy.contiguous(), gate.contiguous(), up.contiguous(), dgate, dup, size, 1024
    )
    return dgate, dup


# Flash decoding: the keys of each sequence are split over several programs, whose results the caller merges.


@triton.jit
def _decode_attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    capacity: int,
    window: int,
    width: int,
    group: int,  # query heads that share one key head: the rows of this program's matmuls
    scale: float,
    softcap: float,
    CAPPED: tl.constexpr,
    HALF: tl.constexpr,  # multiply in the cache's 16-bit type, on tensor cores
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    sequence, kv_head, part = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    sequences, kv_heads, parts = tl.num_programs(0), tl.num_programs(1), tl.num_programs(2)
    member, feature = tl.arange(0, GROUP), tl.arange(0, WIDTH)
    head = (sequence * kv_heads + kv_head) * group + member
    real = (member < group)[:, None] & (feature < width)[None, :]
    query = tl.load(q + head[:, None] * width + feature[None, :], mask=real, other=0.0)
    sequence_table = table + tl.load(rows + sequence).to(tl.int64) * capacity
    end = tl.load(ends + sequence).to(tl.int32)
    start = tl.maximum(end - window, 0)

    top, total = tl.full((GROUP,), -1e30, tl.float32), tl.zeros((GROUP,), tl.float32)
    summed = tl.zeros((GROUP, WIDTH), tl.float32)
    for first in range(start + part * KEYS, end, parts * KEYS):
        key = first + tl.arange(0, KEYS)
        page = tl.load(sequence_table + key, mask=key < end, other=0).to(tl.int64)
        offsets = (page[:, None] * kv_heads + kv_head) * width + feature[None, :]
        inside = (key < end)[:, None] & (feature < width)[None, :]
        keys, values = tl.load(k + offsets, mask=inside, other=0.0), tl.load(v + offsets, mask=inside, other=0.0)
        if HALF:
            scores = tl.dot(query, tl.trans(keys)) * scale
        else:
            scores = tl.dot(query.to(tl.float32), tl.trans(keys.to(tl.float32)), input_precision="ieee") * scale
        if CAPPED:
            scores = softcap * _tanh(scores / softcap)
        scores = tl.where((key < end)[None, :], scores, -1e30)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        if HALF:
            update = tl.dot(weights.to(values.dtype), values)
        else:
            update = tl.dot(weights, values.to(tl.float32), input_precision="ieee")
        summed = summed * shrink[:, None] + update
        total = total * shrink + tl.sum(weights, 1)
        top = new_top

    total = tl.maximum(total, 1.0)  # the total is below 1 only if this part had no keys
    row = part.to(tl.int64) * sequences * kv_heads * group + head
    tl.store(out + row[:, None] * width + feature[None, :], summed / total[:, None], mask=real)
    tl.store(lse + row, top + tl.log(total), mask=member < group)


def decode_attention(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, rows: Tensor, ends: Tensor, options: Options
) -> tuple[Tensor, Tensor]:
    (sequences, heads, width), kv_heads, capacity = q.shape, k.shape[1], table.shape[1]
    window = options.window or capacity
    group, padded_width = heads // kv_heads, max(16, triton.next_power_of_2(width))
    keys = 64 if padded_width * q.element_size() <= 256 else 16
    parts = max(1, min(16, triton.cdiv(window, 2 * keys), 1024 // (sequences * kv_heads)))  # enough to fill a GPU
    out = q.new_empty(parts, sequences, heads, width, dtype=torch.float32)
    lse = q.new_empty(parts, sequences, heads, dtype=torch.float32)
    _decode_attention[(sequences, kv_heads, parts)](
        *(q.contiguous(), k, v, table, rows, ends, out, lse, capacity, window, width, group),
        *(float(options.scale), float(options.softcap or 1.0), bool(options.softcap)),
        *(q.is_cuda and q.element_size() == 2, max(16, triton.next_power_of_2(group)), padded_width, keys),
    )
    return out, lse
