"""What is logged of a step's or an evaluation's rollouts. Shapes: P prompts, and G episodes of each."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from common import stats
from common.rollouts.episodes import Rollout

_EPISODE_COUNTS = ("length", "truncated", "turns", "out_of_turns", "tool_calls", "tool_errors", "failed")


def rewards_of(rollouts: list[Rollout]) -> Tensor:
    """The total rewards, (P, G). NaN stands for an episode to which no reward applied."""
    return torch.stack([rollout.rewards for rollout in rollouts])


def is_flat(rewards: Tensor) -> Tensor:
    """Whether a group's rewards, (..., G), are all equal. Comparing the extremes is exact, where a deviation is not."""
    highest = rewards.nan_to_num(nan=-math.inf).amax(-1)
    lowest = rewards.nan_to_num(nan=math.inf).amin(-1)
    return highest <= lowest  # NaNs are left out, and a group of only NaNs is flat


def of_episodes(rollouts: list[Rollout], prefix: str) -> dict[str, float]:
    """`mean_metrics` and the mean total reward, each named PREFIX/NAME."""
    metrics = mean_metrics(rollouts)
    reward = rewards_of(rollouts).nanmean().item()
    if not math.isnan(reward):
        metrics["reward"] = reward
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def of_groups(rollouts: list[Rollout], prefix: str) -> dict[str, float]:
    """`of_episodes`, plus the shares of unscored episodes and of flat groups. Neither gives an advantage."""
    rewards = rewards_of(rollouts)
    return of_episodes(rollouts, prefix) | {
        f"{prefix}/unscored": rewards.isnan().double().mean().item(),
        f"{prefix}/flat_groups": is_flat(rewards).double().mean().item(),
    }


def by_prompt(rollouts: list[Rollout], pass_reward: float) -> dict[str, Tensor]:
    """Each prompt's mean rewards, and its pass@k for k = 1, 2, 4, ... and G. Each is (P,), with NaN for no score."""
    passed = torch.stack([rollout.passes(pass_reward) for rollout in rollouts])  # (P, G)
    group_size = passed.shape[1]
    powers_of_two = [2**power for power in range(group_size.bit_length())]
    values = {f"eval/pass@{k}": stats.pass_at_k(passed, k) for k in sorted({*powers_of_two, group_size})}
    values["eval/task_reward"] = torch.stack([rollout.task_rewards for rollout in rollouts]).nanmean(-1)
    values["eval/reward"] = rewards_of(rollouts).nanmean(-1)
    return values


def of_evaluation(rollouts: list[Rollout], pass_reward: float) -> dict[str, float]:
    """The groups' means, with an interval over the prompts for each reward and each pass@k."""
    metrics = of_groups(rollouts, "eval") | {"eval/count": len(rollouts)}
    for name, values in by_prompt(rollouts, pass_reward).items():
        with_interval = stats.proportion if "pass@" in name else stats.mean_with_interval
        metrics |= with_interval(name, values[values.isfinite()])
    return metrics


def together_and_apart(
    rollouts: list[Rollout], summarise: Callable[[list[Rollout], str], dict[str, float]], prefix: str
) -> dict[str, float]:
    """The summary of all rollouts, and with several data sources or environments, of each part too."""
    return summarise(rollouts, prefix) | for_each_part(rollouts, lambda part: summarise(part, prefix))


def for_each_part(rollouts: list[Rollout], measure: Callable[[list[Rollout]], dict[str, float]]) -> dict[str, float]:
    """Measure the rollouts of each data source and each environment. train/reward becomes train/NAME/reward."""
    metrics: dict[str, float] = {}
    for name in dict.fromkeys(name for rollout in rollouts for name in rollout.parts):
        part = [rollout for rollout in rollouts if name in rollout.parts]
        metrics |= {key.replace("/", f"/{name}/", 1): value for key, value in measure(part).items()}
    return metrics


def mean_metrics(rollouts: list[Rollout]) -> dict[str, float]:
    """Means over the episodes: of each source's reward, of what the rewards logged, and of each episode's counts.

    `min_reward` is no mean: it is the lowest reward that any source or step gave. Non-finite values are left out.
    """
    means = {}
    for name, values in _values_by_metric(rollouts).items():
        finite = [value for value in values if math.isfinite(value)]
        if finite:
            means[name] = statistics.fmean(finite)
    lowest_rewards = [rollout.lowest_reward for rollout in rollouts if math.isfinite(rollout.lowest_reward)]
    if lowest_rewards:
        means["min_reward"] = min(lowest_rewards)
    return means


def _values_by_metric(rollouts: list[Rollout]) -> dict[str, list[float]]:
    values: dict[str, list[float]] = defaultdict(list)
    for rollout in rollouts:
        for name, rewards in rollout.by_source.items():
            values[f"reward/{name}"] += rewards.tolist()
        values["task_reward"] += rollout.task_rewards.tolist()
        if rollout.by_source:  # the run has a source of rewards
            values["task_unscored"] += rollout.task_rewards.isnan().tolist()
        totals = zip(rollout.rewards.tolist(), rollout.episodes, strict=True)
        values["finished_reward"] += [reward for reward, episode in totals if not episode.failed]
        for name, value in rollout.logged:
            values[name].append(value)
        for name in _EPISODE_COUNTS:
            values[name] += [getattr(episode, name) for episode in rollout.episodes]
    return values
