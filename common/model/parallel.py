"""Lays a model out over the ranks, before the script's `fully_shard` calls."""

import math
from collections.abc import Callable

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from common import distributed
from common.messages import require
from common.model.model import Model


def sizes(model: Model, shard_size: int | None) -> tuple[list[int], list[int]]:
    """The values that --expert-parallel and --context-parallel can have."""
    heads = [model.config.num_attention_heads, *(layer.num_v_heads for layer in model.recurrent)]
    experts = math.gcd(shard_size or distributed.world(), *(each.count for each in model.experts))
    context = 1 if model.why_padded else math.gcd(distributed.world(), *heads)
    first, second = (
        [n for n in range(1, top + 1) if top % n == 0] for top in (experts if model.experts else 1, context)
    )
    return first, second


def split(model: Model, shard_size: int | None, expert_parallel: int, context_parallel: int) -> DeviceMesh | None:
    """Leave each rank its own experts, and have neighbouring ranks share each pack.

    Returns the mesh of the ranks that hold the same experts, if those are split.
    """
    world, name = distributed.world(), model.source.name
    for_experts, for_context = sizes(model, shard_size)
    ranks = f"--shard-size {shard_size}" if shard_size else f"the {world} rank(s)"
    why = (
        f"it must divide {ranks} and the {model.experts[0].count} experts"
        if model.experts
        else "it has no fused experts"
    )
    require(
        expert_parallel in for_experts,
        f"--expert-parallel {expert_parallel} cannot split {name}: {why}. Choose from: {str(for_experts)[1:-1]}.",
    )
    why = model.why_padded or f"it must divide the {world} rank(s) and the heads of every layer"
    require(
        context_parallel in for_context,
        f"--context-parallel {context_parallel} cannot split {name}: {why}. Choose from: {str(for_context)[1:-1]}.",
    )
    if context_parallel > 1:
        mesh = distributed.mesh_of(packs=world // context_parallel, context=context_parallel)
        model.context = mesh.get_group("context")
    if expert_parallel == 1:
        return None
    size = shard_size or world
    outer = ({"replicate": world // size} if size < world else {}) | {"shard": size // expert_parallel}
    mesh = distributed.mesh_of(**outer, experts=expert_parallel)
    for experts in model.experts:
        experts.group = mesh.get_group("experts")
        for module in experts.module.modules():
            for key, whole in module.named_parameters(recurse=False):
                own = whole.new_empty(len(whole) // expert_parallel, *whole.shape[1:])
                placed = DTensor.from_local(own, mesh["experts"], [Shard(0)])
                module.register_parameter(key, nn.Parameter(placed, whole.requires_grad))
    return mesh[tuple(outer)]


def even_cut(model: Model, mesh: DeviceMesh) -> Callable[[nn.Parameter], Shard]:
    """A `shard_placement_fn`. FSDP would cut between experts, and pad every rank to a whole number of them.

    So experts are cut along their first dimension that the ranks divide. FSDP cuts no other unevenly.
    """
    stacked, ranks = {p for experts in model.experts for p in experts.module.parameters()}, mesh.size(mesh.ndim - 1)

    def cut(parameter: nn.Parameter) -> Shard:
        shape = distributed.local(parameter).shape if parameter in stacked else ()
        return Shard(next((dim for dim, size in enumerate(shape) if size % ranks == 0), 0))

    return cut
