"""File primitives: the cache folder, hashes, text, writes that are whole or absent, and unpickling without code."""

import functools
import hashlib
import importlib
import io
import json
import os
import pickle
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import charset_normalizer
import xxhash

from common.messages import Stop, require

_CODE = (".py", ".c", ".h", ".cpp")
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
_COMPRESSED = {"gzip": rb"\x1f\x8b", "lzma": rb"\xfd7zXZ", "bz2": rb"BZh\d1AY", "pyzstd": rb"\(\xb5/\xfd|P\*M\x18"}


def cache_dir(name: str) -> Path:
    """A folder under $PLAINTUNE_CACHE."""
    path = Path(os.environ.get("PLAINTUNE_CACHE") or "~/.cache/plaintune").expanduser() / name
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Stop(f"Cannot create the cache {path}: {error.strerror}. Point PLAINTUNE_CACHE elsewhere.") from None
    return path


def digest(*parts: object) -> str:
    """A hash of bytes and JSON values."""
    state = xxhash.xxh3_128()
    for part in parts:
        data = part if isinstance(part, bytes) else json.dumps(part, sort_keys=True, default=str).encode()
        state.update(len(data).to_bytes(8, "little"))
        state.update(data)
    return state.hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


@functools.cache
def code_digest() -> str:
    """A hash of all the code in common/, so that no cache outlives what filled it, wherever that moves."""
    return digest([file_digest(path) for path in sorted(Path(__file__).parent.rglob("*")) if path.suffix in _CODE])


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
    if not (match := charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, **options).best()):
        raise Stop(f"{path} is not text in UTF-8, UTF-16 or Windows-1252, or it mixes them. Save it as UTF-8.")
    return io.TextIOWrapper(open_bytes(path), match.encoding, newline="")


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(partial: Path, final: Path) -> None:
    """Give a finished file or folder its real name, in one step that survives a power cut."""
    for path in [*partial.rglob("*"), partial]:
        sync(path)
    earlier = final.with_name(f".{final.name}.earlier")
    if final.is_dir() and any(final.iterdir()):  # a folder takes two steps, between which both are whole
        shutil.rmtree(earlier, ignore_errors=True)
        final.replace(earlier)
    partial.replace(final)
    sync(final.parent)
    shutil.rmtree(earlier, ignore_errors=True)


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        yield partial
        publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    with writing(path) as partial:
        partial.write_text(json.dumps(value, indent=2, default=str) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise Stop(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except ValueError as error:
        raise Stop(f"{path} is not valid JSON: {error}. Restore the file from where it came.") from None


def unpickle(data: bytes, allowed: Collection[str]) -> Any:
    """Load a pickle that may name only the `allowed` classes ("module.Name"), and so cannot run code."""

    class Restricted(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if f"{module}.{name}" not in allowed:
                raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not plain data")
            return super().find_class(module, name)

    return Restricted(io.BytesIO(data)).load()
