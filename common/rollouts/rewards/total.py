"""All of a run's rewards, and their weighted total."""

import dataclasses
import math
import sys
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from common import distributed, memory
from common.data import Chat, Order, Rows
from common.data.turns import as_messages
from common.data.values import column_key
from common.failure import StopTogether
from common.messages import Stop, require, say, shorten, warn
from common.rollouts import loop, usercode
from common.rollouts.episodes import Rollout
from common.rollouts.rewards import answers
from common.rollouts.rewards.functions import INPUTS, Function, Inputs, Scores
from common.rollouts.rewards.maths import MathReward
from common.rollouts.rewards.model import RewardModel
from common.rollouts.tasks import Task
from common.rollouts.trajectory import Trajectory

_KINDS = "math, FILE.py:FUNCTION, MODULE:FUNCTION or model:NAME_OR_DIR"


class RewardFlags(Protocol):
    reward: list[str]
    reward_weights: list[float]
    reward_timeout: float


class ScoredGroup(NamedTuple):
    trajectories: list[Trajectory]
    inputs: Inputs
    scores: dict[Function | RewardModel, Scores]

    @property
    def extras(self) -> list[dict[str, Any]]:
        """For each episode, what the functions gave `log_extra`."""
        logged = [scores.extras for scores in self.scores.values() if scores.extras]
        return [{n: v for extras in logged for n, v in extras[at].items()} for at in range(len(self.trajectories))]


class Totals(NamedTuple):
    """Each tensor is (G,), with NaN where no reward applies."""

    total: Tensor  # weighted
    by_source: dict[str, Tensor]
    task: Tensor  # what says whether the task was solved
    failed: list[bool]  # whether that stands in for a verdict which the episode never reached


