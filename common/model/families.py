"""What a model's config says about how it can be built and run. The rules name no architecture."""

import functools
from typing import Any

from common.hub import ModelSource
from common.messages import require
from common.private import of_transformers


def model_class(source: ModelSource, head: str) -> Any:
    """transformers' class for this model with an "lm" or a "score" head. A multimodal model is built whole."""
    language_model = _language_model_class(source)  # a reward model too must be a decoder-only language model
    if head == "lm":
        require(not is_classifier(source), f"{source.name} is a reward model. Pass a language model here.")
        return language_model
    return _classifier_class(source, language_model)


def _language_model_class(source: ModelSource) -> Any:
    from transformers.models.auto import modeling_auto as auto

    config = source.config
    is_multimodal = source.text_config is not config and type(config) in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    classes = auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if is_multimodal else auto.MODEL_FOR_CAUSAL_LM_MAPPING
    is_masked_lm = config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    is_encoder = is_masked_lm and not getattr(config, "is_decoder", False)
    require(
        type(config) in classes and not is_encoder and not getattr(config, "is_encoder_decoder", False),
        f"{source.name} ({config.model_type}) is not a decoder-only language model. Choose one that is.",
    )
    return classes[type(config)]


def _classifier_class(source: ModelSource, language_model: Any) -> Any:
    from transformers.models.auto import modeling_auto as auto

    config = source.config
    require(
        not is_classifier(source) or config.num_labels == 1,
        f"{source.name} has {config.num_labels} labels, but a reward model has one. Start from a language model.",
    )
    if type(config) in auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
    require(
        type(config) in auto.MODEL_MAPPING,
        f"transformers cannot build {config.model_type} without its head, so {source.name} cannot get a score head. "
        "Choose a model of another family.",
    )
    return _generic_classifier(language_model)


@functools.cache
def _generic_classifier(language_model: Any) -> Any:
    """The classifier that transformers would define for this family."""
    from transformers.conversion_mapping import (
        get_checkpoint_conversion_mapping,
        register_checkpoint_conversion_mapping,
    )
    from transformers.modeling_layers import GenericForSequenceClassification

    family = next(base for base in language_model.__mro__ if base.__name__.endswith("PreTrainedModel"))
    name = family.__name__.replace("PreTrainedModel", "ForSequenceClassification")
    if renamings := get_checkpoint_conversion_mapping(language_model.__name__):  # the same files must load into it
        register_checkpoint_conversion_mapping(name, renamings, overwrite=True)
    # transformers reads the source of a class's module, to learn whether its attention can be replaced.
    attributes = {"base_model_prefix": language_model.base_model_prefix, "__module__": language_model.__module__}
    return type(name, (GenericForSequenceClassification, family), attributes)


def is_classifier(source: ModelSource) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in source.config.architectures or [])


def windows(config: Any) -> list[int | None]:
    """The sliding window that the config gives each attention layer. Layers of linear attention are left out."""
    window = getattr(config, "sliding_window", None) or None
    # A config without layer types applies its window, if it has one, to every layer.
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    attention_types = [layer_type for layer_type in layer_types if layer_type != "linear_attention"]
    return [window if layer_type == "sliding_attention" else None for layer_type in attention_types]


def rope_can_switch(config: Any, max_length: int) -> bool:
    """Whether a sequence of up to `max_length` tokens can be long enough to change RoPE's frequencies."""
    switch_length = _rope_switch_length(config)
    if not switch_length:
        return False
    return max_length > switch_length


def _rope_switch_length(config: Any) -> int | None:
    """The length past which RoPE changes its frequencies for a whole sequence, if it ever does."""
    parameters = getattr(config, "rope_parameters", None) or {}
    # The config has either one dict of RoPE parameters, or one for each type of layer.
    ropes = [parameters] if "rope_type" in parameters else parameters.values()
    for rope in ropes:
        if isinstance(rope, dict) and (rope.get("rope_type") == "longrope" or "short_mscale" in rope):
            return rope.get("original_max_position_embeddings") or config.max_position_embeddings
    return None


def why_not_packed(model: Any, config: Any, max_length: int, delta_nets: int) -> str | None:
    """A reason that the model cannot run packs, of a kind that the self-check's short text could miss or crash on.

    `delta_nets` is the number of its linear-attention layers that we can replace.
    """
    if unknown := _unknown_layer_types(config, delta_nets):
        return f"it has {', '.join(sorted(unknown))} layers, which would mix the sequences of a pack"
    # Models with DeltaNet layers accept a replacement for their attention, although they do not declare it.
    if not delta_nets and not of_transformers.takes_other_attention(model):
        return "its attention cannot be replaced"
    if getattr(config, "attention_chunk_size", None) or getattr(config, "attn_temperature_tuning", False):
        return "its attention depends on a token's place in the row"
    if getattr(config, "index_topk", None):
        return "its attention picks keys by an index over the whole row"
    if rope_can_switch(config, max_length):
        switch_length = _rope_switch_length(config)
        return f"its RoPE changes for sequences past {switch_length} tokens, and --max-length allows those"
    return None


def _unknown_layer_types(config: Any, delta_nets: int) -> set[str]:
    layer_types = list(getattr(config, "layer_types", None) or ())
    known = {"full_attention", "sliding_attention"}
    if layer_types.count("linear_attention") == delta_nets:  # we can replace every one of them
        known.add("linear_attention")
    return set(layer_types) - known
