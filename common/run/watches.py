"""Guards that follow a run's metrics from step to step. All ranks see the same metrics, so all stop together.

A checkpoint stores each watch's `state` under the name of its class, so a class and its keys must keep their names.
"""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from common import distributed
from common.failure import StopTogether
from common.messages import require, warn
from common.model.selfcheck import gives_finite_outputs
from common.records import Record

_FLAT_GROUPS = (
    "every group has had equal rewards, so nothing was learnt. Likely causes: the task is too hard, or the reward "
    "never fires. Read rollouts.jsonl, then try easier prompts, a larger --group-size or --refill-rounds"
)
_ALL_TRUNCATED = (
    "every completion has been cut off. Likely causes: --max-new-tokens is too low, or the model never ends its turn. "
    "Read rollouts.jsonl, then raise --max-new-tokens or check --chat-template"
)
_NO_EPISODES = {
    "verdicts": "no episode has got a reward but for failing, so nothing was learnt. The likely cause is that a "
    "grader or a server is down: the first warning above says how it failed. Bring it back",
    "dropped": "--drop-gap-above has dropped every episode, so nothing was learnt. Raise it, or lower --lr or "
    "--max-staleness",
}


class Watch(Protocol):
    """A guard to which `Run.log` shows each step's metrics once. What it must remember, it keeps in `state`."""

    state: dict[str, Any]

    @property
    def metrics(self) -> Sequence[str]:
        """The metrics that every step must log."""

    def see(self, record: Record) -> None:
        """Take in a step's metrics. A resumed run may replay its history through this method."""

    def judge(self, step: int, finished: bool = False) -> None:
        """Stop the run, or warn, if what was seen calls for it. `finished` marks the last call, before the export."""


