"""Gathers many sharded tensors into whole copies, with one collective for each bucket of them."""

import math
from collections.abc import Iterable
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor

from common import distributed

_BUCKET_BYTES = 2**27  # of whole tensors. A tensor that is larger gets a bucket to itself

Copy = tuple[Tensor, Tensor]  # a whole and contiguous target, and the source that is to fill it


def gather_into(copies: Iterable[Copy]) -> None:
    """Fill each target, which may have another dtype or device than its source. Every rank must call this."""
    by_kind: dict[tuple[dist.ProcessGroup, torch.dtype], list[Copy]] = {}
    for target, source in copies:
        cuts = distributed.cuts(source)
        if not cuts or distributed.world() == 1:
            target.copy_(distributed.local(source))
        elif [tensor_dim for _, tensor_dim in cuts] == [0]:  # FSDP's usual cut, by rows
            ((mesh_axis, _),) = cuts
            group = source.device_mesh.get_group(mesh_axis)  # type: ignore[attr-defined]
            by_kind.setdefault((group, target.dtype), []).append((target, source))
        else:  # experts, which are few and large
            target.copy_(source.to(target.device, target.dtype).full_tensor())  # type: ignore[attr-defined]
    for (group, _), alike in by_kind.items():
        for bucket in _buckets(alike):
            _gather_bucket(bucket, group)


def _buckets(copies: list[Copy]) -> list[list[Copy]]:
    buckets: list[list[Copy]] = []
    bucket_bytes = 0
    for target, source in copies:
        if not buckets or bucket_bytes + target.nbytes > _BUCKET_BYTES:
            buckets.append([])
            bucket_bytes = 0
        buckets[-1].append((target, source))
        bucket_bytes += target.nbytes
    return buckets


def _gather_bucket(bucket: list[Copy], group: dist.ProcessGroup) -> None:
    """Each rank's shards are laid end to end, each padded to the size of the first rank's."""
    ranks = group.size()
    targets = [target for target, _ in bucket]
    padded_sizes = [math.ceil(len(target) / ranks) * math.prod(target.shape[1:]) for target in targets]
    shards = targets[0].new_empty(sum(padded_sizes))
    for (_, source), start in zip(bucket, [0, *accumulate(padded_sizes)], strict=False):
        shard = distributed.local(source).view(-1)
        shards[start : start + len(shard)].copy_(shard)

    gathered = shards.new_empty(ranks, len(shards))
    dist.all_gather(list(gathered), shards, group)
    for target, by_rank in zip(targets, gathered.split(padded_sizes, 1), strict=True):
        if by_rank.numel() == target.numel():
            target.view(ranks, -1).copy_(by_rank)
        else:  # the ranks do not divide the rows, so the last shards end in padding
            target.view(-1).copy_(by_rank.flatten()[: target.numel()])
