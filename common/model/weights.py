"""Fills a model from safetensors files. Each rank reads only the rows of its own shards, a few at a time."""

import gc
import math
from collections.abc import Iterator

import torch
import xxhash
from torch import Tensor

from common import distributed, memory
from common.distributed import machine
from common.messages import Stop, require, say, warn
from common.model import tokens
from common.model.keymap import KeyMap, Origin, module_tensors
from common.model.lora import Rounding
from common.model.model import Model
from common.model.tensorfile import unpickled

_CHUNK_ELEMENTS = 2**22


@memory.phase("loading weights")
@torch.no_grad()
def load_weights(model: Model, seed: int = 0, cpu_offload: bool = False) -> None:
    """Allocate `model`, sharded or not, and read its weights. A new score head or adapter is drawn from `seed`."""
    gc.collect()  # a sharded model that the script has just let go of is full of cycles
    keys = KeyMap(model)
    allocate(model, cpu_offload)
    if cpu_offload and distributed.device().type == "cuda":
        machine.share_out_cores()
    tensors, broken, rounding = module_tensors(model), [], Rounding(model.dtype)
    for name, origin in keys.origins.items():
        tensor = tensors[name]
        shard, (mine, *rest) = torch.atleast_1d(distributed.local(tensor)), distributed.owned(tensor)
        _check_shape(model, keys, name, origin, tensor)
        for rows in chunks(tensor, mine, one_row=origin.kind == "stacked"):
            if name in keys.by_token:
                values = tokens.read_rows(keys.stored[origin.keys[0]], rows, model.source.new_ids)
            else:
                values = _read(keys, name, origin, tensor, [rows, *rest], seed)
            if name in keys.deltas:
                values = rounding.add(values, torch.stack([delta.read(rows) for delta in keys.deltas[name]]).sum(0))
            target = shard[rows.start - mine.start : rows.stop - mine.start].copy_(values)
            if target.is_floating_point() and not target.sum(dtype=torch.float32).isfinite():
                broken.append(origin.keys[0])
    for first, second in keys.copies:
        rows = range(min(64, keys.stored[first].shape[0]))
        require(
            torch.equal(keys.stored[first].read(rows), keys.stored[second].read(rows)),
            f"The config of {model.source.name} ties {second} to {first}, but its files hold different values for "
            "them. Set tie_word_embeddings to false in its config.json.",
        )
    if broken := sorted({key for keys_of_rank in distributed.gather(broken) for key in keys_of_rank}):
        raise Stop(
            f"Before step 1: {model.source.name} has non-finite weights (NaN or infinity) in {broken[0]}"
            f"{f' and {len(broken) - 1} more tensors' if broken[1:] else ''}. Likely causes: it was saved from a run "
            "that had diverged, or the download is damaged. Fetch it again, or start from an earlier checkpoint."
        )
    model.stage = "loaded"
    unpickled.cache_clear()
    for path in model.source.adapter_files:
        say(f"{model.source.name}: the adapter {path} is added to the weights")
    if keys.deltas and (lost := max(distributed.gather(rounding.lost))) > Rounding.MATTERS:
        warn(f"Rounding to bf16 loses {lost:.0%} of what that adapter adds. To keep it all, pass --precision fp32.")
    dropped = [key for key in keys.unused if key not in keys.passed_through]
    for unused, fate in (
        (keys.passed_through, "not trained, and exported as they are"),
        (dropped, "not used or exported"),
    ):
        if unused:
            say(f"{model.source.name}: {len(unused)} stored tensor(s) are {fate}, such as {unused[0]}")


def allocate(model: Model, cpu_offload: bool = False) -> None:
    """Give the meta parameters memory. Buffers keep their values, and tied parameters stay tied."""
    device, model.offloaded = distributed.device(), cpu_offload
    places = [
        (module, name, tensor)
        for module in model.modules()
        for name, tensor in module.named_parameters(recurse=False, remove_duplicate=False)
    ]
    buffers = [
        (module, name, buffer) for module in model.modules() for name, buffer in module.named_buffers(recurse=False)
    ]
    model.to_empty(device="cpu" if cpu_offload else device)
    first: dict[int, torch.nn.Parameter | None] = {}
    for module, name, tensor in places:
        module.register_parameter(name, first.setdefault(id(tensor), module.get_parameter(name)))
    for module, name, buffer in buffers:
        setattr(module, name, buffer.to(device))


def chunks(tensor: Tensor, rows: range, one_row: bool = False) -> Iterator[range]:
    """`rows` of `tensor`, in pieces that fit a small buffer."""
    step = 1 if one_row else max(1, _CHUNK_ELEMENTS // max(1, math.prod(tensor.shape[1:])))
    return (rows[start : start + step] for start in range(0, len(rows), step))


def _check_shape(model: Model, keys: KeyMap, name: str, origin: Origin, tensor: Tensor) -> None:
    if origin.kind == "same":
        stored = keys.stored[origin.keys[0]].shape
        stored = (max(stored[0], model.source.new_ids.stop), *stored[1:]) if name in keys.by_token else stored
    elif origin.kind == "stacked":
        shapes = [keys.stored[part[0]].shape for part in origin.parts.values() if part]
        stored = (min(map(len, origin.parts.values())), sum(shape[0] for shape in shapes), *shapes[0][1:])
    else:
        return
    require(
        stored == tuple(tensor.shape),
        f"{name} is {stored} in the files of {model.source.name}, but its config.json makes it {tuple(tensor.shape)}. "
        "Restore the config that belongs to these weights.",
    )


def _read(keys: KeyMap, name: str, origin: Origin, tensor: Tensor, box: list[range], seed: int) -> Tensor:
    if origin.kind == "same":
        return keys.stored[origin.keys[0]].read(*box)
    if origin.kind == "stacked":
        parts, start = [], 0
        for stored in (keys.stored[part[box[0].start]] for part in origin.parts.values()):
            if rows := range(max(0, box[1].start - start), min(stored.shape[0], box[1].stop - start)):
                parts.append(stored.read(rows, *box[2:]))
            start += stored.shape[0]
        return torch.cat(parts)[None]
    if origin.kind == "mxfp4":  # stored as (experts, outputs, blocks of 32 inputs)
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        blocks = range(box[1].start // 32, -(-box[1].stop // 32))
        values = convert_moe_packed_tensors(
            *(keys.stored[key].read(box[0], box[2], blocks) for key in sorted(origin.keys))
        )
        return values.narrow(1, box[1].start % 32, len(box[1]))
    whole = (
        keys.convert(origin.first_target)[name] if origin.kind == "converted" else _initial(name, tensor.shape, seed)
    )
    return whole[tuple(slice(each.start, each.stop) for each in box)]


def _initial(name: str, shape: torch.Size, seed: int) -> Tensor:
    """Drawn whole from (seed, name), so the number of ranks plays no part."""
    generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(f"{seed} {name}".encode()))
    if ".lora_B." in name or name.endswith(tokens.ROWS):
        return torch.zeros(shape)
    if ".lora_A." in name:  # as peft does
        return (2 * torch.rand(shape, generator=generator) - 1) / math.sqrt(shape[-1])
    # Final hidden states can have a norm in the hundreds. At this size, scores start near 0 and the loss near ln 2.
    return torch.randn(shape, generator=generator) / (shape[1] + 1)
