"""Starts episodes: of one turn, with tools or an environment, or by an agent."""

import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from common.data import Chat, Rows
from common.messages import require
from common.rollouts.agent import Agent
from common.rollouts.attempts import Attempt, Limits
from common.rollouts.dialects import Dialect
from common.rollouts.draws import Reply, Request, Seed
from common.rollouts.tools import Tools
from common.rollouts.workers import event_loop


class Player:
    """Making one imports and checks the user's code. The arguments are grpo.py's flags."""

    def __init__(
        self,
        chat: Chat,
        max_new_tokens: int,
        max_length: int,
        tools: Sequence[str] = (),
        environment: str | None = None,
        agent: str | None = None,
        response_template: str | None = None,
        max_turns: int | None = None,
        tool_timeout: float = 0,
    ) -> None:
        self._chat, self._limits = chat, Limits(max_new_tokens, max_length, max_turns, tool_timeout)
        self.source: Tools | Agent | None = None
        self.stop_ids, self.has_environment = chat.stop_ids, bool(environment)
        require(
            not (agent and (tools or environment)), "An --agent brings its own tools. Drop --tools and --environment."
        )
        if not (agent or tools or environment):
            unused = "--max-turns" if max_turns not in (None, 1) else "--response-template" if response_template else ""
            require(not unused, f"{unused} does nothing without --tools, --environment or --agent. Pass one.")
            return
        event_loop("user code")
        sys.setswitchinterval(2e-4)  # each of the sampler's operations waits this long for a tool that computes
        dialect = Dialect(chat, response_template)
        given = chat, dialect, self._limits
        self.source = Agent(*given, agent) if agent else Tools(*given, list(tools), environment)
        self.stop_ids = dialect.stop_ids

    @property
    def schemas(self) -> list[dict[str, object]]:
        """Of the tools that every prompt shows."""
        return self.source.schemas if self.source else []

    def start(self, submit: Callable[[Request], Future[Reply]], data: Rows, row: int, seed: Seed) -> Future[Attempt]:
        """An episode of several calls has a thread of its own, so that it waits for no other."""
        future, prompt, source = Future[Attempt](), data.prompt(row), self.source

        def settle(make: Callable[[], Attempt]) -> None:
            try:
                attempt = make()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(attempt)

        def play() -> Attempt:
            assert source
            source.play(attempt := Attempt(prompt, [], data.columns(row), data.where(row), seed, submit))
            return attempt

        if source:
            threading.Thread(target=settle, args=(play,), daemon=True).start()
        else:
            context = data.groups([row])[0].prompt
            submit(Request(context, seed, self._limits.new_tokens)).add_done_callback(
                lambda reply: settle(lambda: Attempt.of_one_turn(self._chat, prompt, context, reply.result()))
            )
        return future
