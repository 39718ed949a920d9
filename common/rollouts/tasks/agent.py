"""--agent: the user's function talks to the policy as to any OpenAI server, and every call that it makes is trained."""

import asyncio
import copy
import inspect
import json
import numbers
from contextlib import closing
from functools import partial
from typing import Any

from common.data import Chat, Rows
from common.data.calls import as_tools
from common.data.conversations import as_text
from common.data.turns import Malformed, Message, Unusable, as_messages
from common.files import digest
from common.messages import Stop, require, warn
from common.rollouts import usercode
from common.rollouts.loop import Overdue, Worker, time_limit
from common.rollouts.tasks.endpoint import Body, Endpoint, PendingRequest, Refusal
from common.rollouts.tasks.parser import ToolCallParser
from common.rollouts.trajectory import Limits, Trajectory, warn_once

# Each would change what is sampled, and the loss needs the policy's own distribution. These values do not.
_IGNORED: dict[str, tuple[Any, ...]] = {
    **{"temperature": (), "seed": (), "top_p": (1,), "top_k": (-1, 0), "logit_bias": ({},), "logprobs": (False,)},
    **{"frequency_penalty": (0,), "presence_penalty": (0,), "repetition_penalty": (1,), "chat_template_kwargs": ({},)},
    **{"tool_choice": ("auto", "none"), "response_format": ({"type": "text"},), "functions": ()},
}


