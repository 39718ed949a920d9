"""A finished episode, with exactly the ids that the model saw and wrote. Other ranks get its counts and rewards."""

import math
from array import array
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from common.data.groups import Group, Size, shared_length
from common.data.images.store import Image
from common.messages import Stop
from common.rollouts.trajectory import Trajectory


class Sampled(array):
    """A response's ids, in a ninth of a list's memory."""

    trained: bytes  # for each token, 1 if it was sampled
    logps: "array[float]"  # for each sampled token
    number: int  # the index among its group's responses


class RemoteArray:
    """A placeholder for ids or log-probs that only another rank has. Only its length can be read."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, _: object) -> NoReturn:
        _refuse_to_read()

    def __getattr__(self, name: str) -> Any:
        if name in ("trained", "tolist"):
            _refuse_to_read()
        return object.__getattribute__(self, name)


class RemoteResponse(RemoteArray):
    """A placeholder for a `Sampled` response that only another rank has."""

    def __init__(self, response: Sampled) -> None:
        super().__init__(len(response))
        self.logps = RemoteArray(len(response.logps))
        self.number = response.number


def _refuse_to_read() -> NoReturn:
    raise Stop(
        "This script reads the ids or log-probs of an episode that another rank sampled. Read them from its pack, "
        "or have every rank get them: pass tokens_to_all=True to Collector."
    )


class Call(NamedTuple):
    """One call of the model."""

    tokens: "array[int]"  # the sampled ids
    reward: float | None  # from an environment's `step`, or from an agent
    info: dict[str, Any]  # from an environment's `step`
    response: int  # the index of the episode's response that holds the tokens
    start: int  # where the tokens begin among that response's trained tokens

    @property
    def span(self) -> slice:
        """The place of the call's tokens among its response's trained tokens."""
        return slice(self.start, self.start + len(self.tokens))


class Episode(NamedTuple):
    responses: list[Sampled]  # one, unless the history was rewritten or a call was repeated
    calls: list[Call]  # in the order in which they happened
    length: int  # sampled tokens
    turns: int
    version: int  # the steps that its oldest weights had been trained for, or 2**31 if it made no call
    truncated: bool
    out_of_turns: bool
    tool_calls: int
    tool_errors: int
    failed: bool  # whether it lacks a verdict by the policy's fault. docs/episodes.md says what it then scores

    def by_response(self, values: Tensor) -> list[Tensor]:
        """Spread one value for each sampled token, in the order of the calls, over each response's trained tokens."""
        spread = [values.new_zeros(len(response.logps)) for response in self.responses]
        by_call = values.split([len(call.tokens) for call in self.calls])
        for call, call_values in zip(self.calls, by_call, strict=True):
            spread[call.response][call.span] = call_values
        return spread

    def in_order(self, by_response: Sequence[Tensor]) -> Tensor:
        """The inverse of `by_response`. Each response's values may be padded."""
        by_call = [by_response[call.response][call.span] for call in self.calls]
        return torch.cat(by_call) if by_call else torch.zeros(0)


class Rollout(NamedTuple):
    """One row's G episodes."""

    row: int
    prompt: "array[int]"  # the prefix that all responses follow
    episodes: list[Episode]
    rewards: Tensor  # (G,), NaN where no source applied
    by_source: dict[str, Tensor]  # (G,) for each source, unweighted
    task_rewards: Tensor  # (G,), from the source that says whether the task was solved
    has_task_reward: bool  # False if no source is known to say that, so that `task_rewards` are just the totals
    lowest_reward: float  # the lowest that any source or step gave
    parts: list[str]  # the names of its data source and its environment, where there are several
    logged: list[tuple[str, float]]  # what the reward functions gave `log_metric`
    failure: str  # the first `Trajectory.failure` in the group, whoever caused it, or ""
    lines: list[dict[str, Any]]  # for rollouts.jsonl. Only the rank that ran the episodes has them
    images: Sequence[Image] = ()  # those that its episodes got from the user's code. They go wherever its ids go
    owner: int | None = None  # the rank that ran the episodes, if no other rank has the ids
    sizes: Sequence[Size] = ()  # of all its responses, if it has an owner
    opening_hashes: bytes = b""  # of its group, if it has an owner

    def passes(self, reward: float) -> Tensor:
        """(G,): 1 if an episode's task reward is at least `reward`, 0 if less or on failing, and NaN if unknown."""
        failed = torch.tensor([episode.failed for episode in self.episodes])
        passed = (self.task_rewards >= reward) & ~failed
        unknown = self.task_rewards.isnan() | (not self.has_task_reward)
        return passed.double().masked_fill(unknown, math.nan)

    def staleness(self, step: int) -> int:
        """The steps by which the oldest weights behind this rollout lag the policy that `step` starts with."""
        return max(0, step - 1 - min(episode.version for episode in self.episodes))

    def group(self, episodes: list[Episode] | None = None) -> Group:
        """The prompt and responses to pack, of the given episodes or else of all."""
        if episodes is None:
            episodes = self.episodes
        responses = [response for episode in episodes for response in episode.responses]
        if self.owner is None:
            return Group(self.prompt, responses)  # type: ignore[arg-type]
        return _OwnedGroup(self, responses)

    def owned_by(self, rank: int) -> "Rollout":
        group = self.group()
        return self._replace(owner=rank, sizes=group.sizes, opening_hashes=group.opening_hashes)

    def without_tokens(self) -> "Rollout":
        """The copy that other ranks get, with placeholders for all ids and log-probs."""
        prompt: Any = RemoteArray(len(self.prompt))
        episodes = [_without_tokens(episode) for episode in self.episodes]
        return self._replace(prompt=prompt, episodes=episodes, images=())


