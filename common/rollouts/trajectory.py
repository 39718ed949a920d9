"""An episode while it runs, on the rank that runs it. Tools, an environment and an agent all make their calls here."""

import math
import numbers
import sys
from array import array
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from common.data import Chat
from common.data.turns import Message, Text
from common.files import digest
from common.messages import Stop, printable, shorten
from common.rollouts.sampling.draws import Reply, Request, Seed

SampleFunction = Callable[[Request], Awaitable[Reply]]
_warned: set[str] = set()


class Limits(NamedTuple):
    new_tokens: int  # in an episode
    length: int  # of any one call: its context and what it samples
    turns: int | None = None
    seconds: float = 0  # for one call of the user's code


@dataclass
class Trajectory:
    """`prompt` and `completion` are what reward functions get."""

    prompt: Text
    completion: Text = field(default_factory=list)
    columns: dict[str, Any] = field(default_factory=dict)
    where: str = ""
    seed: Seed = ()
    sample: SampleFunction | None = None
    calls: list[tuple["array[int]", Reply]] = field(default_factory=list)  # each with its context
    counts: Counter[str] = field(default_factory=Counter)  # of tool_calls, tool_errors, truncated and out_of_turns
    reward: float | None = None  # the environment's or the agent's own
    environment: Any = None
    opening: list[Message] | None = None  # an agent's first request
    failure: str = ""  # how an agent ended, if it did not return
    given_ids: list[int] | None = None  # of a completion that was sampled elsewhere

    @classmethod
    def of_one_turn(cls, chat: Chat, prompt: Text, context: list[int], reply: Reply) -> "Trajectory":
        text = chat.decode(reply.tokens[:-1] if reply.tokens[-1] in chat.stop_ids else reply.tokens)
        completion = text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
        counts = Counter(truncated=reply.stop == "length")
        return cls(prompt, completion, calls=[(array("i", context), reply)], counts=counts)

    @property
    def messages(self) -> list[Message]:
        assert isinstance(self.completion, list)
        return self.completion

    @property
    def is_cut_off(self) -> bool:
        """Whether its last reply is."""
        return self.calls[-1][1].stop == "length" if self.calls else bool(self.counts["truncated"])

    @property
    def sampled(self) -> int:
        return sum(len(reply.tokens) for _, reply in self.calls)

    @property
    def completion_ids(self) -> list[int]:
        """All that follows the first context, as in TRL. If that was rewritten, just what was sampled."""
        if not self.calls:
            return self.given_ids or []
        first, (context, last) = self.calls[0][0], self.calls[-1]
        if all(context[: len(c) + len(r.tokens)] == c + array("i", r.tokens) for c, r in self.calls[:-1]):
            return [*context[len(first) :], *last.tokens]
        return [token for _, reply in self.calls for token in reply.tokens]

    async def ask(self, context: list[int], limit: int, stops: Callable[[list[int]], bool] | None = None) -> Reply:
        """Call the model. The seed comes from the context, so it is the same in whatever order calls arrive."""
        assert self.sample
        ids = array("i", context)
        seed = *self.seed, int(digest(ids.tobytes())[:8], 16), sum(ids == earlier for earlier, _ in self.calls)
        reply = await self.sample(Request(context, seed, limit, stops, self.seed))
        self.calls.append((ids, reply))
        return reply

    def note_error(self, kind: str, text: str) -> None:
        self.counts["tool_errors"] += 1
        warn_once(kind, f"{shorten(text, 400)} ({self.where}). Any more of this kind only count in train/tool_errors.")

    def set_reward(self, who: str, value: Any) -> None:
        value = value.item() if getattr(value, "ndim", None) == 0 else value
        if value is not None and not (isinstance(value, numbers.Real) and math.isfinite(value)):
            raise Stop(f"{who} returned {shorten(repr(value), 60)} for {self.where}. Return a finite number, or None.")
        self.reward = None if value is None else float(value)


def warn_once(kind: str, text: str) -> None:
    if kind not in _warned:
        _warned.add(kind)
        print(printable(f"warning: {text}"), file=sys.stderr)
