"""Checks that stop a run which is not really training. They judge values that all ranks share, so all stop together."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from common import distributed
from common.data import Rows
from common.failure import StopTogether
from common.messages import Stop, require, warn, warn_once
from common.model import Model, parallel
from common.model.selfcheck import gives_finite_outputs

_STEPS_TO_MOVE = 10
_SAMPLED = 2048
_MOVED = 1e-15  # a weight that is exactly zero can take any step, however useless
_FLAT = (
    "every group has had equal rewards, so nothing was learnt. Likely causes: the task is too hard, or the reward "
    "never fires. Read rollouts.jsonl, then try easier prompts, a larger --group-size or --refill-rounds"
)
_LOST = {
    "verdicts": "no episode has got a reward but for failing, so nothing was learnt. The likely cause is that a "
    "grader or a server is down: the first warning above says how it failed. Bring it back",
    "dropped": "--drop-gap-above has dropped every episode, so nothing was learnt. Raise it, or lower --lr or "
    "--max-staleness",
}
_CUT_OFF = (
    "every completion has been cut off. Likely causes: --max-new-tokens is too low, or the model never ends its turn. "
    "Read rollouts.jsonl, then raise --max-new-tokens or check --chat-template"
)


class Watch(Protocol):
    """A guard that `Run.log` shows each step's metrics once. It keeps all that it needs of them in `state`."""

    state: dict[str, Any]

    @property
    def metrics(self) -> Sequence[str]:
        """Those that every step must log."""

    def see(self, record: dict[str, Any]) -> None: ...

    def judge(self, step: int, finished: bool = False) -> None: ...


class RolloutFlags(Protocol):
    lr: float
    max_stalled_steps: int
    max_sampler_gap: float


def for_rollouts(policy: Model, args: RolloutFlags, stop_on_flat_groups: bool) -> list[Watch]:
    """They stop a run whose weights do not move, whose groups teach nothing, or whose sampler is not the policy."""
    flat = "train/flat_groups" if stop_on_flat_groups else None
    stalls = StallWatch(args.max_stalled_steps, flat=flat, truncated="train/truncated", reward="train/task_reward")
    no_episodes = NoEpisodesWatch(args.max_stalled_steps)
    return [WeightWatch(policy, args.lr), no_episodes, stalls, SamplerGapWatch(args.max_sampler_gap)]


def for_distillation(student: Model, args: RolloutFlags) -> list[Watch]:
    """They stop a run whose weights do not move, whose student never stops, or whose sampler is not the student."""
    stalls = StallWatch(args.max_stalled_steps, flat=None, truncated="train/truncated", reward="train/task_reward")
    return [WeightWatch(student, args.lr), stalls, SamplerGapWatch(args.max_sampler_gap)]


def check_schedule(rates: Sequence[float], warmup_steps: int) -> None:
    """`rates` holds the learning rate of every step."""
    require(rates, "The run would have zero steps. Raise --max-steps or --epochs.")
    require(
        any(rate > 0 for rate in rates),
        f"The learning rate would be 0 in all {len(rates)} steps, so nothing would train. Raise --lr.",
    )
    if warmup_steps > len(rates):
        warn_once(
            f"The warm-up ({warmup_steps} steps) is longer than the run ({len(rates)}), so the learning rate reaches "
            f"only {max(rates):.3g}. Lower --warmup-steps if that is not what you want."
        )


def warn_of_filler(model: Model, samples: int | None) -> None:
    """`samples` are the most pieces that a step's batch can be dealt out in."""
    world = distributed.world()
    if samples and 2 * (busy := samples * model.sharing) < world:
        sizes = parallel.sizes(model, None)[1]
        better = next((size for size in sizes if size * samples >= world), sizes[-1])
        remedy = f", or pass --context-parallel {better}" * (better > model.sharing)
        warn(f"A step has work for {busy} of the {world} ranks, and the others run filler. Raise --batch-size{remedy}.")


