"""Runs the trials of a sweep on this machine, as many at a time as its devices allow."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from common.messages import Stop, require, say
from common.run.directory import is_finished
from sweeps.run.launching import torchrun, trial_environment
from sweeps.run.spec import Sweep, Trial

_PR_SET_PDEATHSIG = 1


@dataclass
class RunningTrial:
    trial: Trial
    process: subprocess.Popen[bytes]
    devices: dict[str, str]  # from `device_groups`
    log: Path
    log_start: int  # the offset at which this attempt's output begins


def run_here(sweep: Sweep, out: Path, parallel: int | None, finished: Collection[str]) -> int:
    """Run all but the `finished` trials. Returns the number that failed."""
    waiting = deque(trial for trial in sweep.trials if trial.name not in finished)
    say(f"{len(sweep.trials)} trials in {out}, {len(sweep.trials) - len(waiting)} already finished")
    free_devices = device_groups(sweep.ranks, parallel)
    running: list[RunningTrial] = []
    failed = 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while waiting or running:
            while waiting and free_devices:
                trial = waiting.popleft()
                running.append(_start(sweep, trial, out, free_devices.pop()))
                say(f"started   {trial.name}")
            time.sleep(0.1)
            ended = [run for run in running if run.process.poll() is not None]
            for run in ended:
                running.remove(run)
                free_devices.append(run.devices)
                if _succeeded(run, out):
                    say(f"finished  {run.trial.name}")
                else:
                    failed += 1
                    say(f"FAILED    {run.trial.name}: {_cause_of_failure(run)}\n          see {run.log}")
    except KeyboardInterrupt:
        _save_and_stop(running)
        raise Stop("The sweep was interrupted. Run the same command to continue.") from None
    say(f"{len(sweep.trials) - failed} finished, {failed} failed. Compare them with: python -m sweeps.report {out}")
    return failed


def device_groups(ranks: int, parallel: int | None) -> list[dict[str, str]]:
    """For each trial that can run at once, the environment variables that give it separate devices."""
    import torch

    if not torch.cuda.is_available():
        trials = parallel or 1
        threads = max(1, (os.cpu_count() or 1) // (ranks * trials))
        return [{"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads))}] * trials
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else [str(index) for index in range(torch.cuda.device_count())]
    require(ranks <= len(gpus), f"A trial needs {ranks} GPUs, but there are {len(gpus)}. Pass --ranks {len(gpus)}.")
    starts = range(0, len(gpus) - ranks + 1, ranks)
    groups = [{"CUDA_VISIBLE_DEVICES": ",".join(gpus[start : start + ranks])} for start in starts]
    return groups[:parallel]


def _start(sweep: Sweep, trial: Trial, out: Path, devices: dict[str, str]) -> RunningTrial:
    launcher = torchrun(sweep.ranks, "--standalone") if sweep.ranks > 1 else [sys.executable]
    command = [*launcher, str(sweep.script), *trial.arguments(out / trial.name)]
    log = out / f"{trial.name}.log"
    with log.open("ab") as file:
        log_start = file.tell()
        process = subprocess.Popen(
            command,
            env=trial_environment(devices),
            stdout=file,
            stderr=file,
            start_new_session=True,
            preexec_fn=_stop_with_parent,
        )
    return RunningTrial(trial, process, devices, log, log_start)


def _stop_with_parent() -> None:
    """Have Linux signal this trial if the sweep is killed, so that the trial saves and exits."""
    if prctl := getattr(ctypes.CDLL(None), "prctl", None):
        prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _save_and_stop(running: list[RunningTrial]) -> None:
    say("Waiting for the running trials to save...")
    for run in running:
        run.process.terminate()
    for run in running:
        run.process.wait()


def _succeeded(run: RunningTrial, out: Path) -> bool:
    if run.process.returncode:
        return False
    return is_finished(out / run.trial.name) or bool(run.trial.flags.get("eval_only"))


def _cause_of_failure(run: RunningTrial) -> str:
    output = run.log.read_bytes()[run.log_start :].decode(errors="replace")
    if error := re.search(r"^error: (.*)", output, re.MULTILINE):
        return error[1]
    code = run.process.returncode
    if code < 0:
        return f"killed by signal {-code}, perhaps for lack of memory"
    lines = output.strip().splitlines()
    return f"exit code {code}: {lines[-1] if lines else 'no output'}"
