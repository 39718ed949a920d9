"""Writes the safetensors files of a sharded model, each rank its share, in a folder that appears when whole."""

import functools
import heapq
import math
import os
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from common import distributed
from common.failure import StopTogether
from common.files import publish, sync, write_json
from common.hub import INDEX
from common.messages import Stop
from common.model.model import Model
from common.model.weights.gather import Copied, StoredChunks, as_stored
from common.model.weights.note import Digests, digests_of
from common.model.weights.read import chunks, has_non_finite
from common.model.weights.tensorfile import Shapes, Stored, write_header

_FILE_BYTES = 5 * 2**30
_MIN_BYTES_PER_WRITER = 2**28  # the bytes of an export that make it worth having one more rank write
_ROUND_BYTES = 2**29  # the most that a rank collects before all ranks write


class Staging:
    """Folders that are written under other names, and renamed once all are whole.

    All ranks write weights, and rank 0 writes the rest. If the disk fails a rank, that rank still takes part in
    gathering the tensors, and then all ranks stop together.
    """

    def __init__(self, folders: list[Path], durable: bool = True) -> None:
        self._folders = folders
        self._durable = durable
        self._disk_error = ""

    @staticmethod
    def partial(folder: Path) -> Path:
        """Returns the path that `folder` has while it is being written."""
        return folder.with_name(f".{folder.name}.partial")

    def on_rank_zero(self, write: Callable[..., Any], *args: Any) -> None:
        """Calls write(*args) on rank 0 alone. Like `on_this_rank`, it skips the call after a disk error."""
        if distributed.rank() == 0:
            self.on_this_rank(write, *args)

    def on_this_rank(self, write: Callable[..., Any], *args: Any) -> Any:
        """Returns write(*args), or None if that meets a disk error. After one disk error, all later calls are skipped.

        The error is only recorded here. All ranks raise it together, at the end of the `with` block.
        """
        if self._disk_error:
            return None
        try:
            return write(*args)
        except Exception as error:
            rust_errno = re.search(r"os error (\d+)", str(error))  # from tokenizers or safetensors
            if rust_errno:
                self._disk_error = os.strerror(int(rust_errno[1]))
            elif isinstance(error, OSError):
                self._disk_error = error.strerror or str(error)
            else:
                raise
            return None

    def __enter__(self) -> "Staging":
        self._remove_partial_folders()
        for folder in self._folders:
            self.on_rank_zero(os.makedirs, self.partial(folder))
        self._share_disk_error()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None:
            self._remove_partial_folders()
            return
        self._share_disk_error()
        rename = publish if self._durable else os.rename
        if not self._disk_error:  # a disk error on any rank leaves every folder unpublished
            for folder in self._folders:
                self.on_rank_zero(rename, self.partial(folder), folder)
        self._remove_partial_folders()
        disk_error = distributed.gather(self._disk_error)[0]  # rank 0 also knows whether renaming failed
        if disk_error:
            raise StopTogether(
                f"{self._folders[-1]} could not be written ({disk_error}). The likely cause is a full disk or quota. "
                "Free space and run the same command."
            )

    def _share_disk_error(self) -> None:
        """Waits for all ranks. If any of them had a disk error, all of them record it."""
        # No error is "", which sorts before any message. So `max` picks a message if there is one.
        self._disk_error = max(distributed.gather(self._disk_error))

    def _remove_partial_folders(self) -> None:
        if distributed.rank() == 0:
            for folder in self._folders:
                shutil.rmtree(self.partial(folder), ignore_errors=True)


class File(NamedTuple):
    """One safetensors file to be written."""

    name: str
    writer: int  # a rank
    keys: list[str]


def write_weights(
    model: Model,
    staging: Staging,
    folder: Path,
    dtype: torch.dtype,
    is_for_users: bool = False,
    between_writes: Callable[[], None] | None = None,
) -> Digests:
    """Writes the model's weights into `folder`. Every rank must call this.

    Each file has one writer, since a shared file system may mix up two nodes' writes to one file. A model that
    `is_for_users`, and not just for an inference engine, also gets the source's unused tensors. Its files are synced
    and hashed, and their digests returned.
    """
    shapes, stored_chunks, copied, unused = as_stored(model, dtype)
    if is_for_users:
        shapes |= {key: (stored.dtype, stored.shape) for key, stored in unused.items()}
        copied |= unused
    files = assign_files(shapes, least_share=_MIN_BYTES_PER_WRITER if is_for_users else 1)
    if len(files) > 1:
        _write_index(staging, folder, files, shapes)
    targets = _start_files(staging, folder, files, shapes)
    _write_in_rounds(staging, stored_chunks, files, shapes, targets, between_writes)
    _copy_tensors(staging, copied, targets)
    paths = {target.path for target in targets.values()} if is_for_users else set()
    return _sync_and_hash(staging, paths)


