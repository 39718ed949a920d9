"""--quantize: which of a model's layers are held in 4 bits, and which models cannot be."""

from typing import TYPE_CHECKING, Literal

from torch import nn

from common.kernels import nf4
from common.messages import Stop, require

if TYPE_CHECKING:  # model.py imports this file
    from common.model.model import Model

Quantize = Literal["nf4"] | None


def why_not(model: "Model") -> str | None:
    """The reason that `model` cannot be quantised, with the remedy."""
    from transformers.pytorch_utils import Conv1D

    source = model.source
    in_blocks = [module for block in model.blocks for module in block.modules()]
    has_fused_experts = model.experts or any(_has_stacked_matrices(module) for module in in_blocks)
    if has_fused_experts:
        return "most of its weights are fused experts, which bitsandbytes has no format for. Leave the flag out"
    if any(isinstance(module, Conv1D) for module in in_blocks):
        return "its layers are not torch's Linear. Leave the flag out"
    if source.base.note.get("quantize"):
        return (
            f"{source.base.name} is a quantised base plus an adapter, and quantising that sum would round the adapter "
            "away. Pass that run's adapter/ in its place"
        )
    return None


def _has_stacked_matrices(module: nn.Module) -> bool:
    """Finds fused experts that transformers has not given its usual interface. A convolution is 1 wide somewhere."""
    return any(weight.dim() > 2 and min(weight.shape) > 1 for weight in module.parameters(recurse=False))


def quantise(model: "Model", decoder: nn.Module) -> None:
    """Replace the decoder's frozen linear layers, before they have weights. The embeddings and the head stay."""
    if reason := why_not(model):
        raise Stop(f"{model.source.name} cannot be quantised to nf4: {reason}.")
    trains_all = not model.lora and any(parameter.requires_grad for parameter in model.parameters())
    require(not trains_all, "--quantize holds only frozen weights. Add --lora-rank 16.")
    for name, module in list(decoder.named_modules()):
        # The type must match exactly, as in transformers' use of bitsandbytes, since a router may subclass Linear.
        if type(module) is nn.Linear and module is not model.output_layer and ".lora_" not in name:
            decoder.set_submodule(name, nf4.NF4Linear(module))


def layers(hf: nn.Module) -> dict[str, nf4.NF4Linear]:
    """The quantised layers, by the name that each one's weight has without LoRA's wrapper."""
    return {
        f"{name.removesuffix('.base_layer')}.weight": module
        for name, module in hf.named_modules()
        if isinstance(module, nf4.NF4Linear)
    }