class Rewards:
    """Making one checks every source against the `data`. Reward models get their weights in `load_models`.

    The `task`'s environment or agent may bring a reward of its own, which has weight 1. Unless rewards are `required`
    there may be none. It reads task_reward too, where `args` has that.
    """

    def __init__(
        self,
        chat: Chat | None,
        task: Task | None,
        data: list[Rows],
        order: Order,
        args: RewardFlags,
        required: bool = True,
    ) -> None:
        specs, weights, timeout = args.reward, args.reward_weights, args.reward_timeout
        self._task, self._own_names = task, task.reward_names if task else []
        own = self._own_names
        require(specs or own or not required, f"--reward needs a value: {_KINDS}.")
        require(
            len(weights) in (0, len(specs)) and all(map(math.isfinite, weights)) and (any(weights) or not weights),
            f"--reward-weights needs one finite number for each of the {len(specs)} rewards, not all 0, "
            f"but got {weights}.",
        )
        require(
            distributed.world() == 1 or timeout < distributed.PATIENCE - 120,
            f"--reward-timeout must stay two minutes under {distributed.PATIENCE} s, which is how long ranks wait.",
        )
        self._chat, self._order, self._timeout = chat, order, timeout
        self._weights = torch.tensor((weights or [1.0] * len(specs)) + [1.0] * len(own), dtype=torch.float64)
        self._columns = list(
            dict.fromkeys(name for rows in data for row in range(len(rows)) for name in rows.columns(row))
        )
        self._columns += ["environments"] if task and task.environments else []
        for name in set(self._columns).intersection(INPUTS):
            raise Stop(
                f'The data has a column "{name}", but reward functions get their input under that name. Rename it.'
            )
        if "math" in specs:
            _check_golds(data, alone=len(specs) == 1)
        self._math = MathReward()
        self._sources = [self._source(spec) for spec in specs]
        self._functions = [source for source in self._sources if isinstance(source, Function)]
        names = [source.name for source in self._sources] + own
        self.names = [
            name if names.count(name) == 1 else f"{name}_{names[: i + 1].count(name)}" for i, name in enumerate(names)
        ]
        files = [*(path for function in self._functions for path in function.files), *(task.files if task else ())]
        self.files = list(dict.fromkeys(files))
        self.fingerprints = {s.spec: s.source.fingerprint for s in self._sources if isinstance(s, RewardModel)}
        self._warned, self._needs_own = not specs and not own, required and not specs
        self._is_first = True
        self.worst: dict[str, dict[str, float]] = {"train": {}, "eval": {}}
        """Each source's worst reward so far, or 0. A failure scores that, so a checkpoint holds it."""
        read = {name for function in self._functions for name in function.accepted}
        unread = [name for name in dict.fromkeys(n for rows in data for n in rows.unused_columns) if name not in read]
        if unread := [name for name in unread if not (task and task.reads(name))]:
            say(f"no reward reads these columns: {', '.join(unread)}")
        chosen = getattr(args, "task_reward", None)
        self._task_rewards, self._is_task_chosen = self._candidates(chosen), chosen is not None
        if task and self.names:
            say(f"task reward, which says whether a task is solved: {', else '.join(self._task_rewards)}")
        if task:
            task.check(data)

    def load_models(self, dtype: torch.dtype, pack_tokens: int | None = None) -> None:
        for source in self._sources:
            if isinstance(source, RewardModel):
                source.load(dtype, pack_tokens)

    async def score(self, data: Rows, row: int, trajectories: list[Trajectory], step: int) -> ScoredGroup:
        """By the functions, side by side. The reward models follow in `add_model_scores`."""
        inputs = self._inputs(data, row, trajectories, step)
        scores = await loop.together(
            function.score(self._for_math(trajectories, inputs) if function.spec == "math" else inputs, self._timeout)
            for function in self._functions
        )
        return ScoredGroup(trajectories, inputs, dict(zip(self._functions, scores, strict=True)))

    @memory.phase("scoring")
    def add_model_scores(self, groups: list[ScoredGroup], step: int) -> None:
        for model in self._sources:
            if isinstance(model, RewardModel) and groups:
                for group, scores in zip(groups, model.score([group.inputs for group in groups], step), strict=True):
                    group.scores[model] = scores

    def update_worst(self, groups: list[ScoredGroup], is_evaluation: bool) -> Tensor:
        """(sources,): what a failure scores now. Every rank must call this, with its own groups.

        An evaluation knows the rewards of training, but never the other way round, or it would change the run.
        """
        split = "eval" if is_evaluation else "train"
        so_far = [[self.worst[known].get(name, 0.0) for name in self.names] for known in ("train", split)]
        rewards = torch.cat([torch.tensor(so_far, dtype=torch.float64).T, *map(self._table, groups)], dim=1)
        signs = torch.where(self._weights < 0, -1, 1)  # a penalty is worst where it is highest
        worst = distributed.minima_over_ranks((rewards.T * signs).nan_to_num(0).amin(0)) * signs
        self.worst[split] = dict(zip(self.names, worst.tolist(), strict=True))
        return worst

    def totals(self, group: ScoredGroup, worst: Tensor | float = 0.0) -> Totals:
        """An episode that the policy lost gets the `worst` of each reward that its group has. Other faults get none."""
        episodes, table = group.trajectories, self._table(group)
        is_lost = torch.tensor([each.is_lost for each in episodes])
        has_verdict = table.isfinite().any(1)  # for each source
        is_own = [False] * len(self._sources) + [name == episodes[0].played_in for name in self._own_names]
        failed = table.isnan() & is_lost & (has_verdict | torch.tensor(is_own, dtype=torch.bool))[:, None]

        earned = torch.zeros_like(table)
        earned[len(self._sources) :] = torch.tensor([each.earned or 0 for each in episodes], dtype=torch.float64)
        table = torch.where(failed, (earned.T + worst).T, table)
        table[:, [bool(each.failure) and not each.is_lost for each in episodes]] = math.nan

        total = (table.T * self._weights).nansum(-1).masked_fill(table.isnan().all(0), math.nan)
        by_source = {name: own.clone() for name, own in zip(self.names, table, strict=True)}
        rewards, failures = by_source | {"total": total}, dict(zip(self.names, failed, strict=True))
        # An agent need not return rewards, so its own counts only if it gave one, or if all its episodes failed.
        judges = [name for name, judged in zip(self.names, has_verdict | failed.all(1), strict=True) if judged]
        name = next((name for name in self._task_rewards if name in judges), self._task_rewards[0])
        has_failed = failures.get(name, failed.any(0)) if self._is_task_chosen else failed.any(0)
        return Totals(total, by_source, rewards[name], has_failed.tolist())

    def _table(self, group: ScoredGroup) -> Tensor:
        """(sources, G), with NaN where a source gave no reward."""
        episodes = group.trajectories
        values = [group.scores[source].values for source in self._sources]
        for name in self._own_names:
            values.append([math.nan if e.reward is None or e.played_in != name else e.reward for e in episodes])
        return torch.tensor(values, dtype=torch.float64).view(len(values), len(episodes))

    def _candidates(self, chosen: str | None) -> list[str]:
        """For a group's task reward, which is the first of them that scores it."""
        given, own = self.names[: len(self._sources)], self.names[len(self._sources) :]
        if chosen is None:
            return [*own, *sorted(given, key=lambda name: name != "math")] or ["total"]
        name = {source.spec: name for source, name in zip(self._sources, given, strict=True)}.get(chosen, chosen)
        choices = [*self.names, "total"]
        require(name in choices, f"--task-reward {chosen} is no reward of this run. Choose from: {', '.join(choices)}.")
        return [name]

    def logged(self, group: ScoredGroup) -> list[tuple[str, float]]:
        """What the functions gave `log_metric`, as reward/FUNCTION/NAME."""
        named = zip(self.names, self._sources, strict=False)
        return [
            (f"reward/{own}/{name}", value) for own, source in named for name, value in group.scores[source].metrics
        ]

    def check(self, rollouts: list[Rollout], data: Rows) -> None:
        """Of all ranks' rollouts, so that all ranks stop together."""
        episodes = [episode for rollout in rollouts for episode in rollout.episodes]
        rewards = torch.cat([rollout.task_rewards for rollout in rollouts])
        has_failed = torch.tensor([episode.failed for episode in episodes])
        if self._is_first:  # code that fails in every episode, with no limit in the way, has a fault of its own
            self._is_first, why = False, max(rollout.failure for rollout in rollouts)
            met_a_limit = any(episode.truncated or episode.out_of_turns for episode in episodes)
            lacking = rewards.isnan() | has_failed if self._needs_own and not met_a_limit else rewards.isnan()
            if lacking.all() and (why or self._needs_own):
                why = why or f"{self.names[0]} returned no number"
                raise StopTogether(f"No episode got a reward: {why}\nCorrect that, or have it return a reward.")
        if not self._warned and (unscored := [each.row for each in rollouts if each.rewards.isnan().any()]):
            self._warned, where = True, data.where(unscored[0])
            warn(
                f"No reward applied to a completion of {where}. Such completions get no advantage; see train/unscored."
            )

    def _source(self, spec: str) -> Function | RewardModel:
        if spec == "math":
            golds = [name for name in self._columns if column_key(name) in answers.GOLD_COLUMNS]
            return Function(spec, self._check_maths, golds)
        if spec.startswith("model:"):
            return RewardModel(spec)
        require(":" in spec.strip(":"), f"--reward {spec} is none of: {_KINDS}.")
        function, files = usercode.find("--reward", spec)
        return Function(spec, function, self._columns, files)

    def _inputs(self, data: Rows, row: int, trajectories: list[Trajectory], step: int) -> Inputs:
        columns = data.columns(row)
        values = {name: [columns.get(name)] * len(trajectories) for name in self._columns}
        values["prompts"] = [each.prompt for each in trajectories]
        values["completions"] = [each.completion for each in trajectories]
        values["completion_ids"] = [each.completion_ids for each in trajectories]
        if trajectories[0].instance:
            values["environments"] = [each.instance.object for each in trajectories]
        done, order = max(0, step - 1), self._order
        state = {"global_step": done, "max_steps": order.steps, "epoch": done / order.steps_per_epoch}
        state["num_train_epochs"] = math.ceil(order.steps / order.steps_per_epoch)
        state |= dict.fromkeys(("is_world_process_zero", "is_local_process_zero"), distributed.rank() == 0)
        return Inputs(values, row, data.where(row), step, order.seed, state)

    def _for_math(self, trajectories: list[Trajectory], inputs: Inputs) -> Inputs:
        """The last turn, unless that is no answer. With its start, if the prompt has that: a prefill, or <think>."""
        texts = []
        for trajectory in trajectories:
            *earlier, last = as_messages(trajectory.prompt, "user") + as_messages(trajectory.completion, "assistant")
            start = earlier[-1]["content"] if earlier[-1]["role"] == "assistant" and len(trajectory.calls) <= 1 else ""
            is_one_turn = self._task.is_one_turn if self._task else True
            rendered = self._chat.decode(list(trajectory.calls[0].context), True) if self._chat and is_one_turn else ""
            text = ("<think>" if answers.opens_reasoning(rendered, start) else start) + last["content"]
            texts.append("" if "tool_calls" in last else answers.stated_answer(text) if trajectory.is_cut_off else text)
        return dataclasses.replace(inputs, values=inputs.values | {"completions": texts})

    async def _check_maths(self, completions: list[str], **given: Any) -> list[float | None]:
        golds = {name: values for name, values in given.items() if column_key(name) in answers.GOLD_COLUMNS}
        values = await self._math(completions, **golds)
        late, self._math.pool.timeouts = self._math.pool.timeouts, 0
        if late:
            print(f"warning: {late} answer(s) took too long to check, and count as wrong.", file=sys.stderr)
        return values


