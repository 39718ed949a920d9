"""File primitives: the cache folder, hashes, writes that are whole or absent, and unpickling without code."""

import ast
import codecs
import functools
import hashlib
import importlib
import io
import itertools
import json
import math
import os
import pickle
import re
import shutil
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import IO, Any

import charset_normalizer
import xxhash
from filelock import FileLock, Timeout

from common.messages import Stop, require

_CODE = (".py", ".c", ".h", ".cpp")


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
    return digest([file_digest(path) for path in sorted(Path(__file__).parents[1].rglob("*")) if path.suffix in _CODE])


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
