"""One node's part in one trial of a Slurm array. The job's last nodes run any servers, and the others torchrun."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

from common.files import digest, read_json
from common.messages import require
from common.messages.credentials import HIDDEN, is_stored_form, without_credentials_in
from common.rollouts.sampling.vllm.servers import GUARD
from sweeps.run.launching import torchrun, trial_environment
from sweeps.run.slurm import FORMAT, GRACE_SECONDS
from sweeps.run.spec import read_sweep

_MAX_SERVER_STARTS = 4


class EndMarker:
    """A file by which the trainer tells its servers that it has ended. Its text identifies this start of the job."""

    def __init__(self, path: Path) -> None:
        key = os.environ.get("VLLM_API_KEY")
        require(key, "This job makes no key to guard its servers with. Write sweep.sbatch again, with --slurm.")
        self._path = path
        self._start_id = digest(key, os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_RESTART_COUNT"))

    def write(self) -> None:
        self._path.write_text(self._start_id)

    def is_written(self) -> bool:
        return self._path.is_file() and self._path.read_text() == self._start_id


def run_on_this_node(sweep_file: Path, out: Path, index: int) -> NoReturn:
    """Run this node's torchrun or server for trial number `index` of trials.json."""
    plan_file = out / "trials.json"
    plan = read_json(plan_file)
    require(plan["format"] == FORMAT, f"{plan_file} has format {plan['format']}. Write it again with --slurm.")
    arguments = plan["trials"][index]
    engine = plan["engines"][index] if plan.get("engines") else {"nodes": 0}
    options = _torchrun_options(engine["nodes"])
    servers = _server_addresses(engine["nodes"]) if engine["nodes"] else []
    end_marker = EndMarker(out / f".trial-{index}.ended") if servers else None

    if end_marker:
        training_nodes = int(os.environ["SLURM_JOB_NUM_NODES"]) - len(servers)
        server_index = int(os.environ["SLURM_NODEID"]) - training_nodes
        if server_index >= 0:
            host, port = servers[server_index]
            sys.exit(_serve(engine, host, port, end_marker))

    if any(HIDDEN in word for word in arguments):
        arguments = _with_credentials(arguments, sweep_file)
    urls = [f"--engine=http://{host}:{port}" for host, port in servers]
    command = [*torchrun(plan["ranks"], *options), plan["script"], *arguments, *urls]
    if end_marker and os.environ["SLURM_NODEID"] == "0":
        sys.exit(_train(command, end_marker))
    os.execve(command[0], command, trial_environment({}))


def _torchrun_options(server_nodes: int) -> list[str]:
    """The options that place this node in its job. The ranks get as long to save as the sbatch script gives them."""
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(GRACE_SECONDS))
    needed = {"SLURM_JOB_NUM_NODES", "SLURM_NODEID", "MASTER_ADDR", "MASTER_PORT"}
    require(needed <= os.environ.keys(), "--trial is for the Slurm script. Submit sweep.sbatch instead.")
    return [
        f"--nnodes={int(os.environ['SLURM_JOB_NUM_NODES']) - server_nodes}",
        f"--node_rank={os.environ['SLURM_NODEID']}",
        f"--master_addr={os.environ['MASTER_ADDR']}",
        f"--master_port={os.environ['MASTER_PORT']}",
    ]


def _server_addresses(count: int) -> list[tuple[str, int]]:
    """A host and a port for each of the job's last `count` nodes."""
    listing = subprocess.check_output(["scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]], text=True)
    first_port = int(os.environ["MASTER_PORT"]) + 1
    return [(host, first_port + index) for index, host in enumerate(listing.split()[-count:])]


def _with_credentials(arguments: list[str], sweep_file: Path) -> list[str]:
    """Put back the credentials that trials.json hides. All trials share them, so those of the first serve."""
    originals = read_sweep(sweep_file, {}).trials[0].arguments(Path())
    hidden_forms = without_credentials_in(originals)

    def restore(stored: str) -> str:
        for hidden, original in zip(hidden_forms, originals, strict=True):
            if is_stored_form(stored, hidden):
                return original
        return stored

    restored = [restore(word) for word in without_credentials_in(arguments)]
    require(
        all(HIDDEN not in word for word in restored), f"{sweep_file} has changed. Write the job again with --slurm."
    )
    return restored


def _train(command: list[str], end_marker: EndMarker) -> int:
    """Run torchrun, passing on the signal to save, and then let the servers go."""
    process = subprocess.Popen(command, env=trial_environment({}))
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    code = process.wait()
    end_marker.write()
    return code


def _serve(engine: dict[str, Any], host: str, port: int, end_marker: EndMarker) -> int:
    """Keep a server up, behind the job's key, until the trainer ends. If the trainer is killed, srun ends this task."""
    is_stopping = False

    def stop_restarting(*_: object) -> None:
        nonlocal is_stopping
        is_stopping = True

    signal.signal(signal.SIGTERM, stop_restarting)  # if this task exited, srun would end a trainer that is saving
    guard = [] if GUARD[1] in engine["command"] else GUARD  # the commands that 0.1.0 stored have no guard
    command = [*engine["command"], *guard, "--host", host, "--port", str(port)]
    server: subprocess.Popen[bytes] | None = None
    starts = 0
    while not end_marker.is_written():
        is_down = server is None or server.poll() is not None
        if is_down and not is_stopping and starts < _MAX_SERVER_STARTS:
            server = subprocess.Popen(command, env=os.environ | engine["environment"])
            starts += 1
        time.sleep(1)
    if server:
        server.terminate()
    return 0
