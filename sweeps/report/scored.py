"""Files of samples: their first lines for the page, and where they are scored, how their scores compare."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.files.text import open_text
from common.messages import Stop
from common.records.intervals import wilson_interval
from sweeps.lib.scores import ByPrompt, prompt_key
from sweeps.report.significance import RowMean, row_mean

_KEPT_LINES = 2000  # from the start of a file, among which the page finds its prompts


class SampleFile(NamedTuple):
    path: Path
    first_lines: list[dict[str, Any]]  # those that have a completion
    samples: int
    cut_off: int
    scores: ByPrompt


def read(path: Path) -> SampleFile:
    first_lines: list[dict[str, Any]] = []
    samples = cut_off = 0
    scores = ByPrompt()
    with open_text(path) as file:
        for number, text in enumerate(file, 1):
            line = _parse(text, f"{path} line {number}")
            if "completion" not in line:
                continue
            samples += 1
            cut_off += line.get("truncated") is True
            if len(first_lines) < _KEPT_LINES:
                first_lines.append(line)
            if isinstance(line.get("score"), int | float) and math.isfinite(line["score"]):
                scores.add(prompt_key(line), line["score"])
    return SampleFile(path, first_lines, samples, cut_off, scores)


def _parse(text: str, where: str) -> dict[str, Any]:
    text = text.removeprefix("\ufeff")
    with suppress(ValueError):
        line = json.loads(text) if text.strip() else {}
        if isinstance(line, dict):
            return line
    raise Stop(f"{where}: not a JSON object. Pass files that sweeps.generate or sweeps.score wrote.")


def _metric(files: list[SampleFile]) -> str:
    """The mean of scores that are all 0 or 1 is the chance that one sample passes."""
    return "pass@1" if all(file.scores.is_binary for file in files) else "mean score"


def table(files: list[SampleFile]) -> list[list[str]]:
    """A header, and a row for each scored file. A mean is over the prompts, of each one's mean."""
    rows = [["samples", _metric(files), "prompts", "scored samples", "unscored", "cut off"]]
    for file in files:
        _, means = file.scores.means()
        counts = len(means), len(file.scores), file.samples - len(file.scores), file.cut_off
        mean = _describe_mean(means, is_proportion=file.scores.is_binary)
        rows.append([str(file.path), mean, *(f"{count:,}" for count in counts)])
    return rows


def _describe_mean(means: np.ndarray, is_proportion: bool) -> str:
    if not is_proportion:
        return str(row_mean(means) or f"{means.mean():.3g}")
    low, high = wilson_interval(means.mean(), len(means))
    return f"{means.mean():.3g} (95%: {low:.3g} to {high:.3g})"


def verdict(files: list[SampleFile]) -> str:
    """A sentence that says whether the last file's scores can be told from the first's."""
    before, after = files[0], files[-1]
    difference = _paired_difference(before, after)
    if not difference:
        return f"{before.path} and {after.path} have too few scored prompts in common to be compared."
    if difference.is_zero_on_every_row:
        return f"{after.path} ties with {before.path} on each of the {difference.rows:,} prompts. Try more prompts."
    evidence = (
        f"on the same {difference.rows:,} prompts, the difference in {_metric(files)} is {difference}. "
        "That interval covers the choice of prompts and the sampling, but not the seed of training."
    )
    if abs(difference.mean) <= difference.radius:
        return f"{after.path} cannot be told from {before.path}: {evidence}"
    direction = "higher" if difference.mean > 0 else "lower"
    return f"{after.path} scores {direction} than {before.path}: {evidence}"


def _paired_difference(before: SampleFile, after: SampleFile) -> RowMean | None:
    keys_before, means_before = before.scores.means()
    keys_after, means_after = after.scores.means()
    _, in_before, in_after = np.intersect1d(keys_before, keys_after, return_indices=True)
    return row_mean(means_after[in_after] - means_before[in_before])
