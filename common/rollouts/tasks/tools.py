"""--tools and --environment, with TRL's contracts: the model calls, the results are appended, and it goes on."""

import copy
import inspect
import json
from collections.abc import Callable
from contextlib import closing, nullcontext
from functools import partial
from typing import Any

from common.data import Chat, Rows
from common.data.turns import Message, Unusable, as_messages
from common.messages import Stop, first_line, require, shorten
from common.rollouts import loop, usercode
from common.rollouts.loop import Overdue, Worker
from common.rollouts.tasks.parser import ToolCallParser
from common.rollouts.trajectory import Limits, Trajectory
from common.rollouts.usercode import generators_state, seed_generators

_CHARACTERS = 32  # more than a token has on average in any text, so that megabytes are never tokenised


class Tools:
    """Making one checks every tool, and makes one environment to look at."""

    def __init__(
        self, chat: Chat, parser: ToolCallParser, limits: Limits, specs: list[str], environment: str | None
    ) -> None:
        self._chat, self._parser, self._limits, self._spec = chat, parser, limits, f"--environment {environment}"
        found = [usercode.find("--tools", spec) for spec in specs]
        self._functions = [function for function, _ in found]
        self._factory: Any
        self._factory, files = usercode.find("--environment", environment) if environment else (None, [])
        self.files = list(dict.fromkeys([*(path for _, own in found for path in own), *files]))
        self._probe, self._methods, self.reward_name = None, [], ""
        self._reset_is_random = False
        if self._factory:
            self._worker = Worker()
            self._probe = loop.run(self._vital(self._worker, "making it", "the check at start-up", self._factory))
            names = [name for name, _ in inspect.getmembers(type(self._probe), inspect.isfunction) if name[0] != "_"]
            require("reset" in names, f"{self._spec} has no method `reset`. Add `def reset(self, **row): ...`.")
            self._methods = [name for name in names if name not in ("reset", "get_reward")]
            self.reward_name = type(self._probe).__name__ * ("get_reward" in names)
        tools = self._functions + [getattr(self._probe, name) for name in self._methods]
        self.schemas = [_schema(tool) for tool in tools]
        self._names = [schema["function"]["name"] for schema in self.schemas]
        for name in self._names:
            require(self._names.count(name) == 1, f"Two tools are called {name}. Rename one, or leave it out.")
        require(not (tools and parser.problem), parser.problem)

    def reads(self, column: str) -> bool:
        return bool(self._factory)

    def check(self, data: Rows) -> None:
        """Try `reset` on the first row. If it draws random numbers, resets are seeded, and so run one at a time."""
        if self._probe:
            trajectory, before = Trajectory(data.prompt(0), [], data.columns(0), data.where(0)), generators_state()
            with closing(self._worker):
                loop.run(self._reset(self._worker, self._probe, trajectory))
            self._reset_is_random, self._probe = generators_state() != before, None
            self._context(trajectory)

    async def run(self, trajectory: Trajectory) -> None:
        with closing(Worker()) as worker:
            tools = list(self._functions)
            if self._factory:
                trajectory.environment = made = await self._vital(worker, "making it", trajectory.where, self._factory)
                tools += [getattr(made, name) for name in self._methods]
                await self._reset(worker, made, trajectory)
            await self._converse(worker, dict(zip(self._names, tools, strict=True)), trajectory)
            if self.reward_name:
                reward = await self._vital(worker, "get_reward", trajectory.where, trajectory.environment.get_reward)
                trajectory.set_reward(f"{self._spec}: get_reward", reward)

    async def _converse(self, worker: Worker, tools: dict[str, Callable[..., Any]], trajectory: Trajectory) -> None:
        context = self._context(trajectory)
        end = min(len(context) + self._limits.new_tokens, self._limits.length)
        while True:
            reply = await trajectory.ask(context, end - len(context))
            message, problem = self._parser.read(context, reply.tokens, self.schemas, whole=reply.stop == "end")
            trajectory.messages.append(message)
            trajectory.counts["truncated"] = reply.stop == "length"
            calls, context = [call["function"] for call in message.get("tool_calls", ())], context + reply.tokens
            if trajectory.counts["truncated"] or not (calls or problem):
                return
            if len(trajectory.calls) == self._limits.turns:
                trajectory.counts["out_of_turns"] = 1
                return
            if problem:
                trajectory.note_error("unreadable", problem)
            results = await loop.together(self._call(worker, tools, call, trajectory) for call in calls)
            results = results or [_result("unknown", {"error": problem})]
            trajectory.counts["tool_calls"] += len(results)
            if (ids := self._fitted(results, end - len(context), trajectory)) is None:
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
            value = await worker.call(partial(tools[name], **copy.deepcopy(call["arguments"])), self._limits.seconds)
        except (Exception, Overdue) as error:
            value = {"error": f"{error} (--tool-timeout)" if isinstance(error, Overdue) else str(error) or repr(error)}
            kind = f"{name if name in tools else ''} {type(error).__name__}"
            trajectory.note_error(kind, f"The tool {name} failed with {self._describe(error)}")
        return _result(name, value)

    def _fitted(self, results: list[Message], room: int, trajectory: Trajectory) -> list[int] | None:
        """The results' ids. If they would leave the model no room, they are cut to take at most half of it."""
        whole = [result["content"] for result in results]
        size, allowed = min(max(map(len, whole)), _CHARACTERS * room), room - 1
        while True:
            for result, text in zip(results, whole, strict=True):
                result["content"] = shorten(text, max(2, size))
            try:
                ids = self._parser.result_ids(results, self.schemas)
            except Unusable as problem:  # as Llama's template refuses two calls in one turn
                trajectory.note_error("unwritable", f"The results of a turn are {problem}")
                return None
            if len(ids) <= allowed or size <= 2:
                break
            size, allowed = min(size * 3 // 4, size * room // (2 * len(ids))), room // 2
        for result in (result for result, text in zip(results, whole, strict=True) if result["content"] != text):
            trajectory.note_error("cut", f"A result of {result['name']} was cut, to fit in --max-new-tokens")
        return ids if len(ids) < room else None

    def _context(self, trajectory: Trajectory) -> list[int]:
        try:
            ids = self._chat.encode(trajectory.prompt, [], self.schemas or None).prompt
        except Unusable as reason:
            raise Stop(f"{trajectory.where}: after {self._spec}'s reset, the prompt is {reason}. Correct it.") from None
        require(
            len(ids) < self._limits.length,
            f"{trajectory.where}: after {self._spec}'s reset, the prompt has {len(ids):,} tokens. Raise --max-length.",
        )
        return ids

    async def _reset(self, worker: Worker, environment: Any, trajectory: Trajectory) -> None:
        reset = partial(environment.reset, **copy.deepcopy(trajectory.columns | {"prompt": trajectory.prompt}))
        async with loop.generators_lock if self._reset_is_random else nullcontext():
            if self._reset_is_random:  # without the episode's number, so that a group's episodes get the same task
                seed_generators(*trajectory.seed[:-1], "reset")
            seen = await self._vital(worker, "reset", trajectory.where, reset)
        require(
            isinstance(seen, str | None), f"{self._spec}: reset returned {shorten(repr(seen))}. Return text or None."
        )
        *earlier, last = as_messages(trajectory.prompt, "user")
        trajectory.prompt = [*earlier, last | {"content": last["content"] + (seen or "")}]

    async def _vital(self, worker: Worker, what: str, where: str, function: Callable[[], Any]) -> Any:
        try:
            return await worker.call(function, self._limits.seconds)
        except (Exception, Overdue) as error:
            cause = self._describe(error)
            raise Stop(
                f"{self._spec}: {what} failed for {where}, with {cause}\nCorrect the class or the row."
            ) from None

    def _describe(self, error: BaseException) -> str:
        return usercode.describe(error, self.files) + (" (--tool-timeout)" if isinstance(error, Overdue) else "")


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
