"""The run directory: which one a command means, who may use it, and the files that describe its run."""

import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from common import distributed, records
from common.data import Data
from common.files import digest, write_json, writing
from common.messages import Stop, require, say, warn
from common.messages.credentials import hide_known
from common.model.weights.note import is_whole
from common.records import Config
from common.run import differences

TEMPLATE = "chat_template.jinja"
_VISIBLE_WITHIN_SECONDS = 120  # NFS may remember for a minute that a path did not exist
_EXPORTS = ("model", "adapter", "best", "best-adapter")
_DEFAULT_NAMES = "*-" + "[0-9a-f]" * 8  # a glob for SCRIPT-HASH


def find(config: Config, rates: Sequence[float]) -> Path:
    """The directory for a command: --run-dir, or else a name that is made from its fixed flags.

    The command's run may have begun under another default name, so all such folders are searched. The name changes
    when a release adds a flag, and when the command extends a shorter run. Of the idle shorter runs, the longest wins.
    """
    if config["run_dir"]:
        return Path(config["run_dir"]).expanduser()
    flags_hash = digest(records.fixed_flags(config))[:8]
    default = Path(f"runs/{Path(config['script']).stem}-{flags_hash}")
    extendable: list[tuple[int, Path]] = []  # the steps and the folder of each shorter run
    for folder in [default, *sorted(default.parent.glob(_DEFAULT_NAMES))]:
        with suppress(Stop):  # the folder holds no run that this release can read
            before = records.read_config(folder)
            if not _is_candidate(before, config):
                continue
            if not records.changed_flags(before, config):
                return folder
            if _can_extend(folder, before, config, rates):
                extendable.append((before["steps"], folder))
    if not extendable:
        return default
    _, longest = max(extendable)
    return longest


def _is_candidate(before: Config, now: Config) -> bool:
    """Whether a stored run is of the same script, has a default name, and has no fixed flag that this script lacks."""
    is_same_script = before["script"] == now["script"]
    return is_same_script and not before.get("run_dir") and records.fixed_flags(before).keys() <= now.keys()


def _can_extend(folder: Path, before: Config, now: Config, rates: Sequence[float]) -> bool:
    """Whether the run in `folder` is idle, and differs from the command only in being shorter."""
    if not differences.is_longer(before, now) or differences.in_learning_rates(folder, rates):
        return False
    try:
        with FileLock(folder / ".lock", blocking=False):
            return not differences.in_settings(before, now, ignore_length=True)
    except Timeout:
        return False


def lock(folder: Path) -> BaseFileLock:
    """Lock a folder, which must hold a run or nothing. The kernel frees the lock when its holder dies."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        has_content = any(path.name != ".lock" and not path.name.endswith(".partial") for path in folder.iterdir())
        if has_content:
            records.read_config(folder)  # stops unless the folder holds a run
        file_lock = FileLock(folder / ".lock", blocking=False)
        file_lock.acquire()
    except Timeout:
        raise Stop(f"Another process is running in {folder}. Wait for it, or choose another --run-dir.") from None
    except OSError as error:
        raise Stop(f"Cannot write to {folder}: {error.strerror}. Choose another --run-dir.") from None
    return file_lock


def wait_until_visible(folder: Path) -> None:
    """Wait until this rank sees the directory that rank 0 has made."""
    deadline = time.monotonic() + _VISIBLE_WITHIN_SECONDS
    while not (folder / "config.json").is_file():
        require(
            time.monotonic() < deadline,
            f"Rank {distributed.rank()} cannot see {folder}, even after {_VISIBLE_WITHIN_SECONDS} s. Put --run-dir on "
            "a file system that all nodes share.",
        )
        time.sleep(0.5)


def stored_config(folder: Path) -> Config:
    """The config of the run that `folder` holds, or {} if it holds none.

    A run that ended before its first step has nothing to lose, so it counts as none: any command may replace it.
    """
    has_begun = last_logged_step(folder) or (folder / "model").is_dir() or any(folder.glob("checkpoints/*step-*"))
    if not has_begun:
        return {}
    config = records.read_config(folder)
    met_target_untrained = config.get("stopped-at") == 0
    return {} if met_target_untrained else config


def last_logged_step(folder: Path) -> int:
    last_line = next(records.read_backwards(folder / records.METRICS_FILE), None)
    if last_line is None:
        return 0
    record, _, _ = last_line
    return record["step"]


def is_finished(folder: Path) -> bool:
    """Whether the run has the model of its last step, and none of its exports is damaged."""
    # model/ must exist. The other exports are optional.
    exports = [folder / name for name in _EXPORTS if name == "model" or (folder / name).is_dir()]
    return all(map(is_whole, exports)) and records.has_last_model(folder, records.read_config(folder))


def set_aside(path: Path, name: str) -> Path:
    """Rename `path` to NAME, or to NAME-2 and so on if that is taken. Returns the new path."""
    aside = path.with_name(name)
    number = 2
    while aside.exists():
        aside = path.with_name(f"{name}-{number}")
        number += 1
    try:
        return path.rename(aside)
    except OSError as error:
        raise Stop(f"Cannot move {path} to {aside}: {error.strerror}. Choose another --run-dir.") from None


def write_description(folder: Path, config: Config, script: Path, data: Data) -> None:
    """Write the config and the data report, and copies of the chat template and the script."""
    write_json(folder / "config.json", config)
    write_json(folder / "data_report.json", data.report)
    if data.chat.template is None:
        (folder / TEMPLATE).unlink(missing_ok=True)
    else:
        with writing(folder / TEMPLATE) as partial:
            partial.write_text(data.chat.template, encoding="utf-8")
    _copy_script(script, folder, config["code"][script.name])


def _copy_script(script: Path, folder: Path, fingerprint: str) -> None:
    """Copy the script without credentials. If another version has trained, its copy stays, and this name has a hash."""
    text = script.read_bytes().decode(errors="surrogateescape")
    content = hide_known(text).encode(errors="surrogateescape")
    copy = folder / script.name
    if copy.is_file() and copy.read_bytes() != content and last_logged_step(folder):
        copy = copy.with_stem(f"{copy.stem}.{fingerprint[:8]}")
    with writing(copy) as partial:
        partial.write_bytes(content)


def has_new_best_metric(before: Config, now: Config) -> bool:
    """Whether the command has a --keep-best that the stored run did not have."""
    return now["keep_best"] not in (None, before.get("keep_best"))


def clear_exports(folder: Path, before: Config, now: Config) -> None:
    """Set aside the exports that are damaged, or that are best by another metric.

    A new run deletes every export: one can only be left by an earlier start that ended before its first step.
    """
    for name in _EXPORTS:
        export = folder / name
        if not export.is_dir():
            continue
        if not before:
            shutil.rmtree(export)
        elif name.startswith("best") and has_new_best_metric(before, now):
            aside = set_aside(export, f"earlier-{name}")
            say(f"--keep-best has changed, so {export} is now {aside.name}.")
        elif not is_whole(export):
            aside = set_aside(export, f"damaged-{name}")
            warn(f"{export} is not whole. It is now {aside.name}, and is made again from a checkpoint.")
