"""The matmuls of the head and of LoRA on any device. This file picks the CPU's own kernels where they apply."""

from types import ModuleType

import torch
from torch import Tensor

from common.kernels import cpu
from common.kernels.cpu import widening

_SHIFT_SAMPLE_ROWS = 128  # of the head's weight, from which the mean logit is estimated


def mm(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """Returns a @ b in the type of `a`. A CPU without bf16 instructions computes it by way of fp32."""
    return widening.mm(a, b, out=out)


def addmm(added: Tensor | None, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """Returns a @ b + added, as `mm` would."""
    return widening.mm(a, b, added, out)


def project(hidden: Tensor, weight: Tensor, bias: Tensor | None, shift: Tensor | None) -> Tensor:
    """Returns the logits (T, V) of `hidden` (T, D), plus a `shift` from `logit_shift`.

    The logits are fp32 on CUDA or with a bias. Otherwise they have the type of `hidden`.
    """
    if hidden.is_cuda and hidden.dtype != torch.float32:
        logits = torch.mm(hidden, weight.T, out_dtype=torch.float32)
    else:
        logits = widening.mm(hidden, weight.T, shift)
    return logits if bias is None else logits.float().add_(bias)


def logit_shift(hidden: Tensor, weight: Tensor) -> Tensor | None:
    """Returns roughly minus each token's mean logit, (T, 1), if the logits have to pass through bf16.

    Some models put all logits near -100 or 1000, where bf16 steps by 0.5 or 4. Softmax ignores the shift, and the
    matmul adds it before rounding. CUDA needs none, because its matmul can return fp32.
    """
    if hidden.is_cuda or hidden.dtype == torch.float32:
        return None
    stride = max(1, len(weight) // _SHIFT_SAMPLE_ROWS)
    return hidden @ -weight[::stride].mean(0)[:, None]


def project_for_sampling(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, may_shift: bool, ops: ModuleType
) -> Tensor:
    """`project` for a few tokens and without a gradient. With `may_shift`, each row may be off by a constant."""
    if ops is cpu:
        logits = cpu.thin_linear(hidden, weight, bias, wide=True)
        if logits is not None:
            return logits
    return project(hidden, weight, bias, logit_shift(hidden, weight) if may_shift else None)


def must_call_linear_layers(x: Tensor) -> bool:
    """Whether `x` must go through each linear layer's forward, because a CPU's sampler puts its own matmuls there."""
    return x.is_cpu and torch.is_inference_mode_enabled()
