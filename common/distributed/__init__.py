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
TIMEOUT_SECONDS = 3600  # ranks wait for one another's downloads, rollouts and reward functions
_JOIN_WARNING_SECONDS = 120
_JOIN_WARNING = (
    "warning: This node is still waiting for the other ranks. If all have started, gloo cannot reach them: set "
    "GLOO_SOCKET_IFNAME on every node to the interface that joins them."
)


def start() -> tuple[int, int, torch.device]:
    """Join the job. Returns this rank, the number of ranks, and this rank's device."""
    if not dist.is_initialized():
        if torch.cuda.is_available():
            _set_up_gpu()
        else:
            machine.check_driver()
        machine.check_interface()
        _init_process_group()
        if torch.cuda.is_available():
            smallest_gpu_bytes()  # fills its cache while all ranks are here
    return rank(), world(), device()


def _set_up_gpu() -> None:
    gpus = torch.cuda.device_count()
    require(_local_rank() < gpus, f"This node has {gpus} GPUs, too few for its ranks. Lower --nproc_per_node.")
    use_this_ranks_device()
    machine.keep_triton_local()


def _init_process_group() -> None:
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    timeout = timedelta(seconds=TIMEOUT_SECONDS)
    if "RANK" not in os.environ:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
        return
    warning = threading.Timer(_JOIN_WARNING_SECONDS, print, [_JOIN_WARNING], {"file": sys.stderr})
    warning.daemon = True
    if os.environ.get("LOCAL_RANK") == "0":
        warning.start()
    dist.init_process_group(backend, timeout=timeout)
    warning.cancel()


def _local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def use_this_ranks_device() -> None:
    """Select this rank's GPU. A new thread must call this, or it would take the node's first GPU."""
    if torch.cuda.is_available():
        torch.cuda.set_device(_local_rank())


@functools.cache
def background_group() -> dist.ProcessGroup:
    """A second group of all ranks, on the host, for a thread whose collectives must not mix with those of training."""
    return dist.new_group(backend="gloo", timeout=timedelta(seconds=TIMEOUT_SECONDS))


@functools.cache
def smallest_gpu_bytes() -> int:
    """The memory of the job's smallest GPU, so that all ranks plan alike, even on unlike GPUs.

    Only the first call is a collective, and `start` makes that one.
    """
    return min_over_ranks(torch.cuda.get_device_properties(device()).total_memory)


