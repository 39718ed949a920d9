"""The lines that sweeps.generate writes. In every script and tool, such a row stands for its sample."""

import math
from contextlib import suppress
from typing import Any

from common.data.formats.columns import CHOSEN, REJECTED, RESPONSE
from common.data.formats.masks import ignored
from common.data.formats.turns import Malformed, Unusable, as_number
from common.data.readers.values import is_blank


def is_sample(values: dict[str, Any], columns: dict[str, str]) -> bool:
    """Whether sweeps.generate wrote the row. Its `truncated` column tells it from any other prompt and completion."""
    has_completion = isinstance(values.get("completion"), str) and not is_blank(values.get("truncated"))
    return has_completion and "prompt" in values and "completion" not in ignored(columns)


def is_cut_off(values: dict[str, Any]) -> bool:
    return str(values["truncated"]).strip().lower() in ("true", "1", "1.0")


def score_of(values: dict[str, Any], columns: dict[str, str]) -> float:
    """A sample's score, or NaN if the row is no sample, has none, or --columns says to ignore it."""
    if "score" in values and "score" not in ignored(columns) and is_sample(values, columns):
        with suppress(Malformed):
            return as_number(values["score"], "score")
    return math.nan


def _was_dropped(values: dict[str, Any], columns: dict[str, str]) -> bool:
    """Whether the row has no sample, and says why in `dropped`."""
    reason = values.get("dropped")
    has_reason = isinstance(reason, str) and bool(reason.strip())
    return has_reason and is_blank(values.get("truncated")) and "dropped" not in ignored(columns)


def columns_for(values: dict[str, Any], columns: dict[str, str], responses: int) -> dict[str, str]:
    """--columns as it applies to this row, for a script that needs 0, 1 or 2 `responses` from each row.

    For a sample, `prompt` is always the prompt. If one response is needed, it is `completion`, whatever --columns says.
    """
    if responses and _was_dropped(values, columns):
        raise Unusable(values["dropped"])
    if not is_sample(values, columns):
        return columns
    if "images" in values:  # where sweeps.generate has put them
        columns = {ours: theirs for ours, theirs in columns.items() if ours != "images"}
    if responses == 2 and "completion" not in columns.values():
        raise Malformed(
            "the row is one sample from sweeps.generate, and no pair. Make pairs of scored samples with `python -m "
            "sweeps.select --keep pairs`. To pair it with another column, pass --columns chosen=YOUR_COLUMN "
            "rejected=completion. To train on the row's own pair, pass --columns ignore=completion."
        )
    if responses and is_cut_off(values):
        raise Unusable("a sample that was cut off")
    if responses == 2:
        return columns | {"prompt": "prompt"}
    # The sample replaces the row's original response, so mappings to a response are dropped. One to `answer` stays,
    # because beside a sample that column is the gold answer, which rewards read.
    response_names = {*RESPONSE, *CHOSEN, *REJECTED, "text"} - {"answer"}
    mapping = {
        ours: theirs for ours, theirs in columns.items() if ours not in response_names and theirs != "completion"
    }
    mapping["prompt"] = "prompt"
    if responses:
        mapping["response"] = "completion"
    return mapping
