"""Whole steps of the README's commands, as rank 0 of 8 whose collectives do nothing.

The model has a 0.5B's depth, and is so narrow that nearly all its time is the host's. Each pack is planned and built at
its real size, and then a tiny one runs in its place.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from common import distributed
from common.data import Group
from common.hub import ModelSource
from common.model import Model, Pack, load_weights
from common.model.packs.cost import Arithmetic
from common.model.packs.packing import Piece
from common.private import of_torch
from common.rollouts import Sampler
from common.run.memory_check import allocate_state
from sweeps.bench.host.measuring import GPU_FLOPS, Finding, seconds, source_of
from sweeps.lib.command import ROOT, import_script

_RANKS = 8
_QWEN_05B = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "num_key_value_heads": 2}
_QWEN_05B |= {"head_dim": 64, "vocab_size": 151_936}
_TINY_PAIR = Group([1, 2, 3], [[4, 5], [6, 7]])
_UPDATE_TARGET_SECONDS = 0.008
_REFRESH_TARGET_SECONDS = 0.025


class _Command(NamedTuple):
    """A script at its default batch, on rows of typical lengths."""

    script: str
    prompt_tokens: int
    response_tokens: int
    lora_rank: int = 0

    @property
    def label(self) -> str:
        return f"{self.script}, with LoRA" if self.lora_rank else self.script


_COMMANDS = [
    _Command("sft.py", 100, 200),
    _Command("dpo.py", 200, 300),
    _Command("dpo.py", 200, 300, lora_rank=16),
    _Command("grpo.py", 100, 300),
    _Command("grpo.py", 100, 300, lora_rank=16),
]


@contextmanager
def _as_rank_0_of_8() -> Iterator[None]:
    dist.destroy_process_group()
    dist.init_process_group("fake", store=of_torch.fake_store(), rank=0, world_size=_RANKS)
    try:
        yield
    finally:
        dist.destroy_process_group()
        distributed.start()


def _arithmetic_at_real_width(source: ModelSource, lora_rank: int) -> Arithmetic:
    wide = copy.copy(source)
    wide.config = wide.text_config = copy.deepcopy(source.config)
    wide.config.update(_QWEN_05B)
    return Model(wide, torch.bfloat16, max_length=4096, lora_rank=lora_rank).arithmetic


def _policy(script: ModuleType, source: ModelSource, args: Any) -> Model:
    """FSDP gathers once in a step, as on GPUs with memory to spare. The head has about as many tiles as there."""
    policy = script.shard(script.build(source, args), args)
    load_weights(policy)
    policy.keeps_gathered = True
    policy.head = dataclasses.replace(policy.head, tile_elements=0)
    return policy


def _findings_of(command: _Command, source: ModelSource) -> Iterator[Finding]:
    script = import_script(ROOT / command.script)
    arithmetic = _arithmetic_at_real_width(source, command.lora_rank)
    pack_tokens = arithmetic.gpu_pack_tokens(80e9)
    args = script.Args(source.name, precision="fp32", lora_rank=command.lora_rank, pack_tokens=pack_tokens)
    work = script.workload(args)
    responses = [[number] * command.response_tokens for number in range(work.samples or work.responses)]
    groups = [Group([row] * command.prompt_tokens, responses) for row in range(work.rows)]
    split = bool(work.samples or work.every_turn)
    policy = _policy(script, source, args)
    optimizers = script.build_optimizers(policy, args)
    allocate_state(*optimizers)
    tiny_pack = Pack([Piece(_TINY_PAIR, 0, 0)], "shared", distributed.device())

    def passes() -> None:
        for _ in policy.packs(groups, split, accumulate=True):
            policy(tiny_pack).sum().backward()

    def update() -> None:
        distributed.total_norm(parameter.grad for parameter in policy.sharded_parameters)
        norm_that_is_clipped = torch.tensor(2 * args.max_grad_norm)
        script.optimizer_step(policy, optimizers, norm_that_is_clipped, args.lr, args)

    update_seconds = seconds(update)
    host_seconds = seconds(passes) + update_seconds
    packs = list(policy.packs(groups, split))
    gpu_seconds = sum(arithmetic.flops(pack, with_backward=True) for pack in packs) / GPU_FLOPS
    tokens = sum(pack.tokens for pack in packs)
    measured = f"{host_seconds * 1e3:.0f} ms for {tokens:,} tokens, and the GPU {gpu_seconds * 1e3:.0f}"
    yield Finding(f"A step of {command.label}", measured, "0.7x the GPU", host_seconds <= 0.7 * gpu_seconds)
    yield _timed("Of that, the norm, the clip and the optimizer", update_seconds, _UPDATE_TARGET_SECONDS)
    if work.samples:
        refresh = _refresher(script, source, args, policy)
        yield _timed("Then `Sampler.refresh`", seconds(refresh), _REFRESH_TARGET_SECONDS)


def _refresher(script: ModuleType, source: ModelSource, args: Any, policy: Model) -> Callable[[], None]:
    """A function that lends the sampler's memory and takes it back with new weights, as each step does."""
    sampler = Sampler.for_training(script.build(source, args, trainable=False), (), 100, args)
    # Collectives that do nothing would leave the weights unset, so the sampler starts from weights of its own.
    whole_model = script.build(source, args)
    load_weights(whole_model)
    sampler.prepare(whole_model)

    def refresh() -> None:
        sampler.release()
        sampler.refresh(policy)

    return refresh


def _timed(where: str, measured_seconds: float, target_seconds: float) -> Finding:
    measured, target = (f"{value * 1e3:.0f} ms" for value in (measured_seconds, target_seconds))
    return Finding(where, measured, target, measured_seconds <= target_seconds)


def findings(folder: Path) -> Iterator[Finding]:
    source = source_of("qwen2-narrow", folder)
    with _as_rank_0_of_8():
        for command in _COMMANDS:
            yield from _findings_of(command, source)
