"""Rank any run directories: a table here, report.csv, and one self-contained report.html.

python -m sweeps.report runs/sweep
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from common.files import digest, writing
from common.flags import parse
from common.messages import say
from common.records import should_fall
from sweeps.lib.command import errors_exit_with_2
from sweeps.lib.results import Result, find_results, lowest_reward, require_metric
from sweeps.report import page, samples, table
from sweeps.report.ranking import Setting, default_metric, rank
from sweeps.report.scales import weighting, why_incomparable
from sweeps.report.significance import is_eval_only, paired_difference, verdict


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


def notes_on_the_ranking(settings: list[Setting], metric: str) -> list[str]:
    notes = [verdict(settings, metric)]
    difference = paired_difference(settings, metric)
    if difference and not all(map(is_eval_only, settings[:2])):  # for fixed models, the verdict gives it
        notes.append(
            f"On the same {difference.rows:,} rows, the paired difference of the best setting and the next is "
            f"{difference}."
        )
    results = [result for setting in settings for result in setting.results]
    lowest = lowest_reward(results, metric)
    if failing := [result.path.name for result in results if result.lacks_a_failure_reward(metric, lowest)]:
        notes.append(
            f"Not ranked, because {metric} has no honest score for their failed episodes: {', '.join(failing)}. "
            "Run with --failure-reward, or pass --metric eval/pass@1 or eval/failed."
        )
    return notes


def notes_on_versions(results: list[Result], settings: list[Setting]) -> list[str]:
    notes = []
    if len({result.versions["code version"] for result in results}) > 1:
        notes.append("The runs' code differs: a script, a reward or common/. Such runs are never averaged.")
    if "input version" in settings[0].flags:
        notes.append("Runs with the same flags had another model, precision or data. Such runs are never averaged.")
    return notes


def main(args: Args) -> None:
    results = find_results(args.runs)
    is_weighted_alike = len({digest(weighting(result)) for result in results}) == 1
    metric = args.metric or default_metric(results, is_weighted_alike)
    require_metric(results, metric)
    settings = rank(results, metric, should_fall(metric, args.goal))

    problem = why_incomparable(results, metric)
    is_ranked = not problem
    if is_ranked:
        notes = notes_on_the_ranking(settings, metric)
        if not is_weighted_alike and not args.metric:
            notes.append(
                f"These runs add up different rewards or weights, so they are ranked by {metric}, not the total."
            )
    else:
        settings.sort(key=lambda setting: setting.results[0].path)
        notes = [
            f"These runs are not ranked. {problem} Evaluate them alike with --eval-only, or pass another --metric."
        ]
    notes += notes_on_versions(results, settings)

    rows = table.ranking_rows(settings, metric, is_ranked)
    text_rows = [[table.as_text(value) for value in row[:-1]] for row in rows]  # only the CSV names the runs
    say("\n".join(table.aligned_lines(text_rows) + notes))

    sample_tables = [samples.of_files(args.samples)] if args.samples else []
    out = args.out or (args.runs[0] if len(args.runs) == 1 else Path())
    out.mkdir(parents=True, exist_ok=True)
    table.write_csv(out / "report.csv", rows)
    html = page.render([setting.results for setting in settings], text_rows, notes, metric, sample_tables, is_ranked)
    with writing(out / "report.html") as partial:
        partial.write_text(html, "utf-8", "replace")
    say(f"Wrote {out / 'report.csv'} and {out / 'report.html'}")


if __name__ == "__main__":
    with errors_exit_with_2():
        main(parse(Args, description=__doc__))
