"""What FSDP need not repeat for each pack of one update: gathering, crossing nodes, and waiting for the host."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from common import distributed, memory
from common.messages import require
from common.model.packs.packing import Pack
from common.private import of_torch


def gathered_bytes(model: Any) -> int:
    """The bytes of weights that one rank holds if every block stays gathered. Experts stay divided among ranks."""
    ranks_sharing: dict[Tensor, int] = {}  # for each parameter of experts: the ranks that it is divided among
    for layer in model.experts:
        if layer.group:
            ranks_sharing |= dict.fromkeys(layer.module.parameters(), layer.group.size())
    sharded = [parameter for parameter in model.parameters() if isinstance(parameter, DTensor)]
    return sum(gathered_size(model, parameter) // ranks_sharing.get(parameter, 1) for parameter in sharded)


def gathered_size(model: Any, parameter: Tensor) -> int:
    """In bytes. FSDP gathers floats in the compute precision, and the codes of quantised weights as they are."""
    return parameter.numel() * (model.dtype if parameter.is_floating_point() else parameter.dtype).itemsize


def reshard(model: Any) -> None:
    """Free all gathered weights.

    A script that sets `reshard_after_forward=False` leaves weights gathered if no backward pass follows a forward pass.
    """
    for module in model.sharded_modules:
        module.reshard()


@contextmanager
def frozen_weights(model: Any) -> Iterator[None]:
    """Inside, no weight may change. With `model.keeps_gathered`, each weight is gathered only once.

    Without `keeps_gathered`, only the root module's weights stay gathered, from a forward pass to its backward pass.
    They do not raise peak memory, since the backward pass needs them first anyway.
    """
    kept_modules = model.sharded_modules if model.keeps_gathered else _sharded_root(model)
    memory.now.keeps_gathered = model.keeps_gathered
    try:
        with of_torch.keeping_reshard_settings(kept_modules):
            for module in kept_modules:
                module.set_reshard_after_forward(False, recurse=False)
                if model.keeps_gathered:
                    module.set_reshard_after_backward(False, recurse=False)
            yield
    finally:
        reshard(model)
    # Not in `finally`: an error must leave this flag as it was, because the out-of-memory message reads it.
    memory.now.keeps_gathered = False


@contextmanager
def head_stays_gathered(model: Any) -> Iterator[None]:
    """A forward pass in this block leaves the head and the embeddings gathered until the model's next one."""
    root = _sharded_root(model)
    with of_torch.keeping_reshard_settings(root):
        for module in root:
            module.set_reshard_after_forward(False, recurse=False)
        yield


def _sharded_root(model: Any) -> list[Any]:
    """`[model]` if FSDP manages the model, and otherwise an empty list."""
    return [module for module in model.sharded_modules if module is model]


def accumulating(model: Any, packs: Iterator[Pack], count: int) -> Iterator[Pack]:
    """Yield this rank's `count` packs. Only after the loop are the gradients whole, and may the weights change."""
    # Scripts zero their gradients without freeing them, so each parameter that trains has one.
    trained = [parameter for parameter in model.sharded_parameters if parameter.grad is not None]
    if not torch.is_grad_enabled():
        trained = []
    if trained and model.offloaded:
        packs = _adding_on_the_host(model, trained, packs)
    elif trained and count > 1 and _is_replicated(trained[0]):
        packs = _crossing_nodes_once(model, trained, packs, count)
    with frozen_weights(model), _refuse_steps(trained, "inside"):
        yield from packs


def _is_replicated(parameter: nn.Parameter) -> bool:
    """Whether the parameter's mesh has a dimension of replicas, whose gradients must be all-reduced."""
    return any(placement.is_replicate() for placement in getattr(parameter, "placements", ()))


def _refuse_steps(trained: list[nn.Parameter], when: str) -> RemovableHandle:
    """From now on, stop the run if an optimizer steps any `trained` parameter. `when` goes into the error's message.

    Used in a `with`, the returned handle lifts the ban at the end of the block. Otherwise the ban is for good.
    """

    def check(optimizer: Optimizer, *_: Any) -> None:
        stepped = (parameter for group in optimizer.param_groups for parameter in group["params"])
        require(
            set(trained).isdisjoint(stepped),
            f"An optimizer took a step {when} a loop over `packs(..., accumulate=True)`. Leave `accumulate` out.",
        )

    return register_optimizer_step_pre_hook(check)


def _crossing_nodes_once(model: Any, trained: list[nn.Parameter], packs: Iterator[Pack], count: int) -> Iterator[Pack]:
    """Yield the packs, and all-reduce the gradients between replicas only in the last pack's backward pass.

    Until then, FSDP sums each node's gradients in buffers of its own.
    """
    _free_gradients_if_zero(trained)  # to make room for those buffers
    last_pack_index = count - 1
    pack_index = 0  # the loop below advances it, and the hooks read it
    packs_with_backward: set[int] = set()

    def watch_for_backward(module: nn.Module, inputs: Any, output: Any) -> None:
        outputs = output if isinstance(output, tuple) else [output]
        for tensor in outputs:
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(lambda _: packs_with_backward.add(pack_index))

    try:
        with model.register_forward_hook(watch_for_backward):
            for pack_index, pack in enumerate(packs):
                model.set_requires_all_reduce(pack_index == last_pack_index)
                yield pack
    finally:
        model.set_requires_all_reduce(True)
        if packs_with_backward and last_pack_index not in packs_with_backward:
            # The gradients are still in FSDP's buffers, so a step would miss them.
            _refuse_steps(trained, "without the backward pass of the last pack in")
    for parameter in trained:
        if parameter.grad is None:  # it was freed above, and no backward pass has replaced it
            parameter.grad = torch.zeros_like(parameter)


def _free_gradients_if_zero(trained: list[nn.Parameter]) -> None:
    if torch.nn.utils.get_total_norm(distributed.gradient_shards(trained)) == 0:
        for parameter in trained:
            parameter.grad = None


def _adding_on_the_host(model: Any, trained: list[nn.Parameter], packs: Iterator[Pack]) -> Iterator[Pack]:
    """Yield the packs, while a thread adds each pack's offloaded gradients to their totals.

    If a parameter already has a gradient, FSDP waits for the new one to reach the host, in order to add the two. So
    every `.grad` is set to None before each pack, and the totals are put back at the end.
    """
    totals: list[Any] = [parameter.grad for parameter in trained]
    additions: list[Future[None]] = []

    def hand_gradients_to_adder() -> None:
        # On the first call each `.grad` is still the total itself, which must not be added to itself.
        pairs = [
            (total, parameter.grad)
            for total, parameter in zip(totals, trained, strict=True)
            if parameter.grad is not None and parameter.grad is not total
        ]
        additions.append(adder.submit(_add_and_free, pairs))
        for parameter in trained:
            parameter.grad = None

    def wait_for_adder(*_: Any) -> None:
        additions[-1].result()

    # Each forward pass ends by waiting for the adder, so the host holds the totals and at most one pack's gradients.
    with ThreadPoolExecutor(1) as adder, model.register_forward_hook(wait_for_adder):
        try:
            for pack in packs:
                hand_gradients_to_adder()
                yield pack
        finally:
            hand_gradients_to_adder()
            for total, parameter in zip(totals, trained, strict=True):
                parameter.grad = total
    wait_for_adder()  # raises the last addition's error, if it had one


def _add_and_free(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Add each gradient to its total. The list is emptied on the way, which frees each gradient once it is added."""
    while pairs:
        total, grad = pairs.pop()
        distributed.local(total).add_(distributed.local(grad))
