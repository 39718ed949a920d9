"""Run a sweep file here, or write it as a Slurm array. Run it again to skip what finished and resume what did not.

python -m sweeps.run SWEEP.yaml --out runs/sweep
"""

import ctypes
import os
import re
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from filelock import FileLock, Timeout
from tyro.conf import Positional

from common.files import read_json, write_json, writing
from common.flags import parse
from common.messages import Stop, require, say, warn
from common.messages.credentials import HIDDEN, without_credentials, without_credentials_in
from common.run.directory import is_finished
from sweeps.command import ROOT, errors_exit_with_2
from sweeps.run import slurm
from sweeps.run.check import open_inputs, validate
from sweeps.run.spec import Sweep, Trial, read_sweep

FORMAT = 1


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


def device_groups(ranks: int, parallel: int | None) -> list[dict[str, str]]:
    """For each trial that can run at once, the environment that gives it its own devices."""
    import torch

    if not torch.cuda.is_available():
        threads = str(max(1, (os.cpu_count() or 1) // (ranks * (parallel or 1))))
        return [{"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", threads)}] * (parallel or 1)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else [str(index) for index in range(torch.cuda.device_count())]
    require(ranks <= len(gpus), f"A trial needs {ranks} GPUs, but there are {len(gpus)}. Pass --ranks {len(gpus)}.")
    starts = range(0, len(gpus) - ranks + 1, ranks)
    return [{"CUDA_VISIBLE_DEVICES": ",".join(gpus[start : start + ranks])} for start in starts][:parallel]


def torchrun(ranks: int, *options: str) -> list[str]:
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}", *options]


def environment(devices: dict[str, str]) -> dict[str, str]:
    """A fork may lie anywhere, so `common` goes on its path."""
    return (
        os.environ | devices | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
    )


def _stop_with_parent() -> None:
    if prctl := getattr(ctypes.CDLL(None), "prctl", None):
        prctl(1, signal.SIGTERM)  # PR_SET_PDEATHSIG: if the sweep is killed, its trials save and exit


def cause_of_failure(log: Path, start: int, code: int) -> str:
    text = log.read_bytes()[start:].decode(errors="replace")
    if found := re.search(r"^error: (.*)", text, re.MULTILINE):
        return found[1]
    last = text.strip().splitlines()[-1:] or ["no output"]
    return f"killed by signal {-code}, perhaps for lack of memory" if code < 0 else f"exit code {code}: {last[0]}"


def run_here(sweep: Sweep, out: Path, parallel: int | None, finished: Collection[str]) -> int:
    """Run all but the `finished` trials. Returns the number that failed."""
    waiting = deque(trial for trial in sweep.trials if trial.name not in finished)
    say(f"{len(sweep.trials)} trials in {out}, {len(sweep.trials) - len(waiting)} already finished")
    free, failed = device_groups(sweep.ranks, parallel), 0
    running: dict[subprocess.Popen[bytes], tuple[Trial, dict[str, str], int]] = {}
    launcher = torchrun(sweep.ranks, "--standalone") if sweep.ranks > 1 else [sys.executable]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while waiting or running:
            while waiting and free:
                trial, devices = waiting.popleft(), free.pop()
                command = [*launcher, str(sweep.script), *trial.arguments(out / trial.name)]
                with (out / f"{trial.name}.log").open("ab") as log:
                    start = log.tell()
                    process = subprocess.Popen(
                        command,
                        env=environment(devices),
                        stdout=log,
                        stderr=log,
                        start_new_session=True,
                        preexec_fn=_stop_with_parent,
                    )
                running[process] = trial, devices, start
                say(f"started   {trial.name}")
            time.sleep(0.1)
            for process in [process for process in running if process.poll() is not None]:
                trial, devices, start = running.pop(process)
                free.append(devices)
                if process.returncode or not (is_finished(out / trial.name) or trial.flags.get("eval_only")):
                    failed += 1
                    log_path = out / f"{trial.name}.log"
                    say(
                        f"FAILED    {trial.name}: {cause_of_failure(log_path, start, process.returncode)}\n          "
                        f"see {log_path}"
                    )
                else:
                    say(f"finished  {trial.name}")
    except KeyboardInterrupt:
        say("Waiting for the running trials to save...")
        for process in running:
            process.terminate()
        for process in running:
            process.wait()
        raise Stop("The sweep was interrupted. Run the same command to continue.") from None
    say(f"{len(sweep.trials) - failed} finished, {failed} failed. Compare them with: python -m sweeps.report {out}")
    return failed


