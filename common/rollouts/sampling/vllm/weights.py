"""Gets the policy's weights to the servers: as a LoRA adapter, through a folder, or by a broadcast."""

import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from common import distributed
from common.model import Model
from common.model.weights import export
from common.model.weights.gather import whole_tensors
from common.rollouts.sampling.vllm.broadcast import Broadcast
from common.rollouts.sampling.vllm.fanout import on_each_server, on_rank_0
from common.rollouts.sampling.vllm.servers import Fault, Server, ServerSettings


class Update(NamedTuple):
    """One attempt to send weights."""

    label: str  # under which the servers know these weights
    version: int  # the training step
    fresh_servers: list[Server]  # those without any weights of this run, as at the start or after a restart
    backend: str  # the servers' weight-transfer backend


class WeightSender:
    """Sends updates, and removes them from `folder` and from the servers once no request can need them."""

    def __init__(
        self, servers: list[Server], settings: ServerSettings, folder: Path, timeout: float, staleness: int
    ) -> None:
        self.folder = folder
        self._servers = servers
        self._settings = settings
        self._timeout = timeout
        self._staleness = staleness
        self._kept = deque[Update]()  # the updates not yet removed, oldest first; only rank 0 has any
        self._broadcast: Broadcast | None = None

    def send(self, policy: Model, update: Update) -> None:
        """Send the policy's weights. Every rank must call this.

        A server whose update failed stays paused, so that nothing is sampled from half-updated weights.
        """
        if self._settings.sync == "nccl":
            tensors = whole_tensors(policy)
            # Every rank takes part in gathering the tensors, so each must exhaust the iterator, as the deque does.
            on_rank_0(lambda: self._apply(update, tensors), on_all_ranks=lambda: deque(tensors, maxlen=0))
            return
        if self._settings.lora_rank:
            export.export_adapter(policy, self.folder / update.label)
        else:
            export.export_weights(policy, self.folder / update.label)
        on_rank_0(lambda: self._apply(update, tensors=None))

    def remove_all(self) -> None:
        """Remove the updates that were sent, and any that an earlier run left in the folder."""
        if distributed.rank() == 0:
            while self._kept:
                self._remove(self._kept.popleft().label)
            shutil.rmtree(self.folder, ignore_errors=True)

    def _apply(self, update: Update, tensors: Iterator[tuple[str, Tensor]] | None) -> None:
        """Have the servers load an update: from `tensors` if they are given, and otherwise from its folder."""
        path = str(self.folder / update.label)
        self.folder.mkdir(exist_ok=True)
        self._kept.append(update)
        if self._settings.lora_rank:
            self._post("/v1/load_lora_adapter", {"lora_name": update.label, "lora_path": path})
        else:
            self._post("/pause?mode=keep&clear_cache=true", {})
            on_each_server(update.fresh_servers, self._reset_weights)
            if tensors is None:
                self._post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})
            else:
                self._send_by_broadcast(update, tensors)
        self._post("/update_weight_version", {"new_version": update.label})
        self._post("/resume", {})
        self._remove_outdated(update.version)

    def _post(self, route: str, body: Any) -> None:
        on_each_server(self._servers, lambda server: server.call(route, body, self._timeout))

    async def _reset_weights(self, server: Server) -> None:
        """Wipe the weights that a server started with, or a tensor that never arrives would stay nearly right."""
        with suppress(Fault):
            await server.call("/weight_checker", {"action": "reset"}, self._timeout)

    def _send_by_broadcast(self, update: Update, tensors: Iterator[tuple[str, Tensor]]) -> None:
        broadcast = self._broadcast
        self._broadcast = None  # restored only on success, so that a failed broadcast is not used again
        if broadcast and update.fresh_servers:  # a restarted server is not in the old communicator
            broadcast.close()
        if not broadcast or update.fresh_servers:
            broadcast = Broadcast(self._servers, update.backend, self._timeout)
        broadcast.send(tensors)
        self._broadcast = broadcast

    def _remove_outdated(self, version: int) -> None:
        """Keep the latest update, and any adapter that may be in use: a request keeps its adapter until it ends."""
        while len(self._kept) > 1:
            if self._settings.lora_rank and self._kept[0].version >= version - self._staleness:
                return
            self._remove(self._kept.popleft().label)

    def _remove(self, label: str) -> None:
        if self._settings.lora_rank:
            body = {"lora_name": label}
            with suppress(Fault):
                on_each_server(self._servers, lambda server: server.call("/v1/unload_lora_adapter", body, 30))
        shutil.rmtree(self.folder / label, ignore_errors=True)
