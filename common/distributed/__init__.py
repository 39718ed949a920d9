"""The process group, and the few collectives that scripts need. A plain `python dpo.py` is a group of one."""

import functools
import json
import math
import os
import pickle
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from common.distributed import machine
from common.messages import Stop, require
from common.private import of_torch

T = TypeVar("T")
PATIENCE = 3600  # seconds. Ranks wait for one another's downloads, rollouts and reward functions
_JOINING = 120  # seconds
_STILL_JOINING = (
    "warning: This node is still waiting for the other ranks. If all have started, gloo cannot reach them: set "
    "GLOO_SOCKET_IFNAME on every node to the interface that joins them."
)


def start() -> tuple[int, int, torch.device]:
    """Join the job. Returns this rank, the number of ranks, and this rank's device."""
    if not dist.is_initialized():
        backend = "gloo"
        if torch.cuda.is_available():
            local_rank, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
            require(local_rank < count, f"This node has {count} GPUs, too few for its ranks. Lower --nproc_per_node.")
            use_this_ranks_device()
            backend = "cpu:gloo,cuda:nccl"
            machine.keep_triton_local()
        else:
            machine.check_driver()
        machine.check_interface()
        timeout = timedelta(seconds=PATIENCE)
        if "RANK" in os.environ:
            (hint := threading.Timer(_JOINING, print, [_STILL_JOINING], {"file": sys.stderr})).daemon = True
            if os.environ.get("LOCAL_RANK") == "0":
                hint.start()
            dist.init_process_group(backend, timeout=timeout)
            hint.cancel()
        else:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
        if torch.cuda.is_available():
            smallest_gpu_bytes()
    return rank(), world(), device()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def use_this_ranks_device() -> None:
    """For a new thread, which would otherwise take the node's first GPU."""
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))


@functools.cache
def background_group() -> dist.ProcessGroup:
    """All ranks again, on the host, for a thread whose collectives must not mix with those of training."""
    return dist.new_group(backend="gloo", timeout=timedelta(seconds=PATIENCE))


@functools.cache
def smallest_gpu_bytes() -> int:
    """All ranks must plan alike, even on unlike GPUs. `start` asks first, so later calls need no other rank."""
    return min_over_ranks(torch.cuda.get_device_properties(device()).total_memory)


