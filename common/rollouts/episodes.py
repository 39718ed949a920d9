"""A finished episode, with exactly the ids that the model saw and wrote. Other ranks get its counts and rewards."""

import math
import statistics
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from common.data.groups import Group, Size, shared_length
from common.data.turns import as_messages
from common.messages import Stop
from common.rollouts.trajectory import Trajectory

_COUNTS = ("length", "truncated", "turns", "out_of_turns", "tool_calls", "tool_errors", "failed")
_LINE_KEYS = (
    "step",
    "eval",
    "prompt",
    "completion",
    "messages",
    "reward",
    "row",
    "where",
    "source",
    "environment",
    "calls",
)


class Sampled(array):
    """A response, in a ninth of a list's memory. Its `trained` tokens were sampled, with these `logps`."""

    trained: bytes
    logps: "array[float]"
    number: int  # among its group's responses


class Elsewhere:
    """Stands for ids or log-probs that only another rank has. All but their number is out of reach."""

    def __init__(self, length: int, **known: Any) -> None:
        vars(self).update(known, _length=length)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, _: object) -> NoReturn:
        raise Stop(
            "This script reads the ids or log-probs of an episode that another rank sampled. Read them from its pack, "
            "or have every rank get them: pass tokens_to_all=True to Collector."
        )

    def __getattr__(self, name: str) -> Any:
        return self[name] if name in ("trained", "tolist") else object.__getattribute__(self, name)


class Call(NamedTuple):
    """One call of the model."""

    tokens: "array[int]"  # that it sampled
    reward: float | None  # that an environment's `step` or an agent gave it
    info: dict[str, Any]  # from that `step`
    response: int  # which of its episode's responses has those tokens
    start: int  # where they begin among that one's trained tokens


class Episode(NamedTuple):
    responses: list[Sampled]  # one, unless the history was rewritten or a call was repeated
    calls: list[Call]  # in the order in which they happened
    length: int  # sampled tokens
    turns: int
    version: int  # the steps that its oldest weights had been trained for
    truncated: bool
    out_of_turns: bool
    tool_calls: int
    tool_errors: int
    failed: bool  # the policy lost it before any verdict, so it got the worst reward so far

    def by_response(self, values: Tensor) -> list[Tensor]:
        """From one value for each sampled token, in the order of the calls, to each response's trained tokens."""
        spread = [values.new_zeros(len(response.logps)) for response in self.responses]
        for call, own in zip(self.calls, values.split([len(call.tokens) for call in self.calls]), strict=True):
            spread[call.response][call.start : call.start + len(own)] = own
        return spread

    def in_order(self, by_response: Sequence[Tensor]) -> Tensor:
        """The other way. Each response's values may be padded."""
        own = [by_response[call.response][call.start : call.start + len(call.tokens)] for call in self.calls]
        return torch.cat(own) if own else torch.zeros(0)


class Rollout(NamedTuple):
    """One row's episodes. `prompt` is what all their responses follow."""

    row: int
    prompt: "array[int]"
    episodes: list[Episode]
    rewards: Tensor  # (G,), NaN where no source applied
    by_source: dict[str, Tensor]  # (G,) for each, unweighted
    task_rewards: Tensor  # (G,), of the one that says whether the task was solved
    parts: list[str]  # the names of its data source and its environment, where there are several
    logged: list[tuple[str, float]]  # what the reward functions gave `log_metric`
    failure: str  # how an agent ended, if one did not return
    lines: list[dict[str, Any]]  # for rollouts.jsonl. Only the rank that ran it has them
    owner: int | None = None  # that rank, if no other has the ids
    sizes: Sequence[Size] = ()  # of all its responses, in that case

    def passes(self, reward: float) -> Tensor:
        """(G,): whether each episode solved its task, which takes this reward."""
        return (self.task_rewards >= reward) & ~torch.tensor([episode.failed for episode in self.episodes])

    def staleness(self, step: int) -> int:
        """The steps by which the oldest weights behind it lag the policy that `step` starts with."""
        return max(0, step - 1 - min(episode.version for episode in self.episodes))

    def group(self, episodes: list[Episode] | None = None) -> Group:
        """Of all its episodes, or of some."""
        responses = [ids for episode in (self.episodes if episodes is None else episodes) for ids in episode.responses]
        return Group(self.prompt, responses) if self.owner is None else _OwnedGroup(self, responses)  # type: ignore[arg-type]

    def owned_by(self, rank: int) -> "Rollout":
        return self._replace(owner=rank, sizes=self.group().sizes)

    def without_tokens(self) -> "Rollout":
        """As the other ranks get it."""

        def outline(episode: Episode) -> Episode:
            responses: Any = [
                Elsewhere(len(r), logps=Elsewhere(len(r.logps)), number=r.number) for r in episode.responses
            ]
            calls = [call._replace(tokens=Elsewhere(len(call.tokens))) for call in episode.calls]  # type: ignore[arg-type]
            return episode._replace(responses=responses, calls=calls)

        return self._replace(prompt=Elsewhere(len(self.prompt)), episodes=list(map(outline, self.episodes)))  # type: ignore[arg-type]


