"""What torch has no public name for."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensor as FakeTensor
from torch._subclasses import FakeTensorMode as FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves

FUSED_ADAMW = torch.ops.aten._fused_adamw_
CHECKPOINT_CLASSES = (  # that the index of a checkpoint names, beside public ones
    "torch.distributed.checkpoint.metadata._MEM_FORMAT_ENCODING",
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    "torch.serialization._get_layout",
)


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def set_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    if dist.get_backend(group) != "fake":
        dist.distributed_c10d._set_pg_timeout(timeout, group)


def has_bf16_instructions() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def is_grouped_mm(function: Any) -> bool:
    return function is torch._grouped_mm


def flash_attention_forward(*arguments: Any, **named: Any) -> Any:
    return torch.ops.aten._flash_attention_forward(*arguments, **named)


def flash_attention_backward(*arguments: Any, **named: Any) -> Any:
    return torch.ops.aten._flash_attention_backward(*arguments, **named)


def children(module: torch.nn.Module) -> dict[str, Any]:
    """The live table, in which any callable may stand in for a child."""
    return module._modules


@contextmanager
def keeping_reshard_settings(modules: Sequence[Any]) -> Iterator[None]:
    """FSDP lets one set when its modules reshard, but not ask. This puts back what the block changes."""
    groups: list[Any] = []
    for state in (module._get_fsdp_state() for module in modules):
        own = getattr(state, "_fsdp_param_groups", None)  # torch 2.11 has one at most
        groups += filter(None, [state._fsdp_param_group]) if own is None else own
    settings = [(group.post_forward_mesh_info, group.reshard_after_backward) for group in groups]
    try:
        yield
    finally:
        for group, setting in zip(groups, settings, strict=True):
            group.post_forward_mesh_info, group.reshard_after_backward = setting


def fsdp_memory_tracker() -> Any:
    from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker

    return FSDPMemTracker


def fake_store() -> dist.Store:
    """Importing it also registers the "fake" backend."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    return FakeStore()
