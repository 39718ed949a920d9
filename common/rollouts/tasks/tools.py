"""--tools and an environment's methods, as in TRL: the model calls, the results are appended, and it goes on."""

import copy
import inspect
import json
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from common.data import Chat
from common.data.formats.images import as_mere_text, has_image
from common.data.formats.turns import Message, Unusable
from common.data.images.store import MARKER
from common.hub import ReadsNoImages
from common.messages import Stop, first_line, require, shorten
from common.rollouts import loop, usercode
from common.rollouts.loop import Overdue, Worker
from common.rollouts.tasks.environment import Environment
from common.rollouts.tasks.parser import ToolCallParser
from common.rollouts.trajectory import Trajectory

_CHARACTERS_PER_TOKEN = 32  # more than a token has on average in any text, so that megabytes are never tokenised
_MIN_CHARACTERS = 2  # no result is shortened further


class Tools:
    """The functions of --tools, and the methods of each environment. Making this checks every tool."""

    def __init__(
        self, chat: Chat, parser: ToolCallParser, specs: list[str], environments: list[Environment], seconds: float
    ) -> None:
        self._chat = chat
        self._parser = parser
        self._seconds = seconds
        self._functions: list[Callable[..., Any]] = []
        files: list[Path] = []
        for spec in specs:
            function, its_files = usercode.find("--tools", spec)
            self._functions.append(function)
            files += its_files
        for environment in environments:
            files += environment.files
        self.files = list(dict.fromkeys(files))
        self.schemas = _schemas_by_environment(self._functions, environments)
        """The schemas of the tools that a row sees, by its environment."""
        for schemas in self.schemas.values():
            _check_schemas(schemas, parser)

    async def run(self, trajectory: Trajectory, environment: Environment | None) -> None:
        """Run an episode, and then ask any environment for its reward."""
        if not environment:
            with closing(Worker()) as worker:
                await self._converse(trajectory, None, worker, self._functions)
            return
        instance = trajectory.instance
        methods = [getattr(instance.object, name) for name in environment.tools]
        await self._converse(trajectory, environment, instance.worker, self._functions + methods)
        if environment.has_reward:
            reward = await environment.call(instance, "get_reward", trajectory.where, instance.object.get_reward)
            trajectory.reward = usercode.as_reward(reward, f"{environment.flag}: get_reward", trajectory.where)

    def first_context(self, trajectory: Trajectory, environment: Environment | None) -> list[int]:
        """The ids of the episode's prompt, with its tools. The run stops if they leave no room for a reply."""
        after_reset = f"after the reset of {environment.flag}, " if environment else ""
        subject = f"{trajectory.where}: {after_reset}the prompt"
        try:
            chat = self._chat.with_arguments(trajectory.template_args)
            ids = chat.encode(trajectory.prompt, responses=[], tools=self.schemas[environment] or None).prompt
        except Unusable as reason:
            raise Stop(f"{subject} is {reason}. Correct it.") from None
        require(len(ids) < trajectory.limits.length, f"{subject} has {len(ids):,} tokens. Raise --max-length.")
        return ids

    async def _converse(
        self, trajectory: Trajectory, environment: Environment | None, worker: Worker, functions: list[Any]
    ) -> None:
        """Alternate between the model and its tools, until a reply has no call or a limit is reached."""
        context = self.first_context(trajectory, environment)
        schemas = self.schemas[environment]
        tools = dict(zip(_names(schemas), functions, strict=True))
        limits = trajectory.limits
        max_length = min(len(context) + limits.new_tokens, limits.length)  # tool results use up new_tokens too
        while True:
            reply = await trajectory.ask(context, max_length - len(context))
            trajectory.seed_by_episode()
            message, problem = self._parser.read(context, reply.tokens, schemas, whole=reply.stop == "end")
            trajectory.messages.append(message)
            trajectory.counts["truncated"] = reply.stop == "length"
            context = context + reply.tokens  # a new list, because the sampler's request holds the old one

            tool_calls = [call["function"] for call in message.get("tool_calls", ())]
            tried_a_call = tool_calls or problem
            if trajectory.counts["truncated"] or not tried_a_call:
                return
            turns_taken = len(trajectory.calls)  # of the model
            if turns_taken == limits.turns:
                trajectory.counts["out_of_turns"] = 1
                return

            if problem:
                trajectory.note_error("unreadable", problem)
            results = await loop.together(self._call(worker, tools, call, trajectory) for call in tool_calls)
            if not results:  # the call was unreadable, and the model is told why
                results = [_result_message("unknown", {"error": problem})]
            trajectory.counts["tool_calls"] += len(results)
            result_ids = self._encode_to_fit(results, schemas, max_length - len(context), trajectory)
            if result_ids is None:
                trajectory.counts["truncated"] = 1
                return
            trajectory.messages.extend(results)
            context += result_ids

    async def _call(self, worker: Worker, tools: dict[str, Any], call: Message, trajectory: Trajectory) -> Message:
        """Return a call's result or its error. In one turn, plain functions run in order, and async ones together."""
        name = call["name"]
        try:
            if name not in tools:
                raise ValueError(f"Tool {name} not found.")
            value = await worker.call(partial(tools[name], **copy.deepcopy(call["arguments"])), self._seconds)
            if has_image(value):
                value = trajectory.text_of_images(value, self._chat)
            elif type(value) is str:
                value = as_mere_text(value)
            else:  # its __str__ is the user's code too
                value = as_mere_text(await worker.call(partial(str, value), self._seconds))
        except ReadsNoImages as problem:
            raise Stop(f"{trajectory.where}: the tool {name} returned an image, but {problem}") from None
        except (Exception, Overdue) as error:
            value = {"error": usercode.message_of(error)}
            known_name = name if name in tools else ""  # all names that the model makes up share one warning
            kind = f"{known_name} {type(error).__name__}"
            trajectory.note_error(kind, f"The tool {name} failed with {usercode.describe(error, self.files)}")
        return _result_message(name, value)

    def _encode_to_fit(
        self, results: list[Message], schemas: list[Any], room: int, trajectory: Trajectory
    ) -> list[int] | None:
        """Return the results' ids, or None if they cannot be written in `room` tokens.

        Results that would fill the `room` are shortened, in place, to take at most half of it.
        """
        full_texts = [result["content"] for result in results]
        max_characters = min(max(map(len, full_texts)), _CHARACTERS_PER_TOKEN * room)  # of each result
        max_tokens = room - 1  # of all results together, which leaves the model a token
        while True:
            for result, text in zip(results, full_texts, strict=True):
                result["content"] = _shorten_around_images(text, max(_MIN_CHARACTERS, max_characters))
            try:
                ids = self._parser.result_ids(results, schemas)
            except Unusable as problem:  # as Llama's template refuses two calls in one turn
                trajectory.note_error("unwritable", f"The results of a turn are {problem}")
                return None
            if len(ids) <= max_tokens or max_characters <= _MIN_CHARACTERS:
                break
            max_tokens = room // 2
            # Scale the characters by (half the room) / (the tokens now), and shrink them by a quarter at least.
            in_proportion = max_characters * room // (2 * len(ids))
            max_characters = min(max_characters * 3 // 4, in_proportion)
        for result, text in zip(results, full_texts, strict=True):
            if result["content"] != text:
                trajectory.note_error("cut", f"A result of {result['name']} was cut, to fit in --max-new-tokens")
        return ids if len(ids) < room else None


def _shorten_around_images(text: str, limit: int) -> str:
    """Shorten each stretch of text between the markers. An image is never cut."""
    pieces = []
    start = 0
    for marker in MARKER.finditer(text):
        pieces += [shorten(text[start : marker.start()], limit), marker[0]]
        start = marker.end()
    return "".join(pieces) + shorten(text[start:], limit)


def _schemas_by_environment(
    functions: list[Callable[..., Any]], environments: list[Environment]
) -> dict[Environment | None, list[dict[str, Any]]]:
    """Each environment's schemas: those of the `functions`, then of its methods. The key None is no environment."""
    shared = [_schema(function) for function in functions]
    schemas: dict[Environment | None, list[dict[str, Any]]] = {None: shared}
    for environment in environments:
        if environment.has_steps:
            require(not functions, f"{environment.flag} takes whole replies in `step`. Leave --tools out.")
        schemas[environment] = shared + [_schema(method) for method in environment.tools.values()]
    return schemas


def _check_schemas(schemas: list[dict[str, Any]], parser: ToolCallParser) -> None:
    """Check that the tools of one prompt have distinct names, and that calls to them can be read."""
    names = _names(schemas)
    for name in names:
        require(names.count(name) == 1, f"Two tools are called {name}. Rename one, or leave it out.")
    if names and parser.problem:
        raise Stop(parser.problem)


def _names(schemas: list[dict[str, Any]]) -> list[str]:
    return [schema["function"]["name"] for schema in schemas]


def _result_message(name: str, value: Any) -> Message:
    content = str(value).encode(errors="replace").decode()  # which replaces lone surrogates
    return {"role": "tool", "name": name, "content": content}


def _schema(tool: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return json.loads(json.dumps(get_json_schema(tool)))
    except Exception as error:
        code = getattr(inspect.unwrap(tool), "__code__", None)
        where = f"{code.co_filename} line {code.co_firstlineno}: " if code else ""
        raise Stop(
            f"{where}the tool {getattr(tool, '__name__', tool)} cannot be described ({first_line(error)}). "
            "Give it type hints, and a docstring with an `Args:` section that names each argument."
        ) from None
