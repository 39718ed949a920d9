import hashlib
import json
import os
import pickle
import shutil
import signal
from pathlib import Path

import pytest
import tiny
import torch
from cases import exhaustive
from launching import Job, finish, launch, torchrun, wait_until
from safetensors.torch import load_file

from common.files import file_digest

# 11 rows in batches of 4: steps 4 and 7 start new epochs.
RUN = dict(max_steps=7, save_every=2, lr_schedule="cosine", warmup_steps=2, eval_size=1, eval_every=3, weight_decay=0.1)
STEP = "common.run.guards:check_finite"


def options_for(flags, script, **changes):
    return flags(script, **RUN | (dict(kl_coef=0.1) if script == "grpo.py" else {}) | changes)


def weights(result):
    return load_file(result.dir / "model/model.safetensors")


def assert_same_run(result, expected, tolerance=0.0):
    ours, theirs = (
        [{k: v for k, v in line.items() if not k.startswith("perf/")} for line in r.metrics] for r in (result, expected)
    )
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(weights(result), weights(expected), rtol=0, atol=tolerance)
    if (expected.dir / "rollouts.jsonl").exists():
        assert (result.dir / "rollouts.jsonl").read_text() == (expected.dir / "rollouts.jsonl").read_text()


def snapshot(folder):
    return {path: hashlib.md5(path.read_bytes()).digest() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def unbroken(flags, tmp_path):
    def run(script, ranks=1, **changes):
        return launch(
            script, ranks=ranks, **options_for(flags, script, run_dir=tmp_path / "unbroken", **changes)
        ).succeeded()

    return run


@pytest.mark.parametrize(
    ("script", "changes"),
    [
        ("dpo.py", dict(precision="bf16", optimizer_offload=True)),
        pytest.param("reward.py", dict(cpu_offload=True, activation_checkpointing=True), marks=pytest.mark.slow),
        pytest.param("sft.py", {}, marks=exhaustive),
        pytest.param("grpo.py", {}, marks=pytest.mark.slow),
        pytest.param("grpo.py", dict(lora_rank=2), marks=pytest.mark.slow),
    ],
)
def test_a_run_killed_again_and_again_ends_bit_identical(flags, unbroken, tmp_path, script, changes):
    options = options_for(flags, script, **changes)
    moments = [
        (STEP, 2),
        (STEP, 4),
        ("common.run.saving:publish", 1),
        ("common.model.weights.tensorfile:Stored.write", 5),
    ]
    for moment in moments:  # before any checkpoint, after one, during a save, and during the export
        killed = launch(script, hooks=[("signal_at", *moment)], **options)
        assert killed.codes == [-signal.SIGKILL] and not (killed.dir / "model").exists()
        with (killed.dir / "metrics.jsonl").open("a") as file:
            file.write('{"step": 9, "train/lo')
        shutil.rmtree(tmp_path / "cache")
    result = launch(script, **options).succeeded()
    assert "resuming after step 7" in result.output
    assert_same_run(result, unbroken(script, **changes))
    assert sorted(path.name for path in (result.dir / "checkpoints").iterdir()) == ["step-6", "step-7"]

    before = snapshot(result.dir)
    assert "already finished" in launch(script, **options).succeeded().output and snapshot(result.dir) == before


@pytest.mark.parametrize("script", ["dpo.py", pytest.param("reward.py", marks=exhaustive), "grpo.py"])
@pytest.mark.slow
def test_it_resumes_on_other_rank_counts_and_pack_sizes(flags, unbroken, script):
    options = options_for(flags, script)
    for ranks, pack_tokens in ((2, 2048), (3, 64)):
        stopped = launch(
            script, ranks=ranks, hooks=[("signal_at", STEP, 3, "SIGUSR1", 1)], pack_tokens=pack_tokens, **options
        )
        stopped.failed_with("Stopped by a signal", "which is saved")
    result = launch(script, **options).succeeded()
    assert "resuming after step 6" in result.output
    assert_same_run(result, unbroken(script), 1e-4)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
@pytest.mark.slow
def test_a_signal_saves_at_the_next_boundary_and_wandb_continues_the_same_run(flags, name):
    options = flags("reward.py", wandb_project="test" if name == "SIGTERM" else None)
    result = launch("reward.py", hooks=[("signal_at", STEP, 1, name)], **options).failed_with("after step 1")
    assert "resuming after step 1" in launch("reward.py", **options).succeeded().output
    if name == "SIGTERM":
        assert [path.name for path in result.dir.glob("wandb/offline-*/*.wandb")] == [
            f"run-{result.config['wandb_id']}.wandb"
        ] * 2


@pytest.mark.slow
def test_torchrun_passes_a_signal_on(flags):
    options = flags("reward.py", max_steps=100_000)
    process = torchrun("--standalone", "--nproc_per_node=2", "reward.py", **options)
    wait_until(lambda: (options["run_dir"] / "metrics.jsonl").stat().st_size)
    process.terminate()
    result = finish(process, options["run_dir"])
    assert result.codes != [0] and result.output.count("Stopped by a signal") == 1
    assert (result.dir / f"checkpoints/step-{result.metrics[-1]['step']}").is_dir()


@pytest.mark.parametrize(("hook", "phrase"), [("raise_at", "ValueError on rank 1"), ("signal_at", "Another rank died")])
@pytest.mark.slow
def test_one_failing_rank_of_three_ends_the_job_which_then_resumes(flags, unbroken, hook, phrase):
    options = options_for(flags, "dpo.py")
    arguments = (STEP, 4, 1) if hook == "raise_at" else (STEP, 4, "SIGKILL", 1)
    result = Job("dpo.py", ranks=3, hooks=[(hook, *arguments)], **options).wait(60)
    assert all(result.codes) and result.output.count("error: ") == 1 and phrase in result.output, result.output
    assert_same_run(launch("dpo.py", ranks=3, **options).succeeded(), unbroken("dpo.py", ranks=3))


@pytest.mark.slow
def test_a_full_disk_and_a_truncated_checkpoint_fall_back_to_the_one_before(flags, unbroken):
    options = options_for(flags, "reward.py")
    full = launch("reward.py", hooks=[("limit_file_size_at", "common.run.saving:Saver._write", 3, 100_000)], **options)
    full.failed_with("Step 6", "full disk", "step-4")
    os.truncate(next((full.dir / "checkpoints/step-4").glob("*.distcp")), 1000)
    result = launch("reward.py", **options).succeeded()
    assert "step-4 is damaged" in result.output and "resuming after step 2" in result.output
    assert_same_run(result, unbroken("reward.py"))


def test_changes_that_alter_the_result_are_refused_and_nothing_is_overwritten(flags, family, tmp_path):
    options = options_for(flags, "dpo.py")
    folder = launch("dpo.py", hooks=[("signal_at", STEP, 3)], **options).dir
    before = snapshot(folder)
    launch("dpo.py", **options | dict(lr=0.5, beta=0.2)).failed_with("--lr: 0.001 then, 0.5 now", "--beta: 0.1 then")
    launch("dpo.py", **options | dict(model=family("Llama", seed=1))).failed_with("--model")
    launch("reward.py", **options).failed_with("dpo.py then, reward.py now")
    moved = shutil.copy(options["data"], tmp_path / "moved.jsonl")
    tiny.write_rows(Path(options["data"]), tiny.pairs(11, seed=2))
    launch("dpo.py", **options).failed_with("--data", "other content")
    assert snapshot(folder) == before
    launch("dpo.py", **options | dict(data=moved)).succeeded()


def test_a_live_or_foreign_directory_is_refused(flags, tmp_path):
    options = flags("reward.py", max_steps=100_000)
    job = Job("reward.py", **options)
    wait_until(lambda: (job.dir / "metrics.jsonl").stat().st_size)
    launch("reward.py", **options).failed_with("Another process")
    job.processes[0].kill()
    job.wait()
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/config.json").write_text("{}")
    launch("reward.py", **options | dict(run_dir=tmp_path / "mine")).failed_with("not a plaintune run directory")
    assert [path.name for path in (tmp_path / "mine").iterdir()] == ["config.json"]


@pytest.mark.parametrize(("script", "changes", "ranks"), [("dpo.py", dict(lora_rank=2), 1), ("reward.py", {}, 2)])
def test_any_checkpoint_exports(flags, tmp_path, script, changes, ranks):
    short = launch(script, **flags(script, run_dir=tmp_path / "short", max_steps=2, **changes)).succeeded()
    long = launch(script, **flags(script, save_every=2, **changes)).succeeded()
    launch("sweeps.export", long.dir / "checkpoints/step-2", tmp_path / "out", ranks=ranks).succeeded()
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), weights(short), rtol=0, atol=0)


def test_no_code_runs_from_a_checkpoint_or_a_model(flags, tmp_path):
    marker = tmp_path / "ran"

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    options = flags("reward.py", save_every=1)
    folder = launch("reward.py", hooks=[("signal_at", STEP, 2)], **options).dir / "checkpoints/step-1"
    (folder / ".metadata").write_bytes(pickle.dumps(Payload()))
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["files"][".metadata"] = file_digest(folder / ".metadata")
    (folder / "manifest.json").write_text(json.dumps(manifest))
    launch("reward.py", **options).failed_with("not plain data")

    model = Path(tiny.save_model(tmp_path / "custom"))
    (model / "config.json").write_text(json.dumps({"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}))
    (model / "code.py").write_text(f"import os; os.mkdir({str(marker)!r})")
    launch("reward.py", **options | dict(model=model)).failed_with("never run")
    assert not marker.exists()
