"""Writes a sharded model as a Hugging Face folder, under its original key names, a few rows at a time."""

import copy
import math
import shutil
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file
from torch import Tensor

from common import distributed, memory
from common.data.chat import Chat
from common.files import publish, read_json, write_json
from common.hub import EXPORT_NOTE, INDEX, NOTE_MARK, PROCESSORS, name_and_revision
from common.messages import Stop, require, say
from common.model import lora
from common.model.keymap import KeyMap, module_tensors
from common.model.model import Model
from common.model.tensorfile import Stored, lay_out
from common.model.weights import chunks

FORMAT = 1
_FILE_BYTES = 5 * 2**30

Shapes = dict[str, tuple[torch.dtype, tuple[int, ...]]]


@memory.phase("the export")
@torch.no_grad()
def export_model(model: Model, chat: Chat, folder: Path, note: dict[str, Any] | None = None, card: str = "") -> None:
    """Write `folder`, which appears only when whole, in place of any earlier one. Every rank must call this.

    LoRA is merged into the weights, and the adapter alone goes into `adapter` beside `folder`. `note` goes into
    our own file there, and `card` is the README.
    """
    writes = distributed.rank() == 0
    partial = _fresh(folder) if writes else folder
    _write_weights(model, partial, dtype := _precision(model, module_tensors(model)))
    if model.lora:
        export_adapter(model, folder.with_name("adapter" if folder.name == "model" else f"{folder.name}-adapter"), chat)
    if writes:
        _write_configs(model, chat, partial, dtype)
        if card:
            (partial / "README.md").write_text(card, "utf-8")
        _write_tokenizer(model, chat, partial, note)
        publish(partial, folder)
    distributed.barrier()


def export_weights(model: Model, folder: Path) -> None:
    """Only the weights, for an engine to load. Every rank must call this."""
    if distributed.rank() == 0:
        folder.mkdir(parents=True)
        shutil.copyfile(model.source.file("config.json"), folder / "config.json")
    _write_weights(model, folder, model.dtype)


def whole_tensors(model: Model) -> Iterator[tuple[str, Tensor]]:
    """What `export_weights` would write, one stored tensor at a time. Every rank must take them all."""
    shapes, rows = _as_stored(model, model.dtype)
    for key, parts in groupby(rows, lambda part: part[0]):
        yield key, torch.cat([values.to(shapes[key][0]) for *_, values in parts]).view(shapes[key][1])


def _as_stored(model: Model, dtype: torch.dtype) -> tuple[Shapes, Iterator[tuple[str, int, Tensor]]]:
    keys, tensors = KeyMap(model), module_tensors(model)
    model.hf._weight_conversions = [rule for rule in keys.rules if rule.was_used()]
    return _stored_shapes(model, keys, tensors, dtype), _stored_rows(model, keys, tensors)


def _write_weights(model: Model, folder: Path, dtype: torch.dtype) -> None:
    shapes, rows = _as_stored(model, dtype)
    files = _start_files(folder, shapes) if distributed.rank() == 0 else {}
    for key, first_row, values in rows:
        if values.is_floating_point() and not values.sum(dtype=torch.float32).isfinite():
            raise Stop(f"{key} became non-finite in the last update, so no model was written. Lower --lr.")
        if files:
            files[key].write(values, first_row)


def _precision(model: Model, tensors: dict[str, Tensor]) -> torch.dtype:
    """The compute precision, unless merging LoRA in it would lose what was learnt. The first rows are the probe."""
    rounding = lora.Rounding(model.dtype)
    for layer in lora.adapted_layers(model.hf) if model.dtype != torch.float32 else ():
        left, right = _factors(model, layer, tensors)
        rows, values = next(_gathered_rows(tensors[f"{layer}.weight"]))
        rounding.add(values, left[rows.start : rows.stop] @ right)
    if (lost := max(distributed.gather(rounding.lost))) <= rounding.MATTERS:
        return model.dtype
    say(f"Merged in bf16, the adapter would lose {lost:.0%} of its change. So the model is in fp32: load it as that.")
    return torch.float32


