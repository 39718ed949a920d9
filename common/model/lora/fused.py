"""The forward and backward pass of LoRA's linear layers, in few enough operations that the host keeps ahead of a GPU.

Scaling and adding happen inside the matmuls, and projections of the same input share one matmul for their A matrices.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.kernels import matmul
from common.kernels.nf4 import NF4Linear
from common.model.lora.lora import adapted_layers

_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))  # in the order in which models call them

_Precomputed = dict[nn.Module, tuple[Tensor, Tensor]]
"""The input and output of each layer that an earlier sibling's call computed, until the layer itself is called."""


def find_adapters(model: nn.Module) -> dict[nn.Module, tuple[str, Callable[..., Any]]]:
    """Maps each adapted linear layer to a kernel's name and a forward, as `layers.fused.find_fused` does."""
    adapted = {layer for layer in adapted_layers(model).values() if type(layer.base_layer) in (nn.Linear, NF4Linear)}
    computed_by_call = {layer: [layer] for layer in adapted}  # the layers that a call of each one computes
    for module in model.modules():
        for names in _SAME_INPUT:
            siblings = [getattr(module, name, None) for name in names]
            if adapted.issuperset(siblings):  # the module has them all, and all are adapted
                computed_by_call[siblings[0]] = siblings
    precomputed: _Precomputed = {}
    return {
        layer: ("lora", functools.partial(_forward, layers, precomputed)) for layer, layers in computed_by_call.items()
    }


def _forward(layers: list[Any], precomputed: _Precomputed, x: Tensor) -> Tensor:
    """The forward of `layers[0]`. It also computes `layers[1:]` on `x`, and leaves that in `precomputed`."""
    layer = layers[0]
    if layer in precomputed:
        earlier_x, output = precomputed.pop(layer)
        if earlier_x is x:
            return output

    bases = [sibling.base_layer for sibling in layers]
    base_is_trained = any(parameter.requires_grad for base in bases for parameter in base.parameters(recurse=False))
    if layer.disable_adapters or base_is_trained or matmul.must_call_linear_layers(x):
        return type(layer).forward(layer, x)

    a_factors = [sibling.lora_A["default"].weight for sibling in layers]
    b_factors = [sibling.lora_B["default"].weight for sibling in layers]
    outputs = _LoRALinears.apply(x, layer.scaling["default"], bases, *a_factors, *b_factors)
    for sibling, output in zip(layers[1:], outputs[1:], strict=True):
        precomputed[sibling] = x, output
    return outputs[0]


class _LoRALinears(torch.autograd.Function):
    """x W^T + bias + scale * x A^T B^T for several layers. `factors` has every A, and then every B.

    Each pass reads W from the frozen `bases`, so that a dequantised one is not kept.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: float, bases: list[Any], *factors: Tensor) -> tuple[Tensor, ...]:
        layer_count = len(bases)
        a_factors, b_factors = factors[:layer_count], factors[layer_count:]
        joined_a = torch.cat(a_factors) if layer_count > 1 else a_factors[0]
        joined_xa = x.flatten(0, -2) @ joined_a.T  # x A^T of all layers, (T, layer_count * rank)
        # F.linear may return a view, and autograd forbids in-place changes to a view from a custom Function.
        # After `detach`, autograd no longer counts the output as a view.
        outputs = [F.linear(x, base.weight, base.bias).detach() for base in bases]
        for output, xa, b in zip(outputs, joined_xa.chunk(layer_count, 1), b_factors, strict=True):
            output.view(len(joined_xa), -1).addmm_(xa, b.T, alpha=scale)
        ctx.save_for_backward(x, joined_xa, joined_a, *b_factors)
        ctx.bases = bases
        ctx.scale = scale
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *doutputs: Tensor) -> tuple[Tensor | None, ...]:
        layer_count = len(doutputs)
        x, joined_xa, joined_a, *b_factors = ctx.saved_tensors
        tokens, joined_rank = joined_xa.shape
        dys = [doutput.reshape(tokens, -1) for doutput in doutputs]

        joined_dxa = joined_xa.new_empty(joined_rank, tokens)  # transposed, so that each layer's part is contiguous
        db_factors = [torch.empty_like(b) for b in b_factors]
        xas, dxas = joined_xa.chunk(layer_count, 1), joined_dxa.chunk(layer_count)
        for dy, b, xa, dxa, db in zip(dys, b_factors, xas, dxas, db_factors, strict=True):
            # With beta=0, addmm_ overwrites the uninitialised tensor.
            dxa.addmm_(b.T, dy.T, beta=0, alpha=ctx.scale)
            db.addmm_(dy.T, xa, beta=0, alpha=ctx.scale)
        da_factors = (joined_dxa @ x.flatten(0, -2)).chunk(layer_count)

        dx = None
        if ctx.needs_input_grad[0]:
            dx = joined_dxa.T @ joined_a
            for dy, base in zip(dys, ctx.bases, strict=True):
                dx.addmm_(dy, base.weight)
            dx = dx.view(x.shape)
        return dx, None, None, *da_factors, *db_factors
