"""All of a run's sources of rewards: loading and checking them, and having them score a group."""

import dataclasses
import math
import sys
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch

from common import distributed, memory
from common.data import Chat, Order, Rows
from common.data.formats.images import digests_in, with_pixels
from common.data.formats.turns import as_messages
from common.data.images import store
from common.data.images.stand_ins import with_placeholders
from common.failure import StopTogether
from common.flags import EpisodeFlags
from common.messages import Stop, require, say, warn
from common.model.quantisation import Quantize
from common.rollouts import loop, usercode
from common.rollouts.episodes import Rollout
from common.rollouts.rewards import answers, verl
from common.rollouts.rewards.functions import INPUTS, Inputs, RewardFunction, Scores
from common.rollouts.rewards.maths import MathReward, check_golds
from common.rollouts.rewards.model import RewardModel
from common.rollouts.rewards.total import ScoringRules, Totals
from common.rollouts.tasks import Task
from common.rollouts.trajectory import Trajectory

_KINDS = "math, FILE.py:FUNCTION, MODULE:FUNCTION or model:NAME_OR_DIR"


class ScoredGroup(NamedTuple):
    trajectories: list[Trajectory]
    inputs: Inputs
    scores: dict[RewardFunction | RewardModel, Scores]

    @property
    def extras(self) -> list[dict[str, Any]]:
        """For each episode, what the functions gave `log_extra`."""
        merged: list[dict[str, Any]] = [{} for _ in self.trajectories]
        for scores in self.scores.values():
            for index, extras in enumerate(scores.extras):
                merged[index].update(extras)
        return merged