def check_finite(
    step: int, model: nn.Module, grad_norm: float, losses: Tensor, data: Rows, rows: Sequence[int]
) -> None:
    """Call before the update, with one loss for each of `rows`, and before clipping spreads a NaN to all gradients."""
    bad_rows = [row for row, finite in zip(rows, losses.isfinite().tolist(), strict=True) if not finite]
    if not bad_rows and abs(grad_norm) < float("inf"):
        return
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    broken = torch.tensor([int(not distributed.local(grad).norm().isfinite()) for grad in gradients.values()])
    names = [name for name, count in zip(gradients, distributed.sum_over_ranks(broken), strict=True) if count]
    involved = list(dict.fromkeys(bad_rows or rows))
    listed = ", ".join(data.where(row) for row in involved[:8]) + (", ..." if involved[8:] else "")
    raise Stop(
        f"Step {step}: the {'loss' if bad_rows else 'gradient'} is non-finite (NaN or infinity), so the update was not "
        f"applied.\n  {'Rows with that loss' if bad_rows else 'Rows in the batch'} ({len(involved)}): {listed}\n"
        f"  First parameter with a non-finite gradient: {names[0].removeprefix('hf.') if names else 'none'}\n"
        "Likely causes: the learning rate is too high, a loss weight is extreme, or bf16 overflowed. Lower --lr, "
        "look at those rows, or try --precision fp32."
    )


def check_reference(step: int, log_ratios: Tensor) -> None:
    """Call when the reference is the policy's starting point. Their log-ratios are then zero until the first update."""
    largest = log_ratios.abs().max().item()
    require(
        step > 1 or largest <= 1e-2,
        f"Step 1: the policy's log-probs differ from the reference's by up to {largest:.3g}, though they are the same "
        "model (a sigmoid loss must start at ln 2). The likely cause: a change to the script made the forward pass "
        "random or different between the two. Undo that change.",
    )


