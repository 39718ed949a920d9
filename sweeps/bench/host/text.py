"""Tokenising long conversations, and checking formulas."""

import random
from array import array
from collections.abc import Iterator
from pathlib import Path

from common.data import Chat
from common.data.turns import Message
from common.rollouts import loop
from common.rollouts.rewards.maths import MathReward
from common.rollouts.sampling import Reply
from common.rollouts.tasks.request import ChatRequest
from common.rollouts.trajectory import Exchange, Trajectory
from sweeps.bench.host.measuring import Finding, counting, seconds, source_of, words


def conversation(exchanges: int, length: int = 100) -> list[Message]:
    generator = random.Random(0)
    return [{"role": role, "content": words(generator, length)} for role in ["user", "assistant"] * exchanges]


def _tokenisations_by_an_agent(chat: Chat, turns: list[Message]) -> float:
    """The text that its calls tokenise, over the text of the whole."""
    trajectory = Trajectory("")
    replies = [[*chat.ids(turn["content"]), chat.tokenizer.eos_token_id] for turn in turns[1::2]]
    with counting(type(chat.tokenizer), "__call__", lambda _, texts: sum(map(len, texts))) as characters:
        for number, ids in enumerate(replies):
            with chat.remembering(trajectory.memo):
                request = ChatRequest({"messages": turns[: 2 * number + 1]}, chat)
                context = trajectory.going_on(chat, request.context, chat.stop_ids)
            trajectory.calls.append(Exchange(array("i", context), Reply(ids, [], "end", 0)))
    return sum(characters) / len(chat.render(turns, None))


def findings(folder: Path) -> Iterator[Finding]:
    chat = Chat(source_of("qwen3-tiny", folder))
    count = _tokenisations_by_an_agent(chat, conversation(32))
    yield Finding("An agent's episode of 32 turns", f"{count:.1f} tokenisations", "3", count <= 3)
    turns = conversation(64)
    ours = seconds(lambda: chat.encode_turns(turns[:-1], turns[-1:], None, only_response=False))
    times = ours / seconds(lambda: chat.ids(chat.render(turns, None)))
    yield Finding("SFT on a chat of 64 turns", f"{times:.1f}x the time of one pass", "4x", times <= 4)

    reward = MathReward()

    def check(first: int) -> None:
        completions = [f"\\boxed{{x^2 + {n} x}}" for n in range(first, first + 32)]
        loop.run(reward(completions, answer=["$x^2 + x$"] * 32))

    check(100)  # which starts the pool
    new, again = (seconds(lambda: check(200), repeats=1) / 32 for _ in range(2))
    measured = (
        f"{new * 1e3:.0f} ms each in a pool of {len(reward.pool.children)}, and {again * 1e3:.2f} ms for a repeat"
    )
    yield Finding("`math` on wrong formulas", measured, "A repeat is free", again < new / 20)