def _fresh(folder: Path) -> Path:
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    return partial


def _whole(tensor: Tensor) -> Tensor:
    return torch.cat([values for _, values in _gathered_rows(tensor)]).view(tensor.shape)


def _gathered_rows(tensor: Tensor, one_row: bool = False) -> Iterator[tuple[range, Tensor]]:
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
    wholes = {name: torch.cat([values for _, values in _merged_rows(model, name, tensors)]) for name in names}
    return revert_weight_conversion(model.hf, wholes)


def _stored_shapes(model: Model, keys: KeyMap, tensors: dict[str, Tensor], precision: torch.dtype) -> Shapes:
    shapes: Shapes = {}
    for name, origin in keys.origins.items():
        dtype = precision if isinstance(tensors[name], torch.nn.Parameter) else tensors[name].dtype
        if origin.kind in ("same", "stacked"):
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
            for rows, values in _merged_rows(model, name, tensors, one_row=True):
                parts = [part[rows.start] for part in origin.parts.values()]
                pieces = values[0].split([keys.stored[key].shape[0] for key in parts])
                yield from ((key, 0, piece) for key, piece in zip(parts, pieces, strict=True))
        elif ".lora_" not in name:
            key = origin.keys[0] if origin.kind == "same" else name
            yield from ((key, rows.start, values) for rows, values in _merged_rows(model, name, tensors))


def _merged_rows(
    model: Model, name: str, tensors: dict[str, Tensor], one_row: bool = False
) -> Iterator[tuple[range, Tensor]]:
    (layer, _, key), gathered = name.rpartition("."), _gathered_rows(tensors[name], one_row)
    if f"{layer}.lora_A.{key}" in tensors:
        experts: Any = model.hf.get_submodule(layer).forward
        a, b = (_whole(tensors[f"{layer}.lora_{side}.{key}"]).float() for side in "AB")
        for rows, values in gathered:
            own = slice(rows.start, rows.stop)
            yield rows, experts.adapted(values.float(), a[own], b[own], experts.scale)
    elif f"{layer}.lora_A.default.{key}" in tensors:
        left, right = _factors(model, layer, tensors)
        for rows, values in gathered:
            yield rows, values + left[rows.start : rows.stop] @ right
    else:
        yield from gathered


