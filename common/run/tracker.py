"""wandb, TensorBoard and MLflow, beside metrics.jsonl. Whatever becomes of them, the run goes on."""

import json
import os
import queue
import re
import threading
import time
from pathlib import Path
from typing import Any

from common import records
from common.messages import first_line, warn

_PATIENCE, _HURRY = 300, 10  # seconds
_BACKLOG = 10_000  # steps
_PACKAGES = {"mlflow": "mlflow-skinny alembic"}

Record = dict[str, Any]


class Tracker:
    """One of `KINDS`, on a thread of its own, because it may wait for ever on a helper or a server that has died.

    Steps queue up while it is slow, and are sent when it answers again.
    """

    def __init__(self, name: str, config: Record, folder: Path, start_step: int) -> None:
        self._name, self._calls = name, queue.SimpleQueue[tuple[str, tuple[Any, ...], threading.Event]]()
        self._latest, self._answered_at = threading.Event(), time.monotonic()  # set once the latest call has returned
        self._unsent = self._failed = 0
        self._thread = threading.Thread(
            target=self._serve, args=(config, folder, start_step, self._latest), daemon=True
        )
        self._thread.start()
        self._latest.wait(_PATIENCE)

    def log(self, record: Record, episodes: list[Record]) -> None:
        """Waits briefly, so that a kill loses no step, unless it is behind already."""
        if not self._thread.is_alive() or self._calls.qsize() >= _BACKLOG:
            self._unsent += 1
            return
        is_behind, self._latest = not self._latest.is_set(), threading.Event()
        self._calls.put(("log", (dict(record), episodes), self._latest))
        self._latest.wait(0 if is_behind else _HURRY)

    def finish(self, failed: bool = False) -> None:
        """Waits for as long as it keeps answering. A run that has failed waits only briefly."""
        if not self._thread.is_alive():
            return
        self._calls.put(("finish", (failed,), threading.Event()))
        self._answered_at = began = time.monotonic()
        while self._thread.is_alive() and time.monotonic() < (
            began + _HURRY if failed else self._answered_at + _PATIENCE
        ):
            self._thread.join(0.1)
        if missed := self._unsent + self._failed + self._calls.qsize():
            warn(f"{self._name} did not get {missed:,} step(s). metrics.jsonl has every step.")

    def _serve(self, config: Record, folder: Path, start_step: int, started: threading.Event) -> None:
        try:
            target = KINDS[self._name](config, folder, start_step)
        except Exception as error:
            remedy = f"; pip install {_PACKAGES.get(self._name, self._name)}" if isinstance(error, ImportError) else ""
            warn(f"{self._name} failed ({_cause(error)}{remedy}), so it gets nothing. metrics.jsonl has every step.")
            return
        finally:
            started.set()
        method = ""
        while method != "finish":
            method, arguments, returned = self._calls.get()
            try:
                getattr(target, method)(*arguments)
            except Exception as error:
                if not self._failed:
                    warn(f"{self._name} failed ({_cause(error)}). Later steps are still sent to it.")
                self._failed += method == "log"
            self._answered_at = time.monotonic()
            returned.set()


def _cause(error: Exception) -> str:
    return first_line(error) or type(error).__name__


def _numbers(record: Record) -> dict[str, float]:
    return {name: value for name, value in record.items() if name != "step" and isinstance(value, int | float)}


class Wandb:
    def __init__(self, config: Record, folder: Path, start_step: int) -> None:
        import wandb

        options = {"project": config["wandb_project"], "id": config["wandb_id"], "name": folder.name, "resume": "allow"}
        options |= {"config": records.flags_of(config), "allow_val_change": True}
        options["dir"] = os.environ.get("WANDB_DIR") or folder
        try:
            self._run = wandb.init(**options, mode=None)
        except Exception as error:
            then = "Trying offline: `wandb sync` can upload that later"
            warn(f"wandb did not start ({first_line(error)}). Check `wandb login` and the network. {then}.")
            self._run = wandb.init(**options, mode="offline")
        self._run.define_metric("*", step_metric="step")
        self._next = self._run.step

    def log(self, record: Record, episodes: list[Record]) -> None:
        """wandb drops a step that is not past its last, as those replayed after a resume are. Charts go by "step"."""
        import wandb

        if columns := list(dict.fromkeys(name for line in episodes for name in line)):
            cells = [[_as_cell(name, line.get(name)) for name in columns] for line in episodes]
            record["rollouts"] = wandb.Table(columns, cells, allow_mixed_types=True)
        at = max(self._next, record["step"])
        self._next = at + 1
        self._run.log(record, step=at, commit=True)

    def finish(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


def _as_cell(name: str, value: Any) -> Any:
    plain = isinstance(value, str | int | float | None)
    return value if plain else json.dumps(value, ensure_ascii=False, default=str)


class TensorBoard:
    def __init__(self, config: Record, folder: Path, start_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Steps that are replayed after a resume replace the earlier ones.
        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=start_step + bool(start_step))

    def log(self, record: Record, episodes: list[Record]) -> None:
        for name, value in _numbers(record).items():
            self._writer.add_scalar(name, value, record["step"])
        self._writer.flush()

    def finish(self, failed: bool) -> None:
        self._writer.close()


class MLflow:
    """To $MLFLOW_TRACKING_URI, or else to a database in the run directory."""

    def __init__(self, config: Record, folder: Path, start_step: int) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        uri = os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{folder.resolve() / 'mlflow.db'}"
        self._client = client = mlflow.MlflowClient(uri)
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "plaintune"
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        if earlier := client.search_runs([experiment], f"tags.plaintune_id = '{config['wandb_id']}'"):
            self._id = earlier[0].info.run_id
            client.update_run(self._id, "RUNNING")
        else:
            self._id = client.create_run(
                experiment, tags={"plaintune_id": config["wandb_id"]}, run_name=folder.name
            ).info.run_id
            flags = [mlflow.entities.Param(name, str(value)[:500]) for name, value in records.flags_of(config).items()]
            for start in range(0, len(flags), 100):
                client.log_batch(self._id, params=flags[start : start + 100])
        self._last = earlier[0].data.metrics.get("step", -1) if earlier else -1

    def log(self, record: Record, episodes: list[Record]) -> None:
        """It keeps whatever it gets, so a step that is replayed after a resume is not sent again."""
        from mlflow.entities import Metric

        if record["step"] > self._last:
            now, step = int(1000 * time.time()), record["step"]
            names = {re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_")): v for name, v in _numbers(record).items()}
            self._client.log_batch(self._id, [Metric(n, v, now, step) for n, v in (names | {"step": step}).items()])

    def finish(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")


KINDS = {"wandb": Wandb, "tensorboard": TensorBoard, "mlflow": MLflow}