def assign_files(shapes: Shapes, least_share: int) -> list[File]:
    """Shares the tensors out among as many ranks as can write `least_share` bytes each, on average.

    Each tensor goes to the rank that has the fewest bytes so far: first any very large tensors, then the rest in order.
    """
    sizes = _sizes_in_bytes(shapes)
    total = sum(sizes.values())
    writer_count = max(1, min(distributed.world(), total // least_share))
    # A tensor below this size leaves the writer that gets it less than an eighth over an even share.
    very_large = total / writer_count / 8
    large_keys = [key for key, size in sizes.items() if size >= very_large]
    small_keys = [key for key, size in sizes.items() if size < very_large]

    heap = [(0, rank) for rank in range(writer_count)]  # (bytes so far, rank), with the fewest bytes first
    keys_by_file: dict[tuple[int, int], list[str]] = defaultdict(list)  # by rank, and by the file's number on that rank
    for key in large_keys + small_keys:
        bytes_so_far, rank = heap[0]
        heapq.heapreplace(heap, (bytes_so_far + sizes[key], rank))
        keys_by_file[rank, bytes_so_far // _FILE_BYTES].append(key)
    return [
        File(_file_name(number, len(keys_by_file)), rank, keys)
        for number, ((rank, _), keys) in enumerate(keys_by_file.items(), start=1)
    ]


def _file_name(number: int, count: int) -> str:
    return "model.safetensors" if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"


def _sizes_in_bytes(shapes: Shapes) -> dict[str, int]:
    return {key: dtype.itemsize * math.prod(shape) for key, (dtype, shape) in shapes.items()}


def _write_index(staging: Staging, folder: Path, files: list[File], shapes: Shapes) -> None:
    index = {
        "metadata": {"total_size": sum(_sizes_in_bytes(shapes).values())},
        "weight_map": {key: file.name for file in files for key in file.keys},
    }
    staging.on_rank_zero(write_json, folder / INDEX, index)


def _start_files(staging: Staging, folder: Path, files: list[File], shapes: Shapes) -> dict[str, Stored]:
    """Writes the headers of this rank's files, and returns the tensors that this rank has to fill in, by key."""
    targets: dict[str, Stored] = {}
    for file in files:
        if file.writer == distributed.rank():
            file_shapes = {key: shapes[key] for key in file.keys}
            staging.on_this_rank(functools.partial(os.makedirs, folder, exist_ok=True))
            targets |= staging.on_this_rank(write_header, folder / file.name, file_shapes) or {}
    return targets


def _write_in_rounds(
    staging: Staging,
    stored_chunks: StoredChunks,
    files: list[File],
    shapes: Shapes,
    targets: dict[str, Stored],
    between_writes: Callable[[], None] | None,
) -> None:
    """Fills in this rank's `targets`. All ranks gather every chunk, and each keeps the chunks of its own files.

    `targets` has, by key, the tensors of this rank's files, which have a header but no values yet.
    A round ends when some rank has collected enough. Then all ranks write at once, so that none waits for another.
    """
    writer_by_key = {key: file.writer for file in files for key in file.keys}
    has_several_writers = any(file.writer != 0 for file in files)
    round_bytes = _ROUND_BYTES if has_several_writers else 0  # a lone writer writes each chunk as it comes
    pending: list[tuple[str, int, Tensor]] = []
    pending_bytes = Counter[int]()  # by writer. Every rank counts for all, so all end a round at the same chunk

    def end_round() -> None:
        if between_writes:
            between_writes()
        while pending:
            key, first_row, values = pending.pop()
            if has_non_finite(values):
                raise Stop(f"{key} became non-finite in the last update, so no model was written. Lower --lr.")
            staging.on_this_rank(targets[key].write, values, first_row)
        pending_bytes.clear()

    for key, first_row, values in stored_chunks:
        dtype, _ = shapes[key]
        if key in targets:
            pending.append((key, first_row, values.to(dtype)))
        writer = writer_by_key[key]
        pending_bytes[writer] += values.numel() * dtype.itemsize
        if pending_bytes[writer] >= round_bytes:
            end_round()
    end_round()


def _copy_tensors(staging: Staging, copied: Copied, targets: dict[str, Stored]) -> None:
    for key in copied.keys() & targets.keys():
        source = copied[key]
        row_count = source.shape[0] if source.shape else 1
        for rows in chunks(source.shape, range(row_count)):
            staging.on_this_rank(targets[key].write, source.read(rows), rows.start)


def _sync_and_hash(staging: Staging, paths: set[Path]) -> Digests:
    """Syncs and hashes this rank's `paths`, and returns all ranks' digests. Every rank must call this."""
    for path in paths:
        staging.on_this_rank(sync, path)
    by_rank = distributed.gather(staging.on_this_rank(digests_of, paths) or {})
    return {name: digest for digests in by_rank for name, digest in digests.items()}
