"""The tokens that 8 ranks compute of batches that share a lot, beside the fewest that they could."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from common.data import Group
from common.data.groups import shared_length
from common.model.packs import planning, sizing
from common.model.packs.packing import Pack, Piece
from sweeps.bench.host.measuring import Finding

RANKS = 8
PACK_TOKENS = 8192
TARGET = 1.15
_TOKENS_THAT_FIT = 65_536  # as for a model of a few billion parameters with activation checkpointing


def long_prompts(prompt_tokens: int) -> list[Group]:
    """32 prompts with 8 completions of 256 tokens each."""
    return [Group([row] * prompt_tokens, [[sample] * 256 for sample in range(8)]) for row in range(32)]


def rewritten_histories(longest_path: int) -> list[Group]:
    """8 groups of 4 episodes of 20 turns. A quarter of each turn is reasoning, which later turns do not see."""
    turn_tokens = longest_path * 4 // (3 * 20 + 1)
    reasoning = [0] * (turn_tokens // 4)
    kept_tokens = turn_tokens - len(reasoning)
    responses = [[episode] * (turns * kept_tokens) + reasoning for episode in range(1, 5) for turns in range(1, 21)]
    return [Group([row] * 50, responses) for row in range(8)]


def one_system_prompt(system_tokens: int) -> list[Group]:
    """64 rows of 250 tokens behind the same opening."""
    return [Group([0] * system_tokens + [row] * 50, [[row] * 200]) for row in range(1, 65)]


def tokens_over_least(groups: list[Group]) -> float:
    """Computed tokens over the least possible: the batch's prefix tree, and its common opening for each other rank."""
    longest = max(len(group.prompt) + len(response) for group in groups for response in group.responses)
    demand = sizing.Demand(np.array([[1, longest - 1]]), split=True, sample=groups)
    size = sizing.choose(demand, "shared", PACK_TOKENS, False, _TOKENS_THAT_FIT, ranks_per_pack=1)
    packs = planning.plan(groups, size.tokens, "shared", split=True, world=RANKS, overflow=size.overflow)
    computed = sum(_tokens(pieces) for pieces in packs if pieces)
    common_opening = min(shared_length(groups[0].prompt, group.prompt) for group in groups)
    least = _tokens([Piece(group, 0, 0) for group in groups]) + (RANKS - 1) * common_opening
    return computed / least


def _tokens(pieces: list[Piece]) -> int:
    return Pack(pieces, "shared", torch.device("cpu")).tokens


def findings(folder: Path) -> Iterator[Finding]:
    jobs = [
        ("32 prompts x 8 x 256 new tokens, with prompts of", long_prompts, (6000, 7000, 7700, 16_000)),
        ("trees of 20 turns, with a longest path of", rewritten_histories, (4000, 9000, 16_000, 30_000)),
        ("64 rows of 250 tokens, behind a system prompt of", one_system_prompt, (500, 2000, 3500)),
    ]
    for what, batch_of, sizes in jobs:
        ratios = [tokens_over_least(batch_of(size)) for size in sizes]
        where = f"Tokens computed over the least: {what} " + " / ".join(f"{size:,}" for size in sizes)
        yield Finding(where, " / ".join(f"{ratio:.2f}" for ratio in ratios), str(TARGET), max(ratios) <= TARGET)
