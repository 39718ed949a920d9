"""An episode while it runs, on the rank that runs it. Tools, an environment and an agent all make their calls here."""

import sys
from array import array
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from common.data import Chat
from common.data.chat.segments import Memo
from common.data.formats.images import with_markers
from common.data.formats.turns import Message, Text
from common.data.images.stand_ins import STAND_IN, images_in
from common.data.images.store import Image
from common.files import digest
from common.messages import printable, shorten
from common.rollouts.generators import Generators
from common.rollouts.sampling.draws import Reply, Request, Stops

SampleFunction = Callable[[Request], Awaitable[Reply]]
_FIRST_TRAINING_SEED = 2**20  # an environment's lower seeds are kept for evaluations
_RECENT_CALLS = 4  # how many of the latest calls a conversation is compared with, to see whether it continues one
_warned: set[str] = set()  # the kinds of warning that this rank has printed


class Limits(NamedTuple):
    new_tokens: int = 0  # in an episode
    length: int = 0  # in tokens, of any one call: its context and what it samples
    turns: int | None = None


class EpisodeSeed(NamedTuple):
    run: int = 0  # --seed
    step: int = 0  # 0 in an evaluation
    row: int = 0
    episode: int = 0


class LimitReached(Exception):
    """The episode may make no further call. The message names the limit."""


@dataclass
class Exchange:
    """One call of the model, with what an environment or an agent made of its reply."""

    context: "array[int]"  # all ids that the model read before it replied
    reply: Reply
    reward: float | None = None
    info: dict[str, Any] = field(default_factory=dict)

    @property
    def ids(self) -> "array[int]":
        return self.context + array("i", self.reply.tokens)


