"""--environment: the user's class, with TRL's contract or Gymnasium's. This lends each episode an instance, reset."""

import asyncio
import copy
import inspect
import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from common.data.demo import TASK_NUMBER
from common.data.turns import as_messages, is_empty
from common.data.values import column_key
from common.messages import Stop, require, say, shorten
from common.rollouts import loop, usercode
from common.rollouts.loop import Overdue
from common.rollouts.tasks import gymnasium
from common.rollouts.tasks.instances import Instance
from common.rollouts.trajectory import Trajectory, warn_once

_NOT_TOOLS = ("reset", "get_reward", "close")


class Environment:
    """`spec` is [NAME=]FILE.py:CLASS. Making one makes an instance, to see what it has."""

    def __init__(self, spec: str, arguments: dict[str, Any], seconds: float) -> None:
        given_name, place = split_name(spec)
        self.flag, self.seconds = f"--environment {spec}", seconds
        factory, self.files = usercode.find("--environment", place)
        self._factory = partial(factory, **arguments)
        self._idle: list[Instance] = []
        # Making and closing are tasks of their own. They go on if the episode is cancelled, or an instance would leak.
        self._open: dict[Instance, asyncio.Task[None]] = {}  # each with the task that makes it
        self._closing: dict[Instance, asyncio.Task[None]] = {}
        loop.run(self._look_at_one())
        self.name: str = given_name or self._own_name
        self.names = {self.name, place, place.rpartition(":")[2]}
        """By which a row may pick it."""

    async def begin(self, trajectory: Trajectory) -> None:
        """Gives it an instance, and adds what `reset` says to its prompt."""
        trajectory.played_in = self.name
        if self._idle:
            instance = self._idle.pop()
            with suppress(Stop):  # its connection may have ended meanwhile
                await self.call(instance, "reusing it", trajectory.where, instance.restore)
                return await self._reset(instance, trajectory)
            await self._close(instance)
        await self._reset(await self._make(trajectory), trajectory)

    async def refuse_a_cursor(self, first: Trajectory, again: Trajectory, other: Trajectory) -> None:
        """Without data. `again` has the seed of `first`, and `other` has another."""
        await self.begin(first)
        await self._reset(first.instance, again)
        await self.end(first.instance)
        await self.begin(other)
        await self.end(other.instance)
        require(
            first.prompt == again.prompt or first.prompt != other.prompt,
            f"{self.flag} goes through its tasks by a count that each instance keeps, so every episode would get the "
            "first. Have `reset` take `seed` and choose by that, or pass the tasks as --data.",
        )

    async def end(self, instance: Instance) -> None:
        """Once its episode is scored."""
        if instance.is_reusable and not instance.worker.was_interrupted:
            self._idle.append(instance)
        else:
            await self._close(instance)

    async def close(self) -> None:
        self._idle.clear()
        while self._open:
            await loop.together(map(self._close, list(self._open)))

    async def call(self, instance: Instance, what: str, where: str, function: Callable[[], Any]) -> Any:
        """For a call without which the run cannot go on."""
        try:
            return await instance.worker.call(function, self.seconds)
        except (Exception, Overdue) as error:
            cause = usercode.describe(error, self.files)
            raise Stop(f"{self.flag}: {what} failed for {where}, with {cause}\nCorrect the class or the row.") from None

    async def _look_at_one(self) -> None:
        instance = await self._make(Trajectory("", where="the check at start-up"))
        made = instance.object
        require(hasattr(made, "reset"), f"{self.flag} has no method `reset`. Add `def reset(self, **row): ...`.")
        self._own_name = str(getattr(made, "env_id", type(made).__name__))  # TextArena's class is only a wrapper
        self.has_steps = await gymnasium.has_steps(instance, self.seconds)
        """Whether replies go to its `step`. Otherwise its public methods are tools."""
        self.has_reward = self.has_steps or hasattr(made, "get_reward")
        methods = [] if self.has_steps else inspect.getmembers(type(made), inspect.isfunction)
        self.tools = {name: getattr(made, name) for name, _ in methods if name[0] != "_" and name not in _NOT_TOOLS}
        if instance.is_reusable and (kept := ", ".join(instance.connections)):
            say(f"{self.flag} has no `close`, so instances are reused. `reset` must renew what is behind: {kept}")
        await self.end(instance)

    async def _make(self, trajectory: Trajectory) -> Instance:
        instance, drawn = Instance(), trajectory.share_draws("init")
        self._open[instance] = asyncio.create_task(self._call_init(instance, trajectory.where))
        await asyncio.shield(self._open[instance])
        if not drawn.used:
            await self.call(instance, "making it", trajectory.where, instance.remember)
        return instance

    async def _call_init(self, instance: Instance, where: str) -> None:
        instance.object = await self.call(instance, "making it", where, self._factory)

    async def _reset(self, instance: Instance, trajectory: Trajectory) -> None:
        row = copy.deepcopy(trajectory.columns | {"prompt": trajectory.prompt})
        has_no_data = row.pop(TASK_NUMBER, None) is not None
        trajectory.share_draws("reset")
        if self.has_steps:
            reset = gymnasium.reset(instance.object, row, trajectory.task_seed, self.flag, trajectory.where)
        else:
            offered = {"seed": trajectory.task_seed}
            reset = usercode.bound(instance.object.reset, row, offered, f"{self.flag}: reset", trajectory.where)
        await self.call(instance, "reset", trajectory.where, partial(instance.reseed, trajectory.task_seed))
        seen = await self.call(instance, "reset", trajectory.where, reset)
        seen = gymnasium.first_observation(seen, self.flag) if self.has_steps else seen
        require(
            isinstance(seen, str | None), f"{self.flag}: reset returned {usercode.shown(seen)}. Return text or None."
        )
        trajectory.instance, trajectory.row_prompt = instance, as_messages(trajectory.prompt, "user")
        trajectory.prompt = gymnasium.with_observation(trajectory.row_prompt, seen or "")
        require(
            not (has_no_data and is_empty(trajectory.prompt)),
            f"{self.flag}: reset returned no text, and there is no --data. Return the task, or pass rows with prompts.",
        )

    async def _close(self, instance: Instance) -> None:
        if instance not in self._open:
            return
        if instance not in self._closing:
            self._closing[instance] = asyncio.create_task(self._call_close(instance))
        await asyncio.shield(self._closing[instance])

    async def _call_close(self, instance: Instance) -> None:
        with suppress(Stop):  # then it has no object to close
            await self._open[instance]
        try:
            for close in instance.closers():
                await instance.worker.call(close, self.seconds)
        except (Exception, Overdue) as error:
            warn_once("close", f"{self.flag}: close failed with {usercode.describe(error, self.files)}")
        instance.worker.close()
        del self._open[instance], self._closing[instance]


