"""Run a sweep file here, or write it as a Slurm array. Run it again to skip what finished and resume what did not.

python -m sweeps.run SWEEP.yaml --out runs/sweep
"""

import sys
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout
from tyro.conf import Positional

from common.flags import parse
from common.messages import Stop, require, say, warn
from common.messages.credentials import without_credentials_in
from sweeps.lib.command import errors_exit_with_2
from sweeps.run.check import open_inputs, validate
from sweeps.run.local import run_here
from sweeps.run.node import run_on_this_node
from sweeps.run.slurm import write_job
from sweeps.run.spec import Sweep, read_sweep


@dataclass
class Args:
    sweep: Positional[Path]
    """The sweep file."""
    out: Path | None = None
    """The folder for the trials' run directories and logs. Default: runs/ plus the sweep file's name."""
    set: list[str] = field(default_factory=list)
    """Flags to change in every trial, as in `--set max_steps=2 data=mine.jsonl`."""
    ranks: int | None = None
    """Ranks that one trial has on a node. Default: the file's `ranks`, or 1."""
    parallel: int | None = None
    """Trials at a time. Default: as many as the GPUs hold, or one on CPU."""
    slurm: bool = False
    """Write OUT/sweep.sbatch instead of running."""
    dry_run: bool = False
    """Check the trials' flags and list them, and run none."""
    check: bool = True
    """Before any trial starts, read every trial's model, data and rewards, and compare them with finished runs."""
    trial: int | None = None
    """For the Slurm script: run this trial of OUT/trials.json on this node."""


def parse_overrides(settings: list[str]) -> dict[str, str]:
    """The NAME=VALUE words of --set, by flag."""
    overrides = {}
    for setting in settings:
        require("=" in setting, f"--set {setting}: write NAME=VALUE, as in --set max_steps=2.")
        name, _, value = setting.partition("=")
        overrides[name.replace("-", "_")] = value
    return overrides


def list_commands(sweep: Sweep, out: Path) -> None:
    lines = []
    for trial in sweep.trials:
        arguments = without_credentials_in(trial.arguments(out / trial.name))
        lines.append(" ".join([sweep.script.name, *arguments]))
    say("\n".join(lines))


def main(args: Args) -> None:
    out = (args.out or Path("runs") / args.sweep.stem).resolve()
    if args.trial is not None:
        run_on_this_node(args.sweep, out, args.trial)
    overrides = parse_overrides(args.set)
    require(min(args.ranks or 1, args.parallel or 1) > 0, "--ranks and --parallel must be 1 or more.")
    sweep = read_sweep(args.sweep, overrides)
    sweep.ranks = args.ranks or sweep.ranks
    validate(sweep, args.sweep, out)
    if args.dry_run:
        list_commands(sweep, out)
        return
    if sweep.engine and not args.slurm:
        warn("Only a Slurm job starts the servers under `engine`. To use some of your own, pass --set engine=URL.")
    finished = open_inputs(sweep, out) if args.check else set()
    out.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(out / ".lock", blocking=False):
            if args.slurm:
                write_job(sweep, args.sweep, out, overrides)
            else:
                failed = run_here(sweep, out, args.parallel, finished)
                sys.exit(1 if failed else 0)
    except Timeout:
        raise Stop(f"Another sweep is running in {out}. Wait for it, or choose another --out.") from None


if __name__ == "__main__":
    with errors_exit_with_2():
        main(parse(Args, description=__doc__))
