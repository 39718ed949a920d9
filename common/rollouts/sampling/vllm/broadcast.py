"""Sends weights from rank 0 to every worker of the servers, through vLLM's weight-transfer routes.

The workers join a bare NCCL communicator, which torch's process groups cannot, so NCCL is called directly.
"""

import base64
import ctypes
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from common import distributed
from common.messages import first_line, require
from common.rollouts import loop
from common.rollouts.sampling.vllm.servers import Fault, Server

_BATCH_BYTES = 2**28
_UINT8, _FLOAT32, _SUM = 1, 7, 0  # in nccl.h
_TRAINER_RANK = 0


class _UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_ubyte * 128)]


class _Nccl:
    """A NCCL communicator in which the trainer is rank 0."""

    def __init__(self) -> None:
        has_device = distributed.device().type == "cuda"
        require(has_device, "--engine-sync nccl needs the trainer to be on GPUs. Leave it out to use a folder.")
        self._library = ctypes.CDLL("libnccl.so.2")  # the one that torch has loaded
        self._id = _UniqueId()
        self._communicator = ctypes.c_void_p()
        self._device = distributed.device()
        self._stream = torch.cuda.Stream(self._device)
        self._call("GetUniqueId", ctypes.byref(self._id))
        self.meeting = {"nccl_unique_id_b64": base64.b64encode(bytes(self._id)).decode(), "packed": False}
        """What the servers' workers need to join the communicator."""

    def join(self, size: int) -> None:
        torch.cuda.set_device(self._device)
        self._call("CommInitRank", ctypes.byref(self._communicator), size, self._id, _TRAINER_RANK)
        # The workers warm up with an all-reduce, which needs every rank.
        self._collective("AllReduce", torch.zeros(1, device=self._device), _FLOAT32, _SUM)

    def send(self, tensor: Tensor) -> None:
        self._collective("Broadcast", tensor.to(self._device).flatten().view(torch.uint8), _UINT8, _TRAINER_RANK)

    def close(self) -> None:
        if self._communicator:
            self._library.ncclCommAbort(self._communicator)

    def _collective(self, name: str, tensor: Tensor, dtype: int, op_or_root: int) -> None:
        """Run a collective in place on a flat tensor, and wait for it."""
        buffer = ctypes.c_void_p(tensor.data_ptr())
        stream = ctypes.c_void_p(self._stream.cuda_stream)
        self._stream.wait_stream(torch.cuda.current_stream())
        self._call(name, buffer, buffer, ctypes.c_size_t(len(tensor)), dtype, op_or_root, self._communicator, stream)
        self._stream.synchronize()

    def _call(self, name: str, *arguments: Any) -> None:
        code = getattr(self._library, f"nccl{name}")(*arguments)
        if code:
            raise RuntimeError(f"nccl{name} gave error {code}; NCCL_DEBUG=WARN says more")


TRANSPORTS: dict[str, Callable[[], Any]] = {"nccl": _Nccl}
"""The kinds of communicator, by the name of the servers' weight-transfer backend."""


class Broadcast:
    """One communicator that holds the trainer and the workers of all servers."""

    def __init__(self, servers: list[Server], backend: str, seconds: float) -> None:
        self._servers = servers
        self._seconds = seconds
        self._worker = loop.Worker()
        self._transport = TRANSPORTS[backend]()
        worker_counts = [loop.run(server.call("/get_world_size", seconds=seconds))["world_size"] for server in servers]
        world_size = 1 + sum(worker_counts)  # the trainer, then each server's workers
        bodies = []
        for index in range(len(servers)):
            ranks = {"rank_offset": 1 + sum(worker_counts[:index]), "world_size": world_size}
            bodies.append({"init_info": self._transport.meeting | ranks})
        self._post_during("/init_weight_transfer_engine", bodies, lambda: self._transport.join(world_size))

    def send(self, tensors: Iterator[tuple[str, Tensor]]) -> None:
        self._run_all(map(self._start_update, self._servers))
        batch: dict[str, Tensor] = {}
        for name, tensor in tensors:
            batch[name] = tensor.contiguous()
            if sum(batched.nbytes for batched in batch.values()) >= _BATCH_BYTES:
                self._send_batch(batch)
                batch = {}
        if batch:
            self._send_batch(batch)
        self._post_during("/finish_weight_update", [{}] * len(self._servers), lambda: None)

    def close(self) -> None:
        self._worker.close()
        self._transport.close()

    def _send_batch(self, batch: dict[str, Tensor]) -> None:
        def broadcast() -> None:
            for tensor in batch.values():
                self._transport.send(tensor)

        info = {
            "names": list(batch),
            "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in batch.values()],
            "shapes": [list(tensor.shape) for tensor in batch.values()],
        }
        self._post_during("/update_weights", [{"update_info": info}] * len(self._servers), broadcast)

    async def _start_update(self, server: Server) -> None:
        """Start an update. A server refuses while an earlier update is unfinished, so finish that one and retry."""
        try:
            await server.call("/start_weight_update", {}, self._seconds)
        except Fault:
            with suppress(Fault):  # with several workers, it may answer with the error of the call before
                await server.call("/finish_weight_update", {}, self._seconds)
            await server.call("/start_weight_update", {}, self._seconds)

    def _post_during(self, path: str, bodies: list[Any], trainers_part: Callable[[], object]) -> None:
        """Post to every server while a thread does the trainer's part, because they answer only once that is done.

        The trainer's part never times out by itself, so it runs under a time limit.
        """
        calls = [server.call(path, body, self._seconds) for server, body in zip(self._servers, bodies, strict=True)]
        self._run_all([*calls, self._worker.call(trainers_part, self._seconds)])

    def _run_all(self, calls: Iterable[Coroutine[Any, Any, object]]) -> None:
        try:
            loop.run(loop.together(calls))
        except (Exception, loop.Overdue) as error:
            self.close()
            cause = error.args[0] if error.args else error
            raise Fault(f"A server did not take the broadcast ({first_line(cause)})") from None
