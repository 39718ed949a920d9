"""The forward and backward pass of LoRA's linear layers, in few enough operations that the host keeps ahead of a GPU.

Scaling and adding happen inside the matmuls, and projections of the same input share those with their A matrices.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.model.lora import adapted_layers

_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))  # in the order in which models call them


class _Adapted(torch.autograd.Function):
    """x W^T + bias + scale * x A^T B^T for each layer. `tensors` has their W, then their bias, then A, then B."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: float, *tensors: Tensor) -> tuple[Tensor, ...]:
        count = len(tensors) // 4
        weights, biases, a, b = (tensors[at : at + count] for at in range(0, len(tensors), count))
        joined_a = torch.cat(a) if count > 1 else a[0]
        low = x.flatten(0, -2) @ joined_a.T  # (T, count * rank)
        outputs = [F.linear(x, weight, bias).detach() for weight, bias in zip(weights, biases, strict=True)]
        for output, own_low, own_b in zip(outputs, low.chunk(count, 1), b, strict=True):
            output.view(len(low), -1).addmm_(own_low, own_b.T, alpha=scale)
        ctx.save_for_backward(x, low, joined_a, *weights, *b)
        ctx.scale = scale
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, low, joined_a, *rest), count = ctx.saved_tensors, len(gradients)
        dys, weights, b = [dy.reshape(len(low), -1) for dy in gradients], rest[:count], rest[count:]
        dlow, db = low.new_empty(low.shape[::-1]), list(map(torch.empty_like, b))  # transposed, so its parts are whole
        for dy, own_b, own_low, own_dlow, own_db in zip(
            dys, b, low.chunk(count, 1), dlow.chunk(count), db, strict=True
        ):
            own_dlow.addmm_(own_b.T, dy.T, beta=0, alpha=ctx.scale)
            own_db.addmm_(dy.T, own_low, beta=0, alpha=ctx.scale)
        da, dx = (dlow @ x.flatten(0, -2)).chunk(count), None
        if ctx.needs_input_grad[0]:
            dx = dlow.T @ joined_a
            for dy, weight in zip(dys, weights, strict=True):
                dx.addmm_(dy, weight)
        return dx if dx is None else dx.view(x.shape), None, *[None] * (2 * count), *da, *db


def _forward(layers: list[Any], waiting: dict[nn.Module, tuple[Tensor, Tensor]], x: Tensor) -> Tensor:
    """Of the first layer. The others' outputs wait for their calls, which bring the same input."""
    layer, (given, output) = layers[0], waiting.pop(layers[0], (None, x))
    if given is x:
        return output
    bases = [each.base_layer for each in layers]
    is_frozen = not any(p.requires_grad for base in bases for p in (base.weight, base.bias) if p is not None)
    if layer.disable_adapters or not is_frozen or (x.is_cpu and torch.is_inference_mode_enabled()):
        return type(layer).forward(layer, x)  # a CPU's sampler has matmuls of its own
    factors = [each.lora_A["default"].weight for each in layers] + [each.lora_B["default"].weight for each in layers]
    tensors = *(base.weight for base in bases), *(base.bias for base in bases), *factors
    output, *others = _Adapted.apply(x, layer.scaling["default"], *tensors)
    waiting.update({other: (x, own) for other, own in zip(layers[1:], others, strict=True)})
    return output


def find_adapters(model: nn.Module) -> dict[nn.Module, tuple[str, Callable[..., Any]]]:
    """A name and a forward for each adapted linear layer, in the form that `fused.find_fused` gives."""
    adapted = {layer for layer in adapted_layers(model).values() if type(layer.base_layer) is nn.Linear}
    leading = {layer: [layer] for layer in adapted}
    for module in model.modules():
        for layers in ([getattr(module, name, None) for name in names] for names in _SAME_INPUT):
            if adapted.issuperset(layers):
                leading[layers[0]] = layers
    waiting: dict[nn.Module, tuple[Tensor, Tensor]] = {}
    return {layer: ("lora", functools.partial(_forward, layers, waiting)) for layer, layers in leading.items()}
