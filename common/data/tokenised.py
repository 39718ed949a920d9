"""Tokenises files once, in parallel, into a memory-mapped cache that ranks and later runs share."""

import itertools
import json
import os
import pickle
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from filelock import FileLock
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from common.data.chat import Chat, Encoded
from common.data.columns import known_names
from common.data.groups import Group, Response, trained_flags
from common.data.readers import Row, read_rows
from common.data.shapes import Example, to_example
from common.data.turns import Malformed, Unusable, as_messages
from common.files import cache_dir, code_digest, digest, file_digest, publish, read_json, unpickle, write_json
from common.messages import Stop, require, warn

_CHUNK_ROWS = 512
_MAX_WORKERS = 16
_COLUMN_TYPES = [f"datetime.{name}" for name in ("date", "time", "datetime", "timedelta", "timezone")]
_COLUMN_TYPES += ["decimal.Decimal", "uuid.UUID"]
_NEXT = -(2**31)  # in tokens.bin, it stands before each response. A token that is not trained is stored as ~id
_RECORD = np.dtype(
    [
        ("file", "i4"),
        ("number", "i8"),  # line or row in that file
        ("lengths", "i4", 3),  # as in `Rows.lengths`
        ("stored", "i4"),  # its entries in tokens.bin
        ("longest", "i4"),  # tokens in the prompt and its longest response
        ("sequences", "i4"),
        ("top_id", "i4"),
        ("prompt_hash", "u8"),
        ("margin", "f4"),
        ("extra_bytes", "i8"),
        ("dropped", "i4"),  # 1 + an index into `labels`, or 0
        ("notes", "i4"),  # likewise; a label holds all of a row's notes, one a line
    ]
)


class Tokenised:
    """Every row of some files, the unusable ones too. `responses` is the number that each row must have."""

    def __init__(
        self,
        files: list[Path],
        chat: Chat,
        responses: int,
        columns: dict[str, str],
        every_turn: bool,
        tools: list[Any],
        may_be_blank: bool,
    ) -> None:
        import transformers

        self.files, self.responses = files, responses
        code = code_digest(), transformers.__version__
        versions = [_version(path) for path in files]
        reading = responses, columns, every_turn, tools, may_be_blank
        key = digest([content for content, *_ in versions], chat.fingerprint, reading, code)
        folder = cache_dir("data") / key
        if not (summary := _summary(folder)):
            encoder = _Encoder(chat, *reading, {str(path): index for index, path in enumerate(files)})
            try:
                with FileLock(folder.with_suffix(".lock")):  # one process builds; the others wait here, then read
                    if not _summary(folder):
                        _build(folder, files, versions, encoder)
            except OSError as error:
                remedy = "Point PLAINTUNE_CACHE at a folder that can be written and has space."
                raise Stop(f"Cannot write the cache {folder.parent}: {error.strerror}. {remedy}") from None
            summary = read_json(folder / "summary.json")
        self.records = np.fromfile(folder / "records.bin", _RECORD)
        self._tokens = _mapped(folder / "tokens.bin", np.int32)
        self._extras = _mapped(folder / "extras.bin", np.uint8)
        self.fingerprint: str = summary["fingerprint"]  # of the ids and columns, however the files were saved
        self.columns_fingerprint: str = summary["columns"]  # of the columns which that leaves out
        self.labels: list[str] = summary["labels"]
        self.file_notes: dict[str, int] = summary["file_notes"]
        self.unused: dict[str, int] = dict(summary["unused"])
        self._units: list[str] = summary["units"]
        self.lengths = self.records["lengths"][:, : 1 + responses]
        self._token_ends = self.records["stored"].cumsum(dtype=np.int64)
        self._extra_ends = self.records["extra_bytes"].cumsum()

    def group(self, row: int) -> Group:
        end = self._token_ends[row]
        stored = self._tokens[end - self.records["stored"][row] : end]
        prompt, *parts = np.split(stored, np.flatnonzero(stored == _NEXT))
        masked = (Response(np.maximum(part[1:], ~part[1:]).tolist(), (part[1:] >= 0).tolist()) for part in parts)
        return Group(prompt.tolist(), [ids if not all(ids.trained) else list(ids) for ids in masked])

    def extra(self, row: int) -> dict[str, Any]:
        """The prompt as text or messages, and the other columns as written."""
        end = self._extra_ends[row]
        return unpickle(self._extras[end - self.records["extra_bytes"][row] : end].tobytes(), _COLUMN_TYPES)

    def where(self, row: int) -> str:
        file = self.records["file"][row]
        return f"{self.files[file]} {self._units[file]} {self.records['number'][row]}"


