"""FlashAttention on the CPU, as strict as the real one: it refuses what the entry points refuse.

It stands in for the packages of versions 2, 3 and 4, and for the operators inside torch.
"""

import contextlib
import sys
import types

import pytest
import torch


def _check(q, k, v, cu_q, cu_k, max_q, max_k, dropout):
    assert q.dtype in (torch.float16, torch.bfloat16), "FlashAttention only supports fp16 and bf16"
    assert k.dtype == v.dtype == q.dtype
    assert cu_q.dtype == cu_k.dtype == torch.int32, "offsets must be int32"
    assert cu_q.is_contiguous() and cu_k.is_contiguous() and cu_q.shape == cu_k.shape and len(cu_q) > 1
    assert q.dim() == 3 and k.shape[:2] == v.shape[:2] and k.shape[2] == q.shape[2]
    assert v.shape[2] == q.shape[2] or (q.shape[2], v.shape[2]) == (192, 128)
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1, "the last dimension must be contiguous"
    assert q.shape[2] % 8 == 0 and q.shape[2] <= 256 and q.shape[1] % k.shape[1] == 0
    assert type(max_q) is int and type(max_k) is int and dropout == 0
    # The kernel trusts these, and reads or writes out of bounds if they are wrong.
    assert cu_q[0] == cu_k[0] == 0 and cu_q[-1] == len(q) and cu_k[-1] == len(k)
    assert 0 < cu_q.diff().min() <= cu_q.diff().max() <= max_q and cu_k.diff().max() <= max_k


def _spans(q, k, cu_q, cu_k, scale, causal, left, right, softcap):
    """Each span's slices, its masked scores (H, Q, K), and the softcap's slope. Masks align bottom-right."""
    right = 0 if causal else right
    for q0, q1, k0, k1 in zip(cu_q, cu_q[1:], cu_k, cu_k[1:], strict=False):
        keys = k[k0:k1].float().repeat_interleave(q.shape[1] // k.shape[1], 1)
        scores = torch.einsum("qhd,khd->hqk", q[q0:q1].float(), keys) * scale
        slope = 1 - (scores / softcap).tanh() ** 2 if softcap else 1
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        offset = torch.arange(k1 - k0)[None] - (torch.arange(q1 - q0)[:, None] + (k1 - k0) - (q1 - q0))
        hidden = ((offset > right) & (right >= 0)) | ((offset < -left) & (left >= 0))
        yield slice(q0, q1), slice(k0, k1), keys, scores.masked_fill(hidden, -torch.inf), slope


def _forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, scale, causal, left, right, softcap):
    _check(q, k, v, cu_q, cu_k, max_q, max_k, dropout)
    out, lse = q.new_empty(*q.shape[:2], v.shape[2]), torch.empty(q.shape[1], len(q))
    for rows, columns, _, scores, _ in _spans(q, k, cu_q, cu_k, scale, causal, left, right, softcap):
        values = v[columns].float().repeat_interleave(q.shape[1] // k.shape[1], 1)
        out[rows], lse[:, rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values), scores.logsumexp(-1)
    return out, lse


def _backward(dout, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout, scale, causal, left, right, softcap):
    """Like the kernel, it rebuilds the weights from the given `lse` and trusts the given `out`."""
    _check(q, k, v, cu_q, cu_k, max_q, max_k, dropout)
    assert dout.dtype == out.dtype == q.dtype and dout.shape == out.shape == (*q.shape[:2], v.shape[2])
    assert dout.stride(-1) == out.stride(-1) == 1
    assert lse.dtype == torch.float32 and lse.shape == (q.shape[1], len(q)) and lse.is_contiguous()
    dq, dk, dv, group = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v), q.shape[1] // k.shape[1]
    for rows, columns, keys, scores, slope in _spans(q, k, cu_q, cu_k, scale, causal, left, right, softcap):
        weights, grad = (scores - lse[:, rows, None]).exp(), dout[rows].float()
        dweights = torch.einsum("qhd,khd->hqk", grad, v[columns].float().repeat_interleave(group, 1))
        dscores = weights * (dweights - (grad * out[rows]).sum(-1).T[..., None]) * slope * scale
        dq[rows] = torch.einsum("hqk,khd->qhd", dscores, keys)
        dk[columns] = torch.einsum("hqk,qhd->khd", dscores, q[rows].float()).unflatten(1, (-1, group)).sum(2)
        dv[columns] = torch.einsum("hqk,qhd->khd", weights, grad).unflatten(1, (-1, group)).sum(2)
    return dq, dk, dv


