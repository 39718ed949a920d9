"""LoRA through peft: adapters on every linear layer of the text model's blocks. layers/experts.py adapts experts."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.messages import Stop, first_line
from common.model.lora.peft_files import Delta
from common.private import of_transformers


class Settings(NamedTuple):
    rank: int
    alpha: float


class Rounding:
    """Measures how much of an adapter is lost when its sum with the weights is rounded to `dtype`.

    A change of under half a unit in the last place vanishes. The share that is kept is the projection of the
    rounded change on the true change. To first order, the model keeps the same share of what the adapter gained.
    """

    TOLERANCE = 0.02  # the largest share that may be lost

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._rounded_dot_true = 0.0  # the dot product of the rounded change and the true one
        self._true_dot_true = 0.0  # the squared norm of the true change

    def add(self, weights: Tensor, change: Tensor) -> Tensor:
        """Returns weights + change in fp32, and records what rounding that sum would lose."""
        total = weights.float() + change
        self._rounded_dot_true += (self._rounded_change(weights, total) * change).double().sum().item()
        self._true_dot_true += change.double().square().sum().item()
        return total

    def _rounded_change(self, before: Tensor, after: Tensor) -> Tensor:
        return after.to(self._dtype).float() - before.to(self._dtype).float()

    @property
    def lost(self) -> float:
        """The share of all changes so far that rounding loses."""
        if not self._true_dot_true or self._dtype == torch.float32:
            return 0.0
        return 1 - self._rounded_dot_true / self._true_dot_true


def peft_config(targets: list[str], settings: Settings, transposed: bool, **options: Any) -> Any:
    """Returns the `LoraConfig` that adapts the layers named in `targets`."""
    from peft import LoraConfig

    # The targets become a regular expression, because peft rewrites lists of names for some mixtures of experts.
    pattern = "|".join(sorted({_in_any_block(name) for name in targets}))
    return LoraConfig(
        r=settings.rank, lora_alpha=settings.alpha, target_modules=pattern, fan_in_fan_out=transposed, **options
    )


def _in_any_block(name: str) -> str:
    """Returns a regular expression for a module's name, in which each index matches any number."""
    return r"\.".join(r"\d+" if part.isdigit() else part for part in name.split("."))


def add_adapters(model: nn.Module, blocks: list[nn.Module], settings: Settings) -> None:
    """Has peft wrap every linear layer in `blocks`."""
    from peft import inject_adapter_in_model
    from transformers.pytorch_utils import Conv1D

    # Types must match exactly, since a router may subclass Linear. Fused experts are parameters, not layers.
    layers = {module for block in blocks for module in block.modules() if type(module) in (nn.Linear, Conv1D)}
    targets = [name for name, module in model.named_modules() if module in layers]
    transposed = any(isinstance(layer, Conv1D) for layer in layers)
    try:
        inject_adapter_in_model(peft_config(targets, settings, transposed), model, low_cpu_mem_usage=True)
    except (ValueError, TypeError, NotImplementedError) as error:
        cause = first_line(error) if targets else "its blocks have no plain linear layer"
        raise Stop(f"LoRA cannot adapt {type(model).__name__} ({cause}). Train it without --lora-rank.") from None


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    """Returns peft's wrappers, by name."""
    return {name: module for name, module in model.named_modules() if hasattr(module, "base_layer")}


def stack_adapters(
    factors: dict[str, Tensor], earlier: dict[str, list[Delta]], settings: Settings
) -> tuple[dict[str, Tensor], Settings]:
    """Returns one adapter of a higher rank that adds what `factors` and the `earlier` deltas do together.

    `factors` has the trained adapter's A and B by name. `earlier` maps a weight's name to the loaded adapters' deltas.
    Every weight in `earlier` has factors, since callers first ask `fits_one_adapter`.
    A layer that needs a lower rank than the others is padded with zeros.
    """
    scale = settings.alpha / settings.rank
    earlier_rank_by_layer = [sum(delta.a.shape[0] for delta in deltas) for deltas in earlier.values()]
    rank = settings.rank + max(earlier_rank_by_layer)
    stacked = {}
    for name, factor in factors.items():
        layer, _, side = name.partition(".lora_")
        deltas = earlier.get(f"{layer}.weight", [])
        if side.startswith("A"):  # (rank, inputs), after any dimension of experts
            earlier_factors = [delta.a.read().float() for delta in deltas]
            factor = torch.cat([factor.cpu(), *earlier_factors], dim=-2)
            factor = F.pad(factor, (0, 0, 0, rank - factor.shape[-2]))
        elif side.startswith("B"):  # (outputs, rank)
            # The stacked adapter has one scale, so an earlier B is rescaled from its delta's scale to that one.
            earlier_factors = [delta.scale / scale * delta.b.read().float() for delta in deltas]
            factor = torch.cat([factor.cpu(), *earlier_factors], dim=-1)
            factor = F.pad(factor, (0, rank - factor.shape[-1]))
        stacked[name] = factor
    return stacked, Settings(rank, alpha=scale * rank)


def as_in_peft(adapters: dict[str, Tensor]) -> tuple[dict[str, Tensor], list[str]]:
    """Returns the tensors of an adapter's file, and the names of the experts' parameters that it adapts."""
    stored = {}
    expert_parameters = []
    for name, value in adapters.items():
        if value.dim() == 3:  # a factor of fused experts. peft holds the factors of all experts as one matrix
            layer, side, parameter = name.rsplit(".", 2)
            if side == "lora_A":
                expert_parameters.append(f"{layer}.{parameter}")
                value = value.flatten(0, 1)  # (experts * rank, inputs)
            else:
                value = value.permute(1, 2, 0).flatten(1).contiguous()  # (outputs, rank * experts)
            # peft wraps a module of experts once for each parameter, so the last parameter's wrapper is the outermost.
            names_in_module = [other for other in adapters if other.startswith(f"{layer}.{side}.")]
            depth = len(names_in_module) - 1 - names_in_module.index(name)  # how many wrappers lie outside this one
            name = f"{layer}{'.base_layer' * depth}.{side}.weight"
        stored[f"base_model.model.{name.replace('.default.', '.')}"] = value
    return stored, expert_parameters


@contextmanager
def adapters_off(model: Any) -> Iterator[None]:
    """Inside the block, `model` computes what its base model does, so it can serve as its own reference."""
    layers = adapted_layers(model).values()
    scales = {experts: experts.scale for experts in getattr(model, "experts", ())}
    model.token_rows.is_on = False
    for experts in scales:
        experts.scale = 0.0
    for layer in layers:
        of_transformers.disable_adapters(layer, True)
    try:
        yield
    finally:
        model.token_rows.is_on = True
        for layer in layers:
            of_transformers.disable_adapters(layer, False)
        for experts, scale in scales.items():
            experts.scale = scale
