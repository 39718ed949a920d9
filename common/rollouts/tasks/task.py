"""Runs an episode of the kind that the flags ask for."""

from pathlib import Path
from typing import Any, Protocol

from common.data import Chat, Rows
from common.data.demo import TASK_NUMBER
from common.messages import require
from common.rollouts import loop
from common.rollouts.sampling import Request
from common.rollouts.tasks import gymnasium
from common.rollouts.tasks.agent import Agent
from common.rollouts.tasks.environment import Environment, environment_for, load_environments
from common.rollouts.tasks.parser import ToolCallParser
from common.rollouts.tasks.tools import Tools
from common.rollouts.trajectory import EpisodeSeed, Limits, SampleFunction, Trajectory, warn_once


class TaskFlags(Protocol):
    tools: list[str]
    agent: str | None
    response_template: str | None
    max_length: int | None
    max_new_tokens: int
    max_turns: int | None
    tool_timeout: float

    @property
    def environment(self) -> list[str] | str | None: ...


class Task:
    """Making one imports and checks the user's code. It reads environment_args too, where `args` has that."""

    def __init__(self, chat: Chat, args: TaskFlags) -> None:
        self._chat, self.stop_ids = chat, chat.stop_ids
        self._limits = Limits(args.max_new_tokens, chat.source.max_length(args.max_length), args.max_turns)
        specs = [args.environment] if isinstance(args.environment, str) else args.environment or []
        has_tools = bool(args.tools or specs)
        require(not (args.agent and has_tools), "An --agent brings its own tools. Drop --tools and --environment.")
        self.environments = load_environments(specs, getattr(args, "environment_args", "{}"), args.tool_timeout)
        self.is_one_turn = not (args.agent or has_tools)
        self._agent: Agent | None = None
        self.schemas: list[dict[str, Any]] = []
        """Of the tools that every prompt shows."""
        self.files: list[Path] = []
        """The user's, that it may run."""
        self.reward_names = [each.name for each in self.environments if each.has_reward]
        """Of the environments or the agent that may give rewards of their own."""
        if self.is_one_turn:
            remedy = "does nothing without --tools, --environment or --agent. Pass one."
            require(args.max_turns in (None, 1), f"--max-turns {remedy}")
            require(not args.response_template, f"--response-template {remedy}")
            return
        self._parser = ToolCallParser(chat, args.response_template)
        self.stop_ids = self._parser.stop_ids
        if args.agent:
            self._agent = Agent(chat, self._parser, args.agent, self._limits.length, args.tool_timeout)
            self.files, self.reward_names = self._agent.files, [self._agent.name]
        else:
            self._tools = Tools(chat, self._parser, list(args.tools), self.environments, args.tool_timeout)
            self.files = self._tools.files
            self.schemas = self._tools.schemas[self.environments[0] if len(self.environments) == 1 else None]

    def leave_room(self, tokens: int) -> None:
        """Keep this much of --max-length free in every call."""
        self._limits = self._limits._replace(length=self._limits.length - tokens)

    def reads(self, column: str) -> bool:
        return self._agent.reads(column) if self._agent else bool(self.environments)

    def check(self, splits: list[Rows]) -> None:
        """That every row has an environment, and that the user's code can begin the first row of each."""
        first_rows: dict[Environment, Trajectory] = {}
        for data in splits if self.environments else ():
            for row in range(len(data)) if self.environments[1:] else range(len(data))[:1]:
                environment = environment_for(self.environments, data.columns(row), data.where(row))
                if environment not in first_rows:
                    first_rows[environment] = self.begin(data, EpisodeSeed(row=row))
        for environment, trajectory in first_rows.items():
            loop.run(environment.begin(trajectory))
            loop.run(self.end([trajectory]))
            self._tools.context(trajectory, environment)
            if TASK_NUMBER in trajectory.columns:
                seeds = EpisodeSeed(), EpisodeSeed(), EpisodeSeed(step=1)
                loop.run(environment.refuse_a_cursor(*(self.begin(splits[0], seed) for seed in seeds)))
        for environment in (each for each in self.environments if each not in first_rows):
            warn_once(environment.name, f'No row has {environment.name} as its "environment", so that is never used.')
        if self._agent:
            self._agent.call_for(self.begin(splits[0], EpisodeSeed()), url="")

    def begin(
        self, data: Rows, seed: EpisodeSeed, sample: SampleFunction | None = None, new_tokens: int | None = None
    ) -> Trajectory:
        """An episode of the seed's row, which has not run yet."""
        row, limits = seed.row, self._limits._replace(new_tokens=new_tokens or self._limits.new_tokens)
        columns = {} if self.is_one_turn else data.columns(row)
        return Trajectory(data.prompt(row), [], columns, data.where(row), seed, limits, sample)

    async def run(self, trajectory: Trajectory, data: Rows) -> None:
        assert trajectory.sample
        if self.is_one_turn:
            context = data.groups([trajectory.seed.row])[0].prompt
            reply = await trajectory.sample(Request(context, trajectory.seed, trajectory.limits.new_tokens))
            trajectory.answer_once(self._chat, context, reply)
        elif self._agent:
            await self._agent.run(trajectory)
        elif not self.environments:
            trajectory.share_draws("tools")
            await self._tools.run(trajectory, None)
        else:
            environment = self._environment_of(trajectory)
            await environment.begin(trajectory)
            if environment.has_steps:
                await gymnasium.play(trajectory, environment, self._chat, self._parser)
            else:
                await self._tools.run(trajectory, environment)

    async def end(self, group: list[Trajectory]) -> None:
        """Once the rewards have seen its environments."""
        if not self.environments:
            return
        environment = self._environment_of(group[0])
        if any(trajectory.prompt != group[0].prompt for trajectory in group):
            warn_once(
                f"tasks of {environment.name}",
                f"{environment.flag}: the episodes of {group[0].where} began with different prompts, so their "
                "advantages may compare different tasks. Have `reset` take `seed`, and draw the task from that.",
            )
        await loop.together(environment.end(trajectory.instance) for trajectory in group)

    async def close(self) -> None:
        await loop.together(environment.close() for environment in self.environments)

    def _environment_of(self, trajectory: Trajectory) -> Environment:
        return environment_for(self.environments, trajectory.columns, trajectory.where)
