"""Rank any run directories: a table here, report.csv, and one self-contained report.html.

python -m sweeps.report runs/sweep
"""

import csv
import json
import math
import re
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from scipy import stats
from tyro.conf import Positional

from common.files import digest, writing
from common.flags import parse
from common.messages import Stop, printable, say
from common.records import should_fall
from sweeps.command import errors_exit_with_2
from sweeps.report import page, samples
from sweeps.results import Result, find_results, require_metric


@dataclass
class Args:
    runs: Positional[list[Path]]
    """Run directories, or folders that hold them."""
    metric: str | None = None
    """What to rank by, at each run's last step. Default: eval/accuracy, eval/reward, eval/loss or train/loss.
    Runs that weight their rewards differently are ranked by the task's reward."""
    goal: Literal["auto", "max", "min"] = "auto"
    """`auto` minimises losses and errors, and maximises the rest."""
    out: Path | None = None
    """The folder for report.csv and report.html. Default: the one folder given, else this one."""
    samples: list[Path] = field(default_factory=list)
    """Files from sweeps.generate, such as one from before training and one from after, to show side by side."""


@dataclass
class Setting:
    """Runs that differ only in their seed."""

    flags: dict[str, Any]  # those in which it differs from other settings
    results: list[Result]
    finals: list[dict[str, Any]]  # the last record with the metric, of each finished run
    values: list[float]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values) if self.values else math.nan


def rank(results: list[Result], metric: str, falls: bool) -> list[Setting]:
    names = [name for name in dict.fromkeys(name for result in results for name in result.flags) if name != "seed"]
    differing = [name for name in names if len({digest(result.flags.get(name)) for result in results}) > 1]

    def grouped() -> list[list[Result]]:
        groups: dict[str, list[Result]] = {}
        for result in results:
            groups.setdefault(digest([(result.flags | result.versions).get(name) for name in differing]), []).append(
                result
            )
        return list(groups.values())

    for name in results[0].versions:  # it gets a column only if it parts runs that the flags would average
        differing += [name] * any(len({result.versions[name] for result in group}) > 1 for group in grouped())
    settings = []
    for group in grouped():
        finals = [record for result in group if result.finished for record in result.having(metric)[-1:]]
        flags = {name: (group[0].flags | group[0].versions).get(name) for name in differing}
        settings.append(Setting(flags, group, finals, [record[metric] for record in finals]))
    return sorted(settings, key=lambda s: (not s.values, (s.mean if falls else -s.mean) if s.values else 0))


def paired(settings: list[Setting], metric: str) -> tuple[float, float, int] | None:
    """The first less the second on the same rows: the mean, its 95% radius, and the rows. Seeds are averaged first."""
    sides = [[result.by_row for result in setting.results if result.finished] for setting in settings[:2]]
    found = [each for side in sides for each in side]
    if len(sides) < 2 or not all(sides) or any(metric not in each.get("values", ()) for each in found):
        return None
    if len({each["rows"] for each in found}) > 1:
        return None
    first, second = (np.mean([each["values"][metric] for each in side], 0) for side in sides)
    differences = (first - second)[np.isfinite(first - second)]
    if (count := len(differences)) < 2:
        return None
    return differences.mean(), stats.t.ppf(0.975, count - 1) * differences.std(ddof=1) / math.sqrt(count), count


def verdict(settings: list[Setting], metric: str) -> str:
    """Whether the best setting can be told from the next."""
    if len(settings) < 2 or not settings[1].values:
        return "There are not two finished settings to compare."
    best, second = settings[:2]
    gap = abs(best.mean - second.mean)
    if min(len(best.values), len(second.values)) < 2:
        return "The best setting cannot be told from the next: one seed shows no spread. Run more seeds."
    variances = [statistics.variance(s.values) / len(s.values) for s in (best, second)]
    by_seeds = 0.0
    if sum(variances):  # Welch's interval
        freedom = sum(variances) ** 2 / sum(
            v**2 / (len(s.values) - 1) for v, s in zip(variances, (best, second), strict=True)
        )
        by_seeds = stats.t.ppf(0.975, freedom) * math.sqrt(sum(variances))
    # Seeds share their evaluation rows, so no number of seeds averages that noise away.
    radii = [
        statistics.fmean((r.get(f"{metric}_high", 0) - r.get(f"{metric}_low", 0)) / 2 for r in s.finals)
        for s in (best, second)
    ]
    by_rows = pairing[1] if (pairing := paired(settings, metric)) else max(radii)
    if gap > max(by_seeds, by_rows):
        return f"The best setting leads the next by {gap:.3g}, beyond the noise of {max(by_seeds, by_rows):.3g} (95%)."
    source, remedy = (
        ("seeds", "Run more seeds") if by_seeds >= by_rows else ("evaluation rows", "Evaluate on more rows")
    )
    return (
        f"The best setting cannot be told from the next: it leads by {gap:.3g}, and the noise from {source} is "
        f"{max(by_seeds, by_rows):.3g} (95%). {remedy}."
    )


