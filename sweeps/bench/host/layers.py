"""Issuing a pack: a model of real depth, so narrow that nearly all its time is the host's."""

import copy
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from common import distributed
from common.data import Group
from common.hub import ModelSource
from common.kernels.cpu import native
from common.model import Model, Pack
from common.model.packs.packing import Piece
from common.private.of_torch import TorchDispatchMode
from sweeps.bench.host.measuring import GPU_FLOPS, Finding, counting, loaded, seconds, source_of
from sweeps.lib.command import ROOT, import_script

_QWEN_05B = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "num_key_value_heads": 2}
_QWEN_05B |= {"head_dim": 64, "vocab_size": 151_936}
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


def _default_pack_on_a_gpu(source: ModelSource, lora_rank: int) -> tuple[int, float]:
    """The tokens in a default pack of `source` at the width of Qwen's 0.5B, and the seconds that a GPU needs for it."""
    wide = copy.copy(source)
    wide.config = wide.text_config = copy.deepcopy(source.config)
    wide.config.update(_QWEN_05B)
    arithmetic = Model(wide, torch.bfloat16, max_length=4096, lora_rank=lora_rank).arithmetic
    tokens = arithmetic.gpu_pack_tokens(80e9)
    return tokens, arithmetic.flops_of(tokens, trained=tokens * 2 / 3, pairs=tokens * 500) / GPU_FLOPS


def _issuing(source: ModelSource, lora_rank: int) -> Finding:
    """The host's time to build and issue a default pack, beside the GPU's time to compute it.

    FSDP gathers once in a step, as on 8 ranks with memory to spare. The head has about as many tiles as on a GPU.
    """
    tokens, gpu_seconds = _default_pack_on_a_gpu(source, lora_rank)
    full_pack = [Piece(Group([1] * 340, [[2] * 340, [3] * 340]), 0, 0)] * (tokens // 1020)

    dpo = import_script(ROOT / "dpo.py")
    model = dpo.load(source, dpo.Args(source.name, precision="fp32", lora_rank=lora_rank, pack_tokens=8))
    model.keeps_gathered = True
    model.head = dataclasses.replace(model.head, tile_elements=0)

    def two_packs() -> None:
        for pack in model.packs([_PAIR] * 2, accumulate=True):
            Pack(full_pack, "shared", distributed.device())  # built at the real size, while a tiny one runs
            model(pack).sum().backward()

    host_seconds = seconds(two_packs) / 2
    where = "Issuing a 0.5B's default pack, with LoRA" if lora_rank else "Issuing a 0.5B's default pack"
    measured = (
        f"{host_seconds / gpu_seconds:.2f}x: {host_seconds * 1e3:.0f} ms for {tokens:,} tokens, "
        f"and the GPU {gpu_seconds * 1e3:.0f}"
    )
    return Finding(where, measured, "0.7x", host_seconds <= 0.7 * gpu_seconds)


def findings(folder: Path) -> Iterator[Finding]:
    source = source_of("qwen2-narrow", folder)
    yield _issuing(source, lora_rank=0)
    yield _issuing(source, lora_rank=16)
    plain = operations_in_a_layer(source, lora_rank=0)
    adapted = operations_in_a_layer(source, lora_rank=16)
    yield Finding("Operations in a layer with LoRA", f"{adapted}, and {plain} without", "Under 90", adapted < 90)
