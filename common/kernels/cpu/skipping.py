"""A pass that takes its memory and skips most of its arithmetic, which on a CPU would cost seconds."""

from typing import Any

import torch

from common.private.of_torch import FUSED_ADAMW, TorchDispatchMode, is_in_dispatch_mode


class SkipMatmuls(TorchDispatchMode):
    """A mode in which every matmul gives zeros, and AdamW allocates its state without changing it."""

    def __torch_dispatch__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operator = function.overloadpacket
        if operator is FUSED_ADAMW:
            return None
        if operator is torch.ops.aten.addmm_:
            return args[0].zero_()
        if operator not in (torch.ops.aten.mm, torch.ops.aten.addmm):
            return function(*args, **kwargs)
        if "out" in kwargs:
            return kwargs["out"].zero_()
        a, b = args[-2:]
        return a.new_zeros(len(a), b.shape[1])


def is_skipping() -> bool:
    """Whether `SkipMatmuls` is on. It cannot see the matmuls inside a C kernel, so that kernel's caller must ask."""
    return is_in_dispatch_mode(SkipMatmuls)
