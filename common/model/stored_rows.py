"""Gathers a sharded model under its original key names, with any adapter merged in, a few rows at a time."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from common import distributed
from common.model import tokens
from common.model.keymap import KeyMap, module_tensors
from common.model.model import Model
from common.model.tensorfile import Stored
from common.model.weights import chunks
from common.private import of_transformers

Shapes = dict[str, tuple[torch.dtype, tuple[int, ...]]]


def whole_tensors(model: Model) -> Iterator[tuple[str, Tensor]]:
    """What `export_weights` would write, one stored tensor at a time. Every rank must take them all."""
    shapes, rows, _ = as_stored(model, model.dtype)
    for key, parts in groupby(rows, lambda part: part[0]):
        yield key, torch.cat([values.to(shapes[key][0]) for *_, values in parts]).view(shapes[key][1])


def as_stored(model: Model, dtype: torch.dtype) -> tuple[Shapes, Iterator[tuple[str, int, Tensor]], list[Stored]]:
    """The last are stored tensors that training does not use, such as those for multi-token prediction."""
    keys, tensors = KeyMap(model), module_tensors(model)
    of_transformers.set_weight_conversions(model.hf, [rule for rule in keys.rules if rule.was_used()])
    shapes, rows = _stored_shapes(model, keys, tensors, dtype), _stored_rows(model, keys, tensors)
    return shapes, rows, [keys.stored[key] for key in keys.passed_through if key not in shapes]


def gathered(tensor: Tensor) -> Tensor:
    return torch.cat([values for _, values in gathered_rows(tensor)]).view(tensor.shape)


def gathered_rows(tensor: Tensor, one_row: bool = False) -> Iterator[tuple[range, Tensor]]:
    """A tensor's rows in order, on every rank. Each rank puts what it owns of them into zeros, and those are summed."""
    shard, (mine, *rest) = torch.atleast_1d(distributed.local(tensor)), distributed.owned(tensor)
    mesh: Any = getattr(tensor, "device_mesh", None)
    groups = [mesh.get_group(axis) for axis, _ in distributed.cuts(tensor) if mesh.size(axis) > 1]
    for rows in chunks(tensor, range(tensor.shape[0] if tensor.dim() else 1), one_row):
        values = shard.new_zeros(len(rows), *tensor.shape[1:])
        if both := range(max(rows.start, mine.start), min(rows.stop, mine.stop)):
            place = slice(both.start - rows.start, both.stop - rows.start), *(slice(r.start, r.stop) for r in rest)
            values[place] = shard[both.start - mine.start : both.stop - mine.start]
        for group in groups:
            dist.all_reduce(values, group=group)
        yield rows, values


def _reverted(
    model: Model, keys: KeyMap, tensors: dict[str, Tensor], first_target: str, meta: bool
) -> dict[str, Tensor]:
    from transformers.core_model_loading import revert_weight_conversion

    names = [name for name, origin in keys.origins.items() if origin.first_target == first_target]
    if meta:
        return revert_weight_conversion(
            model.hf, {name: torch.empty(tensors[name].shape, device="meta") for name in names}
        )
    wholes = {name: torch.cat([values for _, values in merged_rows(model, name, tensors)]) for name in names}
    return revert_weight_conversion(model.hf, wholes)


def _stored_shapes(model: Model, keys: KeyMap, tensors: dict[str, Tensor], precision: torch.dtype) -> Shapes:
    shapes: Shapes = {}
    for name, origin in keys.origins.items():
        dtype = precision if isinstance(tensors[name], torch.nn.Parameter) else tensors[name].dtype
        if name in keys.by_token:
            shapes[origin.keys[0]] = dtype, tuple(tensors[name].shape)
        elif origin.kind in ("same", "stacked"):
            shapes |= {key: (dtype, keys.stored[key].shape) for key in origin.keys}
        elif origin.kind == "converted":
            reverted = _reverted(model, keys, tensors, origin.first_target, meta=True)
            shapes |= {key: (dtype, tuple(value.shape)) for key, value in reverted.items()}
        elif ".lora_" not in name:
            shapes[name] = dtype, tuple(tensors[name].shape)
    return shapes


def _stored_rows(model: Model, keys: KeyMap, tensors: dict[str, Tensor]) -> Iterator[tuple[str, int, Tensor]]:
    """(key, first row, values) until every stored tensor is covered."""
    for name, origin in keys.origins.items():
        if origin.kind == "converted":
            if name == origin.first_target:
                yield from ((key, 0, value) for key, value in _reverted(model, keys, tensors, name, meta=False).items())
        elif origin.kind == "stacked":
            for rows, values in merged_rows(model, name, tensors, one_row=True):
                parts = [part[rows.start] for part in origin.parts.values()]
                pieces = values[0].split([keys.stored[key].shape[0] for key in parts])
                yield from ((key, 0, piece) for key, piece in zip(parts, pieces, strict=True))
        elif ".lora_" not in name:
            key = origin.keys[0] if origin.kind == "same" else name
            yield from ((key, rows.start, values) for rows, values in merged_rows(model, name, tensors))


def merged_rows(
    model: Model, name: str, tensors: dict[str, Tensor], one_row: bool = False
) -> Iterator[tuple[range, Tensor]]:
    (layer, _, key), parts = name.rpartition("."), gathered_rows(tensors[name], one_row)
    if f"{layer}.lora_A.{key}" in tensors:
        experts: Any = model.hf.get_submodule(layer).stand_in
        a, b = (gathered(tensors[f"{layer}.lora_{side}.{key}"]).float() for side in "AB")
        for rows, values in parts:
            own = slice(rows.start, rows.stop)
            yield rows, experts.adapted(values.float(), a[own], b[own], experts.scale)
    elif f"{layer}.lora_A.default.{key}" in tensors:
        left, right = factors(model, layer, tensors)
        for rows, values in parts:
            yield rows, values + left[rows.start : rows.stop] @ right
    elif key == "weight" and f"{layer}.{tokens.ROWS}" in tensors:
        added, ids = gathered(tensors[f"{layer}.{tokens.ROWS}"]), model.source.new_ids
        for rows, values in parts:
            if new := range(max(rows.start, ids.start), min(rows.stop, ids.stop)):
                values = values.float()
                values[new.start - rows.start : new.stop - rows.start] += added[new.start - ids.start :][: len(new)]
            yield rows, values
    else:
        yield from parts


def factors(model: Model, layer: str, tensors: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Their product is what the adapter adds to the layer's weight."""
    adapted: Any = model.hf.get_submodule(layer)
    a, b = (gathered(tensors[f"{layer}.lora_{side}.default.weight"]).float() for side in "AB")
    b = adapted.scaling["default"] * b
    return (a.T, b.T) if adapted.fan_in_fan_out else (b, a)
