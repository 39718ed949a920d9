"""Did training get slower? Record the samples that healthy runs need to reach a target, and check others against it.

    python -m sweeps.converge record RUN... --metric eval/accuracy --target 0.75 --out reference.json
    python -m sweeps.converge check RUN... --reference reference.json
    python -m sweeps.converge from-mlperf RCPS.json --metric eval/pass@4 --target 0.69 --out reference.json
    python -m sweeps.converge to-mlperf RUN... --reference reference.json --out FOLDER

`check` exits with 0 for a pass, 1 for a regression, 3 when the runs cannot tell, and 2 for bad input.
"""

import math
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tyro.conf import Positional

from common.files import read_json, write_json
from common.flags import parse
from common.messages import Stop, require, say, warn
from common.records import should_fall
from sweeps.command import errors_exit_with_2
from sweeps.converge import mlperf
from sweeps.converge.crossings import (
    Entry,
    Reference,
    by_batch,
    crossing,
    measure,
    rows_needed,
    warn_about_rows,
    warn_about_schedule,
)
from sweeps.converge.drawing import describe, plot
from sweeps.converge.verdict import Verdict, judge
from sweeps.results import find_results, require_metric

FORMAT = 1
EXIT_CODES = {"regression": 1, "unclear": 3, "pass": 0}  # worst first


@dataclass
class Record:
    """Store how many samples each run needed."""

    runs: Positional[list[Path]]
    """Run directories, or folders that hold them. Six seeds for each batch size is a good number."""
    target: float
    """The value to reach."""
    metric: str = "eval/accuracy"
    out: Path = Path("reference.json")
    goal: Literal["auto", "max", "min"] = "auto"
    """Whether the metric should rise or fall. With `auto`, losses and errors fall."""


@dataclass
class Check:
    """Compare runs with a reference."""

    runs: Positional[list[Path]]
    reference: Path = Path("reference.json")
    tolerated: float = 1.5
    """A pass rules out a slowdown of this size."""
    plot: Path | None = None
    """Also draw the curves and the ratio into this image."""


@dataclass
class FromMlperf:
    """Make a reference from MLPerf's reference convergence points."""

    points: Positional[Path]
    target: float
    metric: str = "eval/accuracy"
    out: Path = Path("reference.json")
    goal: Literal["auto", "max", "min"] = "auto"
    first_eval: list[float] = field(default_factory=lambda: [1.0, 0.0])
    """Two numbers, A and S: the first evaluation was at step ceil(A + S / batch size)."""
    eval_every: int = 1
    """Steps between the later evaluations."""


@dataclass
class ToMlperf:
    """Write the reference as rcps.json, and each run as a result_N.txt, for MLPerf's rcp_checker."""

    runs: Positional[list[Path]]
    out: Path
    reference: Path = Path("reference.json")


def save(path: Path, reference: Reference) -> None:
    for batch, entries in by_batch(reference["runs"]).items():
        samples = ", ".join(f"{entry['samples']:.0f}" for entry in entries)
        say(f"Batch size {batch}: {len(entries)} run(s) reach the target at {samples} samples")
        if len(entries) < 3:
            warn(
                f"Batch size {batch} has only {len(entries)} run(s), too few to show the spread between seeds. "
                "Six do well."
            )
    warn_about_schedule(reference["runs"], "reference", Check.tolerated)
    warn_about_rows(reference["runs"], reference)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, reference)
    say(f"Wrote {path}")


def new_reference(args: Record | FromMlperf, benchmark: str = mlperf.BENCHMARK) -> Reference:
    require(math.isfinite(args.target), f"--target is {args.target}, but it must be a finite number.")
    goal = "min" if should_fall(args.metric, args.goal) else "max"
    return {"format": FORMAT, "metric": args.metric, "target": args.target, "goal": goal, "benchmark": benchmark}


def load(path: Path) -> Reference:
    reference = read_json(path)
    if (
        not isinstance(reference, dict)
        or not {"format", "metric", "target", "goal", "benchmark", "runs"} <= reference.keys()
    ):
        raise Stop(
            f"{path} is not a reference file. Make one with `record`, or from MLPerf's points with `from-mlperf`."
        )
    require(
        reference["format"] == FORMAT,
        f"{path} has format {reference['format']}, but this release reads {FORMAT}. Upgrade.",
    )
    try:
        if min(entry["samples"] * entry["batch"] * crossing(entry).estimate for entry in reference["runs"]) <= 0:
            raise ValueError("samples must be above 0")
    except (KeyError, TypeError, ValueError) as error:
        raise Stop(f"{path}: a run in it is damaged ({error!r}). Record the reference again.") from None
    return reference


def record(args: Record) -> int:
    reference, results = new_reference(args), find_results(args.runs)
    require_metric(results, args.metric)
    reference["runs"] = [measure(result, reference) for result in results]
    short = [entry["run"] for entry in reference["runs"] if entry["samples"] is None]
    require(
        not short,
        f"{len(short)} run(s) never reach {args.metric} {args.target:g}: {', '.join(short[:3])}. "
        "Leaving them out would make the reference look fast. Train longer, or choose an easier --target.",
    )
    for batch, entries in by_batch(reference["runs"]).items():
        if differing := differing_flags(entries, entries[0]):
            warn(f"The runs at batch size {batch} differ in more than their seed: {', '.join(differing)}.")
    save(args.out, reference)
    return 0


