"""Writes a sharded model as a Hugging Face folder, under its original key names, a few rows at a time."""

import copy
import math
import os
import re
import shutil
from collections.abc import Callable, Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file
from torch import Tensor

from common import distributed, memory
from common.data.chat import Chat
from common.failure import StopTogether
from common.files import publish, read_json, write_json
from common.hub import INDEX, NOTE_MARK, PROCESSORS, name_and_revision
from common.messages import Stop, require, say
from common.model import lora, tokens
from common.model.keymap import KeyMap, module_tensors
from common.model.model import Model
from common.model.note import write_note
from common.model.tensorfile import Stored, lay_out
from common.model.weights import chunks
from common.private import of_transformers

_FILE_BYTES = 5 * 2**30

Shapes = dict[str, tuple[torch.dtype, tuple[int, ...]]]


@memory.phase("the export")
@torch.no_grad()
def export_model(model: Model, chat: Chat, folder: Path, note: dict[str, Any] | None = None, card: str = "") -> None:
    """Write `folder`, which appears only when whole, in place of any earlier one. Every rank must call this.

    LoRA is merged into the weights, and the adapter alone goes into `adapter` beside `folder`. `note` goes into
    our own file there, and `card` is the README.
    """
    folders = [adapter_beside(folder), folder] if model.lora else [folder]
    with _Staging(folders) as staging:
        partial, dtype = staging.partial(folder), _precision(model, module_tensors(model))
        _write_weights(model, staging, partial, dtype, with_unused=True)
        if model.lora:
            _write_adapter(model, staging, staging.partial(folders[0]))
            staging.write(_write_tokenizer, model, chat, staging.partial(folders[0]))
            staging.write(write_note, staging.partial(folders[0]), folders[0], chat, {"base": model.source.place})
        staging.write(_write_configs, model, chat, partial, dtype)
        if card:
            staging.write((partial / "README.md").write_text, card, "utf-8")
        staging.write(_write_tokenizer, model, chat, partial)
        staging.write(write_note, partial, folder, chat, note or {})


def adapter_beside(folder: Path) -> Path:
    return folder.with_name("adapter" if folder.name == "model" else f"{folder.name}-adapter")


def export_weights(model: Model, folder: Path) -> None:
    """Only the weights, for an engine to load. Every rank must call this."""
    with _Staging([folder], durable=False) as staging:
        staging.write(shutil.copyfile, model.source.file("config.json"), staging.partial(folder) / "config.json")
        _write_weights(model, staging, staging.partial(folder), model.dtype)


def export_adapter(model: Model, folder: Path) -> None:
    """Only the adapter, likewise."""
    with _Staging([folder], durable=False) as staging:
        _write_adapter(model, staging, staging.partial(folder))


class _Staging:
    """Folders that get their names once all are whole. Rank 0 writes.

    If the disk fails it, that rank still takes part in gathering the tensors, and then all ranks stop together.
    """

    def __init__(self, folders: list[Path], durable: bool = True) -> None:
        self._folders, self._durable, self._problem = folders, durable, ""

    @staticmethod
    def partial(folder: Path) -> Path:
        return folder.with_name(f".{folder.name}.partial")

    def write(self, work: Callable[..., Any], *arguments: Any) -> Any:
        if distributed.rank() or self._problem:
            return None
        try:
            return work(*arguments)
        except Exception as error:
            in_rust = re.search(r"os error (\d+)", str(error))  # as tokenizers and safetensors put it
            if not (in_rust or isinstance(error, OSError)):
                raise
            self._problem = os.strerror(int(in_rust[1])) if in_rust else getattr(error, "strerror", "") or str(error)

    def __enter__(self) -> "_Staging":
        self._discard()
        for folder in self._folders:
            self.write(os.makedirs, self.partial(folder))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for folder in self._folders if kind is None else ():
            self.write(publish if self._durable else os.rename, self.partial(folder), folder)
        self._discard()
        if kind is None and (problem := distributed.gather(self._problem)[0]):
            raise StopTogether(
                f"{self._folders[-1]} could not be written ({problem}). The likely cause is a full disk or quota. Free "
                "space and run the same command."
            )

    def _discard(self) -> None:
        for folder in self._folders if distributed.rank() == 0 else ():
            shutil.rmtree(self.partial(folder), ignore_errors=True)


def whole_tensors(model: Model) -> Iterator[tuple[str, Tensor]]:
    """What `export_weights` would write, one stored tensor at a time. Every rank must take them all."""
    shapes, rows = _as_stored(model, model.dtype)
    for key, parts in groupby(rows, lambda part: part[0]):
        yield key, torch.cat([values.to(shapes[key][0]) for *_, values in parts]).view(shapes[key][1])