def table(settings: list[Setting], metric: str) -> list[list[Any]]:
    rows: list[list[Any]] = [["rank", *settings[0].flags, metric, "std over seeds", "finished", "unfinished", "runs"]]
    for number, setting in enumerate(settings, 1):
        count = len(setting.values)
        flags = [json.dumps(value) if isinstance(value, list | dict) else value for value in setting.flags.values()]
        spread = statistics.stdev(setting.values) if count > 1 else None
        names = " ".join(result.path.name for result in setting.results)
        rows.append(
            [
                number if count else None,
                *flags,
                setting.mean if count else None,
                spread,
                count,
                len(setting.results) - count,
                names,
            ]
        )
    return rows


def as_text(value: Any) -> str:
    return (
        "-"
        if value is None
        else f"{value:.4g}"
        if isinstance(value, float)
        else printable(str(value)).replace("\n", "\\n")
    )


def as_cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula. A leading apostrophe keeps it text."""
    risky = isinstance(value, str) and (
        value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))
    )
    return f"'{value}" if risky else value


def weighting(result: Result) -> list[tuple[str, float]]:
    """What its total reward is made of."""
    names = result.config.get("reward") or []
    return sorted(zip(names, result.config.get("reward_weights") or [1.0] * len(names), strict=True))


def usual_metric(results: list[Result], is_weighted_alike: bool) -> str:
    """Totals that are made differently do not compare. A reward that all runs have does, the task's above all."""
    if is_weighted_alike:
        usual = ("eval/accuracy", "eval/reward", "eval/loss", "train/reward", "train/loss")
        return next((name for name in usual if any(result.having(name) for result in results)), usual[-1])
    started = [result for result in results if result.metrics]
    logged = dict.fromkeys(name for result in started for record in result.metrics[:2] for name in record)
    sources = sorted((name for name in logged if re.fullmatch("(eval|train)/reward/[^/]+", name)), key=_not_math)
    same_task = len({task_reward(result) for result in results}) == 1
    for split in ("eval/", "train/"):
        for name in [*([f"{split}task_reward"] if same_task else []), *sources]:
            if name.startswith(split) and all(result.having(name) for result in started):
                return name
    raise Stop("These runs have no reward in common, and their totals do not compare. Choose a --metric.")


def task_reward(result: Result) -> str:
    config, given = result.config, result.config.get("reward") or [""]
    if config.get("task_reward") == "total":
        return digest(weighting(result))
    usual = config.get("environment") or config.get("agent") or ("math" if "math" in given else given[0])
    return str(config.get("task_reward") or usual)


def _not_math(name: str) -> bool:
    return not name.endswith("/math")


def main(args: Args) -> None:
    results = find_results(args.runs)
    is_weighted_alike = len({digest(weighting(result)) for result in results}) == 1
    metric = args.metric or usual_metric(results, is_weighted_alike)
    require_metric(results, metric)
    settings = rank(results, metric, should_fall(metric, args.goal))
    rows, notes = table(settings, metric), [verdict(settings, metric)]
    if not is_weighted_alike and metric.rpartition("/")[2] == "reward":
        notes = [f"These runs add up different rewards or weights in {metric}, so its order says nothing about them."]
    elif not is_weighted_alike and not args.metric:
        notes.append(f"These runs add up different rewards or weights, so they are ranked by {metric}, not the total.")
    if pairing := paired(settings, metric):
        mean, radius, count = pairing
        interval = f"{mean:.3g} (95%: {mean - radius:.3g} to {mean + radius:.3g})"
        notes.append(
            f"On the same {count:,} rows, the paired difference of the best setting and the next is {interval}."
        )
    if metric.startswith("eval/") and len({result.config["inputs"].get("eval_data") for result in results}) > 1:
        notes.append("The runs were evaluated on different rows or token ids, so their figures may not compare.")
    if len({result.versions["code version"] for result in results}) > 1:
        notes.append("The runs' code differs: a script, a reward or common/. Such runs are never averaged.")
    if "input version" in settings[0].flags:
        notes.append("Runs with the same flags had another model, precision or data. Such runs are never averaged.")

    shown = [[as_text(value) for value in row[:-1]] for row in rows]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    say("\n".join(["  ".join(map(str.ljust, row, widths)).rstrip() for row in shown] + notes))
    side_by_side = [samples.of_files(args.samples)] if args.samples else []
    out = args.out or (args.runs[0] if len(args.runs) == 1 else Path())
    out.mkdir(parents=True, exist_ok=True)
    with writing(out / "report.csv") as partial, partial.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows([map(as_cell, row) for row in rows])
    html = page.render([setting.results for setting in settings], shown, notes, metric, side_by_side)
    with writing(out / "report.html") as partial:
        partial.write_text(html, "utf-8", "replace")
    say(f"Wrote {out / 'report.csv'} and {out / 'report.html'}")


if __name__ == "__main__":
    with errors_exit_with_2():
        main(parse(Args, description=__doc__))