def _mapped(path: Path, dtype: type) -> np.ndarray:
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


@dataclass
class _Chunk:
    records: np.ndarray
    labels: list[tuple[str, str]]  # for each row: why it was dropped, and its notes
    tokens: bytes
    extras: bytes
    hashed: tuple[bytes, ...]  # the last has the masks, and the columns that are not text to train on
    unused: Counter[str]  # the rows in which each such column has a value


@dataclass
class _Encoder(Dataset):
    chat: Chat
    responses: int
    columns: dict[str, str]
    every_turn: bool
    tools: list[Any]
    may_be_blank: bool
    file_numbers: dict[str, int]

    def __getitem__(self, rows: list[Row]) -> _Chunk | Stop:
        records, labels = np.zeros(len(rows), _RECORD), []
        tokens: list[int] = []
        stored: list[int] = []
        sizes = np.zeros((len(rows), 3), np.int32)
        extras, others = bytearray(), bytearray()
        unused: Counter[str] = Counter()
        for index, (record, row) in enumerate(zip(records, rows, strict=True)):
            record["file"], record["number"] = self.file_numbers[row.file], row.number
            try:
                example = to_example(row.values, self.responses, self.columns, self.every_turn, self.may_be_blank)
                prompt, responses, notes = self._encode(example)
                if self.responses == 2 and responses[0] == responses[1]:  # by ids, because some templates trim
                    raise Unusable("identical")
            except Malformed as error:
                return Stop(f"{row.where}: {error}")  # raised in a worker, it would get a traceback
            except Unusable as reason:
                labels.append((str(reason), ""))
                continue
            labels.append(("", "\n".join(example.notes + notes)))
            ids = list(itertools.chain(prompt, *responses))
            flags, start = list(map(trained_flags, responses)), len(stored)
            stored += prompt
            for response, trained in zip(responses, flags, strict=True):
                signed = (t if on else ~t for t, on in zip(response, trained, strict=True))
                stored += [_NEXT, *(response if all(trained) else signed)]
            counts = [sum(map(sum, flags))] if self.every_turn else list(map(sum, flags))
            record["lengths"][: 1 + self.responses] = [len(ids) - sum(counts), *counts]
            record["longest"] = len(prompt) + max(map(len, responses), default=0)
            record["stored"], record["sequences"] = len(stored) - start, len(responses)
            tokens += ids
            sizes[index] = [len(prompt), *map(len, responses), 0, 0][:3]
            others += b"" if all(map(all, flags)) or self.chat.scoring else bytes(itertools.chain(*flags))
            record["top_id"], record["margin"] = max(ids), example.margin
            # Hashed as text, so that every model holds out the same rows.
            spoken = [turn["content"] for turn in as_messages(example.prompt or [*example.responses, ""][0], "")]
            if self.may_be_blank and not any(spoken[-1:]):  # the task is then in the other columns
                spoken.append(json.dumps(example.columns, sort_keys=True, default=str))
            record["prompt_hash"] = xxhash.xxh3_64_intdigest("\0".join(spoken).encode(errors="replace"))
            extra = pickle.dumps({"prompt": example.prompt, "columns": example.columns}, protocol=4)
            record["extra_bytes"] = len(extra)
            extras += extra
            unused.update(example.unused)
            if self.responses and (
                beside := {
                    name: example.columns.get(name, example.columns.get(name.partition(".")[0]))
                    for name in example.unused
                }
            ):
                others += json.dumps(beside, sort_keys=True, default=str).encode()
        # Stored runs hold the fingerprint of the first four, so what goes into those must never change.
        ids_bytes, margins = np.array(tokens, np.int32).tobytes(), records["margin"].tobytes()
        hashed = ids_bytes, b"" if self.responses else bytes(extras), sizes.tobytes(), margins, bytes(others)
        return _Chunk(records, labels, np.array(stored, np.int32).tobytes(), bytes(extras), hashed, unused)

    def _encode(self, example: Example) -> Encoded:
        if not self.every_turn:
            if self.tools and example.tools not in (None, self.tools):
                example.notes.append("a row's own tool definitions, in whose place the run's are shown")
            return self.chat.encode(example.prompt, example.responses, self.tools or example.tools)
        if not example.prompt:
            return self.chat.encode_text(str(example.responses[0]))
        return self.chat.encode_turns(example.prompt, example.responses[0], example.tools, example.prompt_is_context)