class WeightWatch:
    """Stops a run whose weights do not move. `grad_norm` and `lr` name the metrics that it reads."""

    def __init__(self, model: Any, peak_lr: float, grad_norm: str = "train/grad_norm", lr: str = "train/lr") -> None:
        self._model, self._peak_lr, self.metrics = model, peak_lr, (grad_norm, lr)
        self._start, self._moved = self._sample(), False
        self.state: dict[str, Any] = {"pushed": 0, "due": 0, "top_lr": 0.0}

    def start_here(self) -> None:
        self._start = self._sample()

    def see(self, record: dict[str, Any]) -> None:
        if record.get(self.metrics[0], 0) > 0:
            state, lr = self.state, record.get(self.metrics[1], self._peak_lr)
            state |= {"pushed": state["pushed"] + 1, "top_lr": max(state["top_lr"], lr)}
            state["due"] += lr >= min(self._peak_lr / 2, 1e-8)  # early in a warm-up, steps may be too small for fp32

    def judge(self, step: int, finished: bool = False) -> None:
        if self._moved and not finished:
            return
        pushed = self.state["pushed"]
        self._moved = bool(pushed) and distributed.any_rank(bool(((self._sample() - self._start).abs() > _MOVED).any()))
        require(
            pushed or not finished,
            f"Step {step}: the gradient was zero in every step, so no token was trained and no model was written. "
            "Likely causes: in GRPO, every group's rewards were equal or every completion was masked; otherwise, the "
            "loss ignores the policy. Look at rollouts.jsonl, then try more steps, easier prompts, "
            "a larger --group-size or --max-new-tokens, or a reward with partial credit.",
        )
        require(
            self._moved or (self.state["due"] < _STEPS_TO_MOVE and not finished),
            f"Step {step}: the weights have not changed in {pushed} steps with a gradient. Likely causes: the "
            f"learning rate (at most {self.state['top_lr']:.3g}) or "
            "--max-grad-norm is too small for fp32, or a fork does not step the optimizer. Raise --lr.",
        )
        if finished:
            dtype, now = self._model.dtype, self._sample()
            overflows = distributed.any_rank(not now.square().sum().isfinite())  # norms would turn such values into 0
            require(
                not overflows and gives_finite_outputs(self._model),
                f"Step {step}: after the last update the model overflows, so it was not written. The likely cause is "
                "that training diverged. Lower --lr.",
            )
            changed, total = distributed.sum_over_ranks(
                torch.tensor([(now.to(dtype) != self._start.to(dtype)).sum(), len(now)])
            )
            if changed < 0.01 * total:
                warn(
                    f"The weights moved so little that only {changed / total:.2%} of them differ once rounded for the "
                    "export. Train longer, raise --lr, or use --precision fp32."
                )

    def _sample(self) -> Tensor:
        shards = [distributed.local(p).flatten() for p in self._model.parameters() if p.requires_grad]
        return torch.cat([shard[:: len(shard) // _SAMPLED | 1] for shard in shards]).cpu()


class StallWatch:
    """Stops after `limit` steps in a row with the metric `flat` at 1, or `truncated`. It warns a fifth of the way.

    Groups are also flat once every sample earns the best `reward`, and that is success. A limit of 0 never stops.
    """

    def __init__(self, limit: int, *, flat: str | None, truncated: str, reward: str) -> None:
        self._limit, self._flat, self._reward = limit, flat, reward
        self.metrics = [flat, truncated] if flat else [truncated]
        # "rewards" has the lowest, the highest and the last.
        self.state: dict[str, Any] = {"streaks": dict.fromkeys(self.metrics, 0), "rewards": [], "varied": not flat}

    def see(self, record: dict[str, Any]) -> None:
        state = self.state
        state["streaks"] = {name: (count + 1) * (record.get(name) == 1) for name, count in state["streaks"].items()}
        state["varied"] = state["varied"] or record.get(self._flat or "", 1) < 1
        if (last := record.get(self._reward)) is not None:
            state["rewards"] = [min([last, *state["rewards"]]), max([last, *state["rewards"]]), last]

    def judge(self, step: int, finished: bool = False) -> None:
        require(
            self.state["varied"] or not finished,
            f"Step {step}: in the whole run, {_FLAT}. A KL term or weight decay may have moved the weights, but no "
            "token was trained by a reward, so no model was written.",
        )
        rewards = self.state["rewards"]
        solved = rewards and rewards[0] < rewards[1] == rewards[2]
        for name, streak in self.state["streaks"].items():
            if finished or not self._limit or (name == self._flat and solved):
                continue
            message = f"Step {step}: for {streak} steps, {_FLAT if name == self._flat else _CUT_OFF}"
            _judge_streak(message, streak, self._limit)


class NoEpisodesWatch:
    """Stops after `limit` steps in a row that lose every episode: to a grader that is down, or to --drop-gap-above."""

    metrics = ()

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.state: dict[str, Any] = {"streaks": dict.fromkeys(_LOST, 0), "has_rewards": False}

    def see(self, record: dict[str, Any]) -> None:
        names = "unscored", "failed", "truncated", "out_of_turns", "dropped"
        unscored, failed, truncated, out_of_turns, dropped = (record.get(f"train/{name}", 0) for name in names)
        self.state["has_rewards"] |= unscored < 1  # a fork may need none
        has_errors = unscored > 0 or failed > truncated + out_of_turns  # limits alone are the policy's to learn
        has_no_verdict = self.state["has_rewards"] and has_errors and math.isclose(unscored + failed, 1)
        for name, is_lost in (("verdicts", has_no_verdict), ("dropped", dropped == 1)):
            self.state["streaks"][name] = self.state["streaks"][name] + 1 if is_lost else 0

    def judge(self, step: int, finished: bool = False) -> None:
        for name, streak in self.state["streaks"].items() if self._limit and not finished else ():
            _judge_streak(f"Step {step}: for {streak} steps, {_LOST[name]}", streak, self._limit)


def _judge_streak(message: str, streak: int, limit: int) -> None:
    if streak >= limit:
        raise StopTogether(f"{message}. A larger --max-stalled-steps lets it go on.")
    if streak == max(1, limit // 5):
        warn(f"{message}. The run stops if this lasts for {limit} steps (--max-stalled-steps).")


class SamplerGapWatch:
    """Stops once the sampler's log-probs are further than `limit` from the trainer's, on average. 0 never stops."""

    metrics = ("train/staleness",)

    def __init__(self, limit: float) -> None:
        self._limit, self._gap, self._lag = limit, 0.0, 0
        self.state: dict[str, Any] = {}

    def see(self, record: dict[str, Any]) -> None:
        self._gap, self._lag = record.get("train/sampler_gap", 0.0), record["train/staleness"]

    def judge(self, step: int, finished: bool = False) -> None:
        lag = self._lag
        require(
            not self._limit or self._gap <= self._limit * (1 + lag),
            f"Step {step}: the sampler's and the trainer's log-probs differ by {self._gap:.3g} nats a token, above "
            f"--max-sampler-gap {self._limit}{f' for each of 1 + {lag} steps of lag' if lag else ''}, so the samples "
            "are not from the policy being trained. Likely causes: bf16 rounding in a sensitive model, or a fork that "
            "does not refresh the sampler. Try --precision fp32"
            f"{', or a lower --lr or --max-staleness' if lag else ''}.",
        )
