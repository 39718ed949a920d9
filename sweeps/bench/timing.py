"""Runs and times one of our scripts, or the peer, as a whole process."""

import os
import shutil
import signal
import statistics
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from common import records
from common.files import read_json, write_json
from common.messages import Stop, require, say
from sweeps.lib.command import ROOT
from sweeps.lib.results import Record

BASELINE = Path(__file__).with_name("baseline.py")

Job = dict[str, Any]  # the settings that both sides share, as baseline.py reads them


@dataclass
class Timing:
    seconds: float  # of the whole process
    step_seconds: list[float]  # empty if the run was stopped
    peak_gib: float

    @property
    def steady_seconds(self) -> float:
        """The mean time of a step, without the first unless that is the only one."""
        return statistics.fmean(self.step_seconds[1:] or self.step_seconds)


class _Usage(NamedTuple):
    seconds: float
    resident_gib: float  # at the peak
    finished: bool  # False if the process was stopped at its time limit


def _run_process(command: list[str], folder: Path, limit: float | None, **environment: str) -> _Usage:
    """Run `command` with cold data and reference caches in an emptied `folder`, for at most `limit` seconds."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    environment |= {"PLAINTUNE_CACHE": str(folder / "cache"), "HF_DATASETS_CACHE": str(folder / "datasets")}
    with (folder / "log").open("wb") as log:
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment)
        timer = threading.Timer(limit or 0, os.kill, (process.pid, signal.SIGKILL))
        if limit:
            timer.start()
        try:
            _, status, usage = os.wait4(process.pid, 0)
        finally:
            timer.cancel()
        seconds = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(status)
    was_stopped = limit and seconds >= limit
    if status and not was_stopped:
        script = next(Path(word).name for word in command if word.endswith(".py"))
        last_output = (folder / "log").read_bytes()[-2000:].decode(errors="replace")
        raise Stop(f"{script} failed:\n{last_output}")
    units_per_gib = 2**30 if sys.platform == "darwin" else 2**20
    return _Usage(seconds, usage.ru_maxrss / units_per_gib, finished=not status)


def _our_flags(job: Job, run_dir: Path) -> dict[str, Any]:
    """The flags with which our script does the peer's work, which includes no evaluation and no checkpoint."""
    flags = {name: job[name] for name in ("model", "data", "batch_size", "lr", "precision", "max_length", "image_args")}
    flags |= {"max_steps": job["steps"], "eval_size": 0, "run_dir": run_dir, "save_every": 0}
    flags |= {name: job[name] for name in ("lora_rank", "quantize") if job[name]}
    if job["script"] == "grpo":
        flags["reward"] = f"{BASELINE}:varied"
        flags |= {"group_size": job["group_size"], "max_new_tokens": job["max_new_tokens"]}
    if job["script"] == "distill":
        flags |= {"teacher": job["teacher"], "max_new_tokens": job["max_new_tokens"]}
    if "tool" in job:
        flags |= {"tools": job["tool"], "max_turns": 3}
    return flags


def run_ours(job: Job, folder: Path, disable: str = "") -> tuple[Timing, list[Record]]:
    """Time our script without the fast paths in `disable`. Returns its metrics too."""
    script = ROOT / f"{job['script']}.py"
    arguments = [f"--{name}={value}" for name, value in _our_flags(job, folder / "run").items()]
    usage = _run_process([sys.executable, str(script), *arguments], folder, None, PLAINTUNE_DISABLE=disable)
    metrics = records.read_lines(folder / "run/metrics.jsonl")
    peak_gib = metrics[-1]["perf/peak_memory_gib"] if torch.cuda.is_available() else usage.resident_gib
    return Timing(usage.seconds, [record["perf/step_seconds"] for record in metrics], peak_gib), metrics


def run_peer(job: Job, folder: Path, limit: float | None = None) -> Timing:
    job_file = folder.with_name("job.json")
    write_json(job_file, job | {"out": folder / "run"})
    usage = _run_process([sys.executable, "-P", str(BASELINE), str(job_file)], folder, limit)
    if not usage.finished:
        return Timing(usage.seconds, [], 0 if torch.cuda.is_available() else usage.resident_gib)
    result = read_json(folder / "run/step_seconds.json")
    return Timing(usage.seconds, result["step_seconds"], result["cuda_peak_gib"] or usage.resident_gib)


def tune_peer(job: Job, folder: Path, sizes: list[int]) -> dict[str, Any]:
    """The peer's fastest setting among these micro-batch sizes.

    TRL checkpoints activations by default. That is used here only if nothing fits without it.
    """
    step_samples = job["batch_size"] * (job["group_size"] if job["script"] == "grpo" else 1)
    if len(sizes) == 1:
        require(step_samples % sizes[0] == 0, f"--micro-batches {sizes[0]} does not divide {step_samples}.")
        return {"micro_batch": sizes[0], "checkpointing": False}
    sizes = [size for size in sizes if step_samples % size == 0]
    require(sizes, f"None of --micro-batches divides {step_samples}.")
    try:
        return _fastest_setting(job, folder, sizes, checkpointing=False)
    except Stop:
        return _fastest_setting(job, folder, sizes, checkpointing=True)


def _fastest_setting(job: Job, folder: Path, sizes: list[int], checkpointing: bool) -> dict[str, Any]:
    """Time a step at each size, until one fails or is clearly slower. Raises `Stop` if the first fails."""
    best: dict[str, Any] = {}
    best_seconds = float("inf")
    for size in sizes:
        setting = {"micro_batch": size, "checkpointing": checkpointing}
        try:
            seconds = run_peer(job | setting | {"steps": 1}, folder).step_seconds[0]
        except Stop:
            if not best:
                raise
            break
        say(f"  the peer at micro-batch {size}: {seconds:.1f} s for a step")
        if seconds < best_seconds:
            best, best_seconds = setting, seconds
        elif seconds > 1.1 * best_seconds:  # a smaller difference could be noise
            break
    return best
