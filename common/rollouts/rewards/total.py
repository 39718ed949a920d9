"""How an episode's rewards become its total, also if it failed. docs/episodes.md has the same rules for users.

Shapes: S sources of rewards, and G episodes in a group. NaN stands for a reward that was not given.

An episode has `failed` if it lacks a reward by the policy's fault. That differs from having a `Trajectory.failure`:
an outage is a failure too, but its episode is unscored, and not `failed`.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from common.rollouts.trajectory import Trajectory


class Totals(NamedTuple):
    """A group's final rewards. Each tensor is (G,), with NaN where no reward applies."""

    total: Tensor  # weighted
    by_source: dict[str, Tensor]  # unweighted
    task: Tensor  # the reward that says whether the task was solved
    has_task_reward: bool  # False if no source is known to say that, so that `task` is just the total
    failed: list[bool]  # whether each episode lacks a verdict by the policy's fault
    lowest: float  # of all weighted rewards that the group was given, by any source or for any step


class _Outcome(NamedTuple):
    """One episode, with what the sources said of it."""

    episode: Trajectory
    rewards: list[float]  # (S,), unweighted
    missing: list[bool]  # (S,): whether it lacks that source's verdict by the policy's fault
    weighted_sum: float

    @property
    def failed(self) -> bool:
        return any(self.missing)


class _Score(NamedTuple):
    """One episode's final rewards."""

    total: float
    by_source: dict[str, float]
    task: float


@dataclass
class ScoringRules:
    names: list[str]  # (S,)
    weights: Tensor  # (S,)
    task_candidates: list[str]  # a group's task reward is the first of these that judges it, or else the last
    is_task_chosen: bool  # by --task-reward
    failure_reward: float | None  # --failure-reward

    def totals(self, episodes: list[Trajectory], given: list[list[float]], owes_a_verdict: list[bool]) -> Totals:
        """Score a group from the (G, S) rewards that were `given`.

        A source applies to the group if it scored any episode, or if it `owes_a_verdict`, (S,), as the group's
        environment or agent does.
        """
        given = [_unless_service_failed(episode, rewards) for episode, rewards in zip(episodes, given, strict=True)]
        table = torch.tensor(given, dtype=torch.float64).T.contiguous()  # (S, G)
        weighted = table * self.weights[:, None]
        is_unscored = table.isnan().all(0)  # (G,)
        sums = weighted.nansum(0).masked_fill(is_unscored, math.nan).tolist()  # (G,)
        has_scored = table.isfinite().any(1).tolist()  # (S,): whether the source scored any episode
        applies = [scored or owes for scored, owes in zip(has_scored, owes_a_verdict, strict=True)]
        outcomes = [
            _Outcome(episode, rewards, _missing_verdicts(episode, rewards, applies), weighted_sum)
            for episode, rewards, weighted_sum in zip(episodes, given, sums, strict=True)
        ]

        step_rewards = [call.reward for episode in episodes for call in episode.calls if call.reward is not None]
        lowest = min([*weighted[weighted.isfinite()].tolist(), *step_rewards], default=math.nan)
        penalty = _failure_penalty(outcomes) if lowest < 0 else None
        task_name = self._task_reward_name(outcomes, has_scored)

        scores = [self._score(outcome, task_name, penalty) for outcome in outcomes]
        return Totals(
            total=_as_tensor(score.total for score in scores),
            by_source={name: _as_tensor(score.by_source[name] for score in scores) for name in self.names},
            task=_as_tensor(score.task for score in scores),
            has_task_reward=self.is_task_chosen or task_name != "total",
            failed=[outcome.failed for outcome in outcomes],
            lowest=lowest,
        )

    def _score(self, outcome: _Outcome, task_name: str, penalty: float | None) -> _Score:
        """Score one episode. `penalty` is the group's score for failing, or None if no reward in it is negative."""
        by_source = dict(zip(self.names, outcome.rewards, strict=True))
        if not outcome.failed:
            task = outcome.weighted_sum if task_name == "total" else by_source[task_name]
            return _Score(outcome.weighted_sum, by_source, task)

        # An episode must gain nothing by failing, or by failing sooner.
        if self.failure_reward is not None:
            failure_score = self.failure_reward
        elif penalty is None:  # no reward in the group is negative, so stopping early has spared the episode nothing
            failure_score = outcome.episode.earned or 0.0
        else:  # a penalty only orders its group, so return before it could fill the gaps in `by_source`
            return _Score(penalty, by_source, penalty)

        for name, reward, is_missing in zip(self.names, outcome.rewards, outcome.missing, strict=True):
            by_source[name] = failure_score if is_missing else reward
        return _Score(failure_score, by_source, failure_score)

    def _task_reward_name(self, outcomes: list[_Outcome], has_scored: list[bool]) -> str:
        """The first of `task_candidates` that judges this group, or else the last.

        An agent need not return rewards, so a source judges only if it gave one, or if all episodes lack its verdict
        by the policy's fault.
        """
        judges = [
            name
            for source_index, name in enumerate(self.names)
            if has_scored[source_index] or all(outcome.missing[source_index] for outcome in outcomes)
        ]
        return next((name for name in self.task_candidates if name in judges), self.task_candidates[-1])


def _unless_service_failed(episode: Trajectory, rewards: list[float]) -> list[float]:
    """An episode that ended by no fault of the policy, as when a server is down, gets no reward at all."""
    if episode.failure and not episode.policy_is_to_blame:
        return [math.nan] * len(rewards)
    return rewards


def _missing_verdicts(episode: Trajectory, rewards: list[float], applies: list[bool]) -> list[bool]:
    """(S,): whether the episode lacks, by the policy's fault, a reward that applies to its group."""
    if not episode.policy_is_to_blame:
        return [False] * len(rewards)
    return [source_applies and math.isnan(reward) for reward, source_applies in zip(rewards, applies, strict=True)]


def _failure_penalty(outcomes: list[_Outcome]) -> float:
    """Twice the lowest of 0, the finished episodes' totals, and what any episode earned in its steps.

    Without the doubling, failures would tie with the worst finisher, and a group with one finisher would be flat.
    """
    finished = [outcome.weighted_sum for outcome in outcomes if not outcome.failed]
    earned = [outcome.episode.earned or 0.0 for outcome in outcomes]
    return 2 * min([0.0, *filter(math.isfinite, finished), *earned])


def _as_tensor(values: Iterable[float]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.float64)
