"""What transformers, and peft on top of it, have no public name for."""

import inspect
import sys
from typing import Any

import torch


def from_config(model_class: Any, config: Any) -> Any:
    """Build a model in fp32, with eager attention, and with grouped matmuls for any experts."""
    experts = {"experts_implementation": "grouped_mm"} if model_class._can_set_experts_implementation() else {}
    return model_class._from_config(config, dtype=torch.float32, attn_implementation="eager", **experts)


def mark_uninitialised(module: Any) -> None:
    module._is_hf_initialized = False


def supports_sdpa(model: Any) -> bool:
    return model._supports_sdpa


def takes_other_attention(model: Any) -> bool:
    return getattr(model, "_supports_attention_backend", False)


def set_attention(model: Any, config: Any, name: str) -> None:
    """Set the attention of the part that `config` describes, if the model allows it.

    The public setter would change a vision tower's too.
    """
    if model._can_set_attn_implementation():
        config._attn_implementation = name


def attention_of(config: Any) -> str:
    return config._attn_implementation


def use_plain_delta_rule(layer: Any) -> None:
    """Make all layers of this one's architecture use transformers' plain delta rule.

    Where flash-linear-attention is installed, transformers calls that instead, and has no switch.
    """
    modelling = sys.modules[type(layer).__module__]
    function: Any = getattr(modelling, "torch_chunk_gated_delta_rule", None)
    if isinstance(function, torch.nn.Module):  # as the package `kernels` wraps it
        function = inspect.getclosurevars(function.forward).nonlocals["func"]
    if function:
        setattr(modelling, function.__name__, inspect.unwrap(function))


def set_weight_conversions(model: Any, rules: list[Any]) -> None:
    """Set the conversions of weights that saving reverts."""
    model._weight_conversions = rules


def disable_adapters(layer: Any, disabled: bool) -> None:
    """Turn adapters off or on. peft's `enable_adapters` would also change requires_grad, behind FSDP's back."""
    layer._disable_adapters = disabled
