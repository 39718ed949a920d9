"""The run directory: which one a command means, who may use it, and whether it holds this very run."""

import importlib.metadata
import itertools
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from common import distributed, records
from common.data import Data
from common.files import digest, sync, write_json, writing
from common.messages import Stop, require, say, warn
from common.messages.credentials import hide_known
from common.model.note import is_whole
from common.run import checkpoint, edits

LOGS = ("metrics.jsonl", "rollouts.jsonl")
TEMPLATE = "chat_template.jinja"
VISIBLE_WITHIN = 120  # seconds. NFS may remember for a minute that a path did not exist
_EXPORTS = ("model", "adapter", "best", "best-adapter")
_CARRIED_OVER = ("wandb_id", "kernels", "earlier-code", "extended", "kept-checkpoints")
_LIBRARIES = (
    *("plaintune", "torch", "transformers", "tokenizers", "datasets", "peft", "triton"),
    *("flash-attn", "flash-attn-3", "flash-attn-4", "flash-linear-attention"),
)

Config = dict[str, Any]


class Checked(BaseException):
    """While `instead` is set, `Run` raises this once all input has been read, and touches nothing. Sweeps ask so."""

    instead = False

    def __init__(self, finished: bool) -> None:
        self.finished = finished


def find(config: Config, rates: Sequence[float] = ()) -> Path:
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


