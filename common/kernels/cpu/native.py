"""Builds the CPU's kernels and allocator for this machine, and calls the kernels.

A build takes about a second and is not kept, so no node of a cluster can load code that was made for another.
"""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from common import memory
from common.files import file_digest
from common.messages import first_line, warn
from common.private.of_torch import FakeTensor

_HERE = Path(__file__).parent
_TORCH = Path(torch.__file__).parent
_SOFT_PAUSE = 1  # OpenMP's omp_pause_soft
_KERNEL_FLAGS = "-O2 -march=native -fopenmp -fno-math-errno -fno-trapping-math"
_X86_FLAGS = "-mprefer-vector-width=512"
_TYPES = {torch.float32: "-DFP32", torch.bfloat16: "-DBF16"}
_COMPILERS = {"CC": ("cc", "gcc"), "CXX": ("c++", "g++")}  # variable: the default command, and what to install


class Library(ctypes.CDLL):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self.fingerprint = file_digest(path)  # another compiler or processor may round differently


def _build(what: str, variable: str, arguments: list[str | Path]) -> Library | None:
    """Compiles and loads a library with the compiler that $`variable` names. On failure it warns and returns None."""
    default, package = _COMPILERS[variable]
    remedy = f"Install {package}, or name it in ${variable}"
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # NFS keeps a file that is in use
            built = Path(folder, "built.so")
            compiler = shlex.split(os.environ.get(variable) or default)
            command = [*compiler, "-shared", "-fPIC", *arguments, "-o", built]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if done.returncode == 0:
                remedy = "Check that programs may run from $TMPDIR"  # in case loading fails
                return Library(built)
            errors = [line for line in done.stderr.splitlines() if "error" in line]
            problem = first_line(errors[0] if errors else done.stderr)
    except (OSError, ValueError) as error:
        problem = first_line(error)
    warn(f"The CPU {what} did not build ({problem}). Using plain torch: correct, but slower. {remedy}.")
    return None


@functools.cache
def library(dtype: torch.dtype) -> Library | None:
    """Returns the kernels for tensors of this type, or None if they cannot be built."""
    if dtype not in _TYPES:
        return None
    flags = [*_KERNEL_FLAGS.split(), _TYPES[dtype]]
    if os.uname().machine == "x86_64":
        flags.append(_X86_FLAGS)
    return _build("kernels", "CC", [*flags, _HERE / "ops.c", _HERE / "attention.c", "-lm"])


@functools.cache
def keep_freed_pages() -> None:
    """Serve large tensors from heap.cpp, built against this torch, so that later steps reuse step 1's memory."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")  # each pack size adds matmul code, by default up to half a gigabyte of it
    abi = int(torch.compiled_with_cxx11_abi())
    flags = ["-O1", "-std=c++20", f"-D_GLIBCXX_USE_CXX11_ABI={abi}", f"-I{_TORCH / 'include'}", f"-L{_TORCH / 'lib'}"]
    if heap := _build("allocator", "CXX", [*flags, _HERE / "heap.cpp", "-lc10"]):
        heap.install(ctypes.c_size_t(memory.device_bytes()))


def call(name: str, dtype: torch.dtype, *arguments: Tensor | int | float | None) -> None:
    """Run a C function. An int is passed as a long, a float as a float, a tensor as a pointer, and None as NULL.

    The caller vouches for the tensors' types and shapes.
    """
    values: list[object] = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            if type(argument) is FakeTensor:  # sweeps.fit traces shapes alone
                return
            assert argument.is_cpu and argument.is_contiguous(), name
            values.append(ctypes.c_void_p(argument.data_ptr()))
        elif isinstance(argument, float):
            values.append(ctypes.c_float(argument))
        else:
            values.append(ctypes.c_long(argument or 0))
    getattr(library(dtype), name)(*values)


def release_threads() -> None:
    """End the calling thread's OpenMP team. While two threads each have one, OpenMP sleeps between all operations."""
    with suppress(OSError, AttributeError):  # a build of torch may have no OpenMP
        ctypes.CDLL(str(_TORCH / "lib/libtorch_cpu.so")).omp_pause_resource_all(_SOFT_PAUSE)
