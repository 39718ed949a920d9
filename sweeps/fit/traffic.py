"""The bytes that one rank sends in a step. This is arithmetic: nothing is run or timed."""

import math
from collections import Counter
from typing import Any

import numpy as np

from common import distributed
from common.model import Model
from common.records import Workload


def traffic(policy: Model, lengths: np.ndarray, work: Workload, recomputes: bool) -> Counter[str]:
    """For a sharded `policy`, with routing that is even. "held weights" is what "weights" falls to if none is let go.

    Otherwise each pack gathers the blocks twice and the root once. It reduces gradients, the last also between copies.
    """
    size, config, passes = policy.dtype.itemsize, policy.config, 2 + recomputes
    rows = lengths.sum(1).mean() * work.rows  # tokens in a step
    packs = math.ceil(
        min(work.step_samples, rows / (policy.pack_tokens * policy.sharing)) * policy.sharing / distributed.world()
    )
    tokens, sent = rows / distributed.world(), Counter[str]()
    stacked = {parameter for experts in policy.experts if experts.group for parameter in experts.module.parameters()}
    in_blocks = {parameter for block in policy.blocks for parameter in block.parameters()}
    parameter: Any
    for parameter in policy.parameters():
        sizes = dict(zip(parameter.device_mesh.mesh_dim_names or ("shard",), parameter.device_mesh.shape, strict=True))
        shards, copies = sizes["shard"], sizes.get("replicate", 1)
        own = parameter.numel() // (sizes["experts"] if parameter in stacked else 1) / shards
        sent["weights"] += packs * (1 + (parameter in in_blocks)) * size * own * (shards - 1)
        sent["held weights"] += size * own * (shards - 1)
        sent["gradients"] += 4 * own * packs * (shards - 1) * parameter.requires_grad
        sent["between copies"] += 4 * own * 2 * (copies - 1) / copies * parameter.requires_grad
    for experts in (experts for experts in policy.experts if experts.group):
        chosen = getattr(config, "num_experts_per_tok", 1) * config.hidden_size
        sent["to experts"] += passes * 2 * size * tokens * chosen * (1 - 1 / experts.group.size())
    if (ranks := policy.sharing) > 1:
        heads = config.num_attention_heads
        key_heads = max(ranks, getattr(config, "num_key_value_heads", None) or heads)
        width = 2 * (heads + key_heads) * (getattr(config, "head_dim", None) or config.hidden_size // heads)
        width *= config.num_hidden_layers - len(policy.recurrent)
        width += sum(2 * (layer.key_dim + layer.value_dim) for layer in policy.recurrent)
        sent["between slices"] += passes * size * tokens * width * (1 - 1 / ranks)
    return sent
