"""What sweeps.generate and sweeps.score share: every row of some data, in order, with new columns beside its own."""

import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from common import distributed
from common.data import Chat, Rows, load_data
from common.data.columns import known_names, parse_columns
from common.data.readers import Row, read_rows
from common.data.shapes import to_example
from common.data.sources import data_files
from common.data.turns import Malformed, Unusable
from common.files import writing
from common.messages import require, say, warn

Line = dict[str, Any]


def as_written(files: list[Path], columns: list[str]) -> Iterator[Row]:
    return (row for path in files for row in read_rows(path, known_names(parse_columns(columns)), Counter()))


def load(chat: Chat, data: list[str], columns: list[str], shapes: tuple[int, ...], limit: int, out: Path) -> list[Rows]:
    """Each source, with the first of these numbers of responses that its first row has."""
    require(data, "Pass --data.")
    require(not out.exists(), f"{out} exists already. Choose another --out, or remove it.")
    loaded = []
    for spec in data:
        first, fitting = next(as_written(data_files(spec, "train", shapes[0]), columns), None), []
        for responses in shapes if first else ():
            with suppress(Malformed):
                with suppress(Unusable):
                    to_example(first.values, responses, parse_columns(columns))  # type: ignore[union-attr]
                fitting.append(responses)
        loaded.append(load_data(chat, spec, None, 0, limit, columns, responses=[*fitting, shapes[-1]][0]).train)
    return loaded


def write(
    out: Path, sources: list[Rows], columns: list[str], size: int, work: Callable[[Rows, list[int]], list[list[Line]]]
) -> None:
    """`work` gives the lines of some rows. A rank does `size` at a time. A dropped row's line says why."""
    rank, world, renamed = distributed.rank(), distributed.world(), set()
    out.parent.mkdir(parents=True, exist_ok=True)
    progress = tqdm(total=sum(map(len, sources)), unit="row", disable=rank > 0)

    def results(rows: Rows) -> Iterator[list[Line]]:
        for start in range(0, len(rows), size * world):
            batch = list(range(start, min(len(rows), start + size * world)))
            lines = distributed.interleave(work(rows, batch[rank::world]) if batch[rank::world] else [])
            progress.update(len(batch))
            yield from lines

    with progress, writing(out) if rank == 0 else nullcontext(Path("/dev/null")) as partial, partial.open("w") as file:
        for rows in sources:
            found = results(rows)
            for row, why in zip(
                as_written(rows.files, columns) if rank == 0 else itertools.repeat(None),
                rows.why_dropped(),
                strict=False,
            ):
                for line in [{"dropped": why}] if why else next(found):
                    own = row.values if row else {}
                    taken = {name for name in own.keys() & line.keys() if name != "prompt"}
                    renamed |= taken
                    own = {f"original_{name}" if name in taken else name: value for name, value in own.items()}
                    print(
                        json.dumps(own | {name: v for name, v in line.items() if name not in own}, default=str),
                        file=file,
                    )
    for name in sorted(renamed):
        warn(f'The data has a column "{name}" already. It is now "original_{name}".')
    say(f"Wrote {out}")
