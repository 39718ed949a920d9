"""The run directory: which one a command means, who may use it, and cutting its logs back to a checkpoint."""

import importlib.metadata
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout
from safetensors import SafetensorError, safe_open

from common import records
from common.data import Data
from common.files import digest, file_digest, read_json, write_json, writing
from common.hub import EXPORT_NOTE, weight_paths
from common.messages import Stop, require, warn

LOGS = ("metrics.jsonl", "rollouts.jsonl")
TEMPLATE = "chat_template.jinja"
_LIBRARIES = ("plaintune", "torch", "transformers", "tokenizers", "datasets", "peft", "triton", "flash-attn")


class Checked(BaseException):
    """While `instead` is set, `Run` raises this once all input has been read, and touches nothing. Sweeps ask so."""

    instead = False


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


def claim(folder: Path, config: dict[str, Any], script: Path, data: Data) -> BaseFileLock | None:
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

    try:
        before, finished = compare(folder, config)
    except Stop:
        lock.release()
        raise
    if finished:
        lock.release()
        return None
    if (folder / "model").is_dir():
        aside = (folder / "model").rename(folder / f"damaged-model-{os.urandom(2).hex()}")
        warn(f"{folder / 'model'} is not whole. It is now {aside.name}, and is made again from the last checkpoint.")
    if before:
        config |= {name: before[name] for name in ("wandb_id", "kernels", "earlier-code") if name in before}
        for name in _changed_code(before, config):
            warn(f"{name} has changed since this run last started. It resumes with the new code.")
            config["earlier-code"] = [*config.get("earlier-code", []), before["code"][name]]
    write_json(folder / "config.json", config)
    write_json(folder / "data_report.json", data.report)
    (folder / TEMPLATE).unlink(missing_ok=True)
    if data.chat.template is not None:
        with writing(folder / TEMPLATE) as partial:
            partial.write_text(data.chat.template, encoding="utf-8")
    copy, fingerprint = folder / script.name, config["code"][script.name]
    if before and copy.is_file() and file_digest(copy) != fingerprint:
        copy = copy.with_stem(f"{copy.stem}.{fingerprint[:8]}")
    with writing(copy) as partial:
        partial.write_bytes(script.read_bytes())
    return lock


def compare(folder: Path, config: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """The config of the run that `folder` holds, which must be this run, and whether that is finished.

    A run that ended before its first step has nothing to lose, so it counts as none: corrected flags take its place.
    """
    began = any(record["step"] for record, *_ in records.read_backwards(folder / "metrics.jsonl"))
    if not (began or (folder / "model").is_dir() or any(folder.glob("checkpoints/*step-*"))):
        return {}, False
    before, finished = records.read_config(folder), is_whole(folder / "model")
    differences, upgraded = _differences(before, config), before.get("common-code") != config["common-code"]
    changed = _changed_code(before, config) if finished else []
    differences += [f"{name}: its code differs" for name in changed if name != config["script"] or not upgraded]
    require(
        not differences,
        f"{folder} holds a run that differs from this one:\n  " + "\n  ".join(differences) + "\n"
        "Nothing was changed. Restore those to resume it, or choose another --run-dir.",
    )
    if finished and upgraded:
        names = " and ".join(["common/", *changed])
        warn(f"The code of {names} differs from this run's, as after an upgrade. To retrain, use another --run-dir.")
    return before, finished


def is_whole(model: Path) -> bool:
    try:
        listed = read_json(model / EXPORT_NOTE).get("files", []) if (model / EXPORT_NOTE).is_file() else []
        for path in weight_paths(model):
            with safe_open(path, "numpy"):  # it checks the length
                pass
    except (OSError, SafetensorError, Stop):
        return False
    return all((model / name).is_file() for name in ("config.json", "tokenizer_config.json", *listed))


def rewind(folder: Path, step: int) -> tuple[dict[str, Any], int]:
    """Cut the logs back to the checkpoint of `step`. Returns the last metrics that remain, and their line's offset."""
    record: dict[str, Any] = {}
    start = 0
    for path in (folder / name for name in reversed(LOGS) if (folder / name).is_file()):
        kept = (line for line in (records.read_backwards(path) if step else ()) if line[0]["step"] <= step)
        record, start, end = next(kept, ({}, 0, 0))
        os.truncate(path, end)
        with path.open("r+b") as file:
            file.seek(max(0, end - 1))
            file.write(b"\n" * (file.read() not in (b"", b"\n")))
    return (record, start) if (folder / LOGS[0]).is_file() else ({}, 0)


def code_fingerprints(paths: list[Path]) -> dict[str, str]:
    """By name, and with their folder where a name occurs again."""
    found: dict[str, str] = {}
    for path in paths:
        found[f"{path.parent.name}/{path.name}" if path.name in found else path.name] = file_digest(path)
    return found


def _changed_code(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [name for name, fingerprint in now["code"].items() if before["code"].get(name, fingerprint) != fingerprint]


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
