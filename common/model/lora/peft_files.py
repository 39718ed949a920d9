"""Reads a peft adapter that a model starts from. Loading adds it to the stored weights, a few rows at a time."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from common.files import read_json
from common.hub import ADAPTER_CONFIG
from common.messages import Stop
from common.model.weights.tensorfile import Stored, read_header

TOKEN_ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"
_UNSUPPORTED_OPTIONS = ("use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication", "target_parameters")
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
# The parts that peft adds to a key. Without them, the key names a layer of the plain model.
_WRAPPER_NAMES = re.compile(r"^base_model\.model\.|\.(base_layer|default|modules_to_save)(?=\.)")


class Delta(NamedTuple):
    """What an adapter adds to one weight: scale * B @ A, or its transpose."""

    a: Stored  # (rank, inputs)
    b: Stored  # (outputs, rank)
    scale: float
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        outputs, inputs = self.b.shape[0], self.a.shape[1]
        return (inputs, outputs) if self.transposed else (outputs, inputs)

    def read(self, rows: range) -> Tensor:
        a, b = self.a.read().float(), self.b.read().float()
        left, right = (a.T, b.T) if self.transposed else (b, a)
        return self.scale * (left[rows.start : rows.stop] @ right)


def total_change(deltas: list[Delta], rows: range) -> Tensor:
    """What several adapters add to these rows of one weight."""
    return torch.stack([delta.read(rows) for delta in deltas]).sum(0)


class TokenRows(NamedTuple):
    """Trained rows that replace the rows of the tokens `ids`."""

    ids: list[int]
    values: Stored


class Adapter(NamedTuple):
    """What an adapter changes, by the names of the model's tensors."""

    deltas: dict[str, Delta]
    token_rows: dict[str, TokenRows]
    replaced: dict[str, Stored]  # tensors that the adapter holds whole
    untied: list[str]  # the replaced tensors in `modules_to_save`. peft trains a copy of each, which breaks any tie

    def renamed(self, rename: Callable[[str], str]) -> "Adapter":
        return Adapter(
            {rename(name): delta for name, delta in self.deltas.items()},
            {rename(name): rows for name, rows in self.token_rows.items()},
            {rename(name): stored for name, stored in self.replaced.items()},
            [rename(name) for name in self.untied],
        )


def unsupported_adapter(path: Path, problem: str) -> Stop:
    """Returns the error to raise for the adapter whose weights are in the file `path`."""
    return Stop(
        f"The adapter in {path.parent} is not plain LoRA for this model ({problem}). Merge it with peft's "
        "merge_and_unload(), and pass the saved result."
    )


def read_adapter(path: Path) -> Adapter:
    """Reads the config and the header of the adapter whose weights are in the file `path`."""
    config: dict[str, Any] = read_json(path.with_name(ADAPTER_CONFIG))
    _require_plain_lora(path, config)
    unclaimed = {_WRAPPER_NAMES.sub("", key): tensor for key, tensor in read_header(path).items()}
    deltas = _pop_deltas(path, config, unclaimed)
    token_rows = _pop_token_rows(path, config, unclaimed)
    # Whatever the two pops left is a whole tensor, which replaces the model's. ".token_adapter." is one more
    # wrapper's name, kept until here because `_pop_token_rows` finds its keys by it.
    replaced = {key.replace(".token_adapter.", "."): tensor for key, tensor in unclaimed.items()}
    modules_to_save = tuple(config.get("modules_to_save") or ())
    module_by_key = {key: key.rpartition(".")[0] for key in replaced}  # without ".weight" or ".bias"
    untied = [key for key, module in module_by_key.items() if module.endswith(modules_to_save)]
    return Adapter(deltas, token_rows, replaced, untied)


def _require_plain_lora(path: Path, config: dict[str, Any]) -> None:
    peft_type = config.get("peft_type") or "no type"
    if peft_type != "LORA":
        raise unsupported_adapter(path, peft_type)
    options = [name for name in _UNSUPPORTED_OPTIONS if config.get(name)]
    if options:
        raise unsupported_adapter(path, ", ".join(options))
    initialisation = str(config.get("init_lora_weights"))
    if initialisation.startswith(_INITS_THAT_CHANGE_THE_BASE):
        raise unsupported_adapter(path, initialisation)


def _pop_deltas(path: Path, config: dict[str, Any], stored: dict[str, Stored]) -> dict[str, Delta]:
    """Takes every pair of factors A and B out of `stored`. Stops if any other "lora_" tensor remains."""
    deltas = {}
    for a_key in list(stored):
        match = re.fullmatch(r"(.*)\.lora_(A\.weight|embedding_A)", a_key)  # A of a linear layer, or of embeddings
        if not match:
            continue
        layer, a_suffix = match.groups()
        b_key = f"{layer}.lora_{a_suffix.replace('A', 'B')}"
        if b_key not in stored:
            raise unsupported_adapter(path, f"{b_key} is missing")
        a, b = stored.pop(a_key), stored.pop(b_key)
        scale = _scale(config, layer, rank=a.shape[0])
        deltas[f"{layer}.weight"] = Delta(a, b, scale, transposed="embedding" in a_suffix)
    for key in stored:
        if "lora_" in key:
            raise unsupported_adapter(path, key)
    return deltas


def _scale(config: dict[str, Any], layer: str, rank: int) -> float:
    """Returns the factor on B @ A. The first entry of `alpha_pattern` that matches `layer` overrides `lora_alpha`."""
    alpha = config["lora_alpha"]
    for pattern, layer_alpha in (config.get("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", layer):  # the whole name, or its end after a dot
            alpha = layer_alpha
            break
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _pop_token_rows(path: Path, config: dict[str, Any], stored: dict[str, Stored]) -> dict[str, TokenRows]:
    """Takes the trained rows of single tokens out of `stored`."""
    token_rows = {}
    for key in list(stored):
        if not key.endswith(TOKEN_ROWS_SUFFIX):
            continue
        layer = key.removesuffix(TOKEN_ROWS_SUFFIX)
        ids = _trained_ids(config, layer) or []
        if len(ids) != stored[key].shape[0]:
            raise unsupported_adapter(path, f"{key} does not fit trainable_token_indices")
        token_rows[f"{layer}.weight"] = TokenRows(ids, stored.pop(key))
    return token_rows


def _trained_ids(config: dict[str, Any], layer: str) -> list[int] | None:
    """Returns the ids of the tokens whose rows in `layer` were trained.

    The config has one list of ids, or a list for each layer. A layer that it does not name gets the first list.
    """
    indices = config.get("trainable_token_indices")
    if not isinstance(indices, dict):
        return indices
    for name, ids in indices.items():
        if layer.endswith(name):
            return ids
    return next(iter(indices.values()))
