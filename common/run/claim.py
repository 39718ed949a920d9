"""The start of a run: what identifies it, which directory it gets, and the checkpoint that it goes on from."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from filelock import BaseFileLock

from common import distributed, records
from common.data import Data, Rows
from common.failure import stopping_together
from common.files import code_digest
from common.flags import as_config
from common.messages import require, say, warn
from common.run import checkpoint, directory, edits
from common.run.directory import Config


def describe(script: Path, args: Any, data: Data, inputs: dict[str, Any], code: Sequence[Path]) -> Config:
    """For config.json. `inputs` are fingerprints of what fixes the result, beside flags, data and `code`."""
    return (
        as_config(args)
        | edits.describe(script, code)
        | {
            "format": records.FORMAT,
            "script": script.name,
            "world_size": distributed.world(),
            "versions": directory.versions(),
            "inputs": inputs | _fingerprints(data.train, data.eval),
            "common-code": code_digest(),
            "chat-scoring": data.chat.scoring,
            "chat-arguments": data.chat.arguments_in_use,
            "wandb_id": os.environ.get("WANDB_RUN_ID") or os.urandom(6).hex(),
        }
    )


class Claim:
    """Locks a directory for a new run, or for the same run again. It changes no stored run until `commit`.

    Every rank makes one. Until the directory exists only rank 0 looks, as NFS would remember on others that it did not.
    """

    def __init__(self, script: Path, config: Config, data: Data, rates: Sequence[float]) -> None:
        self._script, self._config, self._data = script, config, data
        self._lock: BaseFileLock | None = None
        if init_from := config.get("init_from"):
            start = distributed.from_rank_0(lambda: checkpoint.named(init_from))
            config["init-checkpoint"] = str(start.resolve())
            if content := distributed.from_rank_0(lambda: checkpoint.fingerprint(start)):
                config["inputs"]["init_from"] = content
        self.folder: Path = distributed.from_rank_0(lambda: directory.find(config, rates))
        self.init_from: Path | None = None
        """The checkpoint of --init-from, unless the run has one of its own. By then, that one may be gone."""
        stored = distributed.from_rank_0(lambda: directory.stored_run(self.folder))
        if init_from and (
            not stored or distributed.from_rank_0(lambda: directory.must_restart(self.folder, stored, config))
        ):
            require(
                not (stored and start.resolve().is_relative_to(self.folder.resolve())),
                f"--on-edit restart would move {self.folder}, which holds --init-from. Pass another --run-dir.",
            )
            self.init_from = checkpoint.check_start(init_from, config)
        self.before, self.finished = distributed.from_rank_0(lambda: self._lock_and_compare(rates))
        if self.finished:
            return
        directory.await_visible(self.folder)
        self.checkpoint, self._damaged = checkpoint.latest(self.folder / "checkpoints")
        if self.before and not self.checkpoint:
            with stopping_together():
                if distributed.rank() == 0:
                    directory.refuse_to_start_again(self.folder, self.before)
        if init_from and not (self.checkpoint or self.init_from):
            self.init_from = checkpoint.check_start(init_from, config)

    def commit(self) -> None:
        """On rank 0, once the run is sure to go on from its checkpoint."""
        for leftover in self.folder.glob("checkpoints/.*.partial"):
            shutil.rmtree(leftover)
        for folder, problem in self._damaged.items():
            aside = directory.set_aside(folder, f"damaged-{folder.name}")
            warn(
                f"The checkpoint {folder} is damaged ({problem}). It is now {aside.name}; going back to the one before."
            )
        directory.record(self.folder, self._config, self._script, self._data)

    def release(self) -> None:
        if self._lock:
            self._lock.release()

    def _lock_and_compare(self, rates: Sequence[float]) -> tuple[Config, bool]:
        """The config of the run that the directory holds, if any, and whether that is finished."""
        folder, config, only_checks = self.folder, self._config, directory.Checked.instead
        self._lock = None if only_checks else directory.lock(folder)
        before = directory.stored_run(folder)
        if directory.must_restart(folder, before, config):
            before = {}
            if not only_checks:
                aside = directory.set_aside(folder.resolve(), f"{folder.resolve().name}.before-edit")
                say(f"The code has changed. The earlier run is now in {aside}, and this one starts again.")
                self._lock = directory.lock(folder.resolve())
        if before and "code-logic" not in before and before["inputs"]["data"] != config["inputs"]["data"]:
            in_full = _fingerprints(self._data.train.in_full(), self._data.eval.in_full())
            if all(before["inputs"].get(name, value) == value for name, value in in_full.items()):
                before["inputs"] |= _fingerprints(self._data.train, self._data.eval)
        if only_checks and config.get("precision") == "auto":  # the machine that asks may not be the one that trains
            config["inputs"].pop("precision", None)
        finished = bool(before) and directory.compare(folder, before, config, rates)
        if only_checks:
            raise directory.Checked(finished)
        if finished:
            self.release()
        elif before:
            directory.take_over(folder, before, config)
        elif not (folder / directory.LOGS[0]).exists():
            directory.record(folder, config, self._script, self._data)
        return before, finished


def _fingerprints(train: Rows, held_out: Rows) -> dict[str, str]:
    columns = train.columns_fingerprint + held_out.columns_fingerprint
    return {"data": train.fingerprint, "eval_data": held_out.fingerprint, "other columns": columns}
