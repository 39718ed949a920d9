"""Checks this machine and prints one report, which is what a bug report needs. It takes minutes, and no network.

    python -m sweeps.doctor
    torchrun --nproc_per_node 8 -m sweeps.doctor

Exits with 0 if every check passes, and 1 if not.
"""

import os
import shutil
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from common import distributed, memory
from common.failure import first_error_ends_the_job
from common.flags import parse
from common.messages import say
from common.model import compute_dtype
from sweeps.doctor import kernels, machine, scripts
from sweeps.doctor.report import Report


@dataclass
class Args:
    model: str | None = None
    """The model whose speed is measured. Default: random:llama-1b with 40 GiB of GPUs, else random:llama-25m."""
    scratch: Path = Path()
    """Where its files go until it ends: about 5 GB on a GPU. All nodes must see this folder."""


def check_collectives(report: Report) -> None:
    if distributed.world() == 1:
        say("Collectives\n  none on one rank")
        return
    say("Collectives")
    for name in machine.COLLECTIVES:
        report.check(name, partial(machine.check_collective, name))


def check_kernels(report: Report, device: torch.device, dtypes: list[torch.dtype]) -> None:
    say("Kernels, against the reference kernels")
    for dtype in dtypes:
        for name, check in kernels.all_checks(device, dtype):
            report.check(f"{name} in {scripts.PRECISIONS[dtype]}", check)


def check_scripts(report: Report, dtypes: list[torch.dtype], folder: Path) -> None:
    """Check the dense model in each of `dtypes`, and the other models only in the last, which runs use by default."""
    say("Scripts, against the plain path")
    for script, model in scripts.CASES:
        model_dtypes = dtypes if model == scripts.DENSE_MODEL else [dtypes[-1]]
        for dtype in model_dtypes:
            title = f"{script} on {model} in {scripts.PRECISIONS[dtype]}"
            report.check(title, partial(scripts.compare, script, model, dtype, folder))
    quantised = partial(scripts.compare, "grpo.py", scripts.DENSE_MODEL, dtypes[-1], folder, **scripts.QUANTISED)
    report.check(f"grpo.py with --quantize nf4 in {scripts.PRECISIONS[dtypes[-1]]}", quantised)


def check_speed(report: Report, model: str | None, device: torch.device, dtype: torch.dtype, folder: Path) -> None:
    say("Speed")
    is_large = device.type == "cuda" and distributed.world() * memory.device_bytes() >= 40 * 2**30
    model = model or ("random:llama-1b" if is_large else "random:llama-25m")
    report.check(f"sft.py on {model}", partial(scripts.speed, model, dtype, folder))


def main(args: Args) -> Report:
    report = Report()
    began = time.perf_counter()
    rank, _, device = distributed.start()
    default_dtype = compute_dtype("auto")
    dtypes = list(dict.fromkeys([torch.float32, default_dtype]))
    say("Machine\n  " + "\n  ".join(machine.facts()))
    check_collectives(report)
    check_kernels(report, device, dtypes)

    folder = args.scratch.resolve() / f"plaintune-doctor-{scripts.shared_random_name()}"
    os.environ["PLAINTUNE_CACHE"] = str(folder / "cache")
    try:
        check_scripts(report, dtypes, folder)
        check_speed(report, args.model, device, default_dtype, folder)
        distributed.barrier()
    finally:
        if rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
    say(f"{report.summary()}, in {time.perf_counter() - began:.0f} s.")
    distributed.barrier()  # or torchrun could end rank 0 before the summary is shown
    return report


if __name__ == "__main__":
    with first_error_ends_the_job():
        failed = main(parse(Args, description=__doc__)).failed
    sys.exit(bool(failed))
