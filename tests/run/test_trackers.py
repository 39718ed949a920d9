"""What the trackers' own libraries read back."""

import json

import pytest
from launching import launch
from test_resume import STEP


@pytest.mark.slow
def test_tensorboard_and_mlflow_have_each_step_once_after_a_resume(flags, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    options = flags("grpo.py", log_to=["tensorboard", "mlflow"], max_steps=6, save_every=2, eval_size=2)
    assert launch("grpo.py", hooks=[("signal_at", STEP, 4)], **options | {"save_every": 0}).codes == [-9]
    assert launch("grpo.py", hooks=[("signal_at", STEP, 4)], **options).codes == [-9]
    result = launch("grpo.py", **options).succeeded()
    client = MlflowClient(f"sqlite:///{result.dir}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("plaintune").experiment_id])
    assert (run.info.status, run.data.params["group_size"]) == ("FINISHED", "4")
    board = EventAccumulator(str(result.dir / "tensorboard")).Reload()
    for name in ("train/grad_norm", "eval/pass@1"):
        expected = [(record["step"], pytest.approx(record[name])) for record in result.metrics if name in record]
        history = client.get_metric_history(run.info.run_id, name.replace("@", "_at_"))
        assert sorted((point.step, point.value) for point in history) == expected
        assert [(point.step, point.value) for point in board.Scalars(name)] == expected


@pytest.mark.slow
def test_wandb_gets_the_rollouts_and_a_broken_tracker_ends_nothing(flags, tmp_path):
    options = flags("grpo.py", wandb_project="p", log_to=["mlflow"], max_steps=1)
    result = launch("grpo.py", env={"MLFLOW_TRACKING_URI": "no-such-scheme://x"}, **options).succeeded()
    assert "warning: mlflow failed" in result.output
    (table,) = (json.loads(path.read_text()) for path in result.dir.glob("wandb/offline-*/files/media/table/*"))
    logged = [json.loads(line)["completion"] for line in (result.dir / "rollouts.jsonl").read_text().splitlines()]
    assert [row[table["columns"].index("completion")] for row in table["data"]] == logged
