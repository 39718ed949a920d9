"""A finished episode, as all ranks get it: a few counts, and arrays of exactly the ids that the model saw and wrote."""

import math
import statistics
from array import array
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.data.groups import Group, shared_length
from common.data.turns import as_messages
from common.rollouts.trajectory import Trajectory

_COUNTS = ("length", "truncated", "turns", "out_of_turns", "tool_calls", "tool_errors")
_LINE_KEYS = ("step", "eval", "prompt", "completion", "messages", "reward")


class Sampled(array):
    """A response, in a ninth of a list's memory. Its `trained` tokens were sampled, with these `logps`."""

    trained: bytes
    logps: "array[float]"

    @property
    def logp_tensor(self) -> Tensor:
        return torch.tensor(np.asarray(self.logps))


class Episode(NamedTuple):
    responses: list[Sampled]  # one, unless the history was rewritten or a call was repeated
    length: int  # sampled tokens
    turns: int
    version: int  # the steps that its oldest weights had been trained for
    truncated: bool
    out_of_turns: bool
    tool_calls: int
    tool_errors: int


class Rollout(NamedTuple):
    """One row's episodes. `prompt` is what all their responses follow."""

    row: int
    prompt: "array[int]"
    episodes: list[Episode]
    rewards: Tensor  # (G,), NaN where no source applied
    by_source: dict[str, Tensor]  # (G,) for each, unweighted
    logged: list[tuple[str, float]]  # what the reward functions gave `log_metric`
    failure: str  # how an agent ended, if one did not return
    lines: list[dict[str, Any]]  # for rollouts.jsonl. Only the rank that ran it has them

    def staleness(self, step: int) -> int:
        """The steps by which the oldest weights behind it lag the policy that `step` starts with."""
        return max(0, step - 1 - min(episode.version for episode in self.episodes))

    def group(self, episodes: list[Episode] | None = None) -> Group:
        """Of all its episodes, or of some."""
        chosen = self.episodes if episodes is None else episodes
        return Group(self.prompt, [ids for episode in chosen for ids in episode.responses])  # type: ignore[arg-type, misc]


def mean_metrics(rollouts: list[Rollout]) -> dict[str, float]:
    """Means over the episodes: of each source's reward, of what the rewards logged, and of each episode's counts."""
    values: dict[str, list[float]] = defaultdict(list)
    for rollout in rollouts:
        for name, own in rollout.by_source.items():
            values[f"reward/{name}"] += own.tolist()
        for name, value in rollout.logged:
            values[name].append(value)
        for name in _COUNTS:
            values[name] += [getattr(episode, name) for episode in rollout.episodes]
    finite = {name: list(filter(math.isfinite, own)) for name, own in values.items()}
    return {name: statistics.fmean(own) for name, own in finite.items() if own}


def as_episodes(trajectories: list[Trajectory]) -> tuple["array[int]", list[Episode]]:
    """The start that all their calls share, and each one's episode."""
    contexts = [context for trajectory in trajectories for context, _ in trajectory.calls] or [array("i")]
    start = min(shared_length(context, contexts[0]) for context in contexts)
    episodes = []
    for trajectory in trajectories:
        version, counts = (
            min((reply.version for _, reply in trajectory.calls), default=2**31),
            Counter(trajectory.counts),
        )
        sizes = trajectory.sampled, len(trajectory.calls), version
        flags = bool(counts["truncated"]), bool(counts["out_of_turns"])
        episodes.append(
            Episode(_responses(trajectory, start), *sizes, *flags, counts["tool_calls"], counts["tool_errors"])
        )
    return contexts[0][:start], episodes


def _responses(trajectory: Trajectory, start: int) -> list[Sampled]:
    """In sorted order, a call that goes on from another comes straight after it, and extends its response."""
    responses: list[Sampled] = []
    for context, reply in sorted(trajectory.calls, key=lambda call: call[0] + array("i", call[1].tokens)):
        if not responses or context[start : start + len(responses[-1])] != responses[-1]:
            responses.append(ids := Sampled("i"))
            ids.trained, ids.logps = b"", array("f")
        seen = context[start + len(ids) :]
        ids.extend(seen + array("i", reply.tokens))
        ids.trained += bytes(len(seen)) + b"\1" * len(reply.tokens)
        ids.logps.extend(reply.logps)
    return responses


def as_line(trajectory: Trajectory, one_turn: bool, extras: dict[str, Any]) -> dict[str, Any]:
    """Its text for rollouts.jsonl. `completion` is always a string, and several turns are in `messages` too."""
    turns = as_messages(trajectory.completion, "assistant")
    line = {"prompt": trajectory.opening or trajectory.prompt, "completion": turns[-1]["content"]}
    line |= {} if one_turn else {"messages": turns}
    return line | {f"extra/{name}" if name.partition("/")[0] in _LINE_KEYS else name: v for name, v in extras.items()}
