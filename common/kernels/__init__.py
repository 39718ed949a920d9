"""Fused operations. `twins.py` specifies each in plain torch. `gpu.py` has the same in Triton, and `cpu.py` in C."""

import functools
import importlib.util
from types import ModuleType

import torch

from common import native
from common.kernels import cpu, twins
from common.messages import warn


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
