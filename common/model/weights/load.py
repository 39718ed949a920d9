"""Fills a model from safetensors files. Each rank reads only the rows of its shards, a few at a time."""

import gc
import math
from collections.abc import Iterator

import torch
import xxhash
from torch import Tensor

from common import distributed, memory
from common.distributed import machine
from common.messages import Stop, require, say
from common.model.lora import added_tokens
from common.model.lora.lora import Rounding, adapted_layers
from common.model.model import Model
from common.model.weights.keymap import KeyMap, Origin, module_tensors
from common.model.weights.tensorfile import Stored, as_slices, unpickled

_CHUNK_ELEMENTS = 2**22
_MXFP4_BLOCK = 32  # inputs that share one scale


@memory.phase("loading weights")
@torch.no_grad()
def load_weights(model: Model, seed: int = 0, cpu_offload: bool = False) -> None:
    """Allocate `model`, sharded or not, and read its weights. A new score head or adapter is drawn from `seed`."""
    gc.collect()  # frees any sharded model that the script has dropped, which reference cycles keep alive
    keymap = KeyMap(model)
    allocate(model, cpu_offload)
    if cpu_offload and distributed.device().type == "cuda":
        machine.share_out_cores()

    tensors = module_tensors(model)
    rounding = Rounding(model.dtype)
    non_finite_keys = []
    for name, origin in keymap.origins.items():
        _check_shape(model, keymap, name, tensors[name])
        _check_dtype(model, keymap, name, tensors[name])
        is_finite = _fill_shard(model, keymap, name, tensors[name], seed, rounding)
        if not is_finite:
            non_finite_keys.append(origin.keys[0])
    _check_tied_copies(model, keymap)
    _check_finite(model, non_finite_keys)
    model.stage = "loaded"
    unpickled.cache_clear()

    _report_adapters(model, keymap, rounding)
    _report_unused(model, keymap)


def fits_one_adapter(model: Model, keymap: KeyMap) -> bool:
    """Whether the adapters that the model started from and the one that it trains can be exported as one adapter."""
    # If the base model's folder holds an adapter too, transformers applies it whenever it loads the base. An export
    # that included that adapter would then repeat it.
    if model.source.base.adapter_files:
        return False
    adapted_weights = {f"{layer}.weight" for layer in adapted_layers(model.hf)}
    new_adapter_covers_earlier = keymap.deltas.keys() <= adapted_weights
    replaces_at_most_score_head = keymap.replaced <= {"score.weight"}
    return new_adapter_covers_earlier and replaces_at_most_score_head


def allocate(model: Model, cpu_offload: bool = False) -> None:
    """Give the meta parameters memory. Buffers keep their values, and tied parameters stay tied."""
    device = distributed.device()
    model.offloaded = cpu_offload
    meta_parameters = []
    buffers = []
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            meta_parameters.append((module, name, parameter))
        for name, buffer in module.named_buffers(recurse=False):
            buffers.append((module, name, buffer))

    model.to_empty(device="cpu" if cpu_offload else device)  # unties parameters and empties buffers, both undone below

    allocated: dict[int, torch.nn.Parameter] = {}  # by the id of the meta parameter
    for module, name, parameter in meta_parameters:
        first_allocated = allocated.setdefault(id(parameter), module.get_parameter(name))  # tied ones share it
        module.register_parameter(name, first_allocated)
    for module, name, buffer in buffers:
        setattr(module, name, buffer.to(device))


