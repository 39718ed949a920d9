"""No work is lost to a signal, a tracker or a closed pipe, and nothing stale passes as fresh."""

import json
import os
import shutil
import signal
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
from launching import ROOT, Job, launch, wait_until
from test_resume import STEP, assert_same_run, snapshot, weights

from common import records
from common.run import directory, logs, tracker

FUNCTIONS = "tests/reward_functions.py"


def family_of(pid):
    children = [int(word) for path in Path(f"/proc/{pid}/task").glob("*/children") for word in path.read_text().split()]
    return [pid, *(descendant for child in children for descendant in family_of(child))]


@pytest.mark.slow
def test_term_to_every_process_leaves_a_checkpoint_that_resumes_bit_identically(flags, tmp_path):
    data = tiny.write_rows(tmp_path / "sums.jsonl", [row | {"answer": "\\sqrt{4}"} for row in flags.rows])
    options = flags("grpo.py", data=data, reward=["math", f"{FUNCTIONS}:low_ids"], max_steps=6, max_new_tokens=40)
    hooks = [("wait_at", STEP, 3, str(tmp_path / "waiting"))]
    job = Job("grpo.py", ranks=2, hooks=hooks, wandb_project="test", **options)
    wait_until((tmp_path / "waiting").exists)
    everyone = [pid for process in job.processes for pid in family_of(process.pid)]
    commands = "".join(Path(f"/proc/{pid}/cmdline").read_text() for pid in everyone)
    assert "math_child" in commands and "wandb" in commands
    for pid in everyone:
        os.kill(pid, signal.SIGTERM)
    (tmp_path / "waiting").unlink()
    stopped = job.wait(60)
    assert all(stopped.codes) and "after step 3, which is saved" in stopped.output, stopped.output
    unbroken = launch("grpo.py", ranks=2, **options | dict(run_dir=tmp_path / "unbroken")).succeeded()
    assert_same_run(launch("grpo.py", ranks=2, **options).succeeded(), unbroken)


def test_a_closed_pipe_ends_nothing(flags):
    result = launch("dpo.py", hooks=[("close_the_pipe",)], **flags("dpo.py", eval_size=2)).succeeded()
    assert weights(result) and not result.output


def test_wandb_keeps_replayed_steps_and_may_fail_at_any_time(tmp_path, monkeypatch, capsys):
    kept = []

    def log(record, step, commit):
        if record["step"] == 9:
            raise BrokenPipeError
        if step >= 5 + len(kept):  # as the service does, which has had steps 0 to 4
            kept.append(record["step"])

    def init(mode, **_):
        assert mode == "offline", "no network"
        return SimpleNamespace(step=5, log=log, define_metric=lambda *_, **__: None)

    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=init))
    wandb = tracker.Tracker("wandb", {"wandb_project": "p", "wandb_id": "1"}, tmp_path, 0)
    for step in range(3, 12):
        wandb.log({"step": step}, [])
    wandb.finish()
    assert kept == [3, 4, 5, 6, 7, 8, 10, 11] and "wandb did not get 1 step" in capsys.readouterr().out


@pytest.mark.parametrize("ranks", [[1], [0, 1]])
def test_an_error_in_the_self_check_ends_the_job_and_names_the_switches(flags, ranks):
    hooks = [("raise_at", "common.model.layers.head:Head.logprobs", 1, rank) for rank in ranks]
    result = Job("dpo.py", ranks=2, hooks=hooks, **flags("dpo.py", max_steps=1)).wait(90)
    result.failed_with("raised ValueError in", "the first cause", "PLAINTUNE_DISABLE")


@pytest.mark.parametrize(
    ("moment", "ranks"), [("common.run:Run.finish", 1), ("common.model.weights.tensorfile:Stored.write", 2)]
)
def test_a_signal_after_the_last_step_saves_a_checkpoint_that_the_same_command_exports(flags, moment, ranks):
    options = flags("sft.py", save_every=0, max_steps=2)
    stopped = launch("sft.py", ranks=ranks, hooks=[("signal_at", moment, 1, "SIGTERM")], **options)
    stopped.failed_with("before the model was exported", "after step 2, which is saved")
    assert "resuming after step 2" in launch("sft.py", **options).succeeded().output
    assert (stopped.dir / "model/model.safetensors").is_file()


def test_finished_means_this_code_and_a_whole_model(flags, tmp_path):
    script, rewards = (Path(shutil.copy(ROOT / name, tmp_path)) for name in ("grpo.py", FUNCTIONS))
    options = flags("grpo.py", reward=[f"{rewards}:low_ids"], max_steps=2, save_every=None)
    result = launch(script, **options).succeeded()
    trained, before = weights(result), snapshot(result.dir)
    for path, old, new in ((rewards, "[sum(token", "[-sum(token"), (script, "-torch.where", "torch.where")):
        path.write_text((text := path.read_text()).replace(old, new))
        again = launch(script, **options)
        assert again.codes == [1] and f"The code of {path.name} has changed" in again.output
        path.write_text(text)
    assert snapshot(result.dir) == before
    (result.dir / "model/model.safetensors").unlink()
    assert "resuming after step 2" in launch(script, **options).succeeded().output
    assert all(value.equal(trained[name]) for name, value in weights(result).items()) and len(result.metrics) == 2
    (copy := Path(shutil.copytree(result.dir / "model", tmp_path / "copy"))).joinpath("tokenizer.json").unlink()
    assert directory.is_whole(result.dir / "model") and not directory.is_whole(copy)
    os.truncate(result.dir / "model/model.safetensors", 5000)
    assert not directory.is_whole(result.dir / "model")


def test_the_reference_cache_may_be_damaged_or_unwritable(flags, tmp_path):
    first = launch("dpo.py", **flags("dpo.py", run_dir=tmp_path / "first")).succeeded()
    damaged, *others = (tmp_path / "cache/reference").glob("*/*")
    damaged.write_bytes(damaged.read_bytes()[:-2] + b"\x00\xc2")
    for path in others:
        path.unlink()
        path.mkdir()
    second = launch("dpo.py", **flags("dpo.py")).succeeded()
    assert_same_run(second, first)
    assert "The cache cannot be written" in second.output


def test_a_stall_is_counted_across_a_resume_without_reading_the_old_steps(flags):
    options = flags("grpo.py", reward=[f"{FUNCTIONS}:constant"], max_stalled_steps=4, max_steps=9)
    launch("grpo.py", hooks=[("signal_at", STEP, 2, "SIGTERM"), ("fixed_completions",)], **options)
    hooks = [("count_calls", "common.records:read_lines"), ("fixed_completions",)]
    assert "[called" not in launch("grpo.py", hooks=hooks, **options).failed_with("Step 4: for 4 steps").output


def test_cutting_back_a_long_log_reads_only_its_end(tmp_path):
    lines = [json.dumps({"step": step, "text": "a" * 200}) + "\n" for step in range(20_000)]
    for name in logs.LOG_FILES:
        (tmp_path / name).write_text("".join(lines) + '{"step": 200')
    tracemalloc.start()
    last, offset = logs.rewind(tmp_path, 19_990)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000 and (last["step"], offset) == (19_990, sum(map(len, lines[:19_990])))
    assert all((tmp_path / name).read_text() == "".join(lines[:19_991]) for name in logs.LOG_FILES)
    (tmp_path / "metrics.jsonl").write_text("\ufeff" + lines[0] + lines[1].strip())
    assert logs.rewind(tmp_path, 5)[0]["step"] == 1 and len(records.read_lines(tmp_path / "metrics.jsonl")) == 2
    assert (tmp_path / "metrics.jsonl").read_text().endswith("\n")