class _OwnedGroup(Group):
    """Every rank, its owner too, plans by the sizes that all have."""

    def __init__(self, rollout: Rollout, responses: list[Any]) -> None:
        super().__init__(rollout.prompt, responses)  # type: ignore[arg-type]
        self._rollout, self.owner = rollout, rollout.owner

    @property
    def sizes(self) -> list[Size]:
        """Two responses share at least what all neighbours between them do."""
        known, numbers = self._rollout.sizes, [response.number for response in self.responses]  # type: ignore[attr-defined]
        between = (known[before + 1 : number + 1] for before, number in zip([-1, *numbers], numbers, strict=False))
        shared = (min((size.shared for size in sizes), default=0) for sizes in between)
        return [Size(known[n].length, own, known[n].leading) for n, own in zip(numbers, shared, strict=True)]

    def part(self, start: int, stop: int) -> Group:
        return _OwnedGroup(self._rollout, self.responses[start:stop])


def mean_metrics(rollouts: list[Rollout]) -> dict[str, float]:
    """Means over the episodes: of each source's reward, of what the rewards logged, and of each episode's counts."""
    values: dict[str, list[float]] = defaultdict(list)
    for rollout in rollouts:
        for name, own in rollout.by_source.items():
            values[f"reward/{name}"] += own.tolist()
        values["task_reward"] += rollout.task_rewards.tolist()
        for name, value in rollout.logged:
            values[name].append(value)
        for name in _COUNTS:
            values[name] += [getattr(episode, name) for episode in rollout.episodes]
    finite = {name: list(filter(math.isfinite, own)) for name, own in values.items()}
    return {name: statistics.fmean(own) for name, own in finite.items() if own}


def for_each_part(rollouts: list[Rollout], measure: Callable[[list[Rollout]], dict[str, float]]) -> dict[str, float]:
    """`measure` of each data source's and each environment's rollouts: train/reward is then train/NAME/reward."""
    metrics: dict[str, float] = {}
    for name in dict.fromkeys(name for rollout in rollouts for name in rollout.parts):
        own = measure([rollout for rollout in rollouts if name in rollout.parts])
        metrics |= {key.replace("/", f"/{name}/", 1): value for key, value in own.items()}
    return metrics


def as_episodes(trajectories: list[Trajectory], failed: list[bool]) -> tuple["array[int]", list[Episode]]:
    """The start that all their calls share, and each one's episode."""
    contexts = [call.context for trajectory in trajectories for call in trajectory.calls] or [array("i")]
    start = min(shared_length(context, contexts[0]) for context in contexts)
    episodes = []
    for trajectory, has_failed in zip(trajectories, failed, strict=True):
        responses, calls = _responses(trajectory, start)
        episode = Episode(
            responses,
            calls,
            length=trajectory.sampled,
            turns=len(calls),
            version=min((call.reply.version for call in trajectory.calls), default=2**31),
            truncated=bool(trajectory.counts["truncated"]),
            out_of_turns=bool(trajectory.counts["out_of_turns"]),
            tool_calls=trajectory.counts["tool_calls"],
            tool_errors=trajectory.counts["tool_errors"],
            failed=has_failed,
        )
        episodes.append(episode)
    for number, response in enumerate(chain.from_iterable(episode.responses for episode in episodes)):
        response.number = number
    return contexts[0][:start], episodes


def _responses(trajectory: Trajectory, start: int) -> tuple[list[Sampled], list[Call]]:
    """In sorted order, a call that goes on from another comes straight after it, and extends its response."""
    responses: list[Sampled] = []
    calls: dict[int, Call] = {}
    for number, call in sorted(enumerate(trajectory.calls), key=lambda entry: entry[1].ids):
        if not responses or call.context[start : start + len(responses[-1])] != responses[-1]:
            responses.append(ids := Sampled("i"))
            ids.trained, ids.logps = b"", array("f")
        seen, tokens = call.context[start + len(ids) :], array("i", call.reply.tokens)
        calls[number] = Call(tokens, call.reward, call.info, len(responses) - 1, len(ids.logps))
        ids.extend(seen + tokens)
        ids.trained += bytes(len(seen)) + b"\1" * len(tokens)
        ids.logps.extend(call.reply.logps)
    return responses, [calls[number] for number in sorted(calls)]


def as_line(trajectory: Trajectory, one_turn: bool, extras: dict[str, Any]) -> dict[str, Any]:
    """Its text for rollouts.jsonl. `completion` is always a string, and several turns are in `messages` too."""
    turns = as_messages(trajectory.completion, "assistant")
    line = {"prompt": trajectory.opening or trajectory.prompt, "completion": turns[-1]["content"]}
    line |= {} if one_turn else {"messages": turns}
    if any(call.reward is not None or call.info for call in trajectory.calls):
        line["calls"] = [{"reward": call.reward, "info": call.info} for call in trajectory.calls]
    return line | {f"extra/{name}" if name.partition("/")[0] in _LINE_KEYS else name: v for name, v in extras.items()}
