"""--agent: the user's function talks to the policy as to any OpenAI server, and each reply that it gets is trained."""

import asyncio
import copy
import inspect
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

from common.data import Chat
from common.data.turns import Malformed, Message, Unusable
from common.messages import require, warn
from common.rollouts import usercode
from common.rollouts.loop import Overdue, Worker, time_limit
from common.rollouts.tasks.endpoint import Body, Endpoint, PendingRequest, Refusal
from common.rollouts.tasks.parser import ToolCallParser
from common.rollouts.tasks.request import ChatRequest
from common.rollouts.trajectory import LimitReached, Trajectory, warn_once


class Agent:
    def __init__(self, chat: Chat, parser: ToolCallParser, spec: str, max_length: int, seconds: float) -> None:
        self.chat, self.parser, self.seconds = chat, parser, seconds
        self.flag, self.name = f"--agent {spec}", spec.rpartition(":")[2]
        self._function, self.files = usercode.find("--agent", spec)
        require(
            self.reads("base_url"), f'{self.flag} takes no "base_url", so it cannot reach the model. Add that argument.'
        )
        if parser.problem:
            warn(f"The agent can chat, but a request with tools will stop the run. {parser.problem}")
        self._endpoint = Endpoint(max_length)

    def reads(self, column: str) -> bool:
        parameters = inspect.signature(self._function).parameters.values()
        return any(each.name == column or each.kind is each.VAR_KEYWORD for each in parameters)

    def call_for(self, trajectory: Trajectory, url: str) -> Callable[[], Any]:
        given = copy.deepcopy(trajectory.columns | {"prompt": trajectory.prompt, "base_url": url})
        return usercode.bound(self._function, given, {}, self.flag, trajectory.where)

    async def run(self, trajectory: Trajectory) -> None:
        trajectory.played_in = self.name
        trajectory.share_draws("agent")
        conversation = _Conversation(self, trajectory)
        with closing(Worker()) as worker, self._endpoint.serving(conversation.requests) as url:
            agent = asyncio.create_task(worker.call(self.call_for(trajectory, url)))
            agent.add_done_callback(lambda _: conversation.requests.put_nowait(None))
            try:
                await conversation.serve(agent)
            except Overdue:
                how = f"{self.flag} went {self.seconds:g} s without a reply or a result (--tool-timeout)"
                trajectory.fail(how, "silent", is_policys_fault=True)
            else:
                if error := agent.exception():
                    how = f"{self.flag} raised {usercode.describe(error, self.files)}"
                    trajectory.fail(how, type(error).__name__, conversation.tripped or usercode.is_about_a_reply(error))
                else:
                    self._reward(trajectory, agent.result())
            finally:
                agent.cancel()
                await asyncio.wait([agent])
        if not trajectory.calls:
            trajectory.messages.append({"role": "assistant", "content": ""})

    def _reward(self, trajectory: Trajectory, value: Any) -> None:
        """A number for the episode, or a list with one for each call."""
        if hasattr(value, "tolist") and hasattr(value, "flatten"):
            values = value.flatten().tolist()
            value = values[0] if len(values) == 1 else values
        if not isinstance(value, list | tuple):
            trajectory.reward = usercode.as_reward(value, self.flag, trajectory.where)
            return
        require(
            len(value) == len(trajectory.calls),
            f"{self.flag} returned {len(value)} values for {trajectory.where}, where it got {len(trajectory.calls)} "
            "replies. Return one number, or a list with one for each reply.",
        )
        for call, reward in zip(trajectory.calls, value, strict=True):
            call.reward = usercode.as_reward(reward, self.flag, trajectory.where)
        trajectory.reward = trajectory.earned


class _Before(NamedTuple):
    """An episode as it was before a request."""

    body: Body | None = None
    calls: int = 0
    messages: int = 0
    asked: int = 0
    counts: Counter[str] = Counter()


