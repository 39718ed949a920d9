"""Matmuls in which no row's rounding depends on the others. torch's own picks its kernel by the number of rows."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from common.kernels import cpu
from common.private import of_torch

_ROWS = 16


class Tiles(TorchFunctionMode):
    """Inside, every matmul has the same number of rows. It costs too much in Python to go around a whole model."""

    def __torch_function__(self, function: Any, types: Any, given: tuple[Any, ...] = (), named: Any = None) -> Any:
        named = {name: value for name, value in (named or {}).items() if value is not None}
        if of_torch.is_grouped_mm(function) and named.keys() == {"offs"}:
            bounds = zip(given[1], pairwise([0, *named["offs"].tolist()]), strict=True)
            parts = [_tiled(given[0][a:b], lambda x, w=weight: x @ w) for weight, (a, b) in bounds if b > a]  # type: ignore[misc]
            return torch.cat(parts)
        at = {F.linear: 0, torch.mm: 0, torch.addmm: 1}.get(function)
        if at is None or named or (at and given[0].dim() > 1):
            return function(*given, **named)
        return _tiled(given[at], lambda x: function(*given[:at], x, *given[at + 1 :]))


def _tiled(x: Tensor, multiply: Callable[[Tensor], Tensor]) -> Tensor:
    rows = x.flatten(0, -2)
    tiles = F.pad(rows, (0, 0, 0, -len(rows) % _ROWS)).split(_ROWS)
    return torch.cat([multiply(tile) for tile in tiles])[: len(rows)].view(*x.shape[:-1], -1)


def with_matrices(model: nn.Module) -> list[nn.Module]:
    layers = (layer for layer in model.modules() if not isinstance(layer, nn.Embedding))
    return [layer for layer in layers if any(weight.dim() > 1 for weight in layer.parameters(recurse=False))]


@contextmanager
def row_by_row(layers: list[nn.Module]) -> Iterator[None]:
    """Within this block alone, so that the sampler's check compares these matmuls with torch's."""
    usual = {layer: layer.forward for layer in layers}
    for layer, forward in usual.items():
        vars(layer)["forward"] = functools.partial(_forward, layer, forward)
    try:
        yield
    finally:
        for layer, forward in usual.items():
            vars(layer)["forward"] = forward


def _forward(layer: nn.Module, usual: Callable[..., Any], *given: Any, **named: Any) -> Any:
    if type(layer) is nn.Linear and (y := cpu.thin_linear(given[0], layer.weight, layer.bias, wide=False)) is not None:
        return y
    with Tiles():
        return usual(*given, **named)