def _factors(model: Model, layer: str, tensors: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Their product is what the adapter adds to the layer's weight."""
    adapted: Any = model.hf.get_submodule(layer)
    a, b = (_whole(tensors[f"{layer}.lora_{side}.default.weight"]).float() for side in "AB")
    b = adapted.scaling["default"] * b
    return (a.T, b.T) if adapted.fan_in_fan_out else (b, a)


def _start_files(folder: Path, shapes: Shapes) -> dict[str, Stored]:
    split = split_state_dict_into_shards_factory(
        shapes,
        get_storage_size=lambda entry: entry[0].itemsize * math.prod(entry[1]),
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_FILE_BYTES,
    )
    if split.is_sharded:
        write_json(folder / INDEX, {"metadata": split.metadata, "weight_map": split.tensor_to_filename})
    files = (
        lay_out(folder / name, {key: shapes[key] for key in keys}) for name, keys in split.filename_to_tensors.items()
    )
    return {key: stored for file in files for key, stored in file.items()}


def export_adapter(model: Model, folder: Path, chat: Chat | None = None) -> None:
    """For peft, and with a `chat` its tokenizer too. Every rank must call this."""
    assert model.lora
    tensors = module_tensors(model)
    trained = {name: _whole(tensor) for name, tensor in tensors.items() if ".lora_" in name or name == "score.weight"}
    if distributed.rank() == 0:
        trained, stacked = lora.as_in_peft(trained)
        partial, layers = _fresh(folder), lora.adapted_layers(model.hf)
        save_file(trained, partial / "adapter_model.safetensors", {"format": "pt"})
        transposed = any(layer.fan_in_fan_out for layer in layers.values())
        task: dict[str, Any] = {"task_type": "SEQ_CLS" if model.kind == "score" else "CAUSAL_LM"}
        task |= {"target_parameters": stacked} if stacked else {}
        base, task["revision"] = name_and_revision(model.source.place)
        config = lora.peft_config(list(layers), model.lora, transposed, base_model_name_or_path=base, **task)
        config.save_pretrained(partial)
        if chat:
            _write_tokenizer(model, chat, partial)
        publish(partial, folder)


def _write_configs(model: Model, chat: Chat, folder: Path, dtype: torch.dtype) -> None:
    config = copy.deepcopy(model.hf.config)
    config.architectures = [type(model.hf).__name__]
    for part in (config, *filter(None, (getattr(config, name) for name in config.sub_configs))):
        part.dtype = dtype
    if model.kind == "score":
        config.pad_token_id = config.get_text_config().pad_token_id = scoring_pad_id(chat)
    config.save_pretrained(folder)
    for path in filter(Path.is_file, map(model.source.file, PROCESSORS)):
        shutil.copyfile(path, folder / path.name)
    if model.kind == "lm":  # it stops where it was taught to
        path = model.source.file("generation_config.json")
        own = read_json(path) if path.is_file() else {"bos_token_id": chat.tokenizer.bos_token_id}
        first = [own["eos_token_id"]] if type(own.get("eos_token_id")) is int else own.get("eos_token_id") or []
        if missing := sorted(chat.stop_ids - set(first)):
            own |= {"eos_token_id": [*first, *missing], "_from_model_config": False}
        write_json(folder / path.name, own)


def _write_tokenizer(model: Model, chat: Chat, folder: Path, more: dict[str, Any] | None = None) -> None:
    tokenizer, template = copy.deepcopy(chat.tokenizer), chat.template
    if model.kind == "score":
        tokenizer.pad_token, tokenizer.padding_side = tokenizer.convert_ids_to_tokens(scoring_pad_id(chat)), "right"
        if chat.added_end:  # the score was read there
            template = f"{template}{{% if not add_generation_prompt %}}{chat.added_end}{{% endif %}}"
    if template is not None and not isinstance(tokenizer.chat_template, dict):
        tokenizer.chat_template = template
    elif template is not None:
        tokenizer.chat_template["default"] = template
    tokenizer.init_kwargs[NOTE_MARK] = True
    tokenizer.save_pretrained(folder)
    note = {"format": FORMAT, "raw_text": chat.template is None, "template_args": chat.arguments}
    write_json(
        folder / EXPORT_NOTE,
        note | (more or {}) | {"files": sorted({p.name for p in folder.iterdir()} - {"README.md"})},
    )


def scoring_pad_id(chat: Chat) -> int:
    """A pad id that no conversation ends with. transformers' classifiers read the last token that is not pad."""
    tokenizer = chat.tokenizer
    special = [index for index, token in tokenizer.added_tokens_decoder.items() if token.special]
    # Failing those, a rare token whose spelling in the vocabulary does not occur in text, so no text changes its ids.
    marked = [index for token, index in tokenizer.get_vocab().items() if token[0] in "Ġ▁Āā" and len(token) > 1]
    candidates = [tokenizer.pad_token_id, *sorted(special, reverse=True), *sorted(marked, reverse=True)]
    candidates.append(tokenizer.get_vocab().get("Ā"))
    size = chat.source.text_config.vocab_size
    usable = [index for index in candidates if index is not None and index < size and index not in chat.final_ids]
    require(usable, f"The tokenizer of {chat.source.name} has no token to pad with other than EOS. Add a pad token.")
    return usable[0]
