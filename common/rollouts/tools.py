"""--tools and --environment, with TRL's contracts: the model calls, the results are appended, and it goes on."""

import copy
import inspect
import json
import threading
from collections.abc import Callable
from contextlib import closing
from typing import Any

from common.data import Chat, Rows
from common.data.turns import Message, Unusable, as_messages
from common.messages import Stop, first_line, require, shorten
from common.rollouts import usercode
from common.rollouts.attempts import Attempt, Limits, describe
from common.rollouts.dialects import Dialect
from common.rollouts.usercode import Overdue
from common.rollouts.workers import Worker

_CHARACTERS = 32  # more than a token has on average in any text, so that megabytes are never tokenised


class Tools:
    """Making one checks every tool, and makes one environment to look at."""

    def __init__(self, chat: Chat, dialect: Dialect, limits: Limits, specs: list[str], environment: str | None) -> None:
        self._chat, self._dialect, self._limits, self._spec = chat, dialect, limits, f"--environment {environment}"
        found = [usercode.find("--tools", spec) for spec in specs]
        self._functions = [function for function, _ in found]
        self._factory: Any
        self._factory, files = usercode.find("--environment", environment) if environment else (None, [])
        self.files = list(dict.fromkeys([*(path for _, own in found for path in own), *files]))
        self._probe, self._methods, self.reward_name = None, [], ""
        self._resets_draw, self._seeding = False, threading.Lock()
        if self._factory:
            self._worker = Worker(limits.seconds)
            self._probe = self._vital(self._worker, "making it", "the check at start-up", self._factory)
            names = [name for name, _ in inspect.getmembers(type(self._probe), inspect.isfunction) if name[0] != "_"]
            require("reset" in names, f"{self._spec} has no method `reset`. Add `def reset(self, **row): ...`.")
            self._methods = [name for name in names if name not in ("reset", "get_reward")]
            self.reward_name = type(self._probe).__name__ * ("get_reward" in names)
        tools = self._functions + [getattr(self._probe, name) for name in self._methods]
        self.schemas = [_schema(tool) for tool in tools]
        self._names = [schema["function"]["name"] for schema in self.schemas]
        for name in self._names:
            require(self._names.count(name) == 1, f"Two tools are called {name}. Rename one, or leave it out.")
        require(not (tools and dialect.problem), dialect.problem)

    def reads(self, column: str) -> bool:
        return bool(self._factory)

    def check(self, data: Rows) -> None:
        """Try `reset` on the first row. One that draws from the global generators gets them seeded from then on."""
        if self._probe:
            with closing(self._worker):
                draws, attempt = (
                    usercode.generators.draws(),
                    Attempt(data.prompt(0), [], data.columns(0), data.where(0)),
                )
                self._reset(self._worker, self._probe, attempt)
                self._resets_draw, self._probe = usercode.generators.draws() > draws, None
                self._context(attempt)

    def play(self, attempt: Attempt) -> None:
        with closing(Worker(self._limits.seconds)) as worker:
            tools = list(self._functions)
            if self._factory:
                attempt.environment = made = self._vital(worker, "making it", attempt.where, self._factory)
                tools += [getattr(made, name) for name in self._methods]
                self._reset(worker, made, attempt)
            self._converse(worker, dict(zip(self._names, tools, strict=True)), attempt)
            if self.reward_name:
                reward = self._vital(worker, "get_reward", attempt.where, attempt.environment.get_reward)
                attempt.set_reward(f"{self._spec}: get_reward", reward)

    def _converse(self, worker: Worker, tools: dict[str, Callable[..., Any]], attempt: Attempt) -> None:
        context = self._context(attempt)
        end = min(len(context) + self._limits.new_tokens, self._limits.length)
        while True:
            reply = attempt.ask(context, end - len(context))
            message, problem = self._dialect.read(context, reply.tokens, self.schemas, whole=reply.stop == "end")
            attempt.messages.append(message)
            attempt.counts["truncated"] = reply.stop == "length"
            calls, context = [call["function"] for call in message.get("tool_calls", ())], context + reply.tokens
            if attempt.counts["truncated"] or not (calls or problem):
                return
            if len(attempt.calls) == self._limits.turns:
                attempt.counts["out_of_turns"] = 1
                return
            if problem:
                attempt.note_error("unreadable", problem)
            results = self._run(worker, tools, calls, attempt) or [_result("unknown", {"error": problem})]
            attempt.counts["tool_calls"] += len(results)
            if (ids := self._fitted(results, end - len(context), attempt)) is None:
                attempt.counts["truncated"] = 1
                return
            attempt.messages.extend(results)
            context += ids

    def _run(self, worker: Worker, tools: dict[str, Any], calls: list[Any], attempt: Attempt) -> list[Message]:
        """Plain functions run in order, and async ones side by side."""

        def guarded(name: str, step: Callable[..., Any], *given: Any) -> Any:
            try:
                return step(*given)
            except (Exception, Overdue) as error:
                kind = f"{name if name in tools else ''} {type(error).__name__}"
                attempt.note_error(kind, f"The tool {name} failed with {describe(error, self.files)}")
                return {"error": str(error) or repr(error)}

        def begin(name: str, arguments: dict[str, Any]) -> Any:
            if name not in tools:
                raise ValueError(f"Tool {name} not found.")
            return worker.wait(worker.start(tools[name], **copy.deepcopy(arguments)))

        begun = [(call["name"], guarded(call["name"], begin, call["name"], call["arguments"])) for call in calls]
        return [_result(name, guarded(name, worker.finish, result)) for name, result in begun]

    def _fitted(self, results: list[Message], room: int, attempt: Attempt) -> list[int] | None:
        """The results' ids. If they would leave the model no room, they are cut to take at most half of it."""
        whole = [result["content"] for result in results]
        size, allowed = min(max(map(len, whole)), _CHARACTERS * room), room - 1
        while True:
            for result, text in zip(results, whole, strict=True):
                result["content"] = shorten(text, max(2, size))
            try:
                ids = self._dialect.result_ids(results, self.schemas)
            except Unusable as problem:  # as Llama's template refuses two calls in one turn
                attempt.note_error("unwritable", f"The results of a turn are {problem}")
                return None
            if len(ids) <= allowed or size <= 2:
                break
            size, allowed = min(size * 3 // 4, size * room // (2 * len(ids))), room // 2
        for result in (result for result, text in zip(results, whole, strict=True) if result["content"] != text):
            attempt.note_error("cut", f"A result of {result['name']} was cut, to fit in --max-new-tokens")
        return ids if len(ids) < room else None

    def _context(self, attempt: Attempt) -> list[int]:
        try:
            ids = self._chat.encode(attempt.prompt, [], self.schemas or None).prompt
        except Unusable as reason:
            raise Stop(f"{attempt.where}: after {self._spec}'s reset, the prompt is {reason}. Correct it.") from None
        require(
            len(ids) < self._limits.length,
            f"{attempt.where}: after {self._spec}'s reset, the prompt has {len(ids):,} tokens. Raise --max-length.",
        )
        return ids

    def _reset(self, worker: Worker, environment: Any, attempt: Attempt) -> None:
        row = copy.deepcopy(attempt.columns | {"prompt": attempt.prompt})
        if self._resets_draw:  # without the sample's number, so that a group's episodes get the same task
            with self._seeding:
                usercode.generators.seed(*attempt.seed[:-1], "reset")
                seen = self._vital(worker, "reset", attempt.where, environment.reset, **row)
        else:
            seen = self._vital(worker, "reset", attempt.where, environment.reset, **row)
        require(
            isinstance(seen, str | None), f"{self._spec}: reset returned {shorten(repr(seen))}. Return text or None."
        )
        *earlier, last = as_messages(attempt.prompt, "user")
        attempt.prompt = [*earlier, last | {"content": last["content"] + (seen or "")}]

    def _vital(self, worker: Worker, what: str, where: str, function: Callable[..., Any], /, **arguments: Any) -> Any:
        try:
            return worker.call(function, **arguments)
        except (Exception, Overdue) as error:
            cause = describe(error, self.files)
            raise Stop(
                f"{self._spec}: {what} failed for {where}, with {cause}\nCorrect the class or the row."
            ) from None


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
