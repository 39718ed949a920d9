"""The run directory: which one a command means, who may use it, and cutting its logs back to a checkpoint."""

import importlib.metadata
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from common import records
from common.files import digest, file_digest, write_json, writing
from common.messages import Stop, warn

LOGS = ("metrics.jsonl", "rollouts.jsonl")
_LIBRARIES = ("plaintune", "torch", "transformers", "tokenizers", "datasets", "peft", "triton", "flash-attn")


def find(config: dict[str, Any]) -> Path:
    """--run-dir, or else a name made from the fixed flags, unless this command began under another: flags get added."""
    if config.get("run_dir"):
        return Path(config["run_dir"]).expanduser()
    stem = Path(config["script"]).stem
    named = Path(f"runs/{stem}-{digest(records.fixed_flags(config))[:8]}")
    for folder in [named, *sorted(named.parent.glob(f"*-{'[0-9a-f]' * 8}"))]:
        with suppress(Stop):
            before = records.read_config(folder)
            is_default = before["script"] == config["script"] and not before.get("run_dir")
            lost = records.fixed_flags(before).keys() - config.keys()  # made by a script that knew more than this one
            if is_default and not lost and not records.changed_flags(before, config):
                return folder
    return named


def claim(folder: Path, config: dict[str, Any], script: Path, report: dict[str, Any]) -> BaseFileLock | None:
    """Lock `folder`, which must hold this run or nothing, and record the run in it. None if the run is finished."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(path.name != ".lock" and not path.name.endswith(".partial") for path in folder.iterdir()):
            records.read_config(folder)
        lock = FileLock(folder / ".lock", blocking=False)  # the kernel frees it when its holder dies
        lock.acquire()
    except Timeout:
        raise Stop(f"Another process is running in {folder}. Wait for it, or choose another --run-dir.") from None
    except OSError as error:
        raise Stop(f"Cannot write to {folder}: {error.strerror}. Choose another --run-dir.") from None

    # A run that ended before its first step has nothing to lose, so corrected flags may take its place.
    began = any(record["step"] for record in records.read_lines(folder / "metrics.jsonl"))
    if began or (folder / "model").is_dir() or any(folder.glob("checkpoints/*step-*")):
        before = records.read_config(folder)
        if differences := _differences(before, config):
            lock.release()
            raise Stop(
                f"{folder} holds a run that differs from this one:\n  " + "\n  ".join(differences) + "\n"
                "Nothing was changed. Restore those to resume it, or choose another --run-dir."
            )
        if (folder / "model").is_dir():
            lock.release()
            return None
        for name, fingerprint in config["code"].items():
            if before["code"].get(name, fingerprint) != fingerprint:
                warn(f"{name} has changed since this run last started. It resumes with the new code.")
        config |= {name: before[name] for name in ("wandb_id", "kernels") if name in before}
    write_json(folder / "config.json", config)
    write_json(folder / "data_report.json", report)
    copy, fingerprint = folder / script.name, config["code"][script.name]
    if began and copy.is_file() and file_digest(copy) != fingerprint:
        copy = copy.with_stem(f"{copy.stem}.{fingerprint[:8]}")
    with writing(copy) as partial:
        partial.write_bytes(script.read_bytes())
    return lock


def rewind(folder: Path, step: int) -> list[dict[str, Any]]:
    """Cut the logs back to the checkpoint of `step`, and return the metrics that remain."""
    for path in (folder / name for name in LOGS if (folder / name).is_file()):
        kept = [record for record in records.read_lines(path) if step and record["step"] <= step]
        with writing(path) as partial:
            partial.write_text("".join(json.dumps(record) + "\n" for record in kept))
    return records.read_lines(folder / "metrics.jsonl")


def versions() -> dict[str, str]:
    found = {}
    for name in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def _differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    if before["script"] != now["script"]:
        return [f"the script: {before['script']} then, {now['script']} now"]
    same = {name: before["inputs"][name] == value for name, value in now["inputs"].items() if name in before["inputs"]}
    flags, lines = records.changed_flags(before, now), []
    for name in now | same:
        flag = f"--{name.replace('_', '-')}"
        if name in flags and not same.get(name):  # with the same content, a file may move
            lines.append(f"{flag}: {flags[name]} then, {now[name]} now")
        elif not same.get(name, True) and name in now:
            lines.append(f"{flag}: {now[name] or 'what it stands for'} gives other content than it did")
        elif not same.get(name, True):
            lines.append(f"{name}: the content has changed")
    return lines
