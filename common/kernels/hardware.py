"""What a model must do differently on each kind of device, behind functions that serve them all."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from common.kernels import cpu, flash
from common.kernels.cpu import native, widening

PACK_TOKENS = {"cpu": 1280, "cuda": 8192}
"""The usual tokens in a pack, by type of device. A small model on a GPU gets more."""

FusedForwards = dict[nn.Module, tuple[str, Callable[..., Any]]]
"""For each module that has one: the name of its kernel, and the forward that uses the kernel."""


class Identity(NamedTuple):
    """What decides how a device rounds, beside the versions of the libraries."""

    processor: str
    threads: int | None = None
    kernel_build: str | None = None  # the fingerprint of kernels that were compiled on this machine


def identity(device: torch.device, dtype: torch.dtype) -> Identity:
    if device.type == "cuda":
        return Identity(torch.cuda.get_device_name())
    kernel_build = getattr(native.library(dtype), "fingerprint", None)
    return Identity(torch.backends.cpu.get_cpu_capability(), torch.get_num_threads(), kernel_build)


def multiplies_bf16(device: torch.device) -> bool:
    """Whether the device has instructions for bf16 matmuls."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability() >= (8, 0)
    return widening.cpu_multiplies_bf16()


@contextmanager
def compiling_in_background(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Build what the device needs compiled while the block runs. A CPU needs its allocator and its kernels."""
    if device.type != "cpu":
        yield
        return
    with ThreadPoolExecutor(1) as background:
        allocator = background.submit(native.keep_freed_pages)
        library = background.submit(native.library, dtype)
        yield
    allocator.result()
    library.result()


def replacement_linears(model: nn.Module, device: torch.device, dtype: torch.dtype) -> FusedForwards | None:
    """A forward for each linear layer, on a device where torch's own matmul is slow in `dtype`. Otherwise None."""
    return widening.find_linears(model) if widening.helps(device, dtype) else None


def without_fused_attention(attention_kernels: list[flash.Kernel]) -> list[flash.Kernel]:
    """The attention kernels that remain when fused kernels are off. Our C attention counts as a fused kernel."""
    return [kernel for kernel in attention_kernels if kernel.name != cpu.FLASH.name]