def _check_golds(splits: list[Rows], alone: bool) -> None:
    """With other rewards beside `math`, a row without a gold is simply theirs."""
    unreadable, count = [], 0
    for split in splits:
        for row in range(len(split)):
            cell = answers.gold_cell(columns := split.columns(row))
            if cell is None and alone:
                raise Stop(
                    f'{split.where(row)}: --reward math needs a value in "answer" or "solution" (found: '
                    f"{', '.join(columns) or 'only the prompt'}). Fill it in, or pass --columns answer=YOUR_COLUMN."
                )
            count += cell is not None
            if cell is not None and answers.read_gold(cell) is None:
                unreadable.append(f"{split.where(row)}: {shorten(repr(cell), 80)}")
    require(count, '--reward math needs a column "answer" or "solution". Pass --columns answer=YOUR_COLUMN.')
    message = f"--reward math cannot read {len(unreadable):,} of {count:,} golds without a guess"
    shown = "".join(f"\n  {line}" for line in unreadable[:3])
    remedy = "\nWrite each as one value, or put it in \\boxed{}, or pass --columns answer=YOUR_COLUMN."
    require(2 * len(unreadable) <= count, f"{message}:{shown}{remedy}")
    if unreadable:
        warn(f"{message}, and gives their rows no score:{shown}{remedy}")
