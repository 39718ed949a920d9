"""A sweep as a Slurm array. The script holds no flag values: each task reads its own from trials.json."""

import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from common.files import digest
from common.messages import require
from common.messages.credentials import without_credentials_in
from common.rollouts import ServerSettings
from common.rollouts.sampling.servers import GUARD
from sweeps.command import ROOT, import_script
from sweeps.run.spec import Sweep, Trial

GRACE_SECONDS = 300
_CPUS_PER_RANK = 4
_SERVER_STARTS = 4

_KEY = "export VLLM_API_KEY=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \\n')  # only this job may use its servers\n"
_BODY = """
cd {folder} || exit 1
export PYTHONPATH={root}${{PYTHONPATH:+:$PYTHONPATH}}
[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK  # srun does not inherit it
export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
{key}
# Slurm sends USR1 shortly before the time limit: let the trial save, then queue it again.
# On pre-emption Slurm sends TERM to the trial itself, and --requeue queues it again.
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID.0"' USR1
trap : TERM
srun --kill-on-bad-exit=1 {python} -m sweeps.run {sweep} --out {out} --trial "$SLURM_ARRAY_TASK_ID" &
step=$!
while wait "$step"; status=$?; kill -0 "$step" 2>/dev/null; do :; done
if [ "$status" -ne 0 ] && [ -n "$out_of_time" ]; then
    scontrol requeue "${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID"
fi
exit "$status"
"""


def script(sweep: Sweep, path: Path, out: Path) -> str:
    options: dict[str, Any] = {
        "job-name": re.sub(r"[^\w.-]", "_", path.stem),
        "array": f"0-{len(sweep.trials) - 1}",
        "nodes": "1",
        "ntasks-per-node": "1",
        "gpus-per-node": str(sweep.ranks),
        "cpus-per-task": "none" if "cpus-per-gpu" in sweep.slurm else str(_CPUS_PER_RANK * sweep.ranks),
        "signal": f"B:USR1@{GRACE_SECONDS}",
        "open-mode": "append",
        "output": f"{str(out).replace('%', '%%')}/slurm-%a.log",
        "requeue": "true",
    } | sweep.slurm
    lines = ["#!/bin/bash"]
    for name, value in options.items():
        value = ",".join(map(str, value)) if isinstance(value, list) else value or "none"
        if value.lower() in ("true", "false") or name in ("requeue", "exclusive"):  # others take a literal yes or no
            value = {"yes": "true", "on": "true", "no": "false", "off": "false"}.get(value.lower(), value.lower())
        if (name, value) == ("requeue", "false"):  # most clusters do by default
            name, value = "no-requeue", "true"
        require(
            re.fullmatch(r"[a-z-]+", name) and value.isprintable() and not set(value) & set('"\\'),
            f"{path}: the Slurm option {name!r} or its value holds a character that sbatch cannot read. Remove it.",
        )
        if value not in ("false", "none", "None", ""):
            lines.append(f"#SBATCH --{name}" + ("" if value == "true" else f'="{value}"'))
    paths = {"folder": Path.cwd(), "root": ROOT, "python": sys.executable, "sweep": path, "out": out}
    quoted = {name: shlex.quote(str(value)) for name, value in paths.items()}
    return "\n".join(lines) + "\n" + _BODY.format(key=_KEY if sweep.engine else "", **quoted)


def server_plan(sweep: Sweep, trial: Trial, path: Path) -> dict[str, Any]:
    """What trials.json holds about one trial's servers."""
    args = trial.parse(import_script(sweep.script), path)
    needs = ServerSettings.of(args, args.max_length or -1)  # -1 is as long as fits
    given = sweep.engine.get("command") or "vllm serve", sweep.engine.get("flags") or ""
    command, flags = (shlex.split(words) if isinstance(words, str) else list(words) for words in given)
    require(
        without_credentials_in([*command, *flags]) == [*command, *flags],
        f"{path}: `engine` holds a credential, which would be stored. Remove it: each job makes a key of its own.",
    )
    return {
        "nodes": sweep.engine["nodes"],
        "command": [*command, *needs.flags, *flags],
        "environment": needs.environment,
    }


def server_addresses(count: int) -> list[tuple[str, int]]:
    """Of the job's last nodes."""
    names = subprocess.check_output(["scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]], text=True)
    return [(name, int(os.environ["MASTER_PORT"]) + 1 + index) for index, name in enumerate(names.split()[-count:])]


class Ending:
    """A file by which the trainer tells its servers that it has ended. It names this start of the job, by its key."""

    def __init__(self, path: Path) -> None:
        key = os.environ.get("VLLM_API_KEY")
        require(key, "This job makes no key to guard its servers with. Write sweep.sbatch again, with --slurm.")
        self._path, self._start = (
            path,
            digest(key, os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_RESTART_COUNT")),
        )

    def announce(self) -> None:
        self._path.write_text(self._start)

    def has_come(self) -> bool:
        return self._path.is_file() and self._path.read_text() == self._start


def train(command: list[str], environment: dict[str, str], ending: Ending) -> int:
    """Run torchrun, passing on the signal to save, and then let the servers go."""
    process = subprocess.Popen(command, env=environment)
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    code = process.wait()
    ending.announce()
    return code


def serve(plan: dict[str, Any], host: str, port: int, ending: Ending) -> int:
    """Keep a server up, behind the job's key, until the trainer ends. If that is killed, srun ends this task too."""
    stopping: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stopping.append(number))  # or srun would end a trainer that saves
    guard = [] if GUARD[1] in plan["command"] else GUARD  # the lists of 0.1.0 have none
    command, starts = [*plan["command"], *guard, "--host", host, "--port", str(port)], 0
    server: subprocess.Popen[bytes] | None = None
    while not ending.has_come():
        if not stopping and starts < _SERVER_STARTS and (server is None or server.poll() is not None):
            server, starts = subprocess.Popen(command, env=os.environ | plan["environment"]), starts + 1
        time.sleep(1)
    if server:
        server.terminate()
    return 0


def torchrun_options(servers: int) -> list[str]:
    """Where this node stands in its job. The ranks get as long to save as the script gives them."""
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(GRACE_SECONDS))
    names = {
        "nnodes": "SLURM_JOB_NUM_NODES",
        "node_rank": "SLURM_NODEID",
        "master_addr": "MASTER_ADDR",
        "master_port": "MASTER_PORT",
    }
    require(set(names.values()) <= os.environ.keys(), "--trial is for the Slurm script. Submit sweep.sbatch instead.")
    values: dict[str, Any] = {option: os.environ[variable] for option, variable in names.items()}
    return [f"--{option}={value}" for option, value in (values | {"nnodes": int(values["nnodes"]) - servers}).items()]
