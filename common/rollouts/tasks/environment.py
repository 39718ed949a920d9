"""--environment: the user's class, with TRL's contract or Gymnasium's. Each episode borrows a reset instance."""

import asyncio
import copy
import inspect
import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from common.data import Chat
from common.data.formats.images import with_pixels
from common.data.formats.turns import as_messages, is_empty
from common.data.readers.demo import TASK_NUMBER
from common.data.readers.values import column_key
from common.messages import Stop, require, say, shorten
from common.rollouts import loop, usercode
from common.rollouts.loop import Overdue
from common.rollouts.tasks import gymnasium
from common.rollouts.tasks.instances import Instance
from common.rollouts.trajectory import Trajectory, warn_once_per_kind

_NOT_TOOLS = ("reset", "get_reward", "close")


class Environment:
    """The user's class and its instances. `spec` is [NAME=]FILE.py:CLASS. One instance is made at once, to inspect."""

    def __init__(self, chat: Chat, spec: str, arguments: dict[str, Any], seconds: float) -> None:
        self._chat = chat
        given_name, class_spec = split_name(spec)
        self.flag = f"--environment {spec}"
        self.seconds = seconds
        factory, self.files = usercode.find("--environment", class_spec)
        self._factory = partial(factory, **arguments)
        self._idle: list[Instance] = []
        # Making and closing are separate tasks. They go on if the episode is cancelled, or an instance would leak.
        self._open: dict[Instance, asyncio.Task[None]] = {}  # each with the task that makes it
        self._closing: dict[Instance, asyncio.Task[None]] = {}
        loop.run(self._inspect_an_instance())
        self.name: str = given_name or self._default_name
        self.aliases = {self.name, class_spec, class_spec.rpartition(":")[2]}
        """The names by which a row may pick this environment."""

    async def begin(self, trajectory: Trajectory) -> None:
        """Give the episode an instance, and add what `reset` returns to its prompt."""
        trajectory.played_in = self.name
        if self._idle:
            instance = self._idle.pop()
            with suppress(Stop):  # its connection may have ended while it was idle. A new instance then replaces it
                await self.call(instance, "reusing it", trajectory.where, instance.restore)
                await self._reset(instance, trajectory)
                return
            await self._close(instance)  # restoring or resetting it has failed
        instance = await self._make(trajectory)
        await self._reset(instance, trajectory)

    async def check_tasks_follow_the_seed(
        self, first: Trajectory, same_seed: Trajectory, other_seed: Trajectory
    ) -> None:
        """Without data, refuse a class whose task changes with each `reset` of an instance, but not with the seed."""
        await self.begin(first)
        await self._reset(first.instance, same_seed)
        await self.end(first.instance)
        await self.begin(other_seed)
        await self.end(other_seed.instance)
        repeats_with_the_seed = first.prompt == same_seed.prompt
        varies_with_the_seed = first.prompt != other_seed.prompt
        require(
            repeats_with_the_seed or varies_with_the_seed,
            f"{self.flag} goes through its tasks by a count that each instance keeps, so every episode would get the "
            "first. Have `reset` take `seed` and choose by that, or pass the tasks as --data.",
        )

    async def end(self, instance: Instance) -> None:
        """Take back an instance whose episode has been scored, to reuse or to close."""
        if instance.is_reusable and not instance.worker.was_interrupted:
            self._idle.append(instance)
        else:
            await self._close(instance)

    async def close(self) -> None:
        self._idle.clear()
        while self._open:
            await loop.together(map(self._close, list(self._open)))

    async def call(self, instance: Instance, what: str, where: str, function: Callable[[], Any]) -> Any:
        """Call a function on the instance's thread, and stop the run if it fails."""
        try:
            return await instance.worker.call(function, self.seconds)
        except (Exception, Overdue) as error:
            cause = usercode.describe(error, self.files)
            raise Stop(f"{self.flag}: {what} failed for {where}, with {cause}\nCorrect the class or the row.") from None

    async def _inspect_an_instance(self) -> None:
        """Find the class's name, its contract and its tools."""
        instance = await self._make(Trajectory("", where="the check at start-up"))
        env = instance.object
        require(hasattr(env, "reset"), f"{self.flag} has no method `reset`. Add `def reset(self, **row): ...`.")
        self._default_name = str(getattr(env, "env_id", type(env).__name__))  # TextArena's class is only a wrapper
        self.has_steps = await gymnasium.has_steps(instance, self.seconds)
        """Whether replies go to the class's `step`. Otherwise its public methods are tools."""
        self.has_reward = self.has_steps or hasattr(env, "get_reward")
        self.tools = {} if self.has_steps else _tool_methods(env)
        kept = ", ".join(instance.connections) if instance.is_reusable else ""  # attributes that outlive an episode
        if kept:
            say(f"{self.flag} has no `close`, so instances are reused. `reset` must renew what is behind: {kept}")
        await self.end(instance)

    async def _make(self, trajectory: Trajectory) -> Instance:
        instance = Instance()
        generators = trajectory.seed_by_group("init")
        self._open[instance] = asyncio.create_task(self._call_init(instance, trajectory.where))
        await asyncio.shield(self._open[instance])
        # A snapshot makes the instance reusable, which is wrong if __init__ may have drawn its task at random.
        if not generators.used:  # __init__ drew no random numbers
            await self.call(instance, "making it", trajectory.where, instance.snapshot)
        return instance

    async def _call_init(self, instance: Instance, where: str) -> None:
        instance.object = await self.call(instance, "making it", where, self._factory)

    async def _reset(self, instance: Instance, trajectory: Trajectory) -> None:
        """Reset the instance for an episode, and add the first observation to the episode's prompt."""
        row = with_pixels(copy.deepcopy(trajectory.columns | {"prompt": trajectory.prompt}))
        task_number = row.pop(TASK_NUMBER, None)  # only the rows that stand in for --data have one
        has_data = task_number is None
        observation = await self._call_reset(instance, trajectory, row)
        trajectory.instance = instance
        trajectory.row_prompt = as_messages(trajectory.prompt, "user")
        trajectory.prompt = gymnasium.with_observation(trajectory.row_prompt, observation)
        require(
            has_data or not is_empty(trajectory.prompt),
            f"{self.flag}: reset returned no text, and there is no --data. Return the task, or pass rows with prompts.",
        )

    async def _call_reset(self, instance: Instance, trajectory: Trajectory, row: dict[str, Any]) -> str:
        """Seed the instance, call its `reset`, and return the first observation, which may be empty."""
        seed = trajectory.task_seed
        where = trajectory.where
        trajectory.seed_by_group("reset")
        if self.has_steps:
            reset = gymnasium.bind_reset(instance.object, row, seed, self.flag, where)
        else:
            reset = usercode.bind(instance.object.reset, row, {"seed": seed}, f"{self.flag}: reset", where)
        await self.call(instance, "reset", where, partial(instance.reseed, seed))
        result = await self.call(instance, "reset", where, reset)
        if self.has_steps:
            return gymnasium.first_observation(result, self.flag, trajectory, self._chat)
        if result is None:
            return ""
        return gymnasium.observation_text(result, None, f"{self.flag}: reset", trajectory, self._chat)

    async def _close(self, instance: Instance) -> None:
        if instance not in self._open:
            return
        if instance not in self._closing:
            self._closing[instance] = asyncio.create_task(self._call_close(instance))
        await asyncio.shield(self._closing[instance])

    async def _call_close(self, instance: Instance) -> None:
        with suppress(Stop):  # if __init__ failed, there is no object to close
            await self._open[instance]
        try:
            for close in instance.closers():
                await instance.worker.call(close, self.seconds)
        except (Exception, Overdue) as error:
            warn_once_per_kind("close", f"{self.flag}: close failed with {usercode.describe(error, self.files)}")
        instance.worker.close()
        del self._open[instance], self._closing[instance]


