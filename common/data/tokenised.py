"""Tokenises files once, in parallel, into a memory-mapped cache that ranks and later runs share."""

import itertools
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from filelock import FileLock
from torch.utils.data import DataLoader
from tqdm import tqdm

from common.data.chat import Chat
from common.data.columns import known_names
from common.data.encoder import RECORD, TOO_LONG, TURN, Chunk, Encoder, Reading
from common.data.groups import Group, Size
from common.data.masks import Census
from common.data.readers import Row
from common.data.sources import Source
from common.data.stored_group import StoredGroup
from common.files import cache_dir, code_digest, digest, file_digest, publish, read_json, unpickle, write_json
from common.messages import Stop, require, warn

_CHUNK_ROWS = 512
_MAX_WORKERS = 16
_COLUMN_TYPES = [f"datetime.{name}" for name in ("date", "time", "datetime", "timedelta", "timezone")]
_COLUMN_TYPES += ["decimal.Decimal", "uuid.UUID"]
_FILES = ("records", "tokens", "sizes", "turns", "extras")


class Tokenised:
    """Every row of a source, the unusable ones too."""

    def __init__(self, source: Source, chat: Chat, reading: Reading) -> None:
        import transformers

        self.source, self._chat, self._reading = source, chat, reading
        code = code_digest(), transformers.__version__
        versions = [_version(path) for path in source.files]
        key = digest([content for content, *_ in versions], source.bounds, chat.fingerprint, reading, code)
        folder = cache_dir("data") / key
        if not (summary := _summary(folder)):
            encoder = Encoder(chat, reading, {str(path): index for index, path in enumerate(source.files)})
            try:
                with FileLock(folder.with_suffix(".lock")):  # one process builds; the others wait here, then read
                    if not _summary(folder):
                        _build(folder, source, versions, encoder)
            except OSError as error:
                remedy = "Point PLAINTUNE_CACHE at a folder that can be written and has space."
                raise Stop(f"Cannot write the cache {folder.parent}: {error.strerror}. {remedy}") from None
            summary = read_json(folder / "summary.json")
        self.records = np.fromfile(folder / "records.bin", RECORD)
        self.turns = _mapped(folder / "turns.bin", TURN)
        self._tokens = _mapped(folder / "tokens.bin", np.int32)
        self._sizes = _mapped(folder / "sizes.bin", np.int32).reshape(-1, len(Size._fields))
        self._extras = _mapped(folder / "extras.bin", np.uint8)
        self.fingerprint: str = summary["fingerprint"]  # of the ids and columns, however the files were saved
        self.columns_fingerprint: str = summary["columns"]  # of the columns which that leaves out
        self.labels: list[str] = summary["labels"]
        self.file_notes: dict[str, int] = summary["file_notes"]
        self.unused: dict[str, int] = dict(summary["unused"])
        self.doubts: dict[str, tuple[int, str]] = summary["doubts"]
        """The fields and columns that may be masks, each with a row that shows it and a message."""
        self._units: list[str] = summary["units"]
        self.lengths = self.records["lengths"][:, : 1 + reading.responses]
        counts = np.stack([self.records["stored"], self.records["sequences"]], 1)
        self._starts = np.concatenate([[(0, 0)], counts.cumsum(0, dtype=np.int64)])  # in the tokens, and in the sizes
        self._extra_ends = self.records["extra_bytes"].cumsum()

    def in_full(self) -> "Tokenised":
        """With the rows that are far too long tokenised too. The fingerprints in the runs of 0.1.0 cover those."""
        if TOO_LONG not in self.labels:
            return self
        return Tokenised(self.source, self._chat, self._reading._replace(most_tokens=None))

    def group(self, row: int) -> Group:
        (start, first), (end, last) = self._starts[row : row + 2].tolist()
        return StoredGroup(self._tokens[start:end], self._sizes[first:last], (self, row))

    def extra(self, row: int) -> dict[str, Any]:
        """The prompt as text or messages, and the other columns as written."""
        end = self._extra_ends[row]
        return unpickle(self._extras[end - self.records["extra_bytes"][row] : end].tobytes(), _COLUMN_TYPES)

    def where(self, row: int) -> str:
        file = self.records["file"][row]
        return f"{self.source.files[file]} {self._units[file]} {self.records['number'][row]}"


