"""The one shape of data: a prompt and its responses, as token ids."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from common.data.images.stand_ins import STAND_IN
from common.data.images.store import Image
from common.data.openings import block_hashes

_COMPARED_AT_ONCE = 256  # tokens. Comparing slices is much faster than comparing single ids


class Size(NamedTuple):
    """The token counts of one response. Packs are planned from sizes, so a rank needs only the ids that it trains."""

    length: int
    shared: int  # the tokens of its common prefix with the previous response
    leading: int  # the tokens before its first trained token


class Group:
    """A prompt and its responses.

    Responses may share more than the prompt, and groups may open alike. A pack holds any common prefix only once.
    """

    owner: int | None = None
    """The rank that has the group's ids, or None if all ranks have them."""
    images: Sequence[Image] = ()
    """The images in its ids that came from tools and not from the data, and so have to travel with it."""

    def __init__(self, prompt: list[int], responses: list[list[int]]) -> None:
        self.prompt = prompt
        self.responses = responses

    @property
    def prompt_length(self) -> int:
        return len(self.prompt)

    @property
    def response_count(self) -> int:
        return len(self.responses)

    @property
    def opening_hashes(self) -> bytes:
        """The `block_hashes` of the tokens with which all of the group's sequences begin."""
        if not self.responses:
            return block_hashes(self.prompt)
        first, *others = self.responses
        common_length = min((shared_length(first, other) for other in others), default=len(first))
        return block_hashes(self.prompt, first[:common_length])

    @property
    def sizes(self) -> list[Size]:
        return [
            Size(len(response), shared_length(previous, response), leading_length(response))
            for previous, response in pairwise([[], *self.responses])  # the first response shares nothing
        ]

    @property
    def place(self) -> Hashable:
        """A key that is equal for two groups only if they are sure to have the same ids. See `StoredGroup.place`."""
        return object()  # equal to no other key, because the lists may be edited

    def part(self, start: int, stop: int) -> "Group":
        """A group with the same prompt, and only the responses from `start` up to `stop`."""
        return Group(self.prompt, self.responses[start:stop])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Group) and (self.prompt, self.responses) == (other.prompt, other.responses)

    def __repr__(self) -> str:
        return f"Group({self.prompt}, {self.responses})"


class Response(list[int]):
    """Token ids of which only some are `trained`. The others are only seen, as a tool's output is.

    A response that is a plain list trains all its tokens.
    """

    def __init__(self, ids: Iterable[int], trained: Iterable[bool]) -> None:
        super().__init__(ids)
        self.trained = list(trained)
        assert len(self.trained) == len(self)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Response(super().__getitem__(index), self.trained[index])
        return super().__getitem__(index)


def trained_flags(response: Sequence[int]) -> list[bool]:
    """For each token of a response, whether it is trained."""
    return getattr(response, "trained", None) or [True] * len(response)


def leading_length(response: Sequence[int]) -> int:
    """The number of tokens before the first trained one."""
    flags = getattr(response, "trained", None)
    if not flags:
        return 0
    return flags.index(True) if True in flags else len(flags)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the common prefix of two sequences."""
    count = min(len(first), len(second))
    start = 0
    while start < count and first[start : start + _COMPARED_AT_ONCE] == second[start : start + _COMPARED_AT_ONCE]:
        start += _COMPARED_AT_ONCE
    for index in range(start, count):  # the first difference, if any, is in the slice that begins at `start`
        if first[index] != second[index]:
            return index
    return count


def shared_length_of_arrays(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    if not differs.any():
        return length
    shared = int(differs.argmax())  # which finds the first True
    # Two images' digests may begin alike by chance, but the images share nothing.
    while shared and first[shared] > STAND_IN and first[shared - 1] > STAND_IN:
        shared -= 1
    return shared


def count_tokens(group: Group) -> int:
    """A group's tokens. The prompt counts once, and so does a prefix that responses share before any trained token."""
    return group.prompt_length + sum(size.length - min(size.shared, size.leading) for size in group.sizes)


def from_calls(calls: Iterable[tuple[list[int], list[int]]]) -> Group:
    """A group that trains what each call to a model wrote, after exactly the context that the call saw.

    Each call is (the ids of its context, the ids that it wrote). A call whose context starts with all the ids of the
    previous call extends that call's response. A call whose context was rewritten starts another response.
    """
    sequences: list[Response] = []
    for context, written in calls:
        flags: list[bool] = []  # for each token of `context + written`, whether it is trained
        continues_previous_call = sequences and context[: len(sequences[-1])] == sequences[-1]
        if continues_previous_call:
            flags += sequences.pop().trained
        flags += [False] * (len(context) - len(flags))
        flags += trained_flags(written)
        sequences.append(Response(context + written, flags))

    # The prompt is the prefix that all sequences share and none trains.
    prompt_length = min(min(ids.trained.index(True), shared_length(ids, sequences[0])) for ids in sequences)
    if not prompt_length:
        raise ValueError("the calls of one group must start with the same token")
    return Group(list(sequences[0][:prompt_length]), [ids[prompt_length:] for ids in sequences])
