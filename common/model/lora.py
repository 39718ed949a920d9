"""LoRA through peft: adapters on every linear layer of the text model's blocks. experts.py has those of experts."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from common.messages import Stop, first_line
from common.private import of_transformers


class Settings(NamedTuple):
    rank: int
    alpha: float


class Rounding:
    """Measures how much of an adapter is lost when its sum with the weights is rounded to `dtype`.

    A change of under half a unit in the last place vanishes. To first order, the model keeps the share of its gain
    that the rounded change has along the true one.
    """

    MATTERS = 0.02

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype, self._kept, self._whole = dtype, 0.0, 0.0

    def add(self, weights: Tensor, change: Tensor) -> Tensor:
        total = weights.float() + change
        self._kept += ((total.to(self._dtype).float() - weights.to(self._dtype).float()) * change).double().sum().item()
        self._whole += change.double().square().sum().item()
        return total

    @property
    def lost(self) -> float:
        return 1 - self._kept / self._whole if self._whole and self._dtype != torch.float32 else 0.0


def peft_config(targets: list[str], settings: Settings, transposed: bool, **more: Any) -> Any:
    from peft import LoraConfig

    # A regular expression, because peft rewrites lists of names for some mixtures of experts.
    pattern = "|".join(sorted({r"\.".join(r"\d+" if p.isdigit() else p for p in name.split(".")) for name in targets}))
    return LoraConfig(
        r=settings.rank, lora_alpha=settings.alpha, target_modules=pattern, fan_in_fan_out=transposed, **more
    )


def add_adapters(model: nn.Module, blocks: list[nn.Module], settings: Settings) -> None:
    from peft import inject_adapter_in_model
    from transformers.pytorch_utils import Conv1D

    # Exact types: a router may subclass Linear. Fused experts are parameters, not layers.
    layers = {module for block in blocks for module in block.modules() if type(module) in (nn.Linear, Conv1D)}
    targets = [name for name, module in model.named_modules() if module in layers]
    transposed = any(isinstance(layer, Conv1D) for layer in layers)
    try:
        inject_adapter_in_model(peft_config(targets, settings, transposed), model, low_cpu_mem_usage=True)
    except (ValueError, TypeError, NotImplementedError) as error:
        cause = first_line(error) if targets else "its blocks have no plain linear layer"
        raise Stop(f"LoRA cannot adapt {type(model).__name__} ({cause}). Train it without --lora-rank.") from None


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "base_layer")}


def as_in_peft(adapters: dict[str, Tensor]) -> tuple[dict[str, Tensor], list[str]]:
    """The tensors of an adapter's file, and the experts' parameters that it adapts.

    peft wraps a module of experts once for each parameter, in their order, and holds each factor as one matrix.
    """
    stored, stacked = {}, []
    for name, value in adapters.items():
        if value.dim() == 3:
            layer, side, key = name.rsplit(".", 2)
            keys = [other for other in adapters if other.startswith(f"{layer}.{side}.")]
            stacked += [f"{layer}.{key}"] * (side == "lora_A")
            name = f"{layer}{'.base_layer' * keys[::-1].index(name)}.{side}.weight"
            value = value.flatten(0, 1) if side == "lora_A" else value.permute(1, 2, 0).flatten(1).contiguous()
        stored[f"base_model.model.{name.replace('.default.', '.')}"] = value
    return stored, stacked


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """Inside the block, `model` is its base model. That makes it its own reference."""
    layers, scales = adapted_layers(model).values(), {each: each.scale for each in getattr(model, "experts", ())}
    for experts in scales:
        experts.scale = 0.0
    for layer in layers:
        of_transformers.disable_adapters(layer, True)
    try:
        yield
    finally:
        for layer in layers:
            of_transformers.disable_adapters(layer, False)
        for experts, scale in scales.items():
            experts.scale = scale