def differing_flags(entries: list[Entry], other: Entry) -> list[str]:
    pairs = ((name, value) for entry in entries for name, value in entry["flags"].items() if name != "seed")
    return sorted(
        {
            f"{name} {value} (not {other['flags'][name]})"
            for name, value in pairs
            if other["flags"].get(name, value) != value
        }
    )


def from_mlperf(args: FromMlperf) -> int:
    require(
        len(args.first_eval) == 2 and args.eval_every > 0, "Write --first-eval A S, and an --eval-every of 1 or more."
    )
    content = read_json(args.points)
    require(isinstance(content, dict) and content, f"{args.points} holds no reference convergence points.")
    points = mlperf.read_points(args.points, content)
    runs = []
    for point in points:
        batch, first = point["batch"], math.ceil(args.first_eval[0] + args.first_eval[1] / point["batch"])
        for samples in point["samples"]:
            before = samples - args.eval_every * batch
            schedule = [before, samples] if before >= first * batch else [samples]
            runs.append(
                {
                    "run": str(args.points),
                    "batch": batch,
                    "samples": samples,
                    "evaluated_at": schedule,
                    "values": [],
                    "flags": point["flags"],
                }
            )
    save(args.out, new_reference(args, points[0]["benchmark"]) | {"runs": runs})
    return 0


def to_mlperf(args: ToMlperf) -> int:
    reference = load(args.reference)
    groups = by_batch(reference["runs"])
    require(not any(args.out.glob("result_*.txt")), f"{args.out} already holds results. Choose another --out.")
    args.out.mkdir(parents=True, exist_ok=True)
    samples = {batch: [entry["samples"] for entry in entries] for batch, entries in groups.items()}
    flags = {batch: {k: v for k, v in entries[0]["flags"].items() if k != "seed"} for batch, entries in groups.items()}
    write_json(args.out / "rcps.json", mlperf.as_rcp_json(reference["benchmark"], samples, flags))
    for index, result in enumerate(find_results(args.runs) if args.runs else []):
        entry = measure(result, reference)
        curve = list(zip(entry["evaluated_at"], entry["values"], strict=True))
        (args.out / f"result_{index}.txt").write_text(
            mlperf.result_log(reference["benchmark"], entry["batch"], curve, entry["samples"])
        )
    say(
        f"Check with: python -m mlperf_logging.rcp_checker {args.out} --rcp_version 6.1.0 --custom_rcps "
        f"{args.out / 'rcps.json'}"
    )
    return 0


def check(args: Check) -> int:
    require(1 < args.tolerated < math.inf, f"--tolerated is {args.tolerated}, but a slowdown is a factor above 1.")
    reference, results = load(args.reference), find_results(args.runs)
    if any(result.metrics for result in results):
        require_metric(results, reference["metric"])
    groups, verdicts = by_batch(reference["runs"]), {}
    checked = by_batch([measure(result, reference) for result in results])
    for batch, entries in checked.items():
        say(f"Batch size {batch}: {len(entries)} run(s), target {reference['metric']} {reference['target']:g}")
        lower, upper = (
            max((b for b in groups if b <= batch), default=None),
            min((b for b in groups if b >= batch), default=None),
        )
        if lower is None or upper is None:
            verdict = Verdict(
                "unclear",
                f"The reference covers batch sizes {min(groups)} to {max(groups)}. Record 6 seeds at {batch}.",
            )
        else:
            share = 0 if lower == upper else math.log(batch / lower) / math.log(upper / lower)
            weights = {upper: share, lower: 1 - share}
            verdict = judge(
                [(w, [crossing(e) for e in groups[b]]) for b, w in weights.items()],
                [crossing(e) for e in entries],
                args.tolerated,
            )
            warn_about_schedule([entry for size in weights for entry in groups[size]], "reference", args.tolerated)
            if lower != upper:
                say(f"  The reference is interpolated between batch sizes {lower} and {upper}.")
            elif differing := differing_flags(entries, groups[batch][0]):
                say(f"  Flags that differ from the reference: {', '.join(differing)}")
        warn_about_schedule(entries, "checked", args.tolerated)
        warn_about_rows(entries, reference)
        if verdict.outcome == "pass" and (rows := rows_needed(entries, reference)) and rows[1] > 4 * rows[0]:
            verdict.outcome, verdict.reason = (
                "unclear",
                f"An untrained model could reach the target. {rows[1] - rows[0]:,} more evaluation rows would tell.",
            )
        samples = {size: [entry["samples"] for entry in runs] for size, runs in groups.items()}
        passed, why = mlperf.verdict(reference["benchmark"], samples, batch, [entry["samples"] for entry in entries])
        say(describe(verdict, args.tolerated))
        say(f"  MLPerf's rule: {'no verdict' if passed is None else 'passed' if passed else 'failed'} ({why}).")
        verdicts[batch] = verdict
    if args.plot:
        plot(args.plot, reference, checked, verdicts, args.tolerated)
    return next(code for outcome, code in EXIT_CODES.items() if any(v.outcome == outcome for v in verdicts.values()))


def main(argv: list[str]) -> int:
    commands: dict[str, tuple[type, Any]] = {
        "record": (Record, record),
        "check": (Check, check),
        "from-mlperf": (FromMlperf, from_mlperf),
        "to-mlperf": (ToMlperf, to_mlperf),
    }
    if not argv or argv[0] not in commands:
        print(__doc__)
        return 0 if argv in (["-h"], ["--help"]) else 2
    schema, command = commands[argv[0]]
    return command(parse(schema, argv[1:]))


if __name__ == "__main__":
    with errors_exit_with_2():
        sys.exit(main(sys.argv[1:]))
