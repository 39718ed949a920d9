"""What a row says is not to be trained: marks on its turns, and labels on the whole row.

A mark is a field such as `weight` or `no_loss` (flags.py lists them), and is honoured. An unknown field or column that
may be a mask stops the run, until --columns says what it means.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from common.data.formats.flags import (
    BOOLEANS,
    COUNT_OR_ID_NAME,
    MARKS,
    MASK_NAME,
    MASKED_IF,
    TRAINED_IF,
    as_boolean,
    as_word,
    flag_values,
    may_be_mask,
)
from common.data.formats.turns import Malformed, Message
from common.data.readers.values import column_key, columns_flag, is_blank, structure
from common.messages import shorten
from common.messages.names import words_of

LABELLED_BAD = "labelled as not to be trained"
MARKED_PARTS = "marked_parts"  # a turn's field that has the marks of its text parts, in the form of `train_detail`
MASK_OPTIONS = ("weight", "masked", "ignore")
"""The options of --columns that say what a field or column NAME means for training.

weight=NAME trains only where NAME is true, and masked=NAME only where NAME is false. ignore=NAME trains as if NAME
were absent: it is read neither as a mask nor as text.
"""

_GOOD_WORDS = (
    *("good", "correct", "success", "successful", "succeeded", "passed", "pass", "accepted", "desirable", "resolved"),
    *("chosen", "valid", "yes", "right", "up", "thumbs_up"),
)
_BAD_WORDS = (
    *("bad", "incorrect", "wrong", "failure", "failed", "fail", "rejected", "undesirable", "unresolved", "invalid"),
    *("error", "thumbs_down"),
)
_LABELS = BOOLEANS | dict.fromkeys(_GOOD_WORDS, True) | dict.fromkeys(("no", "down", "-1", "-1.0", *_BAD_WORDS), False)

# The names of columns that may label a row, which are matched word by word.
_MEANS_BAD = re.compile(
    r"\b(bad|incorrect|wrong|failed|failure|rejected|invalid|undesirable|discard|exclude|skip|mask|errors?\b|flagged|"
    r"toxic|unsafe|harmful|hallucinat)"
)
_MEANS_GOOD = re.compile(
    r"\b(label|kto|good|correct|success|pass(ed|es)?\b|accept|approved|desirable|resolved|solved|valid\b|verified|keep|"
    r"reward|score|rating|quality|thumbs?\b|liked|helpful|preferred|chosen|verdict|outcome|status|weight|train\b|loss|"
    r"result|grade|judge?ment|feedback|ok\b|safe\b)"
)


def is_masked(turn: Message) -> bool:
    """Whether the whole turn is seen but not trained. A mark on a call masks its whole turn."""
    return _has_a_mask(turn) and not untrained_text(turn)  # `untrained_text` is only for a partly trained turn


def is_marked_for_training(turn: Message) -> bool:
    return any(as_boolean(turn.get(name)) for name in TRAINED_IF)


def untrained_text(turn: Message) -> list[range]:
    """The ranges of characters that are seen but not trained, in a turn of which other text is trained.

    Text that no trained span covers is untrained. The list is empty for a turn that is trained or masked as a whole.
    """
    spans = turn.get(MARKED_PARTS) or turn.get("train_detail")
    if not isinstance(spans, list) or not all(isinstance(span, dict) and "begin_offset" in span for span in spans):
        return []
    # The spans are from `train_detail`, and a mark other than that masks the whole turn.
    if MARKED_PARTS not in turn and _has_a_mask(turn | {"train_detail": None}):
        return []
    text = turn["content"]
    trained_ranges = [_characters_of(span, text) for span in spans if not _has_a_mask(span)]
    gaps = []
    trained_until = 0
    for trained in sorted(trained_ranges, key=lambda characters: characters.start):
        gaps.append(range(trained_until, trained.start))
        trained_until = max(trained_until, trained.stop)
    if trained_until == 0:  # nothing is trained
        return []
    gaps.append(range(trained_until, len(text)))
    return [gap for gap in gaps if text[gap.start : gap.stop].strip()]


def _characters_of(span: dict[str, Any], text: str) -> range:
    """As in axolotl, `end_offset` is inclusive, and -1 stands for the end of the text."""
    begin, end = span["begin_offset"], span.get("end_offset", -1)
    if type(begin) is not int or type(end) is not int or begin < 0 or (end != -1 and end < begin):
        raise Malformed(f'"train_detail" has the offsets {begin!r} and {end!r}, which mark no text. Correct the row.')
    return range(begin, len(text) if end == -1 else min(end + 1, len(text)))


def _has_a_mask(turn: Message) -> bool:
    """Whether any mark of a turn or a span says not to train. All are read, so a malformed one is always refused."""
    if turn.keys().isdisjoint(MARKS):
        return False
    has_a_mask = False
    for name in MARKS:
        for value in flag_values(turn.get(name)):
            flag = as_boolean(value)
            if flag is None:
                raise Malformed(
                    f'a turn has "{name}": {shorten(repr(value), 40)}, but a turn is either trained or not. '
                    f"Write 0 or 1, or pass {columns_flag(ignore=name)} to train it in full."
                )
            says_not_to_train = flag if name in MASKED_IF else not flag
            has_a_mask |= says_not_to_train
    return has_a_mask


def ignored(columns: dict[str, str]) -> list[str]:
    """The names that --columns ignore=... lists."""
    return columns.get("ignore", "").split(",")


def with_mask_options(turn: Message, columns: dict[str, str]) -> Message:
    """The turn with the `MASK_OPTIONS` in `columns` applied.

    The field that weight=NAME or masked=NAME names is copied to the mark `weight` or `masked`, and the fields that
    ignore=NAME names are removed.
    """
    kept = {name: value for name, value in turn.items() if column_key(name) not in ignored(columns)}
    if MARKED_PARTS in kept:
        kept[MARKED_PARTS] = [with_mask_options(part, columns) for part in kept[MARKED_PARTS]]
    mark_by_field = {columns.get(mark): mark for mark in ("weight", "masked")}
    for name, value in _flattened(turn):
        if mark := mark_by_field.get(column_key(name)):
            kept[mark] = value
    return kept


def is_labelled_bad(values: dict[str, Any], columns: dict[str, str]) -> bool:
    """Whether the column that --columns weight=... or masked=... names says not to train this row."""
    by_key = {column_key(name): value for name, value in _flattened(values)}
    for option, label_if_bad in (("weight", False), ("masked", True)):
        value = by_key.get(columns.get(option, ""))
        if is_blank(value):
            continue
        label = _as_label(value, columns[option])
        if label is None:
            raise Malformed(
                f"--columns {option}={columns[option]} needs true or false, but it is "
                f"{shorten(repr(value), 40)}. Correct the row."
            )
        if label == label_if_bad:
            return True
    return False


_Observation = tuple[str, str, bool | None]
"""A kind, the name of a field or column, and its value, which is None if it is neither true nor false.

