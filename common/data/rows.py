"""The rows that a run trains and evaluates on."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from common.data.cache.encoder import TOO_LONG
from common.data.cache.mixture import Mixture
from common.data.chat.chat import Chat
from common.data.formats.columns import TEMPLATE_ARGS
from common.data.formats.turns import Malformed, as_number
from common.data.groups import Group, trained_flags
from common.data.images import store
from common.data.images.stand_ins import images_in
from common.data.readers.sources import Source
from common.data.readers.values import column_key, structure
from common.files import digest
from common.messages import Stop, require, say, shorten

_TRUTH_VALUES = {"true": 1, "false": 0}


class Rows:
    """Usable rows, numbered from 0."""

    def __init__(
        self,
        table: Mixture,
        indices: np.ndarray,
        specs: Sequence[str],
        max_length: int,
        changed: dict[int, Group] | None = None,
    ) -> None:
        """Row r is row `indices[r]` of `table`. `changed` has groups that replace the table's, by their row in it."""
        self._table = table
        self._indices = indices
        self._specs = specs
        self._changed = changed or {}
        self.max_length = max_length
        """--max-length, or the default that this data gave it."""
        self.names = _source_names(specs)
        self.sizes: list[int] = np.bincount(table.sources(indices), minlength=len(specs)).tolist()
        """The number of rows from each source. Rows are numbered source by source."""
        self.columns_fingerprint = table.columns_fingerprint
        self.unused_columns = list(table.unused)

    def __len__(self) -> int:
        return len(self._indices)

    def groups(self, rows: Iterable[int]) -> list[Group]:
        """Each row's prompt and responses. For a pair: chosen, then rejected."""
        return [self._changed.get(index) or self._table.group(index) for index in self._indices[list(rows)].tolist()]

    @cached_property
    def lengths(self) -> np.ndarray:
        """(rows, 1 + responses): the number of tokens that are not trained, then each response's trained tokens."""
        lengths = self._table.lengths[self._indices]
        for table_row, group in self._changed.items():  # each is a chat, so its lengths are (untrained, trained)
            row = self._indices.searchsorted(table_row)
            trained = sum(sum(trained_flags(ids)) for ids in group.responses)
            lengths[row] = lengths[row].sum() - trained, trained
        return lengths

    @property
    def longest(self) -> np.ndarray:
        """For each row, the tokens of its prompt and its longest response."""
        return self._table.records["longest"][self._indices]

    def bounds(self, count: int) -> np.ndarray:
        """The `lengths` of `count` made-up rows that no real row exceeds, for `Model.costliest_pack(split=True)`."""
        longest_response = self.longest.max() - 1  # the made-up prompt has one token, and this the rest
        most_responses = self._table.records["sequences"][self._indices].max()
        return np.tile([1] + [longest_response] * most_responses, (count, 1))

    def prompt(self, row: int) -> Any:
        """The prompt as a string or as messages."""
        return self._table.extra(self._indices[row])["prompt"]

    def columns(self, row: int) -> dict[str, Any]:
        """All columns but the prompt's, exactly as written, and also under any name that --columns gives them."""
        return self._table.extra(self._indices[row])["columns"]

    def template_args(self, row: int) -> dict[str, Any]:
        """The arguments that the row itself gives to the chat template."""
        arguments = structure(self._cell(row, TEMPLATE_ARGS))
        if not isinstance(arguments, dict):
            return {}
        return {name: value for name, value in arguments.items() if value is not None}

    def context(self, column: str, row: int) -> list[int]:
        """The token ids of a column that only a teacher is shown."""
        return self._table.context(column, self._indices[row])

    def context_lengths(self, column: str) -> np.ndarray:
        return self._table.context_lengths(column)[self._indices]

    def numbers(self, name: str, rows: Iterable[int], default: float | None = None) -> list[float]:
        """A column as numbers, in whatever way the file spells them. True is 1 and false is 0."""
        numbers = []
        for row in rows:
            value = self._cell(row, name)
            if value in (None, ""):
                value = default
            elif (word := str(value).strip().lower()) in _TRUTH_VALUES:
                value = _TRUTH_VALUES[word]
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
        """The name of the row's source, from `names`."""
        return self.names[int(self._table.sources(self._indices[row]))]

    def together_and_apart(self, measure: Callable[[slice], dict[str, float]]) -> dict[str, float]:
        """`measure` of all rows and, if there are several sources, of each source's slice of the rows.

        A source's metrics have its name in their keys, so its eval/loss is eval/SOURCE/loss.
        """
        metrics = measure(slice(None))
        if len(self.names) == 1:
            return metrics
        start = 0
        for name, size in zip(self.names, self.sizes, strict=True):
            if size:
                for key, value in measure(slice(start, start + size)).items():
                    metrics[key.replace("/", f"/{name}/", 1)] = value
            start += size
        return metrics

    @property
    def sources(self) -> list[Source]:
        return [table.source for table in self._table.tables]

    @property
    def has_images(self) -> bool:
        return bool(self._table.records["images"][self._indices].any())

    def is_document(self, row: int) -> bool:
        return bool(self._table.records["is_document"][self._indices[row]])

    def why_dropped(self) -> list[str]:
        """For every row of the files, why it was dropped, or "" if it is in use.

        Call this only if no rows were held out, because they would be reported as too long.
        """
        reasons = []
        for table in self._table.tables:
            # Assume that --max-length dropped every usable row, whose label is 0. The next loop clears those in use.
            labels = [TOO_LONG, *table.labels]
            reasons += [labels[number] for number in table.records["dropped"]]
        for index in self._indices:
            reasons[index] = ""
        return reasons

    @property
    def prompts_fingerprint(self) -> str:
        """A hash of the prompts' text, which is the same under any tokenizer."""
        return digest(self._table.records["prompt_hash"][self._indices].tobytes())

    @property
    def fingerprint(self) -> str:
        if not len(self):
            return ""
        parts = [self._table.fingerprint, self._indices.tobytes()]
        if self._changed:
            parts.append(self.lengths.tobytes())
        return digest(*parts)

    def in_full(self) -> "Rows":
        """These rows with the fingerprints that version 0.1.0 gave them. Computing those can be slow."""
        table = Mixture([table.in_full() for table in self._table.tables])
        return Rows(table, self._indices, self._specs, self.max_length, self._changed)

    def _cell(self, row: int, column: str) -> Any:
        """The row's value in a column, whatever the case of the column's name, or None."""
        cells = {column_key(name): value for name, value in self.columns(row).items()}
        return cells.get(column_key(column))


