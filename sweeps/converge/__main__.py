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
from common.messages import require, say
from sweeps.converge import mlperf
from sweeps.converge.comparison import compare
from sweeps.converge.crossings import Entry, by_batch, differing_flags, measure, samples_by_batch
from sweeps.converge.drawing import plot
from sweeps.converge.reference import load_reference, new_reference, save_reference
from sweeps.converge.verdict import TOLERATED
from sweeps.lib.command import errors_exit_with_2
from sweeps.lib.results import find_results, require_metric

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
    tolerated: float = TOLERATED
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


def record(args: Record) -> int:
    reference = new_reference(args.metric, args.target, args.goal)
    results = find_results(args.runs)
    require_metric(results, args.metric)
    reference["runs"] = [measure(result, reference) for result in results]
    short = [entry["run"] for entry in reference["runs"] if entry["samples"] is None]
    require(
        not short,
        f"{len(short)} run(s) never reach {args.metric} {args.target:g}: {', '.join(short[:3])}. "
        "Leaving them out would make the reference look fast. Train longer, or choose an easier --target.",
    )
    for batch, entries in by_batch(reference["runs"]).items():
        differing = differing_flags(entries, entries[0])
        require(
            not differing,
            f"The runs at batch size {batch} differ in more than their seed: {', '.join(differing)}. Their spread "
            "would not be that of one setting. Record only runs that share their flags.",
        )
    save_reference(args.out, reference)
    return 0


def from_mlperf(args: FromMlperf) -> int:
    require(
        len(args.first_eval) == 2 and args.eval_every > 0, "Write --first-eval A S, and an --eval-every of 1 or more."
    )
    content = read_json(args.points)
    require(isinstance(content, dict) and content, f"{args.points} holds no reference convergence points.")
    points = mlperf.read_points(args.points, content)
    reference = new_reference(args.metric, args.target, args.goal, points[0]["benchmark"])
    reference["runs"] = [_mlperf_entry(point, samples, args) for point in points for samples in point["samples"]]
    save_reference(args.out, reference)
    return 0


def _mlperf_entry(point: dict[str, Any], samples: float, args: FromMlperf) -> Entry:
    """One of MLPerf's runs, which reached the target at `samples`. The flags say when it was evaluated before that."""
    batch = point["batch"]
    first_step = math.ceil(args.first_eval[0] + args.first_eval[1] / batch)
    previous = samples - args.eval_every * batch
    return {
        "run": str(args.points),
        "batch": batch,
        "samples": samples,
        "evaluated_at": [previous, samples] if previous >= first_step * batch else [samples],
        "values": [],
        "flags": point["flags"],
    }


def to_mlperf(args: ToMlperf) -> int:
    reference = load_reference(args.reference)
    benchmark = reference["benchmark"]
    require(not any(args.out.glob("result_*.txt")), f"{args.out} already holds results. Choose another --out.")
    args.out.mkdir(parents=True, exist_ok=True)
    flags = {}
    for batch, entries in by_batch(reference["runs"]).items():
        flags[batch] = {name: value for name, value in entries[0]["flags"].items() if name != "seed"}
    write_json(args.out / "rcps.json", mlperf.as_rcp_json(benchmark, samples_by_batch(reference["runs"]), flags))
    results = find_results(args.runs) if args.runs else []
    for index, result in enumerate(results):
        entry = measure(result, reference)
        curve = list(zip(entry["evaluated_at"], entry["values"], strict=True))
        log = mlperf.result_log(benchmark, entry["batch"], curve, entry["samples"])
        (args.out / f"result_{index}.txt").write_text(log)
    say(
        f"Check with: python -m mlperf_logging.rcp_checker {args.out} --rcp_version 6.1.0 --custom_rcps "
        f"{args.out / 'rcps.json'}"
    )
    return 0


def check(args: Check) -> int:
    require(1 < args.tolerated < math.inf, f"--tolerated is {args.tolerated}, but a slowdown is a factor above 1.")
    reference = load_reference(args.reference)
    results = find_results(args.runs)
    if any(result.metrics for result in results):
        require_metric(results, reference["metric"])
    checked = by_batch([measure(result, reference) for result in results])
    verdicts = {batch: compare(reference, batch, entries, args.tolerated) for batch, entries in checked.items()}
    if args.plot:
        plot(args.plot, reference, checked, verdicts, args.tolerated)
    outcomes = {verdict.outcome for verdict in verdicts.values()}
    return next(code for outcome, code in EXIT_CODES.items() if outcome in outcomes)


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
