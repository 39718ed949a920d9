"""Runs the costliest pack beside the optimizers' state before step 1, so that a run that starts can finish."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor
from torch.optim import Optimizer

from common import distributed, memory
from common.data import Data, Order
from common.kernels.cpu.skipping import SkipMatmuls
from common.messages import require
from common.model import Divergence, Model, Pack, Teacher
from common.model.packs.sizing import Demand
from common.records import Workload
from common.run.checkpoint import trained_parameters


def longest_prompt(data: Data, work: Workload, max_length: int) -> int:
    """The most tokens in a prompt that the sampler can be given."""
    if work.any_context:  # the user's code writes the prompts, so only --max-length bounds them
        return max_length - work.new_tokens
    return int(max(rows.lengths.max(initial=0) for rows in (data.train, data.eval)))


def sampler_prompt_tokens(data: Data, work: Workload, max_length: int) -> int:
    """The tokens that the sampler must hold for one sequence beyond `work.new_tokens`.

    That is the longest prompt, or more if an evaluation's prompt and --eval-max-new-tokens need more.
    """
    prompt_tokens = longest_prompt(data, work, max_length)
    if work.any_context or not work.eval_new_tokens or not len(data.eval):
        return prompt_tokens
    eval_row_tokens = int(data.eval.lengths.max()) + work.eval_new_tokens
    require(
        eval_row_tokens <= max_length,
        f"With --eval-max-new-tokens, the longest evaluation row needs {eval_row_tokens:,} tokens, and --max-length "
        f"allows {max_length:,}. Raise that, or lower the other.",
    )
    return max(prompt_tokens, eval_row_tokens - work.new_tokens)


def costliest_pack(model: Model, data: Data, order: Order, work: Workload) -> Pack:
    """Size the model's packs for this data, and make up one that needs as much memory as any in the run."""
    if work.samples:
        demand = Demand.of_sampled(data.train, longest_prompt(data, work, model.max_length), work)
    else:
        demand = Demand.of_stored(data.train, work)
    model.size_packs(demand)
    lengths = demand.lengths
    if not demand.split:  # groups stay whole, so these are real rows' lengths. A short run may not reach them all
        lengths = lengths[order.used_rows()]
    return model.costliest_pack(lengths, work.rows, demand.split)


def check_memory(
    model: Model, optimizers: Sequence[Optimizer], pack: Pack, teacher: Teacher | None, critic: Model | None
) -> None:
    """Run `pack` forward and backward with the optimizers' state in memory. No weight changes."""
    with memory.phase("the memory check"), ExitStack() as stack:
        if distributed.device().type == "cpu":
            # Only the allocations matter, so matmuls are skipped. A compiled block would run them all the same.
            stack.enter_context(SkipMatmuls())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        allocate_state(*optimizers)
        _encode_largest_image(model)
        if teacher:
            _encode_largest_image(teacher.model)
            jensen_shannon = Divergence(0.5, 0.5, 0.5)  # has both KL terms
            teacher.compare(pack, jensen_shannon, 1.0).total.backward()
        else:
            model(pack).sum().backward()
        if critic:
            critic_pack = Pack(pack.pieces, critic.route.layout, distributed.device(), is_made_up=True)
            critic(critic_pack, per_token=True).sum().backward()
    # The gradients stay allocated, as they will be in training.
    model.zero_grad(set_to_none=False)
    if critic:
        critic.zero_grad(set_to_none=False)


def _encode_largest_image(model: Model) -> None:
    """The tower runs before a pack's layers do, and keeps no activations. So its peak does not add to theirs."""
    if model.vision and model.source.largest_image:
        model.vision.tower.encode(model.source.largest_image)


def allocate_state(*optimizers: Optimizer) -> None:
    """Create the gradients and the optimizers' state now, all zero. They would otherwise appear after step 1."""
    for optimizer in optimizers:
        parameters = trained_parameters(optimizer)
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)
        _step_without_moving(optimizer)
        for parameter in parameters:
            for value in optimizer.state.get(parameter, {}).values():
                if isinstance(value, Tensor):
                    distributed.local(value).zero_()  # the step count too, or Adam's bias correction would start at 2


def _step_without_moving(optimizer: Optimizer) -> None:
    """Take a step at a learning rate of 0, which leaves the weights alone."""
    groups = optimizer.param_groups
    rates = [group["lr"] for group in groups]
    for group in groups:
        group["lr"] = 0 * group["lr"]  # a rate that is a tensor stays one
    optimizer.step()
    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = rate