class _Conversation:
    """One episode's requests, which are answered one at a time."""

    def __init__(self, agent: Agent, trajectory: Trajectory) -> None:
        self._agent, self._trajectory = agent, trajectory
        self.requests: asyncio.Queue[PendingRequest | None] = asyncio.Queue()
        self.tripped = False
        """Whether the chat template refused a conversation with the policy's words in it."""
        self._asked: list[list[Message]] = []
        self._before = _Before()

    async def serve(self, agent: asyncio.Task[Any]) -> None:
        """Until the agent ends. Only a reply that it gets restarts its time, so no retrying can last for ever."""
        replied_at = time.monotonic()
        while request := await self._next(replied_at):
            if request.is_retry and request.body == self._before.body:
                self._take_back()
            trajectory = self._trajectory
            sizes = len(trajectory.calls), len(trajectory.messages), len(self._asked)
            self._before = _Before(request.body, *sizes, trajectory.counts.copy())
            answer = asyncio.create_task(self._answer(request.body))
            try:
                await asyncio.wait([answer, request.response, agent], return_when=asyncio.FIRST_COMPLETED)
            finally:
                answer.cancel()
            if answer.done() and not isinstance(answer.exception(), Refusal | None):
                answer.result()
            if request.response.done() or agent.done():
                request.response.cancel()
                self._take_back()
            elif refusal := answer.exception():
                request.response.set_exception(refusal)
            else:
                request.response.set_result(answer.result())
                trajectory.draw_apart()
                replied_at = time.monotonic()

    async def _next(self, replied_at: float) -> PendingRequest | None:
        seconds = self._agent.seconds
        left = replied_at + seconds - time.monotonic()
        if seconds and left <= 0:
            raise Overdue
        async with time_limit(left if seconds else 0):
            return await self.requests.get()

    def _take_back(self) -> None:
        """The answer to the last request, which the agent never saw."""
        trajectory, before, self._before = self._trajectory, self._before, _Before()
        del trajectory.calls[before.calls :], trajectory.messages[before.messages :], self._asked[before.asked :]
        trajectory.counts = before.counts
        trajectory.note_error("unreceived", f"{self._agent.flag} did not wait for a reply, so that one is not trained")

    async def _answer(self, body: Body) -> Body:
        chat, parser, flag, trajectory = self._agent.chat, self._agent.parser, self._agent.flag, self._trajectory
        try:
            with chat.remembering(trajectory.memo):
                request = ChatRequest(body, chat)
                context = trajectory.going_on(chat, request.context, parser.stop_ids)
        except (Malformed, Unusable, LookupError, TypeError, ValueError, OverflowError) as error:
            self.tripped |= isinstance(error, Unusable)
            trajectory.note_error("request", f"A request of {flag} was refused: {error!r}")
            raise Refusal(f"The request cannot be used: {error!r}") from None
        require(not (request.tools and parser.problem), f"{flag} sent tools. {parser.problem}")
        for name in request.ignored:
            warn_once(name, f'{flag} sends "{name}", which is ignored: calls are sampled as the flags say.')

        before = trajectory.sampled
        choices: list[Body] = []
        for index in range(request.count):
            try:
                room = trajectory.room(context)
            except LimitReached as limit:
                if choices:  # of several, it gets those that fit
                    break
                # Clients know an overflow by this sentence, and then give up at once.
                overflow = f"This model's maximum context length is {trajectory.limits.length} tokens."
                raise Refusal(f"{overflow} However, {limit} (context_length_exceeded).", "input_tokens") from None
            stops = request.first_stop if request.stops or request.stop_ids else None
            reply = await trajectory.ask(context, min(room, request.max_tokens), stops)
            message, problem = parser.read(
                context, reply.tokens, request.callable_tools, request.stops, whole=reply.stop == "end"
            )
            message = request.as_sent(message)
            trajectory.counts["truncated"] |= reply.stop == "length" and room <= request.max_tokens
            trajectory.counts["tool_calls"] += 1 if problem else len(message.get("tool_calls", ()))
            if problem:
                trajectory.note_error("unreadable", problem)
            self._record(request.turns, message)
            choices.append(request.choice(index, message, reply, context))
        return request.response(choices, context, trajectory.sampled - before)

    def _record(self, turns: list[Message], reply: Message) -> None:
        """The episode gains what a request has after its last assistant turn, unless an earlier one had that too."""
        trajectory, asked = self._trajectory, self._asked
        if not asked:
            trajectory.opening = turns
        elif turns not in asked:
            new = max((at + 1 for at, turn in enumerate(turns) if turn["role"] == "assistant"), default=0)
            differing = (at for at, (a, b) in enumerate(zip(turns, asked[-1], strict=False)) if a != b)
            trajectory.messages.extend(turns[new or next(differing, len(asked[-1])) :])
        asked.append(turns)
        trajectory.messages.append(reply)
