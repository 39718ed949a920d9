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
from common.rollouts.sampling.servers import Fault, Server

_BATCH_BYTES = 2**28
_UINT8, _FLOAT32, _SUM = 1, 7, 0  # in nccl.h


class _Id(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_ubyte * 128)]


class _Nccl:
    def __init__(self) -> None:
        has_device = distributed.device().type == "cuda"
        require(has_device, "--engine-sync nccl needs the trainer to be on GPUs. Leave it out to use a folder.")
        self._library, self._id, self._communicator = ctypes.CDLL("libnccl.so.2"), _Id(), ctypes.c_void_p()  # torch's
        self._device = distributed.device()
        self._stream = torch.cuda.Stream(self._device)
        self._call("GetUniqueId", ctypes.byref(self._id))
        self.meeting = {"nccl_unique_id_b64": base64.b64encode(bytes(self._id)).decode(), "packed": False}

    def join(self, size: int) -> None:
        torch.cuda.set_device(self._device)
        self._call("CommInitRank", ctypes.byref(self._communicator), size, self._id, 0)
        self._run("AllReduce", torch.zeros(1, device=self._device), _FLOAT32, _SUM)  # the workers' warm-up

    def send(self, tensor: Tensor) -> None:
        self._run("Broadcast", tensor.to(self._device).flatten().view(torch.uint8), _UINT8, 0)

    def close(self) -> None:
        if self._communicator:
            self._library.ncclCommAbort(self._communicator)

    def _run(self, name: str, tensor: Tensor, *how: int) -> None:
        at, stream = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_void_p(self._stream.cuda_stream)
        self._stream.wait_stream(torch.cuda.current_stream())
        self._call(name, at, at, ctypes.c_size_t(len(tensor)), *how, self._communicator, stream)
        self._stream.synchronize()

    def _call(self, name: str, *arguments: Any) -> None:
        if code := getattr(self._library, f"nccl{name}")(*arguments):
            raise RuntimeError(f"nccl{name} gave error {code}; NCCL_DEBUG=WARN says more")


TRANSPORTS: dict[str, Callable[[], Any]] = {"nccl": _Nccl}
"""By the name of the servers' weight-transfer backend."""


class Broadcast:
    """One group for all servers."""

    def __init__(self, servers: list[Server], backend: str, seconds: float) -> None:
        self._servers, self._seconds, self._worker, self._group = servers, seconds, loop.Worker(), TRANSPORTS[backend]()
        sizes = [loop.run(server.call("/get_world_size", seconds=seconds))["world_size"] for server in servers]
        places = ({"rank_offset": 1 + sum(sizes[:at]), "world_size": 1 + sum(sizes)} for at in range(len(sizes)))
        bodies = [{"init_info": self._group.meeting | place} for place in places]
        self._together("/init_weight_transfer_engine", bodies, lambda: self._group.join(1 + sum(sizes)))

    def send(self, tensors: Iterator[tuple[str, Tensor]]) -> None:
        self._run(map(self._start_update, self._servers))
        batch: dict[str, Tensor] = {}
        for name, tensor in tensors:
            batch[name] = tensor.contiguous()
            if sum(each.nbytes for each in batch.values()) >= _BATCH_BYTES:
                self._send(batch)
                batch = {}
        if batch:
            self._send(batch)
        self._together("/finish_weight_update", [{}] * len(self._servers), lambda: None)

    def close(self) -> None:
        self._worker.close()
        self._group.close()

    def _send(self, batch: dict[str, Tensor]) -> None:
        types = [str(tensor.dtype).removeprefix("torch.") for tensor in batch.values()]
        info = {"names": list(batch), "dtype_names": types, "shapes": [list(each.shape) for each in batch.values()]}
        bodies = [{"update_info": info}] * len(self._servers)
        self._together("/update_weights", bodies, lambda: list(map(self._group.send, batch.values())))

    async def _start_update(self, server: Server) -> None:
        """After an update that was cut short, a server starts no other until that one is finished."""
        try:
            await server.call("/start_weight_update", {}, self._seconds)
        except Fault:
            with suppress(Fault):  # with several workers, it may answer with the error of the call before
                await server.call("/finish_weight_update", {}, self._seconds)
            await server.call("/start_weight_update", {}, self._seconds)

    def _together(self, path: str, bodies: list[Any], ours: Callable[[], object]) -> None:
        """The servers answer only once we have done our part, which never times out by itself."""
        calls = [server.call(path, body, self._seconds) for server, body in zip(self._servers, bodies, strict=True)]
        self._run([*calls, self._worker.call(ours, self._seconds)])

    def _run(self, calls: Iterable[Coroutine[Any, Any, object]]) -> None:
        try:
            loop.run(loop.together(calls))
        except (Exception, loop.Overdue) as error:
            self.close()
            raise Fault(f"A server did not take the broadcast ({first_line([*error.args, error][0])})") from None