def _build(folder: Path, files: list[Path], versions: list[Any], encoder: _Encoder) -> None:
    partial = folder.with_suffix(".partial")
    if folder.exists():
        warn(f"The cache {folder} is damaged, so it is being built again.")
    for stale in (folder, partial):
        shutil.rmtree(stale, ignore_errors=True)
    partial.mkdir()
    file_notes: Counter[str] = Counter()
    unused: Counter[str] = Counter()
    units = ["line"] * len(files)

    def rows() -> Iterator[Row]:
        for index, path in enumerate(files):
            for row in read_rows(
                path, known_names(encoder.columns) | ({"text"} if encoder.every_turn else set()), file_notes
            ):
                units[index] = row.unit
                yield row

    numbers = {"": 0}
    hashes = [xxhash.xxh3_128() for _ in range(5)]
    try:
        with (
            (partial / "records.bin").open("wb") as records,
            (partial / "tokens.bin").open("wb") as tokens,
            (partial / "extras.bin").open("wb") as extras,
            tqdm(desc=f"tokenising {files[0].name}", unit=" rows", delay=2, mininterval=1, leave=False) as progress,
        ):
            for chunk in _encode_all(rows(), encoder):
                if isinstance(chunk, Stop):
                    raise chunk
                for column, labels in zip(("dropped", "notes"), zip(*chunk.labels, strict=True), strict=True):
                    chunk.records[column] = [numbers.setdefault(label, len(numbers)) for label in labels]
                records.write(chunk.records.tobytes())
                tokens.write(chunk.tokens)
                extras.write(chunk.extras)
                for state, data in zip(hashes, chunk.hashed, strict=True):
                    state.update(data)
                unused += chunk.unused
                progress.update(len(chunk.records))
        for path, version in zip(files, versions, strict=True):
            require(_version(path) == version, f"{path} changed while it was read. Run again once it is written.")
        summary = {
            "files": {path.name: file_digest(path) for path in partial.iterdir()},
            "unused": list(unused.items()),
            "fingerprint": digest([state.hexdigest() for state in hashes[:4]]),
            "columns": hashes[4].hexdigest(),
            "labels": list(numbers)[1:],
            "file_notes": dict(+file_notes),
            "units": units,
        }
        write_json(partial / "summary.json", summary | {"digest": digest(summary)})
        publish(partial, folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _encode_all(rows: Iterator[Row], encoder: _Encoder) -> Iterator[_Chunk | Stop]:
    """Chunks in file order, with only a few in flight. The first is encoded here, so small files start no workers."""
    chunks = iter(lambda: list(itertools.islice(rows, _CHUNK_ROWS)), [])
    yield from map(encoder.__getitem__, itertools.islice(chunks, 1))
    if second := next(chunks, None):
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        workers: dict[str, Any] = {"num_workers": min(cores, _MAX_WORKERS), "multiprocessing_context": "fork"}
        rest = itertools.chain([second], chunks)
        yield from DataLoader(encoder, None, sampler=rest, collate_fn=lambda chunk: chunk, **workers)
