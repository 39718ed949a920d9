"""The bytes that one rank sends in a step. This is arithmetic: nothing is run or timed."""

import math
from collections import Counter
from typing import Any

import numpy as np

from common import distributed
from common.model import Model
from common.model.parallel.accumulation import gathered_size
from common.records import Workload


def traffic(policy: Model, lengths: np.ndarray, work: Workload, recomputes: bool) -> Counter[str]:
    """The bytes by cause, for a sharded `policy` whose tokens are routed evenly to any experts.

    "held weights" is what "weights" falls to if the weights stay gathered through the step.
    """
    step_tokens = lengths.sum(1).mean() * work.rows
    step_packs = min(work.step_samples, step_tokens / (policy.pack_tokens * policy.ranks_per_pack))
    packs = math.ceil(step_packs * policy.ranks_per_pack / distributed.world())  # on this rank
    tokens = step_tokens / distributed.world()  # on this rank
    passes = 3 if recomputes else 2  # forward, backward and any recomputation
    itemsize = policy.dtype.itemsize

    sent = _parameter_traffic(policy, packs)
    for experts in policy.experts:
        if experts.group:
            routed_width = getattr(policy.config, "num_experts_per_tok", 1) * policy.config.hidden_size
            sent["to experts"] += passes * 2 * itemsize * tokens * routed_width * (1 - 1 / experts.group.size())
    if policy.ranks_per_pack > 1:
        sent["between slices"] += (
            passes * itemsize * tokens * _exchanged_width(policy) * (1 - 1 / policy.ranks_per_pack)
        )
    return sent


def _parameter_traffic(policy: Model, packs: int) -> Counter[str]:
    """FSDP's traffic. Each pack gathers the blocks twice and the root once, and reduces the gradients in fp32.

    The last pack also reduces them between replicas.
    """
    split_experts = [experts.module for experts in policy.experts if experts.group]
    in_split_experts = {parameter for module in split_experts for parameter in module.parameters()}
    in_blocks = {parameter for block in policy.blocks for parameter in block.parameters()}
    sent = Counter[str]({"weights": 0, "held weights": 0, "gradients": 0, "between copies": 0})
    parameter: Any
    for parameter in policy.parameters():
        if not hasattr(parameter, "device_mesh"):  # on one rank, a frozen weight is not sharded
            continue
        mesh = parameter.device_mesh
        itemsize = gathered_size(policy, parameter) // parameter.numel()
        mesh_sizes = dict(zip(mesh.mesh_dim_names or ("shard",), mesh.shape, strict=True))
        shards = mesh_sizes["shard"]
        replicas = mesh_sizes.get("replicate", 1)
        expert_ranks = mesh_sizes["experts"] if parameter in in_split_experts else 1
        shard_elements = parameter.numel() // expert_ranks / shards
        gathers = 2 if parameter in in_blocks else 1
        sent["weights"] += packs * gathers * itemsize * shard_elements * (shards - 1)
        sent["held weights"] += itemsize * shard_elements * (shards - 1)
        if parameter.requires_grad:
            sent["gradients"] += 4 * shard_elements * packs * (shards - 1)
            sent["between copies"] += 4 * shard_elements * 2 * (replicas - 1) / replicas
    return sent


def _exchanged_width(policy: Model) -> int:
    """The values of one token that context parallelism exchanges in a pass, over all layers."""
    config = policy.config
    heads = config.num_attention_heads
    key_heads = max(policy.ranks_per_pack, getattr(config, "num_key_value_heads", None) or heads)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    attention_layers = config.num_hidden_layers - len(policy.recurrent)
    attention = attention_layers * 2 * (heads + key_heads) * head_dim
    return attention + sum(2 * (layer.key_dim + layer.value_dim) for layer in policy.recurrent)
