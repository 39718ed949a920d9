"""The clients for wandb, TensorBoard and MLflow. Each imports its library only when a run asks for it."""

import json
import os
import re
import time
from pathlib import Path
from typing import Any

from common import records
from common.messages import first_line, warn
from common.records import Config, Record

_MLFLOW_PARAM_CHARACTERS = 500
_MLFLOW_PARAMS_PER_CALL = 100


class Wandb:
    def __init__(self, config: Config, folder: Path, start_step: int) -> None:
        import wandb

        options = {
            "project": config["wandb_project"],
            "id": config["wandb_id"],
            "name": folder.name,
            "resume": "allow",
            "config": records.flags_of(config),
            "allow_val_change": True,
            "dir": os.environ.get("WANDB_DIR") or folder,
        }
        try:
            self._run = wandb.init(**options, mode=None)
        except Exception as error:
            warn(
                f"wandb did not start ({first_line(error)}). Check `wandb login` and the network. "
                "Trying offline: `wandb sync` can upload that later."
            )
            self._run = wandb.init(**options, mode="offline")
        self._run.define_metric("*", step_metric="step")
        self._next_wandb_step = self._run.step

    def log(self, record: Record, episodes: list[Record]) -> None:
        import wandb

        columns = list(dict.fromkeys(name for episode in episodes for name in episode))
        if columns:
            cells = [[_as_cell(episode.get(name)) for name in columns] for episode in episodes]
            record["rollouts"] = wandb.Table(columns, cells, allow_mixed_types=True)
        # wandb drops a step whose number is not above the last that it got, and a resumed run repeats numbers. So
        # wandb gets a counter that only rises, and the charts go by the metric "step".
        wandb_step = max(self._next_wandb_step, record["step"])
        self._next_wandb_step = wandb_step + 1
        self._run.log(record, step=wandb_step, commit=True)

    def finish(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


def _as_cell(value: Any) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)


class TensorBoard:
    def __init__(self, config: Config, folder: Path, start_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Steps that are replayed after a resume replace the earlier ones.
        first_replayed_step = start_step + 1 if start_step else 0
        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=first_replayed_step)

    def log(self, record: Record, episodes: list[Record]) -> None:
        for name, value in _numeric_metrics(record).items():
            self._writer.add_scalar(name, value, record["step"])
        self._writer.flush()

    def finish(self, failed: bool) -> None:
        self._writer.close()


class MLflow:
    """Logs to $MLFLOW_TRACKING_URI, or else to a database in the run directory."""

    def __init__(self, config: Config, folder: Path, start_step: int) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        uri = os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{folder.resolve() / 'mlflow.db'}"
        self._client = mlflow.MlflowClient(uri)
        experiment_id = self._find_or_create_experiment()
        # The run's `wandb_id` identifies it to MLflow too.
        earlier_runs = self._client.search_runs([experiment_id], f"tags.plaintune_id = '{config['wandb_id']}'")
        if earlier_runs:
            self._run_id = earlier_runs[0].info.run_id
            self._client.update_run(self._run_id, "RUNNING")
            self._last_earlier_step = earlier_runs[0].data.metrics.get("step", -1)
        else:
            tags = {"plaintune_id": config["wandb_id"]}
            self._run_id = self._client.create_run(experiment_id, tags=tags, run_name=folder.name).info.run_id
            self._log_flags(records.flags_of(config))
            self._last_earlier_step = -1

    def _find_or_create_experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "plaintune"
        experiment = self._client.get_experiment_by_name(name)
        return experiment.experiment_id if experiment else self._client.create_experiment(name)

    def _log_flags(self, flags: dict[str, Any]) -> None:
        from mlflow.entities import Param

        params = [Param(name, str(value)[:_MLFLOW_PARAM_CHARACTERS]) for name, value in flags.items()]
        for start in range(0, len(params), _MLFLOW_PARAMS_PER_CALL):
            self._client.log_batch(self._run_id, params=params[start : start + _MLFLOW_PARAMS_PER_CALL])

    def log(self, record: Record, episodes: list[Record]) -> None:
        from mlflow.entities import Metric

        step = record["step"]
        if step <= self._last_earlier_step:  # MLflow keeps all that it gets, so a replayed step is not sent again
            return
        values = {_as_mlflow_name(name): value for name, value in _numeric_metrics(record).items()}
        values["step"] = step
        now_ms = int(1000 * time.time())
        self._client.log_batch(self._run_id, [Metric(name, value, now_ms, step) for name, value in values.items()])

    def finish(self, failed: bool) -> None:
        self._client.set_terminated(self._run_id, "FAILED" if failed else "FINISHED")


def _as_mlflow_name(metric: str) -> str:
    return re.sub(r"[^\w./ -]", "_", metric.replace("@", "_at_"))


def _numeric_metrics(record: Record) -> dict[str, float]:
    return {name: value for name, value in record.items() if name != "step" and isinstance(value, int | float)}


CLIENTS = {"wandb": Wandb, "tensorboard": TensorBoard, "mlflow": MLflow}
