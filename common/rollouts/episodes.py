"""A finished episode, as all ranks get it: a few counts, and arrays of exactly the ids that the model saw and wrote."""

from array import array
from collections import Counter
from typing import Any, NamedTuple

from torch import Tensor

from common.data.groups import Group, shared_length
from common.data.turns import as_messages
from common.rollouts.attempts import Attempt


class Sampled(array):
    """A response, in a ninth of a list's memory. Its `trained` tokens were sampled, with these `logps`."""

    trained: bytes
    logps: "array[float]"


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
    by_source: Tensor  # (G, sources), unweighted
    lines: list[dict[str, Any]]  # for rollouts.jsonl. Only the rank that ran it has them

    def group(self, episodes: list[Episode] | None = None) -> Group:
        """Of all its episodes, or of some."""
        chosen = self.episodes if episodes is None else episodes
        return Group(self.prompt, [ids for episode in chosen for ids in episode.responses])  # type: ignore[arg-type, misc]


def as_episodes(attempts: list[Attempt]) -> tuple["array[int]", list[Episode]]:
    """The start that all their calls share, and each one's episode."""
    contexts = [context for attempt in attempts for context, _ in attempt.calls] or [array("i")]
    start = min(shared_length(context, contexts[0]) for context in contexts)
    episodes = []
    for attempt in attempts:
        version, counts = min((reply.version for _, reply in attempt.calls), default=2**31), Counter(attempt.counts)
        sizes = attempt.sampled, len(attempt.calls), version
        flags = bool(counts["truncated"]), bool(counts["out_of_turns"])
        episodes.append(
            Episode(_responses(attempt, start), *sizes, *flags, counts["tool_calls"], counts["tool_errors"])
        )
    return contexts[0][:start], episodes


def _responses(attempt: Attempt, start: int) -> list[Sampled]:
    """In sorted order, a call that goes on from another comes straight after it, and extends its response."""
    responses: list[Sampled] = []
    for context, reply in sorted(attempt.calls, key=lambda call: call[0] + array("i", call[1].tokens)):
        if not responses or context[start : start + len(responses[-1])] != responses[-1]:
            responses.append(ids := Sampled("i"))
            ids.trained, ids.logps = b"", array("f")
        seen = context[start + len(ids) :]
        ids.extend(seen + array("i", reply.tokens))
        ids.trained += bytes(len(seen)) + b"\1" * len(reply.tokens)
        ids.logps.extend(reply.logps)
    return responses


def as_line(attempt: Attempt, one_turn: bool) -> dict[str, Any]:
    """Its text for rollouts.jsonl. `completion` is always a string, and several turns are in `messages` too."""
    turns = as_messages(attempt.completion, "assistant")
    if one_turn:
        return {"prompt": attempt.prompt, "completion": turns[0]["content"]}
    return {"prompt": attempt.opening or attempt.prompt, "completion": turns[-1]["content"], "messages": turns}
