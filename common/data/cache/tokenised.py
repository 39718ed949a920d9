"""Tokenises files once, in parallel, into a memory-mapped cache that ranks and later runs share."""

import itertools
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from torch.utils.data import DataLoader

from common.data.cache.encoder import RECORD, TOO_LONG, Chunk, Encoder, RowSpec
from common.data.cache.folder import Summary, cached_folder, mapped
from common.data.cache.hashing import TURN
from common.data.cache.images import ImageIndex, ImageWriter
from common.data.cache.stored_group import StoredGroup
from common.data.chat.chat import Chat
from common.data.formats.columns import known_names
from common.data.formats.masks import MaskDetector
from common.data.formats.meanings import Meanings
from common.data.groups import Size
from common.data.images import store
from common.data.readers.files import Row
from common.data.readers.sources import Source
from common.data.readers.values import size_of
from common.files import code_digest, digest, file_digest, unpickle
from common.messages import Stop, progress_bar, require

_CHUNK_ROWS = 512
_CHUNK_CHARACTERS = 1 << 21  # a chunk of long documents or of images ends once it has this many
_MAX_WORKERS = 16
_COLUMN_TYPES = [  # the only classes that a row's columns may hold when they are unpickled
    "datetime.date",
    "datetime.time",
    "datetime.datetime",
    "datetime.timedelta",
    "datetime.timezone",
    "decimal.Decimal",
    "uuid.UUID",
]
_FILES = ("records", "tokens", "sizes", "openings", "turns", "extras")


class _FileVersion(NamedTuple):
    content: str  # a hash
    modified_ns: int  # shows a file that was changed, and then changed back


class Tokenised:
    """Every row of a source, the unusable ones too."""

    def __init__(self, source: Source, chat: Chat, row_spec: RowSpec) -> None:
        self.source = source
        self.chat = chat
        self.row_spec = row_spec
        versions = [_file_version(path) for path in source.files]
        self.key = _cache_key(source, versions, chat, row_spec)
        encoder = Encoder(chat, row_spec, {str(path): index for index, path in enumerate(source.files)})
        # Only a cache knows which image files the data names. If those have changed since it was built, their state
        # goes into the key of another. The loop ends at the latest when one is built anew.
        while True:
            folder, summary = cached_folder(self.key, lambda partial: _write(partial, source, versions, encoder))
            self._images = ImageIndex(folder)
            image_files = self._images.state_of_files(source.files)
            if image_files == summary["image_files"]:
                break
            self.key = digest(self.key, image_files)
        store.add_index(self._images)

        self.records = np.fromfile(folder / "records.bin", RECORD)
        self.turns = mapped(folder / "turns.bin", TURN)
        self._tokens = mapped(folder / "tokens.bin", np.int32)
        self._sizes = mapped(folder / "sizes.bin", np.int32).reshape(-1, len(Size._fields))
        self._openings = mapped(folder / "openings.bin", np.uint8)
        self._extras = mapped(folder / "extras.bin", np.uint8)

        self.fingerprint: str = summary["fingerprint"]  # of the ids and columns, however the files were saved
        self.columns_fingerprint: str = summary["columns"]  # of the columns that `fingerprint` leaves out
        self.labels: list[str] = summary["labels"]  # why rows were dropped, and notes on rows. See RECORD
        self.file_notes: dict[str, int] = summary["file_notes"]  # counts of what the readers skipped or assumed
        self.unused: dict[str, int] = dict(summary["unused"])  # for each unused column, the rows that have a value
        self.possible_masks: dict[str, tuple[int, str]] = summary["possible_masks"]
        """The fields and columns that may be masks, each with a row that shows it and a message."""
        self.ambiguities: dict[str, tuple[int, str]] = summary["ambiguities"]
        """The columns that could be read in two ways, each with a row that shows it and a message."""
        self._units: list[str] = summary["units"]  # for each file, "line" or "row"

        self.lengths = self.records["lengths"][:, : 1 + row_spec.responses]
        counts = np.stack([self.records[name] for name in ("stored", "sequences", "opening_bytes")], 1)
        self._starts = np.concatenate([[(0, 0, 0)], counts.cumsum(0, dtype=np.int64)])
        """(rows + 1, 3): where each row starts in the tokens, in the sizes, and in the openings."""
        self._extra_ends = self.records["extra_bytes"].cumsum()

    def in_full(self) -> "Tokenised":
        """This source with even its far too long rows tokenised, because the fingerprints of 0.1.0 cover those."""
        if TOO_LONG not in self.labels:  # the cache has this label only for rows that were far too long to tokenise
            return self
        return Tokenised(self.source, self.chat, self.row_spec._replace(most_tokens=None))

    def group(self, row: int) -> StoredGroup:
        tokens, sizes, opening = map(slice, *self._starts[row : row + 2].tolist())
        return StoredGroup(self._tokens[tokens], self._sizes[sizes], self._openings[opening].tobytes(), (self, row))

    def extra(self, row: int) -> dict[str, Any]:
        """The prompt as text or messages, and the other columns as written."""
        end = self._extra_ends[row]
        start = end - self.records["extra_bytes"][row]
        return unpickle(self._extras[start:end].tobytes(), _COLUMN_TYPES)

    def where(self, row: int) -> str:
        file = self.records["file"][row]
        return f"{self.source.files[file]} {self._units[file]} {self.records['number'][row]}"


