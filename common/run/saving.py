"""Writes checkpoints beside training, which goes on as soon as the state has been copied."""

import copy
import shutil
import warnings
from collections import ChainMap
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor

from common import distributed, memory
from common.files import file_digest, publish, write_json
from common.messages import Stop
from common.run import checkpoint, state

# torch warns when it writes over a partial folder that a killed run has left.
warnings.filterwarnings("ignore", module="torch.distributed.checkpoint")


class Saver:
    """Writes one checkpoint at a time, and then deletes old ones. Every rank makes one, and makes the same calls."""

    def __init__(self, root: Path, keep: int, spared_steps: Collection[int]) -> None:
        self._root = root
        self._keep = keep
        self._spared_steps = spared_steps
        self._group = distributed.background_group()
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    @memory.phase("saving a checkpoint")
    def save(
        self, step: int, tensors: dict[str, Tensor], watch_states: dict[str, Any], run_state: bytes, may_go_on: bool
    ) -> None:
        """Write root/step-N. If training `may_go_on` and the host has room, write a copy in the background."""
        self.wait()
        in_background = may_go_on and _has_room_for_a_copy(tensors.values())
        if in_background:
            tensors = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
        self._writing = self._thread.submit(self._write, step, tensors, copy.deepcopy(watch_states), run_state)
        if not in_background:
            self.wait()

    def wait(self) -> None:
        """Wait until the last checkpoint is whole, and raise if it could not be written."""
        if self._writing:
            self._writing.exception()  # blocks until the write has ended
            self.raise_if_failed()

    def raise_if_failed(self) -> None:
        """Raise the error of a write that has failed, once. This does not wait."""
        if self._writing and self._writing.done():
            ended = self._writing
            self._writing = None
            ended.result()

    def _write(self, step: int, tensors: dict[str, Tensor], watch_states: dict[str, Any], run_state: bytes) -> None:
        """Write a checkpoint on the background thread. All ranks succeed or fail together."""
        distributed.use_this_ranks_device()
        partial = self._root / f".step-{step}.partial"
        problem = self._write_tensors(partial, tensors)
        if problem is None:
            tensors.clear()  # frees the copy
            digests = self._gather_digests(partial)
            if distributed.rank() == 0:
                problem = self._publish(partial, step, digests, watch_states, run_state)
            problem = distributed.gather(problem, self._group)[0]  # rank 0's
        if problem:
            shutil.rmtree(partial, ignore_errors=True)
            raise Stop(
                f"Step {step}: the checkpoint could not be written to {self._root} ({problem}). The likely cause is a "
                "full disk or quota. Free space and run the same command: it continues from "
                f"{checkpoint.newest(self._root) or 'the start'}."
            )

    def _write_tensors(self, partial: Path, tensors: dict[str, Tensor]) -> str | None:
        """Write this rank's shards. Returns what went wrong on any rank, or None."""
        writer = dcp.FileSystemWriter(partial, per_thread_copy_ahead=0)
        try:
            dcp.save(tensors, storage_writer=writer, process_group=self._group)
        except dcp.CheckpointException as error:  # torch raises it on all ranks
            cause = checkpoint.first_cause(error)
            if memory.is_out_of_memory(cause):
                raise cause from None
            return str(cause.__context__ or cause)
        return None

    def _gather_digests(self, partial: Path) -> dict[str, str]:
        """The digest of every shard file. Each rank hashes what it wrote, as NFS may not show it other nodes' yet."""
        local_digests = {path.name: file_digest(path) for path in partial.glob(f"__{distributed.rank()}_*.distcp")}
        return dict(ChainMap(*distributed.gather(local_digests, self._group)))

    def _publish(
        self, partial: Path, step: int, shard_digests: dict[str, str], watch_states: dict[str, Any], run_state: bytes
    ) -> str | None:
        """On rank 0, add the manifest, give the checkpoint its name and prune. Returns what went wrong, or None."""
        digests = dict(shard_digests)
        try:
            if run_state:
                (partial / state.FILE).write_bytes(run_state)
                digests[state.FILE] = file_digest(partial / state.FILE)
            digests[".metadata"] = file_digest(partial / ".metadata")
            files = dict(sorted(digests.items()))
            manifest = {"format": checkpoint.FORMAT, "step": step, "files": files, "watches": watch_states}
            write_json(partial / checkpoint.MANIFEST, manifest)
            publish(partial, self._root / f"step-{step}")
            checkpoint.prune(self._root, self._keep, self._spared_steps)
        except OSError as error:
            return str(error)
        return None


def _has_room_for_a_copy(tensors: Collection[Tensor]) -> bool:
    """Whether host memory can take a copy of this rank's shards.

    A copy of tensors on a GPU costs nothing extra, because torch's writer would hold them all on the host in any case.
    Offloaded tensors would be on the host twice. Scalars, such as Adam's step counts, are too small to matter.
    """
    shards = [distributed.local(tensor) for tensor in tensors]
    if distributed.device().type == "cuda":
        return all(shard.is_cuda or shard.numel() <= 1 for shard in shards)
    return sum(shard.nbytes for shard in shards) < memory.spare_bytes()
