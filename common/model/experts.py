"""Fused experts that are split over ranks, or adapted by LoRA. transformers' own code still runs each rank's share."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from common.model.exchange import trade


def find(model: nn.Module) -> dict[nn.Module, list[nn.Module]]:
    """Each module whose weights are stacked by expert, with its router."""
    found = {}
    for parent in model.modules():
        for module in parent.children():
            shapes, count = [p.shape for p in module.parameters(recurse=False)], getattr(module, "num_experts", 0)
            if any(len(shape) == 3 for shape in shapes) and all(shape[0] == count for shape in shapes):
                found[module] = [getattr(parent, name) for name in ("gate", "router") if hasattr(parent, name)]
    return found


@torch.compiler.disable
def _forward(module: Any, *given: Tensor, **named: Tensor) -> Tensor:
    return module.stand_in(*given, **named)


class Experts:
    """Takes the place of such a module's forward.

    With a `group`, each token goes to the ranks that hold its experts, and its results come back. `balanced` deals the
    tokens out in turn, for a made-up pack, whose equal tokens would all choose the same experts.
    """

    def __init__(self, module: Any) -> None:
        self.module, self._own, self.count = module, module.forward, module.num_experts
        self.group: Any = None
        self.balanced, self.scale = False, 0.0  # the adapters' scale is 0 while they are off
        vars(module).update(forward=MethodType(_forward, module), stand_in=self)

    def add_adapters(self, rank: int, scale: float) -> None:
        """For each expert's matrix, B @ A as in peft, which adds it to the weights before they are used."""
        matrices = {name: p for name, p in self.module.named_parameters(recurse=False) if p.dim() == 3}
        sides = {
            name: p.shape[1:][:: -1 if self.is_transposed else 1] for name, p in matrices.items()
        }  # outputs, inputs
        first = {name: torch.empty(self.count, rank, inputs, device="meta") for name, (_, inputs) in sides.items()}
        second = {name: torch.empty(self.count, outputs, rank, device="meta") for name, (outputs, _) in sides.items()}
        self.module.lora_A, self.module.lora_B = (nn.ParameterDict(list(side.items())) for side in (first, second))
        self.scale = scale

    @property
    def is_transposed(self) -> bool:
        return getattr(self.module, "is_transposed", False)

    def adapted(self, weights: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
        return torch.baddbmm(weights, *((a.mT, b.mT) if self.is_transposed else (b, a)), alpha=scale)

    def __call__(self, hidden: Tensor, *choice: Tensor, **named: Tensor) -> Tensor:
        if not (self.group or self.scale):
            return self._own(hidden, *choice, **named)
        module = self.module
        local: dict[str, Any] = {name: self._local(p) for name, p in module.named_parameters(recurse=False)}
        for name in module.lora_A if self.scale else ():
            factors = self._local(module.lora_A[name]), self._local(module.lora_B[name])
            local[name] = self.adapted(local[name], *factors, self.scale)
        vars(module).update(local, num_experts=len(next(iter(local.values()))))  # these hide the module's own
        try:
            return (self._dispatch if self.group else self._own)(hidden, *choice, *named.values())
        finally:
            module.num_experts = self.count
            for name in local:
                del vars(module)[name]

    def _local(self, parameter: Tensor) -> Tensor:
        if not isinstance(parameter, DTensor):
            return parameter
        local = parameter.to_local()
        if local.requires_grad:  # FSDP averages over the ranks that hold these experts, and all ranks' tokens come here
            local.register_hook(lambda grad: grad / self.group.size())
        return local

    def _dispatch(self, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        ranks, each, chosen = self.group.size(), self.count // self.group.size(), index.flatten()
        if self.balanced:
            chosen = torch.arange(len(chosen), device=chosen.device) % self.count
        order = chosen.argsort(stable=True)
        counts = chosen.new_zeros(self.count).index_add_(0, chosen, torch.ones_like(chosen))
        arriving = trade(counts, self.group)  # (ranks * each,)
        if self.balanced:  # which sweeps.fit, whose tensors have no values, needs worked out
            sent = [
                sum(len(range(at, len(chosen), self.count)) for at in range(n * each, (n + 1) * each))
                for n in range(ranks)
            ]
            received = [sent[self.group.rank()]] * ranks
        else:
            sent, received = torch.stack([counts, arriving]).view(2, ranks, each).sum(-1).tolist()
        rows = trade(hidden.index_select(0, order // index.shape[1]), self.group, sent, received)

        # A spare row for each expert: a rank may get no token, and some kernels mishandle an expert without one.
        experts = torch.arange(each, device=chosen.device)
        owners = torch.cat([experts.repeat(ranks).repeat_interleave(arriving, output_size=len(rows)), experts])
        rows = torch.cat([rows, rows.new_zeros(each, rows.shape[1])])
        results = self._own(rows, owners[:, None], weights.new_ones(len(rows), 1))[:-each]
        results = trade(results, self.group, received, sent).index_select(0, order.argsort())
        return (results.view(*index.shape, -1) * weights[..., None]).sum(1).to(hidden.dtype)
