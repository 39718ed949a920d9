"""Runs an episode of the kind that the flags ask for."""

from pathlib import Path
from typing import Any

from common.data import Chat, Rows
from common.data.readers.demo import TASK_NUMBER
from common.flags import EpisodeFlags
from common.messages import require
from common.rollouts import loop
from common.rollouts.sampling import Request
from common.rollouts.tasks import gymnasium
from common.rollouts.tasks.agent import Agent
from common.rollouts.tasks.environment import Environment, environment_for, load_environments
from common.rollouts.tasks.parser import ToolCallParser
from common.rollouts.tasks.tools import Tools
from common.rollouts.trajectory import EpisodeSeed, Limits, SampleFunction, Trajectory, warn_once_per_kind


class Task:
    """One turn, tools, environments or an agent. Making a task imports and checks the user's code."""

    def __init__(self, chat: Chat, args: EpisodeFlags) -> None:
        self._chat = chat
        self._max_new_tokens = args.max_new_tokens
        self._max_turns = args.max_turns
        self._reserved_tokens = 0
        self._agent: Agent | None = None
        has_tools = bool(args.tools or args.environment)
        if args.agent:
            require(not has_tools, "An --agent brings its own tools. Drop --tools and --environment.")
        self.environments = load_environments(chat, args.environment, args.environment_args, args.tool_timeout)
        self.is_one_turn = not args.agent and not has_tools
        self.stop_ids = chat.stop_ids
        self.schemas: list[dict[str, Any]] = []
        """The schemas of the tools that every prompt shows."""
        self.files: list[Path] = []
        """The user's files that episodes may run."""
        self.reward_names = [environment.name for environment in self.environments if environment.has_reward]
        """The names of the environments, or of the agent, that may give rewards."""
        if self.is_one_turn:
            _refuse_multi_turn_flags(args)
            return
        self._parser = ToolCallParser(chat, args.response_template)
        self.stop_ids = self._parser.stop_ids
        if args.agent:
            self._agent = Agent(chat, self._parser, args.agent, args.tool_timeout)
            self.files = self._agent.files
            self.reward_names = [self._agent.name]
        else:
            self._tools = Tools(chat, self._parser, list(args.tools), self.environments, args.tool_timeout)
            self.files = self._tools.files
            only_environment = self.environments[0] if len(self.environments) == 1 else None
            self.schemas = self._tools.schemas[only_environment]

    def leave_room(self, tokens: int) -> None:
        """Keep `tokens` more tokens of --max-length free in every call."""
        self._reserved_tokens += tokens

    def reads(self, column: str) -> bool:
        """Whether the user's code may read the column. An environment is offered all columns."""
        return self._agent.reads(column) if self._agent else bool(self.environments)

    def check(self, splits: list[Rows]) -> None:
        """Check that every row has an environment, and that the user's code can begin an episode."""
        if self.environments:
            self._check_environments(splits)
        if self._agent:
            self._agent.endpoint.max_length = splits[0].max_length - self._reserved_tokens
            self._agent.bind(self.begin(splits[0], EpisodeSeed()), url="")  # which stops if a column is missing

    def _check_environments(self, splits: list[Rows]) -> None:
        first_episodes = self._first_episodes(splits)
        for environment, trajectory in first_episodes.items():
            loop.run(environment.begin(trajectory))
            loop.run(self.end([trajectory]))
            self._tools.first_context(trajectory, environment)  # which stops if the prompt is unusable or too long
            if TASK_NUMBER in trajectory.columns:
                first = self.begin(splits[0], EpisodeSeed())
                same_seed = self.begin(splits[0], EpisodeSeed())
                other_seed = self.begin(splits[0], EpisodeSeed(step=1))
                loop.run(environment.check_tasks_follow_the_seed(first, same_seed, other_seed))
        for environment in self.environments:
            if environment not in first_episodes:
                warning = f'No row has {environment.name} as its "environment", so that is never used.'
                warn_once_per_kind(environment.name, warning)

    def _first_episodes(self, splits: list[Rows]) -> dict[Environment, Trajectory]:
        """An episode of each environment's first row. With several environments, this checks every row's choice."""
        episodes: dict[Environment, Trajectory] = {}
        for data in splits:
            rows_to_read = len(data) if len(self.environments) > 1 else min(len(data), 1)
            for row in range(rows_to_read):
                environment = environment_for(self.environments, data.columns(row), data.where(row))
                if environment not in episodes:
                    episodes[environment] = self.begin(data, EpisodeSeed(row=row))
        return episodes

    def begin(
        self, data: Rows, seed: EpisodeSeed, sample: SampleFunction | None = None, new_tokens: int | None = None
    ) -> Trajectory:
        """Return an episode of the seed's row, which has not run yet."""
        limits = Limits(
            new_tokens=new_tokens or self._max_new_tokens,
            length=data.max_length - self._reserved_tokens,
            turns=self._max_turns,
        )
        row = seed.row
        trajectory = Trajectory(data.prompt(row), where=data.where(row), seed=seed, limits=limits, sample=sample)
        if not self.is_one_turn:
            trajectory.columns = data.columns(row)
            trajectory.template_args = data.template_args(row)
        return trajectory

    async def run(self, trajectory: Trajectory, data: Rows) -> None:
        assert trajectory.sample
        if self.is_one_turn:
            context = data.groups([trajectory.seed.row])[0].prompt
            reply = await trajectory.sample(Request(context, trajectory.seed, trajectory.limits.new_tokens))
            trajectory.record_single_turn(self._chat, context, reply)
        elif self._agent:
            await self._agent.run(trajectory)
        elif not self.environments:
            trajectory.seed_by_group("tools")
            await self._tools.run(trajectory, None)
        else:
            environment = self._environment_of(trajectory)
            await environment.begin(trajectory)
            if environment.has_steps:
                await gymnasium.play(trajectory, environment, self._chat, self._parser)
            else:
                await self._tools.run(trajectory, environment)

    async def end(self, group: list[Trajectory]) -> None:
        """Give back a group's environment instances. Call this once the reward functions have seen them."""
        if not self.environments:
            return
        environment = self._environment_of(group[0])
        if any(trajectory.prompt != group[0].prompt for trajectory in group):
            warn_once_per_kind(
                f"tasks of {environment.name}",
                f"{environment.flag}: the episodes of {group[0].where} began with different prompts, so their "
                "advantages may compare different tasks. Have `reset` take `seed`, and draw the task from that.",
            )
        await loop.together(environment.end(trajectory.instance) for trajectory in group)

    async def close(self) -> None:
        await loop.together(environment.close() for environment in self.environments)

    def _environment_of(self, trajectory: Trajectory) -> Environment:
        return environment_for(self.environments, trajectory.columns, trajectory.where)


def _refuse_multi_turn_flags(args: EpisodeFlags) -> None:
    remedy = "does nothing without --tools, --environment or --agent. Pass one."
    require(args.max_turns in (None, 1), f"--max-turns {remedy}")
    require(not args.response_template, f"--response-template {remedy}")
