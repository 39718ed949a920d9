"""--optimizer-offload: AdamW whose state and update are on the host. Weights and gradients stay on the device."""

from typing import Any

import torch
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
            settings = {name: group[name] for name in ("lr", "weight_decay", "eps", "maximize")}
            settings["beta1"], settings["beta2"] = group["betas"]
            for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
                if not (state := self.state[parameter]):
                    state["step"] = torch.zeros(())
                    state["exp_avg"], state["exp_avg_sq"] = (
                        torch.zeros_like(parameter, device="cpu") for _ in range(2)
                    )
                shard = distributed.local(parameter)
                # Without waiting, a copy lands in pinned memory, which torch keeps for the next.
                weight, grad = (
                    each.to("cpu", non_blocking=True) for each in (shard, distributed.local(parameter.grad))
                )
                if is_cuda:
                    torch.cuda.current_stream().synchronize()
                mean, square = (distributed.local(state[name]) for name in ("exp_avg", "exp_avg_sq"))
                adamw([weight], [grad], [mean], [square], [], [state["step"]], fused=True, amsgrad=False, **settings)
                shard.copy_(weight, non_blocking=True)
