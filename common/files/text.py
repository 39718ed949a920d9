"""Opens a user's file, which may be compressed, and in any usual encoding."""

import importlib
import io
import re
from pathlib import Path
from typing import IO

import charset_normalizer

from common.messages import Stop, require

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# The module that opens each kind of compressed file, and a pattern for that kind's first bytes.
_COMPRESSED = {"gzip": rb"\x1f\x8b", "lzma": rb"\xfd7zXZ", "bz2": rb"BZh\d1AY", "pyzstd": rb"\(\xb5/\xfd|P\*M\x18"}


def first_bytes(path: Path) -> bytes:
    """Enough of a user's file to tell its kind. A Git LFS pointer stops the run."""
    with path.open("rb") as file:
        start = file.read(64)
    require(
        not start.startswith(b"version https://git-lfs"),
        f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` beside it, or download it again.",
    )
    return start


def open_bytes(path: Path) -> IO[bytes]:
    """A user's file as a stream of bytes, decompressed if need be. A plain file is opened by `io.open`."""
    start = first_bytes(path)
    library = next((name for name, magic in _COMPRESSED.items() if re.match(magic, start)), "io")
    return importlib.import_module(library).open(path, "rb")


def open_text(path: Path) -> io.TextIOWrapper:
    """A user's file as a stream of text, with its line endings and any byte-order mark of UTF-8 left in."""
    with open_bytes(path) as file:
        start = file.read(1 << 20)
        # The sample must not end inside a character. Reading two bytes at a time keeps UTF-16 aligned.
        while not start[-2:].isascii() and (more := file.read(2)):
            start += more
    # The options turn off the library's test of plausibility, which takes source code in UTF-8 for Windows-1252.
    match = charset_normalizer.from_bytes(
        start, cp_isolation=_ENCODINGS, steps=1, chunk_size=10, threshold=1, preemptive_behaviour=False
    ).best()
    if not match:
        raise Stop(f"{path} is not text in UTF-8, UTF-16 or Windows-1252, or it mixes them. Save it as UTF-8.")
    return io.TextIOWrapper(open_bytes(path), match.encoding, newline="")