def _tool_methods(env: Any) -> dict[str, Callable[..., Any]]:
    names = [name for name, _ in inspect.getmembers(type(env), inspect.isfunction)]
    return {name: getattr(env, name) for name in names if not name.startswith("_") and name not in _NOT_TOOLS}


def split_name(spec: str) -> tuple[str, str]:
    """Split [NAME=]FILE.py:CLASS into the name, which may be empty, and the rest."""
    found = re.fullmatch(r"(?:([\w-]+)=)?(.*)", spec, re.DOTALL)
    assert found
    return found[1] or "", found[2]


def load_environments(chat: Chat, specs: list[str], arguments_json: str, seconds: float) -> list[Environment]:
    arguments = _constructor_arguments(specs, arguments_json)
    environments = [Environment(chat, spec, kwargs, seconds) for spec, kwargs in zip(specs, arguments, strict=True)]
    names = [environment.name for environment in environments]
    for name in names:
        require(names.count(name) == 1, f"Two environments are called {name}. Write each as NAME=FILE.py:CLASS.")
    return environments


def _constructor_arguments(specs: list[str], arguments_json: str) -> list[dict[str, Any]]:
    """Read --environment-args for each spec. It is one set of arguments for all, or a set under each one's name."""
    try:
        given = json.loads(arguments_json)
    except ValueError as error:
        raise Stop(f"""--environment-args is not JSON ({error}). Write it as '{{"level": 2}}'.""") from None
    require(isinstance(given, dict), """--environment-args must be a JSON object, such as '{"level": 2}'.""")
    require(specs or not given, "--environment-args does nothing without --environment. Pass both.")
    names = [name or class_spec.rpartition(":")[2] for name, class_spec in map(split_name, specs)]
    is_by_name = given and given.keys() <= set(names) and all(isinstance(value, dict) for value in given.values())
    if is_by_name:
        return [given.get(name, {}) for name in names]
    return [given] * len(specs)


def environment_for(environments: list[Environment], columns: dict[str, Any], where: str) -> Environment:
    """The environment that a row's "environment" column names. Without data, the environments take turns."""
    if len(environments) == 1:
        return environments[0]
    if TASK_NUMBER in columns:
        return environments[columns[TASK_NUMBER] % len(environments)]
    wanted = next((str(value).strip() for name, value in columns.items() if column_key(name) == "environment"), None)
    matches = [environment for environment in environments if environment.name == wanted]
    if not matches:
        matches = [environment for environment in environments if wanted in environment.aliases]
    if len(matches) != 1:
        found = "missing" if wanted is None else shorten(repr(wanted), 60)
        names = ", ".join(environment.name for environment in environments)
        raise Stop(f'{where}: "environment" is {found}. Write one of: {names}.')
    return matches[0]
