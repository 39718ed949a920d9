"""Rank any run directories, or compare scored samples: a table here, report.csv, and one self-contained report.html.

python -m sweeps.report runs/sweep
python -m sweeps.report --samples before.jsonl after.jsonl
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tyro.conf import Positional

from common.files import digest, writing
from common.flags import parse
from common.messages import require, say
from common.records import should_fall
from sweeps.lib.command import errors_exit_with_2
from sweeps.lib.results import Result, find_results, lowest_reward, require_metric
from sweeps.report import page, samples, scored, table
from sweeps.report.page import Findings
from sweeps.report.ranking import Setting, default_metric, rank
from sweeps.report.scales import weighting, why_incomparable
from sweeps.report.significance import verdict


@dataclass
class Args:
    runs: Positional[list[Path]] = field(default_factory=list)
    """Run directories, or folders that hold them."""
    metric: str | None = None
    """What to rank by, at each run's last step. Default: eval/accuracy, eval/reward, eval/loss or train/loss.
    Runs that weight their rewards differently are ranked by the task's reward."""
    goal: Literal["auto", "max", "min"] = "auto"
    """`auto` minimises losses and errors, and maximises the rest."""
    out: Path | None = None
    """The folder for report.csv and report.html. Default: the one folder given, else this one."""
    samples: list[Path] = field(default_factory=list)
    """Files from sweeps.generate, such as one from before training and one from after, to show side by side.
    If sweeps.score has scored them, with one reward, the last is compared with the first."""


class Ranking(NamedTuple):
    settings: list[Setting]
    metric: str
    rows: list[list[Any]]  # for the CSV
    findings: Findings


def notes_on_failures(settings: list[Setting], metric: str) -> list[str]:
    notes = []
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


def rank_runs(args: Args) -> Ranking:
    results = find_results(args.runs)
    is_weighted_alike = len({digest(weighting(result)) for result in results}) == 1
    metric = args.metric or default_metric(results, is_weighted_alike)
    require_metric(results, metric)
    settings = rank(results, metric, should_fall(metric, args.goal))

    problem = why_incomparable(results, metric)
    is_ranked = not problem
    if is_ranked:
        sentence = verdict(settings, metric)
        notes = notes_on_failures(settings, metric)
        if not is_weighted_alike and not args.metric:
            notes.append(
                f"These runs add up different rewards or weights, so they are ranked by {metric}, not the total."
            )
    else:
        settings.sort(key=lambda setting: setting.results[0].path)
        sentence = (
            f"These runs are not ranked. {problem} Evaluate them alike with --eval-only, or pass another --metric."
        )
        notes = []
    notes += notes_on_versions(results, settings)

    rows = table.ranking_rows(settings, metric, is_ranked)
    text_rows = [[table.as_text(value) for value in row[:-1]] for row in rows]  # only the CSV names the runs
    title = f"{len(results)} runs, {'ranked' if is_ranked else 'not comparable'} by {metric}"
    return Ranking(settings, metric, rows, Findings(title, sentence, notes, text_rows, scores=[]))


def main(args: Args) -> None:
    require(args.runs or args.samples, "Name at least one run directory, or a folder that holds some, or --samples.")
    no_runs = Ranking([], "", [], Findings("Samples, side by side", "No two files have scores to compare.", [], [], []))
    settings, metric, rows, findings = rank_runs(args) if args.runs else no_runs
    files = [scored.read(path) for path in args.samples]
    sample_tables = [samples.of_files(files)] if files else []
    if scored_files := [file for file in files if file.scores]:
        findings = findings._replace(scores=scored.table(scored_files))
    if len(scored_files) > 1 and len(settings) < 2:  # there is one verdict, and a sweep's goes first
        findings = findings._replace(verdict=scored.verdict(scored_files))
    tables = table.aligned_lines(findings.ranking) + table.aligned_lines(findings.scores)
    say("\n".join([*tables, findings.verdict, *findings.notes]))

    out = args.out or (args.runs[0] if len(args.runs) == 1 else Path())
    out.mkdir(parents=True, exist_ok=True)
    table.write_csv(out / "report.csv", rows or findings.scores)
    html = page.render(findings, [setting.results for setting in settings], metric, sample_tables)
    with writing(out / "report.html") as partial:
        partial.write_text(html, "utf-8", "replace")
    say(f"Wrote {out / 'report.csv'} and {out / 'report.html'}")


if __name__ == "__main__":
    with errors_exit_with_2():
        main(parse(Args, description=__doc__))
