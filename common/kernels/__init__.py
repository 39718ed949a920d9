"""Fused operations. `twins.py` specifies each in plain torch. `gpu.py` has the same in Triton, and `cpu/` in C."""

import functools
import importlib.util
from types import ModuleType

import torch

from common.kernels import cpu, flash, twins
from common.kernels.cpu import native
from common.messages import warn


def attention_kernels(device: torch.device) -> list[flash.Kernel]:
    """Best first. Each call takes the first that serves it."""
    if device.type != "cuda":
        return [cpu.FLASH, flash.PLAIN]
    generation = torch.cuda.get_device_capability(device)[0]
    if generation < 8:
        return [flash.PLAIN]
    versions = (3, 4, 2) if generation == 9 else (4, 2) if generation > 9 else (2,)  # Hopper, Blackwell, Ampere
    return [*(flash.FLASH_ATTN[n] for n in versions if flash.installed(n)), flash.TORCH_FLASH, flash.PLAIN]


@functools.cache
def fastest(device: torch.device, dtype: torch.dtype) -> ModuleType:
    """The module whose functions run best on `device`."""
    if device.type != "cuda":
        return cpu if native.library(dtype) else twins
    if torch.cuda.get_device_capability(device) < (8, 0):
        return twins
    if not importlib.util.find_spec("triton"):
        warn("triton is not installed, so the fused kernels are off.")
        return twins
    from common.kernels import gpu

    return gpu