def device_mesh(shard_size: int | None = None) -> DeviceMesh:
    """The mesh for `fully_shard`: shard over `shard_size` neighbouring ranks (all by default), replicate across."""
    size = shard_size or world()
    require(world() % size == 0, f"--shard-size {size} does not divide the {world()} ranks. Try the GPUs in one node.")
    return mesh_of(shard=size) if size == world() else mesh_of(replicate=world() // size, shard=size)


def mesh_of(**sizes: int) -> DeviceMesh:
    """A mesh with these dimensions. Its groups get the job's timeout, where torch would give a shorter one."""
    mesh = init_device_mesh(device().type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    for group in mesh.get_all_groups():
        of_torch.set_timeout(group, timedelta(seconds=TIMEOUT_SECONDS))
    return mesh


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """The element-wise sum over all ranks, on the CPU. Every rank must call it."""
    total = tensor.detach().clone()
    if world() > 1:
        dist.all_reduce(total)
    return total.cpu()


def start_sum(tensor: Tensor) -> Future[None]:
    """Start to sum a CPU tensor over all ranks, in place, without waiting for the result."""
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
    minimum = torch.tensor(value)
    if world() > 1:
        dist.all_reduce(minimum, dist.ReduceOp.MIN)
    return int(minimum)


def any_rank(flag: bool) -> bool:
    return bool(sum_over_ranks(torch.tensor(int(flag))))


def barrier() -> None:
    any_rank(False)


def all_arrive(place: str, seconds: float) -> bool:
    """Whether every rank calls this with the same name `place` within `seconds`.

    It needs no collective, so it works while other ranks are inside one.
    """
    if world() == 1:
        return True
    deadline = time.monotonic() + seconds
    arrived = count(place, 1)
    while arrived < world() and time.monotonic() < deadline:
        time.sleep(0.05)
        arrived = count(place, 0)
    return arrived >= world()


def count(name: str, increment: int) -> int:
    """Add to a counter that all ranks share, and return its new value. This is not a collective."""
    return of_torch.default_store().add(_store_key(name), increment)


def _store_key(name: str) -> str:
    return f"plaintune/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"


def once_on_each_node(name: str, work: Callable[[], T]) -> T:
    """Run `work` on the first of a node's ranks to ask. The others get its result, through JSON, or its `Stop`.

    This is not a collective, so not all ranks need ask.
    """
    if world() == 1 or "RANK" not in os.environ:
        return work()
    store = of_torch.default_store()
    name = f"{socket.gethostname()}/{os.environ.get('GROUP_RANK')}/{name}"
    outcome_key = _store_key(f"{name}/outcome")
    is_first_to_ask = count(name, 1) == 1
    if is_first_to_ask:
        try:
            outcome: Any = work(), None
        except Stop as error:
            outcome = None, str(error)
        store.set(outcome_key, json.dumps(outcome))
    while not store.check([outcome_key]):  # a download may outlast the store's timeout
        time.sleep(0.05)
    result, problem = json.loads(store.get(outcome_key))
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
    """Send `outgoing[r]` to rank r. Returns what each rank sent to this one. Every rank must call this."""
    pickled = [b"" if target == rank() else pickle.dumps(value) for target, value in enumerate(outgoing)]
    send_sizes = [len(data) for data in pickled]
    incoming_sizes = torch.zeros(world(), dtype=torch.int64)
    dist.all_to_all_single(incoming_sizes, torch.tensor(send_sizes))
    receive_sizes = incoming_sizes.tolist()

    received = torch.empty(sum(receive_sizes), dtype=torch.uint8)
    sent = torch.from_numpy(np.frombuffer(bytearray().join(pickled), np.uint8))
    dist.all_to_all_single(received, sent, receive_sizes, send_sizes)
    return [
        outgoing[source] if source == rank() else pickle.loads(data.numpy().data)
        for source, data in enumerate(received.split(receive_sizes))
    ]


def from_rank_0(work: Callable[[], T]) -> T:
    """Only rank 0 does the work, and every rank gets its result. Every rank must call this."""
    return gather(work() if rank() == 0 else None)[0]  # type: ignore[return-value]


def interleave(shard: list[T]) -> list[T]:
    """The whole list, given that each rank's `shard` is `whole[rank::world]`."""
    shards = gather(shard)
    total = sum(map(len, shards))
    ranks = len(shards)
    return [shards[index % ranks][index // ranks] for index in range(total)]


def local(tensor: Tensor) -> Tensor:
    """This rank's shard, outside autograd. It shares memory with `tensor`."""
    return (of_torch.shard_of(tensor) if isinstance(tensor, DTensor) else tensor).detach()


def gradient_shards(parameters: Iterable[Tensor]) -> list[Tensor]:
    """This rank's shard of the gradient, for each parameter that has one."""
    return [local(parameter.grad) for parameter in parameters if parameter.grad is not None]


def owned(tensor: Tensor) -> list[range]:
    """The indices that this rank's shard covers in each dimension of `tensor`.

    The mesh's last axis splits first, and each axis splits as `torch.chunk` does.
    """
    ranges = [range(size) for size in tensor.shape or (1,)]  # a scalar counts as one element
    for mesh_axis, tensor_dim in reversed(cuts(tensor)):
        mesh: DeviceMesh = tensor.device_mesh  # type: ignore[attr-defined]
        chunk_size = math.ceil(len(ranges[tensor_dim]) / mesh.size(mesh_axis))
        start = mesh.get_local_rank(mesh_axis) * chunk_size
        ranges[tensor_dim] = ranges[tensor_dim][start : start + chunk_size]
    return ranges


def cuts(tensor: Tensor) -> list[tuple[int, int]]:
    """How `tensor` is sharded: a (mesh axis, tensor dimension) pair for each split. A plain tensor has none."""
    placements = getattr(tensor, "placements", ())
    return [(axis, placement.dim) for axis, placement in enumerate(placements) if hasattr(placement, "dim")]


def total_norm(tensors: Iterable[Tensor | None]) -> Tensor:
    """The L2 norm of all `tensors`. They may be sharded over different meshes, which torch's function refuses."""
    by_replicas: dict[int, list[Tensor]] = {}  # local shards, by the number of ranks that hold the same one
    for tensor in tensors:
        if tensor is None:
            continue
        shard_count = math.prod(tensor.device_mesh.size(axis) for axis, _ in cuts(tensor))  # type: ignore[attr-defined]
        by_replicas.setdefault(world() // shard_count, []).append(local(tensor))
    # The sum over ranks counts a shard once for each of its replicas, hence the division.
    squares = [torch.nn.utils.get_total_norm(shards).square() / replicas for replicas, shards in by_replicas.items()]
    return sum_over_ranks(sum(squares, torch.zeros(()))).sqrt()


def clip_gradients(parameters: Iterable[Tensor], max_norm: float, norm: Tensor) -> None:
    """Scale gradients whose `total_norm` is `norm` down to `max_norm`, with the arithmetic of torch's own clip."""
    scale = (max_norm / (norm + 1e-6)).clamp(max=1)
    of_torch.multiply_each(gradient_shards(parameters), scale.item())


def put(values: Any, device: torch.device) -> Tensor:
    """Copy numbers from the host to a tensor on `device`, without waiting for the device."""
    tensor = torch.tensor(np.asarray(values))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
