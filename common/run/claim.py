"""The start of a run: what identifies it, which directory it gets, and the checkpoint that it goes on from."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from filelock import BaseFileLock

from common import distributed, records
from common.data import Data, Rows
from common.failure import release_with_the_run, stopping_together
from common.files import code_digest, library_versions
from common.flags import RunFlags, as_config
from common.messages import require, say, warn
from common.records import Config, earlier_releases
from common.run import check_only, checkpoint, directory, edits, resuming

_DATA_INPUTS = ("data", "eval_data", "other columns")  # the keys of `_fingerprints`


def describe(script: Path, args: RunFlags, data: Data, inputs: dict[str, Any], code: Sequence[Path]) -> Config:
    """The content of config.json. `inputs` are fingerprints beside the data's, and `code` is the user's other files."""
    config = as_config(args) | edits.describe(script, code)
    return config | {
        "format": records.FORMAT,
        "script": script.name,
        "world_size": distributed.world(),
        "versions": library_versions(),
        "inputs": inputs | _fingerprints(data.train, data.eval),
        "length-limit": data.max_length,
        "passed-checks": False,
        "common-code": code_digest(),
        "chat-scoring": data.chat.scoring,
        "chat-arguments": data.chat.arguments_in_use,
        "wandb_id": os.environ.get("WANDB_RUN_ID") or os.urandom(6).hex(),
    }


class Claim:
    """Locks a directory for a new run, or for the same run again. It changes no stored run until `commit`.

    Every rank makes one. Only rank 0 looks for the directory until it exists, because NFS would cache its absence on
    the other nodes.
    """

    folder: Path
    before: Config
    """The config of the run that the directory holds, or {} for a new run."""
    finished: bool
    checkpoint: Path | None
    """The run's newest whole checkpoint."""
    init_from: Path | None
    """The checkpoint of --init-from. None for a run that resumes, since --init-from's may be gone by then."""

    def __init__(self, script: Path, config: Config, data: Data, rates: Sequence[float]) -> None:
        self._script = script
        self._config = config
        self._data = data
        self._lock: BaseFileLock | None = None
        self._damaged_checkpoints: dict[Path, str] = {}
        self.checkpoint = None
        self.init_from = None
        release_with_the_run(self.release)

        init_path = self._describe_init_from() if config["init_from"] else None
        self.folder = distributed.from_rank_0(lambda: directory.find(config, rates))
        stored = distributed.from_rank_0(lambda: directory.stored_config(self.folder))
        if init_path:
            self._check_init_from_of_a_new_run(init_path, stored)
        self.before, self.finished = distributed.from_rank_0(lambda: self._lock_and_compare(rates))
        if not self.finished:
            directory.wait_until_visible(self.folder)
            self._find_checkpoint()

    def commit(self) -> None:
        """Clear up after earlier starts, and describe this one. Rank 0 calls this once the run is sure to go on."""
        for leftover in self.folder.glob("checkpoints/.*.partial"):
            shutil.rmtree(leftover)
        for folder, problem in self._damaged_checkpoints.items():
            aside = directory.set_aside(folder, f"damaged-{folder.name}")
            warn(
                f"The checkpoint {folder} is damaged ({problem}). It is now {aside.name}; going back to the one before."
            )
        directory.write_description(self.folder, self._config, self._script, self._data)

    def release(self) -> None:
        if self._lock:
            self._lock.release()

    def _describe_init_from(self) -> Path:
        """Add the path and the fingerprint of the --init-from checkpoint to the config. Returns the path."""
        path = distributed.from_rank_0(lambda: checkpoint.resolve(self._config["init_from"]))
        self._config["init-checkpoint"] = str(path.resolve())
        if fingerprint := distributed.from_rank_0(lambda: checkpoint.fingerprint(path)):
            self._config["inputs"]["init_from"] = fingerprint
        return path

    def _check_init_from_of_a_new_run(self, init_path: Path, stored: Config) -> None:
        """If the run starts afresh, check --init-from now, before a directory is made or set aside for it."""
        if stored:
            restarts = distributed.from_rank_0(lambda: resuming.must_restart(self.folder, stored, self._config))
            if not restarts:
                return
            require(
                not init_path.resolve().is_relative_to(self.folder.resolve()),
                f"--on-edit restart would move {self.folder}, which holds --init-from. Pass another --run-dir.",
            )
        self.init_from = checkpoint.check_init_from(self._config)

    def _find_checkpoint(self) -> None:
        """Find the run's newest whole checkpoint. Without one, start over, or stop if that would lose training."""
        self.checkpoint, self._damaged_checkpoints = checkpoint.newest_whole(self.folder / "checkpoints")
        if self.checkpoint:
            return
        if self.before:
            with stopping_together():
                if distributed.rank() == 0:
                    resuming.require_nothing_to_lose(self.folder, self.before)
        if self._config["init_from"] and not self.init_from:
            self.init_from = checkpoint.check_init_from(self._config)

    def _lock_and_compare(self, rates: Sequence[float]) -> tuple[Config, bool]:
        """On rank 0, take the directory. Returns the config of any run that it holds, and whether that is finished."""
        if check_only.is_enabled():
            raise check_only.Passed(finished=self._compare_without_writing(rates))

        self._lock = directory.lock(self.folder)
        before = directory.stored_config(self.folder)
        if resuming.must_restart(self.folder, before, self._config):
            self._set_the_stored_run_aside()
            before = {}
        if not before:
            # The other ranks wait for config.json. If an earlier start has logged, its files stay until `commit`.
            if not (self.folder / records.METRICS_FILE).exists():
                directory.write_description(self.folder, self._config, self._script, self._data)
            return {}, False

        finished = self._compare(before, rates)
        if finished:
            self.release()
        else:
            resuming.carry_over(self.folder, before, self._config)
        return before, finished

    def _compare_without_writing(self, rates: Sequence[float]) -> bool:
        """Stop where a real start would. Returns whether the run is finished."""
        before = directory.stored_config(self.folder)
        if not before or resuming.must_restart(self.folder, before, self._config):
            return False
        if self._config["precision"] == "auto":  # the machine that checks may not be the one that trains
            self._config["inputs"].pop("precision", None)
        return self._compare(before, rates)

    def _compare(self, before: Config, rates: Sequence[float]) -> bool:
        """Stop unless the stored run is this run. Returns whether it is finished."""
        train, held_out = self._data.train, self._data.eval
        earlier_releases.update_data_fingerprints(
            before,
            current={name: self._config["inputs"][name] for name in _DATA_INPUTS},
            as_in_0_1_0=lambda: _fingerprints(train.in_full(), held_out.in_full()),
        )
        resuming.require_same_run(self.folder, before, self._config, rates)
        return resuming.has_nothing_to_do(self.folder, before, self._config)

    def _set_the_stored_run_aside(self) -> None:
        folder = self.folder.resolve()
        aside = directory.set_aside(folder, f"{folder.name}.before-edit")
        say(f"The code has changed. The earlier run is now in {aside}, and this one starts again.")
        self._lock = directory.lock(self.folder.resolve())


def _fingerprints(train: Rows, held_out: Rows) -> dict[str, str]:
    columns = train.columns_fingerprint + held_out.columns_fingerprint
    return {"data": train.fingerprint, "eval_data": held_out.fingerprint, "other columns": columns}
