"""Fused experts that are split over ranks, or adapted by LoRA. transformers' code still runs each rank's share."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from common.model.parallel.collectives import all_to_all


def find(model: nn.Module) -> dict[nn.Module, list[nn.Module]]:
    """Maps each module whose weights are stacked by expert to a list of its siblings named `gate` or `router`."""
    routers = {}
    for parent in model.modules():
        for module in parent.children():
            if _is_stacked_by_expert(module):
                routers[module] = [getattr(parent, name) for name in ("gate", "router") if hasattr(parent, name)]
    return routers


def _is_stacked_by_expert(module: nn.Module) -> bool:
    shapes = [parameter.shape for parameter in module.parameters(recurse=False)]
    count = getattr(module, "num_experts", 0)
    return any(len(shape) == 3 for shape in shapes) and all(shape[0] == count for shape in shapes)


@torch.compiler.disable
def _forward(module: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
    return module.experts_wrapper(*args, **kwargs)


class Experts:
    """Takes the place of the forward of a module that `find` found.

    `group` is the ranks that the experts are split over, if they are. Each token then goes to the ranks that hold its
    experts, and its results come back. `balanced` ignores the router and assigns experts round-robin. It is for a
    made-up pack, whose identical tokens would all go to the same experts.
    """

    def __init__(self, module: Any) -> None:
        self.module = module
        self.count = module.num_experts
        self.group: Any = None
        self.balanced = False
        self.scale = 0.0  # LoRA's scale. It is 0 if there are no adapters, or while they are off
        self._original_forward = module.forward
        module.forward = MethodType(_forward, module)
        module.experts_wrapper = self

    @property
    def is_transposed(self) -> bool:
        """Whether the module's matrices are (experts, inputs, outputs), and not (experts, outputs, inputs)."""
        return getattr(self.module, "is_transposed", False)

    def add_adapters(self, rank: int, scale: float) -> None:
        """Gives each expert's matrix the factors A and B. As in peft, B @ A is added to the weights before use."""
        a_factors = []  # ParameterDict keeps the order of a list, and would sort a dict
        b_factors = []
        for name, parameter in self.module.named_parameters(recurse=False):
            if parameter.dim() != 3:
                continue
            if self.is_transposed:
                _, inputs, outputs = parameter.shape
            else:
                _, outputs, inputs = parameter.shape
            a_factors.append((name, torch.empty(self.count, rank, inputs, device="meta")))
            b_factors.append((name, torch.empty(self.count, outputs, rank, device="meta")))
        self.module.lora_A = nn.ParameterDict(a_factors)
        self.module.lora_B = nn.ParameterDict(b_factors)
        self.scale = scale

    def adapted(self, weights: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
        """Returns weights + scale * B @ A for each expert."""
        if self.is_transposed:
            return torch.baddbmm(weights, a.mT, b.mT, alpha=scale)
        return torch.baddbmm(weights, b, a, alpha=scale)

    def __call__(self, hidden: Tensor, *routing: Tensor, **named_routing: Tensor) -> Tensor:
        if not self.group and not self.scale:  # neither split nor adapted
            return self._original_forward(hidden, *routing, **named_routing)
        forward = self._dispatch if self.group else self._original_forward
        with self._using(self._local_weights()):
            return forward(hidden, *routing, *named_routing.values())

    def _local_weights(self) -> dict[str, Tensor]:
        """Returns the weights of this rank's experts by name, with any adapters added."""
        module = self.module
        weights = {name: self._local(parameter) for name, parameter in module.named_parameters(recurse=False)}
        if self.scale:
            for name in module.lora_A:
                a, b = self._local(module.lora_A[name]), self._local(module.lora_B[name])
                weights[name] = self.adapted(weights[name], a, b, self.scale)
        return weights

    def _local(self, parameter: Tensor) -> Tensor:
        if not isinstance(parameter, DTensor):
            return parameter
        local = parameter.to_local()
        if local.requires_grad:
            # The gradient is a sum over the tokens of the whole group, but FSDP averages only over the ranks that hold
            # these same experts. Dividing makes it a mean over all ranks, like every other gradient.
            local.register_hook(lambda grad: grad / self.group.size())
        return local

    @contextmanager
    def _using(self, weights: dict[str, Tensor]) -> Iterator[None]:
        """Inside the block, the module has only the experts in `weights`, which hide its parameters."""
        self.module.num_experts = len(next(iter(weights.values())))
        for name, tensor in weights.items():
            object.__setattr__(self.module, name, tensor)  # nn.Module's setattr would insist on a Parameter
        try:
            yield
        finally:
            self.module.num_experts = self.count
            for name in weights:
                object.__delattr__(self.module, name)

    def _dispatch(self, hidden: Tensor, top_experts: Tensor, router_weights: Tensor) -> Tensor:
        """Runs each token of `hidden` (T, D) through its `top_experts` (T, K), and mixes by `router_weights` (T, K).

        A row is one token's copy for one of its K experts. Rows travel to the expert's rank, and their results return.
        """
        ranks = self.group.size()
        top_k = top_experts.shape[1]
        expert_of_row = top_experts.flatten()
        device = expert_of_row.device
        if self.balanced:
            expert_of_row = torch.arange(len(expert_of_row), device=device) % self.count
        send_order = expert_of_row.argsort(stable=True)  # sorting the rows by expert also sorts them by rank

        # Both counts of rows are a flattened (ranks, experts on one rank). The sent counts go by the receiving rank
        # and its experts, and the received counts by the sending rank and this rank's experts.
        sent_per_expert = expert_of_row.new_zeros(self.count)
        sent_per_expert.index_add_(0, expert_of_row, torch.ones_like(expert_of_row))
        received_per_expert = all_to_all(sent_per_expert, self.group)
        if self.balanced:
            sent_per_rank, received_per_rank = self._balanced_split_sizes(len(expert_of_row))
        else:
            sent_per_rank, received_per_rank = self._sum_per_rank(sent_per_expert, received_per_expert)
        rows = all_to_all(hidden.index_select(0, send_order // top_k), self.group, sent_per_rank, received_per_rank)

        # The rows arrive sorted by sender, and each sender's rows are sorted by expert.
        local_experts = torch.arange(self._local_count, device=device)
        local_expert_of_row = local_experts.repeat(ranks).repeat_interleave(received_per_expert, output_size=len(rows))

        # Each expert gets a spare row: a rank may get no token, and some kernels mishandle an expert without one.
        spare_rows = len(local_experts)
        local_expert_of_row = torch.cat([local_expert_of_row, local_experts])
        rows = torch.cat([rows, rows.new_zeros(spare_rows, rows.shape[1])])

        # Every row has the weight 1 here. The router's weights are applied below, back on the token's own rank.
        results = self._original_forward(rows, local_expert_of_row[:, None], router_weights.new_ones(len(rows), 1))
        results = results[:-spare_rows]

        # The results go back, and the inverse of `send_order` puts them in the order of the tokens.
        sizes_going_back = received_per_rank, sent_per_rank
        results = all_to_all(results, self.group, *sizes_going_back).index_select(0, send_order.argsort())
        results = results.view(*top_experts.shape, -1)  # (T, K, D)
        return (results * router_weights[..., None]).sum(1).to(hidden.dtype)

    @property
    def _local_count(self) -> int:
        """The number of experts on each rank."""
        return self.count // self.group.size()

    def _sum_per_rank(self, sent_per_expert: Tensor, received_per_expert: Tensor) -> list[list[int]]:
        """Returns both counts summed over each rank's experts. They are stacked to wait for the device only once."""
        counts = torch.stack([sent_per_expert, received_per_expert])
        return counts.view(2, self.group.size(), self._local_count).sum(-1).tolist()

    def _balanced_split_sizes(self, row_count: int) -> tuple[list[int], list[int]]:
        """Returns how many rows go to each rank and come from each, if all ranks assign `row_count` rows round-robin.

        The sizes are worked out on the host, because sweeps.fit runs the model on fake tensors, which hold no values.
        """
        ranks = self.group.size()
        local_count = self._local_count
        sent_per_expert = [len(range(expert, row_count, self.count)) for expert in range(self.count)]
        sent_per_rank = [sum(sent_per_expert[rank * local_count : (rank + 1) * local_count]) for rank in range(ranks)]
        received_from_each = sent_per_rank[self.group.rank()]  # every rank sends the same amounts
        return sent_per_rank, [received_from_each] * ranks