def _without_tokens(episode: Episode) -> Episode:
    responses: Any = [RemoteResponse(response) for response in episode.responses]
    calls = [call._replace(tokens=RemoteArray(len(call.tokens))) for call in episode.calls]  # type: ignore[arg-type]
    return episode._replace(responses=responses, calls=calls)


class _OwnedGroup(Group):
    """A group whose ids only one rank has. Every rank, the owner too, plans packs by the sizes that all ranks have."""

    def __init__(self, rollout: Rollout, responses: list[Any]) -> None:
        super().__init__(rollout.prompt, responses)  # type: ignore[arg-type]
        self._rollout = rollout
        self.owner = rollout.owner
        self.images = rollout.images

    @property
    def opening_hashes(self) -> bytes:
        return self._rollout.opening_hashes

    @property
    def sizes(self) -> list[Size]:
        """The sizes of this group's responses, which may be only some of the rollout's.

        `Size.shared` is the prefix in common with the previous response. Where responses are left out, it is the
        smallest `shared` of this response and of those left out just before it.
        """
        all_sizes = self._rollout.sizes
        sizes = []
        previous_number = -1
        for response in self.responses:
            number = response.number  # type: ignore[attr-defined]
            since_previous = all_sizes[previous_number + 1 : number + 1]  # empty if a script has changed the order
            shared = min((size.shared for size in since_previous), default=0)
            sizes.append(all_sizes[number]._replace(shared=shared))
            previous_number = number
        return sizes

    def part(self, start: int, stop: int) -> Group:
        return _OwnedGroup(self._rollout, self.responses[start:stop])


def as_episodes(trajectories: list[Trajectory], failed: list[bool]) -> tuple["array[int]", list[Episode]]:
    """Return the prefix that all calls of a group share, and each trajectory's episode."""
    contexts = [call.context for trajectory in trajectories for call in trajectory.calls] or [array("i")]
    prefix_length = min(shared_length(context, contexts[0]) for context in contexts)
    episodes = [
        _as_episode(trajectory, prefix_length, has_failed)
        for trajectory, has_failed in zip(trajectories, failed, strict=True)
    ]
    for number, response in enumerate(chain.from_iterable(episode.responses for episode in episodes)):
        response.number = number
    return contexts[0][:prefix_length], episodes


def _as_episode(trajectory: Trajectory, prefix_length: int, failed: bool) -> Episode:
    responses, calls = _merge_calls(trajectory, prefix_length)
    return Episode(
        responses,
        calls,
        length=trajectory.sampled_tokens,
        turns=len(calls),
        version=min((call.reply.version for call in trajectory.calls), default=2**31),
        truncated=bool(trajectory.counts["truncated"]),
        out_of_turns=bool(trajectory.counts["out_of_turns"]),
        tool_calls=trajectory.counts["tool_calls"],
        tool_errors=trajectory.counts["tool_errors"],
        failed=failed,
    )


def _merge_calls(trajectory: Trajectory, prefix_length: int) -> tuple[list[Sampled], list[Call]]:
    """Merge calls into responses. Sorted by ids, a call that continues another follows it, and extends its response."""
    responses: list[Sampled] = []
    calls: dict[int, Call] = {}  # by their index in `trajectory.calls`
    for call_index, call in sorted(enumerate(trajectory.calls), key=lambda entry: entry[1].ids):
        # Whether this call's context, past the prefix, begins with all of the latest response.
        continues = responses and call.context[prefix_length : prefix_length + len(responses[-1])] == responses[-1]
        if not continues:
            responses.append(_empty_response())
        response = responses[-1]
        new_context = call.context[prefix_length + len(response) :]  # such as a tool's result, which is not trained
        sampled = array("i", call.reply.tokens)
        trained_so_far = len(response.logps)
        calls[call_index] = Call(sampled, call.reward, call.info, response=len(responses) - 1, start=trained_so_far)
        response.extend(new_context + sampled)
        response.trained += b"\0" * len(new_context) + b"\1" * len(sampled)
        response.logps.extend(call.reply.logps)
    return responses, [calls[call_index] for call_index in sorted(calls)]


def _empty_response() -> Sampled:
    response = Sampled("i")
    response.trained = b""
    response.logps = array("f")
    return response
