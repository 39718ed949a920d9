"""Runs an episode of the kind that the flags ask for."""

from typing import Any, Protocol

from common.data import Chat, Rows
from common.messages import require
from common.rollouts.sampling import Request, Seed
from common.rollouts.tasks.agent import Agent
from common.rollouts.tasks.parser import ToolCallParser
from common.rollouts.tasks.tools import Tools
from common.rollouts.trajectory import Limits, SampleFunction, Trajectory


class TaskFlags(Protocol):
    tools: list[str]
    environment: str | None
    agent: str | None
    response_template: str | None
    max_length: int | None
    max_new_tokens: int
    max_turns: int | None
    tool_timeout: float


class Task:
    """Making one imports and checks the user's code."""

    def __init__(self, chat: Chat, args: TaskFlags) -> None:
        self._chat = chat
        self._limits = Limits(
            args.max_new_tokens, chat.source.max_length(args.max_length), args.max_turns, args.tool_timeout
        )
        self.user_code: Tools | Agent | None = None
        self.stop_ids, self.has_environment = chat.stop_ids, bool(args.environment)
        has_tools = bool(args.tools or args.environment)
        require(not (args.agent and has_tools), "An --agent brings its own tools. Drop --tools and --environment.")
        if not (args.agent or has_tools):
            for flag, is_set in (
                ("--max-turns", args.max_turns not in (None, 1)),
                ("--response-template", args.response_template),
            ):
                require(not is_set, f"{flag} does nothing without --tools, --environment or --agent. Pass one.")
            return
        parser = ToolCallParser(chat, args.response_template)
        if args.agent:
            self.user_code = Agent(chat, parser, self._limits, args.agent)
        else:
            self.user_code = Tools(chat, parser, self._limits, list(args.tools), args.environment)
        self.stop_ids = parser.stop_ids

    @property
    def schemas(self) -> list[dict[str, Any]]:
        """Of the tools that every prompt shows."""
        return self.user_code.schemas if self.user_code else []

    async def run(self, sample: SampleFunction, data: Rows, row: int, seed: Seed) -> Trajectory:
        if self.user_code:
            trajectory = Trajectory(data.prompt(row), [], data.columns(row), data.where(row), seed, sample)
            await self.user_code.run(trajectory)
            return trajectory
        context = data.groups([row])[0].prompt
        reply = await sample(Request(context, seed, self._limits.new_tokens))
        return Trajectory.of_one_turn(self._chat, data.prompt(row), context, reply)
