"""Nothing that a run wrote goes until what follows it is sure, and nothing stale passes as fresh."""

import json
import os
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from launching import Job, launch, wait_until
from safetensors.torch import load_file, save_file
from test_resume import STEP, assert_same_run, snapshot, weights

from common.files import read_json
from common.model.weights.note import is_whole
from common.run import tracker


def steps_of(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("checkpoints/step-*"))


def test_a_lower_keep_checkpoints_deletes_none_that_were_kept(flags):
    options = flags("reward.py", save_every=1)
    launch("reward.py", keep_checkpoints=100, **options).succeeded()
    for length in (6, 7):
        folder = launch("reward.py", **options | dict(max_steps=length)).succeeded().dir
        assert steps_of(folder) == [1, 2, 3, length - 1, length]


@pytest.mark.parametrize("finished", [True, False])
def test_a_run_without_its_checkpoints_does_not_start_again(flags, finished):
    options = flags("reward.py", save_every=1, max_steps=4)
    folder = launch("reward.py", hooks=[] if finished else [("signal_at", STEP, 4)], **options).dir
    shutil.rmtree(folder / "checkpoints")
    before, refused = snapshot(folder), launch("reward.py", ranks=2, **options | dict(max_steps=6))
    assert refused.codes == [1, 1] and "no whole checkpoint" in refused.output and snapshot(folder) == before


def test_a_start_that_fails_changes_nothing_and_replaced_lines_are_kept(flags):
    options = flags("reward.py", save_every=2, max_steps=4)
    killed = launch("reward.py", hooks=[("signal_at", STEP, 4)], **options)
    before, lines = snapshot(killed.dir), killed.metrics
    failed = launch(
        "reward.py", hooks=[("raise_at", "common.run.checkpoint:restore", 1)], **options | dict(max_steps=6)
    )
    assert failed.codes == [1] and snapshot(killed.dir) == before
    launch("reward.py", **options).succeeded()
    assert json.loads((killed.dir / "replaced/metrics.jsonl").read_text()) == lines[2]


def test_a_second_export_to_one_folder_is_refused(flags, tmp_path):
    run = launch("reward.py", **flags("reward.py", save_every=3)).succeeded()
    command, waiting = ("sweeps.export", run.dir / "checkpoints/step-3", tmp_path / "out"), tmp_path / "waiting"
    first = Job(*command, hooks=[("wait_at", "common.model.weights.tensorfile:Stored.write", 9, str(waiting))])
    wait_until(waiting.exists)
    launch(*command).failed_with("Another process is writing")
    waiting.unlink()
    first.wait().succeeded()
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), weights(run), rtol=0, atol=0)


@pytest.mark.slow
def test_init_from_is_known_by_its_content(flags, tmp_path):
    first = flags("reward.py", run_dir=tmp_path / "first", save_every=1, keep_checkpoints=1)
    launch("reward.py", **first).succeeded()
    second = flags("reward.py", init_from=tmp_path / "first", save_every=1)
    launch("reward.py", hooks=[("signal_at", STEP, 2, "SIGTERM")], **second)
    launch("reward.py", **first | dict(max_steps=4)).succeeded()
    began_at = tmp_path / "first/checkpoints/step-3"
    launch("reward.py", **second).failed_with("--init-from: the checkpoint differs", str(began_at))
    resumed = launch("reward.py", **second | dict(init_from=began_at)).succeeded()  # which is gone by now
    other = launch("reward.py", **second | dict(run_dir=tmp_path / "other")).succeeded()
    assert "resuming" in resumed.output and resumed.config["inputs"]["init_from"] != other.config["inputs"]["init_from"]


@pytest.mark.parametrize(("goal", "finished"), [("min", False), ("max", False), ("min", True)])
@pytest.mark.slow
def test_keep_best_that_comes_late_has_the_best_step_that_can_still_be_had(flags, tmp_path, goal, finished):
    options = flags("reward.py", save_every=1, keep_checkpoints=9, eval_size=3, eval_every=1, max_steps=5, lr=0.02)
    launch("reward.py", hooks=[] if finished else [("signal_at", STEP, 4, "SIGTERM")], **options)
    late = launch("reward.py", keep_best=f"eval/loss:{goal}", **options).succeeded()
    always = launch("reward.py", keep_best=f"eval/loss:{goal}", **options | dict(run_dir=tmp_path / "always"))
    assert_same_run(late, always.succeeded())
    best = {"min": min, "max": max}[goal](late.metrics, key=lambda line: line["eval/loss"])
    assert read_json(late.dir / "best/plaintune.json")["step"] == best["step"]
    torch.testing.assert_close(
        *(load_file(run.dir / "best/model.safetensors") for run in (late, always)), rtol=0, atol=0
    )


@pytest.mark.slow
def test_every_file_of_an_export_is_checked(flags, tmp_path):
    options = flags("dpo.py", save_every=3, lora_rank=2)
    folder = launch("dpo.py", **options).succeeded().dir
    for path in (path for path in folder.glob("model/*") if path.name != "README.md"):
        copy = Path(shutil.copytree(folder / "model", tmp_path / f"copy-{path.name}"))
        assert is_whole(copy)
        (copy / path.name).write_bytes(path.read_bytes()[:-8] + bytes(8))
        assert not is_whole(copy), path.name
    for name in ("model/tokenizer.json", "adapter/adapter_model.safetensors"):
        content = (folder / name).read_bytes()
        os.truncate(folder / name, 100)
        assert "is not whole" in launch("dpo.py", **options).succeeded().output
        assert (folder / name).read_bytes() == content


