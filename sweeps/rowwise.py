"""What sweeps.generate and sweeps.score share: every row of some data, in order, with new columns beside its own."""

import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from tqdm import tqdm

from common import distributed
from common.data.columns import known_names, parse_columns
from common.data.readers import Row
from common.data.sources import Source
from common.files import writing
from common.messages import Stop, require, say, warn

T = TypeVar("T")
Line = dict[str, Any]


def claim(*paths: Path) -> AbstractContextManager[None]:
    """Rank 0 writes these."""
    return _creating(*paths) if distributed.rank() == 0 else nullcontext()


def as_written(source: Source, columns: list[str]) -> Iterator[Row]:
    return source.rows(known_names(parse_columns(columns)), Counter())


def shared_out(items: Sequence[T], size: int, work: Callable[[list[T]], list[list[Line]]]) -> Iterator[list[Line]]:
    """The lines of each item. A rank does `size` at a time, and every rank calls `work`, if only with none."""
    rank, world = distributed.rank(), distributed.world()
    with tqdm(total=len(items), unit="row", disable=rank > 0) as progress:
        for start in range(0, len(items), size * world):
            batch = list(items[start : start + size * world])
            yield from distributed.interleave(work(batch[rank::world]))
            progress.update(len(batch))


def write(out: Path, rows: Iterable[tuple[Line, list[Line]]]) -> None:
    """Each row's own columns with each of its new lines. Every rank must call this."""
    renamed = set()
    with writing(out) if distributed.rank() == 0 else nullcontext(Path("/dev/null")) as path, path.open("w") as file:
        for own, lines in rows:
            for line in lines:
                taken = {name for name in own.keys() & line.keys() if name != "dropped" or own[name] != line[name]}
                renamed |= taken
                kept = {_free_name(name, own) if name in taken else name: value for name, value in own.items()}
                print(json.dumps(kept | line, default=str), file=file)
    for name in sorted(renamed):
        warn(f'The data has a column "{name}" already. It is now "original_{name}".')
    say(f"Wrote {out}")


def _free_name(name: str, own: Line) -> str:
    return next(new for new in ("original_" * count + name for count in itertools.count(1)) if new not in own)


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
