"""--no-shuffle, --eval-from and --stop-at, and the report of flags that cannot count."""

import json

import pytest
from launching import launch
from test_resume import assert_same_run, snapshot

from common.data import Order
from common.data.order import Weighted
from common.flags import inert, parse
from sweeps.lib.command import import_script
from sweeps.run import check
from sweeps.run.spec import read_sweep


def test_without_shuffling_every_epoch_is_in_order():
    assert [Order(5, 2, 0, 2, None, False).rows(step) for step in range(1, 6)] == [[0, 1], [2, 3], [4], [0, 1], [2, 3]]
    assert [Weighted([2, 3], [1, 1], 2, 0, 1, 3, False).rows(step) for step in (1, 2, 3)] == [[0, 2], [1, 3], [0, 4]]


@pytest.mark.parametrize(
    ("script", "target"),
    [
        ("sft.py", "loss=99"),
        ("dpo.py", "eval/accuracy=0"),
        ("reward.py", "eval/margin:min=1e9"),
        ("grpo.py", "eval/pass@4=0"),
    ],
)
def test_a_run_ends_at_its_first_evaluation_that_reaches_the_target(flags, script, target):
    options = flags(script, max_steps=9, eval_size=2, eval_from=3, eval_every=2, stop_at=target, shuffle=False)
    options |= dict(max_staleness=1, logged_groups=4) if script == "grpo.py" else {}
    result = launch(script, **options).succeeded()
    assert ["eval/count" in record for record in result.metrics] == [False, False, True]
    assert json.loads((result.dir / "model/plaintune.json").read_text())["step"] == 3
    if script == "grpo.py":
        logged = map(json.loads, (result.dir / "rollouts.jsonl").read_text().splitlines())
        assert {line["row"] for line in logged if line["step"] == 2} == {4, 5, 6, 7}
    before = snapshot(result.dir)
    assert "already finished: it reached --stop-at in step 3" in launch(script, **options).succeeded().output
    assert snapshot(result.dir) == before


@pytest.mark.slow
def test_a_harder_target_goes_on_and_converge_counts_the_samples(flags, tmp_path):
    options = flags("sft.py", max_steps=8, eval_size=2, eval_every=1, save_every=9)
    whole = launch("sft.py", **options | dict(run_dir=tmp_path / "whole")).succeeded()
    losses = whole.series("eval/loss")
    for step in (2, 4):
        stopped = launch("sft.py", ranks=1, stop_at=f"eval/loss={losses[step] + 1e-6}", **options).succeeded()
        assert stopped.series("eval/loss") == losses[: step + 1]
    reference = tmp_path / "reference.json"
    launch("sweeps.converge", "record", stopped.dir, metric="eval/loss", target=losses[4], out=reference).succeeded()
    launch("sweeps.converge", "to-mlperf", stopped.dir, reference=reference, out=tmp_path / "mlperf").succeeded()
    log = (tmp_path / "mlperf/result_0.txt").read_text().splitlines()
    assert json.loads(reference.read_text())["runs"][0]["samples"] == 9 + 4 and '"samples_count": 13' in log[-2]
    assert '"success"' in log[-1] and " 1  " in launch("sweeps.report", stopped.dir, out=tmp_path).succeeded().output
    assert_same_run(launch("sft.py", **options).succeeded(), whole)


def test_a_target_that_the_starting_model_reaches(flags):
    launch("dpo.py", **flags("dpo.py", eval_size=2, stop_at="accuracy=0.5")).failed_with("nothing was trained")
    harder = launch("dpo.py", **flags("dpo.py", eval_size=2, stop_at="loss=0.001")).succeeded()
    assert harder.series("step") == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        (dict(stop_at="eval/loss<1"), "write METRIC=VALUE"),
        (dict(stop_at="train/loss=1"), "name an eval/ metric"),
        (dict(stop_at="eval/lost=1"), "no eval/lost is logged"),
        (dict(stop_at="eval/loss=1", eval_size=0), "--stop-at needs rows"),
    ],
)
def test_a_target_that_cannot_be_used(flags, changes, phrase):
    launch("sft.py", **flags("sft.py", **dict(eval_size=2) | changes)).failed_with(phrase)


@pytest.mark.parametrize(
    ("script", "words", "in_vain", "remedy"),
    [
        ("grpo.py", "--clip-low 0.1 --clip-high 0.3", "--clip-low 0.1 and --clip-high 0.3", "--minibatches 2"),
        ("grpo.py", "--loss cispo", "--loss cispo", "--updates-per-step 2"),
        ("grpo.py", "--loss gspo", "--loss gspo", "--minibatches 2"),
        ("grpo.py", "--no-inflight-updates", "--no-inflight-updates", "--max-staleness 1"),
        ("grpo.py", "--eval-greedy --eval-top-p 0.5", "--eval-top-p 0.5", "--no-eval-greedy"),
        ("grpo.py", "--engine-sync nccl", "--engine-sync nccl", "--engine URL"),
        ("grpo.py", "--tool-timeout 5", "--tool-timeout 5.0", "--agent a.py:f"),
        ("grpo.py", "--eval-size 0 --pass-reward 2", "--pass-reward 2.0", "--eval-size 4"),
        ("dpo.py", "--max-steps 5 --epochs 2", "--epochs 2.0", "--max-steps None"),
        ("dpo.py", "--no-shuffle --seed 3", "--seed 3", "--lora-rank 2"),
        ("sft.py", "--max-steps 5 --warmup-steps 5 --lr-schedule cosine", "--lr-schedule cosine", "--max-steps 9"),
        ("sft.py", "--eval-only --lr 1", "--lr 1.0", "--no-eval-only"),
        ("reward.py", "--max-steps 5 --eval-from 6 --stop-at loss=0", "--stop-at loss=0", "--max-steps 6"),
        ("reward.py", "--cpu-offload --optimizer-offload", "--optimizer-offload", "--no-cpu-offload"),
    ],
)
def test_a_flag_that_cannot_count_is_reported_until_it_can(monkeypatch, script, words, in_vain, remedy):
    monkeypatch.setattr(inert, "warn_once", (said := []).append)
    for more in ("", remedy):
        inert.report(parse(import_script(script).Args, f"--model m {words} {more}".split()))
    (warning,) = said
    assert warning.startswith(f"{in_vain} cannot affect this run") and "it needs" in warning


def test_a_run_reports_it_once_and_is_the_same_as_without(flags, tmp_path):
    plain = launch("grpo.py", **flags("grpo.py", loss="grpo", run_dir=tmp_path / "plain")).succeeded()
    result = launch("grpo.py", **flags("grpo.py", loss="gspo", clip_low=0.5)).succeeded()
    assert result.output.count("cannot affect this run") == 2 and "cannot affect" not in plain.output
    assert result.series("train/grad_norm") == pytest.approx(plain.series("train/grad_norm"), rel=1e-4)


@pytest.mark.parametrize(("minibatches", "duplicates"), [(1, 6), (2, 0)])
def test_a_sweep_says_which_trials_are_the_same_run(tmp_path, capsys, minibatches, duplicates):
    grid = {"loss": ["dapo", "cispo", "grpo", "gspo"], "clip_high": [0.2, 0.3]}
    spec = dict(script="grpo.py", flags=dict(model="m", minibatches=minibatches), grid=grid)
    (path := tmp_path / "sweep.yaml").write_text(json.dumps(spec))
    check.validate(read_sweep(path, {}), path, tmp_path)
    assert capsys.readouterr().out.count("are the same run") == duplicates
