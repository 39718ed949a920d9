"""Choose among scored samples, and write a file that sft.py, dpo.py or reward.py reads as it is.

    python -m sweeps.select --data scored.jsonl --out best.jsonl --keep best
    python -m sweeps.select --data scored.jsonl --out pairs.jsonl --keep pairs

A sample that was cut off never wins, and a tie gives no pair. All that is left out is counted.
"""

import itertools
import json
import math
import pickle
import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from common.data.formats import samples
from common.data.formats.columns import TEMPLATE_ARGS, known_names
from common.data.formats.shapes import to_example
from common.data.formats.turns import Malformed, Unusable, as_number
from common.data.readers.files import Row
from common.data.readers.sources import find_source
from common.data.readers.values import column_key, is_blank
from common.failure import first_error_ends_the_job
from common.files import writing
from common.flags import Sources, parse
from common.messages import Stop, require, say
from sweeps.lib import rowwise
from sweeps.lib.images import ImagePaths
from sweeps.lib.rowwise import Line
from sweeps.lib.scores import ROW_HASH, TASK_SCORE, is_score_column, prompt_key

_READ_COLUMNS = ("prompt", "completion", "truncated", "dropped", "score", TASK_SCORE, ROW_HASH)


@dataclass
class Args:
    data: Sources
    """Samples from sweeps.generate that sweeps.score has scored. One prompt's samples may lie in several files."""
    out: Path
    """The JSONL file to write."""
    keep: Literal["best", "pairs", "passing"]
    """Each prompt's best sample, its best and its worst as a pair, or all samples that reach --pass-reward."""
    pass_reward: float | None = None
    """The least score of a sample that is kept or chosen. If several rewards were added up, it applies to the
    `task_score`. Default: 1 for `passing`, and otherwise none."""


class Sample(NamedTuple):
    row: Row
    score: float
    task_score: float  # which says whether it passes
    is_cut_off: bool

    @property
    def completion(self) -> str:
        return self.row.values["completion"]


class Tally:
    """What became of the rows."""

    def __init__(self) -> None:
        self.rows = 0
        self.prompts = 0
        self.lines = 0
        self.left_out: Counter[str] = Counter()  # rows, by the reason
        self.notes: Counter[str] = Counter()

    def describe(self, kind: str) -> str:
        lines = [f"{self.lines:,} {kind} kept, from {self.rows:,} rows of {self.prompts:,} prompts with scores"]
        lines += [f"  left out {count:,} rows: {reason}" for reason, count in self.left_out.items() if count]
        lines += [f"  noted {count:,}: {note}" for note, count in self.notes.items() if count > 0]
        return "\n".join(lines)


def with_standard_names(row: Row) -> Row:
    """The row, with the columns that are read here in lower case, as a spreadsheet may not have left them."""
    values = {}
    for name, value in row.values.items():
        key = column_key(name)
        values[key if key in _READ_COLUMNS else name] = value
    return row._replace(values=values)


def read_sample(row: Row) -> Sample:
    values = row.values
    if not is_blank(values.get("dropped")) and is_blank(values.get("score")):
        raise Unusable(f"dropped earlier ({values['dropped']})")
    if "prompt" not in values or not isinstance(values.get("completion"), str):
        raise Malformed(
            f'this is no sample, which has a "prompt" and a "completion" (found: {", ".join(values)}). Pass what '
            "sweeps.score made of a file from sweeps.generate."
        )
    if "score" not in values:
        raise Malformed('the sample has no "score". Score the file with `python -m sweeps.score` first.')
    if is_blank(values["score"]):
        raise Unusable("no score")
    if not values["completion"].strip():
        raise Unusable("empty")
    score = as_number(values["score"], "score")
    task_score = values.get(TASK_SCORE, score)
    task_score = -math.inf if is_blank(task_score) else as_number(task_score, TASK_SCORE)
    return Sample(row, score, task_score, is_cut_off="truncated" in values and samples.is_cut_off(values))


def read_samples(specs: list[str], tally: Tally) -> Iterator[Sample]:
    for spec in specs:
        for row in find_source(spec, "any", 1).rows(known_names({}), tally.notes):
            tally.rows += 1
            try:
                yield read_sample(with_standard_names(row))
            except Malformed as error:
                raise Stop(f"{row.where}: {error}") from None
            except Unusable as reason:
                tally.left_out[str(reason)] += 1


