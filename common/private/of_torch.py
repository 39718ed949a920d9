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
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves as tree_leaves

FUSED_ADAMW = torch.ops.aten._fused_adamw_
# The private names that a checkpoint's index refers to.
CHECKPOINT_CLASSES = (
    "torch.distributed.checkpoint.metadata._MEM_FORMAT_ENCODING",
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    "torch.serialization._get_layout",
)


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def set_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    if dist.get_backend(group) != "fake":
        dist.distributed_c10d._set_pg_timeout(timeout, group)


def is_in_dispatch_mode(kind: type[TorchDispatchMode]) -> bool:
    return any(isinstance(mode, kind) for mode in _get_current_dispatch_mode_stack())


def has_bf16_instructions() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def is_grouped_mm(function: Any) -> bool:
    return function is torch._grouped_mm


def flash_attention_forward(*args: Any, **kwargs: Any) -> Any:
    return torch.ops.aten._flash_attention_forward(*args, **kwargs)


def flash_attention_backward(*args: Any, **kwargs: Any) -> Any:
    return torch.ops.aten._flash_attention_backward(*args, **kwargs)


def shard_of(tensor: Any) -> torch.Tensor:
    """A DTensor's own shard. `to_local` takes many times as long, since it prepares for autograd."""
    return tensor._local_tensor


def multiply_each(tensors: list[torch.Tensor], factor: float) -> None:
    if tensors:
        torch._foreach_mul_(tensors, factor)


def zero_each(tensors: list[torch.Tensor]) -> None:
    if tensors:
        torch._foreach_zero_(tensors)


def children(module: torch.nn.Module) -> dict[str, Any]:
    """The module's live table of children, in which any callable may stand in for a child."""
    return module._modules


@contextmanager
def keeping_reshard_settings(modules: Sequence[Any]) -> Iterator[None]:
    """Restore the modules' resharding settings after the block. FSDP has setters for those, but no getters."""
    groups = [group for module in modules for group in _fsdp_param_groups(module)]
    settings = [(group.post_forward_mesh_info, group.reshard_after_backward) for group in groups]
    try:
        yield
    finally:
        for group, setting in zip(groups, settings, strict=True):
            group.post_forward_mesh_info, group.reshard_after_backward = setting


def _fsdp_param_groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    if groups is not None:
        return groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # torch 2.11 has one at most


def fsdp_memory_tracker() -> Any:
    from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker

    return FSDPMemTracker


def fake_store() -> dist.Store:
    """A store for the "fake" backend, which this function's import also registers."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    return FakeStore()
