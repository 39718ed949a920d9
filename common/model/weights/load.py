"""Fills a model from safetensors files. Each rank reads only the rows of its shards, a few at a time."""

import gc
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from common import distributed, memory
from common.distributed import machine
from common.messages import Stop, require, say
from common.model import quantisation
from common.model.lora.lora import Rounding, adapted_layers
from common.model.model import Model
from common.model.weights.keymap import KeyMap, module_tensors
from common.model.weights.read import chunks, fill_quantised, fill_shard
from common.model.weights.tensorfile import Stored, unpickled


@memory.phase("loading weights")
@torch.no_grad()
def load_weights(model: Model, seed: int = 0, cpu_offload: bool = False) -> None:
    """Allocate `model`, sharded or not, and read its weights. A new score head or adapter is drawn from `seed`."""
    gc.collect()  # frees any sharded model that the script has dropped, which reference cycles keep alive
    _check_base_is_as_trained(model)
    keymap = keymap_of(model)
    allocate(model, cpu_offload)
    if cpu_offload and distributed.device().type == "cuda":
        machine.share_out_cores()

    tensors = module_tensors(model.hf)
    quantised = quantisation.layers(model.hf)
    rounding = Rounding(model.dtype)
    non_finite_keys = []
    for name, origin in keymap.origins.items():
        if name not in tensors:  # of the vision tower, which is loaded when an image comes
            continue
        if name in quantised:
            is_finite = fill_quantised(keymap, name, quantised[name], rounding)
        else:
            is_finite = fill_shard(keymap, name, tensors[name], seed, rounding)
        if not is_finite:
            non_finite_keys.append(origin.keys[0])
    _check_tied_copies(model, keymap)
    _check_finite(model, non_finite_keys)
    model.stage = "loaded"
    unpickled.cache_clear()

    _report_adapters(model, keymap, rounding)
    _report_unused(model, keymap)


def keymap_of(model: Model) -> KeyMap:
    """The origins of the model's tensors, with those of its vision tower."""
    with model.vision.attached(model.vision.meta_modules) if model.vision else nullcontext():
        return KeyMap(model.source, model.hf)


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


def allocate(model: Model, cpu_offload: bool = False, existing: dict[Tensor, Tensor] | None = None) -> None:
    """Give the meta parameters memory. Buffers keep their values, and tied parameters stay tied.

    `existing` has, for some frozen meta parameters, a tensor whose memory they are to share.
    """
    shared = {meta: nn.Parameter(tensor, requires_grad=False) for meta, tensor in (existing or {}).items()}
    device = distributed.device()
    model.offloaded = cpu_offload
    meta_parameters = []
    buffers = []
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            meta_parameters.append((module, name, parameter))
        for name, buffer in module.named_buffers(recurse=False):
            buffers.append((module, name, buffer))
    for module, name, parameter in meta_parameters:
        if parameter in shared:
            module.register_parameter(name, None)  # so that it gets no memory of its own, even for a moment

    model.to_empty(device="cpu" if cpu_offload else device)  # unties parameters and empties buffers, both undone below

    allocated = dict(shared)  # by meta parameter, so that tied ones all get the first that was allocated
    for module, name, parameter in meta_parameters:
        if parameter not in allocated:
            allocated[parameter] = module.get_parameter(name)
        module.register_parameter(name, allocated[parameter])
    for module, name, buffer in buffers:
        setattr(module, name, buffer.to(device))


# Checks and reports


def _check_base_is_as_trained(model: Model) -> None:
    """On the unquantised base, an adapter from a quantised run would be another model than the one evaluated."""
    source = model.source
    needs_quantised_base = source.note.get("quantize") and not source.base.note.get("quantize")
    require(
        model.quantize or not needs_quantised_base,
        f"The adapter {source.name} was trained on a quantised base. Pass --quantize nf4, or its run's model/.",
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
