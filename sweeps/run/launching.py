"""The command and the environment that start a trial, here or on Slurm."""

import os
import sys

from sweeps.lib.command import ROOT


def torchrun(ranks: int, *options: str) -> list[str]:
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}", *options]


def trial_environment(devices: dict[str, str]) -> dict[str, str]:
    """Our environment with the variables in `devices`. A fork may lie anywhere, so `common` goes on its path."""
    python_path = str(ROOT)
    if inherited := os.environ.get("PYTHONPATH"):
        python_path += os.pathsep + inherited
    return os.environ | devices | {"PYTHONPATH": python_path}
