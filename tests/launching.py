"""Runs a script's command line on one or more ranks.

Processes are forked from a server that has already imported torch and transformers, which saves seconds each time.
`torchrun` is the real launcher, for the tests that are about it.
"""

import contextlib
import importlib
import json
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

ROOT = Path(__file__).parent.parent
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *(
            "pytest",
            "tyro",
            "peft",
            "bitsandbytes",
            "scipy.stats",
            "matplotlib.figure",
            "torch.distributed.fsdp",
            "torch.distributed.checkpoint",
        ),
        *("transformers.models.llama.modeling_llama", "transformers.models.auto.tokenization_auto"),
        *("triton.language", "typeguard", "aiohttp.web", "transformers.models.auto.image_processing_auto"),
        "tests.prebuilt",
    ]
)


@dataclass
class Result:
    codes: list
    output: str
    dir: Path | None

    @property
    def metrics(self):
        return [json.loads(line) for line in (self.dir / "metrics.jsonl").read_text().splitlines()]

    def series(self, key):
        return [record[key] for record in self.metrics if key in record]

    @property
    def config(self):
        return json.loads((self.dir / "config.json").read_text())

    @property
    def gradients(self):
        """For each update: {parameter name: gradient}. Needs the `record_gradients` hook."""
        paths = sorted(self.dir.parent.glob(f"{self.dir.name}-gradients-*.pt"))
        return [torch.load(path) for path in paths]

    def succeeded(self):
        assert not any(self.codes), self.output
        return self

    def failed_with(self, *phrases):
        """Every rank failed, one error was shown, it has these phrases and no traceback, and there is no model."""
        assert all(self.codes), self.output
        assert self.output.count("error: ") == 1 and "Traceback" not in self.output, self.output
        for phrase in phrases:
            assert phrase in self.output, self.output
        assert self.dir is None or not (self.dir / "model").exists()
        return self


def words(flags):
    result = []
    for name, value in flags.items():
        flag = f"--{name.replace('_', '-')}"
        result += [flag, *map(str, value)] if isinstance(value, list) else [f"{flag}={value}"]
    return result


def _child(script, argv, environment, hooks, log, folder):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    torch.set_num_threads(1)
    sys.argv = [script, *argv]
    for name, *arguments in hooks:
        getattr(importlib.import_module("hooks"), name)(*arguments)
    if script.endswith(".py"):
        runpy.run_path(str(ROOT / script), run_name="__main__")
    else:
        runpy.run_module(script, run_name="__main__", alter_sys=True)


class Job:
    """`script` is a file or a module. Each of `hooks` is (a function's name in hooks.py, its arguments...)."""

    def __init__(self, script, *positional, ranks=1, hooks=(), env=None, cwd=ROOT, **flags):
        self.dir = Path(flags["run_dir"]) if "run_dir" in flags else None
        descriptor, self.log = tempfile.mkstemp(".log")
        os.close(descriptor)
        environments = [dict(os.environ, **(env or {})) for _ in range(ranks)]
        if ranks > 1:  # as torchrun's agent does
            self.store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            for rank, environment in enumerate(environments):
                environment.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1")
                environment.update(MASTER_PORT=str(self.store.port), TORCHELASTIC_USE_AGENT_STORE="True")
        argv = [*map(str, positional), *words(flags)]
        self.processes = [
            _CONTEXT.Process(target=_child, args=(str(script), argv, environment, hooks, self.log, cwd))
            for environment in environments
        ]
        for process in self.processes:
            process.start()

    def wait(self, seconds=240):
        deadline = time.monotonic() + seconds
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        output, codes = Path(self.log).read_text(), [process.exitcode for process in self.processes]
        for process in self.processes:
            process.kill()
        os.unlink(self.log)
        assert None not in codes, f"still running after {seconds} s:\n{output}"
        return Result(codes, output, self.dir)


def launch(script, *positional, **options):
    return Job(script, *positional, **options).wait()


def torchrun(*arguments, **flags):
    """Start the real torchrun. Pass the process to `finish`."""
    command = [sys.executable, "-m", "torch.distributed.run", *map(str, arguments), *words(flags)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(process, run_dir=None):
    try:
        output = process.communicate(timeout=240)[0]
    finally:
        process.terminate()
    return Result([process.returncode], output, run_dir)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(OSError):
            if condition():
                return
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