| Kind  | What was seen                                           | False means  |
|-------|---------------------------------------------------------|--------------|
| field | an unknown field of a turn                              | false        |
| list  | a column that lists a flag for each turn                | false        |
| label | a column that is named like a label                     | a bad row    |
| word  | such a column, with a word like "failed" as its value   | a bad row    |
| split | a column that names the row's split                     | a test split |
"""


@dataclass
class MaskDetector:
    """Counts a source's unknown fields and columns, to tell after its last row whether one of them may be a mask."""

    assistant_turns: int = 0
    counts: Counter[_Observation] = field(default_factory=Counter)
    first_rows: dict[_Observation, int] = field(default_factory=dict)

    def count_turns(self, turns: list[Message], row: int) -> None:
        """Counts true and false in assistant turns' unknown fields, and any other value in those of every turn."""
        for turn in turns:
            if turn["role"] == "assistant":
                self.assistant_turns += 1
            if len(turn) > 2:  # it has more than a role and content
                self._count_fields(turn, row)

    def _count_fields(self, turn: Message, row: int) -> None:
        for name, value in _flattened(turn):
            if name in MARKS or value in ("", []):
                continue
            if not may_be_mask(name, value):
                self._count("field", name, None, row)
            elif turn["role"] == "assistant":
                for flag in set(map(as_boolean, flag_values(value))):
                    self._count("field", name, flag, row)

    def count_labels(self, columns: dict[str, Any], turns: list[Message], row: int) -> None:
        """Counts those of a demonstration's unused `columns` that may label the row or its turns."""
        for name, value in _flattened(columns):
            entries = structure(value)
            if isinstance(entries, list):
                self._count_list(name, entries, turns, row)
            elif not is_blank(value):
                self._count_label(name, value, row)

    def _count_list(self, name: str, entries: list[Any], turns: list[Message], row: int) -> None:
        """A list beside the messages may be a mask, with an entry for every turn or for every assistant turn."""
        answer_indices = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
        is_candidate = len(entries) in (len(turns), len(answer_indices)) or MASK_NAME.search(_leaf_words(name))
        if not is_candidate or len(entries) > 2 * len(turns) or not may_be_mask(name, entries):
            return
        if len(entries) == len(turns):
            entries = [entries[index] for index in answer_indices]
        for flag in set(map(as_boolean, entries)):
            self._count("list", name, flag, row)

    def _count_label(self, name: str, value: Any, row: int) -> None:
        words = _leaf_words(name)
        true_means_bad = _MEANS_BAD.search(words)
        if not true_means_bad and not _MEANS_GOOD.search(words):
            return
        label = _as_label(value, name)
        if as_word(value) in _BAD_WORDS:
            self._count("word", name, False, row)
        elif label is None:
            self._count("label", name, None, row)
        elif not COUNT_OR_ID_NAME.fullmatch(words):
            is_good = not label if true_means_bad else label
            self._count("label", name, is_good, row)

    def count_split(self, columns: dict[str, Any], row: int) -> None:
        for name in ("split", "Split"):
            if split := re.match(r"train|test|val|dev|eval", as_word(columns.get(name))):
                self._count("split", name, split[0] == "train", row)

    def _count(self, kind: str, name: str, value: bool | None, row: int) -> None:
        self.counts[kind, name, value] += 1
        self.first_rows.setdefault((kind, name, value), row)

    def add(self, other: "MaskDetector", first_row: int) -> None:
        """Adds the counts of a later chunk, whose rows start at `first_row`."""
        self.assistant_turns += other.assistant_turns
        self.counts += other.counts
        # The right side of `|` wins, so a row of an earlier chunk stays the first.
        self.first_rows = {key: first_row + row for key, row in other.first_rows.items()} | self.first_rows

    def possible_masks(self) -> dict[str, tuple[int, str]]:
        """A row and a message, by the name of each field or column that may be a mask."""
        suspects: dict[str, tuple[int, str]] = {}
        for kind, name, value in self.counts:
            message = self._message(kind, name, value)
            yields_to_earlier_message = kind == "field" and name in suspects
            if not message or yields_to_earlier_message:
                continue
            suspects[name] = self.first_rows[kind, name, value], message
        return suspects

    def _message(self, kind: str, name: str, value: bool | None) -> str | None:
        """What to tell the user, or None if this observation does not look like a mask."""
        count = self.counts[kind, name, value]
        is_binary = self.counts[kind, name, None] == 0  # every value seen was true or false
        # A true-or-false field may be a mask if only some of the assistant turns have this value.
        if kind == "field" and is_binary and count < self.assistant_turns:
            return (
                f'the field "{name}" is {str(value).lower()} on {count:,} of {self.assistant_turns:,} assistant turns, '
                f"so it may say which to train. {self._remedy(name)}"
            )
        if value is not False:
            return None
        # From here on the value is False, which `_Observation` explains for each kind.
        if kind in ("label", "word") and is_binary:
            return f'the column "{name}" seems to label {count:,} demonstration(s) as bad. {self._remedy(name)}'
        if kind == "split" and self.counts[kind, name, True]:  # other rows are in the training split
            return (
                f'the column "{name}" puts {count:,} row(s) in a test split, among rows to train on. '
                f"Give those a file of their own, or pass {columns_flag(ignore=name)}."
            )
        if kind == "list":
            return (
                f'the column "{name}" may say which turns to train. Put "weight": 0 on each message that '
                f"is not to be trained, and pass {columns_flag(ignore=name)}."
            )
        return None

    def _remedy(self, name: str) -> str:
        if self.counts["label", name, None]:  # some values are not true or false, which weight= and masked= refuse
            return f"Remove those rows, or pass {columns_flag(ignore=name)} to train them."
        return (
            f"Pass {columns_flag(weight=name)} to train only where it is true, {columns_flag(masked=name)} to "
            f"train only where it is false, or {columns_flag(ignore=name)} if it is no mask. Where it is absent, "
            "all is trained."
        )


def _as_label(value: Any, column: str) -> bool | None:
    """Reads true, false, or a word such as "passed". A float weight or reward is true if it is positive."""
    if isinstance(value, float) and _leaf_words(column) in ("weight", "reward"):
        return value > 0
    return _LABELS.get(as_word(value))


def _leaf_words(path: str) -> str:
    """The words of the last name in a dotted path."""
    return words_of(path.rpartition(".")[2])


def _flattened(fields: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields every value that is not a dict, under its dotted path."""
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _flattened({f"{name}.{key}": inner for key, inner in value.items()})
        else:
            yield name, value
