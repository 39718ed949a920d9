"""The one shape of data: a prompt and its responses, as token ids."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple


class Group(NamedTuple):
    """Responses may share more than the prompt: a pack holds what one has in common with the one before only once."""

    prompt: list[int]
    responses: list[list[int]]


class Response(list[int]):
    """Ids of which only some are `trained`. The others are seen, as a tool's output is. A plain list trains all."""

    def __init__(self, ids: Iterable[int], trained: Iterable[bool]) -> None:
        super().__init__(ids)
        self.trained = list(trained)
        assert len(self.trained) == len(self)

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Response(found, self.trained[index]) if isinstance(index, slice) else found


def trained_flags(response: Sequence[int]) -> list[bool]:
    return getattr(response, "trained", None) or [True] * len(response)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The tokens that two sequences start with alike."""
    block, count = 256, min(len(first), len(second))
    start = next((at for at in range(0, count, block) if first[at : at + block] != second[at : at + block]), count)
    return next((at for at in range(start, count) if first[at] != second[at]), count)


def count_tokens(group: Group) -> int:
    """The prompt counts once, and so does a history that responses share before they train anything."""
    pairs = pairwise([[], *group.responses])
    repeated = (min(shared_length(before, ids), [*trained_flags(ids), True].index(True)) for before, ids in pairs)
    return len(group.prompt) + sum(map(len, group.responses)) - sum(repeated)


def from_calls(calls: Iterable[tuple[list[int], list[int]]]) -> Group:
    """Trains what each call to a model wrote, after exactly the context that it saw.

    A call whose context goes on from the call before extends that response. One that rewrote it starts another.
    """
    sequences: list[Response] = []
    for context, written in calls:
        goes_on = bool(sequences) and context[: len(sequences[-1])] == sequences[-1]
        earlier = sequences.pop().trained if goes_on else []
        flags = earlier + [False] * (len(context) - len(earlier)) + [True] * len(written)
        sequences.append(Response(context + written, flags))
    start = min(min(ids.trained.index(True), shared_length(ids, sequences[0])) for ids in sequences)
    if not start:
        raise ValueError("the calls of one group must start with the same token")
    return Group(list(sequences[0][:start]), [ids[start:] for ids in sequences])
