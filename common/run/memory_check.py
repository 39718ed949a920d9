"""Runs the costliest pack beside the optimizers' state before step 1, so that a run that starts can finish."""

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from common import distributed, memory
from common.data import Data, Order
from common.kernels.cpu.skipping import SkipMatmuls
from common.messages import require
from common.model import Divergence, Model, Pack, Teacher
from common.records import Workload


def longest_prompt(data: Data, work: Workload, max_length: int) -> int:
    """That a sampler can be given, in tokens."""
    if work.any_context:
        return max_length - work.new_tokens
    return int(max(rows.lengths.max(initial=0) for rows in (data.train, data.eval)))


def sampler_prompt_tokens(data: Data, work: Workload, max_length: int) -> int:
    """What a sampler needs beside `work.new_tokens`: room for the longest prompt, and for an evaluation's budget."""
    tokens = longest_prompt(data, work, max_length)
    if work.any_context or not work.eval_new_tokens or not len(data.eval):
        return tokens
    longest = int(data.eval.lengths.max()) + work.eval_new_tokens
    require(
        longest <= max_length,
        f"With --eval-max-new-tokens, the longest evaluation row needs {longest:,} tokens, and --max-length allows "
        f"{max_length:,}. Raise that, or lower the other.",
    )
    return max(tokens, longest - work.new_tokens)


def costliest_pack(model: Model, data: Data, order: Order, work: Workload) -> Pack:
    """A made-up pack that needs as much memory as any in the run."""
    if work.samples:
        prompt = longest_prompt(data, work, model.max_length)
        lengths, model.longest_sample = np.array(work.sampled_lengths(prompt)), prompt + work.new_tokens
        return model.costliest_pack(lengths, work.rows, split=True, trees=work.any_context)
    if work.every_turn:
        return model.costliest_pack(data.train.bounds(work.rows), work.rows, split=True, trees=True)
    return model.costliest_pack(data.train.lengths[order.used_rows()], work.rows)


def check_memory(model: Model, optimizers: Sequence[Optimizer], pack: Pack, teacher: Teacher | None) -> None:
    """It changes no weight."""
    with memory.phase("the memory check"), ExitStack() as stack:
        if distributed.device().type == "cpu":
            stack.enter_context(SkipMatmuls())
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # or a fork's compiled blocks would not skip
        allocate_state(*optimizers)
        (teacher.compare(pack, Divergence(0.5, 0.5, 0.5), 1.0).total if teacher else model(pack).sum()).backward()
    model.zero_grad(set_to_none=False)


def allocate_state(*optimizers: Optimizer) -> None:
    """Create the gradients and the optimizers' state now, all zero. They would otherwise appear after step 1."""
    for optimizer in optimizers:
        groups, rates = optimizer.param_groups, [group["lr"] for group in optimizer.param_groups]
        trained = [parameter for group in groups for parameter in group["params"] if parameter.requires_grad]
        for parameter in trained:
            parameter.grad = torch.zeros_like(parameter)
        for group in groups:
            group["lr"] = 0 * group["lr"]
        optimizer.step()  # which leaves the weights alone
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
        for value in (value for parameter in trained for value in optimizer.state.get(parameter, {}).values()):
            if isinstance(value, Tensor):
                distributed.local(value).zero_()  # the step count too, or Adam's bias correction would start at 2
