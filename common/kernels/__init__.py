"""Fused operations. `reference.py` specifies each in plain torch. `gpu.py` has the same in Triton, and `cpu/` in C."""

import functools
import importlib.util
from types import ModuleType

import torch

from common.kernels import cpu, flash, reference
from common.kernels.cpu import native
from common.messages import warn


def attention_kernels(device: torch.device) -> list[flash.Kernel]:
    """Returns the attention kernels for `device`, best first. Each call takes the first kernel that serves it."""
    if device.type != "cuda":
        return [cpu.FLASH, flash.PLAIN]
    generation = torch.cuda.get_device_capability(device)[0]
    if generation < 8:
        return [flash.PLAIN]
    packaged = [flash.FLASH_ATTN[version] for version in _flash_attn_versions(generation) if flash.installed(version)]
    return [*packaged, flash.TORCH_FLASH, flash.PLAIN]


def _flash_attn_versions(generation: int) -> tuple[int, ...]:
    """Returns the versions of flash-attn that run on GPUs of this compute capability, best first."""
    if generation == 8:  # Ampere
        return (2,)
    if generation == 9:  # Hopper
        return (3, 4, 2)
    return (4, 2)  # Blackwell


@functools.cache
def fastest(device: torch.device, dtype: torch.dtype) -> ModuleType:
    """Returns the module of kernels that run best on `device`."""
    if device.type != "cuda":
        return cpu if native.library(dtype) else reference
    if torch.cuda.get_device_capability(device) < (8, 0):
        return reference
    if not importlib.util.find_spec("triton"):
        warn("triton is not installed, so the fused kernels are off.")
        return reference
    from common.kernels import gpu

    return gpu
