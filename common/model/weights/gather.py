"""Gathers a sharded model under its original keys, with any adapter merged in, a few rows at a time.

Gathering is a collective: every rank must make the same calls, and consume each iterator to the same point.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from common import distributed
from common.kernels.nf4 import NF4Linear
from common.model.lora import added_tokens
from common.model.lora.peft_files import Delta, total_change
from common.model.model import Model
from common.model.weights.keymap import KeyMap, Origin, module_tensors
from common.model.weights.load import keymap_of
from common.model.weights.read import chunks
from common.model.weights.tensorfile import Shapes, Stored, as_slices
from common.private import of_transformers

RowChunks = Iterator[tuple[range, Tensor]]
"""The rows of one tensor in order: each chunk's range of rows, and its values."""
StoredChunks = Iterator[tuple[str, int, Tensor]]
"""Chunks that cover the stored tensors one after another: each chunk's key, its first row, and its values."""


def whole_tensors(model: Model) -> Iterator[tuple[str, Tensor]]:
    """Yields what `export_weights` would write, one stored tensor at a time. Every rank must take them all."""
    shapes, stored_chunks, tower, _ = as_stored(model, model.dtype)
    for key, chunks_of_key in groupby(stored_chunks, lambda chunk: chunk[0]):
        dtype, shape = shapes[key]
        yield key, torch.cat([values.to(dtype) for _, _, values in chunks_of_key]).view(shape)
    if distributed.rank() == 0:  # the only rank that sends, and reading takes no collective
        for key, stored in tower.items():
            dtype, _ = shapes[key]
            yield key, stored.read().to(distributed.device(), dtype)


class _Adapted(NamedTuple):
    """A stored weight, with the source's adapters added."""

    stored: Stored
    deltas: list[Delta]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    def read(self, rows: range | None = None) -> Tensor:
        rows = rows or range(self.shape[0])
        return self.stored.read(rows) + total_change(self.deltas, rows)


Copied = dict[str, Stored | _Adapted]
"""By key, tensors that the module does not hold. Whoever writes one reads it from the source's files."""


class AsStored(NamedTuple):
    """A model in the layout of its source's files."""

    shapes: Shapes  # of the chunks and the tower
    chunks: StoredChunks
    tower: Copied
    unused: dict[str, Stored]  # such as the tensors for multi-token prediction


def as_stored(model: Model, dtype: torch.dtype) -> AsStored:
    keymap = keymap_of(model)
    tensors = module_tensors(model.hf)
    # Only the rules that matched the source's keys may be reverted.
    of_transformers.set_weight_conversions(model.hf, [rule for rule in keymap.rules if rule.was_used()])
    shapes = _stored_shapes(model, keymap, keymap.tensors, dtype)
    tower: Copied = {}
    for name in keymap.origins.keys() - tensors.keys():
        for key in keymap.origins[name].keys:
            stored = keymap.stored[key]
            tower[key] = _Adapted(stored, keymap.deltas[name]) if name in keymap.deltas else stored
    unused = {key: keymap.stored[key] for key in keymap.passed_through if key not in shapes}
    return AsStored(shapes, _stored_chunks(model, keymap, tensors), dict(sorted(tower.items())), unused)


# Gathering one tensor


def gathered(tensor: Tensor) -> Tensor:
    """Returns the whole tensor on every rank."""
    return torch.cat([values for _, values in gathered_rows(tensor)]).view(tensor.shape)


def gathered_rows(tensor: Tensor, one_row: bool = False) -> RowChunks:
    """Yields a tensor's rows on every rank. Each rank copies its part of a chunk into zeros, and those are summed."""
    shard = torch.atleast_1d(distributed.local(tensor))
    shard_rows, *other_ranges = distributed.owned(tensor)
    mesh: Any = getattr(tensor, "device_mesh", None)
    # One process group for each axis of the mesh along which the tensor is sharded.
    groups = [mesh.get_group(axis) for axis, _ in distributed.cuts(tensor) if mesh.size(axis) > 1]
    row_count = tensor.shape[0] if tensor.dim() else 1
    for rows in chunks(tensor.shape, range(row_count), one_row):
        values = shard.new_zeros(len(rows), *tensor.shape[1:])
        overlap = range(max(rows.start, shard_rows.start), min(rows.stop, shard_rows.stop))
        if overlap:
            in_chunk = slice(overlap.start - rows.start, overlap.stop - rows.start)
            in_shard = slice(overlap.start - shard_rows.start, overlap.stop - shard_rows.start)
            values[(in_chunk, *as_slices(*other_ranges))] = shard[in_shard]
        for group in groups:
            dist.all_reduce(values, group=group)
        yield rows, values


def unmerged_rows(model: Model, name: str, tensors: dict[str, Tensor], one_row: bool = False) -> RowChunks:
    """As `gathered_rows`, for the tensor `name`. A quantised weight is dequantised, as in a forward pass."""
    is_quantised = tensors[name].is_meta  # which is how `module_tensors` lists such a weight
    if not is_quantised:
        yield from gathered_rows(tensors[name], one_row)
        return
    layer = model.hf.get_submodule(name.removesuffix(".weight"))
    quantised: NF4Linear = getattr(layer, "base_layer", layer)
    codes, scales = gathered(quantised.codes), gathered(quantised.scales)
    weight = quantised.weight_from(codes.to(distributed.device()), scales.to(distributed.device())).to(codes.device)
    for rows in chunks(weight.shape, range(len(weight))):
        yield rows, weight[rows.start : rows.stop]


# Merging adapters


