"""An environment with Gymnasium's `reset` and `step`, in text: each reply is an action, and is answered as by a user.

GEM's have just that form. TextArena's have `get_observation`, which gives all that its one player knows, and their
reward comes from `close`.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from common.data import Chat
from common.data.turns import Message, Unusable, as_messages
from common.messages import require
from common.rollouts import usercode
from common.rollouts.loop import Overdue
from common.rollouts.tasks.instances import Instance
from common.rollouts.tasks.parser import ToolCallParser
from common.rollouts.trajectory import LimitReached, Trajectory

if TYPE_CHECKING:
    from common.rollouts.tasks.environment import Environment


async def has_steps(instance: Instance, seconds: float) -> bool:
    """A class for TRL may have a tool called `step`, but its `reset` gives no pair."""
    made = instance.object
    if not hasattr(made, "step") or hasattr(made, "get_reward"):
        return False
    parameters = inspect.signature(made.reset).parameters
    if _is_textarena(made) or "options" in parameters:
        return True
    try:
        seed = {"seed": 0} if "seed" in parameters else {}
        return isinstance(await instance.worker.call(partial(made.reset, **seed), seconds), tuple)
    except (Exception, Overdue):  # it needs a row
        returned = str(inspect.signature(made.step).return_annotation).lower()
        return "tuple" in returned or not inspect.getdoc(made.step)  # a tool has to be described


def reset(made: Any, row: dict[str, Any], seed: int, flag: str, where: str) -> Callable[[], Any]:
    """The call. `reset` gets the columns that it names, and any others as `options`."""
    seed = row.get("seed", seed)
    require(str(seed).isdecimal(), f'{where}: "seed" is {usercode.shown(seed)}. Write a whole number.')

    def in_textarena() -> tuple[Any, ...]:
        made.reset(num_players=1, seed=int(seed))
        return made.get_observation()[1], {}

    if _is_textarena(made):
        return in_textarena
    offered = row | {"seed": int(seed), "options": row.get("options", row)}
    takes_all = any(each.kind is each.VAR_KEYWORD for each in inspect.signature(made.reset).parameters.values())
    return usercode.bound(made.reset, {"seed": int(seed)} if takes_all else {}, offered, f"{flag}: reset", where)


def first_observation(result: Any, flag: str) -> str:
    require(
        isinstance(result, tuple) and len(result) == 2,
        f"{flag}: reset returned {usercode.shown(result)}. Return (observation, info).",
    )
    return _as_text(result[0], result[1], f"{flag}: reset")


def with_observation(turns: list[Message], observation: str) -> list[Message]:
    *earlier, last = turns
    return [*earlier, last | {"content": last["content"] + observation}]


async def play(trajectory: Trajectory, environment: "Environment", chat: Chat, parser: ToolCallParser) -> None:
    instance: Instance = trajectory.instance
    turns, who = as_messages(trajectory.prompt, "user"), f"{environment.flag}: step"
    while True:
        try:
            with chat.remembering(trajectory.memo):
                context = trajectory.going_on(chat, chat.encode(turns, []).prompt, parser.stop_ids)
            reply = await trajectory.ask(context, trajectory.room(context))
        except (LimitReached, Unusable) as reason:
            require(trajectory.calls, f"{trajectory.where}: the first observation cannot be answered: {reason}.")
            return trajectory.fail(f"An episode of {environment.name} was cut short: {reason}", "limit", True)
        trajectory.draw_apart()
        action, _ = parser.read(context, reply.tokens, tools=None)
        trajectory.messages.append(action)
        if reply.stop == "length":
            trajectory.counts["truncated"] = 1
            return trajectory.fail(f"A reply to {environment.name} ran out of tokens (--max-new-tokens)", "cut", True)

        try:
            result = await instance.worker.call(_step(instance.object, action["content"]), environment.seconds)
        except (Exception, Overdue) as error:
            instance.is_reusable, how = False, f"{who} failed with {usercode.describe(error, environment.files)}"
            return trajectory.fail(how, type(error).__name__, usercode.is_about_a_reply(error))
        require(
            isinstance(result, tuple) and len(result) == 5,
            f"{who} returned {usercode.shown(result)}. Return (observation, reward, terminated, truncated, info).",
        )
        observation, reward, terminated, truncated, info = result
        call = trajectory.calls[-1]
        call.reward, call.info = usercode.as_reward(reward, who, trajectory.where), usercode.as_data(info or {})
        if terminated or truncated:
            trajectory.reward = trajectory.earned
            return
        said = _as_text(observation, info, who)
        trajectory.messages.append({"role": "user", "content": said})
        if _is_textarena(instance.object):
            turns = with_observation(trajectory.row_prompt, said)
        else:
            turns = [*turns, *trajectory.messages[-2:]]


def _is_textarena(made: Any) -> bool:
    return hasattr(made, "get_observation") and "num_players" in inspect.signature(made.reset).parameters


def _step(made: Any, action: str) -> Callable[[], Any]:
    def in_textarena() -> tuple[Any, ...]:
        done, info = made.step(action)
        if not done:
            return made.get_observation()[1], None, False, False, info
        rewards, outcomes = result if isinstance(result := made.close(), tuple) else (result, [{}])
        return "", rewards[0], True, False, info | outcomes[0]

    return in_textarena if _is_textarena(made) else partial(made.step, action)


def _as_text(observation: Any, info: Any, who: str) -> str:
    """GEM puts the state of a board, or what to do next, in a suffix."""
    require(isinstance(observation, str), f"{who} gave the observation {usercode.shown(observation)}. Return text.")
    suffix = info.get("suffix") if isinstance(info, dict) else None
    text = f"{observation}\n{suffix}" if suffix and isinstance(suffix, str) else observation
    return text.encode(errors="replace").decode()