def by_prompt(all_samples: Iterator[Sample]) -> Iterator[list[Sample]]:
    """Each prompt's samples, wherever they lie, in the order of first appearance. SQLite sorts them on the disk."""
    with closing(sqlite3.connect("")) as database:  # "" is a temporary file
        database.execute("CREATE TABLE samples (prompt INTEGER, sample BLOB)")
        entries = ((prompt_key(sample.row.values), pickle.dumps(tuple(sample))) for sample in all_samples)
        database.executemany("INSERT INTO samples VALUES (?, ?)", entries)
        in_order = database.execute(
            "SELECT first, sample FROM (SELECT rowid AS number, min(rowid) OVER (PARTITION BY prompt) AS first "
            "FROM samples) JOIN samples ON samples.rowid = number ORDER BY first, number"
        )
        for _, found in itertools.groupby(in_order, lambda entry: entry[0]):
            yield [Sample(*pickle.loads(stored)) for _, stored in found]


def choose(group: list[Sample], keep: str, pass_reward: float, tally: Tally, image_paths: ImagePaths) -> list[Line]:
    """The lines that one prompt's samples give. Of samples with equal scores, the first is taken."""
    candidates = [sample for sample in group if not sample.is_cut_off and sample.task_score >= pass_reward]
    best = max(candidates, key=lambda sample: sample.score, default=None)
    if keep == "pairs":
        return choose_pair(group, best, tally, image_paths)
    tally.left_out["cut off"] += sum(sample.is_cut_off for sample in group)
    tally.left_out["below --pass-reward"] += sum(not sample.is_cut_off for sample in group) - len(candidates)
    if not best:
        return []
    if keep == "passing":
        return [demonstration_line(sample, image_paths) for sample in candidates]
    tally.left_out["not the best of its prompt"] += len(candidates) - 1
    if pass_reward == -math.inf and len(candidates) > 1 and all(sample.score == best.score for sample in candidates):
        tally.notes["prompts whose samples all tie, so that the best may be bad. See --pass-reward"] += 1
    return [demonstration_line(best, image_paths)]


def choose_pair(group: list[Sample], best: Sample | None, tally: Tally, image_paths: ImagePaths) -> list[Line]:
    worst = min(group, key=lambda sample: (sample.score, sample.is_cut_off))  # on a tie, one that was not cut off
    if all(sample.is_cut_off for sample in group):
        tally.left_out["all of its prompt's samples were cut off. Sample with more --max-new-tokens"] += len(group)
    elif not best:
        tally.left_out["its prompt has no whole sample that reaches --pass-reward"] += len(group)
    elif best.score == worst.score:
        tally.left_out["its prompt has no sample that is worse than the best"] += len(group)
    elif best.completion == worst.completion:
        tally.left_out["its prompt's best and worst have the same text"] += len(group)
    else:
        tally.left_out["neither the best nor the worst of its prompt"] += len(group) - 2
        tally.notes["pairs whose rejected sample was cut off"] += worst.is_cut_off
        return [pair_line(best, worst, image_paths)]
    return []


def demonstration_line(sample: Sample, image_paths: ImagePaths) -> Line:
    """The sample's line. Its scores get new names, since a trainer refuses samples that still wait to be selected."""
    values = image_paths.row(sample.row)
    return {f"selected_{name}" if is_score_column(name) else name: value for name, value in values.items()}


def pair_line(chosen: Sample, rejected: Sample, image_paths: ImagePaths) -> Line:
    """A pair, with its prompt's tools and template arguments. Other columns go, as they may describe another pair."""
    values = chosen.row.values
    try:
        example = to_example(values | {"truncated": False}, 0, {})
    except (Malformed, Unusable) as error:
        raise Stop(f"{chosen.row.where}: {error}") from None
    line = image_paths.prompt(example, chosen.row) | {"chosen": chosen.completion, "rejected": rejected.completion}
    line |= {"chosen_score": chosen.score, "rejected_score": rejected.score}
    optional = {"tools": example.tools, TEMPLATE_ARGS: example.template_args, ROW_HASH: values.get(ROW_HASH)}
    return line | {name: value for name, value in optional.items() if value}


def main(args: Args) -> None:
    require(args.data, "Pass --data.")
    require(math.isfinite(args.pass_reward or 0), "--pass-reward must be a finite number.")
    pass_reward = args.pass_reward
    if pass_reward is None:
        pass_reward = 1.0 if args.keep == "passing" else -math.inf
    tally = Tally()
    image_paths = ImagePaths(args.out, {})
    with rowwise.claim(args.out), writing(args.out) as partial, partial.open("w") as file:
        for group in by_prompt(read_samples(args.data, tally)):
            tally.prompts += 1
            for line in choose(group, args.keep, pass_reward, tally, image_paths):
                tally.lines += 1
                print(json.dumps(line, default=str), file=file)
        report = tally.describe("pairs" if args.keep == "pairs" else "samples")
        require(tally.lines, f"{report}\nNothing was written. Draw more --samples, or check the scores.")
    say(f"{report}\nWrote {args.out}")


if __name__ == "__main__":
    with first_error_ends_the_job():
        main(parse(Args, description=__doc__))