def merged_rows(model: Model, name: str, tensors: dict[str, Tensor], one_row: bool = False) -> RowChunks:
    """Yields the rows of the tensor `name` on every rank, with any adapter of it added."""
    layer, _, parameter = name.rpartition(".")
    row_chunks = unmerged_rows(model, name, tensors, one_row)
    if f"{layer}.lora_A.{parameter}" in tensors:  # how layers/experts.py names a factor
        yield from _with_expert_adapters(model, layer, parameter, tensors, row_chunks)
    elif f"{layer}.lora_A.default.{parameter}" in tensors:  # how peft names one
        left, right = lora_factors(model, layer, tensors)
        for rows, values in row_chunks:
            yield rows, values + left[rows.start : rows.stop] @ right
    elif parameter == "weight" and f"{layer}.{added_tokens.ROWS}" in tensors:
        yield from _with_trained_rows(model, layer, tensors, row_chunks)
    else:
        yield from row_chunks


def lora_factors(model: Model, layer: str, tensors: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Returns two fp32 matrices whose product is what the adapter adds to a linear layer's weight."""
    adapted: Any = model.hf.get_submodule(layer)
    a = gathered(tensors[f"{layer}.lora_A.default.weight"]).float()
    b = gathered(tensors[f"{layer}.lora_B.default.weight"]).float()
    b = adapted.scaling["default"] * b
    return (a.T, b.T) if adapted.fan_in_fan_out else (b, a)


def _with_expert_adapters(
    model: Model, layer: str, parameter: str, tensors: dict[str, Tensor], row_chunks: RowChunks
) -> RowChunks:
    experts: Any = model.hf.get_submodule(layer).experts_wrapper
    a = gathered(tensors[f"{layer}.lora_A.{parameter}"]).float()
    b = gathered(tensors[f"{layer}.lora_B.{parameter}"]).float()
    for rows, values in row_chunks:
        index = slice(rows.start, rows.stop)
        yield rows, experts.adapted(values.float(), a[index], b[index], experts.scale)


def _with_trained_rows(model: Model, layer: str, tensors: dict[str, Tensor], row_chunks: RowChunks) -> RowChunks:
    adapter = gathered(tensors[f"{layer}.{added_tokens.ROWS}"])
    for rows, values in row_chunks:
        in_adapter, in_rows = added_tokens.locate(model.token_rows.ids, rows)
        if in_rows:
            values = values.float()
        for adapter_row, row in zip(in_adapter, in_rows, strict=True):
            values[row] += adapter[adapter_row]
        yield rows, values


# Going back to the layout of the source's files


def _stored_shapes(model: Model, keymap: KeyMap, tensors: dict[str, Tensor], parameter_dtype: torch.dtype) -> Shapes:
    shapes: Shapes = {}
    for name, origin in keymap.origins.items():
        tensor = tensors[name]
        dtype = parameter_dtype if isinstance(tensor, torch.nn.Parameter) else tensor.dtype
        if name in keymap.by_token:  # --add-tokens may have given it more rows than were stored
            shapes[origin.keys[0]] = dtype, tuple(tensor.shape)
        elif origin.kind in ("same", "stacked"):
            shapes |= {key: (dtype, keymap.stored[key].shape) for key in origin.keys}
        elif origin.kind == "converted":
            reverted = _revert_conversion(model, keymap, tensors, origin.first_target, shapes_only=True)
            shapes |= {key: (dtype, tuple(value.shape)) for key, value in reverted.items()}
        elif ".lora_" not in name:  # a new score head, or dequantised mxfp4, goes by its name in the module
            shapes[name] = dtype, tuple(tensor.shape)
    return shapes


def _stored_chunks(model: Model, keymap: KeyMap, tensors: dict[str, Tensor]) -> StoredChunks:
    for name, origin in keymap.origins.items():
        if name not in tensors:  # of the vision tower
            continue
        if origin.kind == "converted":
            if name == origin.first_target:  # revert each conversion once, for all the tensors that it made
                yield from _as_whole_chunks(_revert_conversion(model, keymap, tensors, name, shapes_only=False))
        elif origin.kind == "stacked":
            yield from _unstacked(keymap, origin, merged_rows(model, name, tensors, one_row=True))
        elif ".lora_" not in name:  # an adapter is merged into its weight, and has no key
            key = origin.keys[0] if origin.kind == "same" else name
            yield from ((key, rows.start, values) for rows, values in merged_rows(model, name, tensors))


def _as_whole_chunks(by_key: dict[str, Tensor]) -> StoredChunks:
    for key, values in by_key.items():
        yield key, 0, values


def _unstacked(keymap: KeyMap, origin: Origin, by_expert: RowChunks) -> StoredChunks:
    """Splits each expert into the stored tensors that it was joined from."""
    for rows, values in by_expert:
        expert = rows.start  # each chunk is one row, which is one expert
        keys = [keys_of_part[expert] for keys_of_part in origin.parts.values()]
        pieces = values[0].split([keymap.stored[key].shape[0] for key in keys])
        for key, piece in zip(keys, pieces, strict=True):
            yield key, 0, piece


def _revert_conversion(
    model: Model, keymap: KeyMap, tensors: dict[str, Tensor], first_target: str, shapes_only: bool
) -> dict[str, Tensor]:
    """Returns, by key, the whole stored tensors that one of transformers' conversions starts from."""
    from transformers.core_model_loading import revert_weight_conversion

    names = [name for name, origin in keymap.origins.items() if origin.first_target == first_target]
    if shapes_only:
        targets = {name: torch.empty(tensors[name].shape, device="meta") for name in names}
    else:
        targets = {name: torch.cat([values for _, values in merged_rows(model, name, tensors)]) for name in names}
    return revert_weight_conversion(model.hf, targets)
