"""Reads one tensor of a module from the model's files, a few rows at a time, with any adapters added."""

import math
from collections.abc import Iterator

import torch
import xxhash
from torch import Tensor

from common import distributed
from common.kernels import nf4
from common.messages import require
from common.model.lora import added_tokens
from common.model.lora.lora import Rounding
from common.model.lora.peft_files import total_change
from common.model.weights.keymap import KeyMap, Origin
from common.model.weights.tensorfile import as_slices

_CHUNK_ELEMENTS = 2**22
_MXFP4_BLOCK = 32  # inputs that share one scale


def chunks(shape: tuple[int, ...], rows: range, one_row: bool = False) -> Iterator[range]:
    """Splits `rows` of a tensor of this `shape` into pieces that fit a small buffer, or into single rows."""
    row_elements = max(1, math.prod(shape[1:]))
    step = 1 if one_row else max(1, _CHUNK_ELEMENTS // row_elements)
    return (rows[start : start + step] for start in range(0, len(rows), step))


def has_non_finite(values: Tensor) -> bool:
    """Tests the sum, which any NaN or infinity makes non-finite, so that no mask has to be allocated."""
    return values.is_floating_point() and not values.sum(dtype=torch.float32).isfinite()


def fill_shard(keymap: KeyMap, name: str, tensor: Tensor, seed: int, rounding: Rounding) -> bool:
    """Fills this rank's shard of one tensor, and returns whether all of its values are finite."""
    _check_shape(keymap, name, tensor)
    _check_dtype(keymap, name, tensor)
    origin = keymap.origins[name]
    shard = torch.atleast_1d(distributed.local(tensor))
    shard_rows, *other_ranges = distributed.owned(tensor)
    is_finite = True
    for rows in chunks(tensor.shape, shard_rows, one_row=origin.kind == "stacked"):
        if name in keymap.by_token:
            values = added_tokens.read_rows(keymap.stored[origin.keys[0]], rows, keymap.source.new_ids)
        else:
            values = _read(keymap, name, tensor.shape, [rows, *other_ranges], seed)
        for replacement in keymap.token_rows.get(name, ()):  # single tokens' rows, from the source's adapters
            in_replacement, in_rows = added_tokens.locate(replacement.ids, rows)
            values = values.float()
            values[in_rows] = replacement.values.read()[in_replacement].float()
        if name in keymap.deltas:
            change = total_change(keymap.deltas[name], rows)
            values = values + change if tensor.dtype == torch.float32 else rounding.add(values, change)
        target = shard[rows.start - shard_rows.start : rows.stop - shard_rows.start]
        target.copy_(values)
        if has_non_finite(target):
            is_finite = False
    return is_finite


def fill_quantised(keymap: KeyMap, name: str, layer: nf4.NF4Linear, rounding: Rounding) -> bool:
    """As `fill_shard`, for the blocks that this rank has of the quantised weight `name`."""
    weight = keymap.tensors[name]
    _check_shape(keymap, name, weight)
    _check_dtype(keymap, name, weight)
    device = distributed.device()
    (shard_blocks,) = distributed.owned(layer.scales)
    is_finite = True
    for blocks in chunks((len(layer.scales), nf4.BLOCK), shard_blocks):
        elements = range(blocks.start * nf4.BLOCK, min(blocks.stop * nf4.BLOCK, weight.numel()))
        values = _read_flattened(keymap, name, weight.shape, elements).to(device, weight.dtype)
        codes, scales = nf4.quantise(values)
        in_shard = slice(blocks.start - shard_blocks.start, blocks.stop - shard_blocks.start)
        distributed.local(layer.codes)[in_shard].copy_(codes)
        distributed.local(layer.scales)[in_shard].copy_(scales)
        if has_non_finite(values):
            is_finite = False

    if deltas := keymap.deltas.get(name):
        layer.starting_a = torch.cat([delta.a.read().float() for delta in deltas]).to(device, weight.dtype)
        layer.starting_b = torch.cat([delta.scale * delta.b.read().float() for delta in deltas], 1).to(layer.starting_a)
        sample = next(chunks(weight.shape, range(layer.out_features)))  # of rows, to measure what rounding loses
        change = total_change(deltas, sample)
        rounding.add(_read(keymap, name, weight.shape, [sample, range(layer.in_features)], seed=0), change)
    return is_finite


def _read_flattened(keymap: KeyMap, name: str, shape: torch.Size, elements: range) -> Tensor:
    """Returns `elements` of the flattened matrix `name`, from the whole rows that hold them."""
    width = shape[1]
    rows = range(elements.start // width, math.ceil(elements.stop / width))
    values = _read(keymap, name, shape, [rows, range(width)], seed=0)
    return values.flatten().narrow(0, elements.start % width, len(elements))


def _read(keymap: KeyMap, name: str, shape: torch.Size, box: list[range], seed: int) -> Tensor:
    """Returns a part of the module's tensor `name`. `box` has a range for each of its dimensions."""
    origin = keymap.origins[name]
    if origin.kind == "same":
        return keymap.stored[origin.keys[0]].read(*box)
    if origin.kind == "stacked":
        return _read_expert(keymap, origin, box)
    if origin.kind == "mxfp4":
        return _read_mxfp4(keymap, origin, box)
    if origin.kind == "converted":
        return keymap.convert(origin.first_target)[name][as_slices(*box)]
    return _initial_values(name, shape, seed)[as_slices(*box)]  # the kind is "new"


def _read_expert(keymap: KeyMap, origin: Origin, box: list[range]) -> Tensor:
    """Reads the one expert in `box`. Its matrix is its stored parts one below another, such as gate and then up."""
    experts, rows, *other_ranges = box
    pieces = []
    rows_before_part = 0
    for keys in origin.parts.values():
        stored = keymap.stored[keys[experts.start]]
        part_rows = range(max(0, rows.start - rows_before_part), min(stored.shape[0], rows.stop - rows_before_part))
        if part_rows:
            pieces.append(stored.read(part_rows, *other_ranges))
        rows_before_part += stored.shape[0]
    return torch.cat(pieces)[None]


def _read_mxfp4(keymap: KeyMap, origin: Origin, box: list[range]) -> Tensor:
    """Dequantises `box` of a tensor (experts, inputs, outputs), stored as (experts, outputs, blocks of inputs)."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts, inputs, outputs = box
    block_range = range(inputs.start // _MXFP4_BLOCK, math.ceil(inputs.stop / _MXFP4_BLOCK))
    # Sorting puts the key that ends in "_blocks" before the one that ends in "_scales".
    blocks_and_scales = [keymap.stored[key].read(experts, outputs, block_range) for key in sorted(origin.keys)]
    values = convert_moe_packed_tensors(*blocks_and_scales)
    return values.narrow(1, inputs.start % _MXFP4_BLOCK, len(inputs))  # whole blocks were read, so trim to `inputs`


def _initial_values(name: str, shape: torch.Size, seed: int) -> Tensor:
    """Draws a new adapter or score head whole from (seed, name), so the number of ranks plays no part."""
    generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(f"{seed} {name}".encode()))
    if ".lora_B." in name or name.endswith(added_tokens.ROWS):
        return torch.zeros(shape)
    if ".lora_A." in name:  # uniform within 1 / sqrt(inputs) of 0, as in peft
        return (2 * torch.rand(shape, generator=generator) - 1) / math.sqrt(shape[-1])
    # The score head. Final hidden states can have a norm in the hundreds, so its weights are drawn very small, with a
    # standard deviation of 1 / (inputs + 1). Scores then start near 0, and the loss near ln 2.
    return torch.randn(shape, generator=generator) / (shape[1] + 1)


def _check_shape(keymap: KeyMap, name: str, tensor: Tensor) -> None:
    origin = keymap.origins[name]
    if origin.kind == "same":
        stored_shape = keymap.stored[origin.keys[0]].shape
        if name in keymap.by_token:  # --add-tokens may add rows
            stored_shape = (max(stored_shape[0], keymap.source.new_ids.stop), *stored_shape[1:])
    elif origin.kind == "stacked":
        expert_count = min(len(keys) for keys in origin.parts.values())
        part_shapes = [keymap.stored[keys[0]].shape for keys in origin.parts.values() if keys]
        stored_shape = (expert_count, sum(shape[0] for shape in part_shapes), *part_shapes[0][1:])
    else:
        return
    require(
        stored_shape == tuple(tensor.shape),
        f"{name} is {stored_shape} in the files of {keymap.source.name}, but its config.json makes it "
        f"{tuple(tensor.shape)}. Restore the config that belongs to these weights.",
    )


def _check_dtype(keymap: KeyMap, name: str, tensor: Tensor) -> None:
    origin = keymap.origins[name]
    if origin.kind == "mxfp4" or not isinstance(tensor, torch.nn.Parameter) or not tensor.is_floating_point():
        return
    for key in origin.keys:
        dtype = keymap.stored[key].dtype
        require(
            dtype.is_floating_point and dtype.itemsize > 1,  # a float of one byte is fp8
            f"{key} of {keymap.source.name} is stored as {dtype}, so the model is quantised. Use its bf16 release.",
        )
