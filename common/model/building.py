"""Builds transformers' model without weights, and finds and adjusts its parts."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from common import memory
from common.hub import ModelSource
from common.messages import require
from common.model import families
from common.model.layers import attention
from common.private import of_transformers


@memory.no_garbage_collection()
def build_on_meta(source: ModelSource, head: str) -> Any:
    """transformers' model with an "lm" or a "score" head. Its parameters are on the meta device, its buffers real."""
    attention.register()
    model_class = families.model_class(source, head)
    config = _config_for(source, head)
    with torch.device("meta"):
        model = of_transformers.from_config(model_class, config)
    require(
        _has_linear_head(model, head),
        f"The head of {model_class.__name__} is not a single linear layer, so it cannot be trained here. "
        "Choose another model.",
    )
    _initialise_buffers(model)
    return model


def _config_for(source: ModelSource, head: str) -> Any:
    config = copy.deepcopy(source.config)
    config.__dict__.pop("quantization_config", None)  # MXFP4 is dequantised as it is read
    if head == "score":
        config.num_labels = 1
    text_config = config.get_text_config()
    if getattr(text_config, "output_router_logits", False):
        text_config.output_router_logits = False
    return config


def _has_linear_head(model: Any, head: str) -> bool:
    if head == "score":
        layer = getattr(model, "score", None)
        return isinstance(layer, nn.Linear) and layer.bias is None
    return isinstance(model.get_output_embeddings(), nn.Linear)


def _initialise_buffers(model: Any) -> None:
    """Compute the buffers that no checkpoint holds, such as RoPE's frequencies. The meta parameters stay empty."""
    for module in model.modules():
        of_transformers.mark_uninitialised(module)
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()  # fills the zeroed buffers, and does nothing to meta parameters


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """The layers of `module`: the entries of its outermost `ModuleList`s."""
    blocks: list[nn.Module] = []
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            blocks.extend(child)
        else:
            blocks.extend(find_blocks(child))
    return blocks


def apply_rope_by_row(model: nn.Module) -> None:
    """Run length-dependent RoPE on one row at a time. Otherwise the longest row would set all rows' frequencies."""
    for module in model.modules():
        if type(module).__name__.endswith("RotaryEmbedding"):
            module.forward = functools.partial(_rope_by_row, module.forward)


def _rope_by_row(
    rope: Callable[..., tuple[Tensor, ...]], x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, ...]:
    # RoPE takes a row's length from its largest position. Padding has position 0, so it does not count.
    cos_sin_by_row = [rope(x, row[None], *args, **kwargs) for row in position_ids]
    return tuple(torch.cat(rows) for rows in zip(*cos_sin_by_row, strict=True))
