"""The run directory: which one a command means, who may use it, and cutting its logs back to a checkpoint."""

import importlib.metadata
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout
from safetensors import SafetensorError, safe_open

from common import records
from common.data import Data
from common.files import digest, file_digest, read_json, write_json, writing
from common.hub import EXPORT_NOTE, weight_paths
from common.messages import Stop, require, say, warn
from common.run import checkpoint

LOGS = ("metrics.jsonl", "rollouts.jsonl")
TEMPLATE = "chat_template.jinja"
_LIBRARIES = (
    *("plaintune", "torch", "transformers", "tokenizers", "datasets", "peft", "triton"),
    *("flash-attn", "flash-attn-3", "flash-attn-4", "flash-linear-attention"),
)


class Checked(BaseException):
    """While `instead` is set, `Run` raises this once all input has been read, and touches nothing. Sweeps ask so."""

    instead = False


def find(config: dict[str, Any], rates: Sequence[float] = ()) -> Path:
    """--run-dir, or else a name made from the fixed flags, unless this command began under another.

    That happens as flags get added, and when the command extends a run that nothing is working on.
    """
    if config.get("run_dir"):
        return Path(config["run_dir"]).expanduser()
    stem = Path(config["script"]).stem
    named = Path(f"runs/{stem}-{digest(records.fixed_flags(config))[:8]}")
    shorter: list[tuple[int, Path]] = []
    for folder in [named, *sorted(named.parent.glob(f"*-{'[0-9a-f]' * 8}"))]:
        with suppress(Stop):
            before = records.read_config(folder)
            is_default = before["script"] == config["script"] and not before.get("run_dir")
            lost = records.fixed_flags(before).keys() - config.keys()  # made by a script that knew more than this one
            if is_default and not lost and not records.changed_flags(before, config):
                return folder
            if is_default and not lost and _only_longer(before, config) and not _rate_change(folder, rates):
                with suppress(Timeout), FileLock(folder / ".lock", blocking=False):
                    shorter += [(before["steps"], folder)] * (not _differences(before, config, True))
    return max(shorter)[1] if shorter else named


def claim(
    folder: Path, config: dict[str, Any], script: Path, data: Data, rates: Sequence[float]
) -> BaseFileLock | None:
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
        before, finished = compare(folder, config, rates)
    except Stop:
        lock.release()
        raise
    if finished:
        lock.release()
        return None
    if (folder / "model").is_dir() and not is_whole(folder / "model"):
        aside = (folder / "model").rename(folder / f"damaged-model-{os.urandom(2).hex()}")
        warn(f"{folder / 'model'} is not whole. It is now {aside.name}, and is made again from the last checkpoint.")
    if not before:
        for name in ("best", "best-adapter"):
            shutil.rmtree(folder / name, ignore_errors=True)
    else:
        config |= {name: before[name] for name in ("wandb_id", "kernels", "earlier-code", "extended") if name in before}
        if before["steps"] != config["steps"]:
            config["extended"] = True
            say(f"This run had {before['steps']:,} steps, and goes on to {config['steps']:,}.")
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


def compare(folder: Path, config: dict[str, Any], rates: Sequence[float] = ()) -> tuple[dict[str, Any], bool]:
    """The config of the run that `folder` holds, which must be this run, and whether that is finished.

    A run that ended before its first step has nothing to lose, so it counts as none: corrected flags take its place.
    """
    began = any(record["step"] for record, *_ in records.read_backwards(folder / "metrics.jsonl"))
    if not (began or (folder / "model").is_dir() or any(folder.glob("checkpoints/*step-*"))):
        return {}, False
    before = records.read_config(folder)
    longer, upgraded = _only_longer(before, config), before.get("common-code") != config["common-code"]
    finished, differences = is_finished(folder) and not longer, _differences(before, config, longer)
    if longer and not differences and (change := _rate_change(folder, rates)):
        last = max(
            folder.glob("checkpoints/step-*"), key=lambda path: (len(path.name), path.name), default="CHECKPOINT"
        )
        raise Stop(
            f"{folder} cannot go on from {before['steps']:,} steps to {config['steps']:,}, because {change}. "
            f"Nothing was changed. To train on from its weights, pass --init-from {last} with another --run-dir."
        )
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


def _only_longer(before: dict[str, Any], now: dict[str, Any]) -> bool:
    return now["steps"] > before["steps"] and bool(
        records.changed_flags(before, now).keys() & set(records.LENGTH_FLAGS)
    )


def _rate_change(folder: Path, rates: Sequence[float]) -> str:
    """How the steps that were taken would differ under `rates`."""
    for record in (record for record in records.read_forwards(folder / "metrics.jsonl") if record["step"]):
        then, now = record.get("train/lr"), rates[record["step"] - 1] if record["step"] <= len(rates) else None
        if then is None or now is None:
            return "its script does not tell `Run` its rates, or does not log them as train/lr"
        if then != now:
            return f"step {record['step']} had a rate of {then:.4g}, and would now have had {now:.4g}"
    return ""


def is_finished(folder: Path) -> bool:
    return is_whole(folder / "model") and records.has_last_model(folder, records.read_config(folder))


def starting_point(name: str, config: dict[str, Any]) -> Path:
    """The checkpoint that --init-from names, itself or as a run's newest. It must fit this run's model."""
    path = Path(name).expanduser()
    path = [*checkpoint.listed(path / "checkpoints"), path][0]
    require(path.is_dir(), f"--init-from {name}: there is no such folder. Pass RUN/checkpoints/step-N.")
    problem = checkpoint.damage(path)
    require(not problem, f"--init-from {path} is no whole checkpoint ({problem}). Pass RUN/checkpoints/step-N.")
    if (path.parent.parent / "config.json").is_file():
        before = config["flag-defaults"] | records.read_config(path.parent.parent)
        same = before["inputs"]["model"] == config["inputs"]["model"]
        require(
            same,
            f"--init-from {path} was trained from {before['model']}. Pass that as --model: it stays the reference.",
        )
        for key in ("lora_rank", "lora_alpha", "lora_experts", "freeze_router"):
            flag = f"--{key.replace('_', '-')}"
            require(
                before.get(key) == config.get(key), f"--init-from {path} had {flag} {before.get(key)}. Pass that too."
            )
    return path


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


def _differences(before: dict[str, Any], now: dict[str, Any], longer: bool) -> list[str]:
    if before["script"] != now["script"]:
        return [f"the script: {before['script']} then, {now['script']} now"]
    same = {name: before["inputs"][name] == value for name, value in now["inputs"].items() if name in before["inputs"]}
    flags, lines = records.changed_flags(before, now), []
    for name in (name for name in now | same if not (longer and name in records.LENGTH_FLAGS)):
        flag = f"--{name.replace('_', '-')}"
        if name in flags and not same.get(name):  # with the same content, a file may move
            lines.append(f"{flag}: {flags[name]} then, {now[name]} now")
        elif not same.get(name, True) and name in now:
            lines.append(f"{flag}: {now[name] or 'what it stands for'} gives other content than it did")
        elif not same.get(name, True):
            lines.append(f"{name}: the content has changed")
    return lines
