"""Writes a sharded model as a Hugging Face folder, with its configs, its tokenizer and any adapter."""

import copy
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from common import distributed, memory
from common.data.chat.chat import Chat, as_one_template
from common.files import read_json, write_json
from common.hub import name_and_revision, write_image_args, write_processor
from common.messages import require, say
from common.model.lora import added_tokens, lora
from common.model.lora.peft_files import TOKEN_ROWS_SUFFIX
from common.model.model import Model
from common.model.weights.gather import gathered, lora_factors, merged_rows, unmerged_rows
from common.model.weights.keymap import KeyMap, module_tensors
from common.model.weights.load import fits_one_adapter, keymap_of
from common.model.weights.note import write_note
from common.model.weights.write import Staging, write_weights

_DROPPED_CONFIG_KEYS = ("auto_map", "_name_or_path", "quantization_config", "num_labels", "transformers_weights")


@memory.phase("the export")
@torch.no_grad()
def export_model(
    model: Model,
    chat: Chat,
    folder: Path,
    note: dict[str, Any] | None = None,
    card: str = "",
    between_writes: Callable[[], None] | None = None,
) -> None:
    """Write `folder`, which appears only when whole, in place of any earlier one. Every rank must call this.

    LoRA is merged into the weights, and the adapter alone goes into `adapter` beside `folder`. `note` goes into
    plaintune.json, and `card` is the README. All ranks call `between_writes` at the same moments, and it may raise.
    """
    keymap = keymap_of(model)
    should_write_adapter = model.lora and fits_one_adapter(model, keymap)
    trained_on = {"quantize": model.quantize} if model.quantize else {}
    folders = [adapter_beside(folder), folder] if should_write_adapter else [folder]
    with Staging(folders) as staging:
        partial = staging.partial(folder)
        dtype = _export_dtype(model)
        digests = write_weights(model, staging, partial, dtype, is_for_users=True, between_writes=between_writes)
        if should_write_adapter:
            _write_adapter_folder(model, chat, staging, adapter_beside(folder), keymap, trained_on)
        staging.on_rank_zero(_write_configs, model, chat, partial, dtype)
        if card:
            staging.on_rank_zero((partial / "README.md").write_text, card, "utf-8")
        staging.on_rank_zero(_write_tokenizer, model, chat, partial)
        staging.on_rank_zero(write_note, partial, folder, chat, (note or {}) | trained_on, digests)


def adapter_beside(folder: Path) -> Path:
    """Returns the folder of the adapter that goes with the model in `folder`."""
    return folder.with_name("adapter" if folder.name == "model" else f"{folder.name}-adapter")


def export_weights(model: Model, folder: Path) -> None:
    """Write only the weights and config.json, for an inference engine to load. Every rank must call this."""
    with Staging([folder], durable=False) as staging:
        partial = staging.partial(folder)
        staging.on_rank_zero(shutil.copyfile, model.source.file("config.json"), partial / "config.json")
        write_weights(model, staging, partial, model.dtype)


def export_adapter(model: Model, folder: Path) -> None:
    """Write only the adapter, for an inference engine to load. Every rank must call this."""
    with Staging([folder], durable=False) as staging:
        _write_adapter(model, staging, staging.partial(folder))


def _export_dtype(model: Model) -> torch.dtype:
    """Returns the compute precision, or fp32 if merging LoRA in that precision would lose what was learnt."""
    tensors = module_tensors(model.hf)
    rounding = lora.Rounding(model.dtype)
    if model.dtype != torch.float32:
        for layer in lora.adapted_layers(model.hf):
            left, right = lora_factors(model, layer, tensors)
            rows, values = next(unmerged_rows(model, f"{layer}.weight", tensors))  # the first rows serve as a sample
            rounding.add(values, left[rows.start : rows.stop] @ right)
    lost = max(distributed.gather(rounding.lost))
    if lost <= rounding.TOLERANCE:
        return model.dtype
    say(f"Merged in bf16, the adapter would lose {lost:.0%} of its change. So the model is in fp32: load it as that.")
    return torch.float32


# The adapter


