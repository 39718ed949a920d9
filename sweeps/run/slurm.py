"""Writes a sweep as a Slurm array. The script holds no flag values: each task reads its flags from trials.json."""

import re
import shlex
import sys
from pathlib import Path
from typing import Any

from common.files import write_json, writing
from common.messages import require, say
from common.messages.credentials import without_credentials, without_credentials_in
from common.rollouts import ServerSettings
from sweeps.lib.command import ROOT, import_script
from sweeps.run.spec import Sweep, Trial

FORMAT = 1  # of trials.json
GRACE_SECONDS = 300  # that a trial has to save before the time limit
_CPUS_PER_RANK = 4
_BOOLEANS = {"yes": "true", "on": "true", "no": "false", "off": "false"}

_MAKE_KEY = "export VLLM_API_KEY=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \\n')  # only this job may use its servers\n"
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


def write_job(sweep: Sweep, path: Path, out: Path, overrides: dict[str, str]) -> None:
    """Write trials.json and sweep.sbatch. Credentials stay in the sweep file `path`, where each task reads them."""
    commands = [trial.arguments(out / trial.name) for trial in sweep.trials]
    stored = [without_credentials_in(words) for words in commands]
    require(
        without_credentials("", overrides) == overrides and _credentials_are_shared(commands, stored),
        f"A credential for a Slurm job must be the same in all trials, under `flags` in {path}. Put it there, or have "
        "the script read it from the environment.",
    )
    engines = [_server_plan(sweep, trial, path) for trial in sweep.trials] if sweep.engine else []
    plan = {"format": FORMAT, "script": sweep.script, "ranks": sweep.ranks, "trials": stored, "engines": engines}
    script = _sbatch_script(sweep, path.resolve(), out)
    write_json(out / "trials.json", plan)
    with writing(out / "sweep.sbatch") as partial:
        partial.write_text(script)
    say(f"Wrote {len(commands)} trials. Submit them, again if need be, with: sbatch {out / 'sweep.sbatch'}")


def _credentials_are_shared(commands: list[list[str]], stored: list[list[str]]) -> bool:
    """Whether each word that is hidden in `stored` stands for the same original in all `commands`."""
    originals: dict[str, set[str]] = {}
    for words, stored_words in zip(commands, stored, strict=True):
        for word, hidden in zip(words, stored_words, strict=True):
            if word != hidden:
                originals.setdefault(hidden, set()).add(word)
    return all(len(words) == 1 for words in originals.values())


def _sbatch_script(sweep: Sweep, path: Path, out: Path) -> str:
    defaults = {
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
    }
    header = ["#!/bin/bash"]
    for name, value in (defaults | sweep.slurm).items():
        if directive := _sbatch_directive(name, value, path):
            header.append(directive)
    paths = {"folder": Path.cwd(), "root": ROOT, "python": sys.executable, "sweep": path, "out": out}
    quoted = {name: shlex.quote(str(value)) for name, value in paths.items()}
    body = _BODY.format(key=_MAKE_KEY if sweep.engine else "", **quoted)
    return "\n".join(header) + "\n" + body


def _sbatch_directive(name: str, value: Any, path: Path) -> str | None:
    """The #SBATCH line for one option, or None if the option is turned off."""
    text = ",".join(map(str, value)) if isinstance(value, list) else (value or "none")
    if text.lower() in ("true", "false") or name in ("requeue", "exclusive"):  # other options take a literal yes or no
        text = _BOOLEANS.get(text.lower(), text.lower())
    if name == "requeue" and text == "false":  # most clusters requeue by default
        return "#SBATCH --no-requeue"
    require(
        re.fullmatch(r"[a-z-]+", name) and text.isprintable() and '"' not in text and "\\" not in text,
        f"{path}: the Slurm option {name!r} or its value holds a character that sbatch cannot read. Remove it.",
    )
    if text in ("false", "none", "None", ""):
        return None
    return f"#SBATCH --{name}" if text == "true" else f'#SBATCH --{name}="{text}"'


def _server_plan(sweep: Sweep, trial: Trial, path: Path) -> dict[str, Any]:
    """What trials.json holds about one trial's servers."""
    args = trial.parse(import_script(sweep.script), path)
    settings = ServerSettings.of(args, args.max_length or -1)  # -1 is as long as fits
    command = _as_words(sweep.engine.get("command") or "vllm serve")
    flags = _as_words(sweep.engine.get("flags") or "")
    require(
        without_credentials_in([*command, *flags]) == [*command, *flags],
        f"{path}: `engine` holds a credential, which would be stored. Remove it: each job makes a key of its own.",
    )
    return {
        "nodes": sweep.engine["nodes"],
        "command": [*command, *settings.flags, *flags],
        "environment": settings.environment,
    }


def _as_words(command: str | list[str]) -> list[str]:
    return shlex.split(command) if isinstance(command, str) else list(command)