class Rewards:
    """A run's rewards. Making this checks every source against the `data`. Reward models get weights in `load_models`.

    The `task`'s environments or agent may give rewards too, which have weight 1. Unless rewards are `required`, there
    may be none at all. `args.task_reward` is read if it exists, and `failure_reward` is --failure-reward.
    """

    def __init__(
        self,
        chat: Chat | None,
        task: Task | None,
        data: list[Rows],
        order: Order,
        args: EpisodeFlags,
        required: bool = True,
        failure_reward: float | None = None,
    ) -> None:
        self._chat = chat
        self._task = task
        self._order = order
        self._timeout = args.reward_timeout
        self._environment_names = task.reward_names if task else []  # an agent counts as an environment here
        has_rewards = bool(args.reward or self._environment_names)
        require(has_rewards or not required, f"--reward needs a value: {_KINDS}.")
        _check_weights(args.reward_weights, len(args.reward))
        _check_timeout(args.reward_timeout)

        may_be_shown_images = task and not task.is_one_turn and chat and chat.source.image_token_id is not None
        self._may_have_images = bool(may_be_shown_images) or any(rows.has_images for rows in data)
        self._columns = _column_names(data, task)
        if self._may_have_images and "images" not in self._columns:
            self._columns.append("images")
        if "math" in args.reward:
            check_golds(data, is_only_reward=len(args.reward) == 1)
        self._math = MathReward()
        self._sources = [self._load_source(spec) for spec in args.reward]
        self._functions = [source for source in self._sources if isinstance(source, RewardFunction)]
        self._models = [source for source in self._sources if isinstance(source, RewardModel)]
        for model in self._models:
            model.expect_images(chat.source.largest_image if chat else None)
        self.names = _number_duplicates([source.name for source in self._sources] + self._environment_names)
        self.files = self._user_files()
        self.fingerprints = {model.spec: model.source.fingerprint for model in self._models}
        self._report_unread_columns(data)

        chosen = getattr(args, "task_reward", None)  # only GRPO has that flag
        candidates = self._task_reward_candidates(chosen)
        if task and self.names:
            _report_task_reward(candidates, chosen)
        weights = (args.reward_weights or [1.0] * len(self._sources)) + [1.0] * len(self._environment_names)
        self._rules = ScoringRules(
            names=self.names,
            weights=torch.tensor(weights, dtype=torch.float64),
            task_candidates=candidates,
            is_task_chosen=chosen is not None,
            failure_reward=failure_reward,
        )

        self._needs_environment_reward = required and not args.reward
        self._is_first_batch = True
        self._should_warn_of_unscored = has_rewards
        if task:
            task.check(data)

    def load_models(self, dtype: torch.dtype, pack_tokens: int | None = None, quantize: Quantize = None) -> None:
        for model in self._models:
            model.load(dtype, pack_tokens, quantize)

    async def score(self, data: Rows, row: int, trajectories: list[Trajectory], step: int) -> ScoredGroup:
        """Score a group with the functions, side by side. The reward models follow in `add_model_scores`."""
        inputs = self._inputs(data, row, trajectories, step)

        def inputs_for(function: RewardFunction) -> Inputs:
            return self._math_inputs(trajectories, inputs) if function.spec == "math" else inputs

        scoring = (function.score(inputs_for(function), self._timeout) for function in self._functions)
        scores = await loop.together(scoring)
        return ScoredGroup(trajectories, inputs, dict(zip(self._functions, scores, strict=True)))

    @memory.phase("scoring")
    def add_model_scores(self, groups: list[ScoredGroup], step: int) -> None:
        if not groups:
            return
        for model in self._models:
            scores_by_group = model.score([group.inputs for group in groups], step)
            for group, scores in zip(groups, scores_by_group, strict=True):
                group.scores[model] = scores

    def totals(self, group: ScoredGroup) -> Totals:
        """The group's final rewards, which depend on no other group."""
        given = [self._given_rewards(group, index) for index in range(len(group.trajectories))]
        played_in = group.trajectories[0].played_in
        owes_a_verdict = [False] * len(self._sources) + [name == played_in for name in self._environment_names]
        return self._rules.totals(group.trajectories, given, owes_a_verdict)

    def logged(self, group: ScoredGroup) -> list[tuple[str, float]]:
        """What the functions gave `log_metric`, as reward/FUNCTION/NAME."""
        metrics = []
        # `names` lists the sources and then the environments. The environments log nothing, so `zip` drops them.
        for source_name, source in zip(self.names, self._sources, strict=False):
            metrics += [(f"reward/{source_name}/{name}", value) for name, value in group.scores[source].metrics]
        return metrics

    def check(self, rollouts: list[Rollout], data: Rows) -> None:
        """Stop or warn if episodes got no reward. Pass the rollouts of all ranks, so that all ranks stop together."""
        if self._is_first_batch:
            self._is_first_batch = False
            self._check_first_batch(rollouts)
        if self._should_warn_of_unscored:
            self._warn_of_unscored(rollouts, data)

    def _check_first_batch(self, rollouts: list[Rollout]) -> None:
        """Stop if no episode got a reward.

        Where only an environment or agent gives rewards and no episode met a limit, a failed episode's score counts as
        no reward: code that fails every time is itself at fault.
        """
        episodes = [episode for rollout in rollouts for episode in rollout.episodes]
        lacks_reward = torch.cat([rollout.rewards for rollout in rollouts]).isnan()
        met_a_limit = any(episode.truncated or episode.out_of_turns for episode in episodes)
        if self._needs_environment_reward and not met_a_limit:
            lacks_reward |= torch.tensor([episode.failed for episode in episodes])
        failure = max(rollout.failure for rollout in rollouts)  # "" sorts first, so this picks a message if any exists
        if lacks_reward.all() and (failure or self._needs_environment_reward):
            reason = failure or f"{self.names[0]} returned no number"
            raise StopTogether(f"No episode got a reward: {reason}\nCorrect that, or have it return a reward.")

    def _warn_of_unscored(self, rollouts: list[Rollout], data: Rows) -> None:
        unscored_rows = [rollout.row for rollout in rollouts if rollout.rewards.isnan().any()]
        if unscored_rows:
            self._should_warn_of_unscored = False
            where = data.where(unscored_rows[0])
            warn(
                f"No reward applied to a completion of {where}. Such completions get no advantage; see train/unscored."
            )

    def _load_source(self, spec: str) -> RewardFunction | RewardModel:
        if spec == "math":
            gold_columns = [name for name in self._columns if answers.is_gold_column(name)]
            return RewardFunction(spec, self._score_math, gold_columns)
        if spec.startswith("model:"):
            return RewardModel(spec)
        require(":" in spec.strip(":"), f"--reward {spec} is none of: {_KINDS}.")
        function, files = usercode.find("--reward", spec)
        if verl.is_verls(function):
            columns = [name for name in self._columns if name in verl.COLUMNS]
            return RewardFunction(spec, verl.for_groups(spec, function, self._columns), columns, files)
        return RewardFunction(spec, function, self._columns, files)

    def _user_files(self) -> list[Path]:
        """The user's files that the reward functions and the task may run."""
        files = [path for function in self._functions for path in function.files]
        if self._task:
            files += self._task.files
        return list(dict.fromkeys(files))

    def _report_unread_columns(self, data: list[Rows]) -> None:
        unused = dict.fromkeys(name for rows in data for name in rows.unused_columns)
        read_by_functions = {name for function in self._functions for name in function.accepted}
        unread = [name for name in unused if name not in read_by_functions]
        if self._task:
            unread = [name for name in unread if not self._task.reads(name)]
        if unread:
            say(f"no reward reads these columns: {', '.join(unread)}")

    def _task_reward_candidates(self, chosen: str | None) -> list[str]:
        """The rewards that may say whether a task is solved, by preference. `chosen` is --task-reward."""
        source_names = self.names[: len(self._sources)]
        environment_names = self.names[len(self._sources) :]
        if chosen is not None:
            name_by_spec = {source.spec: name for source, name in zip(self._sources, source_names, strict=True)}
            name = name_by_spec.get(chosen, chosen)
            choices = [*self.names, "total"]
            require(
                name in choices, f"--task-reward {chosen} is no reward of this run. Choose from: {', '.join(choices)}."
            )
            return [name]
        if "math" in source_names:
            return [*environment_names, "math"]
        if len(self._sources) == len(self._functions) == 1:
            return [*environment_names, *source_names]
        if environment_names and not source_names:
            return environment_names
        # A reward model's score has no level that means solved, and of several rewards any might be the one.
        return [*environment_names, "total"]

    def _given_rewards(self, group: ScoredGroup, index: int) -> list[float]:
        """One episode's reward under each of `names`, with NaN where that source gave none."""
        episode = group.trajectories[index]
        rewards = [group.scores[source].values[index] for source in self._sources]
        for name in self._environment_names:
            if episode.played_in == name and episode.reward is not None:
                rewards.append(episode.reward)
            else:
                rewards.append(math.nan)
        return rewards

    def _inputs(self, data: Rows, row: int, trajectories: list[Trajectory], step: int) -> Inputs:
        columns = data.columns(row)
        if self._may_have_images:  # in a column such as "image". `_image_inputs` fills in "images"
            columns |= with_pixels({name: columns[name] for name in columns if name != "images" and self._reads(name)})
        values = {name: [columns.get(name)] * len(trajectories) for name in self._columns}
        values["prompts"] = [trajectory.prompt for trajectory in trajectories]
        values["completions"] = [trajectory.completion for trajectory in trajectories]
        values["completion_ids"] = [trajectory.completion_ids for trajectory in trajectories]
        if self._may_have_images:
            values |= self._image_inputs(trajectories)
        if trajectories[0].instance:
            values["environments"] = [trajectory.instance.object for trajectory in trajectories]
        return Inputs(values, row, data.where(row), step, self._order.seed, _trainer_state(self._order, step))

    def _reads(self, name: str) -> bool:
        return any(name in function.accepted for function in self._functions)

    def _image_inputs(self, trajectories: list[Trajectory]) -> dict[str, list[Any]]:
        """Each episode's `images`: those of its prompt, and then those that it was shown later."""
        inputs: dict[str, list[Any]] = {}
        if self._chat:
            image_token_id = self._chat.source.image_token_id
            inputs["completion_ids"] = [
                with_placeholders(episode.completion_ids, image_token_id) for episode in trajectories
            ]
        if self._reads("images"):
            by_episode = [
                digests_in(episode.first_request or episode.prompt, episode.completion) for episode in trajectories
            ]
            pixels = {digest: store.find(digest).pixels() for digest in set(chain.from_iterable(by_episode))}
            inputs["images"] = [[pixels[digest] for digest in digests] for digests in by_episode]
        return inputs

    def _math_inputs(self, trajectories: list[Trajectory], inputs: Inputs) -> Inputs:
        texts = [self._text_to_grade(trajectory) for trajectory in trajectories]
        return dataclasses.replace(inputs, values=inputs.values | {"completions": texts})

    def _text_to_grade(self, trajectory: Trajectory) -> str:
        """The last turn, led by any prefill or <think> with which the prompt began that turn.

        A tool call is no answer. Of a turn that was cut off, only an answer that it states in full is graded.
        """
        *earlier, last = as_messages(trajectory.prompt, "user") + as_messages(trajectory.completion, "assistant")
        has_prefill = earlier[-1]["role"] == "assistant" and len(trajectory.calls) <= 1
        prefill = earlier[-1]["content"] if has_prefill else ""
        rendered_prompt = ""
        is_one_turn = self._task.is_one_turn if self._task else True
        if self._chat and is_one_turn:
            rendered_prompt = self._chat.decode(list(trajectory.calls[0].context), special=True)
        in_reasoning = trajectory.starts_in_reasoning or answers.opens_reasoning(rendered_prompt, prefill)
        text = ("<think>" if in_reasoning else prefill) + last["content"]
        if "tool_calls" in last:
            return ""
        return answers.stated_answer(text) if trajectory.is_cut_off else text

    async def _score_math(self, completions: list[str], **given: Any) -> list[float | None]:
        golds = {name: values for name, values in given.items() if answers.is_gold_column(name)}
        rewards = await self._math(completions, **golds)
        timeouts = self._math.pool.timeouts
        self._math.pool.timeouts = 0
        if timeouts:
            print(f"warning: {timeouts} answer(s) took too long to check, and get no score.", file=sys.stderr)
        return rewards


