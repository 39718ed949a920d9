"""What transformers, and peft on top of it, have no public name for."""

from typing import Any

import torch


def from_config(kind: Any, config: Any) -> Any:
    """In fp32, with eager attention, and with grouped matmuls for any experts."""
    experts = {"experts_implementation": "grouped_mm"} if kind._can_set_experts_implementation() else {}
    return kind._from_config(config, dtype=torch.float32, attn_implementation="eager", **experts)


def mark_uninitialised(module: Any) -> None:
    module._is_hf_initialized = False


def supports_sdpa(model: Any) -> bool:
    return model._supports_sdpa


def takes_other_attention(model: Any) -> bool:
    return getattr(model, "_supports_attention_backend", False)


def set_attention(model: Any, config: Any, name: str) -> None:
    """Of the part that `config` describes, if the model allows it. The public setter changes a vision tower too."""
    if model._can_set_attn_implementation():
        config._attn_implementation = name


def attention_of(config: Any) -> str:
    return config._attn_implementation


def set_weight_conversions(model: Any, rules: list[Any]) -> None:
    """Those that saving reverts."""
    model._weight_conversions = rules


def disable_adapters(layer: Any, disabled: bool) -> None:
    """peft's `enable_adapters` would also change requires_grad, behind FSDP's back."""
    layer._disable_adapters = disabled