class Agent:
    def __init__(self, chat: Chat, parser: ToolCallParser, limits: Limits, spec: str) -> None:
        self._chat, self._parser, self._limits, self._spec = chat, parser, limits, f"--agent {spec}"
        self._function, self.files = usercode.find("--agent", spec)
        self.reward_name, self.schemas = spec.rpartition(":")[2], list[Any]()
        self._parameters = inspect.signature(self._function).parameters.values()
        self._takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters)
        takes_url = self._takes_all or any(parameter.name == "base_url" for parameter in self._parameters)
        require(takes_url, f'{self._spec} takes no "base_url", so it cannot reach the model. Add that argument.')
        if parser.problem:
            warn(f"The agent can chat, but a request with tools will stop the run. {parser.problem}")
        self._endpoint = Endpoint()

    def reads(self, column: str) -> bool:
        return self._takes_all or any(parameter.name == column for parameter in self._parameters)

    def check(self, data: Rows) -> None:
        self._arguments(Trajectory(data.prompt(0), [], data.columns(0), data.where(0)), "")

    async def run(self, trajectory: Trajectory) -> None:
        """Answers the agent's requests, one at a time, until it returns or falls silent."""
        requests: asyncio.Queue[PendingRequest | None] = asyncio.Queue()
        with closing(Worker()) as worker, self._endpoint.serving(requests) as url:
            agent = asyncio.create_task(worker.call(partial(self._function, **self._arguments(trajectory, url))))
            agent.add_done_callback(lambda _: requests.put_nowait(None))
            asked: list[list[Message]] = []
            try:
                while request := await self._next(requests):
                    try:
                        request.response.set_result(await self._answer(request.body, trajectory, asked))
                    except Refusal as refusal:
                        request.response.set_exception(refusal)
            except Overdue:
                self._failed(trajectory, "silent", f"was silent for {self._limits.seconds:g} s (--tool-timeout)")
            else:
                if error := agent.exception():
                    self._failed(trajectory, type(error).__name__, f"raised {usercode.describe(error, self.files)}")
                elif isinstance(value := agent.result(), numbers.Real) or getattr(value, "ndim", None) == 0:
                    trajectory.set_reward(self._spec, value)
            finally:
                agent.cancel()
                await asyncio.wait([agent])
        if not trajectory.calls:
            trajectory.messages.append({"role": "assistant", "content": ""})

    async def _next(self, requests: asyncio.Queue[PendingRequest | None]) -> PendingRequest | None:
        async with time_limit(self._limits.seconds):
            return await requests.get()

    def _failed(self, trajectory: Trajectory, kind: str, how: str) -> None:
        trajectory.failure = f"{self._spec} {how}"
        if trajectory.counts["truncated"] or trajectory.counts["out_of_turns"]:
            remedy = "Such episodes get no reward from it. To give one, catch the error and return that."
            warn_once("limit", f"{self._spec} did not return after it reached a limit ({trajectory.where}). {remedy}")
        else:
            trajectory.note_error(f"agent {kind}", trajectory.failure)

    def _arguments(self, trajectory: Trajectory, url: str) -> dict[str, Any]:
        given = copy.deepcopy(trajectory.columns | {"prompt": trajectory.prompt, "base_url": url})
        named = [p for p in self._parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        for name in (p.name for p in named if p.default is p.empty and p.name not in given):
            raise Stop(
                f'{self._spec} takes "{name}", which {trajectory.where} does not have (available: {", ".join(given)}). '
                "Rename the argument or the column, or give it a default."
            )
        return given if self._takes_all else {p.name: given[p.name] for p in named if p.name in given}

    async def _answer(self, body: Body, trajectory: Trajectory, asked: list[list[Message]]) -> Body:
        for name in (name for name, usual in _IGNORED.items() if body.get(name) not in (None, *usual)):
            warn_once(name, f'{self._spec} sends "{name}", which is ignored: calls are sampled as the flags say.')
        try:
            turns = as_messages(as_text(list(body["messages"]), "messages"), "user")
            tools, stop = as_tools(body.get("tools")), body.get("stop") or []
            stops = tuple(filter(None, map(str, [stop] if isinstance(stop, str) else stop)))
            count = int(body.get("n") or 1)
            wanted = int(body.get("max_completion_tokens") or body.get("max_tokens") or self._limits.new_tokens)
            if min(count, wanted, len(turns)) < 1:
                raise ValueError("it needs messages, and n and max_tokens above 0")
            require(not (tools and self._parser.problem), f"{self._spec} sent tools. {self._parser.problem}")
            context = self._context(turns, tools, trajectory)
        except (Malformed, Unusable, LookupError, TypeError, ValueError) as error:
            trajectory.note_error("request", f"A request of {self._spec} was refused: {error!r}")
            raise Refusal(f"The request cannot be used: {error}", "invalid_request") from None

        def ends(tokens: list[int]) -> bool:
            tail = self._chat.decode(tokens[-2 - max(len(stop.encode()) for stop in stops) :], special=True)
            return any(stop in tail for stop in stops)

        choices, before = [], trajectory.sampled
        for index in range(count):
            room = self._room(context, trajectory)
            reply = await trajectory.ask(context, min(room, wanted), ends if stops else None)
            callable_tools = tools if body.get("tool_choice") != "none" else None
            message, problem = self._parser.read(context, reply.tokens, callable_tools, stops, reply.stop == "end")
            trajectory.counts["truncated"] |= reply.stop == "length" and room <= wanted
            trajectory.counts["tool_calls"] += len(message.get("tool_calls", ())) + bool(problem)
            if problem:
                trajectory.note_error("unreadable", problem)
            _record(trajectory, asked, turns, message)
            reason = "length" if reply.stop == "length" else "tool_calls" if "tool_calls" in message else "stop"
            sent = _as_openai(message, digest(context, reply.tokens))
            choices.append({"index": index, "message": sent, "finish_reason": reason, "logprobs": None})
        usage = {"prompt_tokens": len(context), "completion_tokens": trajectory.sampled - before}
        return {"choices": choices, "usage": usage | {"total_tokens": sum(usage.values())}}

    def _room(self, context: list[int], trajectory: Trajectory) -> int:
        limits = self._limits
        if len(trajectory.calls) == limits.turns:
            trajectory.counts["out_of_turns"] = 1
            raise Refusal(f"The episode has made its {limits.turns} calls (--max-turns).", "episode_limit")
        if trajectory.sampled >= limits.new_tokens:
            trajectory.counts["truncated"] = 1
            raise Refusal(
                f"The episode has sampled its {limits.new_tokens} tokens (--max-new-tokens).", "episode_limit"
            )
        if len(context) >= limits.length:
            trajectory.counts["truncated"] = 1
            message = f"The maximum context length is {limits.length} tokens (--max-length). This has {len(context)}."
            raise Refusal(message, "context_length_exceeded")
        return min(limits.new_tokens - trajectory.sampled, limits.length - len(context))

    def _context(self, turns: list[Message], tools: list[Any] | None, trajectory: Trajectory) -> list[int]:
        """What the template renders. Where that goes on from an earlier call, it does so from that call's own ids."""
        ids = self._chat.encode(turns, [], tools).prompt
        text = self._chat.decode(ids, special=True)
        for context, reply in trajectory.calls[::-1][:4]:
            earlier = [*context, *reply.tokens]
            if earlier[-1] in self._parser.stop_ids and text.startswith(said := self._chat.decode(earlier, True)):
                joined = earlier + self._chat.ids(text[len(said) :])
                return joined if self._chat.decode(joined, special=True) == text else ids
        return ids


def _record(trajectory: Trajectory, asked: list[list[Message]], turns: list[Message], reply: Message) -> None:
    """The conversation gains what a request has after its last assistant turn, unless an earlier one had that too."""
    if not asked:
        trajectory.opening = turns
    elif turns not in asked:
        new = max((at + 1 for at, turn in enumerate(turns) if turn["role"] == "assistant"), default=0)
        shared = next((at for at, (a, b) in enumerate(zip(turns, asked[-1], strict=False)) if a != b), len(asked[-1]))
        trajectory.messages.extend(turns[new or shared :])
    asked.append(turns)
    trajectory.messages.append(reply)


def _as_openai(message: Message, unique: str) -> Message:
    calls = [
        {
            "id": digest(unique, index)[:9],  # some templates print it, and Mistral's wants nine characters
            "type": "function",
            "function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)},
        }
        for index, call in enumerate(message.get("tool_calls", ()))
    ]
    return message | ({"tool_calls": calls, "content": message["content"] or None} if calls else {})
