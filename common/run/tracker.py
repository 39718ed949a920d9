"""wandb, beside metrics.jsonl. Whatever becomes of it, the run goes on."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common import records
from common.messages import first_line, warn

_LOG_SECONDS, _FINISH_SECONDS = 10, 300


class Wandb:
    def __init__(self, config: dict[str, Any], folder: Path) -> None:
        self._run: Any = None
        self._next = 0
        for mode in (None, "offline"):
            try:
                import wandb

                run = wandb.init(
                    project=config["wandb_project"],
                    id=config["wandb_id"],
                    name=folder.name,
                    resume="allow",
                    config=records.flags_of(config),
                    allow_val_change=True,
                    dir=os.environ.get("WANDB_DIR") or folder,
                    mode=mode,
                )
                run.define_metric("*", step_metric="step")
                self._run, self._next = run, run.step
                return
            except Exception as error:
                then = "metrics.jsonl has every step" if mode else "Trying offline: `wandb sync` can upload that later"
                warn(f"wandb did not start ({first_line(error)}). Check `wandb login` and the network. {then}.")

    def log(self, record: dict[str, Any]) -> None:
        """wandb drops a step that is not past its last, as those replayed after a resume are. Charts go by "step"."""
        at = max(self._next, record["step"])
        self._next = at + 1
        self._guarded(lambda: self._run.log(dict(record), step=at, commit=True), _LOG_SECONDS)

    def finish(self, failed: bool = False) -> None:
        self._guarded(lambda: self._run.finish(exit_code=int(failed)), _LOG_SECONDS if failed else _FINISH_SECONDS)
        self._run = None

    def _guarded(self, call: Callable[[], None], seconds: float) -> None:
        """In a thread, because wandb may wait for ever on a helper process that has died."""
        outcome = [f"no answer in {seconds} s"]

        def attempt() -> None:
            try:
                call()
                outcome[0] = ""
            except Exception as error:
                outcome[0] = first_line(error) or type(error).__name__

        if self._run:
            (thread := threading.Thread(target=attempt, daemon=True)).start()
            thread.join(seconds)
            if outcome[0]:
                self._run = None
                warn(f"wandb failed ({outcome[0]}), so it gets nothing more. metrics.jsonl has every step.")
