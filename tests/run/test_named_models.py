"""Wherever a model is named, a run directory, a checkpoint and an adapter work."""

import shutil

import pytest
import tiny
from launching import launch

from common.hub import ModelSource
from common.messages import Stop


def test_a_checkpoint_is_the_model_of_its_step(flags, tmp_path):
    first = launch("sft.py", **flags("sft.py", run_dir=tmp_path / "first", save_every=3, lr=0.01)).succeeded().dir
    checkpoint, export = first / "checkpoints/step-3", first / "exports/step-3"
    assert ModelSource(str(first)).folder == first / "model"
    with pytest.raises(Stop, match="sweeps.export"):
        ModelSource(str(checkpoint))
    result = launch("dpo.py", **flags("dpo.py", model=checkpoint, ref_model=first, max_steps=1)).succeeded()
    assert "Exporting" in result.output and result.series("train/margin") == [0]
    assert result.config["inputs"]["model"] == result.config["inputs"]["ref_model"]
    assert (export / "model.safetensors").read_bytes() == (first / "model/model.safetensors").read_bytes()
    shutil.rmtree(checkpoint)  # as --keep-checkpoints would
    assert ModelSource(str(checkpoint)).folder == export
    shutil.rmtree(first / "model")
    for name, message in ((first, "has no model yet"), (first / "checkpoints/step-9", "There is no checkpoint")):
        with pytest.raises(Stop, match=message):
            ModelSource(str(name))


@pytest.mark.slow
def test_a_teacher_and_a_reward_model_by_any_name(flags, tmp_path):
    options = dict(lora_rank=4, lr=0.03, save_every=3)
    teacher = launch("sft.py", **flags("sft.py", run_dir=tmp_path / "teacher", **options)).succeeded().dir
    judge = launch("reward.py", **flags("reward.py", run_dir=tmp_path / "judge", **options)).succeeded().dir
    results = []
    for name, ranks in ((".", 1), ("checkpoints/step-3", 2), ("adapter", 1)):
        named = dict(teacher=teacher / name, reward=[f"model:{judge / name}"], run_dir=tmp_path / str(len(results)))
        results.append(launch("distill.py", ranks=ranks, **flags("distill.py", max_steps=1, **named)).succeeded())
    for metric in ("train/loss", "train/reward"):
        assert [result.series(metric)[0] for result in results] == pytest.approx(
            results[0].series(metric) * 3, abs=1e-4
        )


@pytest.mark.slow
def test_an_export_follows_a_checkpoint_that_was_written_again(flags, tmp_path):
    held = tiny.write_rows(tmp_path / "held.jsonl", tiny.pairs(4, seed=1))
    losses = []
    for lr in (0.01, 0.001):
        first = launch("dpo.py", **flags("dpo.py", run_dir=tmp_path / "first", save_every=3, lr=lr)).succeeded().dir
        if losses:
            (tmp_path / "exports").rename(first / "exports")
        options = flags("dpo.py", model=first / "checkpoints/step-3", run_dir=tmp_path / str(lr), eval_data=held)
        losses += launch("dpo.py", **options | {"eval_only": True}).succeeded().series("eval/loss")
        (first / "exports").rename(tmp_path / "exports")
        shutil.rmtree(first)
    assert losses[0] != losses[1]
