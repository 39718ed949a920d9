"""Matmuls in which no row's rounding depends on the other rows. torch picks a kernel by the number of rows."""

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
from common.kernels.nf4 import NF4Linear
from common.private import of_torch

_TILE_ROWS = 16
_ROWS_ARGUMENT = {F.linear: 0, torch.mm: 0, torch.addmm: 1}  # for each matmul, the position of its left operand


class Tiles(TorchFunctionMode):
    """A mode in which every matmul has the same number of rows. It costs too much Python to wrap a whole model."""

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = {name: value for name, value in (kwargs or {}).items() if value is not None}
        if of_torch.is_grouped_mm(function) and kwargs.keys() == {"offs"}:
            return _tiled_grouped_mm(args[0], args[1], kwargs["offs"])
        position = _ROWS_ARGUMENT.get(function)
        adds_a_matrix = function is torch.addmm and not kwargs and args[0].dim() > 1  # which would need tiling too
        if position is None or kwargs or adds_a_matrix:
            return function(*args, **kwargs)
        return _tiled(args[position], lambda tile: function(*args[:position], tile, *args[position + 1 :]))


def _tiled(x: Tensor, multiply: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies `multiply` to the rows of x, one tile at a time. The last tile is padded with zeros."""
    rows = x.flatten(0, -2)
    tiles = F.pad(rows, (0, 0, 0, -len(rows) % _TILE_ROWS)).split(_TILE_ROWS)
    return torch.cat([multiply(tile) for tile in tiles])[: len(rows)].view(*x.shape[:-1], -1)


def _tiled_grouped_mm(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Multiplies each expert's rows of x, which stop at its entry in `ends`, by that expert's weight."""
    parts = []
    for weight, (start, end) in zip(weights, pairwise([0, *ends.tolist()]), strict=True):
        if end > start:
            parts.append(_tiled(x[start:end], functools.partial(torch.matmul, other=weight)))
    return torch.cat(parts)


def layers_with_matrices(model: nn.Module) -> list[nn.Module]:
    """Returns the layers that multiply by a matrix of their own."""
    layers = (layer for layer in model.modules() if not isinstance(layer, nn.Embedding))
    return [layer for layer in layers if any(weight.dim() > 1 for weight in layer.parameters(recurse=False))]


@contextmanager
def row_by_row(layers: list[nn.Module]) -> Iterator[None]:
    """Gives `layers` these matmuls only inside the block, so that the sampler's check compares them with torch's."""
    original_forwards = {layer: layer.forward for layer in layers}
    for layer, forward in original_forwards.items():
        _set_forward(layer, functools.partial(_forward, layer, forward))
    try:
        yield
    finally:
        for layer, forward in original_forwards.items():
            _set_forward(layer, forward)


def _set_forward(layer: nn.Module, forward: Callable[..., Any]) -> None:
    object.__setattr__(layer, "forward", forward)  # nn.Module's setattr is slow, and this runs while decoding


def _forward(layer: nn.Module, original_forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if type(layer) is nn.Linear or type(layer) is NF4Linear:
        y = cpu.thin_linear(args[0], layer.weight, layer.bias, wide=False)
        if y is not None:
            return y
    with Tiles():
        return original_forward(*args, **kwargs)