def _as_stored(
    model: Model, dtype: torch.dtype, with_unused: bool = False
) -> tuple[Shapes, Iterator[tuple[str, int, Tensor]]]:
    """Stored tensors that training does not use, such as those for multi-token prediction, may be copied through."""
    keys, tensors = KeyMap(model), module_tensors(model)
    of_transformers.set_weight_conversions(model.hf, [rule for rule in keys.rules if rule.was_used()])
    shapes, rows = _stored_shapes(model, keys, tensors, dtype), _stored_rows(model, keys, tensors)
    unused = [keys.stored[key] for key in keys.passed_through if with_unused and key not in shapes]
    copied = (
        (stored.key, part.start, stored.read(part))
        for stored in (unused if distributed.rank() == 0 else ())
        for part in chunks(torch.empty(stored.shape, device="meta"), range(stored.shape[0] if stored.shape else 1))
    )
    return shapes | {stored.key: (stored.dtype, stored.shape) for stored in unused}, chain(rows, copied)


def _write_weights(
    model: Model, staging: _Staging, folder: Path, dtype: torch.dtype, with_unused: bool = False
) -> None:
    shapes, rows = _as_stored(model, dtype, with_unused)
    files = staging.write(_start_files, folder, shapes)
    for key, first_row, values in rows:
        if values.is_floating_point() and not values.sum(dtype=torch.float32).isfinite():
            raise Stop(f"{key} became non-finite in the last update, so no model was written. Lower --lr.")
        if files:
            staging.write(files[key].write, values, first_row)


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
    elif key == "weight" and f"{layer}.{tokens.ROWS}" in tensors:
        added, ids = _whole(tensors[f"{layer}.{tokens.ROWS}"]), model.source.new_ids
        for rows, values in gathered:
            if new := range(max(rows.start, ids.start), min(rows.stop, ids.stop)):
                values = values.float()
                values[new.start - rows.start : new.stop - rows.start] += added[new.start - ids.start :][: len(new)]
            yield rows, values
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


def _write_adapter(model: Model, staging: _Staging, folder: Path) -> None:
    """For peft. It names its base model only if that is on the Hub."""
    assert model.lora
    tensors = module_tensors(model)
    trained = {name: _whole(tensor) for name, tensor in tensors.items() if ".lora_" in name or name == "score.weight"}
    adapters = {name.removesuffix(f".{tokens.ROWS}"): tensors[name] for name in trained if name.endswith(tokens.ROWS)}
    token_layers = {id(rows): layer for layer, rows in reversed(adapters.items())}.values()  # a tied head follows
    trained = {name: value for name, value in trained.items() if not name.endswith(tokens.ROWS)}
    for layer in token_layers:  # peft stores the rows as they have become
        ids, merged = model.source.new_ids, _merged_rows(model, f"{layer}.weight", tensors)
        parts = [
            values[max(0, ids.start - rows.start) : max(0, ids.stop - rows.start)].clone() for rows, values in merged
        ]
        trained[f"{layer}.token_adapter.trainable_tokens_delta"] = torch.cat(parts).float()
    (trained, stacked), layers = lora.as_in_peft(trained), lora.adapted_layers(model.hf)
    staging.write(save_file, trained, folder / "adapter_model.safetensors", {"format": "pt"})
    transposed = any(layer.fan_in_fan_out for layer in layers.values())
    options: dict[str, Any] = {"task_type": "SEQ_CLS" if model.kind == "score" else "CAUSAL_LM"}
    options |= {"target_parameters": stacked} if stacked else {}
    if token_layers:
        options["trainable_token_indices"] = dict.fromkeys(token_layers, list(ids))
    if not model.source.is_local:
        options["base_model_name_or_path"], options["revision"] = name_and_revision(model.source.name)
    staging.write(lora.peft_config(list(layers), model.lora, transposed, **options).save_pretrained, folder)


def _write_configs(model: Model, chat: Chat, folder: Path, dtype: torch.dtype) -> None:
    config = copy.deepcopy(model.hf.config)
    config.architectures = [type(model.hf).__name__]
    for part in (config, *filter(None, (getattr(config, name) for name in config.sub_configs))):
        part.dtype = dtype
        for name in ("auto_map", "_name_or_path"):  # the code that it names is neither used nor exported
            vars(part).pop(name, None)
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


def _write_tokenizer(model: Model, chat: Chat, folder: Path) -> None:
    tokenizer, template = copy.deepcopy(chat.tokenizer), chat.template
    if model.kind == "score":
        tokenizer.pad_token, tokenizer.padding_side = tokenizer.convert_ids_to_tokens(scoring_pad_id(chat)), "right"
        if chat.added_end:  # the score was read there
            template = f"{template}{{% if not add_generation_prompt %}}{chat.added_end}{{% endif %}}"
    if template is not None and not isinstance(tokenizer.chat_template, dict):
        tokenizer.chat_template = template
    elif template is not None:
        tokenizer.chat_template["default"] = template
    tokenizer.init_kwargs.pop("auto_map", None)
    tokenizer.init_kwargs[NOTE_MARK] = True
    tokenizer.save_pretrained(folder)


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
