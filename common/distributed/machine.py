"""What a node must provide before a job starts on it: a driver, an address, a local cache and cores."""

import ctypes
import ipaddress
import os
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from common.messages import Stop, require, warn

_NO_DEVICE, _STUB_LIBRARY = 100, 34  # of cuInit


def check_driver() -> None:
    """For when torch finds no GPU. The driver itself heeds a scheduler's limits."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    try:
        driver, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return
    if (status := driver.cuInit(0)) in (_NO_DEVICE, _STUB_LIBRARY):
        return
    driver.cuDriverGetVersion(ctypes.byref(version))
    major, minor, build = version.value // 1000, version.value % 1000 // 10, torch.version.cuda
    wanted = f"a CUDA {major} build of torch" + " (its version ends in +cu126)" * (major == 12)
    if not build:
        return warn(
            f"This node has GPUs, but torch {torch.__version__} is for CPUs alone. To use them, install {wanted}."
        )
    if major < int(build.split(".")[0]):
        problem = f"their driver reaches only CUDA {major}.{minor}, and torch {torch.__version__} needs CUDA {build}"
        remedy = f"Install {wanted}, or update the driver" if major >= 12 else "Update the driver"
    else:
        problem, remedy = f"torch cannot start them (the driver's status is {status})", "See what nvidia-smi says"
    raise Stop(f"This node has NVIDIA GPUs, but {problem}. {remedy}. To train on the CPU, set CUDA_VISIBLE_DEVICES=''.")


def check_interface() -> None:
    """Gloo listens at the address of this node's own name, unless it is told an interface."""
    known = [name for _, name in socket.if_nameindex()]
    choices = ", ".join(name for name in known if name != "lo")
    named = list(filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")))
    for name in named:
        require(name in known, f"GLOO_SOCKET_IFNAME names {name}, but this node's interfaces are: {choices}. Use one.")
    host = socket.gethostname()
    require(
        not spans_nodes()
        or _is_loopback(os.environ["MASTER_ADDR"])
        or not ("lo" in named if named else _is_loopback(host)),
        f"The other nodes cannot reach {host}: gloo would listen on loopback, and the job would hang. Set "
        f"GLOO_SOCKET_IFNAME on every node to the interface that joins them. This one has: {choices}.",
    )


def spans_nodes() -> bool:
    return os.environ.get("LOCAL_WORLD_SIZE", ranks := os.environ.get("WORLD_SIZE")) != ranks


def _is_loopback(name: str) -> bool:
    """Gloo takes loopback for a name that does not resolve, too."""
    with suppress(OSError):
        return ipaddress.ip_address(socket.getaddrinfo(name, None)[0][4][0]).is_loopback
    return True


def keep_triton_local() -> None:
    """Its cache is in the home folder by default, where ranks on several nodes read one another's unfinished files."""
    if not os.environ.keys() & {"TRITON_CACHE_DIR", "TRITON_HOME"}:
        folder = Path(tempfile.gettempdir(), f"plaintune-triton-{os.getuid()}-{socket.gethostname()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        is_ours = folder.lstat().st_uid == os.getuid()  # what is in it gets executed
        os.environ["TRITON_CACHE_DIR"] = str(folder) if is_ours else tempfile.mkdtemp()


def share_out_cores() -> None:
    """For an optimizer on the host. torchrun gives each rank one thread, unless OMP_NUM_THREADS says otherwise."""
    if torch.get_num_threads() == 1:
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