def run_on_this_node(sweep: Path, out: Path, index: int) -> NoReturn:
    """Be this node's part of one trial of a Slurm array: its torchrun, or its server."""
    plan = read_json(out / "trials.json")
    require(
        plan["format"] == FORMAT, f"{out / 'trials.json'} has format {plan['format']}. Write it again with --slurm."
    )
    words, engine = plan["trials"][index], plan["engines"][index] if plan.get("engines") else {"nodes": 0}
    options = slurm.torchrun_options(engine["nodes"])
    servers = slurm.server_addresses(engine["nodes"]) if engine["nodes"] else []
    ending = slurm.Ending(out / f".trial-{index}.ended") if servers else None
    if ending and (from_the_end := int(os.environ["SLURM_NODEID"]) - int(os.environ["SLURM_JOB_NUM_NODES"])) >= -len(
        servers
    ):
        sys.exit(slurm.serve(engine, *servers[from_the_end], ending))
    if any(HIDDEN in word for word in words):
        real = read_sweep(sweep, {}).trials[0].arguments(Path())
        secrets = dict(zip(without_credentials_in(real), real, strict=True))
        words = [secrets.get(word, word) for word in words]
        require(all(HIDDEN not in word for word in words), f"{sweep} has changed. Write the job again with --slurm.")
    urls = [f"--engine=http://{host}:{port}" for host, port in servers]
    command = [*torchrun(plan["ranks"], *options), plan["script"], *words, *urls]
    if ending and os.environ["SLURM_NODEID"] == "0":
        sys.exit(slurm.train(command, environment({}), ending))
    os.execve(command[0], command, environment({}))


def write_job(sweep: Sweep, path: Path, out: Path, overrides: dict[str, str]) -> None:
    """Credentials stay in the sweep file, from which each task reads them again."""
    commands = [trial.arguments(out / trial.name) for trial in sweep.trials]
    stored = [without_credentials_in(words) for words in commands]
    secrets = {
        (word, hidden) for each in zip(commands, stored, strict=True) for word, hidden in zip(*each, strict=True)
    }
    secrets = {(word, hidden) for word, hidden in secrets if word != hidden}
    require(
        without_credentials("", overrides) == overrides and len(secrets) == len({hidden for _, hidden in secrets}),
        f"A credential for a Slurm job must be the same in all trials, under `flags` in {path}. Put it there, or have "
        "the script read it from the environment.",
    )
    engines = [slurm.server_plan(sweep, trial, path) for trial in sweep.trials if sweep.engine]
    plan = {"format": FORMAT, "script": sweep.script, "ranks": sweep.ranks, "trials": stored, "engines": engines}
    script = slurm.script(sweep, path.resolve(), out)
    write_json(out / "trials.json", plan)
    with writing(out / "sweep.sbatch") as partial:
        partial.write_text(script)
    say(f"Wrote {len(commands)} trials. Submit them, again if need be, with: sbatch {out / 'sweep.sbatch'}")


def main(args: Args) -> None:
    out = (args.out or Path("runs") / args.sweep.stem).resolve()
    if args.trial is not None:
        run_on_this_node(args.sweep, out, args.trial)
    for item in args.set:
        require("=" in item, f"--set {item}: write NAME=VALUE, as in --set max_steps=2.")
    overrides = {name.replace("-", "_"): value for name, _, value in (item.partition("=") for item in args.set)}
    require(min(args.ranks or 1, args.parallel or 1) > 0, "--ranks and --parallel must be 1 or more.")
    sweep = read_sweep(args.sweep, overrides)
    sweep.ranks = args.ranks or sweep.ranks
    validate(sweep, args.sweep, out)
    if args.dry_run:
        commands = (without_credentials_in(trial.arguments(out / trial.name)) for trial in sweep.trials)
        return say("\n".join(" ".join([sweep.script.name, *words]) for words in commands))
    if sweep.engine and not args.slurm:
        warn("Only a Slurm job starts the servers under `engine`. To use some of your own, pass --set engine=URL.")
    finished = open_inputs(sweep, out) if args.check else set()
    out.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(out / ".lock", blocking=False):
            if args.slurm:
                return write_job(sweep, args.sweep, out, overrides)
            sys.exit(1 if run_here(sweep, out, args.parallel, finished) else 0)
    except Timeout:
        raise Stop(f"Another sweep is running in {out}. Wait for it, or choose another --out.") from None


if __name__ == "__main__":
    with errors_exit_with_2():
        main(parse(Args, description=__doc__))