def _file_version(path: Path) -> _FileVersion:
    modified_ns = path.stat().st_mtime_ns  # read first, so that a change during the hashing shows later
    return _FileVersion(file_digest(path), modified_ns)


def _cache_key(source: Source, versions: list[_FileVersion], chat: Chat, row_spec: RowSpec) -> str:
    import transformers

    contents = [version.content for version in versions]
    code = code_digest(), transformers.__version__
    return digest(contents, source.bounds, source.sheet, chat.fingerprint, row_spec, code)


class _ChunkWriter:
    """Appends chunks to the cache's files, and adds up what the summary says about them."""

    def __init__(self, folder: Path, source: Source, stack: ExitStack) -> None:
        self._files = {name: stack.enter_context((folder / f"{name}.bin").open("wb")) for name in _FILES}
        self._images = ImageWriter(folder, source.files, stack)
        self._row_count = 0
        self._label_numbers = {"": 0}
        self._fingerprint_hashes = [xxhash.xxh3_128() for _ in range(4)]  # one for each of `fingerprint_parts`
        self._columns_hash = xxhash.xxh3_128()
        self._unused: Counter[str] = Counter()
        self._mask_candidates = MaskDetector()
        self._meanings = Meanings()

    def write(self, chunk: Chunk) -> None:
        chunk.records["dropped"] = [self._label_number(reason) for reason, _ in chunk.labels]
        chunk.records["notes"] = [self._label_number(notes) for _, notes in chunk.labels]
        self._files["records"].write(chunk.records.tobytes())
        self._files["tokens"].write(np.array(chunk.stored, np.int32).tobytes())
        self._files["sizes"].write(np.array(chunk.sizes, np.int32).tobytes())
        self._files["openings"].write(chunk.openings)
        self._files["turns"].write(np.array(chunk.turns, TURN).tobytes())
        self._files["extras"].write(chunk.extras)
        for image in chunk.images:
            self._images.write(image)

        for state, part in zip(self._fingerprint_hashes, chunk.fingerprint_parts, strict=True):
            state.update(part)
        self._columns_hash.update(chunk.columns_fingerprint_part)
        self._unused += chunk.unused
        self._mask_candidates.add(chunk.mask_candidates, first_row=self._row_count)
        self._meanings.add(chunk.meanings, first_row=self._row_count)
        self._row_count += len(chunk.records)

    def summary(self, file_notes: Counter[str], units: list[str]) -> Summary:
        return {
            "unused": list(self._unused.items()),
            "fingerprint": digest([state.hexdigest() for state in self._fingerprint_hashes]),
            "columns": self._columns_hash.hexdigest(),
            "labels": [label for label in self._label_numbers if label],
            "file_notes": {note: count for note, count in file_notes.items() if count > 0},
            "units": units,
            "image_files": str(self._images.state_of_files),
            "possible_masks": self._mask_candidates.possible_masks(),
            "ambiguities": self._meanings.ambiguities(),
        }

    def _label_number(self, label: str) -> int:
        """The number under which records store a label. A new label gets the next number, and "" is 0."""
        return self._label_numbers.setdefault(label, len(self._label_numbers))


def _write(folder: Path, source: Source, versions: list[_FileVersion], encoder: Encoder) -> Summary:
    """Tokenise a source into `folder`. `versions` are those of its files when the cache's key was computed."""
    file_notes: Counter[str] = Counter()
    unit_by_file = dict.fromkeys(map(str, source.files), "line")

    def rows() -> Iterator[Row]:
        known_columns = set(known_names(encoder.row_spec.columns))
        if encoder.row_spec.every_turn:
            known_columns.add("text")
        for row in source.rows(known_columns, file_notes):
            unit_by_file[row.file] = row.unit
            yield row

    with ExitStack() as stack:
        writer = _ChunkWriter(folder, source, stack)
        title = f"tokenising {source.files[0].name}"
        progress = stack.enter_context(progress_bar(desc=title, unit=" rows", delay=2, mininterval=1, leave=False))
        for chunk in _encode_all(rows(), encoder):
            if isinstance(chunk, Stop):
                raise chunk
            writer.write(chunk)
            progress.update(len(chunk.records))
    for path, version in zip(source.files, versions, strict=True):
        require(_file_version(path) == version, f"{path} changed while it was read. Run again once it is written.")
    return writer.summary(file_notes, list(unit_by_file.values()))


def _encode_all(rows: Iterator[Row], encoder: Encoder) -> Iterator[Chunk | Stop]:
    """Chunks in file order, with only a few in flight. A file of one chunk starts no worker processes."""
    batches = _in_batches(rows)
    yield from map(encoder.__getitem__, itertools.islice(batches, 1))  # the first batch, in this process
    if second := next(batches, None):
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        remaining: Any = itertools.chain([second], batches)
        # The loader passes each item of `sampler`, a list of rows, to `encoder.__getitem__` in a worker.
        yield from DataLoader(
            encoder,
            batch_size=None,
            sampler=remaining,
            collate_fn=lambda chunk: chunk,
            num_workers=min(_usable_cores(), _MAX_WORKERS),
            multiprocessing_context="fork",
        )


def _in_batches(rows: Iterator[Row]) -> Iterator[list[Row]]:
    batch: list[Row] = []
    characters = 0
    for row in rows:
        batch.append(row)
        characters += size_of(row.values, with_bytes=True)
        if len(batch) == _CHUNK_ROWS or characters >= _CHUNK_CHARACTERS:
            yield batch
            batch = []
            characters = 0
    if batch:
        yield batch


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
