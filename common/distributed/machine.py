"""What a node must provide before a job starts on it: a driver, an address, a local cache and cores."""

import ctypes
import ipaddress
import os
import socket
import tempfile
from pathlib import Path

import torch

from common.messages import Stop, require, warn

# Statuses of cuInit
_NO_DEVICE = 100
_STUB_LIBRARY = 34


def check_driver() -> None:
    """Stop or warn if the driver finds GPUs. Call this when torch finds none.

    The driver is asked because it sees only the GPUs that a scheduler has given this job.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return
    status = driver.cuInit(0)
    if status in (_NO_DEVICE, _STUB_LIBRARY):
        return
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))  # 12060 is CUDA 12.6
    _report_unused_gpus(status, major=version.value // 1000, minor=version.value % 1000 // 10)


def _report_unused_gpus(status: int, major: int, minor: int) -> None:
    """Say why torch cannot use the GPUs, given the driver's status and CUDA version."""
    torch_cuda = torch.version.cuda
    wanted = f"a CUDA {major} build of torch"
    if major == 12:
        wanted += " (its version ends in +cu126)"
    if not torch_cuda:
        warn(f"This node has GPUs, but torch {torch.__version__} is for CPUs alone. To use them, install {wanted}.")
        return
    if major < int(torch_cuda.split(".")[0]):
        driver_cuda = f"{major}.{minor}"
        problem = f"their driver reaches only CUDA {driver_cuda}, and torch {torch.__version__} needs CUDA {torch_cuda}"
        remedy = f"Install {wanted}, or update the driver" if major >= 12 else "Update the driver"
    else:
        problem = f"torch cannot start them (the driver's status is {status})"
        remedy = "See what nvidia-smi says"
    raise Stop(f"This node has NVIDIA GPUs, but {problem}. {remedy}. To train on the CPU, set CUDA_VISIBLE_DEVICES=''.")


def nccl_version() -> str:
    """The version of the NCCL that is loaded, which need not be the one that torch was compiled against."""
    try:
        library = ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD)
    except OSError:  # NCCL is linked into torch
        return ".".join(map(str, torch.cuda.nccl.version()[:3]))
    code = ctypes.c_int()
    library.ncclGetVersion(ctypes.byref(code))  # 22703 is 2.27.3
    return f"{code.value // 10_000}.{code.value // 100 % 100}.{code.value % 100}"


def check_interface() -> None:
    """Stop if gloo would listen where other nodes cannot reach it.

    Gloo listens at the address of this node's host name, unless it is told an interface.
    """
    known = [name for _, name in socket.if_nameindex()]
    choices = ", ".join(name for name in known if name != "lo")
    requested = [name for name in os.environ.get("GLOO_SOCKET_IFNAME", "").split(",") if name]
    for name in requested:
        require(name in known, f"GLOO_SOCKET_IFNAME names {name}, but this node's interfaces are: {choices}. Use one.")
    if not _spans_nodes() or _is_loopback(os.environ["MASTER_ADDR"]):
        return
    host = socket.gethostname()
    listens_on_loopback = ("lo" in requested) if requested else _is_loopback(host)
    require(
        not listens_on_loopback,
        f"The other nodes cannot reach {host}: gloo would listen on loopback, and the job would hang. Set "
        f"GLOO_SOCKET_IFNAME on every node to the interface that joins them. This one has: {choices}.",
    )


def _spans_nodes() -> bool:
    world_size = os.environ.get("WORLD_SIZE")
    return os.environ.get("LOCAL_WORLD_SIZE", world_size) != world_size


def _is_loopback(host: str) -> bool:
    try:
        *_, socket_address = socket.getaddrinfo(host, None)[0]
    except OSError:
        return True  # gloo falls back to loopback for a name that does not resolve
    return ipaddress.ip_address(socket_address[0]).is_loopback


def keep_triton_local() -> None:
    """Put Triton's cache on this node, unless the user has placed it.

    By default it is in the home folder, where ranks on several nodes read one another's unfinished files.
    """
    if "TRITON_CACHE_DIR" in os.environ or "TRITON_HOME" in os.environ:
        return
    folder = Path(tempfile.gettempdir(), f"plaintune-triton-{os.getuid()}-{socket.gethostname()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    is_ours = folder.lstat().st_uid == os.getuid()  # another user's folder could hold code for Triton to run
    os.environ["TRITON_CACHE_DIR"] = str(folder) if is_ours else tempfile.mkdtemp()


def share_out_cores() -> None:
    """Give this rank its share of the node's cores, for an optimizer on the host.

    torchrun gives each rank one thread, unless OMP_NUM_THREADS says otherwise.
    """
    if torch.get_num_threads() == 1:
        cores = len(os.sched_getaffinity(0))
        ranks_on_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        torch.set_num_threads(max(1, cores // ranks_on_node))
