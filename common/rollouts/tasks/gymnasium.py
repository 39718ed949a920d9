"""An environment with Gymnasium's `reset` and `step`: replies are actions, and observations are user turns.

GEM's environments have just that form. TextArena's have `get_observation`, which gives all that the one player knows,
and their reward comes from `close`.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from common.data import Chat
from common.data.formats.images import as_mere_text, has_image
from common.data.formats.turns import Malformed, Message, Unusable, as_messages
from common.hub import ReadsNoImages
from common.messages import Stop, require
from common.rollouts import usercode
from common.rollouts.loop import Overdue
from common.rollouts.tasks.instances import Instance
from common.rollouts.tasks.parser import ToolCallParser
from common.rollouts.trajectory import LimitReached, Trajectory

if TYPE_CHECKING:
    from common.rollouts.tasks.environment import Environment


class _StepResult(NamedTuple):
    observation: Any
    reward: Any
    terminated: Any
    truncated: Any
    info: Any


async def has_steps(instance: Instance, seconds: float) -> bool:
    """Whether a class has Gymnasium's contract. A TRL class may have a `step` tool, but `reset` returns no tuple."""
    env = instance.object
    if not hasattr(env, "step") or hasattr(env, "get_reward"):
        return False
    parameters = inspect.signature(env.reset).parameters
    if _is_textarena(env) or "options" in parameters:
        return True
    arguments = {"seed": 0} if "seed" in parameters else {}
    try:
        reset_result = await instance.worker.call(partial(env.reset, **arguments), seconds)
        return isinstance(reset_result, tuple)
    except (Exception, Overdue):  # `reset` needs a row, so judge by `step`
        return_type = str(inspect.signature(env.step).return_annotation).lower()
        cannot_be_a_tool = not inspect.getdoc(env.step)  # a tool needs a docstring
        return "tuple" in return_type or cannot_be_a_tool


def bind_reset(env: Any, row: dict[str, Any], seed: int, flag: str, where: str) -> Callable[[], Any]:
    """`reset` with its arguments: the columns that it names, and the row as `options`. A row's own seed wins."""
    given_seed = row.get("seed", seed)
    require(str(given_seed).isdecimal(), f'{where}: "seed" is {usercode.shown(given_seed)}. Write a whole number.')
    seed = int(given_seed)
    if _is_textarena(env):
        return partial(_reset_textarena, env, seed)
    given = {"seed": seed} if usercode.takes_any_keyword(env.reset) else {}
    if_named = row | {"seed": seed, "options": row.get("options", row)}
    return usercode.bind(env.reset, given, if_named, f"{flag}: reset", where)


def first_observation(result: Any, flag: str, trajectory: Trajectory, chat: Chat) -> str:
    """The text in what `reset` returned."""
    require(
        isinstance(result, tuple) and len(result) == 2,
        f"{flag}: reset returned {usercode.shown(result)}. Return (observation, info).",
    )
    observation, info = result
    return observation_text(observation, info, f"{flag}: reset", trajectory, chat)


def with_observation(turns: list[Message], observation: str) -> list[Message]:
    """The turns, with the observation appended to the last one."""
    *earlier, last = turns
    return [*earlier, last | {"content": last["content"] + observation}]


async def play(trajectory: Trajectory, environment: "Environment", chat: Chat, parser: ToolCallParser) -> None:
    """Alternate between the model and `step`, until the environment ends the episode or the episode fails."""
    chat = chat.with_arguments(trajectory.template_args)
    turns = as_messages(trajectory.prompt, "user")
    who = f"{environment.flag}: step"
    while True:
        action = await _sample_action(trajectory, turns, environment.name, chat, parser)
        if action is None:
            return
        result = await _take_step(trajectory, action["content"], environment, who)
        if result is None:
            return

        call = trajectory.calls[-1]
        call.reward = usercode.as_reward(result.reward, who, trajectory.where)
        call.info = usercode.as_json(result.info or {})
        if result.terminated or result.truncated:
            trajectory.reward = trajectory.earned
            return

        observation = observation_text(result.observation, result.info, who, trajectory, chat)
        user_turn = {"role": "user", "content": observation}
        trajectory.messages.append(user_turn)
        if _is_textarena(trajectory.instance.object):  # its observation holds the whole history
            turns = with_observation(trajectory.row_prompt, observation)
        else:
            turns = [*turns, action, user_turn]


