"""Tokenising long conversations, and checking formulas."""

import random
from array import array
from collections.abc import Iterator
from pathlib import Path

from common.data import Chat
from common.data.formats.turns import Message
from common.rollouts import loop
from common.rollouts.rewards.maths import MathReward
from common.rollouts.sampling import Reply
from common.rollouts.tasks.request import ChatRequest
from common.rollouts.trajectory import Exchange, Trajectory
from sweeps.bench.host.measuring import Finding, counting, seconds, source_of
from sweeps.lib.random_models import random_text


def conversation(exchanges: int, length: int = 100) -> list[Message]:
    generator = random.Random(0)
    return [{"role": role, "content": random_text(generator, length)} for role in ["user", "assistant"] * exchanges]


def _tokenisations_by_an_agent(chat: Chat, turns: list[Message]) -> float:
    """The characters that an agent's calls tokenise, as a multiple of those in the whole conversation."""
    trajectory = Trajectory("")
    replies = [[*chat.ids(turn["content"]), chat.tokenizer.eos_token_id] for turn in turns[1::2]]
    with counting(type(chat.tokenizer), "__call__", lambda _, texts: sum(map(len, texts))) as characters:
        for number, ids in enumerate(replies):
            with chat.remembering(trajectory.memo):
                request = ChatRequest({"messages": turns[: 2 * number + 1]}, chat)
                context = trajectory.reuse_sampled_ids(chat, request.context, chat.stop_ids)
            trajectory.calls.append(Exchange(array("i", context), Reply(ids, [], "end", 0)))
    return sum(characters) / len(chat.render(turns, None))


def _agent_episode(chat: Chat) -> Finding:
    count = _tokenisations_by_an_agent(chat, conversation(32))
    return Finding("An agent's episode of 32 turns", f"{count:.1f} tokenisations", "3", count <= 3)


def _long_chat(chat: Chat) -> Finding:
    turns = conversation(64)
    every_turn = seconds(lambda: chat.encode_turns(turns[:-1], turns[-1:], None, only_response=False))
    one_pass = seconds(lambda: chat.ids(chat.render(turns, None)))
    ratio = every_turn / one_pass
    return Finding("SFT on a chat of 64 turns", f"{ratio:.1f}x the time of one pass", "4x", ratio <= 4)


def _wrong_formulas() -> Finding:
    reward = MathReward()

    def check_32_formulas(first: int) -> None:
        completions = [f"\\boxed{{x^2 + {n} x}}" for n in range(first, first + 32)]
        loop.run(reward(completions, answer=["$x^2 + x$"] * 32))

    check_32_formulas(100)  # this starts the pool
    new = seconds(lambda: check_32_formulas(200), repeats=1) / 32
    repeated = seconds(lambda: check_32_formulas(200), repeats=1) / 32
    workers = len(reward.pool.children)
    measured = f"{new * 1e3:.0f} ms each in a pool of {workers}, and {repeated * 1e3:.2f} ms for a repeat"
    return Finding("`math` on wrong formulas", measured, "A repeat is free", repeated < new / 20)


def findings(folder: Path) -> Iterator[Finding]:
    chat = Chat(source_of("qwen3-tiny", folder))
    yield _agent_episode(chat)
    yield _long_chat(chat)
    yield _wrong_formulas()