def _write_adapter_folder(
    model: Model, chat: Chat, staging: Staging, folder: Path, keymap: KeyMap, note: dict[str, Any]
) -> None:
    partial = staging.partial(folder)
    _write_adapter(model, staging, partial, keymap)
    staging.on_rank_zero(_write_tokenizer, model, chat, partial)
    staging.on_rank_zero(_write_processor, model, partial)
    staging.on_rank_zero(write_note, partial, folder, chat, note | {"base": model.source.base.place}, {})


def _write_adapter(model: Model, staging: Staging, folder: Path, keymap: KeyMap | None = None) -> None:
    """Writes peft's two files. Given a `keymap`, the adapters that the model started from are folded in too."""
    assert model.lora
    lora_settings = model.lora
    tensors = module_tensors(model.hf)
    adapter = {name: gathered(tensor) for name, tensor in tensors.items() if _is_factor_or_score_head(name)}
    token_ids = set(model.token_rows.ids)
    if keymap:
        token_ids.update(model.source.adapted_ids)
        if keymap.deltas:
            adapter, lora_settings = lora.stack_adapters(adapter, keymap.deltas, lora_settings)
    token_rows = _gather_token_rows(model, tensors, sorted(token_ids))
    adapter |= {layer + TOKEN_ROWS_SUFFIX: rows for layer, rows in token_rows.items()}
    stored, expert_parameters = lora.as_in_peft(adapter)
    staging.on_rank_zero(save_file, stored, folder / "adapter_model.safetensors", {"format": "pt"})

    token_ids_by_layer = dict.fromkeys(token_rows, sorted(token_ids))
    config = _adapter_config(model, lora_settings, expert_parameters, token_ids_by_layer)
    staging.on_rank_zero(config.save_pretrained, folder)


def _is_factor_or_score_head(name: str) -> bool:
    is_factor = ".lora_" in name and not name.endswith(added_tokens.ROWS)
    return is_factor or name == "score.weight"


def _gather_token_rows(model: Model, tensors: dict[str, Tensor], ids: list[int]) -> dict[str, Tensor]:
    """Returns the rows of `ids` by layer, with the adapter added, which is how peft stores them.

    A tied head is left out, since it shares the embeddings' rows.
    """
    if not ids:
        return {}
    layer_by_weight: dict[Tensor, str] = {}
    for layer in added_tokens.layers_by_token(model.hf):
        layer_by_weight.setdefault(tensors[f"{layer}.weight"], layer)  # of tied layers, the first is kept
    rows_by_layer = {}
    for layer in layer_by_weight.values():
        parts = []
        for rows, values in merged_rows(model, f"{layer}.weight", tensors):
            _, in_rows = added_tokens.locate(ids, rows)
            parts.append(values[in_rows].float())
        rows_by_layer[layer] = torch.cat(parts)
    return rows_by_layer


def _adapter_config(
    model: Model, lora_settings: lora.Settings, expert_parameters: list[str], token_ids_by_layer: dict[str, list[int]]
) -> Any:
    """Returns peft's config of the adapter. The config names the base model only if that is on the Hub."""
    options: dict[str, Any] = {"task_type": "SEQ_CLS" if model.kind == "score" else "CAUSAL_LM"}
    if expert_parameters:
        options["target_parameters"] = expert_parameters
    if token_ids_by_layer:
        options["trainable_token_indices"] = token_ids_by_layer
    if not model.source.base.is_local:
        options["base_model_name_or_path"], options["revision"] = name_and_revision(model.source.base.name)
    layers = lora.adapted_layers(model.hf)
    transposed = any(layer.fan_in_fan_out for layer in layers.values())
    return lora.peft_config(list(layers), lora_settings, transposed, **options)


# The configs


def _write_configs(model: Model, chat: Chat, folder: Path, dtype: torch.dtype) -> None:
    _write_model_config(model, chat, folder, dtype)
    _write_processor(model, folder)
    if model.kind == "lm":
        _write_generation_config(model, chat, folder)


def _write_processor(model: Model, folder: Path) -> None:
    source = model.source
    write_processor(source.file, folder)
    if source.image_args:
        write_image_args(source.processor, source.image_args, folder)


