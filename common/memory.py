"""Measures memory, and tracks what the run is doing, so that an out-of-memory error comes with advice."""

import gc
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from common import distributed
from common.messages import first_line

USABLE = 0.9  # the share of a device for tensors. The rest goes to the CUDA context, NCCL's buffers and fragmentation
ROOMY = 0.8  # the share of a device that may be filled for the sake of speed alone
_OUT_OF_MEMORY_TEXTS = ("can't allocate memory", "std::bad_alloc", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


@dataclass
class _Activity:
    """What the run is doing, for error messages."""

    phase: str = "start-up"
    pack: str = ""  # a description of the latest pack in this phase
    keeps_gathered: bool = False  # whether FSDP's weights stay gathered between packs


now = _Activity()


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Name what the block does, for the out-of-memory message."""
    outer = now.phase
    now.phase = name
    now.pack = ""
    yield
    now.phase = outer  # not in a `finally`, so that an error's message names this phase


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    """Turn the collector off. While transformers is imported, it would spend a second finding nothing."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _OUT_OF_MEMORY_TEXTS)


def _remedies() -> list[str]:
    """What may save memory in the current phase, best first."""
    for_weights = [
        "more ranks, --optimizer-offload, or --cpu-offload (same result)",
        "--lora-rank 16 (trains adapters only), and with that --quantize nf4 (rounds the frozen weights to 4 bits)",
    ]
    general = [
        "--pack-tokens, lower (same result)",
        "--activation-checkpointing (same result)",
        *for_weights,
        "--max-length, lower (drops long rows; a pair is never split, so it can exceed --pack-tokens)",
    ]
    if now.phase == "sampling":
        return ["--sampler-tokens, lower (same result)", *general]
    if not now.pack:  # no activations exist yet
        return for_weights
    if now.keeps_gathered:
        return ["PLAINTUNE_DISABLE=gathered, so that weights do not stay gathered (same result)", *general]
    return general


def advice(error: BaseException) -> str:
    """The message for an out-of-memory error: where it happened, and what to try."""
    where = f"{now.phase}, on {now.pack}" if now.pack else now.phase
    steps = "".join(f"\n  {number}. {remedy}" for number, remedy in enumerate(_remedies(), 1))
    cause = first_line(error) or type(error).__name__
    return (
        f"Out of memory during {where} ({cause}).\nTry, in this order:{steps}\n"
        "`python -m sweeps.fit` finds flags that fit without starting a job."
    )


def peak_gib() -> float:
    """This rank's peak: allocated tensors on CUDA, the resident set on CPU."""
    if distributed.device().type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**30
    units_per_gib = 2**30 if sys.platform == "darwin" else 2**20  # macOS counts bytes, and Linux KiB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / units_per_gib


def spare_bytes() -> float:
    """The device's free memory, less a margin. On CPU, where other programs need memory too, the margin is half."""
    if distributed.device().type == "cuda":
        return USABLE * device_bytes() - torch.cuda.memory_allocated()
    return (device_bytes() - peak_gib() * 2**30) / 2


def room_above_the_peak() -> float:
    """The bytes that may be spent on speed: the `ROOMY` share of what this process can have, less its peak so far."""
    available = device_bytes()
    if distributed.device().type == "cuda":
        free, _ = torch.cuda.mem_get_info()
        available = min(available, free + torch.cuda.memory_reserved())  # other programs may hold some of the GPU
    return ROOMY * available - peak_gib() * 2**30


def device_bytes() -> int:
    """The memory of one rank's device. On CPU, the ranks of a node share the host's."""
    if distributed.device().type == "cuda":
        return torch.cuda.get_device_properties(distributed.device()).total_memory
    host_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return host_bytes // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
