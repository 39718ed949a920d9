"""What FSDP need not repeat for each pack of one update: gathering, crossing nodes, and waiting for the host."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from common import distributed, memory
from common.messages import require
from common.model.packing import Pack
from common.private import of_torch


def gathered_bytes(model: Any) -> int:
    """What one rank holds if it lets go of no block."""
    split = {p: each.group.size() for each in model.experts if each.group for p in each.module.parameters()}
    return model.dtype.itemsize * sum(p.numel() // split.get(p, 1) for p in model.parameters())


def reshard(model: Any) -> None:
    """After a forward pass without a backward pass, a fork's `reshard_after_forward=False` leaves weights whole."""
    for module in model.sharded_modules:
        module.reshard()


@contextmanager
def frozen_weights(model: Any) -> Iterator[None]:
    """Inside, no weight may change. With `model.keeps_gathered`, each is gathered only once.

    Without, the root's stay from a forward pass to its backward pass, which begins with them: that adds to no peak.
    """
    held = [module for module in model.sharded_modules if model.keeps_gathered or module is model]
    memory.now.keeps_gathered = model.keeps_gathered
    try:
        with of_torch.keeping_reshard_settings(held):
            for module in held:
                module.set_reshard_after_forward(False, recurse=False)
                if model.keeps_gathered:
                    module.set_reshard_after_backward(False, recurse=False)
            yield
    finally:
        reshard(model)
    memory.now.keeps_gathered = False  # an error leaves it in place, for its message


@contextmanager
def head_stays_gathered(model: Any) -> Iterator[None]:
    """After a forward pass inside, until the model's next one. The embeddings stay with it."""
    root = [module for module in model.sharded_modules if module is model]
    with of_torch.keeping_reshard_settings(root):
        for module in root:
            module.set_reshard_after_forward(False, recurse=False)
        yield


def accumulating(model: Any, packs: Iterator[Pack], count: int) -> Iterator[Pack]:
    """The `count` packs of this rank. The gradients are whole, and the weights may change, once the loop has ended."""
    trained: list[Any] = [p for p in model.sharded_parameters if p.grad is not None and torch.is_grad_enabled()]
    if trained and model.offloaded:
        packs = _adding_on_the_host(model, trained, packs)
    elif trained and count > 1 and any(how.is_replicate() for how in getattr(trained[0], "placements", ())):
        packs = _crossing_nodes_once(model, trained, packs, count)
    with frozen_weights(model), _refuse_steps(trained, "inside"):
        yield from packs


def _refuse_steps(trained: list[nn.Parameter], when: str) -> Any:
    def check(optimizer: Optimizer, *_: Any) -> None:
        require(
            set(trained).isdisjoint(p for group in optimizer.param_groups for p in group["params"]),
            f"An optimizer took a step {when} a loop over `packs(..., accumulate=True)`. Leave `accumulate` out.",
        )

    return register_optimizer_step_pre_hook(check)


def _crossing_nodes_once(model: Any, trained: list[nn.Parameter], packs: Iterator[Pack], count: int) -> Iterator[Pack]:
    """FSDP then sums each node's gradients in buffers of its own. Gradients that are still zero make room for those."""
    if not torch.nn.utils.get_total_norm([distributed.local(p.grad) for p in trained if p.grad is not None]):
        for parameter in trained:
            parameter.grad = None
    index, backed = 0, set[int]()

    def watch(module: nn.Module, inputs: Any, output: Any) -> None:
        for tensor in output if isinstance(output, tuple) else [output]:
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(lambda _: backed.add(index))

    try:
        with model.register_forward_hook(watch):
            for index, pack in enumerate(packs):
                model.set_requires_all_reduce(index == count - 1)
                yield pack
    finally:
        model.set_requires_all_reduce(True)
        if backed and count - 1 not in backed:  # they are still in those buffers
            _refuse_steps(trained, "without the backward pass of the last pack in")
    for parameter in (p for p in trained if p.grad is None):
        parameter.grad = torch.zeros_like(parameter)


def _adding_on_the_host(model: Any, trained: list[nn.Parameter], packs: Iterator[Pack]) -> Iterator[Pack]:
    """FSDP waits for each copy that it has to add to a gradient. So it finds none, and a thread adds them meanwhile."""
    totals: list[Any] = [parameter.grad for parameter in trained]
    adding: list[Future[None]] = []

    def add(pairs: list[tuple[Tensor, Tensor]]) -> None:
        while pairs:
            Tensor.add_(*map(distributed.local, pairs.pop()))

    def take() -> None:
        fresh = [(total, p.grad) for total, p in zip(totals, trained, strict=True) if p.grad is not None]
        adding.append(adder.submit(add, [(total, grad) for total, grad in fresh if grad is not total]))
        for parameter in trained:
            parameter.grad = None

    # The sums end before the next backward pass begins, so the host holds two sets of gradients at most.
    with ThreadPoolExecutor(1) as adder, model.register_forward_hook(lambda *_: adding[-1].result()):
        try:
            for pack in packs:
                take()
                yield pack
        finally:
            take()
            for total, parameter in zip(totals, trained, strict=True):
                parameter.grad = total
    adding[-1].result()