def _mapped(path: Path, dtype: Any) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)


def _version(path: Path) -> tuple[str, int]:
    """The content, and the time too, because it may have been changed and changed back."""
    written = path.stat().st_mtime_ns
    return file_digest(path), written


def _summary(folder: Path) -> dict[str, Any]:
    """Empty unless every byte of the cache is as it was written."""
    try:
        summary = read_json(folder / "summary.json")
        whole = summary.pop("digest") == digest(summary)
        return summary if whole and all(file_digest(folder / n) == d for n, d in summary["files"].items()) else {}
    except (Stop, OSError, LookupError, AttributeError, TypeError):
        return {}


def _build(folder: Path, source: Source, versions: list[Any], encoder: Encoder) -> None:
    partial = folder.with_suffix(".partial")
    if folder.exists():
        warn(f"The cache {folder} is damaged, so it is being built again.")
    for stale in (folder, partial):
        shutil.rmtree(stale, ignore_errors=True)
    partial.mkdir()
    file_notes: Counter[str] = Counter()
    unused: Counter[str] = Counter()
    units, census = dict.fromkeys(map(str, source.files), "line"), Census()

    def rows() -> Iterator[Row]:
        known = known_names(encoder.reading.columns) | ({"text"} if encoder.reading.every_turn else set())
        for row in source.rows(known, file_notes):
            units[row.file] = row.unit
            yield row

    numbers, done = {"": 0}, 0
    hashes = [xxhash.xxh3_128() for _ in range(5)]
    try:
        with ExitStack() as stack:
            files = (stack.enter_context((partial / f"{name}.bin").open("wb")) for name in _FILES)
            records, tokens, sizes, turns, extras = files
            title = f"tokenising {source.files[0].name}"
            progress = stack.enter_context(tqdm(desc=title, unit=" rows", delay=2, mininterval=1, leave=False))
            for chunk in _encode_all(rows(), encoder):
                if isinstance(chunk, Stop):
                    raise chunk
                for column, labels in zip(("dropped", "notes"), zip(*chunk.labels, strict=True), strict=True):
                    chunk.records[column] = [numbers.setdefault(label, len(numbers)) for label in labels]
                records.write(chunk.records.tobytes())
                tokens.write(np.array(chunk.stored, np.int32).tobytes())
                sizes.write(np.array(chunk.sizes, np.int32).tobytes())
                turns.write(np.array(chunk.turns, TURN).tobytes())
                extras.write(chunk.extras)
                for state, data in zip(hashes, chunk.hashed, strict=True):
                    state.update(data)
                unused += chunk.unused
                census.add(chunk.census, first_row=done)
                done += len(chunk.records)
                progress.update(len(chunk.records))
        for path, version in zip(source.files, versions, strict=True):
            require(_version(path) == version, f"{path} changed while it was read. Run again once it is written.")
        summary = {
            "files": {path.name: file_digest(path) for path in partial.iterdir()},
            "unused": list(unused.items()),
            "fingerprint": digest([state.hexdigest() for state in hashes[:4]]),
            "columns": hashes[4].hexdigest(),
            "labels": list(numbers)[1:],
            "file_notes": dict(+file_notes),
            "units": list(units.values()),
            "doubts": census.doubts(),
        }
        write_json(partial / "summary.json", summary | {"digest": digest(summary)})
        publish(partial, folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _encode_all(rows: Iterator[Row], encoder: Encoder) -> Iterator[Chunk | Stop]:
    """Chunks in file order, with only a few in flight. The first is encoded here, so small files start no workers."""
    chunks = iter(lambda: list(itertools.islice(rows, _CHUNK_ROWS)), [])
    yield from map(encoder.__getitem__, itertools.islice(chunks, 1))
    if second := next(chunks, None):
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        workers: dict[str, Any] = {"num_workers": min(cores, _MAX_WORKERS), "multiprocessing_context": "fork"}
        rest = itertools.chain([second], chunks)
        yield from DataLoader(encoder, None, sampler=rest, collate_fn=lambda chunk: chunk, **workers)
