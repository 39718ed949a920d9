import json
import math
import random
from pathlib import Path

import pytest
import tiny
from launching import ROOT, launch

from common.messages import Stop
from sweeps import power
from sweeps.converge import __main__ as converge
from sweeps.converge import mlperf

rcp_checker = pytest.importorskip("mlperf_logging.rcp_checker.rcp_checker")
PUBLISHED = Path(rcp_checker.__file__).parent / "training_6.1.0/rcps_qwen35_397b_grpo.json"


@pytest.fixture
def runs(tmp_path):
    """runs(name, [step at which each crosses 0.75, or None]) writes run directories."""

    def write(name, crossings, batch=10, steps=400, every=2, rows=2000, falling=False):
        for seed, at in enumerate(crossings):
            (folder := tmp_path / name / f"{batch}-{seed}").mkdir(parents=True)
            config = dict(format=1, script="reward.py", inputs={}, steps=steps, batch_size=batch, seed=seed)
            (folder / "config.json").write_text(json.dumps(config))
            curve = {step: 0.5 + 0.25 * min(1.5, step / at if at else 0) for step in range(0, steps + 1, every)}
            key = "eval/loss" if falling else "eval/accuracy"
            lines = [
                {"step": step, key: 1.5 - value if falling else value, "eval/count": rows}
                for step, value in curve.items()
            ]
            tiny.write_rows(folder / "metrics.jsonl", lines)
        return tmp_path / name

    return write


@pytest.fixture
def command(tmp_path, capsys):
    def call(name, *words):
        flag = "--reference" if name in ("check", "to-mlperf") else "--out"
        code = converge.main([name, *map(str, words), flag, str(tmp_path / "reference.json")])
        return code, capsys.readouterr().out

    return call


HEALTHY = [36, 38, 40, 40, 42, 46]


@pytest.mark.parametrize(
    ("crossings", "options", "code", "phrase"),
    [
        ([38, 40, 44], {}, 0, "PASS"),
        ([76, 80, 90], {}, 1, "2.06 times"),
        ([16, 18, 20], {}, 0, "suspiciously fast"),
        ([None] * 3, {}, 1, "at least"),
        ([40, 42, None], {}, 1, "well beyond"),
        ([None] * 3, dict(steps=20), 3, "stopped short"),
        ([36, 38, None], dict(steps=40), 3, "stopped short"),
        ([50], {}, 3, "more seed(s)"),
        ([38, 40, 44], dict(every=100), 3, "first evaluation"),
        ([38, 40, 44], dict(rows=8), 3, "more evaluation rows"),
        ([38, 40, 44], dict(batch=99), 3, "Record 6 seeds at 99"),
    ],
)
def test_verdicts(runs, command, tmp_path, crossings, options, code, phrase):
    assert command("record", runs("reference", HEALTHY), "--target", 0.75)[0] == 0
    found, output = command("check", runs("new", crossings, **options), "--plot", tmp_path / "plot.png")
    assert found == code and phrase in output, output
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_falling_metric_at_a_batch_size_between_two(runs, command, tmp_path):
    runs("reference", HEALTHY, batch=10, falling=True)
    command("record", runs("reference", HEALTHY, batch=40, falling=True), "--metric", "eval/loss", "--target", 0.75)
    stored = json.loads((tmp_path / "reference.json").read_text())
    assert (stored["format"], stored["goal"], stored["runs"][0]["samples"]) == (1, "min", 360)
    code, output = command("check", runs("new", [38, 40, 42], batch=20, falling=True))
    assert code == 0 and "interpolated" in output and "need 0.99 times" in output


def test_warnings_and_refusals_when_recording(runs, command):
    assert "coarser than" in command("record", runs("coarse", HEALTHY, every=30), "--target", 0.75)[1]
    assert "too small for this target" in command("record", runs("few", HEALTHY, rows=32), "--target", 0.5625)[1]
    with pytest.raises(Stop, match="never reach"):
        command("record", runs("short", [40, None]), "--target", 0.75)
    with pytest.raises(Stop, match="before any training"):
        command("record", runs("easy", HEALTHY), "--target", 0.5)


@pytest.mark.parametrize("spread", [0.02, 0.15, 0.4])
@pytest.mark.parametrize(
    ("gap", "checked_gap"), [(0.02, None), (0.25, None), (0.5, None), (1.0, None), (0.05, 0.7), (0.7, 0.05)]
)
def test_false_alarms_are_at_most_5_percent(spread, gap, checked_gap):
    assert power.simulate(1, spread, gap, checked_gap, trials=600)["regression"] <= 0.05


