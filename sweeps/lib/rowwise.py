"""For the tools that read data: every row of it, in order, and writing those rows with new columns beside the old."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from common import distributed
from common.data.formats.columns import known_names, parse_columns
from common.data.readers.files import Row
from common.data.readers.sources import Source
from common.files import writing
from common.messages import Stop, progress_bar, require, say, warn

T = TypeVar("T")
R = TypeVar("R")
Line = dict[str, Any]


def claim(*paths: Path) -> AbstractContextManager[None]:
    """Reserve the files or folders that rank 0 will create in the block."""
    return _creating(*paths) if distributed.rank() == 0 else nullcontext()


def as_written(source: Source, columns: list[str]) -> Iterator[Row]:
    """Every row of `source`, with its columns as they were written."""
    return source.rows(known_names(parse_columns(columns)), Counter())


def map_over_ranks(items: Sequence[T], batch_size: int, work: Callable[[list[T]], list[R]]) -> Iterator[R]:
    """Yield what `work` makes of each item, in order.

    A rank takes `batch_size` items at a time. Every rank calls `work` equally often, if need be with no items.
    """
    rank, world = distributed.rank(), distributed.world()
    with progress_bar(total=len(items), unit="row") as progress:
        for start in range(0, len(items), batch_size * world):
            batch = list(items[start : start + batch_size * world])
            yield from distributed.interleave(work(batch[rank::world]))
            progress.update(len(batch))


def write(out: Path, rows: Iterable[tuple[Line, list[Line]]]) -> None:
    """Write each row's original columns with each of its new lines. Every rank must call this."""
    renamed = set()
    cut_off = 0
    destination = writing(out) if distributed.rank() == 0 else nullcontext(Path("/dev/null"))
    with destination as path, path.open("w") as file:
        for original, lines in rows:
            for line in lines:
                clashes = _clashing_columns(original, line)
                renamed |= clashes
                cut_off += line.get("truncated", False)
                print(json.dumps(_renamed(original, clashes) | line, default=str), file=file)
    for name in sorted(renamed):
        warn(f'The data has a column "{name}" already. It is now "original_{name}".')
    if cut_off:
        say(f'{cut_off:,} samples were cut off by --max-new-tokens, and are marked "truncated".')
    say(f"Wrote {out}")


def _clashing_columns(original: Line, line: Line) -> set[str]:
    """The columns that `line` would overwrite. A row that is dropped again for the same reason loses nothing."""
    clashes = original.keys() & line.keys()
    if "dropped" in clashes and original["dropped"] == line["dropped"]:
        clashes.remove("dropped")
    return clashes


def _renamed(original: Line, clashes: set[str]) -> Line:
    """A copy of `original` in which each of `clashes` has as many "original_" before it as make it a new name."""
    columns = {}
    for name, value in original.items():
        if name in clashes:
            while name in original:
                name = f"original_{name}"
        columns[name] = value
    return columns


@contextmanager
def _creating(*paths: Path) -> Iterator[None]:
    """Hold the lock of each file or folder that the block makes. None of them may exist."""
    with ExitStack() as locks:
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = path.with_name(f".{path.name}.lock")
            try:
                locks.enter_context(FileLock(lock, blocking=False))
            except Timeout:
                raise Stop(f"Another process is writing {path}. Wait for it, or choose another name.") from None
            locks.callback(lock.unlink, missing_ok=True)
            require(not path.exists(), f"{path} exists already. Choose another name, or remove it.")
        yield