def lock(folder: Path) -> BaseFileLock:
    """Of a folder that holds a run or nothing. The kernel frees it when its holder dies."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(path.name != ".lock" and not path.name.endswith(".partial") for path in folder.iterdir()):
            records.read_config(folder)
        held = FileLock(folder / ".lock", blocking=False)
        held.acquire()
    except Timeout:
        raise Stop(f"Another process is running in {folder}. Wait for it, or choose another --run-dir.") from None
    except OSError as error:
        raise Stop(f"Cannot write to {folder}: {error.strerror}. Choose another --run-dir.") from None
    return held


def await_visible(folder: Path) -> None:
    """On a rank that did not make it."""
    deadline = time.monotonic() + VISIBLE_WITHIN
    while not (folder / "config.json").is_file():
        require(
            time.monotonic() < deadline,
            f"Rank {distributed.rank()} cannot see {folder}, even after {VISIBLE_WITHIN} s. Put --run-dir on a file "
            "system that all nodes share.",
        )
        time.sleep(0.5)


def stored_run(folder: Path) -> Config:
    """The config of the run that `folder` holds.

    A run that ended before its first step has nothing to lose, so it counts as none: corrected flags take its place.
    """
    began = _last_step(folder) or (folder / "model").is_dir() or any(folder.glob("checkpoints/*step-*"))
    return records.read_config(folder) if began else {}


def must_restart(folder: Path, before: Config, now: Config) -> bool:
    is_same_script = bool(before) and before["script"] == now["script"]
    return now.get("on_edit") == "restart" and is_same_script and bool(edits.edited(folder, before, now))


def set_aside(path: Path, name: str) -> Path:
    """Rename it to NAME, or to NAME-2 and so on if that is taken."""
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    aside = next(other for other in map(path.with_name, names) if not other.exists())
    try:
        return path.rename(aside)
    except OSError as error:
        raise Stop(f"Cannot move {path} to {aside}: {error.strerror}. Choose another --run-dir.") from None


def compare(folder: Path, before: Config, now: Config, rates: Sequence[float]) -> bool:
    """Stop unless the stored run is this run. Returns whether it is finished."""
    longer = _only_longer(before, now)
    differences = _differences(before, now, longer)
    last = [*checkpoint.listed(folder / "checkpoints"), None][0]
    start = f"--init-from {last}" if last else f"--model {folder / 'model'}" if (folder / "model").is_dir() else ""
    train_on = f" To train on from its weights, pass {start} with another --run-dir." if start else ""
    if longer and not differences and (change := _rate_change(folder, rates)):
        raise Stop(
            f"{folder} cannot go on from {before['steps']:,} steps to {now['steps']:,}, because {change}. "
            f"Nothing was changed.{train_on}"
        )
    edited = edits.edited(folder, before, now) if before["script"] == now["script"] else []
    if edited and now.get("on_edit") != "resume":
        lacks_the_flag = "" if "on_edit" in now else f" First add that flag to Args: {_ON_EDIT}"
        raise Stop(
            f"The code of {' and '.join(edited)} has changed since the run in {folder} last started. Nothing was "
            "changed. Pass --on-edit resume to go on from the old code's weights, or --on-edit restart to set that "
            f"run aside and start again.{lacks_the_flag}"
        )
    require(
        not differences,
        f"{folder} holds a run that differs from this one:\n  " + "\n  ".join(differences) + "\n"
        f"Nothing was changed. Restore those to resume it, or choose another --run-dir.{train_on}",
    )
    wants_best = now.get("keep_best") not in (None, before.get("keep_best"))
    can_export = last is not None and checkpoint.step_of(last) == records.last_step(before)
    goes_on = now.get("stop_at") != before.get("stop_at") if "stopped-at" in before else longer
    finished = is_finished(folder) and not goes_on and not (wants_best and can_export)
    if finished and wants_best:
        warn("--keep-best comes too late: this run is finished, and has no checkpoint of its last step.")
    if finished and (before.get("common-code") != now["common-code"] or edits.changed(folder, before, now)):
        warn("The code differs from this run's, as after an upgrade. To retrain, use another --run-dir.")
    return finished


_ON_EDIT = 'on_edit: Free[Literal["stop", "resume", "restart"]] = "stop"'


def refuse_to_start_again(folder: Path, before: Config) -> None:
    """For a stored run without a whole checkpoint. Only one that was killed before its first may start again."""
    steps, has_model = _last_step(folder), (folder / "model").is_dir()
    from_the_model = f"To train on from its model, pass --model {folder / 'model'} with another --run-dir. "
    require(
        not has_model and not 0 < before.get("save_every", 0) < steps,
        f"{folder} has trained for {steps:,} steps, but has no whole checkpoint to go on from"
        f"{', and its model is damaged' if has_model and not is_whole(folder / 'model') else ''}. Nothing was "
        f"changed. {from_the_model if has_model and is_whole(folder / 'model') else ''}To start again, choose another "
        "--run-dir.",
    )


def take_over(folder: Path, before: Config, config: Config) -> None:
    """Add to `config` what the stored run hands on."""
    config |= {name: before[name] for name in _CARRIED_OVER if name in before}
    if config.get("init_from"):  # that checkpoint may be gone by now
        config["inputs"].pop("init_from", None)
        config["inputs"] |= {name: value for name, value in before["inputs"].items() if name == "init_from"}
        config["init-checkpoint"] = before.get("init-checkpoint")
    if "stopped-at" in before:
        config["extended"] = True
    if before["steps"] != config["steps"]:
        config["extended"] = True
        say(f"This run had {before['steps']:,} steps, and goes on to {config['steps']:,}.")
    if config["keep_checkpoints"] < before.get("keep_checkpoints", 0):
        config["kept-checkpoints"] = list(map(checkpoint.step_of, checkpoint.listed(folder / "checkpoints")))
        say("The checkpoints so far all stay. The lower --keep-checkpoints counts only those to come.")
    for name in edits.changed(folder, before, config):
        say(f"{name} has changed since this run last started. It resumes with the new code.")
        config["earlier-code"] = [*config.get("earlier-code", []), before["code"][name]]


def record(folder: Path, config: Config, script: Path, data: Data) -> None:
    """Write down what runs here."""
    write_json(folder / "config.json", config)
    write_json(folder / "data_report.json", data.report)
    if data.chat.template is None:
        (folder / TEMPLATE).unlink(missing_ok=True)
    else:
        with writing(folder / TEMPLATE) as partial:
            partial.write_text(data.chat.template, encoding="utf-8")
    copy, fingerprint = folder / script.name, config["code"][script.name]
    content = hide_known(script.read_bytes().decode(errors="surrogateescape")).encode(errors="surrogateescape")
    if copy.is_file() and copy.read_bytes() != content and _last_step(folder):
        copy = copy.with_stem(f"{copy.stem}.{fingerprint[:8]}")
    with writing(copy) as partial:
        partial.write_bytes(content)


def clear_exports(folder: Path, before: Config, now: Config) -> None:
    """Set aside those that are damaged, or best by another metric. A new run loses the untrained one's best model."""
    for path in (folder / name for name in _EXPORTS if (folder / name).is_dir()):
        if not before:
            shutil.rmtree(path)
        elif path.name.startswith("best") and now.get("keep_best") not in (None, before.get("keep_best")):
            say(f"--keep-best has changed, so {path} is now {set_aside(path, f'earlier-{path.name}').name}.")
        elif not is_whole(path):
            aside = set_aside(path, f"damaged-{path.name}")
            warn(f"{path} is not whole. It is now {aside.name}, and is made again from a checkpoint.")


