"""Builds the C files of kernels/ for this processor, and calls them.

A build takes about a second and is not kept, so no node of a cluster can load code that was made for another.
"""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from common.files import file_digest
from common.messages import first_line, warn

_FLAGS = "-O2 -march=native -fopenmp -fno-math-errno -fno-trapping-math -shared -fPIC"
_X86_FLAGS = "-mprefer-vector-width=512"
_TYPES = {torch.float32: "-DFP32", torch.bfloat16: "-DBF16"}

builds: dict[torch.dtype, str] = {}
"""A hash of each library in use. Another compiler or processor may round differently."""


@functools.cache
def library(dtype: torch.dtype) -> ctypes.CDLL | None:
    """The kernels for tensors of this type, or None if they cannot be built. $CC names the compiler."""
    if dtype not in _TYPES:
        return None
    flags = [*_FLAGS.split(), _TYPES[dtype], *[_X86_FLAGS] * (os.uname().machine == "x86_64")]
    sources = sorted(map(str, Path(__file__).with_name("kernels").glob("*.c")))
    remedy = "Install gcc, or name it in $CC"
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # NFS keeps a file that is in use
            built = Path(folder, "cpu.so")
            command = [*shlex.split(os.environ.get("CC") or "cc"), *flags, *sources, "-lm", "-o", str(built)]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if not done.returncode:
                remedy = "Set $TMPDIR to a folder from which programs may run"
                loaded, builds[dtype] = ctypes.CDLL(str(built)), file_digest(built)
                return loaded
            problem = first_line(next((line for line in done.stderr.splitlines() if "error" in line), done.stderr))
    except (OSError, ValueError) as error:
        problem = first_line(error)
    warn(f"The CPU kernels did not build ({problem}). Using plain torch: correct, but slower. {remedy}.")
    return None


def call(name: str, dtype: torch.dtype, *arguments: Tensor | int | float | None) -> None:
    """Run a C function. int is its long, float its float and None its NULL. The caller vouches for types and shapes."""
    values: list[object] = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            if type(argument) is FakeTensor:  # sweeps.fit traces shapes alone
                return
            assert argument.is_cpu and argument.is_contiguous(), name
            values.append(ctypes.c_void_p(argument.data_ptr()))
        else:
            values.append(ctypes.c_float(argument) if isinstance(argument, float) else ctypes.c_long(argument or 0))
    getattr(library(dtype), name)(*values)
