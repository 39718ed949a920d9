"""Differentiable collectives, by which ranks trade tokens."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.sent, ctx.received, ctx.group = sent, received, group
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Each row's gradient goes back to the rank that sent the row."""
        return _AllToAll.apply(grad, ctx.received, ctx.sent, ctx.group), None, None, None


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _AllReduce.apply(grad, ctx.group), None


def all_to_all(rows: Tensor, group: Any, sent: list[int] | None = None, received: list[int] | None = None) -> Tensor:
    """All-to-all: send each rank its consecutive block of `rows`, and get a block from each rank.

    `sent` and `received` are the numbers of rows in the blocks, by rank. By default all blocks are equally long.
    """
    equal_sizes = [len(rows) // group.size()] * group.size()
    return _AllToAll.apply(rows, sent or equal_sizes, received or equal_sizes, group)


def all_reduce(values: Tensor, group: Any) -> Tensor:
    """The sum over the group's ranks. Its gradient is summed too, since any rank may use the result in a loss."""
    return _AllReduce.apply(values, group)