def is_finished(folder: Path) -> bool:
    whole = all(is_whole(folder / name) for name in _EXPORTS if name == "model" or (folder / name).is_dir())
    return whole and records.has_last_model(folder, records.read_config(folder))


def rewind(folder: Path, step: int) -> tuple[dict[str, Any], int]:
    """Cut the logs back to the checkpoint of `step`. Returns the last metrics that remain, and their line's offset.

    The lines that go are added to the files in replaced/.
    """
    last: dict[str, Any] = {}
    start = 0
    for path in (folder / name for name in reversed(LOGS) if (folder / name).is_file()):
        kept = (line for line in (records.read_backwards(path) if step else ()) if line[0]["step"] <= step)
        last, start, end = next(kept, ({}, 0, 0))
        if end < path.stat().st_size:
            (folder / "replaced").mkdir(exist_ok=True)
            with path.open("rb") as log, (folder / "replaced" / path.name).open("ab") as replaced:
                log.seek(end)
                replaced.writelines(line.rstrip(b"\n") + b"\n" for line in log)
            sync(folder / "replaced" / path.name)
        os.truncate(path, end)
        with path.open("r+b") as file:
            file.seek(max(0, end - 1))
            file.write(b"\n" * (file.read() not in (b"", b"\n")))
    return (last, start) if (folder / LOGS[0]).is_file() else ({}, 0)


def versions() -> dict[str, str]:
    found = {}
    for name in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def _last_step(folder: Path) -> int:
    return next((line["step"] for line, *_ in records.read_backwards(folder / LOGS[0])), 0)


def _only_longer(before: Config, now: Config) -> bool:
    changed = records.changed_flags(before, now)
    return now["steps"] > before["steps"] and any(name in changed for name in records.LENGTH_FLAGS)


def _rate_change(folder: Path, rates: Sequence[float]) -> str:
    """How the steps that were taken would differ under `rates`."""
    for line in (line for line in records.read_forwards(folder / LOGS[0]) if line["step"]):
        then, now = line.get("train/lr"), rates[line["step"] - 1] if line["step"] <= len(rates) else None
        if then is None or now is None:
            return "its script does not tell `Run` its rates, or does not log them as train/lr"
        if then != now:
            return f"step {line['step']} had a rate of {then:.4g}, and would now have had {now:.4g}"
    return ""


def _differences(before: Config, now: Config, longer: bool) -> list[str]:
    if before["script"] != now["script"]:
        return [f"the script: {before['script']} then, {now['script']} now"]
    same = {name: before["inputs"][name] == value for name, value in now["inputs"].items() if name in before["inputs"]}
    if (began_at := before.get("init-checkpoint")) and began_at == now.get("init-checkpoint"):
        same.setdefault("init_from", True)  # it is named, though it is gone
    flags, lines = records.changed_flags(before, now), []
    for name in (name for name in now | same if not (longer and name in records.LENGTH_FLAGS)):
        flag = f"--{name.replace('_', '-')}"
        if name in flags and not same.get(name):  # with the same content, a file may move
            lines.append(f"{flag}: {flags[name]} then, {now[name]} now")
        elif not same.get(name, True) and name == "init_from":
            lines.append(f"{flag}: the checkpoint differs from the one that this run began at, which was {began_at}")
        elif not same.get(name, True) and name in now:
            lines.append(f"{flag}: {now[name] or 'what it stands for'} gives other content than it did")
        elif not same.get(name, True):
            lines.append(f"{name}: the content has changed")
    return lines
