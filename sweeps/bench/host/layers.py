"""The operations that the host must issue for one layer."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from common import distributed
from common.data import Group
from common.hub import ModelSource
from common.kernels.cpu import native
from common.model import Pack
from common.model.packs.packing import Piece
from common.private.of_torch import TorchDispatchMode
from sweeps.bench.host.measuring import Finding, counting, loaded, source_of

_PAIR = Group([1, 2, 3], [[4, 5], [6, 7]])


class _Operations(TorchDispatchMode):
    """Counts the operations for which a GPU would run a kernel."""

    count = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_free = function.is_view or any(word in str(function) for word in ("empty", "view"))
        if not is_free:
            self.count += 1
        return function(*args, **(kwargs or {}))


def operations_in_a_layer(source: ModelSource, lora_rank: int) -> int:
    """The operations in a layer's forward and backward. Each of our kernels counts as one, and FSDP's copies do not."""
    model = loaded(source, lora_rank=lora_rank)
    decoder = model.hf.base_model
    count_by_depth = {}
    for depth in (2, 3):
        decoder.layers = torch.nn.ModuleList(model.blocks[:depth])
        model.zero_grad()
        with _Operations() as operations, counting(native, "call") as kernels:
            model(Pack([Piece(_PAIR, 0, 0)], "shared", distributed.device())).sum().backward()
        count_by_depth[depth] = operations.count + len(kernels)
    return count_by_depth[3] - count_by_depth[2]


def findings(folder: Path) -> Iterator[Finding]:
    source = source_of("qwen2-narrow", folder)
    plain = operations_in_a_layer(source, lora_rank=0)
    adapted = operations_in_a_layer(source, lora_rank=16)
    yield Finding("Operations in a layer with LoRA", f"{adapted}, and {plain} without", "Under 90", adapted < 90)
