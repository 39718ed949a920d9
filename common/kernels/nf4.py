"""Frozen linear layers in NF4, the 4-bit format of QLoRA (arXiv:2305.14314). bitsandbytes does the conversions.

A flattened weight is cut into *blocks* of 64 values. A block has a *scale*, its largest magnitude, and for each value
a 4-bit *code*, which picks one of 16 levels between -1 and 1. Blocks are independent, so ranks may divide them.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.kernels import matmul

BLOCK = 64


def quantise(values: Tensor) -> tuple[Tensor, Tensor]:
    """The codes (blocks, 32), two to a byte, and the scales (blocks,) of flat `values`. Zeros fill the last block.

    A scale is the magnitude of one of the values, so their type holds it exactly.
    """
    from bitsandbytes.functional import quantize_4bit

    blocks = F.pad(values, (0, -len(values) % BLOCK)).view(-1, BLOCK)
    codes, state = quantize_4bit(blocks, blocksize=BLOCK, quant_type="nf4", compress_statistics=False)
    return codes.view(-1, BLOCK // 2), state.absmax.to(values.dtype)


def dequantise(codes: Tensor, scales: Tensor) -> Tensor:
    """(blocks, 64), in the type of the scales."""
    from bitsandbytes.functional import QuantState, dequantize_4bit

    shape = torch.Size([len(codes), BLOCK])
    state = QuantState(scales.float(), shape, blocksize=BLOCK, quant_type="nf4", dtype=scales.dtype)
    return dequantize_4bit(codes.view(-1, 1), state)


class NF4Linear(nn.Module):
    """Takes the place of a frozen `linear` that has no weights yet. Its codes and scales are plain parameters."""

    # The factors of any adapter that the model starts from. Added before quantising, it would be rounded away.
    starting_a: Tensor | None  # (rank, inputs)
    starting_b: Tensor | None  # (outputs, rank), with the adapter's scale

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.in_features = linear.in_features
        self.out_features = linear.out_features
        blocks = math.ceil(linear.weight.numel() / BLOCK)
        self.codes = nn.Parameter(linear.weight.new_empty(blocks, BLOCK // 2, dtype=torch.uint8), requires_grad=False)
        self.scales = nn.Parameter(linear.weight.new_empty(blocks), requires_grad=False)
        self.bias = linear.bias
        self.register_buffer("starting_a", None, persistent=False)
        self.register_buffer("starting_b", None, persistent=False)

    @property
    def weight(self) -> Tensor:
        """The weight is dequantised each time that it is read."""
        return self.weight_from(self.codes, self.scales)

    def weight_from(self, codes: Tensor, scales: Tensor) -> Tensor:
        """(outputs, inputs), from the whole of this layer's codes and scales."""
        values = dequantise(codes, scales).flatten()[: self.out_features * self.in_features]
        weight = values.view(self.out_features, self.in_features)
        if self.starting_a is not None and self.starting_b is not None:
            matmul.addmm(weight, self.starting_b, self.starting_a, out=weight)
        return weight

    def forward(self, x: Tensor) -> Tensor:
        return _Linear.apply(x, self)


class _Linear(torch.autograd.Function):
    """The backward pass dequantises the weight again. Autograd would keep every layer's, which is the whole model."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: NF4Linear) -> Tensor:
        ctx.layer = layer
        y = matmul.addmm(layer.bias, x.reshape(-1, layer.in_features), layer.weight.T)
        return y.view(*x.shape[:-1], -1).detach()  # so that autograd takes it for no view, which may not change

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        dx = matmul.mm(dy.reshape(-1, ctx.layer.out_features), ctx.layer.weight)
        return dx.view(*dy.shape[:-1], -1), None