def _source_names(specs: Sequence[str]) -> list[str]:
    """A name for each source that suits a metric's key. Sources of the same name are numbered: train_1, train_2."""
    # A stem is the last part of the path up to its first dot, with "_" for anything but letters, digits and "-".
    stems = [re.sub(r"[^\w-]+", "_", Path(spec).name.partition(".")[0]) or "data" for spec in specs]
    names: list[str] = []
    for stem in stems:
        numbered = (f"{stem}_{number}" for number in itertools.count(1))
        unused = (name for name in numbered if name not in stems and name not in names)
        names.append(next(unused) if stems.count(stem) > 1 else stem)
    return names


@dataclass
class Data:
    train: Rows
    eval: Rows
    report: dict[str, Any]  # data_report.json
    chat: Chat

    @property
    def max_length(self) -> int:
        return self.train.max_length


def show_examples(chat: Chat, rows: Rows, count: int, limit: int = 4000) -> None:
    """Print rows as the model sees them, with the trained part marked."""
    for row, group in enumerate(rows.groups(range(min(count, len(rows))))):
        is_pair = rows.lengths.shape[1] == 3  # the untrained tokens, chosen and rejected
        names = ["chosen", "rejected"] if is_pair else ["response"] * len(group.responses)
        legend = "; the trained part is between >>> and <<<" if names else ""
        if rows.is_document(row):
            legend += ". In plain text, that is all but the first token"
        prompt = shorten(chat.decode(group.prompt, special=True), limit)
        lines = [f"example ({rows.where(row)}){legend}", f"  {'prompt':8} {prompt!r}"]
        for name, ids in zip(names, group.responses, strict=True):
            lines.append(f"  {name:8} {_text_with_trained_parts(chat, ids, limit)}")
        for ids in (group.prompt, *group.responses):
            for image in images_in(ids):
                width, height = store.find(image.digest).size
                lines.append(f"  {'image':8} {image.digest}: {width} x {height} pixels, {len(image.indices)} tokens")
        say("\n".join(lines))


def _text_with_trained_parts(chat: Chat, response: list[int], limit: int) -> str:
    """A response as text, with each stretch of trained tokens between >>> and <<<."""
    parts = []
    flagged = zip(response, trained_flags(response), strict=True)
    for is_trained, stretch in itertools.groupby(flagged, lambda pair: pair[1]):
        text = repr(shorten(chat.decode([token for token, _ in stretch], special=True), limit))
        parts.append(f">>>{text}<<<" if is_trained else text)
    return " ".join(parts)
