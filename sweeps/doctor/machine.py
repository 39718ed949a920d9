"""The facts about this machine, and a check of each collective."""

import os
import platform
import socket
import time
from collections import Counter
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from common import distributed, memory
from common.distributed.machine import nccl_version
from common.files import code_digest, library_versions
from common.messages import require
from sweeps.bench import flops

COLLECTIVES = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all")
_VARIABLES = ("NCCL_", "GLOO_", "TORCH_", "PYTORCH_", "TRITON_", "PLAINTUNE_", "OMP_", "CUDA_VISIBLE_DEVICES")


def facts() -> Iterator[str]:
    """Lines about the software and the devices. Where ranks differ, each variant gets a line. All ranks call this."""
    for fact in (_versions(), platform.platform(), _device(), _environment()):
        if distributed.any_rank(bool(fact)):
            for text, count in Counter(distributed.gather(fact)).items():
                yield text if count == distributed.world() else f"{text} (on {count} ranks)"
    nodes = len(set(distributed.gather(socket.gethostname())))
    yield f"{distributed.world()} rank(s) on {nodes} node(s)"


def _versions() -> str:
    versions = [f"Python {platform.python_version()}", f"common/ {code_digest()[:12]}"]
    versions += [f"{name} {version}" for name, version in library_versions().items()]
    if torch.cuda.is_available():
        versions.append(f"CUDA {torch.version.cuda}, NCCL {nccl_version()}")
    return ", ".join(versions)


def _device() -> str:
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        capability = f"compute capability {major}.{minor}"
    else:
        capability = torch.backends.cpu.get_cpu_capability()
    return f"{flops.hardware()}, {memory.device_bytes() / 2**30:.0f} GiB, {capability}"


def _environment() -> str:
    return " ".join(f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(_VARIABLES))


def check_collective(name: str) -> str:
    """Run a collective twice, and check and time the second call. The first connects the ranks."""
    rank, world, device = distributed.rank(), distributed.world(), distributed.device()
    by_rank = torch.arange(1.0, world + 1, device=device)  # the value that each rank sends
    size = (2**26 if device.type == "cuda" else 2**20) // world
    for _ in range(2):
        sent = torch.full((world, size), rank + 1.0, device=device)
        buffer = torch.zeros(world, size, device=device)
        distributed.barrier()
        began = time.perf_counter()
        received = _run_collective(name, sent, buffer)
        expected = by_rank.sum() if "reduce" in name else by_rank[:, None]
        is_right = bool((received == expected).all())
        seconds = time.perf_counter() - began
    require(is_right, "it gave wrong values")
    return f"{sent.nbytes / 2**20:.0f} MiB in {seconds * 1e3:.1f} ms by {'NCCL' if sent.is_cuda else 'gloo'}"


def _run_collective(name: str, sent: Tensor, buffer: Tensor) -> Tensor:
    """Return what this rank receives. `sent` and `buffer` are (ranks, size)."""
    if name == "all-gather":
        dist.all_gather(list(buffer), sent[0])
        return buffer
    if name == "all-to-all":
        dist.all_to_all_single(buffer, sent)
        return buffer
    if name == "reduce-scatter":
        dist.reduce_scatter(buffer[0], list(sent))
        return buffer[0]
    dist.all_reduce(sent)
    return sent