@dataclass
class Trajectory:
    """A running episode. Its `prompt` and `completion` are what reward functions get."""

    prompt: Text
    completion: Text = field(default_factory=list)
    columns: dict[str, Any] = field(default_factory=dict)
    where: str = ""  # the row's place in the data, for messages
    seed: EpisodeSeed = EpisodeSeed()
    limits: Limits = Limits()
    sample: SampleFunction | None = None
    calls: list[Exchange] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)  # of tool_calls, tool_errors, truncated and out_of_turns
    template_args: dict[str, Any] = field(default_factory=dict)  # the row's arguments for the chat template
    played_in: str = ""  # the name of its environment or agent
    reward: float | None = None  # from its environment or agent
    instance: Any = None  # of the environment
    row_prompt: list[Message] = field(default_factory=list)  # the prompt before the environment added to it
    first_request: list[Message] | None = None  # an agent's
    failure: str = ""  # the error or limit that `fail` recorded, whoever caused it. An outage is one too
    is_policys_fault: bool = False  # of that `failure` alone. `policy_is_to_blame` adds the token and turn limits
    given_ids: list[int] | None = None  # of a completion that was sampled elsewhere
    starts_in_reasoning: bool = False  # whether the prompt of `given_ids` had opened the reasoning
    generators: Generators | None = None  # its random generators, while the whole group's have one seed
    images: list[Image] = field(default_factory=list)  # from its tools, environment or agent. This keeps them stored
    memo: Memo = field(default_factory=dict)  # for `Chat.remembering`

    def record_single_turn(self, chat: Chat, context: list[int], reply: Reply) -> "Trajectory":
        """Make one reply the whole episode."""
        text = chat.decode(reply.tokens[:-1] if reply.tokens[-1] in chat.stop_ids else reply.tokens)
        self.completion = text if isinstance(self.prompt, str) else [{"role": "assistant", "content": text}]
        self.calls = [Exchange(array("i", context), reply)]
        self.counts["truncated"] = reply.stop == "length"
        return self

    @property
    def messages(self) -> list[Message]:
        assert isinstance(self.completion, list)
        return self.completion

    @property
    def is_cut_off(self) -> bool:
        """Whether the last reply ran out of tokens."""
        return self.calls[-1].reply.stop == "length" if self.calls else bool(self.counts["truncated"])

    @property
    def policy_is_to_blame(self) -> bool:
        """Whether a missing reward counts against the policy: it caused a failure, or ran out of tokens or turns."""
        return bool(self.is_policys_fault or self.counts["truncated"] or self.counts["out_of_turns"])

    @property
    def mixes_versions(self) -> bool:
        """Whether the calls were sampled from different weights."""
        return len({call.reply.version for call in self.calls}) > 1

    @property
    def earned(self) -> float | None:
        """The sum of the calls' rewards, if any call has one."""
        rewards = [call.reward for call in self.calls if call.reward is not None]
        return sum(rewards) if rewards else None

    @property
    def sampled_tokens(self) -> int:
        return sum(len(call.reply.tokens) for call in self.calls)

    @property
    def completion_ids(self) -> list[int]:
        """All ids after the first context, as in TRL. If the history was rewritten, only the sampled ids."""
        if not self.calls:
            return self.given_ids or []
        final_ids = self.calls[-1].ids
        ids_by_call = (call.ids for call in self.calls)
        if all(final_ids[: len(ids)] == ids for ids in ids_by_call):
            return list(final_ids[len(self.calls[0].context) :])
        return [token for call in self.calls for token in call.reply.tokens]

    @property
    def task_seed(self) -> int:
        """The seed for an environment, which a whole group shares. In an evaluation (step 0) it is just the row."""
        run, step, row, _ = self.seed
        if not step:
            return row
        return _FIRST_TRAINING_SEED + int(digest(run, step, row)[:7], 16)  # 7 hex digits are 28 bits

    def seed_by_group(self, purpose: str) -> Generators:
        """Until the model first replies, a group's episodes draw the same random numbers, and so get the same task."""
        run, step, row, _ = self.seed
        self.generators = Generators(run if step else 0, step, row, purpose).use()
        return self.generators

    def seed_by_episode(self) -> None:
        """End the shared draws of `seed_by_group`. Call this once the first reply has reached the user's code."""
        if self.generators:
            self.generators.reseed(*self.seed)
            self.generators = None

    def text_of_images(self, value: Any, chat: Chat) -> str:
        """A result or an observation that `has_image`, as text with markers. Raises `Malformed` for a bad image."""
        text, images = with_markers(value)
        for image in images:
            chat.images.expansion(image.digest)  # which fails now, if the processor cannot take the image
        self.images += images
        return text

    def token_budget(self, context: list[int]) -> int:
        """The most tokens that a call may sample, where only sampled tokens count towards --max-new-tokens.

        If no call may be made, count the episode as truncated or out of turns, and raise `LimitReached`.
        """
        limits = self.limits
        if len(self.calls) == limits.turns:
            self.counts["out_of_turns"] = 1
            raise LimitReached(f"the episode has made its {limits.turns} calls (--max-turns)")
        budget = min(limits.new_tokens - self.sampled_tokens, limits.length - len(context))
        if budget > 0:
            return budget
        self.counts["truncated"] = 1
        if self.sampled_tokens >= limits.new_tokens:
            raise LimitReached(f"the episode has sampled its {limits.new_tokens} tokens (--max-new-tokens)")
        raise LimitReached(f"your prompt contains {len(context)} input tokens (--max-length)")

    def reuse_sampled_ids(self, chat: Chat, ids: list[int], stop_ids: frozenset[int]) -> list[int]:
        """Return a rendered conversation's `ids`, but with an earlier call's exact ids where it continues that call."""
        text = chat.decode(ids, special=True)
        for call in reversed(self.calls[-_RECENT_CALLS:]):
            earlier_ids = list(call.ids)
            if earlier_ids[-1] not in stop_ids:  # that call's turn never ended
                continue
            earlier_text = chat.decode(earlier_ids, special=True)
            if text.startswith(earlier_text):
                # Decoded images cannot be encoded again. So from the first new image on, `ids` stay as they are.
                from_new_image = _from_first_new_image(ids, earlier_ids)
                new_text = text[len(earlier_text) :].removesuffix(chat.decode(from_new_image, special=True))
                joined = earlier_ids + chat.ids(new_text) + from_new_image
                return joined if chat.decode(joined, special=True) == text else ids
        return ids

    async def ask(self, context: list[int], limit: int, stops: Stops | None = None) -> Reply:
        """Call the model. The seed comes from the context, so it is the same in whatever order calls arrive."""
        assert self.sample
        ids = array("i", context)
        context_hash = int(digest(ids.tobytes())[:8], 16)
        repeats = sum(ids == call.context for call in self.calls)  # so that asking again gets a new reply
        call_seed = (*self.seed, context_hash, repeats)
        episode_id = self.seed  # tells the sampler which later requests may continue this one
        reply = await self.sample(Request(prompt=context, seed=call_seed, limit=limit, stops=stops, episode=episode_id))
        self.calls.append(Exchange(ids, reply))
        return reply

    def fail(self, how: str, kind: str, is_policys_fault: bool) -> None:
        """Record `how` the episode ended without a verdict. Failures of one `kind` share one warning.

        The episode scores as `failed` (rewards/total.py) only if `policy_is_to_blame`. Otherwise, as in an outage, it
        is left unscored. A policy that was never called cannot have caused the failure.
        """
        self.failure = how
        self.is_policys_fault = is_policys_fault and bool(self.calls)
        # Whoever caused this failure, the policy is also to blame if it has run out of tokens or turns.
        fate = "score as failures, and count in train/failed" if self.policy_is_to_blame else "count in train/unscored"
        warn_once_per_kind(f"{kind} {fate}", f"{shorten(how, 400)} ({self.where}). Such episodes {fate}.")

    def note_error(self, kind: str, text: str) -> None:
        """Count a tool error, after which the episode may go on."""
        self.counts["tool_errors"] += 1
        warning = f"{shorten(text, 400)} ({self.where}). Any more of this kind only count in train/tool_errors."
        warn_once_per_kind(kind, warning)


def _from_first_new_image(ids: list[int], earlier_ids: list[int]) -> list[int]:
    """The end of `ids`, from the first image that `earlier_ids` lack. It is empty if there is none."""
    if max(ids) < STAND_IN:
        return []
    new_images = images_in(ids)[len(images_in(earlier_ids)) :]
    return ids[new_images[0].indices[0] :] if new_images else []


def warn_once_per_kind(kind: str, text: str) -> None:
    """Print the first warning of each kind, on whichever rank it arises."""
    if kind not in _warned:
        _warned.add(kind)
        print(printable(f"warning: {text}"), file=sys.stderr)
