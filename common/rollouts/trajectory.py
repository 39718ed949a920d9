"""An episode while it runs, on the rank that runs it. Tools, an environment and an agent all make their calls here."""

import sys
from array import array
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from common.data import Chat
from common.data.segments import Memo
from common.data.turns import Message, Text
from common.files import digest
from common.messages import printable, shorten
from common.rollouts.generators import Generators
from common.rollouts.sampling.draws import Reply, Request, Stops

SampleFunction = Callable[[Request], Awaitable[Reply]]
_EVALUATION_SEEDS = 2**20  # an environment's seeds below this are never trained on
_warned: set[str] = set()


class Limits(NamedTuple):
    new_tokens: int = 0  # in an episode
    length: int = 0  # of any one call: its context and what it samples
    turns: int | None = None


class EpisodeSeed(NamedTuple):
    run: int = 0  # --seed
    step: int = 0  # 0 in an evaluation
    row: int = 0
    episode: int = 0


class LimitReached(Exception):
    """It says which."""


@dataclass
class Exchange:
    """One call of the model, with what an environment or an agent made of its reply."""

    context: "array[int]"
    reply: Reply
    reward: float | None = None
    info: dict[str, Any] = field(default_factory=dict)

    @property
    def ids(self) -> "array[int]":
        return self.context + array("i", self.reply.tokens)


@dataclass
class Trajectory:
    """`prompt` and `completion` are what reward functions get."""

    prompt: Text
    completion: Text = field(default_factory=list)
    columns: dict[str, Any] = field(default_factory=dict)
    where: str = ""
    seed: EpisodeSeed = EpisodeSeed()
    limits: Limits = Limits()
    sample: SampleFunction | None = None
    calls: list[Exchange] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)  # of tool_calls, tool_errors, truncated and out_of_turns
    played_in: str = ""  # the name of its environment or agent
    reward: float | None = None  # that one's own
    instance: Any = None  # of the environment
    row_prompt: list[Message] = field(default_factory=list)  # before the environment added to it
    opening: list[Message] | None = None  # an agent's first request
    failure: str = ""  # how it ended, if its environment or agent gave no verdict
    is_policys_fault: bool = False  # that failure
    given_ids: list[int] | None = None  # of a completion that was sampled elsewhere
    generators: Generators | None = None
    memo: Memo = field(default_factory=dict)  # for `Chat.remembering`

    def answer_once(self, chat: Chat, context: list[int], reply: Reply) -> "Trajectory":
        """Makes it a single turn."""
        text = chat.decode(reply.tokens[:-1] if reply.tokens[-1] in chat.stop_ids else reply.tokens)
        self.completion = text if isinstance(self.prompt, str) else [{"role": "assistant", "content": text}]
        self.calls, self.counts["truncated"] = [Exchange(array("i", context), reply)], reply.stop == "length"
        return self

    @property
    def messages(self) -> list[Message]:
        assert isinstance(self.completion, list)
        return self.completion

    @property
    def is_cut_off(self) -> bool:
        """Whether its last reply is."""
        return self.calls[-1].reply.stop == "length" if self.calls else bool(self.counts["truncated"])

    @property
    def is_lost(self) -> bool:
        """Whether the policy is to blame if it gets no reward."""
        return bool(self.is_policys_fault or self.counts["truncated"] or self.counts["out_of_turns"])

    @property
    def earned(self) -> float | None:
        """The sum of its calls' rewards, if any has one."""
        rewards = [call.reward for call in self.calls if call.reward is not None]
        return sum(rewards) if rewards else None

    @property
    def sampled(self) -> int:
        return sum(len(call.reply.tokens) for call in self.calls)

    @property
    def completion_ids(self) -> list[int]:
        """All that follows the first context, as in TRL. If that was rewritten, just what was sampled."""
        if not self.calls:
            return self.given_ids or []
        whole = self.calls[-1].ids
        if all(whole[: len(ids)] == ids for ids in (call.ids for call in self.calls)):
            return list(whole[len(self.calls[0].context) :])
        return [token for call in self.calls for token in call.reply.tokens]

    @property
    def task_seed(self) -> int:
        """The same for all of a group. An evaluation's does not change with --seed."""
        run, step, row, _ = self.seed
        return _EVALUATION_SEEDS + int(digest(run, step, row)[:7], 16) if step else row

    def share_draws(self, purpose: str) -> Generators:
        """Until the model first replies, a group's episodes draw the same random numbers, and so get the same task."""
        run, step, row, _ = self.seed
        self.generators = Generators(run if step else 0, step, row, purpose).use()
        return self.generators

    def room(self, context: list[int]) -> int:
        """The tokens that a call may sample, where only those count towards the episode's."""
        limits = self.limits
        if len(self.calls) == limits.turns:
            self.counts["out_of_turns"] = 1
            raise LimitReached(f"the episode has made its {limits.turns} calls (--max-turns)")
        room = min(limits.new_tokens - self.sampled, limits.length - len(context))
        if room > 0:
            return room
        self.counts["truncated"] = 1
        if self.sampled >= limits.new_tokens:
            raise LimitReached(f"the episode has sampled its {limits.new_tokens} tokens (--max-new-tokens)")
        raise LimitReached(f"your prompt contains {len(context)} input tokens (--max-length)")

    def going_on(self, chat: Chat, ids: list[int], stop_ids: frozenset[int]) -> list[int]:
        """A rendered conversation's `ids`. Where it goes on from an earlier call, it does so from that call's own."""
        text = chat.decode(ids, special=True)
        for earlier in (list(call.ids) for call in self.calls[::-1][:4]):
            if earlier[-1] in stop_ids and text.startswith(said := chat.decode(earlier, special=True)):
                joined = earlier + chat.ids(text[len(said) :])
                return joined if chat.decode(joined, special=True) == text else ids
        return ids

    async def ask(self, context: list[int], limit: int, stops: Stops | None = None) -> Reply:
        """Call the model. The seed comes from the context, so it is the same in whatever order calls arrive."""
        assert self.sample
        ids = array("i", context)
        seed = *self.seed, int(digest(ids.tobytes())[:8], 16), sum(ids == call.context for call in self.calls)
        reply = await self.sample(Request(context, seed, limit, stops, self.seed))
        self.calls.append(Exchange(ids, reply))
        return reply

    def draw_apart(self) -> None:
        """Once the first reply has reached the user's code."""
        if self.generators:
            self.generators.reseed(*self.seed)
            self.generators = None

    def fail(self, how: str, kind: str, is_policys_fault: bool) -> None:
        self.failure, self.is_policys_fault = how, is_policys_fault and bool(self.calls)
        fate = "score as failures, and count in train/failed" if self.is_lost else "count in train/unscored"
        warn_once(f"{kind} {fate}", f"{shorten(how, 400)} ({self.where}). Such episodes {fate}.")

    def note_error(self, kind: str, text: str) -> None:
        self.counts["tool_errors"] += 1
        warn_once(kind, f"{shorten(text, 400)} ({self.where}). Any more of this kind only count in train/tool_errors.")


def warn_once(kind: str, text: str) -> None:
    if kind not in _warned:
        _warned.add(kind)
        print(printable(f"warning: {text}"), file=sys.stderr)
