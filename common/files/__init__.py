"""File primitives: the cache folder, hashes, writes that are whole or absent, and unpickling without code."""

import functools
import hashlib
import importlib.metadata
import io
import json
import os
import pickle
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from common.messages import Stop, require

_SOURCE_SUFFIXES = (".py", ".c", ".h", ".cpp")
_LIBRARIES = (
    *("plaintune", "torch", "transformers", "tokenizers", "datasets", "peft", "triton", "pillow", "torchvision"),
    *("flash-attn", "flash-attn-3", "flash-attn-4", "flash-linear-attention", "fla-core", "causal-conv1d"),
)


def cache_dir(name: str) -> Path:
    """The folder `name` under $PLAINTUNE_CACHE, which is created if need be."""
    path = Path(os.environ.get("PLAINTUNE_CACHE") or "~/.cache/plaintune").expanduser() / name
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Stop(f"Cannot create the cache {path}: {error.strerror}. Point PLAINTUNE_CACHE elsewhere.") from None
    return path


def digest(*parts: object) -> str:
    """A hash of bytes and JSON values."""
    hasher = xxhash.xxh3_128()
    for part in parts:
        data = part if isinstance(part, bytes) else json.dumps(part, sort_keys=True, default=str).encode()
        hasher.update(len(data).to_bytes(8, "little"))  # so that the borders between the parts count
        hasher.update(data)
    return hasher.hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


@functools.cache
def code_digest() -> str:
    """A hash of all the code in common/, so that any edit invalidates the caches, whichever file fills them."""
    common = Path(__file__).parents[1]
    return digest([file_digest(path) for path in sorted(common.rglob("*")) if path.suffix in _SOURCE_SUFFIXES])


def library_versions() -> dict[str, str]:
    """The version of each installed library that can change a result."""
    versions = {}
    for name in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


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
    # A rename cannot replace a folder that has content, so the old folder moves aside first. Both stay whole.
    if final.is_dir() and any(final.iterdir()):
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

    class RestrictedUnpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if f"{module}.{name}" not in allowed:
                raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not plain data")
            return super().find_class(module, name)

    return RestrictedUnpickler(io.BytesIO(data)).load()
