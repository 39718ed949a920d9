"""Checks that stop a run which is not really training. They judge values that all ranks share, so all stop together."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from common import distributed
from common.data import Rows
from common.messages import Stop, require, warn
from common.selfcheck import gives_finite_outputs

History = list[dict[str, Any]]

_STEPS_TO_MOVE = 10
_SAMPLED = 2048
_MOVED = 1e-15  # a weight that is exactly zero can take any step, however useless


def check_schedule(rates: Sequence[float], warmup_steps: int) -> None:
    """`rates` holds the learning rate of every step."""
    require(rates, "The run would have zero steps. Raise --max-steps or --epochs.")
    require(
        any(rate > 0 for rate in rates),
        f"The learning rate would be 0 in all {len(rates)} steps, so nothing would train. Raise --lr.",
    )
    if warmup_steps > len(rates):
        warn(
            f"The warm-up ({warmup_steps} steps) is longer than the run ({len(rates)}), so the learning rate reaches "
            f"only {max(rates):.3g}. Lower --warmup-steps if that is not what you want."
        )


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
        "model (a sigmoid loss must start at ln 2). Likely causes: a change to the script made the forward pass random "
        "or different between the two, or the reference cache is damaged. Undo that change, or delete the `reference` "
        "folder under PLAINTUNE_CACHE.",
    )


class WeightWatch:
    """Remembers a sample of the trainable weights. Make it before restoring a checkpoint."""

    def __init__(self, model: Any, peak_lr: float) -> None:
        self._model, self._peak_lr = model, peak_lr
        self._start, self._moved = self._sample(), False

    def check(self, history: History, finished: bool = False) -> None:
        """Call after logging each step, and once more with `finished` before the export."""
        if self._moved and not finished:
            return
        pushed = [record for record in history if record.get("train/grad_norm", 0) > 0]
        self._moved = bool(pushed) and distributed.any_rank(bool(((self._sample() - self._start).abs() > _MOVED).any()))
        # Early in a long warm-up, steps may rightly be too small for fp32.
        due = [record for record in pushed if record.get("train/lr", self._peak_lr) >= min(self._peak_lr / 2, 1e-8)]
        step = history[-1]["step"]
        require(
            pushed or not finished,
            f"Step {step}: the gradient was zero in every step, so no token was trained and no model was written. "
            "Likely causes: in GRPO, every group's rewards were equal or every completion was masked; otherwise, the "
            "loss ignores the policy. Look at rollouts.jsonl, then try more steps, easier prompts, "
            "a larger --group-size or --max-new-tokens, or a reward with partial credit.",
        )
        require(
            self._moved or (len(due) < _STEPS_TO_MOVE and not finished),
            f"Step {step}: the weights have not changed in {len(pushed)} steps with a gradient. Likely causes: the "
            f"learning rate (at most {max((record.get('train/lr', 0) for record in pushed), default=0):.3g}) or "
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


def check_rollouts(history: History, max_stalled: int, max_gap: float) -> None:
    """GRPO: call after logging each step. Warns a fifth of the way to `max_stalled` steps. 0 turns either check off."""
    now = history[-1]
    gap = now.get("train/sampler_gap", 0)
    require(
        not max_gap or gap <= max_gap,
        f"Step {now['step']}: the sampler's and the trainer's log-probs differ by {gap:.3g} nats a token, above "
        f"--max-sampler-gap {max_gap}, so the samples are not from the policy being trained. Likely causes: bf16 "
        "rounding in a sensitive model, or a fork that does not refresh the sampler. Try --precision fp32.",
    )
    trouble = {
        "train/flat_groups": "every group has had equal rewards, so nothing is learnt. Likely causes: the task is too "
        "hard, or the reward never fires. Read rollouts.jsonl, then try easier prompts, a larger --group-size or "
        "--refill-rounds",
        "train/truncated": "every completion has been cut off. Likely causes: --max-new-tokens is too low, "
        "or the model never ends its turn. Read rollouts.jsonl, then raise --max-new-tokens or check --chat-template",
    }
    for key, description in trouble.items() if max_stalled else ():
        streak = next((count for count, record in enumerate(reversed(history)) if record.get(key) != 1), len(history))
        if key == "train/flat_groups" and streak and _has_solved_the_task(history):
            continue
        message = f"Step {now['step']}: for {streak} steps, {description}"
        require(
            streak < max_stalled, f"{message}. With a larger --max-stalled-steps, it resumes from its last checkpoint."
        )
        if streak == max(1, max_stalled // 5):
            warn(f"{message}. The run stops if this lasts for {max_stalled} steps (--max-stalled-steps).")


def _has_solved_the_task(history: History) -> bool:
    """Groups are also flat once every sample earns the best reward. That is success."""
    rewards = [record["train/reward"] for record in history if "train/reward" in record]
    return bool(rewards) and rewards[-1] >= max(rewards) > min(rewards)
