"""Checks that stop a run which is not really training. They judge values that all ranks share, so all stop together."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from common import distributed
from common.data import Rows
from common.flags import SamplingFlags
from common.messages import Stop, require, warn, warn_once
from common.model import Model
from common.model.parallel import parallel
from common.run.watches import EndingWatch, NoEpisodesWatch, SamplerGapWatch, StallWatch, Watch, WeightWatch

_ROWS_SHOWN = 8
_ROUNDING_IN_LOG_RATIOS = 1e-2


def for_rollouts(policy: Model, args: SamplingFlags, stop_on_flat_groups: bool) -> list[Watch]:
    """Watches for weights that do not move, groups that teach nothing, and a sampler that is not the policy."""
    flat_metric = "train/flat_groups" if stop_on_flat_groups else None
    return [
        WeightWatch(policy, args.lr),
        NoEpisodesWatch(args.max_stalled_steps),
        StallWatch(args.max_stalled_steps, flat=flat_metric, truncated="train/truncated", reward="train/task_reward"),
        EndingWatch(is_on=args.max_stalled_steps > 0),
        SamplerGapWatch(args.max_sampler_gap),
    ]


def for_distillation(student: Model, args: SamplingFlags) -> list[Watch]:
    """Watches for weights that do not move, a student that never stops, and a sampler that is not the student."""
    return [
        WeightWatch(student, args.lr),
        StallWatch(args.max_stalled_steps, flat=None, truncated="train/truncated", reward="train/task_reward"),
        EndingWatch(is_on=args.max_stalled_steps > 0),
        SamplerGapWatch(args.max_sampler_gap),
    ]


def check_schedule(rates: Sequence[float], warmup_steps: int) -> None:
    """Stop a run that could not train. `rates` holds the learning rate of every step."""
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
    """Warn if most ranks would have no rows, and so run filler packs only to join the collectives.

    `samples` is the most parts that a step's batch can be split into.
    """
    if not samples:
        return
    world = distributed.world()
    busy_ranks = samples * model.ranks_per_pack
    if 2 * busy_ranks >= world:
        return
    _, context_parallel_sizes = parallel.sizes(model, None)
    large_enough = [size for size in context_parallel_sizes if size * samples >= world]
    best_size = large_enough[0] if large_enough else context_parallel_sizes[-1]
    remedy = f", or pass --context-parallel {best_size}" if best_size > model.ranks_per_pack else ""
    warn(
        f"A step has work for {busy_ranks} of the {world} ranks, and the others run filler. Raise --batch-size{remedy}."
    )


def check_finite(
    step: int, model: nn.Module, grad_norm: float, losses: Tensor, data: Rows, rows: Sequence[int]
) -> None:
    """Stop before an update whose loss or gradient is not finite. `losses` has one value for each of `rows`.

    Call this before clipping, which would spread a NaN to all gradients.
    """
    bad_rows = [row for row, finite in zip(rows, losses.isfinite().tolist(), strict=True) if not finite]
    if not bad_rows and abs(grad_norm) < math.inf:
        return
    parameter = _first_non_finite_gradient(model)
    culprit = "loss" if bad_rows else "gradient"
    heading = "Rows with that loss" if bad_rows else "Rows in the batch"
    involved = list(dict.fromkeys(bad_rows or rows))
    listed = ", ".join(data.where(row) for row in involved[:_ROWS_SHOWN])
    if len(involved) > _ROWS_SHOWN:
        listed += ", ..."
    raise Stop(
        f"Step {step}: the {culprit} is non-finite (NaN or infinity), so the update was not applied.\n"
        f"  {heading} ({len(involved)}): {listed}\n"
        f"  First parameter with a non-finite gradient: {parameter or 'none'}\n"
        "Likely causes: the learning rate is too high, a loss weight is extreme, or bf16 overflowed. Lower --lr, "
        "look at those rows, or try --precision fp32."
    )


def _first_non_finite_gradient(model: nn.Module) -> str | None:
    """The name of the first parameter whose gradient is not finite on some rank. Every rank must call this."""
    gradients = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    is_non_finite = torch.tensor([int(not distributed.local(grad).norm().isfinite()) for grad in gradients.values()])
    for name, non_finite_ranks in zip(gradients, distributed.sum_over_ranks(is_non_finite), strict=True):
        if non_finite_ranks:
            return name.removeprefix("hf.")
    return None


def check_reference(step: int, log_ratios: Tensor) -> None:
    """Stop unless the log-ratios are zero in step 1. Call this when the reference is the policy's starting point."""
    largest = log_ratios.abs().max().item()
    require(
        step > 1 or largest <= _ROUNDING_IN_LOG_RATIOS,
        f"Step 1: the policy's log-probs differ from the reference's by up to {largest:.3g}, though they are the same "
        "model (a sigmoid loss must start at ln 2). The likely cause: a change to the script made the forward pass "
        "random or different between the two. Undo that change.",
    )
