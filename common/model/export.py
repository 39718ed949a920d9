"""Writes a sharded model as a Hugging Face folder, with its configs, its tokenizer and any adapter."""

import copy
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from common import distributed, memory
from common.data.chat import Chat
from common.files import read_json, write_json
from common.hub import NOTE_MARK, PROCESSORS, name_and_revision
from common.messages import require, say
from common.model import lora, tokens
from common.model.keymap import module_tensors
from common.model.model import Model
from common.model.note import write_note
from common.model.stored_rows import factors, gathered, gathered_rows, merged_rows
from common.model.weight_files import Staging, write_weights


@memory.phase("the export")
@torch.no_grad()
def export_model(model: Model, chat: Chat, folder: Path, note: dict[str, Any] | None = None, card: str = "") -> None:
    """Write `folder`, which appears only when whole, in place of any earlier one. Every rank must call this.

    LoRA is merged into the weights, and the adapter alone goes into `adapter` beside `folder`. `note` goes into
    our own file there, and `card` is the README.
    """
    folders = [adapter_beside(folder), folder] if model.lora else [folder]
    with Staging(folders) as staging:
        partial, dtype = staging.partial(folder), _precision(model, module_tensors(model))
        digests = write_weights(model, staging, partial, dtype, is_export=True)
        if model.lora:
            _write_adapter(model, staging, staging.partial(folders[0]))
            staging.write(_write_tokenizer, model, chat, staging.partial(folders[0]))
            staging.write(write_note, staging.partial(folders[0]), folders[0], chat, {"base": model.source.place}, {})
        staging.write(_write_configs, model, chat, partial, dtype)
        if card:
            staging.write((partial / "README.md").write_text, card, "utf-8")
        staging.write(_write_tokenizer, model, chat, partial)
        staging.write(write_note, partial, folder, chat, note or {}, digests)


def adapter_beside(folder: Path) -> Path:
    return folder.with_name("adapter" if folder.name == "model" else f"{folder.name}-adapter")


def export_weights(model: Model, folder: Path) -> None:
    """Only the weights, for an engine to load. Every rank must call this."""
    with Staging([folder], durable=False) as staging:
        staging.write(shutil.copyfile, model.source.file("config.json"), staging.partial(folder) / "config.json")
        write_weights(model, staging, staging.partial(folder), model.dtype)


def export_adapter(model: Model, folder: Path) -> None:
    """Only the adapter, likewise."""
    with Staging([folder], durable=False) as staging:
        _write_adapter(model, staging, staging.partial(folder))


def _precision(model: Model, tensors: dict[str, Tensor]) -> torch.dtype:
    """The compute precision, unless merging LoRA in it would lose what was learnt. The first rows are the probe."""
    rounding = lora.Rounding(model.dtype)
    for layer in lora.adapted_layers(model.hf) if model.dtype != torch.float32 else ():
        left, right = factors(model, layer, tensors)
        rows, values = next(gathered_rows(tensors[f"{layer}.weight"]))
        rounding.add(values, left[rows.start : rows.stop] @ right)
    if (lost := max(distributed.gather(rounding.lost))) <= rounding.MATTERS:
        return model.dtype
    say(f"Merged in bf16, the adapter would lose {lost:.0%} of its change. So the model is in fp32: load it as that.")
    return torch.float32


def _write_adapter(model: Model, staging: Staging, folder: Path) -> None:
    """For peft. It names its base model only if that is on the Hub."""
    assert model.lora
    tensors = module_tensors(model)
    trained = {name: gathered(tensor) for name, tensor in tensors.items() if ".lora_" in name or name == "score.weight"}
    adapters = {name.removesuffix(f".{tokens.ROWS}"): tensors[name] for name in trained if name.endswith(tokens.ROWS)}
    token_layers = {id(rows): layer for layer, rows in reversed(adapters.items())}.values()  # a tied head follows
    trained = {name: value for name, value in trained.items() if not name.endswith(tokens.ROWS)}
    for layer in token_layers:  # peft stores the rows as they have become
        ids, merged = model.source.new_ids, merged_rows(model, f"{layer}.weight", tensors)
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
