"""Single tokens' rows of the embeddings and the head: the new rows of --add-tokens, and the rows that LoRA trains."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from common import distributed
from common.model.weights.tensorfile import Stored

ROWS = "lora_rows"  # names a layer's adapter, (trained tokens, D), which is added to those tokens' rows
_ROWS_AT_ONCE = 4096


def layers_by_token(model: Any) -> dict[str, nn.Module]:
    """Returns, by name, the layers that have a row for each token: the embeddings and the head."""
    vocab_size = model.config.get_text_config().vocab_size
    head = model.get_output_embeddings()
    return {
        name: module
        for name, module in model.named_modules()
        if module is head or (isinstance(module, nn.Embedding) and module.num_embeddings == vocab_size)
    }


def read_rows(stored: Stored, rows: range, new_ids: range) -> Tensor:
    """Reads `rows` of a tensor that has a row for each token. A new token's row is the mean of the old tokens' rows.

    A new token's row may lie past the stored rows, or among those that only pad the stored vocabulary.
    """
    values = torch.zeros(len(rows), *stored.shape[1:])
    stored_rows = range(rows.start, min(rows.stop, stored.shape[0]))
    if stored_rows:
        values[: len(stored_rows)] = stored.read(stored_rows)
    new_rows = range(max(rows.start, new_ids.start), min(rows.stop, new_ids.stop))
    if new_rows:
        old_ids = range(min(new_ids.start, stored.shape[0]))
        values[new_rows.start - rows.start : new_rows.stop - rows.start] = _mean_row(stored, old_ids)
    return values


def _mean_row(stored: Stored, rows: range) -> Tensor:
    starts = range(0, len(rows), _ROWS_AT_ONCE)
    sums = [stored.read(rows[start : start + _ROWS_AT_ONCE]).double().sum(0) for start in starts]
    return torch.stack(sums).sum(0) / len(rows)


def locate(ids: Sequence[int], rows: range) -> tuple[list[int], list[int]]:
    """For the `ids` that lie in `rows`, returns their indices in `ids` and their indices in `rows`."""
    in_ids = [index for index, token in enumerate(ids) if token in rows]
    in_rows = [ids[index] - rows.start for index in in_ids]
    return in_ids, in_rows


class TrainedRows:
    """Gives the embeddings and the head an adapter for the rows of `ids`. Tied layers share one adapter."""

    def __init__(self, model: Any, ids: Sequence[int]) -> None:
        self.ids = list(ids)
        self.is_on = True
        self._base_rows: dict[nn.Module, Tensor] = {}
        self._layers: list[Any] = list(layers_by_token(model).values()) if ids else []
        adapter_by_weight: dict[Tensor, nn.Parameter] = {}
        for layer in self._layers:
            adapter = nn.Parameter(torch.empty(len(ids), layer.weight.shape[1], device="meta"))
            adapter = adapter_by_weight.setdefault(layer.weight, adapter)  # a tied layer gets the earlier layer's
            layer.register_parameter(ROWS, adapter)

    @property
    def weights(self) -> set[Tensor]:
        """Those that have an adapter."""
        return {layer.weight for layer in self._layers}

    @contextmanager
    def added(self) -> Iterator[None]:
        """Inside the block, each layer's `weight` is a temporary tensor: the parameter plus the adapter.

        Nothing changes while `is_on` is false.
        """
        layers = self._layers if self.is_on else []
        adapted: dict[Tensor, Tensor] = {}  # by weight, so that tied layers share one
        for layer in layers:
            weight = layer.weight
            if weight not in adapted:
                index = distributed.put(self.ids, weight.device)
                adapted[weight] = weight.index_add(0, index, getattr(layer, ROWS).to(weight.dtype))
            object.__setattr__(layer, "weight", adapted[weight])  # nn.Module's setattr would insist on a Parameter
        try:
            yield
        finally:
            for layer in layers:
                object.__delattr__(layer, "weight")

    def merge(self) -> None:
        """Adds the adapters into the weights of a sampler's unsharded model, whose decoder reads the weights directly.

        Call it each time the policy's adapters have been copied into this model. The first call saves the rows as they
        were without an adapter, and every call sets the weights' rows to those saved rows plus the current adapter.
        """
        self.is_on = False  # or `added` would add the adapters a second time
        layer_by_weight = {layer.weight: layer for layer in self._layers}  # tied layers count once
        for layer in layer_by_weight.values():
            index = distributed.put(self.ids, layer.weight.device)
            base_rows = self._base_rows.setdefault(layer, layer.weight.index_select(0, index))
            layer.weight.index_copy_(0, index, base_rows + getattr(layer, ROWS))
