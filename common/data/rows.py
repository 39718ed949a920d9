"""The rows that a run trains and evaluates on."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from common.data.chat import Chat
from common.data.groups import Group, trained_flags
from common.data.mixture import Mixture
from common.data.sources import Source
from common.data.turns import Malformed, as_number
from common.data.values import column_key
from common.files import digest
from common.messages import Stop, require, say, shorten


class Rows:
    """Usable rows, numbered from 0."""

    def __init__(
        self, table: Mixture, indices: np.ndarray, specs: Sequence[str], changed: dict[int, Group] | None = None
    ) -> None:
        """`changed` are groups that stand in for the table's own, by their index in it."""
        self._table, self._indices, self._specs, self._changed = table, indices, specs, changed or {}
        stems = [re.sub(r"[^\w-]+", "_", Path(spec).name.partition(".")[0]) or "data" for spec in specs]
        self.names = [
            stem + f"_{stems[: at + 1].count(stem)}" * (stems.count(stem) > 1) for at, stem in enumerate(stems)
        ]
        self.sizes: list[int] = np.bincount(table.sources(indices), minlength=len(specs)).tolist()
        """The rows of each source. They are numbered in that order."""
        self.columns_fingerprint, self.unused_columns = table.columns_fingerprint, list(table.unused)

    def __len__(self) -> int:
        return len(self._indices)

    def groups(self, rows: Iterable[int]) -> list[Group]:
        """Each row's prompt and responses. For a pair: chosen, then rejected."""
        return [self._changed.get(index) or self._table.group(index) for index in self._indices[list(rows)].tolist()]

    @cached_property
    def lengths(self) -> np.ndarray:
        """(rows, 1 + responses): the tokens that are only seen, as the prompt's are, then each response's trained."""
        lengths = self._table.lengths[self._indices]
        for index, group in self._changed.items():
            row, trained = self._indices.searchsorted(index), sum(sum(trained_flags(ids)) for ids in group.responses)
            lengths[row] = lengths[row].sum() - trained, trained
        return lengths

    @property
    def longest(self) -> np.ndarray:
        """For each row, the tokens of its prompt and its longest response."""
        return self._table.records["longest"][self._indices]

    def bounds(self, count: int) -> np.ndarray:
        """For `costliest_pack` with `split`: the lengths of `count` made-up rows that no real ones exceed."""
        records = self._table.records[self._indices]
        return np.tile([1] + [records["longest"].max() - 1] * records["sequences"].max(), (count, 1))

    def prompt(self, row: int) -> Any:
        """The prompt as a string or as messages."""
        return self._table.extra(self._indices[row])["prompt"]

    def columns(self, row: int) -> dict[str, Any]:
        """All columns but the prompt's, exactly as written, and also under any name that --columns gives them."""
        return self._table.extra(self._indices[row])["columns"]

    def numbers(self, name: str, rows: Iterable[int], default: float | None = None) -> list[float]:
        """A column as numbers, in whatever way the file spells them. True is 1 and false is 0."""
        numbers = []
        for row in rows:
            value = {column_key(key): value for key, value in self.columns(row).items()}.get(column_key(name))
            value = default if value in (None, "") else {"true": 1, "false": 0}.get(str(value).strip().lower(), value)
            require(value is not None, f'{self.where(row)}: "{name}" is missing. Fill it in, or rename its column.')
            try:
                numbers.append(as_number(value, name))
            except Malformed as error:
                raise Stop(f"{self.where(row)}: {error}") from None
        return numbers

    def margins(self, rows: Sequence[int]) -> list[float]:
        """The `margin` column; 0 where a row has none."""
        return self.numbers("margin", rows, default=0.0)

    def where(self, row: int) -> str:
        """The row's file and line."""
        return self._table.where(self._indices[row])

    def source_of(self, row: int) -> str:
        """One of `names`."""
        return self.names[int(self._table.sources(self._indices[row]))]

    def together_and_apart(self, measure: Callable[[slice], dict[str, float]]) -> dict[str, float]:
        """`measure` of all rows, and with several sources, of each one's too: eval/loss is then eval/SOURCE/loss."""
        metrics, starts = measure(slice(None)), [0, *itertools.accumulate(self.sizes)]
        for name, rows in zip(self.names, itertools.starmap(slice, itertools.pairwise(starts)), strict=True):
            if self.names[1:] and rows.stop > rows.start:
                metrics |= {key.replace("/", f"/{name}/", 1): value for key, value in measure(rows).items()}
        return metrics

    @property
    def sources(self) -> list[Source]:
        return [table.source for table in self._table.tables]

    def why_dropped(self) -> list[str]:
        """For every row of the files, or "" for one of these. Of rows that were loaded with none held out."""
        labels = [
            ["too long", *table.labels][number] for table in self._table.tables for number in table.records["dropped"]
        ]
        for index in self._indices:
            labels[index] = ""
        return labels

    @property
    def prompts_fingerprint(self) -> str:
        """The same under any tokenizer."""
        return digest(self._table.records["prompt_hash"][self._indices].tobytes())

    @property
    def fingerprint(self) -> str:
        changed = [self.lengths.tobytes()] if self._changed else []
        return digest(self._table.fingerprint, self._indices.tobytes(), *changed) if len(self) else ""

    def in_full(self) -> "Rows":
        """The same rows, with the fingerprints that 0.1.0 gave them. It can be slow."""
        table = Mixture([table.in_full() for table in self._table.tables])
        return Rows(table, self._indices, self._specs, self._changed)


@dataclass
class Data:
    train: Rows
    eval: Rows
    report: dict[str, Any]  # data_report.json
    chat: Chat


def show_examples(chat: Chat, rows: Rows, count: int, limit: int = 4000) -> None:
    """Print rows as the model sees them, with the trained part marked."""
    for row, group in enumerate(rows.groups(range(min(count, len(rows))))):
        names = ["chosen", "rejected"] if rows.lengths.shape[1] == 3 else ["response"] * len(group.responses)
        lines = [f"example ({rows.where(row)}){'; the trained part is between >>> and <<<' if names else ''}"]
        lines.append(f"  {'prompt':8} {shorten(chat.decode(group.prompt, special=True), limit)!r}")
        for name, ids in zip(names, group.responses, strict=True):
            parts = []
            for trained, run in itertools.groupby(zip(ids, trained_flags(ids), strict=True), lambda pair: pair[1]):
                text = repr(shorten(chat.decode([token for token, _ in run], special=True), limit))
                parts.append(f">>>{text}<<<" if trained else text)
            lines.append(f"  {name:8} {' '.join(parts)}")
        say("\n".join(lines))
