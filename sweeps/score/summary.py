"""The figures with which sweeps.score ends. Samples of one prompt are alike, so intervals are over the prompts."""

import math

import numpy as np
import torch

from common import stats
from sweeps.lib.scores import ByPrompt


class Summary:
    """Collects scores. `pass_reward` is --pass-reward; without it, only a task reward of 0s and 1s gives a pass@k."""

    def __init__(self, pass_reward: float | None) -> None:
        self._pass_reward = pass_reward
        self._scores = ByPrompt()
        self._passes = ByPrompt()
        self._wins = ByPrompt()  # of pairs
        self._margins = ByPrompt()
        self._unscored = 0

    def add(self, key: int, totals: list[float], task_rewards: list[float] | None = None) -> None:
        """One row's scores, two for a pair. `key` stands for its prompt. `task_rewards` say whether it was solved."""
        if any(map(math.isnan, totals)):
            self._unscored += 1
        elif len(totals) == 2:
            chosen, rejected = totals
            self._margins.add(key, chosen - rejected)
            self._wins.add(key, 0.5 if chosen == rejected else float(chosen > rejected))
        else:
            self._scores.add(key, totals[0])
            self._add_pass(key, totals[0], task_rewards[0] if task_rewards else None)

    def _add_pass(self, key: int, total: float, task_reward: float | None) -> None:
        if task_reward is not None and math.isnan(task_reward):
            return
        if self._pass_reward is not None:
            reward = total if task_reward is None else task_reward
            self._passes.add(key, float(reward >= self._pass_reward))
        elif task_reward is not None:
            self._passes.add(key, task_reward)

    def lines(self) -> list[str]:
        lines = []
        if self._scores:
            _, means = self._scores.means()
            mean_score = _share("mean score", means) if self._scores.is_binary else _mean("mean score", means)
            lines.append(f"{len(self._scores):,} scores of {len(means):,} prompts: {mean_score}")
        if self._passes and self._passes.is_binary:
            lines += self._pass_at_k()
        if self._wins:
            accuracy = _share("accuracy", self._wins.means()[1])
            lines.append(f"{len(self._wins):,} pairs: {accuracy}, {_mean('mean margin', self._margins.means()[1])}")
        if self._unscored:
            lines.append(f"{self._unscored:,} rows got no score, and are in no mean.")
        return lines

    def _pass_at_k(self) -> list[str]:
        """For k = 1, 2, 4, ... up to the samples that most prompts have. Each is over the prompts that have k."""
        _, counts, passes = self._passes.totals()
        usual_count = int(np.bincount(counts).argmax())
        powers_of_two = [2**power for power in range(usual_count.bit_length())]
        lines = []
        for k in sorted({*powers_of_two, usual_count}):
            has_k = counts >= k
            pairs = zip(counts[has_k].tolist(), passes[has_k].astype(int).tolist(), strict=True)
            chances = np.array([stats.chance_of_a_pass(scored, passed, k) for scored, passed in pairs])
            lines.append(f"{_share(f'pass@{k}', chances)} on {len(chances):,} prompts")
        return lines


def _mean(name: str, values: np.ndarray) -> str:
    return _describe(name, stats.mean_with_interval(name, torch.from_numpy(values)))


def _share(name: str, values: np.ndarray) -> str:
    return _describe(name, stats.proportion(name, torch.from_numpy(values)))


def _describe(name: str, figures: dict[str, float]) -> str:
    if f"{name}_low" not in figures:
        return f"{name} {figures[name]:.4f}"
    return f"{name} {figures[name]:.4f} (95%: {figures[f'{name}_low']:.3f} to {figures[f'{name}_high']:.3f})"