@pytest.mark.parametrize("gap", [0.05, 0.25])
def test_a_twofold_slowdown_is_caught_and_the_docs_give_the_rate(gap):
    caught = power.simulate(2, 0.15, gap)["regression"]
    assert caught >= 0.9
    row = next(
        line
        for line in (ROOT / "docs/convergence.md").read_text().splitlines()
        if line.startswith(f"| 15% | {gap:.0%} |")
    )
    assert row.split("|")[6].strip().startswith(f"{caught:.1%}")


@pytest.mark.slow
def test_real_runs_pass_and_fail_at_a_hundredth_of_the_rate(flags, tmp_path):
    data = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pairs(400))
    for name, lr, seeds in (("reference", 1e-3, range(4)), ("healthy", 1e-3, (7, 8, 9)), ("slow", 1e-5, (7, 8))):
        for seed in seeds:
            options = flags("reward.py", data=data, lr=lr, seed=seed, batch_size=8, eval_size=48, eval_every=2)
            launch(
                "reward.py",
                **options | dict(run_dir=tmp_path / name / str(seed), max_steps=60 if name == "slow" else 24),
            ).succeeded()
    path = tmp_path / "reference.json"
    launch(
        "sweeps.converge", "record", tmp_path / "reference", metric="eval/accuracy", target=0.9, out=path
    ).succeeded()
    assert launch("sweeps.converge", "check", tmp_path / "healthy", reference=path).codes == [3]  # too few seeds
    assert launch("sweeps.converge", "check", tmp_path / "healthy", reference=path, tolerated=3).codes == [0]
    assert launch("sweeps.converge", "check", tmp_path / "slow", reference=path).codes == [1]


def test_our_mlperf_verdict_is_the_real_checkers(tmp_path):
    generator, seen = random.Random(0), set()
    for _ in range(120):
        reference = {
            size: [round(mean * generator.uniform(0.9, 1.1)) for _ in range(6)]
            for size in (64, 128, 256, 512)
            for mean in [generator.uniform(1000, 1200) + 2 * size]
        }
        batch = generator.choice([32, 64, 100, 128, 200, 256, 512, 600])
        checked = [
            None if generator.random() < 0.15 else round(generator.uniform(700, 1300) + 2 * batch) for _ in range(3)
        ]
        (tmp_path / "rcps.json").write_text(
            json.dumps(mlperf.as_rcp_json(mlperf.BENCHMARK, reference, dict.fromkeys(reference, {})))
        )
        for index, at in enumerate(checked):
            (tmp_path / f"result_{index}.txt").write_text(
                mlperf.result_log(mlperf.BENCHMARK, batch, [(1, 0.0), (at or 9, 1.0)], at)
            )
        with (tmp_path / "rcps.json").open() as file:
            passed, message, _ = rcp_checker.check_directory(
                str(tmp_path), "training", "6.1.0", False, False, file, "pruned_rcps"
            )
        assert mlperf.verdict(mlperf.BENCHMARK, reference, batch, checked)[0] == passed
        seen.add((message, passed))
    assert {(message, passed) for message in ("RCP found", "RCP Interpolation") for passed in (True, False)} <= seen


def test_the_published_points_load_warn_and_catch_what_mlperf_passes(runs, command, tmp_path):
    _, output = command("from-mlperf", PUBLISHED, "--target", 0.75, "--first-eval", 2.5, 3840)
    assert "18 of 18 reference runs cross the target at their first evaluation" in output
    slow = runs("slow", [83 * math.ceil(2.5 + 3840 / 256)] * 3, batch=256, steps=1500, every=18)
    code, output = command("check", slow)
    assert code == 1 and "MLPerf's rule: passed" in output

    command("to-mlperf", slow, "--out", tmp_path / "logs")
    assert rcp_checker.check_directory(str(tmp_path / "logs"), "training", "6.1.0", False, False, None, "pruned_rcps")[
        0
    ]
    written, published = (json.loads(path.read_text()) for path in (tmp_path / "logs/rcps.json", PUBLISHED))
    assert all(
        written[name][key] == entry[key]
        for name, entry in published.items()
        for key in ("BS", "Hyperparams", "Epochs to converge")
    )


def test_a_reference_is_of_one_setting(runs, command):
    folder = runs("reference", HEALTHY)
    for rate, path in enumerate(sorted(folder.glob("*/config.json"))):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"lr": rate}))
    with pytest.raises(Stop, match="differ in more than their seed: lr 1"):
        command("record", folder, "--target", 0.75)
