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
from common.model.packing import Piece
from common.private.of_torch import TorchDispatchMode
from sweeps.bench.host.measuring import GPU_FLOPS, Finding, counting, loaded, seconds, source_of
from sweeps.command import ROOT, import_script

_QWEN_05B = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "num_key_value_heads": 2}
_QWEN_05B |= {"head_dim": 64, "vocab_size": 151_936}
_PAIR = Group([1, 2, 3], [[4, 5], [6, 7]])


class _Operations(TorchDispatchMode):
    """Counts those that a GPU would run a kernel for."""

    count = 0

    def __torch_dispatch__(self, function: Any, types: Any, given: Any = (), named: Any = None) -> Any:
        self.count += not (function.is_view or any(word in str(function) for word in ("empty", "view")))
        return function(*given, **named or {})


def operations_in_a_layer(source: ModelSource, lora_rank: int) -> int:
    """Forward and backward, with each of our kernels as one, and without FSDP's copies."""
    model, counts = loaded(source, lora_rank=lora_rank), []
    decoder = model.hf.base_model
    for depth in (2, 3):
        decoder.layers = torch.nn.ModuleList(model.blocks[:depth])
        model.zero_grad()
        with _Operations() as operations, counting(native, "call") as kernels:
            model(Pack([Piece(_PAIR, 0, 0)], "shared", distributed.device())).sum().backward()
        counts.append(operations.count + len(kernels))
    return counts[1] - counts[0]


def _issuing(source: ModelSource, lora_rank: int) -> Finding:
    """On 8 ranks with room, FSDP gathers once in a step, as here. The head has about as many tiles as on a GPU."""
    real = copy.copy(source)
    real.config = real.text_config = copy.deepcopy(source.config)
    real.config.update(_QWEN_05B)
    arithmetic = Model(real, torch.bfloat16, max_length=4096, lora_rank=lora_rank).arithmetic
    tokens = arithmetic.gpu_pack_tokens(80e9)
    on_a_gpu = arithmetic.flops_of(tokens, trained=tokens * 2 / 3, pairs=tokens * 500) / GPU_FLOPS
    full = [Piece(Group([1] * 340, [[2] * 340, [3] * 340]), 0, 0)] * (tokens // 1020)

    dpo = import_script(ROOT / "dpo.py")
    model = dpo.load(source, dpo.Args(source.name, precision="fp32", lora_rank=lora_rank, pack_tokens=8))
    model.keeps_gathered, model.head = True, dataclasses.replace(model.head, tile_elements=0)

    def two_packs() -> None:
        for pack in model.packs([_PAIR] * 2, accumulate=True):
            Pack(full, "shared", distributed.device())
            model(pack).sum().backward()

    host = seconds(two_packs) / 2
    measured = f"{host / on_a_gpu:.2f}x: {host * 1e3:.0f} ms for {tokens:,} tokens, and the GPU {on_a_gpu * 1e3:.0f}"
    return Finding(
        f"Issuing a 0.5B's default pack{', with LoRA' * bool(lora_rank)}", measured, "0.7x", host <= 0.7 * on_a_gpu
    )


def findings(folder: Path) -> Iterator[Finding]:
    source = source_of("qwen2-narrow", folder)
    yield _issuing(source, lora_rank=0)
    yield _issuing(source, lora_rank=16)
    plain, adapted = (operations_in_a_layer(source, rank) for rank in (0, 16))
    yield Finding("Operations in a layer with LoRA", f"{adapted}, and {plain} without", "Under 90", adapted < 90)
