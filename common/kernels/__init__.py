"""Fused operations. `twins.py` specifies each in plain torch, and `gpu.py` has the same functions in Triton."""

import functools
import importlib.util
from types import ModuleType

import torch

from common.kernels import twins
from common.messages import warn


@functools.cache
def fastest(device: torch.device) -> ModuleType:
    """The module whose functions run best on `device`."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return twins
    if not importlib.util.find_spec("triton"):
        warn("triton is not installed, so the fused kernels are off.")
        return twins
    from common.kernels import gpu

    return gpu
