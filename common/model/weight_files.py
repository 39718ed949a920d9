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
from common.model.note import Digests, digests_of
from common.model.stored_rows import Shapes, as_stored
from common.model.tensorfile import Stored, lay_out
from common.model.weights import chunks

_FILE_BYTES = 5 * 2**30
_LEAST_SHARE = 2**28  # bytes of an export that are worth another rank's files
_ROUND_BYTES = 2**29  # that a rank collects at most before all write


class Staging:
    """Folders that get their names once all are whole. All ranks write weights, and rank 0 the rest.

    If the disk fails a rank, it still takes part in gathering the tensors, and then all ranks stop together.
    """

    def __init__(self, folders: list[Path], durable: bool = True) -> None:
        self._folders, self._durable, self._problem = folders, durable, ""

    @staticmethod
    def partial(folder: Path) -> Path:
        return folder.with_name(f".{folder.name}.partial")

    def write(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """On rank 0."""
        return None if distributed.rank() else self.write_here(work, *arguments)

    def write_here(self, work: Callable[..., Any], *arguments: Any) -> Any:
        if self._problem:
            return None
        try:
            return work(*arguments)
        except Exception as error:
            in_rust = re.search(r"os error (\d+)", str(error))  # as tokenizers and safetensors put it
            if not (in_rust or isinstance(error, OSError)):
                raise
            self._problem = os.strerror(int(in_rust[1])) if in_rust else getattr(error, "strerror", "") or str(error)

    def __enter__(self) -> "Staging":
        self._discard()
        for folder in self._folders:
            self.write(os.makedirs, self.partial(folder))
        self._agree()
        return self

    def _agree(self) -> None:
        """Wait for all ranks, and learn of any one's problem."""
        self._problem = max(distributed.gather(self._problem))

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._agree()
        for folder in self._folders if kind is None else ():
            self.write(publish if self._durable else os.rename, self.partial(folder), folder)
        self._discard()
        if kind is None and (problem := distributed.gather(self._problem)[0]):
            raise StopTogether(
                f"{self._folders[-1]} could not be written ({problem}). The likely cause is a full disk or quota. Free "
                "space and run the same command."
            )

    def _discard(self) -> None:
        for folder in self._folders if distributed.rank() == 0 else ():
            shutil.rmtree(self.partial(folder), ignore_errors=True)


def write_weights(model: Model, staging: Staging, folder: Path, dtype: torch.dtype, is_export: bool = False) -> Digests:
    """Each rank writes files of its own, since a shared file system may mix up two nodes' writes to one.

    All ranks gather every tensor, and each keeps its own. All write at the same moments, so none waits.
    Of an export, each also hashes its own files.
    """
    shapes, rows, unused = as_stored(model, dtype)
    unused = unused if is_export else []
    shapes |= {stored.key: (stored.dtype, stored.shape) for stored in unused}
    files = deal_files(shapes, least_share=_LEAST_SHARE if is_export else 1)
    writers = {key: file.writer for file in files for key in file.keys}
    if files[1:]:
        index = {"metadata": {"total_size": sum(map(_bytes, shapes.values()))}}
        staging.write(write_json, folder / INDEX, index | {"weight_map": {k: f.name for f in files for k in f.keys}})
    mine: dict[str, Stored] = {}
    for file in (file for file in files if file.writer == distributed.rank()):
        staging.write_here(functools.partial(os.makedirs, folder, exist_ok=True))
        mine |= staging.write_here(lay_out, folder / file.name, {key: shapes[key] for key in file.keys}) or {}

    kept: list[tuple[str, int, Tensor]] = []

    def write_what_is_kept() -> None:
        while kept:
            key, first_row, values = kept.pop()
            if values.is_floating_point() and not values.sum(dtype=torch.float32).isfinite():
                raise Stop(f"{key} became non-finite in the last update, so no model was written. Lower --lr.")
            staging.write_here(mine[key].write, values, first_row)

    collected, at_most = Counter[int](), _ROUND_BYTES if any(writers.values()) else 0
    for key, first_row, values in rows:
        if key in mine:
            kept.append((key, first_row, values.to(shapes[key][0])))
        collected[writers[key]] += values.numel() * shapes[key][0].itemsize
        if collected[writers[key]] >= at_most:
            write_what_is_kept()
            collected.clear()
    write_what_is_kept()
    for stored in (stored for stored in unused if stored.key in mine):
        for part in chunks(torch.empty(stored.shape, device="meta"), range(stored.shape[0] if stored.shape else 1)):
            staging.write_here(mine[stored.key].write, stored.read(part), part.start)
    paths = {stored.path for stored in mine.values() if is_export}
    for path in paths:
        staging.write_here(sync, path)
    by_rank = distributed.gather(staging.write_here(digests_of, paths) or {})
    return {name: entry for digests in by_rank for name, entry in digests.items()}


class File(NamedTuple):
    name: str
    writer: int
    keys: list[str]


def deal_files(shapes: Shapes, least_share: int) -> list[File]:
    """Each tensor goes to the rank that has least so far: first any very large ones, and then the rest in order."""
    total = sum(map(_bytes, shapes.values()))
    count = max(1, min(distributed.world(), total // least_share))
    loads = [(0, rank) for rank in range(count)]
    files: dict[tuple[int, int], list[str]] = defaultdict(list)
    for key, entry in sorted(shapes.items(), key=lambda item: _bytes(item[1]) < total / count / 8):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + _bytes(entry), rank))
        files[load // _FILE_BYTES, rank].append(key)
    names = (
        [f"model-{number + 1:05}-of-{len(files):05}" for number in range(len(files))] if len(files) > 1 else ["model"]
    )
    return [
        File(f"{name}.safetensors", rank, keys) for name, ((_, rank), keys) in zip(names, files.items(), strict=True)
    ]


def _bytes(entry: tuple[torch.dtype, tuple[int, ...]]) -> int:
    return entry[0].itemsize * math.prod(entry[1])
