"""What a row says is not to be trained: marks on its turns, and labels on the whole of it.

A mark that we know is honoured. A field or a column that may be one stops the run, until --columns says what it means.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from common.data.turns import Malformed, Message
from common.data.values import column_key, structure
from common.messages import shorten
from common.messages.names import words_of

TRAINED_IF = (
    *("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "compute_loss", "has_loss"),
    *("train", "training", "trainable", "train_on", "train_on_turn", "train_detail"),
)
MASKED_IF = ("masked", "no_loss", "skip_loss", "ignore_loss")
MARKS = (*TRAINED_IF, *MASKED_IF)
MEANINGS = ("weight", "masked", "ignore")
"""--columns weight=NAME trains only where NAME is true, masked=NAME where it is false, and ignore=NAME anywhere."""

_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_GOOD_WORDS = "good correct success successful succeeded passed pass accepted desirable resolved chosen valid yes"
_GOOD_WORDS += " right up thumbs_up"
_BAD_WORDS = "bad incorrect wrong failure failed fail rejected undesirable unresolved invalid error thumbs_down"
_VERDICTS = _FLAGS | dict.fromkeys(_GOOD_WORDS.split(), True) | dict.fromkeys(["no", "down", "-1", "-1.0"], False)
_VERDICTS |= dict.fromkeys(_BAD_WORDS.split(), False)

# Names are matched word by word.
_NO_MASK = re.compile(
    r"(n|num) .*|turn|step|(.* )?(id|ids|idx|index|count|number|time|timestamp|at|tokens|seq|calls|turns|steps|retries|"
    r"attempts?|ms|seconds|latency|duration)"
)
_MASK = re.compile(r"\b(mask|train|loss|learn|skip|ignore|keep|use|drop)")
_HARMLESS = ("content", "name", "prefix", "eot", "ipython")
_MEANS_BAD = re.compile(
    r"\b(bad|incorrect|wrong|failed|failure|rejected|invalid|undesirable|discard|exclude|skip|mask|errors?\b|flagged|"
    r"toxic|unsafe|harmful|hallucinat)"
)
_MEANS_GOOD = re.compile(
    r"\b(label|kto|good|correct|success|pass(ed|es)?\b|accept|approved|desirable|resolved|solved|valid\b|verified|keep|"
    r"reward|score|rating|quality|thumbs?\b|liked|helpful|preferred|chosen|verdict|outcome|status|weight|train\b|loss|"
    r"result|grade|judge?ment|feedback|ok\b|safe\b)"
)


def flags_in(fields: dict[str, Any]) -> dict[str, Any]:
    """The known marks, and any other field that is true or false and is not named as a count or an id."""
    return {
        name: value
        for name, value in fields.items()
        if value is not None and (name in MARKS or _may_be_mask(name, value))
    }


def joined_flags(pieces: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """The flags of one turn that has these pieces. Where several pieces have one, it is a list."""
    found: dict[str, list[Any]] = {}
    for piece in pieces:
        for name, value in flags_in(piece).items():
            found.setdefault(name, []).extend(_each(value))
    return {name: values[0] if len(values) == 1 else values for name, values in found.items()}


def is_masked(turn: Message) -> bool:
    """Whether any of it is marked as not to be trained."""
    if len(turn) == 2:
        return False
    marks = [(name, value) for name in MARKS for value in _each(turn.get(name))]
    for name, value in marks:
        if _flag(value) is None:
            raise Malformed(
                f'a turn has "{name}": {shorten(repr(value), 40)}, but a turn is either trained or not. Write 0 or 1, '
                f"or pass --columns ignore={name} to train it in full."
            )
    return any(_flag(value) == (name in MASKED_IF) for name, value in marks)


def is_marked_for_training(turn: Message) -> bool:
    return any(_flag(turn.get(name)) for name in TRAINED_IF)


def as_meant(turn: Message, meanings: dict[str, str]) -> Message:
    """With its fields under the names that --columns gives them, and without those that it ignores."""
    ours = {meanings.get(name): name for name in ("weight", "masked")}
    kept = {name: value for name, value in turn.items() if column_key(name) not in ignored(meanings)}
    return kept | {ours[column_key(name)]: value for name, value in _flattened(turn) if column_key(name) in ours}


def ignored(meanings: dict[str, str]) -> list[str]:
    return meanings.get("ignore", "").split(",")


def is_labelled_bad(columns: dict[str, Any], meanings: dict[str, str]) -> bool:
    """By the column that --columns names."""
    values = {column_key(name): value for name, value in _flattened(columns)}
    for meaning in ("weight", "masked"):
        if (value := values.get(meanings.get(meaning, ""))) not in (None, ""):
            if (verdict := _verdict(value)) is None:
                raise Malformed(
                    f"--columns {meaning}={meanings[meaning]} needs true or false, but it is "
                    f"{shorten(repr(value), 40)}. Correct the row."
                )
            if verdict == (meaning == "masked"):
                return True
    return False


@dataclass
class Census:
    """Counts a source's unknown fields and columns, to tell at its end whether one of them is a mask."""

    turns: int = 0
    counts: Counter[tuple[str, str, bool | None]] = field(default_factory=Counter)  # by kind, name and value
    places: dict[tuple[str, str, bool | None], int] = field(default_factory=dict)  # the first row of each

    def count_turns(self, turns: list[Message], row: int) -> None:
        """Of those that may be trained. The others only show whether a field has other values too."""
        for turn in turns:
            self.turns += turn["role"] == "assistant"
            for name, value in _flattened(turn) if len(turn) > 2 else ():
                if name in MARKS or value in ("", []):
                    continue
                if not _may_be_mask(name, value):
                    self._count("field", name, None, row)
                elif turn["role"] == "assistant":
                    for flag in set(map(_flag, _each(value))):
                        self._count("field", name, flag, row)

    def count_labels(self, columns: dict[str, Any], turns: list[Message], row: int) -> None:
        """Of a demonstration's unused columns. False stands for bad."""
        lengths = len(turns), sum(turn["role"] == "assistant" for turn in turns)
        for name, value in _flattened(columns):
            words, listed = words_of(name.rpartition(".")[2]), structure(value)
            if isinstance(listed, list):  # a mask beside the messages
                fits = len(listed) in lengths or _MASK.search(words)
                if fits and len(listed) <= 2 * len(turns) and _may_be_mask(name, listed):
                    on_answers = [f for f, turn in zip(listed, turns, strict=False) if turn["role"] == "assistant"]
                    flags = set(map(_flag, on_answers if len(listed) == len(turns) else listed))
                    for flag in flags:
                        self._count("list", name, flag, row)
            elif value not in (None, "") and (_MEANS_GOOD.search(words) or _MEANS_BAD.search(words)):
                is_amount = words in ("weight", "reward") and isinstance(value, float)
                verdict = value > 0 if is_amount else _verdict(value)
                if _text(value) in _BAD_WORDS.split():
                    self._count("word", name, False, row)
                elif not _NO_MASK.fullmatch(words):
                    self._count(
                        "label", name, None if verdict is None else verdict != bool(_MEANS_BAD.search(words)), row
                    )

    def count_split(self, columns: dict[str, Any], row: int) -> None:
        for name in ("split", "Split"):
            if split := re.match(r"(train)|test|val|dev|eval", _text(columns.get(name))):
                self._count("split", name, bool(split[1]), row)

    def add(self, other: "Census", first_row: int) -> None:
        self.turns += other.turns
        self.counts += other.counts
        self.places = {key: first_row + row for key, row in other.places.items()} | self.places

    def doubts(self) -> dict[str, tuple[int, str]]:
        """A row and a message, by the name of each field or column that may be a mask."""
        found: dict[str, tuple[int, str]] = {}
        for (kind, name, value), count in self.counts.items():
            row, is_binary = self.places[kind, name, value], not self.counts[kind, name, None]
            choose = (
                f"Pass --columns weight={name} to train only where it is true, --columns masked={name} to train only "
                f"where it is false, or --columns ignore={name} if it is no mask. Where it is absent, all is trained."
            )
            if kind == "field" and is_binary and count < self.turns:
                cause = f'the field "{name}" is {str(value).lower()} on {count:,} of {self.turns:,} assistant turns'
                found.setdefault(name, (row, f"{cause}, so it may say which to train. {choose}"))
            elif kind in ("label", "word") and value is False and is_binary:
                found[name] = row, f'the column "{name}" seems to label {count:,} demonstration(s) as bad. {choose}'
            elif kind == "split" and value is False and self.counts[kind, name, True]:
                cause = f'the column "{name}" puts {count:,} row(s) in a test split, among rows to train on'
                found[name] = row, f"{cause}. Give those a file of their own, or pass --columns ignore={name}."
            elif kind == "list" and value is False:
                found[name] = (
                    row,
                    (
                        f'the column "{name}" may say which turns to train. Put "weight": 0 on each message that '
                        f"is not to be trained, and pass --columns ignore={name}."
                    ),
                )
        return found

    def _count(self, kind: str, name: str, value: bool | None, row: int) -> None:
        self.counts[kind, name, value] += 1
        self.places.setdefault((kind, name, value), row)


def _each(value: Any) -> list[Any]:
    """axolotl's `train_detail` lists spans, each with a mark of its own."""
    values = value if isinstance(value, list) else [] if value in (None, "") else [value]
    return [each.get("train") if isinstance(each, dict) else each for each in values]


def _text(value: Any) -> str:
    return str(value).strip().lower() if isinstance(value, str | int | float) and len(str(value)) < 20 else ""


def _flag(value: Any) -> bool | None:
    return _FLAGS.get(_text(value))


def _verdict(value: Any) -> bool | None:
    return _VERDICTS.get(_text(value))


def _may_be_mask(name: str, value: Any) -> bool:
    values = value if isinstance(value, list) else [value]
    if name in _HARMLESS or not values or any(_flag(each) is None for each in values):
        return False
    is_numeric = _text(values[0]) not in ("true", "false")
    return not (is_numeric and _NO_MASK.fullmatch(words := words_of(name)) and not _MASK.search(words))


def _flattened(columns: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in columns.items():
        if isinstance(value, dict):
            yield from _flattened({f"{name}.{key}": inner for key, inner in value.items()})
        else:
            yield name, value
