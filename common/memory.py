"""Memory: the peak so far, and where the run is in case it runs out."""

import gc
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from common import distributed
from common.messages import first_line

USABLE = 0.9  # of a device: the rest goes to the CUDA context, NCCL's buffers and fragmentation
ROOMY = 0.8  # of a device: how far speed alone may fill it
now = SimpleNamespace(phase="start-up", pack="", keeps_gathered=False)


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Name what the block does, for the out-of-memory message. An error leaves the name in place."""
    outer, now.phase, now.pack = now.phase, name, ""
    yield
    now.phase = outer


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    """For blocks that import transformers, where the collector would spend a second finding nothing."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("can't allocate memory", "std::bad_alloc", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    by_text = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return by_text or isinstance(error, MemoryError | torch.OutOfMemoryError)


def advice(error: BaseException) -> str:
    remedies = [
        "--pack-tokens, lower (same result)",
        "--activation-checkpointing (same result)",
        "more ranks, --optimizer-offload, or --cpu-offload (same result)",
        "--lora-rank 16 (trains adapters only)",
        "--max-length, lower (drops long rows; a pair is never split, so it can exceed --pack-tokens)",
    ]
    if now.phase == "sampling":
        remedies.insert(0, "--sampler-tokens, lower (same result)")
    elif now.pack and now.keeps_gathered:
        remedies.insert(0, "PLAINTUNE_DISABLE=gathered, so that weights do not stay gathered (same result)")
    elif not now.pack:
        remedies = remedies[2:4]  # no activations exist yet
    where = f"{now.phase}, on {now.pack}" if now.pack else now.phase
    steps = "".join(f"\n  {number}. {remedy}" for number, remedy in enumerate(remedies, 1))
    cause = first_line(error) or type(error).__name__
    return (
        f"Out of memory during {where} ({cause}).\nTry, in this order:{steps}\n"
        "`python -m sweeps.fit` finds flags that fit without starting a job."
    )


def peak_gib() -> float:
    """This rank's peak: allocated tensors on CUDA, the resident set on CPU."""
    if distributed.device().type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def spare_bytes() -> float:
    """What nothing holds now, less a margin. On CPU, where other programs need memory too, half of that."""
    if distributed.device().type == "cuda":
        return USABLE * device_bytes() - torch.cuda.memory_allocated()
    return (device_bytes() - peak_gib() * 2**30) / 2


def room_above_the_peak() -> float:
    """Other programs may hold some of a GPU."""
    size = device_bytes()
    if distributed.device().type == "cuda":
        size = min(size, torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved())
    return ROOMY * size - peak_gib() * 2**30


def device_bytes() -> int:
    """The memory of one rank's device. On CPU, the ranks of a node share the host's."""
    if distributed.device().type == "cuda":
        return torch.cuda.get_device_properties(distributed.device()).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