def chunks(shape: tuple[int, ...], rows: range, one_row: bool = False) -> Iterator[range]:
    """Splits `rows` of a tensor of this `shape` into pieces that fit a small buffer, or into single rows."""
    row_elements = max(1, math.prod(shape[1:]))
    step = 1 if one_row else max(1, _CHUNK_ELEMENTS // row_elements)
    return (rows[start : start + step] for start in range(0, len(rows), step))


def has_non_finite(values: Tensor) -> bool:
    """Tests the sum, which any NaN or infinity makes non-finite, so that no mask has to be allocated."""
    return values.is_floating_point() and not values.sum(dtype=torch.float32).isfinite()


# Reading


def _fill_shard(model: Model, keymap: KeyMap, name: str, tensor: Tensor, seed: int, rounding: Rounding) -> bool:
    """Fills this rank's shard of one tensor, and returns whether all of its values are finite."""
    origin = keymap.origins[name]
    shard = torch.atleast_1d(distributed.local(tensor))
    shard_rows, *other_ranges = distributed.owned(tensor)
    is_finite = True
    for rows in chunks(tensor.shape, shard_rows, one_row=origin.kind == "stacked"):
        if name in keymap.by_token:
            values = added_tokens.read_rows(keymap.stored[origin.keys[0]], rows, model.source.new_ids)
        else:
            values = _read(keymap, name, tensor.shape, [rows, *other_ranges], seed)
        for replacement in keymap.token_rows.get(name, ()):  # single tokens' rows, from the source's adapters
            in_replacement, in_rows = added_tokens.locate(replacement.ids, rows)
            values = values.float()
            values[in_rows] = replacement.values.read()[in_replacement].float()
        if name in keymap.deltas:
            change = torch.stack([delta.read(rows) for delta in keymap.deltas[name]]).sum(0)
            values = values + change if tensor.dtype == torch.float32 else rounding.add(values, change)
        target = shard[rows.start - shard_rows.start : rows.stop - shard_rows.start]
        target.copy_(values)
        if has_non_finite(target):
            is_finite = False
    return is_finite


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


# Checks and reports


def _check_shape(model: Model, keymap: KeyMap, name: str, tensor: Tensor) -> None:
    origin = keymap.origins[name]
    if origin.kind == "same":
        stored_shape = keymap.stored[origin.keys[0]].shape
        if name in keymap.by_token:  # --add-tokens may add rows
            stored_shape = (max(stored_shape[0], model.source.new_ids.stop), *stored_shape[1:])
    elif origin.kind == "stacked":
        expert_count = min(len(keys) for keys in origin.parts.values())
        part_shapes = [keymap.stored[keys[0]].shape for keys in origin.parts.values() if keys]
        stored_shape = (expert_count, sum(shape[0] for shape in part_shapes), *part_shapes[0][1:])
    else:
        return
    require(
        stored_shape == tuple(tensor.shape),
        f"{name} is {stored_shape} in the files of {model.source.name}, but its config.json makes it "
        f"{tuple(tensor.shape)}. Restore the config that belongs to these weights.",
    )


def _check_dtype(model: Model, keymap: KeyMap, name: str, tensor: Tensor) -> None:
    origin = keymap.origins[name]
    if origin.kind == "mxfp4" or not isinstance(tensor, torch.nn.Parameter) or not tensor.is_floating_point():
        return
    for key in origin.keys:
        dtype = keymap.stored[key].dtype
        require(
            dtype.is_floating_point and dtype.itemsize > 1,  # a float of one byte is fp8
            f"{key} of {model.source.name} is stored as {dtype}, so the model is quantised. Use its bf16 release.",
        )


def _check_tied_copies(model: Model, keymap: KeyMap) -> None:
    for first, second in keymap.copies:
        require(
            _are_equal(keymap.stored[first], keymap.stored[second]),
            f"The config of {model.source.name} ties {second} to {first}, but its files hold different values for "
            "them. Set tie_word_embeddings to false in its config.json.",
        )


def _are_equal(first: Stored, second: Stored) -> bool:
    if first.shape != second.shape:
        return False
    pieces = chunks(first.shape, range(first.shape[0]))
    return all(torch.equal(first.read(rows).float(), second.read(rows).float()) for rows in pieces)


def _check_finite(model: Model, non_finite_keys: list[str]) -> None:
    """Stops all ranks if any of them found a non-finite value. Every rank must call this."""
    keys = sorted({key for keys_of_rank in distributed.gather(non_finite_keys) for key in keys_of_rank})
    if not keys:
        return
    others = f" and {len(keys) - 1} more tensors" if len(keys) > 1 else ""
    raise Stop(
        f"Before step 1: {model.source.name} has non-finite weights (NaN or infinity) in {keys[0]}{others}. Likely "
        "causes: it was saved from a run that had diverged, or the download is damaged. Fetch it again, or start from "
        "an earlier checkpoint."
    )


def _report_adapters(model: Model, keymap: KeyMap, rounding: Rounding) -> None:
    """Says which adapters were merged in, and stops if rounding lost too much of them. Every rank must call this."""
    for path in model.source.adapter_files:
        say(f"{model.source.name}: the adapter {path} is added to the weights")
    if keymap.deltas:
        lost = max(distributed.gather(rounding.lost))
        if lost > Rounding.TOLERANCE:
            raise Stop(
                f"Added to weights in bf16, the adapter {model.source.name} would lose {lost:.0%} of its change. Pass "
                "--precision fp32."
            )
    if model.lora and not fits_one_adapter(model, keymap):
        say(f"{model.source.name} and the new adapter do not make one adapter for peft, so only model/ is exported.")


def _report_unused(model: Model, keymap: KeyMap) -> None:
    def report(keys: list[str], fate: str) -> None:
        if keys:
            say(f"{model.source.name}: {len(keys)} stored tensor(s) are {fate}, such as {keys[0]}")

    passed_through = keymap.passed_through
    report(passed_through, "not trained, and exported as they are")
    report([key for key in keymap.unused if key not in passed_through], "not used or exported")
