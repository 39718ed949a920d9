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
from common.data.formats.images import with_data_urls, with_pixels
from common.data.formats.turns import Malformed, Message, Unusable
from common.messages import require, warn
from common.rollouts import usercode
from common.rollouts.loop import Overdue, Worker, time_limit
from common.rollouts.tasks.endpoint import BadRequest, Body, Endpoint, PendingRequest
from common.rollouts.tasks.parser import ToolCallParser
from common.rollouts.tasks.request import ChatRequest
from common.rollouts.trajectory import LimitReached, Trajectory, warn_once_per_kind


class Agent:
    """The user's function, and the endpoint that it calls. It may go `seconds` without a reply or a result."""

    def __init__(self, chat: Chat, parser: ToolCallParser, spec: str, seconds: float) -> None:
        self.chat = chat
        self.parser = parser
        self.seconds = seconds
        self.flag = f"--agent {spec}"
        self.name = spec.rpartition(":")[2]
        self._function, self.files = usercode.find("--agent", spec)
        require(
            self.reads("base_url"), f'{self.flag} takes no "base_url", so it cannot reach the model. Add that argument.'
        )
        if parser.problem:
            warn(f"The agent can chat, but a request with tools will stop the run. {parser.problem}")
        self.endpoint = Endpoint()

    def reads(self, column: str) -> bool:
        return column in inspect.signature(self._function).parameters or usercode.takes_any_keyword(self._function)

    def bind(self, trajectory: Trajectory, url: str) -> Callable[[], Any]:
        """The user's function, with its arguments for one episode."""
        prompt = with_data_urls(trajectory.prompt)
        given = copy.deepcopy(with_pixels(trajectory.columns) | {"prompt": prompt, "base_url": url})
        return usercode.bind(self._function, given, {}, self.flag, trajectory.where)

    async def run(self, trajectory: Trajectory) -> None:
        """Run the user's function for one episode, and answer its requests."""
        trajectory.played_in = self.name
        trajectory.seed_by_group("agent")
        conversation = _Conversation(self, trajectory)
        with closing(Worker()) as worker, self.endpoint.serving(conversation.requests) as url:
            agent_task = asyncio.create_task(worker.call(self.bind(trajectory, url)))
            agent_task.add_done_callback(lambda _: conversation.requests.put_nowait(None))
            try:
                await conversation.serve(agent_task)
            except Overdue:
                how = f"{self.flag} went {self.seconds:g} s without a reply or a result (--tool-timeout)"
                trajectory.fail(how, "silent", is_policys_fault=True)
            else:
                if error := agent_task.exception():
                    how = f"{self.flag} raised {usercode.describe(error, self.files)}"
                    is_policys_fault = conversation.template_refused or usercode.may_be_policys_fault(error)
                    trajectory.fail(how, type(error).__name__, is_policys_fault)
                else:
                    self._record_reward(trajectory, agent_task.result())
            finally:
                agent_task.cancel()
                await asyncio.wait([agent_task])
        if not trajectory.calls:
            trajectory.messages.append({"role": "assistant", "content": ""})

    def _record_reward(self, trajectory: Trajectory, value: Any) -> None:
        """The agent returns a number for the episode, or a list with a number for each call."""
        if hasattr(value, "tolist") and hasattr(value, "flatten"):  # an array or a tensor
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


class _Snapshot(NamedTuple):
    """An episode's state just before a request, to roll back to."""

    body: Body | None = None  # of that request
    call_count: int = 0
    message_count: int = 0
    history_count: int = 0  # the length of `_Conversation._histories`
    counts: Counter[str] = Counter()