class WeightWatch:
    """Stops a run whose weights do not move. `grad_norm` and `lr` name the metrics that it reads."""

    _STEPS_TO_MOVE = 10
    _SAMPLES_PER_SHARD = 2048
    _SMALLEST_MOVE = 1e-15  # above 0, because even a uselessly small update changes a weight that is exactly zero
    _LR_THAT_MOVES_FP32 = 1e-8

    def __init__(self, model: Any, peak_lr: float, grad_norm: str = "train/grad_norm", lr: str = "train/lr") -> None:
        self._model = model
        self._peak_lr = peak_lr
        self.metrics = (grad_norm, lr)
        self._starting_weights = self._sample_weights()
        self._has_moved = False
        self.state: dict[str, Any] = {
            "pushed": 0,  # the steps with a gradient
            "due": 0,  # those among them whose learning rate should have moved the weights
            "top_lr": 0.0,
        }

    def reset_starting_weights(self) -> None:
        """Measure movement from the present weights, as after --init-from has replaced the loaded ones."""
        self._starting_weights = self._sample_weights()

    def see(self, record: Record) -> None:
        grad_norm_metric, lr_metric = self.metrics
        if record.get(grad_norm_metric, 0) > 0:
            lr = record.get(lr_metric, self._peak_lr)
            self.state["pushed"] += 1
            self.state["top_lr"] = max(self.state["top_lr"], lr)
            # Early in a warm-up, an update may be too small for fp32. From half of the peak rate on, any step counts.
            if lr >= min(self._peak_lr / 2, self._LR_THAT_MOVES_FP32):
                self.state["due"] += 1

    def judge(self, step: int, finished: bool = False) -> None:
        if self._has_moved and not finished:  # nothing more to check until the end
            return
        steps_with_gradient = self.state["pushed"]
        self._has_moved = steps_with_gradient > 0 and self._any_weight_has_moved()
        require(
            steps_with_gradient or not finished,
            f"Step {step}: the gradient was zero in every step, so no token was trained and no model was written. "
            "Likely causes: in GRPO, every group's rewards were equal or every completion was masked; otherwise, the "
            "loss ignores the policy. Look at rollouts.jsonl, then try more steps, easier prompts, "
            "a larger --group-size or --max-new-tokens, or a reward with partial credit.",
        )
        should_have_moved = finished or self.state["due"] >= self._STEPS_TO_MOVE
        require(
            self._has_moved or not should_have_moved,
            f"Step {step}: the weights have not changed in {steps_with_gradient} steps with a gradient. Likely causes: "
            f"the learning rate (at most {self.state['top_lr']:.3g}) or "
            "--max-grad-norm is too small for fp32, or a fork does not step the optimizer. Raise --lr.",
        )
        if finished:
            weights = self._sample_weights()
            self._require_no_overflow(step, weights)
            self._warn_if_rounding_undoes_training(weights)

    def _any_weight_has_moved(self) -> bool:
        distances = (self._sample_weights() - self._starting_weights).abs()
        return distributed.any_rank(bool((distances > self._SMALLEST_MOVE).any()))

    def _require_no_overflow(self, step: int, weights: Tensor) -> None:
        # Norm layers would turn values whose squares overflow into 0, so finite outputs are not enough.
        overflows = distributed.any_rank(not weights.square().sum().isfinite())
        require(
            not overflows and gives_finite_outputs(self._model),
            f"Step {step}: after the last update the model overflows, so it was not written. The likely cause is "
            "that training diverged. Lower --lr.",
        )

    def _warn_if_rounding_undoes_training(self, weights: Tensor) -> None:
        export_dtype = self._model.dtype
        differs = weights.to(export_dtype) != self._starting_weights.to(export_dtype)
        changed_count, sampled_count = distributed.sum_over_ranks(torch.tensor([differs.sum(), len(weights)]))
        if changed_count < 0.01 * sampled_count:
            warn(
                f"The weights moved so little that only {changed_count / sampled_count:.2%} of them differ once "
                "rounded for the export. Train longer, raise --lr, or use --precision fp32."
            )

    def _sample_weights(self) -> Tensor:
        """Evenly spaced values from this rank's shard of each trained weight, as one vector on the CPU."""
        samples = []
        for parameter in self._model.parameters():
            if parameter.requires_grad:
                shard = distributed.local(parameter).flatten()
                # An odd stride is never 0, and does not stay in a few columns of a matrix whose width is even.
                odd_stride = (len(shard) // self._SAMPLES_PER_SHARD) | 1
                samples.append(shard[::odd_stride])
        return torch.cat(samples).cpu()


class StallWatch:
    """Stops after `limit` steps in a row in which all groups are flat, or all completions are cut off.

    A group is flat if its rewards are equal. `flat` and `truncated` name the metrics of those two shares. Groups are
    also flat once every sample earns the best `reward`, and that is success. It warns a fifth of the way to `limit`,
    and a limit of 0 allows any streak. A run whose groups were all flat is stopped at its end, whatever the limit.
    """

    def __init__(self, limit: int, *, flat: str | None, truncated: str, reward: str) -> None:
        self._limit = limit
        self._flat_metric = flat
        self._reward_metric = reward
        self.metrics = [flat, truncated] if flat else [truncated]
        self.state: dict[str, Any] = {
            "streaks": dict.fromkeys(self.metrics, 0),
            "rewards": [],  # of the steps' mean rewards: the lowest, the highest and the last
            "varied": not flat,  # whether any group has had unequal rewards. Without `flat`, this is taken as given
        }

    def see(self, record: Record) -> None:
        streaks = self.state["streaks"]
        for name in streaks:
            streaks[name] = streaks[name] + 1 if record.get(name) == 1 else 0
        if self._flat_metric and not self.state["varied"]:
            self.state["varied"] = record.get(self._flat_metric, 1) < 1
        reward = record.get(self._reward_metric)
        if reward is not None:
            rewards = [reward, *self.state["rewards"]]
            self.state["rewards"] = [min(rewards), max(rewards), reward]

    def judge(self, step: int, finished: bool = False) -> None:
        require(
            self.state["varied"] or not finished,
            f"Step {step}: in the whole run, {_FLAT_GROUPS}. A KL term or weight decay may have moved the weights, but "
            "no token was trained by a reward, so no model was written.",
        )
        if finished or not self._limit:
            return
        for name, streak in self.state["streaks"].items():
            if name != self._flat_metric:
                _judge_streak(step, streak, self._limit, _ALL_TRUNCATED)
            elif not self._task_is_solved():
                _judge_streak(step, streak, self._limit, _FLAT_GROUPS)

    def _task_is_solved(self) -> bool:
        """Whether the reward has risen, and is now at its highest."""
        if not self.state["rewards"]:
            return False
        lowest, highest, last = self.state["rewards"]
        return lowest < highest and last == highest


class EndingWatch:
    """Stops a run whose replies ended by themselves at its start, and now are mostly cut off.

    It compares two windows of steps, the first and the latest, each of 32 episodes or more.
    """

    metrics = ("train/truncated", "train/samples")
    _WINDOW_EPISODES = 32
    _ALLOWED_RISE = 0.4  # in the share of replies that are cut off
    _STEPS_TO_STOP = 10

    def __init__(self, is_on: bool) -> None:
        self._is_on = is_on
        self.state: dict[str, Any] = {
            "seen": 0,  # the episodes so far
            # The two windows. Each has a pair for each of its steps: [episodes, episodes that were cut off].
            "first": [],
            "last": [],
            "streak": 0,  # the steps in a row in which too many replies of the last window were cut off
        }

    def see(self, record: Record) -> None:
        if "train/truncated" not in record:  # the evaluation before step 1
            return
        episodes = record["train/samples"] - self.state["seen"]  # train/samples is a running total
        self.state["seen"] = record["train/samples"]

        first_window, last_window = self.state["first"], self.state["last"]
        window = last_window if self._is_full(first_window) else first_window
        window.append([episodes, episodes * record["train/truncated"]])
        while self._is_full(last_window[1:]):  # drop the oldest step while the others fill the window
            last_window.pop(0)

        highest_allowed = max(0.5, self._truncated_share(first_window) + self._ALLOWED_RISE)
        has_risen = self._truncated_share(last_window) > highest_allowed
        self.state["streak"] = self.state["streak"] + 1 if has_risen else 0

    def judge(self, step: int, finished: bool = False) -> None:
        steps_to_stop = 1 if finished else self._STEPS_TO_STOP
        if self._is_on and self.state["streak"] >= steps_to_stop:
            first = self._truncated_share(self.state["first"])
            last = self._truncated_share(self.state["last"])
            raise StopTogether(
                f"Step {step}: {last:.0%} of the replies are cut off, against {first:.0%} at the start, so no model "
                "was written. Either it is unlearning how to end its turn, as under a teacher that ends turns with "
                "another token, or its replies have outgrown --max-new-tokens. Read rollouts.jsonl. To go on all the "
                "same, pass --max-stalled-steps 0."
            )

    def _is_full(self, window: list[list[float]]) -> bool:
        return sum(episodes for episodes, _ in window) >= self._WINDOW_EPISODES

    def _truncated_share(self, window: list[list[float]]) -> float:
        """The share of a window's episodes that were cut off, or 0 until the window is full."""
        if not self._is_full(window):
            return 0.0
        return sum(truncated for _, truncated in window) / sum(episodes for episodes, _ in window)


class NoEpisodesWatch:
    """Stops after `limit` steps in a row that lose every episode: to a grader that is down, or to --drop-gap-above."""

    metrics = ()

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.state: dict[str, Any] = {"streaks": dict.fromkeys(_NO_EPISODES, 0), "has_rewards": False}

    def see(self, record: Record) -> None:
        # These are shares of the step's episodes. A verdict is a reward for anything but failing.
        unscored = record.get("train/unscored", 0)
        failed = record.get("train/failed", 0)
        hit_a_limit = record.get("train/truncated", 0) + record.get("train/out_of_turns", 0)
        if unscored < 1:  # a script may use no rewards, so their absence counts only after the first one
            self.state["has_rewards"] = True
        # An episode that fails by hitting a limit is no error: the policy can learn to stay within the limit.
        has_errors = unscored > 0 or failed > hit_a_limit
        has_no_verdict = self.state["has_rewards"] and has_errors and math.isclose(unscored + failed, 1)

        streaks = self.state["streaks"]
        streaks["verdicts"] = streaks["verdicts"] + 1 if has_no_verdict else 0
        streaks["dropped"] = streaks["dropped"] + 1 if record.get("train/dropped", 0) == 1 else 0

    def judge(self, step: int, finished: bool = False) -> None:
        if finished or not self._limit:
            return
        for name, streak in self.state["streaks"].items():
            _judge_streak(step, streak, self._limit, _NO_EPISODES[name])


def _judge_streak(step: int, streak: int, limit: int, problem: str) -> None:
    """Stop once `problem` has lasted for `limit` steps, and warn a fifth of the way there."""
    message = f"Step {step}: for {streak} steps, {problem}"
    if streak >= limit:
        raise StopTogether(f"{message}. A larger --max-stalled-steps lets it go on.")
    if streak == max(1, limit // 5):
        warn(f"{message}. The run stops if this lasts for {limit} steps (--max-stalled-steps).")


class SamplerGapWatch:
    """Stops once the sampler's log-probs are further than `limit` from the trainer's, on average.

    Each step by which the sampler's weights lag allows as much again. A limit of 0 never stops.
    """

    metrics = ("train/staleness",)

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._gap = 0.0  # nats a token
        self._staleness = 0  # steps
        self.state: dict[str, Any] = {}

    def see(self, record: Record) -> None:
        self._gap = record.get("train/sampler_gap", 0.0)
        self._staleness = record["train/staleness"]

    def judge(self, step: int, finished: bool = False) -> None:
        allowance = f" for each of 1 + {self._staleness} steps of lag" if self._staleness else ""
        other_remedy = ", or a lower --lr or --max-staleness" if self._staleness else ""
        require(
            not self._limit or self._gap <= self._limit * (1 + self._staleness),
            f"Step {step}: the sampler's and the trainer's log-probs differ by {self._gap:.3g} nats a token, above "
            f"--max-sampler-gap {self._limit}{allowance}, so the samples are not from the policy being trained. "
            "Likely causes: bf16 rounding in a sensitive model, or a fork that does not refresh the sampler. "
            f"Try --precision fp32{other_remedy}.",
        )