def device_mesh(shard_size: int | None = None) -> DeviceMesh:
    """The mesh for `fully_shard`: shard over `shard_size` neighbouring ranks (all by default), replicate across."""
    size = shard_size or world()
    require(world() % size == 0, f"--shard-size {size} does not divide the {world()} ranks. Try the GPUs in one node.")
    return mesh_of(shard=size) if size == world() else mesh_of(replicate=world() // size, shard=size)


def mesh_of(**sizes: int) -> DeviceMesh:
    """Its groups wait as long as the job's own does. torch would give them a shorter time."""
    mesh = init_device_mesh(device().type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    for group in mesh.get_all_groups():
        of_torch.set_timeout(group, timedelta(seconds=PATIENCE))
    return mesh


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """The element-wise sum over all ranks, on the CPU. Every rank must call it."""
    total = tensor.detach().clone()
    if world() > 1:
        dist.all_reduce(total)
    return total.cpu()


def start_sum(tensor: Tensor) -> Future[None]:
    """`sum_over_ranks` of a tensor on the CPU, in place and without waiting."""
    summed = Future[None]()

    def finish(work: torch.futures.Future[Any]) -> None:
        try:
            work.wait()
        except RuntimeError as error:
            summed.set_exception(error)
        else:
            summed.set_result(None)

    if world() == 1:
        summed.set_result(None)
    else:
        dist.all_reduce(tensor, async_op=True).get_future().add_done_callback(finish)
    return summed


def min_over_ranks(value: int) -> int:
    return int(minima_over_ranks(torch.tensor(value)))


def minima_over_ranks(values: Tensor) -> Tensor:
    """In place."""
    if world() > 1 and values.numel():
        dist.all_reduce(values, dist.ReduceOp.MIN)
    return values


def any_rank(flag: bool) -> bool:
    return bool(sum_over_ranks(torch.tensor(int(flag))))


def barrier() -> None:
    any_rank(False)


def all_arrive(place: str, seconds: float) -> bool:
    """Whether every rank asks about `place` in time. It needs no collective, so it works when others are inside one."""
    if world() == 1:
        return True
    deadline, arrived = time.monotonic() + seconds, count(place, 1)
    while arrived < world() and time.monotonic() < deadline:
        time.sleep(0.05)
        arrived = count(place, 0)
    return arrived >= world()


def count(name: str, more: int) -> int:
    """Add to a counter that all ranks share, and return its new value. It is no collective."""
    return of_torch.default_store().add(_key(name), more)


def _key(name: str) -> str:
    return f"plaintune/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"


def once_on_each_node(name: str, work: Callable[[], T]) -> T:
    """The first of a node's ranks to ask does the work, and the others get its result, as JSON, or its `Stop`.

    It is no collective, so not all ranks need ask.
    """
    if world() == 1 or "RANK" not in os.environ:
        return work()
    store = of_torch.default_store()
    name = f"{socket.gethostname()}/{os.environ.get('GROUP_RANK')}/{name}"
    if count(name, 1) == 1:
        try:
            outcome: Any = work(), None
        except Stop as error:
            outcome = None, str(error)
        store.set(_key(f"{name}/outcome"), json.dumps(outcome))
    while not store.check([_key(f"{name}/outcome")]):  # a download may outlast the store's own patience
        time.sleep(0.05)
    result, problem = json.loads(store.get(_key(f"{name}/outcome")))
    require(not problem, problem)
    return result


def gather(value: T, group: dist.ProcessGroup | None = None) -> list[T]:
    """Every rank's `value`, in rank order, on every rank."""
    if world() == 1:
        return [value]
    values: list[Any] = [None] * world()
    dist.all_gather_object(values, value, group)
    return values


def exchange(outgoing: list[T]) -> list[T]:
    """Send each rank its entry. Returns what each rank had for this one. Every rank must call this."""
    sent = [b"" if to == rank() else pickle.dumps(value) for to, value in enumerate(outgoing)]
    sizes, arriving = list(map(len, sent)), torch.zeros(world(), dtype=torch.int64)
    dist.all_to_all_single(arriving, torch.tensor(sizes))
    received = torch.empty(int(arriving.sum()), dtype=torch.uint8)
    joined = torch.from_numpy(np.frombuffer(bytearray().join(sent), np.uint8))
    dist.all_to_all_single(received, joined, arriving.tolist(), sizes)
    parts = received.split(arriving.tolist())
    return [pickle.loads(part.numpy().data) if len(part) else outgoing[rank()] for part in parts]


def from_rank_0(work: Callable[[], T]) -> T:
    """Only rank 0 does the work, and every rank gets its result. Every rank must call this."""
    return gather(work() if rank() == 0 else None)[0]  # type: ignore[return-value]


def interleave(mine: list[T]) -> list[T]:
    """The whole list, given that each rank holds `whole[rank::world]`."""
    parts = gather(mine)
    return [parts[i % len(parts)][i // len(parts)] for i in range(sum(map(len, parts)))]


def local(tensor: Tensor) -> Tensor:
    """This rank's shard, outside autograd. It shares memory with `tensor`."""
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def owned(tensor: Tensor) -> list[range]:
    """What this rank's shard covers of each dimension. The mesh's last dimension cuts first, as `torch.chunk` does."""
    box = [range(size) for size in tensor.shape or (1,)]
    for axis, dim in reversed(cuts(tensor)):
        mesh: DeviceMesh = tensor.device_mesh  # type: ignore[attr-defined]
        size = -(-len(box[dim]) // mesh.size(axis))
        box[dim] = box[dim][mesh.get_local_rank(axis) * size :][:size]
    return box


def cuts(tensor: Tensor) -> list[tuple[int, int]]:
    """Each dimension of its mesh that shards it, with the tensor's dimension that it cuts."""
    return [(axis, how.dim) for axis, how in enumerate(getattr(tensor, "placements", ())) if hasattr(how, "dim")]


def total_norm(tensors: Iterable[Tensor | None]) -> Tensor:
    """Of tensors that may be sharded over different meshes, which torch's own function refuses."""
    by_copies: dict[int, list[Tensor]] = {}
    for tensor in (tensor for tensor in tensors if tensor is not None):
        shards = math.prod(tensor.device_mesh.size(axis) for axis, _ in cuts(tensor))  # type: ignore[attr-defined]
        by_copies.setdefault(world() // shards, []).append(local(tensor))
    squares = [torch.nn.utils.get_total_norm(shards).square() / copies for copies, shards in by_copies.items()]
    return sum_over_ranks(sum(squares, torch.zeros(()))).sqrt()


def put(values: Any, device: torch.device) -> Tensor:
    """Numbers of the host's as a tensor, without waiting for the device."""
    tensor = torch.tensor(np.asarray(values))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
