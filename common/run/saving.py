"""Writes checkpoints beside training, which goes on as soon as the state has been copied."""

import copy
import io
import shutil
import warnings
from collections import ChainMap
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
import xxhash
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystem

from common import distributed, memory
from common.files import file_digest, publish, write_json
from common.messages import Stop
from common.run import checkpoint, state

warnings.filterwarnings("ignore", module="torch.distributed.checkpoint")  # of a folder that a killed run left


class Saver:
    """Every rank makes one, and makes the same calls. One checkpoint is written at a time, and then old ones go."""

    def __init__(self, root: Path, keep: int, spared: Collection[int]) -> None:
        self._root, self._keep, self._spared = root, keep, spared
        self._group, self._thread = distributed.background_group(), ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    @memory.phase("saving a checkpoint")
    def save(self, step: int, tensors: dict[str, Tensor], watches: Any, own_state: bytes, may_go_on: bool) -> None:
        """Write root/step-N. If training `may_go_on`, and there is room for a copy, this returns once that is made."""
        self.wait()
        if is_copied := may_go_on and _has_room_for_a_copy(tensors.values()):
            tensors = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
        self._writing = self._thread.submit(self._write, step, tensors, copy.deepcopy(watches), own_state)
        if not is_copied:
            self.wait()

    def wait(self) -> None:
        """Until the last checkpoint is whole. If it could not be written, this says so."""
        if self._writing:
            self._writing.exception()
            self.raise_if_failed()

    def raise_if_failed(self) -> None:
        if self._writing and self._writing.done():
            written, self._writing = self._writing, None
            written.result()

    def _write(self, step: int, tensors: dict[str, Tensor], watches: Any, own_state: bytes) -> None:
        distributed.use_this_ranks_device()
        partial = self._root / f".step-{step}.partial"
        writer = dcp.FileSystemWriter(partial, per_thread_copy_ahead=0)
        writer.fs = files = _HashingFiles()
        try:
            dcp.save(tensors, storage_writer=writer, process_group=self._group)
        except dcp.CheckpointException as error:  # on all ranks
            cause = next(iter(error.failures.values()))[0]
            if memory.is_out_of_memory(cause):
                raise cause from None
            problem = str(cause.__context__ or cause)
        else:
            tensors.clear()
            # Each rank lists its own files, because NFS may not show it those of other nodes yet.
            mine = {name: own.hexdigest() for name, own in files.hashes.items() if name.endswith(".distcp")}
            digests = dict(ChainMap(*distributed.gather(mine, self._group)))
            problem = self._publish(partial, step, digests, watches, own_state) if distributed.rank() == 0 else ""
            problem = distributed.gather(problem, self._group)[0]
        if problem:
            shutil.rmtree(partial, ignore_errors=True)
            earlier = checkpoint.listed(self._root)
            raise Stop(
                f"Step {step}: the checkpoint could not be written to {self._root} ({problem}). The likely cause is a "
                "full disk or quota. Free space and run the same command: it continues from "
                f"{earlier[0] if earlier else 'the start'}."
            )

    def _publish(self, partial: Path, step: int, digests: dict[str, str], watches: Any, own_state: bytes) -> str:
        """Returns what went wrong, if anything did."""
        try:
            if own_state:
                (partial / state.FILE).write_bytes(own_state)
            small = [".metadata", state.FILE] if own_state else [".metadata"]
            listed = dict(sorted((digests | {name: file_digest(partial / name) for name in small}).items()))
            manifest = {"format": checkpoint.FORMAT, "step": step, "files": listed, "watches": watches}
            write_json(partial / checkpoint.MANIFEST, manifest)
            publish(partial, self._root / f"step-{step}")
            checkpoint.prune(self._root, self._keep, self._spared)
        except OSError as error:
            return str(error)
        return ""


def _has_room_for_a_copy(tensors: Collection[Tensor]) -> bool:
    """torch's writer holds all of a GPU's tensors on the host in any case. Offloaded ones would be there twice."""
    shards = [distributed.local(tensor) for tensor in tensors]
    if distributed.device().type == "cuda":
        return all(shard.is_cuda or shard.numel() <= 1 for shard in shards)
    return sum(shard.nbytes for shard in shards) < memory.spare_bytes()


class _HashingFiles(FileSystem):
    """Each file is hashed as it is written, so that none is read back."""

    def __init__(self) -> None:
        self.hashes: dict[str, xxhash.xxh3_128] = {}

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[io.IOBase]:
        self.hashes[Path(path).name] = hashed = xxhash.xxh3_128()

        class Stream(io.BufferedWriter):
            def write(self, data: Any) -> int:
                hashed.update(data)
                return super().write(data)

        with Stream(io.FileIO(path, "w")) as stream:
            yield stream