# fmt: off
def _flash_attn_varlen_forward(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, causal,
    window_size_left=-1, window_size_right=-1, softcap=0.0, alibi_slopes=None, return_softmax=False,
):
    assert alibi_slopes is None and not return_softmax and isinstance(softcap, float)
    spans = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    out, lse = _forward(q, k, v, *spans, dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap)
    return out, lse, torch.empty(0), torch.empty(2)


def _flash_attn_varlen_backward(
    dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p,
    softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes, deterministic, rng_state=None,
):
    spans = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    mask = causal, window_size_left, window_size_right
    grads = _backward(dout, q, k, v, out, softmax_lse, *spans, dropout_p, softmax_scale, *mask, softcap)
    for target, grad in zip((dq, dk, dv), grads, strict=True):
        assert target.dtype == grad.dtype and target.shape == grad.shape and target.stride(-1) == 1
        target.copy_(grad)
    return torch.empty(0)  # softmax_d: the gradients are not returned


def _flash_attn_forward(
    *, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal=False,
    window_size_left=-1, window_size_right=-1, softcap=0.0,
):
    assert type(window_size_left) is type(window_size_right) is int and type(softcap) is float
    spans = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    out, lse = _forward(q, k, v, *spans, 0, softmax_scale, causal, window_size_left, window_size_right, softcap)
    return out, lse, torch.empty(0), torch.empty(0)


def _flash_attn_backward(*, is_causal=False, **named):
    assert not named.keys() & {"causal", "dropout_p", "alibi_slopes"}
    return _flash_attn_varlen_backward(causal=is_causal, dropout_p=0, alibi_slopes=None, **named)


def _of_version_4(window_size_left=None, **named):
    """No window is None. Some of its releases take -1 for a window that hides every key."""
    assert window_size_left is None or window_size_left >= 0
    return named | {"window_size_left": -1 if window_size_left is None else window_size_left}


def _flash_attn_fwd(*, return_lse=False, **named):
    out, lse, *_ = _flash_attn_forward(**_of_version_4(**named))
    return out, lse if return_lse else None, None, None


def _flash_attn_bwd(*, lse, causal=False, **named):
    _flash_attn_backward(softmax_lse=lse, is_causal=causal, **_of_version_4(**named))
    return named["dq"], named["dk"], named["dv"]


def _aten_forward(
    q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale, window_size_left, window_size_right,
):
    mask = causal, window_size_left, window_size_right
    out, lse = _forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, scale, *mask, 0)
    return out, lse, torch.empty(2, dtype=torch.uint64), torch.empty(0), torch.empty(0)


def _aten_backward(
    dout, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout, causal, rng_state, unused,
    *, scale, window_size_left, window_size_right,
):
    assert rng_state.dtype == torch.uint64 and rng_state.shape == (2,)
    mask = causal, window_size_left, window_size_right
    return _backward(dout, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout, scale, *mask, 0)
# fmt: on


PACKAGES = {
    "flash_attn.flash_attn_interface": (2, _flash_attn_varlen_forward, _flash_attn_varlen_backward),
    "flash_attn_interface": (3, _flash_attn_forward, _flash_attn_backward),
    "flash_attn.cute.interface": (4, _flash_attn_fwd, _flash_attn_bwd),
}


@contextlib.contextmanager
def emulated(versions=(2, 3, 4), wrap=lambda function: function):
    """torch's dispatcher checks the operators' argument names and types against the real schemas."""
    from common.kernels import flash

    with pytest.MonkeyPatch.context() as patch, torch.library._scoped_library("aten", "IMPL") as library:
        for name, (version, *functions) in PACKAGES.items():
            module = types.SimpleNamespace(__spec__=None, **{f.__name__: wrap(f) for f in functions})
            patch.setitem(sys.modules, name, module if version in versions else None)
        library.impl("_flash_attention_forward", _aten_forward, "CPU")
        library.impl("_flash_attention_backward", _aten_backward, "CPU")
        flash.installed.cache_clear()
        try:
            yield
        finally:
            flash.installed.cache_clear()
