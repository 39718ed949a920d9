"""--tools and an environment's methods, as in TRL: the model calls, the results are appended, and it goes on."""

import copy
import inspect
import json
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

from common.data import Chat
from common.data.turns import Message, Unusable
from common.messages import Stop, first_line, require, shorten
from common.rollouts import loop, usercode
from common.rollouts.loop import Overdue, Worker
from common.rollouts.tasks.environment import Environment
from common.rollouts.tasks.parser import ToolCallParser
from common.rollouts.trajectory import Trajectory

_CHARACTERS = 32  # more than a token has on average in any text, so that megabytes are never tokenised


class Tools:
    """Making one checks every tool."""

    def __init__(
        self, chat: Chat, parser: ToolCallParser, specs: list[str], environments: list[Environment], seconds: float
    ) -> None:
        self._chat, self._parser, self._seconds = chat, parser, seconds
        found = [usercode.find("--tools", spec) for spec in specs]
        self._functions = [function for function, _ in found]
        files = [*(own for _, own in found), *(environment.files for environment in environments)]
        self.files = list(dict.fromkeys(path for own in files for path in own))
        self.schemas: dict[Environment | None, list[dict[str, Any]]] = {None: list(map(_schema, self._functions))}
        """Of the tools that a row sees, by its environment."""
        for each in environments:
            require(not (specs and each.has_steps), f"{each.flag} takes whole replies in `step`. Leave --tools out.")
            self.schemas[each] = self.schemas[None] + list(map(_schema, each.tools.values()))
        for names in map(_names, self.schemas.values()):
            for name in names:
                require(names.count(name) == 1, f"Two tools are called {name}. Rename one, or leave it out.")
            require(not (names and parser.problem), parser.problem)

    async def run(self, trajectory: Trajectory, environment: Environment | None) -> None:
        if not environment:
            with closing(Worker()) as worker:
                return await self._converse(trajectory, None, worker, self._functions)
        instance, where = trajectory.instance, trajectory.where
        methods = [getattr(instance.object, name) for name in environment.tools]
        await self._converse(trajectory, environment, instance.worker, self._functions + methods)
        if environment.has_reward:
            reward = await environment.call(instance, "get_reward", where, instance.object.get_reward)
            trajectory.reward = usercode.as_reward(reward, f"{environment.flag}: get_reward", where)

    def context(self, trajectory: Trajectory, environment: Environment | None) -> list[int]:
        """Of the first call."""
        which = f"{trajectory.where}: {f'after the reset of {environment.flag}, ' if environment else ''}the prompt"
        try:
            ids = self._chat.encode(trajectory.prompt, [], self.schemas[environment] or None).prompt
        except Unusable as reason:
            raise Stop(f"{which} is {reason}. Correct it.") from None
        require(len(ids) < trajectory.limits.length, f"{which} has {len(ids):,} tokens. Raise --max-length.")
        return ids

    async def _converse(
        self, trajectory: Trajectory, environment: Environment | None, worker: Worker, functions: list[Any]
    ) -> None:
        context, schemas, limits = self.context(trajectory, environment), self.schemas[environment], trajectory.limits
        tools = dict(zip(_names(schemas), functions, strict=True))
        end = min(len(context) + limits.new_tokens, limits.length)
        while True:
            reply = await trajectory.ask(context, end - len(context))
            trajectory.draw_apart()
            message, problem = self._parser.read(context, reply.tokens, schemas, whole=reply.stop == "end")
            trajectory.messages.append(message)
            trajectory.counts["truncated"] = reply.stop == "length"
            calls, context = [call["function"] for call in message.get("tool_calls", ())], context + reply.tokens
            if trajectory.counts["truncated"] or not (calls or problem):
                return
            if len(trajectory.calls) == limits.turns:
                trajectory.counts["out_of_turns"] = 1
                return
            if problem:
                trajectory.note_error("unreadable", problem)
            results = await loop.together(self._call(worker, tools, call, trajectory) for call in calls)
            results = results or [_result("unknown", {"error": problem})]
            trajectory.counts["tool_calls"] += len(results)
            if (ids := self._fitted(results, schemas, end - len(context), trajectory)) is None:
                trajectory.counts["truncated"] = 1
                return
            trajectory.messages.extend(results)
            context += ids

    async def _call(self, worker: Worker, tools: dict[str, Any], call: Message, trajectory: Trajectory) -> Message:
        """Of one turn's calls, plain functions run in order, and async ones side by side."""
        name = call["name"]
        try:
            if name not in tools:
                raise ValueError(f"Tool {name} not found.")
            value = await worker.call(partial(tools[name], **copy.deepcopy(call["arguments"])), self._seconds)
            value = value if type(value) is str else await worker.call(partial(str, value), self._seconds)
        except (Exception, Overdue) as error:
            value = {"error": usercode.message_of(error)}
            kind = f"{name if name in tools else ''} {type(error).__name__}"
            trajectory.note_error(kind, f"The tool {name} failed with {usercode.describe(error, self.files)}")
        return _result(name, value)

    def _fitted(
        self, results: list[Message], schemas: list[Any], room: int, trajectory: Trajectory
    ) -> list[int] | None:
        """The results' ids. If they would leave the model no room, they are cut to take at most half of it."""
        whole = [result["content"] for result in results]
        size, allowed = min(max(map(len, whole)), _CHARACTERS * room), room - 1
        while True:
            for result, text in zip(results, whole, strict=True):
                result["content"] = shorten(text, max(2, size))
            try:
                ids = self._parser.result_ids(results, schemas)
            except Unusable as problem:  # as Llama's template refuses two calls in one turn
                trajectory.note_error("unwritable", f"The results of a turn are {problem}")
                return None
            if len(ids) <= allowed or size <= 2:
                break
            size, allowed = min(size * 3 // 4, size * room // (2 * len(ids))), room // 2
        for result in (result for result, text in zip(results, whole, strict=True) if result["content"] != text):
            trajectory.note_error("cut", f"A result of {result['name']} was cut, to fit in --max-new-tokens")
        return ids if len(ids) < room else None


def _names(schemas: list[dict[str, Any]]) -> list[str]:
    return [schema["function"]["name"] for schema in schemas]


def _result(name: str, value: Any) -> Message:
    return {"role": "tool", "name": name, "content": str(value).encode(errors="replace").decode()}


def _schema(tool: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return json.loads(json.dumps(get_json_schema(tool)))
    except Exception as error:
        place = getattr(inspect.unwrap(tool), "__code__", None)
        where = f"{place.co_filename} line {place.co_firstlineno}: " if place else ""
        raise Stop(
            f"{where}the tool {getattr(tool, '__name__', tool)} cannot be described ({first_line(error)}). "
            "Give it type hints, and a docstring with an `Args:` section that names each argument."
        ) from None
