"""The size of a script's step, for the memory check and for the tools of sweeps/."""

from collections.abc import Sequence
from typing import NamedTuple


class Workload(NamedTuple):
    """What one step of a script holds. Each script's `workload(args)` returns one."""

    rows: int
    responses: int  # responses in each row of the data
    samples: int = 0  # completions sampled for each row
    new_tokens: int = 0  # the most tokens in a completion
    cache_tokens: int | None = None  # tokens in the sampler's cache
    frozen: Sequence[str] = ()  # models beside the policy, which the script builds with trainable=False and shards
    rewards: Sequence[str] = ()
    every_turn: bool = False  # as in `load_data`. One row's responses may then go into several packs
    any_context: bool = False  # the user's code writes each turn's prompt, so only --max-length bounds them
    staleness: int = 0  # --max-staleness. Above 0, the sampler keeps its memory during training
    engine: bool = False  # servers sample, so the trainer holds no sampler
    eval_new_tokens: int | None = None  # replaces `new_tokens` in an evaluation
    teacher: str | None = None  # the model to distil from, over the whole vocabulary
    critic: bool = False  # a second copy of the model trains too, which the script builds with head="score"

    @property
    def step_samples(self) -> int:
        return self.rows * (self.samples or 1)

    def sampled_lengths(self, prompt: int) -> list[list[int]]:
        """For `costliest_pack`, each row's worst case in tokens: [prompt, *responses]. `prompt` is the longest."""
        if self.any_context:
            # The user's prompts may share only their first token, and an episode may have many of them.
            sequences_per_episode = 8
            row = [1] + [prompt + self.new_tokens - 1] * sequences_per_episode * self.samples
        else:
            row = [prompt] + [self.new_tokens] * self.samples
        return [row] * self.rows