async def _sample_action(
    trajectory: Trajectory, turns: list[Message], environment_name: str, chat: Chat, parser: ToolCallParser
) -> Message | None:
    """Return the model's reply to `turns`. If a limit is in the way, fail the episode and return None."""
    try:
        with chat.remembering(trajectory.memo):
            context = trajectory.reuse_sampled_ids(chat, chat.encode(turns, []).prompt, parser.stop_ids)
        reply = await trajectory.ask(context, trajectory.token_budget(context))
    except (LimitReached, Unusable) as reason:
        require(trajectory.calls, f"{trajectory.where}: the first observation cannot be answered: {reason}.")
        trajectory.fail(f"An episode of {environment_name} was cut short: {reason}", "limit", is_policys_fault=True)
        return None
    trajectory.seed_by_episode()
    action, _ = parser.read(context, reply.tokens, tools=None)
    trajectory.messages.append(action)
    if reply.stop == "length":
        trajectory.counts["truncated"] = 1
        how = f"A reply to {environment_name} ran out of tokens (--max-new-tokens)"
        trajectory.fail(how, "cut", is_policys_fault=True)
        return None
    return action


async def _take_step(trajectory: Trajectory, action: str, environment: "Environment", who: str) -> _StepResult | None:
    """Return what `step` makes of the action. If it raises, fail the episode and return None."""
    instance: Instance = trajectory.instance
    try:
        result = await instance.worker.call(_bind_step(instance.object, action), environment.seconds)
    except (Exception, Overdue) as error:
        instance.is_reusable = False
        how = f"{who} failed with {usercode.describe(error, environment.files)}"
        trajectory.fail(how, type(error).__name__, usercode.may_be_policys_fault(error))
        return None
    require(
        isinstance(result, tuple) and len(result) == 5,
        f"{who} returned {usercode.shown(result)}. Return (observation, reward, terminated, truncated, info).",
    )
    return _StepResult(*result)


def _bind_step(env: Any, action: str) -> Callable[[], Any]:
    return partial(_step_textarena, env, action) if _is_textarena(env) else partial(env.step, action)


def _is_textarena(env: Any) -> bool:
    return hasattr(env, "get_observation") and "num_players" in inspect.signature(env.reset).parameters


def _reset_textarena(env: Any, seed: int) -> tuple[Any, ...]:
    """TextArena's `reset`, with Gymnasium's result."""
    env.reset(num_players=1, seed=seed)
    return env.get_observation()[1], {}  # of (player, observation)


def _step_textarena(env: Any, action: str) -> tuple[Any, ...]:
    """TextArena's `step`, with Gymnasium's result."""
    done, info = env.step(action)
    if not done:
        return env.get_observation()[1], None, False, False, info
    result = env.close()
    rewards, outcomes = result if isinstance(result, tuple) else (result, [{}])  # each by player
    return "", rewards[0], True, False, info | outcomes[0]


def observation_text(observation: Any, info: Any, who: str, trajectory: Trajectory, chat: Chat) -> str:
    """An observation with any suffix, in which GEM puts the state of a board, or what to do next."""
    if has_image(observation):
        try:
            observation = trajectory.text_of_images(observation, chat)
        except (Malformed, ReadsNoImages) as problem:
            raise Stop(f"{who} gave an image for {trajectory.where}, but {problem}") from None
    elif isinstance(observation, str):
        observation = as_mere_text(observation)
    else:
        shown = usercode.shown(observation)
        raise Stop(f"{who} gave the observation {shown}. Return text, a Pillow image, or a list of those.")
    suffix = info.get("suffix") if isinstance(info, dict) else None
    text = f"{observation}\n{suffix}" if suffix and isinstance(suffix, str) else observation
    return text.encode(errors="replace").decode()  # which replaces lone surrogates
