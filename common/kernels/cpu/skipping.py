"""A pass that takes its memory and skips most of its arithmetic, which on a CPU would cost seconds."""

from typing import Any

import torch

from common.private.of_torch import FUSED_ADAMW, TorchDispatchMode


class SkipMatmuls(TorchDispatchMode):
    """Inside, every matmul gives zeros, and AdamW makes its state without changing it."""

    def __torch_dispatch__(self, function: Any, types: Any, given: tuple[Any, ...] = (), named: Any = None) -> Any:
        if function.overloadpacket is FUSED_ADAMW:
            return None
        if function.overloadpacket is torch.ops.aten.addmm_:
            return given[0].zero_()
        if function.overloadpacket not in (torch.ops.aten.mm, torch.ops.aten.addmm):
            return function(*given, **named or {})
        a, b = given[-2:]
        return named["out"].zero_() if "out" in (named or {}) else a.new_zeros(len(a), b.shape[1])
