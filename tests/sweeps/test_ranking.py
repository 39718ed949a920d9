"""The report ranks runs only by honest figures that are on one scale."""

import csv
import json

import pytest
from launching import launch

from common.messages import Stop
from common.run.results import Best, Target

COSTS = "tests/players.py:CostsOneAMove"


@pytest.fixture
def report(tmp_path):
    def write(name, lines, by_row=None, **flags):
        (folder := tmp_path / "runs" / name).mkdir(parents=True)
        config = dict(format=1, script="grpo.py", steps=lines[-1]["step"], batch_size=4, seed=0, note=name)
        config |= {"inputs": {"model": "m", "eval_data": "e"}, "passed-checks": True, "free-flags": []} | flags
        (folder / "config.json").write_text(
            json.dumps({key: value for key, value in config.items() if value is not ...})
        )
        (folder / "data_report.json").write_text("{}")
        (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        if by_row:
            evaluation = dict(format=1, step=lines[-1]["step"], rows="r", values=by_row, worst=[])
            (folder / "evaluation.json").write_text(json.dumps(evaluation))

    def ranks(**options):
        write.output = launch("sweeps.report", tmp_path / "runs", **options).succeeded().output
        with (tmp_path / "runs/report.csv").open() as file:
            return {row["runs"]: row["rank"] for row in csv.DictReader(file)}

    write.ranks = ranks
    return write


def evaluated(step, **figures):
    return {"step": step, "eval/count": 9} | {f"eval/{name}": value for name, value in figures.items()}


@pytest.mark.parametrize("shown", [dict(reward=0), dict(reward=0.1, min_reward=0), dict(min_reward=-1)])
def test_failures_never_lead_where_any_run_has_costs(report, shown):
    report("fails", [evaluated(0, reward=-4), evaluated(5, failed=0.9, **shown)])
    report("wins", [evaluated(0, reward=-4), evaluated(5, reward=-2, failed=0)])
    assert (
        report.ranks() == {"wins": "1", "fails": ""}
        and "no honest score for their failed episodes: fails" in report.output
    )


@pytest.mark.parametrize(("low", "flags"), [(0.2, {}), (-7, dict(failure_reward=-9))])
def test_failures_are_ranked_where_they_have_a_score(report, low, flags):
    report("fails", [evaluated(5, reward=low, failed=0.5)], **flags)
    report("wins", [evaluated(5, reward=0.6, failed=0)], **flags)
    assert report.ranks() == {"wins": "1", "fails": "2"}


@pytest.mark.parametrize(
    ("metric", "first", "second", "cause"),
    [
        ("reward", dict(temperature=0.3), dict(temperature=1.0), "--eval-temperature"),  # as 0.2.0 evaluated
        ("reward", dict(max_new_tokens=64), dict(max_new_tokens=512), "--eval-max-new-tokens"),
        ("reward", dict(failure_reward=-1), dict(failure_reward=-5), "--failure-reward"),
        ("pass@1", dict(pass_reward=0.5), dict(pass_reward=1), "--pass-reward"),
        ("loss", dict(beta=0.1), dict(beta=0.5), "--beta"),
        ("margin", dict(beta=0.1), dict(beta=0.5), "--beta"),
        ("loss", dict(teacher="a"), dict(teacher="b"), "--teacher"),
        ("accuracy", {}, dict(inputs={"model": "m", "eval_data": "other"}), "the rows or tokens that they evaluate"),
    ],
)
def test_runs_whose_metric_means_different_things_are_not_ranked(report, metric, first, second, cause):
    report("a", [evaluated(5, **{metric: 0.4})], **first)
    report("b", [evaluated(5, **{metric: 0.6})], **second)
    assert report.ranks(metric=f"eval/{metric}") == {"a": "", "b": ""}
    assert f"They differ in {cause}" in report.output and "lead" not in report.output


@pytest.mark.parametrize(
    ("start", "model", "is_ranked"), [(0.2, "m", False), (1.0001, "m", True), (0.2, "other", True)]
)
def test_a_forks_flag_that_changes_the_scale_shows_at_step_0(report, start, model, is_ranked):
    report("learns", [evaluated(0, loss=1.0), evaluated(5, loss=0.5)])
    report("stays", [evaluated(0, loss=start), evaluated(5, loss=start)], inputs={"model": model, "eval_data": "e"})
    assert all(report.ranks().values()) == is_ranked == ("at step 0 is" not in report.output)


def test_a_run_that_a_guard_stopped_at_its_end_is_not_ranked(report, flags, tmp_path):
    options = flags(
        "grpo.py", reward=["tests/reward_functions.py:constant"], run_dir=tmp_path / "runs/flat", max_steps=1
    )
    launch("grpo.py", **options).failed_with("the gradient was zero")
    report("stored", [{"step": 1, "train/reward": 1, "train/grad_norm": 0}], **{"passed-checks": ...})
    assert report.ranks(metric="train/reward") == {"flat": "", "stored": ""}


@pytest.mark.parametrize(("gain", "verdict"), [(0.3, "leads the next beyond the noise"), (0.001, "cannot be told")])
def test_two_fixed_models_get_one_verdict(report, gain, verdict):
    for name, values in (("a", [1, 2, 3, 4]), ("b", [1.01 + gain, 1.99 + gain, 3.02 + gain, 3.98 + gain])):
        report(name, [evaluated(0, loss=sum(values) / 4)], {"eval/loss": values}, eval_only=True)
    assert report.ranks() == {"a": "1", "b": "2"} and verdict in report.output
    assert report.output.count("paired difference") == 1 and "seed" not in report.output.partition("\n")[2]


def test_no_best_is_kept_and_no_target_is_met_by_a_reward_that_hides_failures(tmp_path):
    failing, finishing = evaluated(0, reward=0, failed=1, finished_reward=1), evaluated(2, reward=-3, failed=0)
    assert [Target("eval/reward=-4", {}).is_met_by(line) for line in (failing, finishing)] == [False, True]
    assert Target("eval/reward=-4", {"failure_reward": 0}).is_met_by(failing)
    assert not Target("eval/finished_reward:max=0.5", {"failure_reward": 0}).is_met_by(failing)
    best = Best("eval/reward", {})
    (tmp_path / "plaintune.json").write_text(json.dumps({"evaluation": failing}))
    best.see_reward(-3)
    assert best.is_beaten_by(finishing, tmp_path) and not best.is_beaten_by(failing, tmp_path / "none")
    with pytest.raises(Stop, match="no eval/other is logged"):
        Best("eval/other", {}).is_beaten_by(failing, tmp_path)


@pytest.mark.parametrize("failure_reward", [None, -20])
def test_an_evaluation_with_costs_and_failures_has_a_mean_only_with_a_failure_reward(flags, model, failure_reward):
    options = flags("grpo.py", model=model, environment=COSTS, reward=None, max_turns=2, max_new_tokens=60, max_steps=1)
    options |= dict(eval_size=4, keep_best="eval/reward") | (dict(failure_reward=-20) if failure_reward else {})
    result = launch("grpo.py", hooks=[("fixed_completions",)], **options).succeeded()
    line = result.metrics[0]
    assert 0 < line["eval/failed"] < 1 and -2 <= line["eval/finished_reward"] <= -1
    assert (
        (result.dir / "best").exists()
        == ("eval/reward" in line)
        == ("eval/task_reward" in line)
        == bool(failure_reward)
    )
    if failure_reward:
        expected = -20 * line["eval/failed"] + line["eval/finished_reward"] * (1 - line["eval/failed"])
        assert line["eval/reward"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("script", "metric", "other"),
    [
        ("grpo.py", "eval/reward", dict(temperature=0.2)),
        ("distill.py", "eval/loss", dict(temperature=0.2, divergence="jsd")),
    ],
)
def test_an_evaluation_follows_no_training_flag(flags, tmp_path, script, metric, other):
    options = flags(script, eval_size=3, eval_only=True)
    usual = launch(script, **options).succeeded().series(metric)
    changed = launch(script, **options | other | dict(run_dir=tmp_path / "other")).succeeded().series(metric)
    assert changed == pytest.approx(usual, rel=1e-6)
