"""The ranking as a table, for the terminal and for report.csv."""

import csv
import json
import statistics
from pathlib import Path
from typing import Any

from common.files import writing
from common.messages import printable
from sweeps.report.ranking import Setting

_LENGTHS = ("eval/length", "train/length")  # the first is preferred


def ranking_rows(settings: list[Setting], metric: str, is_ranked: bool) -> list[list[Any]]:
    """A header, then a row for each setting. The last column names its runs."""
    figures = [metric, "std over seeds", "at step 0", "length", "steps", "seconds"]
    rows: list[list[Any]] = [["rank", *settings[0].flags, *figures, "finished", "unfinished", "runs"]]
    for number, setting in enumerate(settings, 1):
        rank = number if setting.values and is_ranked else None
        flags = [json.dumps(value) if isinstance(value, list | dict) else value for value in setting.flags.values()]
        mean = setting.mean if setting.values else None
        spread = statistics.stdev(setting.values) if len(setting.values) > 1 else None
        finished = sum(result.finished for result in setting.results)
        unfinished = len(setting.results) - finished
        names = " ".join(result.path.name for result in setting.results)
        rows.append([rank, *flags, mean, spread, *_run_averages(setting, metric), finished, unfinished, names])
    return rows


def _run_averages(setting: Setting, metric: str) -> list[float | None]:
    """The metric at step 0, the last response length, the steps and the seconds, each averaged over finished seeds."""
    starts, lengths, steps, seconds = [], [], [], []
    for result in setting.results:
        if not result.finished or not result.metrics:
            continue
        starts += [record[metric] for record in result.records_with(metric) if record["step"] == 0]
        if length_name := next((name for name in _LENGTHS if result.records_with(name)), None):
            lengths.append(result.records_with(length_name)[-1][length_name])
        steps.append(result.metrics[-1]["step"])
        if timed := result.records_with("perf/step_seconds"):
            seconds.append(sum(record["perf/step_seconds"] for record in timed))
    return [statistics.mean(values) if values else None for values in (starts, lengths, steps, seconds)]


def as_text(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
    return printable(str(value)).replace("\n", "\\n")


def aligned_lines(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def write_csv(path: Path, rows: list[list[Any]]) -> None:
    with writing(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        for row in rows:
            writer.writerow([_escape_formula(value) for value in row])


def _escape_formula(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula. A leading apostrophe keeps it text."""
    if not isinstance(value, str):
        return value
    is_formula = value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))
    return f"'{value}" if is_formula else value
