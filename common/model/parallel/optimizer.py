"""AdamW on each rank's shards. Through DTensor's dispatch, a step would keep a GPU waiting."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from common import distributed
from common.distributed import machine
from common.messages import require
from common.private import of_torch


class AdamW(torch.optim.AdamW):
    """torch's fused AdamW, called on the shards. Its state is sharded as torch's is, so checkpoints are alike."""

    _state_device: str | None = None  # None stands for the parameter's

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            self._step_parameters(parameters, group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if set_to_none:
            super().zero_grad(set_to_none)
            return
        for group in self.param_groups:
            of_torch.zero_each(distributed.gradient_shards(group["params"]))

    def _step_parameters(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        weights = [distributed.local(parameter) for parameter in parameters]
        states = [self._state_of(parameter) for parameter in parameters]
        _update(weights, distributed.gradient_shards(parameters), states, group)

    def _state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        """The parameter's state, which its first step creates."""
        state = self.state[parameter]
        if not state:
            device = self._state_device or parameter.device
            state["step"] = torch.zeros((), device=device)
            state["exp_avg"] = torch.zeros_like(parameter, device=device)
            state["exp_avg_sq"] = torch.zeros_like(parameter, device=device)
        return state


class HostAdamW(AdamW):
    """For --optimizer-offload. One shard at a time comes to the host with its gradient, is updated, and goes back."""

    _state_device = "cpu"

    def _step_parameters(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        is_cuda = distributed.device().type == "cuda"
        if is_cuda:
            machine.share_out_cores()
        for parameter, grad_shard in zip(parameters, distributed.gradient_shards(parameters), strict=True):
            shard = distributed.local(parameter)
            # A non-blocking copy lands in pinned memory, which torch reuses for the next copy.
            weight = shard.to("cpu", non_blocking=True)
            grad = grad_shard.to("cpu", non_blocking=True)
            if is_cuda:
                torch.cuda.current_stream().synchronize()
            _update([weight], [grad], [self._state_of(parameter)], group)
            shard.copy_(weight, non_blocking=True)


def _update(weights: list[Tensor], grads: list[Tensor], states: list[dict[str, Tensor]], group: dict[str, Any]) -> None:
    """One AdamW step in place, with the hyperparameters of the parameters' `group`."""

    def shards_of(name: str) -> list[Tensor]:
        return [distributed.local(state[name]) for state in states]

    require(not group["amsgrad"], "The optimizers of common/ have no amsgrad. Use torch.optim.AdamW.")
    beta1, beta2 = group["betas"]
    adamw(
        params=weights,
        grads=grads,
        exp_avgs=shards_of("exp_avg"),
        exp_avg_sqs=shards_of("exp_avg_sq"),
        max_exp_avg_sqs=[],
        state_steps=[state["step"] for state in states],
        fused=True,
        amsgrad=False,
        beta1=beta1,
        beta2=beta2,
        lr=group["lr"],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        maximize=group["maximize"],
    )
