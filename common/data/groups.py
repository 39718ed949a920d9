"""The one shape of data: a prompt and its responses, as token ids."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple


class Size(NamedTuple):
    """Of one response, in tokens. Packs are planned from these, so a rank needs only the ids of its own."""

    length: int
    shared: int  # at its start, with the response before it
    leading: int  # before its first trained token


class Group:
    """Responses may share more than the prompt: a pack holds what one has in common with the one before only once."""

    owner: int | None = None
    """The rank that has its ids, unless all ranks have them."""

    def __init__(self, prompt: list[int], responses: list[list[int]]) -> None:
        self.prompt, self.responses = prompt, responses

    @property
    def prompt_length(self) -> int:
        return len(self.prompt)

    @property
    def sizes(self) -> list[Size]:
        return [
            Size(len(ids), shared_length(before, ids), leading_length(ids))
            for before, ids in pairwise([[], *self.responses])
        ]

    @property
    def place(self) -> Hashable:
        """Equal for two groups only if they are sure to have the same ids."""
        return object()

    def part(self, start: int, stop: int) -> "Group":
        """With only some of its responses."""
        return Group(self.prompt, self.responses[start:stop])

    def __iter__(self) -> Iterator[Any]:
        return iter((self.prompt, self.responses))

    def __getitem__(self, index: int) -> Any:
        return tuple(self)[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Group | tuple) and tuple(self) == tuple(other)

    def __repr__(self) -> str:
        return f"Group({self.prompt}, {self.responses})"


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


def leading_length(response: Sequence[int]) -> int:
    flags = getattr(response, "trained", None) or [True]
    return flags.index(True) if True in flags else len(flags)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The tokens that two sequences start with alike."""
    block, count = 256, min(len(first), len(second))
    start = next((at for at in range(0, count, block) if first[at : at + block] != second[at : at + block]), count)
    return next((at for at in range(start, count) if first[at] != second[at]), count)


def count_tokens(group: Group) -> int:
    """The prompt counts once, and so does a history that responses share before they train anything."""
    return group.prompt_length + sum(size.length - min(size.shared, size.leading) for size in group.sizes)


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
