"""bf16 matmuls by way of fp32, for CPUs without bf16 instructions, where torch's are many times slower.

A bf16 matmul adds up in fp32 and rounds once at the end, and so do these. Only bf16 is kept for the backward pass.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from common.private import of_torch


@functools.cache
def cpu_multiplies_bf16() -> bool:
    return of_torch.has_bf16_instructions()


def helps(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether matmuls of this type are faster by way of fp32 on this device."""
    return device.type == "cpu" and dtype == torch.bfloat16 and not cpu_multiplies_bf16()


def mm(a: Tensor, b: Tensor, add: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """Returns a @ b + add, on any device and in any type."""
    if not helps(a.device, a.dtype):
        return torch.mm(a, b, out=out) if add is None else torch.addmm(add, a, b, out=out)
    wide = mm(a.float(), b.float(), None if add is None else add.float())
    return wide.to(a.dtype) if out is None else out.copy_(wide)


class _Linear(torch.autograd.Function):
    """x @ weight + bias, for a weight of (inputs, outputs)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        y = x.new_empty(*x.shape[:-1], weight.shape[1])
        mm(x.reshape(-1, len(weight)), weight, bias, out=y.view(-1, weight.shape[1]))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_dx, wants_dweight, wants_dbias = ctx.needs_input_grad
        dy = dy.reshape(-1, weight.shape[1]).float()
        dx = (dy @ weight.float().T).to(x.dtype).view(x.shape) if wants_dx else None
        dweight = None
        if wants_dweight:  # laid out as the weight is, or autograd would copy it
            dweight = torch.empty_like(weight, dtype=torch.float32)
            dweight = torch.mm(x.reshape(-1, len(weight)).float().T, dy, out=dweight).to(weight.dtype)
        dbias = dy.sum(0).to(weight.dtype) if wants_dbias else None
        return dx, dweight, dbias


def _linear(layer: Any, x: Tensor) -> Tensor:
    weight = layer.weight.T if type(layer) is nn.Linear else layer.weight  # a Conv1D stores it transposed
    return _Linear.apply(x, weight, layer.bias)


def find_linears(model: nn.Module) -> dict[nn.Module, tuple[str, Callable[..., Any]]]:
    """Maps each linear layer to a kernel's name and a widening forward, as `layers.fused.find_fused` does."""
    from transformers.pytorch_utils import Conv1D

    layers = (layer for layer in model.modules() if type(layer) in (nn.Linear, Conv1D))
    return {layer: ("widened_linear", functools.partial(_linear, layer)) for layer in layers}
