"""Checks this machine and prints one report, which is what a bug report needs. It takes minutes, and no network.

    python -m sweeps.doctor
    torchrun --nproc_per_node 8 -m sweeps.doctor

Exits with 0 if every check passes, and 1 if not.
"""

import os
import platform
import shutil
import socket
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from common import distributed, memory
from common.failure import first_error_ends_the_job
from common.files import code_digest
from common.flags import parse
from common.messages import require, say
from common.model import compute_dtype
from common.run import directory
from sweeps.bench import flops
from sweeps.doctor import kernels, scripts
from sweeps.doctor.report import Report

_SETTINGS = ("NCCL_", "GLOO_", "TORCH_", "PYTORCH_", "TRITON_", "PLAINTUNE_", "OMP_", "CUDA_VISIBLE_DEVICES")


@dataclass
class Args:
    model: str | None = None
    """The model whose speed is measured. Default: random:llama-1b with 40 GiB of GPUs, else random:llama-25m."""
    scratch: Path = Path()
    """Where its files go until it ends: about 5 GB on a GPU. All nodes must see this folder."""


def facts() -> Iterator[str]:
    versions = [f"Python {platform.python_version()}", f"common/ {code_digest()[:12]}"]
    versions += [f"{name} {version}" for name, version in directory.versions().items()]
    device = f"{flops.hardware()}, {memory.device_bytes() / 2**30:.0f} GiB"
    if torch.cuda.is_available():
        versions.append(f"CUDA {torch.version.cuda}, NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}")
        device += ", compute capability {}.{}".format(*torch.cuda.get_device_capability())
    else:
        device += f", {torch.backends.cpu.get_cpu_capability()}"
    settings = " ".join(f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(_SETTINGS))
    for fact in (", ".join(versions), platform.platform(), device, settings):
        for text, count in Counter(distributed.gather(fact)).items() if distributed.any_rank(bool(fact)) else ():
            yield text if count == distributed.world() else f"{text} (on {count} ranks)"
    yield f"{distributed.world()} rank(s) on {len(set(distributed.gather(socket.gethostname())))} node(s)"


def collective(name: str) -> str:
    """The first call connects the ranks, and the second is timed."""
    rank, world, device = distributed.rank(), distributed.world(), distributed.device()
    ranks, size = torch.arange(1.0, world + 1, device=device), (2**26 if device.type == "cuda" else 2**20) // world
    for _ in range(2):
        sent, received = torch.full((world, size), rank + 1.0, device=device), torch.zeros(world, size, device=device)
        distributed.barrier()
        began = time.perf_counter()
        if name == "all-gather":
            dist.all_gather(list(received), sent[0])
        elif name == "all-to-all":
            dist.all_to_all_single(received, sent)
        elif name == "reduce-scatter":
            dist.reduce_scatter(received := received[0], list(sent))
        else:
            dist.all_reduce(received := sent)
        is_right = bool((received == (ranks.sum() if "reduce" in name else ranks[:, None])).all())
        seconds = time.perf_counter() - began
    require(is_right, "it gave wrong values")
    return f"{sent.nbytes / 2**20:.0f} MiB in {seconds * 1e3:.1f} ms by {'NCCL' if sent.is_cuda else 'gloo'}"


def main(args: Args) -> Report:
    report, began = Report(), time.perf_counter()
    rank, world, device = distributed.start()
    dtypes = list(dict.fromkeys([torch.float32, compute_dtype("auto")]))
    say("Machine\n  " + "\n  ".join(facts()))

    say("Collectives" + "\n  none on one rank" * (world == 1))
    for name in ("all-gather", "reduce-scatter", "all-reduce", "all-to-all") if world > 1 else ():
        report.check(name, partial(collective, name))

    say("Kernels, against their plain twins")
    for dtype in dtypes:
        for name, check in kernels.all_checks(device, dtype):
            report.check(f"{name} in {scripts.PRECISIONS[dtype]}", check)

    folder = args.scratch.resolve() / f"plaintune-doctor-{distributed.gather(os.urandom(4).hex())[0]}"
    os.environ["PLAINTUNE_CACHE"] = str(folder / "cache")
    try:
        say("Scripts, against the plain path")
        for script, model in scripts.CASES:
            for dtype in dtypes if model == scripts.CASES[0][1] else dtypes[-1:]:
                title = f"{script} on {model} in {scripts.PRECISIONS[dtype]}"
                report.check(title, partial(scripts.compare, script, model, dtype, folder))

        say("Speed")
        is_large = device.type == "cuda" and world * memory.device_bytes() >= 40 * 2**30
        model = args.model or f"random:llama-{'1b' if is_large else '25m'}"
        report.check(f"sft.py on {model}", partial(scripts.speed, model, dtypes[-1], folder))
        distributed.barrier()
    finally:
        if rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
    verdict = (
        f"{report.failed} of {report.count} checks FAILED" if report.failed else f"All {report.count} checks passed"
    )
    say(f"{verdict}, in {time.perf_counter() - began:.0f} s.")
    distributed.barrier()  # or torchrun could end rank 0 before that is shown
    return report


if __name__ == "__main__":
    with first_error_ends_the_job():
        failed = main(parse(Args, description=__doc__)).failed
    sys.exit(bool(failed))