def _check_weights(weights: list[float], reward_count: int) -> None:
    if not weights:
        return
    require(
        len(weights) == reward_count and all(map(math.isfinite, weights)) and any(weights),
        f"--reward-weights needs one finite number for each of the {reward_count} rewards, not all 0, "
        f"but got {weights}.",
    )


def _check_timeout(seconds: float) -> None:
    require(
        distributed.world() == 1 or seconds < distributed.TIMEOUT_SECONDS - 120,
        f"--reward-timeout must stay two minutes under {distributed.TIMEOUT_SECONDS} s, which is how long ranks wait.",
    )


def _column_names(data: list[Rows], task: Task | None) -> list[str]:
    """The names of all columns that a reward function can take, in the order in which they first appear."""
    seen: dict[str, None] = {}
    for rows in data:
        for row in range(len(rows)):
            for name in rows.columns(row):
                seen[name] = None
    for name in INPUTS:
        if name in seen:
            raise Stop(
                f'The data has a column "{name}", but reward functions get their input under that name. Rename it.'
            )
    names = list(seen)
    if task and task.environments:
        names.append("environments")
    return names


def _number_duplicates(names: list[str]) -> list[str]:
    """Turn [f, g, f] into [f_1, g, f_2]."""
    numbered = []
    for index, name in enumerate(names):
        occurrence = names[: index + 1].count(name)
        numbered.append(name if names.count(name) == 1 else f"{name}_{occurrence}")
    require(
        len(set(numbered)) == len(numbered),
        f"The rewards would be logged as {', '.join(numbered)}, of which two are the same. Rename a function.",
    )
    return numbered


def _report_task_reward(candidates: list[str], chosen: str | None) -> None:
    if candidates == ["total"] and not chosen:
        say("No reward is known to say whether a task is solved, so there is no pass@k. Name one as --task-reward.")
    else:
        say(f"task reward, which says whether a task is solved: {', else '.join(candidates)}")


def _trainer_state(order: Order, step: int) -> dict[str, Any]:
    """The fields of transformers' `TrainerState` while `step` is sampled."""
    steps_done = max(0, step - 1)
    is_first_rank = distributed.rank() == 0
    return {
        "global_step": steps_done,
        "max_steps": order.steps,
        "epoch": steps_done / order.steps_per_epoch,
        "num_train_epochs": math.ceil(order.steps / order.steps_per_epoch),
        "is_world_process_zero": is_first_rank,
        "is_local_process_zero": is_first_rank,
    }
