"""--optimizer-offload: AdamW whose state and update are on the host. Weights and gradients stay on the device."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from common import distributed
from common.distributed import machine


class HostAdamW(torch.optim.AdamW):
    """One shard at a time comes to the host with its gradient, is updated there, and goes back."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        is_cuda = distributed.device().type == "cuda"
        if is_cuda:
            machine.share_out_cores()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self._state_of(parameter)
                shard = distributed.local(parameter)
                # A non-blocking copy lands in pinned memory, which torch reuses for the next copy.
                weight = shard.to("cpu", non_blocking=True)
                grad = distributed.local(parameter.grad).to("cpu", non_blocking=True)
                if is_cuda:
                    torch.cuda.current_stream().synchronize()
                _update(weight, grad, state, group)
                shard.copy_(weight, non_blocking=True)

    def _state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        """The parameter's state, which its first step creates on the host."""
        state = self.state[parameter]
        if not state:
            state["step"] = torch.zeros(())
            state["exp_avg"] = torch.zeros_like(parameter, device="cpu")
            state["exp_avg_sq"] = torch.zeros_like(parameter, device="cpu")
        return state


def _update(weight: Tensor, grad: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
    """One AdamW step on the host, in place, with the hyperparameters of the parameter's `group`."""
    beta1, beta2 = group["betas"]
    adamw(
        params=[weight],
        grads=[grad],
        exp_avgs=[distributed.local(state["exp_avg"])],
        exp_avg_sqs=[distributed.local(state["exp_avg_sq"])],
        max_exp_avg_sqs=[],
        state_steps=[state["step"]],
        fused=True,
        amsgrad=False,
        beta1=beta1,
        beta2=beta2,
        lr=group["lr"],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        maximize=group["maximize"],
    )
