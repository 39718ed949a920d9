"""From rows or rollouts to one rank's packs."""

import json
import pickle
import random
from array import array
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from common import distributed
from common.data import Chat, Rows, load_data, stored_group
from common.data.groups import count_tokens
from common.hub import ModelSource
from common.model import Model, planning, reference_logps
from common.rollouts import Rollout
from common.rollouts.episodes import as_episodes
from common.rollouts.sampling import Reply
from common.rollouts.trajectory import Exchange, Trajectory
from sweeps.bench.host.measuring import GPU_FLOPS, Finding, counting, loaded, seconds, source_of, words


def as_rank_0_of(world: int) -> AbstractContextManager[Any]:
    return mock.patch.multiple(
        distributed, world=lambda: world, gather=lambda value: [value], sum_over_ranks=torch.clone
    )


def pairs(source: ModelSource, folder: Path, count: int, length: int) -> Rows:
    """Each text has about `length` tokens."""
    generator, path = random.Random(0), folder / "pairs.jsonl"
    texts = ("prompt", "chosen", "rejected")
    rows = [
        {name: words(generator, generator.randint(length // 2, length * 3 // 2)) for name in texts}
        for _ in range(count)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return load_data(Chat(source), str(path), None, 0, 8192, [], responses=2).train


def shares_read(model: Model, data: Rows, world: int) -> tuple[float, float]:
    """The tokens that a rank reads over its share: in a step, and in the reference pass."""
    rows, share = list(range(len(data))), data.lengths.sum() / world
    with as_rank_0_of(world):
        with counting(stored_group, "read_ids", len) as in_a_step:
            _host_work_of_a_step(model, data, rows)
        with counting(stored_group, "read_ids", len) as in_the_reference:
            reference_logps(model, data, [rows])
    return sum(in_a_step) / share, sum(in_the_reference) / share


def _host_work_of_a_step(model: Model, data: Rows, rows: list[int]) -> None:
    list(model.packs(data.groups(rows)))
    sum(map(count_tokens, data.groups(rows)))


def rollouts(count: int, samples: int, tokens: int) -> list[Rollout]:
    found, context, rewards = [], array("i", range(200)), torch.zeros(samples, dtype=torch.float64)
    for row in range(count):
        replies = (Reply([sample] * tokens, [-1.0] * tokens, "length", 0) for sample in range(samples))
        prompt, episodes = as_episodes(
            [Trajectory("", calls=[Exchange(context, r)]) for r in replies], [False] * samples
        )
        rollout = Rollout(
            row, prompt, episodes, rewards.clone(), {"math": rewards.clone()}, rewards.clone(), [], [], "", []
        )
        found.append(rollout.owned_by(0))
    return found


def findings(folder: Path) -> Iterator[Finding]:
    source = source_of("qwen3-tiny", folder)
    model, data = loaded(source, pack_tokens=32_768), pairs(source, folder, 512, 1000)
    rows, on_a_gpu = list(range(512)), 6 * 0.5e9 * data.lengths.sum() / 64 / GPU_FLOPS
    in_a_step, in_the_reference = shares_read(model, data, 64)
    with as_rank_0_of(64):
        step = seconds(lambda: _host_work_of_a_step(model, data, rows))
        reference = seconds(lambda: reference_logps(model, data, [rows]))  # from its cache, so with no forward pass
    measured = f"{in_a_step:.2f}x its share, in {step * 1e3:.0f} ms. A 0.5B's GPU needs {on_a_gpu * 1e3:.0f}"
    yield Finding("What a rank reads of 512 pairs on 64 ranks", measured, "1.2x", in_a_step <= 1.2)
    measured = f"{in_the_reference:.2f}x its share. Planning and hashing take {reference * 1e3:.0f} ms"
    yield Finding("The same in DPO's reference pass", measured, "1.2x", in_the_reference <= 1.2)

    own = rollouts(64, 16, 4096)  # one of 8 ranks sampled these
    outlines = [rollout.without_tokens().group() for rollout in own]
    few, many = (seconds(lambda n=n: planning.plan(outlines * n, 8192, "shared", True, 8)) for n in (2, 8))  # type: ignore[misc]
    measured = f"{many * 1e3:.0f} ms, which is {many / few:.1f}x that of 128 prompts"
    yield Finding("Planning 512 x 16 x 4,096 on 8 ranks", measured, "5x", many <= 5 * few)
    to_all, whole = (8 * len(pickle.dumps(each)) for each in ([r.without_tokens() for r in own], own))
    pieces = [
        piece for pack in planning.plan([r.group() for r in own] * 8, 8192, "shared", True, 8)[::8] for piece in pack
    ]
    arriving = sum(len(pickle.dumps(tuple(piece.group))) for piece in pieces)
    measured = f"{to_all / 1e6:.1f} MB of lengths and rewards, and {arriving / 1e6:.0f} MB of tokens"
    yield Finding("What a rank receives of that step", measured, "Its share of the tokens", arriving < 1.2 * whole / 8)
