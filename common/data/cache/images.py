"""A source's images in the token cache: the path of each file, or else the image's bytes, but never its pixels."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from common.data.formats.images import ReadImage, file_state
from common.data.images.store import Image
from common.files.images import DIGEST_DIGITS
from common.messages import Stop

_ENTRY = np.dtype(
    [
        ("digest", f"S{DIGEST_DIGITS}"),
        ("start", "i8"),  # in images.bin
        ("bytes", "i8"),
        ("is_path", "?"),  # whether images.bin has its path, and not its content
    ]
)


class StoredImage(NamedTuple):
    digest: str
    path_or_content: Path | bytes
    file_state: str

    @classmethod
    def of(cls, read: ReadImage) -> "StoredImage":
        return cls(read.image.digest, read.path or read.image.content, read.file_state)


class _StateOfFiles:
    """A hash that changes when an image's file does, or when the data moves. It is "" if no image has a file."""

    def __init__(self, data_files: list[Path]) -> None:
        self._hash = xxhash.xxh3_128(repr([path.absolute().parent for path in data_files]).encode())
        self._has_files = False

    def add(self, file_state: str) -> None:
        self._hash.update(f"{file_state};".encode())
        self._has_files = True

    def __str__(self) -> str:
        return self._hash.hexdigest() if self._has_files else ""


class ImageWriter:
    def __init__(self, folder: Path, data_files: list[Path], stack: ExitStack) -> None:
        self.state_of_files = _StateOfFiles(data_files)
        self._entries = stack.enter_context((folder / "image_entries.bin").open("wb"))
        self._contents = stack.enter_context((folder / "images.bin").open("wb"))
        self._written: set[int] = set()  # a hash of each path or content, since many rows may have one image

    def write(self, image: StoredImage) -> None:
        digest, source, state = image
        content = os.fsencode(source) if isinstance(source, Path) else source
        key = xxhash.xxh3_128_intdigest(content)
        if key in self._written:
            return
        self._written.add(key)
        entry = digest, self._contents.tell(), len(content), isinstance(source, Path)
        self._entries.write(np.array(entry, _ENTRY).tobytes())
        self._contents.write(content)
        if isinstance(source, Path):
            self.state_of_files.add(state)


class ImageIndex:
    """Finds the images of one folder of the cache."""

    def __init__(self, folder: Path) -> None:
        self._contents = folder / "images.bin"
        self._entries = np.fromfile(folder / "image_entries.bin", _ENTRY)
        self._by_digest = np.argsort(self._entries["digest"], kind="stable")
        self._sorted_digests = self._entries["digest"][self._by_digest]

    def state_of_files(self, data_files: list[Path]) -> str:
        """What the `ImageWriter` would have noted if it had read the same paths now."""
        state = _StateOfFiles(data_files)
        for path in self._contents_of(self._entries[self._entries["is_path"]]):
            state.add(file_state(Path(os.fsdecode(path))))
        return str(state)

    def find(self, digest: str) -> Image | None:
        position = self._sorted_digests.searchsorted(digest.encode())
        if self._sorted_digests[position : position + 1].tolist() != [digest.encode()]:
            return None
        entries = self._entries[self._by_digest[position : position + 1]]
        (content,) = self._contents_of(entries)
        return _read_unchanged(Path(os.fsdecode(content)), digest) if entries["is_path"][0] else Image.of(content)

    def _contents_of(self, entries: np.ndarray) -> Iterator[bytes]:
        with self._contents.open("rb") as file:
            for entry in entries:
                file.seek(entry["start"])
                yield file.read(entry["bytes"])


def _read_unchanged(path: Path, digest: str) -> Image:
    try:
        image = Image.of(path.read_bytes())
    except OSError as error:
        raise Stop(f"The image {path} cannot be read any more ({error.strerror}). Put it back.") from None
    if image.digest != digest:
        raise Stop(f"The image {path} has changed since the run began. Put it back as it was, or start a new run.")
    return image
