"""Lays a model out over the ranks, before the script's `fully_shard` calls."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from common import distributed
from common.messages import require

if TYPE_CHECKING:  # model.py imports this package
    from common.model.model import Model


def sizes(model: "Model", shard_size: int | None) -> tuple[list[int], list[int]]:
    """The values that --expert-parallel can have, and those that --context-parallel can have."""
    return _expert_parallel_sizes(model, shard_size), _context_parallel_sizes(model)


def _expert_parallel_sizes(model: "Model", shard_size: int | None) -> list[int]:
    if not model.experts:
        return [1]
    expert_counts = [layer.count for layer in model.experts]
    return _common_divisors(shard_size or distributed.world(), *expert_counts)


def _context_parallel_sizes(model: "Model") -> list[int]:
    if model.why_padded:
        return [1]
    recurrent_heads = [layer.num_v_heads for layer in model.recurrent]
    return _common_divisors(distributed.world(), model.config.num_attention_heads, *recurrent_heads)


def _common_divisors(*numbers: int) -> list[int]:
    greatest = math.gcd(*numbers)
    return [divisor for divisor in range(1, greatest + 1) if greatest % divisor == 0]


def split(model: "Model", shard_size: int | None, expert_parallel: int, context_parallel: int) -> DeviceMesh | None:
    """Divide the experts among `expert_parallel` ranks, and each pack among `context_parallel` neighbouring ranks.

    `shard_size` is the number of ranks that hold one replica of the model between them. None stands for all ranks.
    Returns the mesh of the ranks that hold the same experts, or None if the experts are not divided.
    """
    _check_expert_parallel(model, shard_size, expert_parallel)
    _check_context_parallel(model, context_parallel)
    model.shard_count = shard_size or distributed.world()
    if context_parallel > 1:
        mesh = distributed.mesh_of(packs=distributed.world() // context_parallel, context=context_parallel)
        model.context_parallel_group = mesh.get_group("context")
    if expert_parallel == 1:
        return None
    return _split_experts(model, model.shard_count, expert_parallel)


def _check_expert_parallel(model: "Model", shard_size: int | None, size: int) -> None:
    if model.experts:
        ranks = f"--shard-size {shard_size}" if shard_size else f"the {distributed.world()} rank(s)"
        reason = f"it must divide {ranks} and the {model.experts[0].count} experts"
    else:
        reason = "it has no fused experts"
    _require_size(model, "--expert-parallel", size, _expert_parallel_sizes(model, shard_size), reason)


def _check_context_parallel(model: "Model", size: int) -> None:
    reason = model.why_padded or f"it must divide the {distributed.world()} rank(s) and the heads of every layer"
    _require_size(model, "--context-parallel", size, _context_parallel_sizes(model), reason)


def _require_size(model: "Model", flag: str, size: int, allowed: list[int], reason: str) -> None:
    choices = ", ".join(map(str, allowed))
    require(size in allowed, f"{flag} {size} cannot split {model.source.name}: {reason}. Choose from: {choices}.")


def _split_experts(model: "Model", shard_size: int, expert_parallel: int) -> DeviceMesh:
    """Give each rank its share of the experts. Returns the mesh over which FSDP shards that share further."""
    fsdp_sizes = {}  # the sizes of the mesh dimensions that FSDP uses, by name
    if shard_size < distributed.world():
        fsdp_sizes["replicate"] = distributed.world() // shard_size
    fsdp_sizes["shard"] = shard_size // expert_parallel
    mesh = distributed.mesh_of(**fsdp_sizes, experts=expert_parallel)

    for layer in model.experts:
        layer.group = mesh.get_group("experts")
        for module in layer.module.modules():
            for name, whole in module.named_parameters(recurse=False):
                share = whole.new_empty(len(whole) // expert_parallel, *whole.shape[1:])
                sharded = DTensor.from_local(share, mesh["experts"], [Shard(0)])
                module.register_parameter(name, nn.Parameter(sharded, whole.requires_grad))
    return mesh[tuple(fsdp_sizes)]  # the mesh without its "experts" dimension


def left_whole(model: "Model", cpu_offload: bool) -> set[nn.Parameter]:
    """FSDP's `ignored_params`. On one rank, these are the frozen weights, which gathering would merely copy."""
    if distributed.world() == 1 and not cpu_offload:
        as_computed = model.dtype, torch.uint8  # a weight that a fork has frozen may still be fp32, for FSDP to cast
        return {weight for weight in model.parameters() if not weight.requires_grad and weight.dtype in as_computed}
    require(
        not model.quantize or torch.__version__ >= "2.12",
        f"In torch {torch.__version__}, FSDP cannot shard or offload quantised weights. Upgrade to 2.12 or later.",
    )
    return set()


def even_cut(model: "Model", mesh: DeviceMesh) -> Callable[[nn.Parameter], Shard]:
    """A `shard_placement_fn` that shards experts along the first dimension whose size is a multiple of the ranks.

    By default FSDP shards dimension 0, which counts the experts, and pads every rank to a whole number of experts.
    FSDP can shard another dimension only if the ranks divide it evenly.
    """
    expert_parameters = {parameter for layer in model.experts for parameter in layer.module.parameters()}
    shard_ranks = mesh.size(mesh.ndim - 1)  # an earlier dimension of the mesh, if any, replicates

    def placement(parameter: nn.Parameter) -> Shard:
        if parameter in expert_parameters:
            for dim, size in enumerate(distributed.local(parameter).shape):
                if size % shard_ranks == 0:
                    return Shard(dim)
        return Shard(0)

    return placement