def _write_model_config(model: Model, chat: Chat, folder: Path, dtype: torch.dtype) -> None:
    config = copy.deepcopy(model.hf.config)
    config.architectures = [type(model.hf).__name__]
    sub_configs = [getattr(config, name) for name in config.sub_configs]
    for part in (config, *filter(None, sub_configs)):
        part.dtype = dtype
        for name in ("auto_map", "_name_or_path"):  # the code that auto_map names is neither used nor exported
            if name in vars(part):
                delattr(part, name)
    if model.kind == "score":
        config.pad_token_id = config.get_text_config().pad_token_id = _scoring_pad_id(chat)
    config.save_pretrained(folder)
    saved = read_json(folder / "config.json")
    original = read_json(model.source.file("config.json"))
    write_json(folder / "config.json", _with_original_keys(saved, original, config.sub_configs))


def _with_original_keys(
    saved: dict[str, Any], original: dict[str, Any], sub_configs: Collection[str] = ()
) -> dict[str, Any]:
    """Returns the `saved` config plus the keys that only the `original` has, other than `_DROPPED_CONFIG_KEYS`.

    transformers 5 renames some keys, such as rope_theta, which earlier versions would then take for unset.
    """
    merged = {key: value for key, value in original.items() if key not in _DROPPED_CONFIG_KEYS} | saved
    if "torch_dtype" in merged:  # transformers 4's name for dtype
        merged["torch_dtype"] = saved.get("dtype")
    for name in sub_configs:
        if saved.get(name) and original.get(name):
            merged[name] = _with_original_keys(saved[name], original[name])
    return merged


def _write_generation_config(model: Model, chat: Chat, folder: Path) -> None:
    """Writes the source's generation config, adding `chat.stop_ids` so that the model stops where it was taught."""
    path = model.source.file("generation_config.json")
    config = read_json(path) if path.is_file() else {"bos_token_id": chat.tokenizer.bos_token_id}
    eos = config.get("eos_token_id")
    eos_ids = [eos] if type(eos) is int else list(eos or [])
    missing = sorted(chat.stop_ids - set(eos_ids))
    if missing:
        config |= {"eos_token_id": eos_ids + missing, "_from_model_config": False}
    write_json(folder / path.name, config)


# The tokenizer


def _write_tokenizer(model: Model, chat: Chat, folder: Path) -> None:
    tokenizer = copy.deepcopy(chat.tokenizer)
    template = chat.template
    if model.kind == "score":
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(_scoring_pad_id(chat))
        tokenizer.padding_side = "right"
        if chat.added_end:  # training appended this token and read the score at it, so the template must too
            template = f"{template}{{% if not add_generation_prompt %}}{chat.added_end}{{% endif %}}"
    # Training's template replaces the tokenizer's, unless it is just the tokenizer's named templates joined into one.
    named_templates = tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {}
    if template is not None and template != as_one_template(named_templates):
        tokenizer.chat_template = template
    tokenizer.init_kwargs.pop("auto_map", None)
    tokenizer.save_pretrained(folder)
    _respell_for_transformers_4(folder / "tokenizer_config.json")


def _respell_for_transformers_4(path: Path) -> None:
    """Rewrites a tokenizer's config in the spellings that transformers 4 reads too."""
    config = read_json(path)
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    write_json(path, config)


def _scoring_pad_id(chat: Chat) -> int:
    """Returns a pad id that no conversation ends with. transformers' classifiers read the last token before the pad."""
    tokenizer = chat.tokenizer
    vocabulary = tokenizer.get_vocab()
    special = [index for index, token in tokenizer.added_tokens_decoder.items() if token.special]
    # The last resort is an ordinary token. A pad token is matched in text by its spelling in the vocabulary, so that
    # spelling must occur in no text. Ġ and ▁ are how vocabularies spell a space, and Ā and ā the bytes 0 and 1.
    never_in_text = [index for token, index in vocabulary.items() if token[0] in "Ġ▁Āā" and len(token) > 1]
    candidates = [
        tokenizer.pad_token_id,
        *sorted(special, reverse=True),
        *sorted(never_in_text, reverse=True),  # the highest ids are the rarest tokens
        vocabulary.get("Ā"),
    ]
    vocab_size = chat.source.text_config.vocab_size
    usable = [index for index in candidates if index is not None and index < vocab_size and index not in chat.final_ids]
    require(usable, f"The tokenizer of {chat.source.name} has no token to pad with other than EOS. Add a pad token.")
    return usable[0]
