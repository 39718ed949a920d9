"""--add-tokens: the rows of the embeddings and the head that new tokens get, and how LoRA trains just those."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from common.model.tensorfile import Stored

ROWS = "lora_rows"  # a layer's parameter that is added to its weight's new rows
_AT_ONCE = 4096


def layers_by_token(model: Any) -> dict[str, nn.Module]:
    """Those that have a row for each token."""
    size, head = model.config.get_text_config().vocab_size, model.get_output_embeddings()
    return {
        name: module
        for name, module in model.named_modules()
        if module is head or (isinstance(module, nn.Embedding) and module.num_embeddings == size)
    }


def read_rows(stored: Stored, rows: range, new_ids: range) -> Tensor:
    """A new token's row is the mean of the old tokens'. It may lie past the stored rows, or in their padding."""
    values = torch.zeros(len(rows), *stored.shape[1:])
    if old := range(rows.start, min(rows.stop, stored.shape[0])):
        values[: len(old)] = stored.read(old)
    if new := range(max(rows.start, new_ids.start), min(rows.stop, new_ids.stop)):
        known = range(min(new_ids.start, stored.shape[0]))
        parts = (stored.read(known[start : start + _AT_ONCE]) for start in range(0, len(known), _AT_ONCE))
        total = torch.stack([part.double().sum(0) for part in parts]).sum(0)
        values[new.start - rows.start : new.stop - rows.start] = total / len(known)
    return values


def add_adapters(model: Any, new_ids: range) -> list[Any]:
    """Returns the layers. Those that are tied share one."""
    layers: list[Any] = list(layers_by_token(model).values())
    shared: dict[Tensor, nn.Parameter] = {}
    for layer in layers:
        rows = nn.Parameter(torch.empty(len(new_ids), layer.weight.shape[1], device="meta"))
        layer.register_parameter(ROWS, shared.setdefault(layer.weight, rows))
    return layers


@contextmanager
def adapted(layers: list[Any], new_ids: range) -> Iterator[None]:
    """Inside, each layer's `weight` has its adapter added."""
    summed: dict[Tensor, Tensor] = {}
    for layer in layers:
        if (weight := layer.weight) not in summed:
            ids = torch.arange(new_ids.start, new_ids.stop, device=weight.device)
            summed[weight] = weight.index_add(0, ids, getattr(layer, ROWS).to(weight.dtype))
        vars(layer)["weight"] = summed[weight]  # it hides the layer's own
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["weight"]
