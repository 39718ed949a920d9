"""Opens a user's file, which may be compressed, and in any usual encoding."""

import codecs
import importlib
import io
import re
from pathlib import Path
from typing import IO, Any

import charset_normalizer

from common.messages import Stop, require

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
_COMPRESSED = {"gzip": rb"\x1f\x8b", "lzma": rb"\xfd7zXZ", "bz2": rb"BZh\d1AY", "pyzstd": rb"\(\xb5/\xfd|P\*M\x18"}


def first_bytes(path: Path) -> bytes:
    """Enough of a user's file to tell its kind."""
    with path.open("rb") as file:
        start = file.read(64)
    require(
        not start.startswith(b"version https://git-lfs"),
        f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` beside it, or download it again.",
    )
    return start


def open_bytes(path: Path) -> IO[bytes]:
    start = first_bytes(path)
    library = next((name for name, magic in _COMPRESSED.items() if re.match(magic, start)), "io")
    return importlib.import_module(library).open(path, "rb")


def open_text(path: Path) -> io.TextIOWrapper:
    """A user's file as a stream of text, with its line endings and any byte-order mark of UTF-8 left in."""
    with open_bytes(path) as file:  # the sample: the start, then the first block that is more than ASCII
        sample = file.read(64)
        sample += next((b for b in iter(lambda: file.read(1 << 20), b"") if not (sample + b).isascii()), b"")
        while not sample[-2:].isascii() and (more := file.read(2)):  # it must not end inside a character
            sample += more
    # Only the first characters are judged for plausibility: by its defaults, it takes UTF-8 code for Windows-1252.
    options: dict[str, Any] = {"steps": 1, "chunk_size": 10, "threshold": 1, "preemptive_behaviour": False}
    may_be_wide = b"\0" in sample or sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encodings = [name for name in _ENCODINGS if may_be_wide or "16" not in name and "32" not in name]
    if not (match := charset_normalizer.from_bytes(sample, cp_isolation=encodings, **options).best()):
        raise Stop(f"{path} is not text in UTF-8, UTF-16 or Windows-1252, or it mixes them. Save it as UTF-8.")
    return io.TextIOWrapper(open_bytes(path), match.encoding, newline="")