def test_an_export_of_an_earlier_release_is_checked_too(tmp_path):
    copy = Path(shutil.copytree(Path(__file__).parents[1] / "stored/format-1/runs/dpo/model", tmp_path / "model"))
    assert is_whole(copy)
    os.truncate(copy / "tokenizer.json", 100)
    assert not is_whole(copy)


@pytest.mark.parametrize(
    ("place", "ranks", "changes"),
    [("_write_tokenizer", 1, {}), ("_write_adapter", 1, dict(lora_rank=2)), ("write_weights", 2, {})],
)
@pytest.mark.slow
def test_a_full_disk_in_an_export_is_one_message_and_a_checkpoint(flags, place, ranks, changes):
    hooks = [("fill_disk_in", f"common.model.weights.export:{place}", 1)]
    result = launch("dpo.py", ranks=ranks, hooks=hooks, **flags("dpo.py", **changes))
    result.failed_with("could not be written", "full disk", "resumes after step 3")
    assert not list(result.dir.rglob("*.partial")) and not (result.dir / "adapter").exists()
    assert "resuming after step 3" in launch("dpo.py", **flags("dpo.py", **changes)).succeeded().output


def test_a_full_disk_at_the_best_model_keeps_the_one_before(flags):
    options = flags("sft.py", eval_size=3, eval_every=1, keep_best="eval/loss")
    result = launch("sft.py", hooks=[("fill_disk_in", "common.model.weights.export:_write_tokenizer", 2)], **options)
    result.failed_with("best could not be written", "resumes after step 1")
    assert is_whole(result.dir / "best") and not list(result.dir.rglob("*.partial"))


@pytest.mark.slow
def test_a_signal_during_sampling_saves_the_step_before(flags, tmp_path):
    data = tiny.write_rows(tmp_path / "sums.jsonl", [row | {"answer": "4"} for row in flags.rows])
    options = flags("grpo.py", data=data, reward=["math"], max_new_tokens=100)
    hooks = [("signal_at", "common.rollouts.collector:Collector.collect", 2, "SIGTERM")]
    hooks.append(("count_calls", "common.rollouts.rewards.functions:RewardFunction.score"))
    hooks.append(
        ("plant", "common.rollouts.sampling.builtin.decoding:ContinuousBatch.step", "__import__('time').sleep(0.02)")
    )
    hooks.append(("count_calls", "common.rollouts.collector:Collector.collect"))
    result = launch("grpo.py", hooks=hooks, **options).failed_with("given up", "resumes after step 1")
    assert (
        steps_of(result.dir) == [1] and "RewardFunction.score" not in result.output.rpartition("Collector.collect")[2]
    )


def test_tensors_that_training_does_not_use_are_copied_through(flags, family, tmp_path):
    model = Path(shutil.copytree(family("Qwen3.5 multimodal"), tmp_path / "base"))
    extra = {"mtp.fc.weight": torch.randn(32, 64).bfloat16(), "mtp.scale": torch.tensor(2.0)}
    save_file(load_file(model / "model.safetensors") | extra, model / "model.safetensors", {"format": "pt"})
    config = read_json(model / "config.json") | {"auto_map": {"AutoConfig": "code.Config"}}
    (model / "config.json").write_text(json.dumps(config))
    result = launch("sft.py", ranks=2, **flags("sft.py", model=model, max_steps=1)).succeeded()
    torch.testing.assert_close({name: weights(result)[name] for name in extra}, extra, rtol=0, atol=0)
    assert "auto_map" not in read_json(result.dir / "model/config.json")


@pytest.mark.slow
def test_a_new_directory_may_take_a_while_to_show_on_another_node(flags):
    launch("reward.py", ranks=2, hooks=[("cache_misses", 1, 2)], **flags("reward.py", save_every=1)).succeeded()


def test_a_slow_tracker_gets_every_step_in_the_end(tmp_path, monkeypatch):
    kept, may_answer = [], threading.Event()
    target = SimpleNamespace(log=lambda line, _: may_answer.wait() and kept.append(line["step"]), finish=kept.append)
    monkeypatch.setitem(tracker.CLIENTS, "slow", lambda *_: target)
    monkeypatch.setattr(tracker, "_SHORT_WAIT_SECONDS", 0.01)
    slow = tracker.Tracker("slow", {}, tmp_path, 0)
    for step in range(1, 4):
        slow.log({"step": step}, [])
    assert not kept
    may_answer.set()
    slow.finish()
    assert kept == [1, 2, 3, False]


def test_the_best_model_is_checked_and_outlives_a_change_of_metric(flags):
    options = flags("sft.py", eval_size=3, eval_every=1, save_every=1, keep_best="loss")
    run = launch("sft.py", **options).succeeded().dir
    whole = (run / "best/tokenizer.json").read_bytes()
    (run / "best/tokenizer.json").write_bytes(whole[:9])
    assert "is not whole" in launch("sft.py", **options).succeeded().output
    assert (run / "best/tokenizer.json").read_bytes() == whole
    lowest = (run / "best/model.safetensors").read_bytes()
    launch("sft.py", **options | dict(keep_best="loss:max")).succeeded()
    assert (
        (run / "earlier-best/model.safetensors").read_bytes() == lowest != (run / "best/model.safetensors").read_bytes()
    )