def split_name(spec: str) -> tuple[str, str]:
    found = re.fullmatch(r"(?:([\w-]+)=)?(.*)", spec, re.DOTALL)
    assert found
    return found[1] or "", found[2]


def load_environments(specs: list[str], arguments: str, seconds: float) -> list[Environment]:
    """`arguments` are JSON for every constructor, or for each under its name."""
    try:
        given = json.loads(arguments)
    except ValueError as error:
        raise Stop(f"""--environment-args is not JSON ({error}). Write it as '{{"level": 2}}'.""") from None
    require(isinstance(given, dict), """--environment-args must be a JSON object, such as '{"level": 2}'.""")
    require(specs or not given, "--environment-args does nothing without --environment. Pass both.")
    keys = [name or place.rpartition(":")[2] for name, place in map(split_name, specs)]
    is_by_name = given and given.keys() <= set(keys) and all(isinstance(value, dict) for value in given.values())
    made = [
        Environment(spec, given.get(key, {}) if is_by_name else given, seconds)
        for spec, key in zip(specs, keys, strict=True)
    ]
    names = [environment.name for environment in made]
    for name in names:
        require(names.count(name) == 1, f"Two environments are called {name}. Write each as NAME=FILE.py:CLASS.")
    return made


def environment_for(environments: list[Environment], columns: dict[str, Any], where: str) -> Environment:
    """Without data, several take turns."""
    if len(environments) == 1 or TASK_NUMBER in columns:
        return environments[columns.get(TASK_NUMBER, 0) % len(environments)]
    wanted = next((str(value).strip() for name, value in columns.items() if column_key(name) == "environment"), None)
    fitting = [each for each in environments if each.name == wanted]
    fitting = fitting or [each for each in environments if wanted in each.names]
    require(
        len(fitting) == 1,
        f'{where}: "environment" is {"missing" if wanted is None else shorten(repr(wanted), 60)}. Write one of: '
        f"{', '.join(each.name for each in environments)}.",
    )
    return fitting[0]
