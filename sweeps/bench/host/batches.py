"""From rows or rollouts to one rank's packs."""

import json
import pickle
import random
from array import array
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from common import distributed
from common.data import Chat, Rows, load_data
from common.data.cache import stored_group
from common.data.groups import count_tokens
from common.hub import ModelSource
from common.model import Model, reference_logps
from common.model.packs import planning
from common.rollouts import Rollout
from common.rollouts.episodes import as_episodes
from common.rollouts.sampling import Reply
from common.rollouts.trajectory import Exchange, Trajectory
from sweeps.bench.host.measuring import GPU_FLOPS, Finding, counting, loaded, seconds, source_of
from sweeps.lib.random_models import random_text


def as_rank_0_of(world: int) -> AbstractContextManager[Any]:
    """Make this process act as the first of `world` ranks, without any others."""
    return mock.patch.multiple(
        distributed, world=lambda: world, gather=lambda value: [value], sum_over_ranks=torch.clone, min_over_ranks=int
    )


def pairs(source: ModelSource, folder: Path, count: int, length: int) -> Rows:
    """Load `count` random pairs, in which each text has about `length` tokens."""
    generator = random.Random(0)

    def text() -> str:
        return random_text(generator, generator.randint(length // 2, length * 3 // 2))

    rows = [{"prompt": text(), "chosen": text(), "rejected": text()} for _ in range(count)]
    path = folder / "pairs.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return load_data(Chat(source), str(path), None, 0, None, [], responses=2).train


def shares_read(model: Model, data: Rows, world: int) -> tuple[float, float]:
    """The tokens that a rank reads, as a multiple of its share: in a step, and in the reference pass."""
    rows = list(range(len(data)))
    share = data.lengths.sum() / world
    with as_rank_0_of(world):
        with counting(stored_group, "read_ids", len) as in_a_step:
            _host_work_of_a_step(model, data, rows)
        with counting(stored_group, "read_ids", len) as in_the_reference:
            reference_logps(model, data, [rows])
    return sum(in_a_step) / share, sum(in_the_reference) / share


def _host_work_of_a_step(model: Model, data: Rows, rows: list[int]) -> None:
    list(model.packs(data.groups(rows)))
    sum(map(count_tokens, data.groups(rows)))


def _rollouts(count: int, samples: int, tokens: int) -> list[Rollout]:
    """Rollouts that rank 0 sampled: `count` prompts of 200 tokens, each with `samples` completions of `tokens`."""
    context = array("i", range(200))
    zeros = torch.zeros(samples, dtype=torch.float64)
    rollouts = []
    for row in range(count):
        replies = (Reply([sample] * tokens, [-1.0] * tokens, "length", 0) for sample in range(samples))
        trajectories = [Trajectory("", calls=[Exchange(context, reply)]) for reply in replies]
        prompt, episodes = as_episodes(trajectories, [False] * samples)
        rollout = Rollout(
            row,
            prompt,
            episodes,
            rewards=zeros.clone(),
            by_source={"math": zeros.clone()},
            task_rewards=zeros.clone(),
            has_task_reward=True,
            lowest_reward=0.0,
            parts=[],
            logged=[],
            failure="",
            lines=[],
        )
        rollouts.append(rollout.owned_by(0))
    return rollouts


def _reading(model: Model, data: Rows) -> Iterator[Finding]:
    rows = list(range(len(data)))
    gpu_seconds = 6 * 0.5e9 * data.lengths.sum() / 64 / GPU_FLOPS
    in_a_step, in_the_reference = shares_read(model, data, 64)
    with as_rank_0_of(64):
        step = seconds(lambda: _host_work_of_a_step(model, data, rows))
        reference = seconds(lambda: reference_logps(model, data, [rows]))  # from its cache, so with no forward pass
    measured = f"{in_a_step:.2f}x its share, in {step * 1e3:.0f} ms. A 0.5B's GPU needs {gpu_seconds * 1e3:.0f}"
    yield Finding("What a rank reads of 512 pairs on 64 ranks", measured, "1.2x", in_a_step <= 1.2)
    measured = f"{in_the_reference:.2f}x its share. Planning and hashing take {reference * 1e3:.0f} ms"
    yield Finding("The same in DPO's reference pass", measured, "1.2x", in_the_reference <= 1.2)


def _plan_for_8_ranks(groups: list[Any]) -> list[Any]:
    return planning.plan(groups, 8192, "shared", True, 8)


def _planning(rollouts: list[Rollout]) -> Finding:
    groups = [rollout.without_tokens().group() for rollout in rollouts]
    few = seconds(partial(_plan_for_8_ranks, groups * 2))
    many = seconds(partial(_plan_for_8_ranks, groups * 8))
    measured = f"{many * 1e3:.0f} ms, which is {many / few:.1f}x that of 128 prompts"
    return Finding("Planning 512 x 16 x 4,096 on 8 ranks", measured, "5x", many <= 5 * few)


def _receiving(rollouts: list[Rollout]) -> Finding:
    """The bytes that reach rank 0, if each of 8 ranks sampled as much as `rollouts`."""
    summary_bytes = 8 * len(pickle.dumps([rollout.without_tokens() for rollout in rollouts]))
    share_bytes = len(pickle.dumps(rollouts))
    packs = _plan_for_8_ranks([rollout.group() for rollout in rollouts] * 8)
    groups = [piece.group for pack in packs[::8] for piece in pack]
    token_bytes = sum(len(pickle.dumps((group.prompt, group.responses))) for group in groups)
    measured = f"{summary_bytes / 1e6:.1f} MB of lengths and rewards, and {token_bytes / 1e6:.0f} MB of tokens"
    is_met = token_bytes < 1.2 * share_bytes
    return Finding("What a rank receives of that step", measured, "Its share of the tokens", is_met)


def findings(folder: Path) -> Iterator[Finding]:
    source = source_of("qwen3-tiny", folder)
    yield from _reading(loaded(source, pack_tokens=32_768), pairs(source, folder, count=512, length=1000))
    rollouts = _rollouts(count=64, samples=16, tokens=4096)  # the share of one of 8 ranks
    yield _planning(rollouts)
    yield _receiving(rollouts)
