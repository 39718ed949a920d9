"""What a model's config says about how it can be built and run. The rules name no architecture."""

from typing import Any

from common.hub import ModelSource
from common.messages import require
from common.private import of_transformers


def model_class(source: ModelSource, head: str) -> Any:
    """transformers' class for this model with a "lm" or a "score" head. A multimodal model is built whole."""
    from transformers.models.auto import modeling_auto as auto

    config, kind = source.config, type(source.config)
    multimodal = source.text_config is not config and kind in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    language = auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if multimodal else auto.MODEL_FOR_CAUSAL_LM_MAPPING
    encoder = config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
    require(
        kind in language and not encoder and not getattr(config, "is_encoder_decoder", False),
        f"{source.name} ({config.model_type}) is not a decoder-only language model. Choose one that is.",
    )
    if head == "lm":
        require(not is_classifier(source), f"{source.name} is a reward model. Pass a language model here.")
        return language[kind]
    require(
        kind in auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
        f"transformers has no sequence classifier for {config.model_type}, so a reward model trained from "
        f"{source.name} could not be loaded. Choose a model of another family.",
    )
    require(
        not is_classifier(source) or config.num_labels == 1,
        f"{source.name} has {config.num_labels} labels, but a reward model has one. Start from a language model.",
    )
    return auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[kind]


def is_classifier(source: ModelSource) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in source.config.architectures or [])


def windows(config: Any) -> list[int | None]:
    """The sliding window that the config gives each attention layer."""
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds if kind != "linear_attention"]


def rope_switch_length(config: Any) -> int | None:
    """The length past which RoPE changes its frequencies for a whole sequence, if it ever does."""
    rope = getattr(config, "rope_parameters", None) or {}
    for layer in [rope] if "rope_type" in rope else rope.values():
        if isinstance(layer, dict) and (layer.get("rope_type") == "longrope" or "short_mscale" in layer):
            return layer.get("original_max_position_embeddings") or config.max_position_embeddings
    return None


def why_not_packed(model: Any, config: Any, max_length: int, delta_nets: int) -> str | None:
    """A reason that a short probe could miss, or could crash on."""
    kinds = list(getattr(config, "layer_types", None) or ())
    known = {
        "full_attention",
        "sliding_attention",
        *["linear_attention"] * (kinds.count("linear_attention") == delta_nets),
    }
    other_layers = set(kinds) - known
    if other_layers:
        return f"it has {', '.join(sorted(other_layers))} layers, which would mix the sequences of a pack"
    if not (delta_nets or of_transformers.takes_other_attention(model)):  # theirs can, without saying so
        return "its attention cannot be replaced"
    if getattr(config, "attention_chunk_size", None) or getattr(config, "attn_temperature_tuning", False):
        return "its attention depends on a token's place in the row"
    if getattr(config, "index_topk", None):
        return "its attention picks keys by an index over the whole row"
    if max_length > (rope_switch_length(config) or max_length):
        return f"its RoPE changes for sequences past {rope_switch_length(config)} tokens, and --max-length allows those"
    return None
