"""A folder of the token cache. One process builds it while the others wait, and each use checks all its bytes."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from common.files import cache_dir, digest, file_digest, publish, read_json, write_json
from common.messages import Stop, warn

Summary = dict[str, Any]


def cached_folder(key: str, fill: Callable[[Path], Summary]) -> tuple[Path, Summary]:
    """The folder of this key, and the summary that `fill` returned. `fill` runs only if no intact folder exists."""
    folder = cache_dir("data") / key
    if summary := _verified_summary(folder):
        return folder, summary
    try:
        with FileLock(folder.with_suffix(".lock")):
            if not _verified_summary(folder):  # another process may have built it in the meantime
                _build(folder, fill)
    except OSError as error:
        remedy = "Point PLAINTUNE_CACHE at a folder that can be written and has space."
        raise Stop(f"Cannot write the cache {folder.parent}: {error.strerror}. {remedy}") from None
    return folder, read_json(folder / "summary.json")


def mapped(path: Path, dtype: Any) -> np.ndarray:
    """A file as a read-only, memory-mapped array."""
    if not path.stat().st_size:  # an empty file cannot be mapped
        return np.empty(0, dtype)
    return np.asarray(np.memmap(path, dtype, "r"))


def _verified_summary(folder: Path) -> Summary | None:
    """The folder's summary, or None if the summary or any file is missing or damaged."""
    try:
        summary = read_json(folder / "summary.json")
        stored_digest = summary.pop("digest")
        if stored_digest != digest(summary):
            return None
        if any(file_digest(folder / name) != expected for name, expected in summary["files"].items()):
            return None
        return summary
    except (Stop, OSError, LookupError, AttributeError, TypeError):  # a damaged summary may be JSON of any shape
        return None


def _build(folder: Path, fill: Callable[[Path], Summary]) -> None:
    """Fill a temporary folder and then rename it, so that no process sees a half-written cache."""
    partial = folder.with_suffix(".partial")
    if folder.exists():
        warn(f"The cache {folder} is damaged, so it is being built again.")
    for stale in (folder, partial):
        shutil.rmtree(stale, ignore_errors=True)
    partial.mkdir()
    try:
        summary = fill(partial)
        summary["files"] = {path.name: file_digest(path) for path in partial.iterdir()}
        write_json(partial / "summary.json", summary | {"digest": digest(summary)})
        publish(partial, folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
