"""A peft adapter that a model starts from. It is added to the stored weights as they are read, a few rows at a time."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from common.files import read_json
from common.hub import ADAPTER_CONFIG
from common.messages import require
from common.model.tensorfile import Stored, read_header

_VARIANTS = "use_dora use_qalora alora_invocation_tokens layer_replication target_parameters trainable_token_indices"
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


class Delta(NamedTuple):
    """scale * B @ A, or its transpose."""

    a: Stored
    b: Stored
    scale: float
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.b.shape[0], self.a.shape[1])[:: -1 if self.transposed else 1]

    def read(self, rows: range) -> Tensor:
        a, b = self.a.read().float(), self.b.read().float()
        left, right = (a.T, b.T) if self.transposed else (b, a)
        return self.scale * (left[rows.start : rows.stop] @ right)


def check_adapter(path: Path, problem: object) -> None:
    require(
        not problem,
        f"The adapter in {path.parent} is not plain LoRA for this model ({problem}). Merge it with peft's "
        "merge_and_unload(), and pass the saved result.",
    )


def read_adapter(path: Path) -> tuple[dict[str, Delta], dict[str, Stored]]:
    """What it adds to weights, and the tensors that it replaces, by their names in the model."""
    config: dict[str, Any] = read_json(path.with_name(ADAPTER_CONFIG))
    check_adapter(path, config.get("peft_type") != "LORA" and config.get("peft_type", "no type"))
    check_adapter(path, ", ".join(name for name in _VARIANTS.split() if config.get(name)))
    check_adapter(path, (start := str(config.get("init_lora_weights"))).startswith(_CHANGE_THE_BASE) and start)
    stored = {
        re.sub(r"^base_model\.model\.|\.(base_layer|default|modules_to_save)(?=\.)", "", key): tensor
        for key, tensor in read_header(path).items()
    }
    deltas = {}
    for key in list(stored):
        if found := re.fullmatch(r"(.*)\.lora_(A\.weight|embedding_A)", key):
            layer, other = found[1], f"{found[1]}.lora_{found[2].replace('A', 'B')}"
            check_adapter(path, other not in stored and f"{other} is missing")
            a, b = stored.pop(key), stored.pop(other)
            patterns = (config.get("alpha_pattern") or {}).items()
            alpha = next((a for name, a in patterns if re.fullmatch(rf"(.*\.)?({name})", layer)), config["lora_alpha"])
            scale = alpha / (math.sqrt(a.shape[0]) if config.get("use_rslora") else a.shape[0])
            deltas[f"{layer}.weight"] = Delta(a, b, scale, "embedding" in found[2])
    check_adapter(path, next((key for key in stored if "lora_" in key), ""))
    return deltas, stored
