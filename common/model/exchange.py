"""Differentiable collectives, by which ranks trade tokens."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.back, result = (received, sent, group), rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(grad, *ctx.back), None, None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Sum.apply(grad, ctx.group), None


def trade(rows: Tensor, group: Any, sent: list[int] | None = None, received: list[int] | None = None) -> Tensor:
    """Send each rank its run of `rows`, and get one from each. By default all runs are equally long."""
    equal = [len(rows) // group.size()] * group.size()
    return _AllToAll.apply(rows, sent or equal, received or equal, group)


def summed(values: Tensor, group: Any) -> Tensor:
    """Over the ranks. So is its gradient: any of them may use the result in a loss."""
    return _Sum.apply(values, group)