class _Conversation:
    """One episode's requests, which are answered one at a time."""

    def __init__(self, agent: Agent, trajectory: Trajectory) -> None:
        self._agent = agent
        self._trajectory = trajectory
        self.requests: asyncio.Queue[PendingRequest | None] = asyncio.Queue()
        """None in this queue means that the agent has ended."""
        self.template_refused = False
        """Whether the chat template refused a conversation with the policy's words in it."""
        self._histories: list[list[Message]] = []  # for each reply, the messages of its request
        self._snapshot = _Snapshot()

    async def serve(self, agent_task: asyncio.Task[Any]) -> None:
        """Answer requests until the agent ends. Only a delivered reply restarts its time limit, to bound retries."""
        replied_at = time.monotonic()
        while True:
            request = await self._next_request(replied_at)
            if request is None:
                return
            if request.is_retry and request.body == self._snapshot.body:  # the last answer never arrived
                self._roll_back()
            self._take_snapshot(request.body)
            answer = asyncio.create_task(self._answer(request.body))
            try:
                await asyncio.wait([answer, request.response, agent_task], return_when=asyncio.FIRST_COMPLETED)
            finally:
                answer.cancel()
            has_crashed = answer.done() and not isinstance(answer.exception(), BadRequest | None)
            if has_crashed:
                answer.result()  # which raises the error
            if request.response.done() or agent_task.done():  # the client has hung up, or the agent has ended
                request.response.cancel()
                self._roll_back()
            elif bad_request := answer.exception():
                request.response.set_exception(bad_request)
            else:
                request.response.set_result(answer.result())
                self._trajectory.seed_by_episode()
                replied_at = time.monotonic()

    async def _next_request(self, replied_at: float) -> PendingRequest | None:
        """Wait for a request, and raise `Overdue` once the last reply is too long ago."""
        if not self._agent.seconds:
            return await self.requests.get()
        seconds_left = replied_at + self._agent.seconds - time.monotonic()
        if seconds_left <= 0:
            raise Overdue
        async with time_limit(seconds_left):
            return await self.requests.get()

    def _take_snapshot(self, body: Body) -> None:
        trajectory = self._trajectory
        self._snapshot = _Snapshot(
            body,
            call_count=len(trajectory.calls),
            message_count=len(trajectory.messages),
            history_count=len(self._histories),
            counts=trajectory.counts.copy(),
        )

    def _roll_back(self) -> None:
        """Undo the answer to the last request, which the agent never saw."""
        trajectory = self._trajectory
        snapshot = self._snapshot
        self._snapshot = _Snapshot()
        del trajectory.calls[snapshot.call_count :]
        del trajectory.messages[snapshot.message_count :]
        del self._histories[snapshot.history_count :]
        trajectory.counts = snapshot.counts
        trajectory.note_error("unreceived", f"{self._agent.flag} did not wait for a reply, so that one is not trained")

    async def _answer(self, body: Body) -> Body:
        """Sample the choices that a request asks for, or raise `BadRequest`."""
        trajectory = self._trajectory
        request, context = self._read_request(body)
        sampled_before = trajectory.sampled_tokens
        choices: list[Body] = []
        for index in range(request.count):
            try:
                budget = trajectory.token_budget(context)
            except LimitReached as limit:
                if choices:  # of several choices, the agent gets those that fit
                    break
                # Clients know an overflow by this sentence, and then give up at once.
                overflow = f"This model's maximum context length is {trajectory.limits.length} tokens."
                raise BadRequest(f"{overflow} However, {limit} (context_length_exceeded).", "input_tokens") from None
            choices.append(await self._sample_choice(request, context, budget, index))
        return request.response(choices, context, trajectory.sampled_tokens - sampled_before)

    def _read_request(self, body: Body) -> tuple[ChatRequest, list[int]]:
        """Return the request and the ids to sample from, or raise `BadRequest`."""
        agent = self._agent
        trajectory = self._trajectory
        try:
            with agent.chat.remembering(trajectory.memo):
                request = ChatRequest(body, agent.chat.with_arguments(trajectory.template_args))
                context = trajectory.reuse_sampled_ids(agent.chat, request.context, agent.parser.stop_ids)
        except (Malformed, Unusable, LookupError, TypeError, ValueError, OverflowError) as error:
            if isinstance(error, Unusable):
                self.template_refused = True
            trajectory.note_error("request", f"A request of {agent.flag} was refused: {error!r}")
            raise BadRequest(f"The request cannot be used: {error!r}") from None
        trajectory.images += [image for image in request.images if image not in trajectory.images]
        if request.tools:
            require(not agent.parser.problem, f"{agent.flag} sent tools. {agent.parser.problem}")
        for name in request.ignored:
            warning = f'{agent.flag} sends "{name}", which is ignored: calls are sampled as the flags say.'
            warn_once_per_kind(name, warning)
        return request, context

    async def _sample_choice(self, request: ChatRequest, context: list[int], budget: int, index: int) -> Body:
        """Sample one reply, of at most the episode's `budget` of tokens, and record it."""
        trajectory = self._trajectory
        find_stop = request.first_stop if request.stops or request.stop_ids else None
        reply = await trajectory.ask(context, min(budget, request.max_tokens), find_stop)
        message, problem = self._agent.parser.read(
            context, reply.tokens, request.callable_tools, request.stops, whole=reply.stop == "end"
        )
        message = request.limit_tool_calls(message)
        # The episode is truncated only if its `budget` cut the reply off, and not the agent's smaller max_tokens.
        trajectory.counts["truncated"] |= reply.stop == "length" and budget <= request.max_tokens
        if problem:
            trajectory.counts["tool_calls"] += 1  # an unreadable call counts too
            trajectory.note_error("unreadable", problem)
        else:
            trajectory.counts["tool_calls"] += len(message.get("tool_calls", ()))
        self._record_messages(request.turns, message)
        return request.choice(index, message, reply, context)

    def _record_messages(self, history: list[Message], reply: Message) -> None:
        """Add to the episode what is new in a request's messages, and then the reply."""
        trajectory = self._trajectory
        if not self._histories:
            trajectory.first_request = history
        elif history not in self._histories:  # the request is no repeat of an earlier one
            trajectory.messages.extend(_new_messages(history, self._histories[-1]))
        self._histories.append(history)
        trajectory.messages.append(reply)


def _new_messages(history: list[Message], previous: list[Message]) -> list[Message]:
    """The messages after the last assistant turn. With no such turn, all from where `previous` differs."""
    for index in reversed(range(len(history))):
        if history[index]["role"] == "assistant":
            return history[index + 1 :]
    for index, (message, previous_message) in enumerate(zip(history, previous, strict=False)):
        if message != previous_message:
            return history[index:]
    return history[len(previous) :]
