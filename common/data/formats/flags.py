"""Flags: the true-or-false fields of a turn, a part or a call, any of which may say whether it is trained.

A mark is a flag whose name we know, such as `weight` or `no_loss`.
"""

import re
from collections.abc import Iterable
from typing import Any

from common.data.readers.values import is_null
from common.messages.names import words_of

TRAINED_IF = (
    *("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "compute_loss", "has_loss"),
    *("train", "training", "trainable", "train_on", "train_on_turn", "train_detail"),
)
MASKED_IF = ("masked", "no_loss", "skip_loss", "ignore_loss")
MARKS = (*TRAINED_IF, *MASKED_IF)
BOOLEANS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}

# Names are matched word by word.
COUNT_OR_ID_NAME = re.compile(
    r"(n|num) .*|turn|step|(.* )?(id|ids|idx|index|count|number|time|timestamp|at|tokens|seq|calls|turns|steps|retries|"
    r"attempts?|ms|seconds|latency|duration)"
)
MASK_NAME = re.compile(r"\b(mask|train|loss|learn|skip|ignore|keep|use|drop)")
_NEVER_MASKS = ("content", "name", "prefix", "eot", "ipython")


def flags_in(fields: dict[str, Any]) -> dict[str, Any]:
    """The marks among `fields`, and any other true-or-false field that `may_be_mask`. Null values are left out."""
    return {
        name: value
        for name, value in fields.items()
        if not is_null(value) and (name in MARKS or may_be_mask(name, value))
    }


def joined_flags(pieces: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """The flags of a turn that is made of `pieces`. A flag that several pieces have becomes a list."""
    by_name: dict[str, list[Any]] = {}
    for piece in pieces:
        for name, value in flags_in(piece).items():
            by_name.setdefault(name, []).extend(flag_values(value))
    return {name: values[0] if len(values) == 1 else values for name, values in by_name.items()}


def flag_values(value: Any) -> list[Any]:
    """A flag's values as a list. axolotl's `train_detail` lists spans, whose values are under `train`."""
    if value in (None, ""):
        return []
    entries = value if isinstance(value, list) else [value]
    return [entry.get("train") if isinstance(entry, dict) else entry for entry in entries]


def may_be_mask(name: str, value: Any) -> bool:
    """Whether all values are true or false.

    Zeros and ones are taken as mere numbers if `name` is that of a count or an id, and has no word such as "mask".
    """
    values = value if isinstance(value, list) else [value]
    if name in _NEVER_MASKS or not values or any(as_boolean(entry) is None for entry in values):
        return False
    if as_word(values[0]) in ("true", "false"):
        return True
    words = words_of(name)
    are_mere_numbers = COUNT_OR_ID_NAME.fullmatch(words) and not MASK_NAME.search(words)
    return not are_mere_numbers


def as_boolean(value: Any) -> bool | None:
    """Returns None for a value that spells neither true nor false."""
    return BOOLEANS.get(as_word(value))


def as_word(value: Any) -> str:
    """A short string or number in lower case, or "" for any other value."""
    if isinstance(value, str | int | float) and len(str(value)) < 20:
        return str(value).strip().lower()
    return ""
