import csv
import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import yaml
from cases import exhaustive
from launching import ROOT, Job, finish, launch, torchrun, wait_until
from torch.distributed.run import get_args_parser

from common.messages import Stop
from common.rollouts.sampling.vllm.servers import GUARD
from sweeps.lib.command import import_script
from sweeps.lib.results import Result
from sweeps.report import ranking, significance
from sweeps.run import __main__ as run
from sweeps.run.spec import read_sweep

HOSTILE = "=HYPERLINK(1) <img src=x onerror=alert(1)> $(touch pwned); `touch pwned`"


@pytest.fixture
def sweep_file(tmp_path):
    def write(spec):
        (tmp_path / "sweep.yaml").write_text(
            spec if isinstance(spec, str) else yaml.safe_dump(json.loads(json.dumps(spec, default=str)))
        )
        return tmp_path / "sweep.yaml"

    return write


@pytest.mark.slow
def test_a_killed_sweep_continues_and_a_failed_trial_stops_no_other(flags, sweep_file, tmp_path):
    fixed = flags("reward.py", run_dir=None, lr=None, max_steps=60, eval_size=3)
    fixed["data"] = shutil.copy(fixed["data"], tmp_path / HOSTILE)
    fork = shutil.copy(ROOT / "reward.py", tmp_path / "fork.py")
    path, out = (
        sweep_file(dict(script=fork.name, flags=fixed, grid=dict(lr=[1e-3, 1e-30]), seeds=[0])),
        tmp_path / "out",
    )
    job = Job("sweeps.run", path, out=out, cwd=tmp_path)
    wait_until(
        lambda: (
            any(log.stat().st_size for log in out.glob("*/metrics.jsonl"))
            and "step 1 of" in next(out.glob("*.log")).read_text()
        )
    )
    job.processes[0].kill()
    job.wait()
    wait_until(lambda: "Stopped by a signal" in next(out.glob("*.log")).read_text())  # it saved when its parent died

    result = launch("sweeps.run", path, out=out, parallel=2, cwd=tmp_path)
    assert result.codes == [1] and "1 finished, 1 failed" in result.output and "have not changed" in result.output
    assert "resuming after step" in next(out.glob("lr-0.001*.log")).read_text()
    assert not list(tmp_path.rglob("pwned"))
    again = launch(
        "sweeps.run", sweep_file(dict(script=fork.name, flags=fixed, grid=dict(lr=[1e-3]), seeds=[0])), out=out
    ).succeeded()
    assert "1 already finished" in again.output and "started" not in again.output
    assert "finished with max_steps 60" in launch("sweeps.run", path, out=out, set=["max_steps=5"]).output


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("grid: {lr: [1e-5, -1]}", "--lr is -1"),
        ("grid: {loss: [ipo, kto]}", "kto"),
        ("grid: {learning_rate: [1]}", "no flag learning_rate"),
        ("grid: {lr: 1e-5}", "needs a list"),
        ("grid: {lr: [[1, 2]]}", "takes one value, but has a list"),
        ("grid: {template_args: [{a: true}]}", "is a mapping"),
        ("gird: {}", '"gird" is not a key'),
        ("grid: {model: [b]}", "set in two places"),
        ("grid: {lr: [1], lr: [2]}", "line 3: lr is given twice"),
        ("grid: {lr: [1", "not valid YAML"),
        ("random: {lr: {normal: [0, 1]}}\ntrials: 2", "log_uniform"),
    ],
)
def test_every_trial_is_validated_before_the_first_starts(sweep_file, tmp_path, text, phrase):
    with pytest.raises(Stop, match=phrase):
        run.main(run.Args(sweep_file(f"script: dpo.py\nflags: {{model: a}}\n{text}"), out=tmp_path / "out"))
    assert not (tmp_path / "out").exists()


def test_random_search_is_seeded_and_in_range(sweep_file):
    path = sweep_file(
        "script: dpo.py\nrandom: {lr: {log_uniform: [1e-7, 1e-5]}, loss: [ipo, hinge]}\ntrials: 20\nseeds: [0, 1]"
    )
    trials = read_sweep(path, {}).trials
    assert trials == read_sweep(path, {}).trials and len(trials) == 40
    rates = sorted(float(trial.flags["lr"]) for trial in trials)
    assert 1e-7 <= rates[0] < 3e-7 and 3e-6 < rates[-1] <= 1e-5


def test_mlperfs_scaling_rule():
    trial = read_sweep(ROOT / "sweeps/recipes/grpo-mlperf.yaml", {"batch_size": "72"}).trials[0]  # 1,152 samples
    assert (trial.flags["lr"], trial.flags["max_grad_norm"]) == pytest.approx((2.1213203436e-6, 0.0589255651), rel=1e-9)


@pytest.mark.parametrize("script", ["dpo", "reward", "grpo", "distill"])
@pytest.mark.slow
def test_wandb_sweep_files_run_under_torchrun(flags, script):
    spec = yaml.safe_load((ROOT / f"sweeps/wandb/{script}.yaml").read_text())
    drawn = {
        name: rule.get("value") or rule.get("max") or rule["values"][-1] for name, rule in spec["parameters"].items()
    }
    values = drawn | flags(f"{script}.py", eval_size=2, max_steps=1)
    arguments = [
        f"--{name}={value[0] if isinstance(value, list) else value}" for name, value in values.items()
    ]  # as the agent does
    assert spec["command"] == ["torchrun", "--standalone", "--nproc_per_node=gpu", "${program}", "${args}"]
    # torchrun's own parser must hand every word on. One script then also goes through the real launcher.
    given = get_args_parser().parse_args(["--standalone", spec["program"], *arguments])
    assert given.training_script_args == arguments
    if script == "dpo":
        result = finish(torchrun("--standalone", "--nproc_per_node=1", spec["program"], *arguments)).succeeded()
        assert "leaked" not in result.output  # as Triton reports at exit, if its objects were frozen
    else:
        result = launch(spec["program"], *arguments).succeeded()
    result.dir = values["run_dir"]
    assert result.series(spec["metric"]["name"]) and len(list(result.dir.glob("wandb/offline-run-*"))) == 1


def as_slurm_would(out, folder, task):
    """With stand-ins for Slurm's commands. This srun starts one task for each of two nodes."""
    stubs = {
        "scontrol": "echo 127.0.0.1; echo 127.0.0.1",
        "srun": 'shift; SLURM_NODEID=1 "$@" & SLURM_NODEID=0 "$@" && wait $!',
    }
    for name, body in stubs.items():
        (folder / name).write_text(f"#!/bin/bash\n{body}\n")
        (folder / name).chmod(0o755)
    slurm = dict(SLURM_JOB_ID=str(os.getpid()), SLURM_ARRAY_TASK_ID=str(task), SLURM_JOB_NUM_NODES="2")
    slurm |= dict(SLURM_JOB_NODELIST="both", PATH=f"{folder}:{os.environ['PATH']}")
    subprocess.run(["bash", out / "sweep.sbatch"], env=os.environ | slurm, check=True, timeout=200)


@pytest.mark.slow
@exhaustive
def test_a_slurm_job_serves_on_one_node_and_trains_on_the_other(flags, sweep_file, tmp_path):
    engine = dict(nodes=1, command=["env", f"PYTHONPATH={ROOT}", sys.executable, "tests/standin.py"])
    spec = dict(script="grpo.py", flags=flags("grpo.py", run_dir=None, max_steps=1, save_every=1), engine=engine)
    with pytest.raises(Stop, match="leaves none to train"):
        run.main(run.Args(sweep_file(spec), out=tmp_path / "out", slurm=True))
    run.main(run.Args(sweep_file(spec | dict(slurm=dict(nodes=2))), out=tmp_path / "out", slurm=True, check=False))
    as_slurm_would(tmp_path / "out", tmp_path, task=0)
    (model,) = tmp_path.glob("out/*/model")
    config = json.loads((model.parent / "config.json").read_text())
    assert config["world_size"] == 1 and "vLLM on 1 server" in config["kernels"]["sampler"]

    longer = run.Args(sweep_file(spec | dict(slurm=dict(nodes=2))), out=tmp_path / "out", slurm=True, check=False)
    run.main(dataclasses.replace(longer, set=["max_steps=2"]))
    plan = json.loads((tmp_path / "out/trials.json").read_text())
    plan["engines"][0]["command"] = [word for word in plan["engines"][0]["command"] if word not in GUARD]  # as in 0.1.0
    (tmp_path / "out/trials.json").write_text(json.dumps(plan))
    as_slurm_would(tmp_path / "out", tmp_path, task=0)
    assert json.loads((model / "plaintune.json").read_text())["step"] == 2


@pytest.mark.slow
def test_the_slurm_script_runs_a_trial_and_holds_no_flag_value(flags, sweep_file, tmp_path):
    fixed = flags("reward.py", run_dir=None, seed=None)
    fixed["data"] = shutil.copy(fixed["data"], tmp_path / HOSTILE)
    path, out = (
        sweep_file(dict(script="reward.py", flags=fixed, seeds=[0, 1], slurm=dict(nodes=2))),
        tmp_path / "it's out",
    )
    run.main(run.Args(path, out=out, slurm=True))
    script = (out / "sweep.sbatch").read_text()
    assert (
        all(line in script for line in ('--array="0-1"', '--nodes="2"', "#SBATCH --requeue\n"))
        and "pwned" not in script
    )

    as_slurm_would(out, tmp_path, task=1)
    (model,) = out.glob("*/model")
    config = json.loads((model.parent / "config.json").read_text())
    assert (config["seed"], config["world_size"]) == (1, 2)


def setting(values, radius=0.0):
    finals = [{"m": value, "m_low": value - radius, "m_high": value + radius} for value in values]
    return ranking.Setting({}, [Result(Path(), {"steps": 1}, [])] * len(values), finals, values)


@pytest.mark.parametrize(
    ("best", "second", "phrase"),
    [
        (setting([0.80, 0.81, 0.82]), setting([0.60, 0.61, 0.62]), "leads the next by 0.2"),
        (setting([0.75, 0.85]), setting([0.70, 0.80]), "noise from seeds"),
        (setting([0.8, 0.8], 0.15), setting([0.7, 0.7], 0.15), "noise from evaluation rows"),
        (setting([0.9]), setting([0.5]), "one seed"),
    ],
)
def test_the_report_says_when_the_best_cannot_be_told_from_the_next(best, second, phrase):
    assert phrase in significance.verdict([best, second], "m")


@pytest.fixture
def reported(flags, tmp_path):
    data = tiny.write_rows(
        tmp_path / "markup.jsonl", [{"prompt": f"</td><script>alert({i})</script><b>bold</b>"} for i in range(9)]
    )
    for name, lr, seed in ((HOSTILE, 1e-2, 0), ("b", 1e-2, 1), ("c", 1e-6, 0)):
        options = flags(
            "grpo.py", data=data, run_dir=tmp_path / "runs" / name, lr=lr, seed=seed, max_steps=8, eval_size=2
        )
        launch("grpo.py", **options | dict(reward=["tests/reward_functions.py:low_ids"])).succeeded()
    output = launch("sweeps.report", tmp_path / "runs").succeeded().output
    return tmp_path / "runs", output


@pytest.mark.slow
def test_the_report_ranks_and_keeps_users_text_as_text(reported):
    folder, output = reported
    best, second = csv.DictReader((folder / "report.csv").open())
    assert (best["lr"], best["finished"], second["lr"]) == ("0.01", "2", "1e-06") and "seed" not in best
    assert best["runs"] == f"'{HOSTILE} b" and "cannot be told from the next" in output

    browser = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("needs chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((folder / "report.html").as_uri())
        assert "</td><script>alert(" in page.inner_text(".rollouts") and HOSTILE in page.inner_text("body")
        assert page.locator("script, b, img:not(.charts img)").count() == 0
        assert page.eval_on_selector_all(".charts img", "images => images.filter(i => i.naturalWidth).length") >= 5
        assert [url for url in requests if not url.startswith("data:")] == [(folder / "report.html").as_uri()]


@pytest.mark.slow
@exhaustive
def test_the_benchmark_runs_beside_a_plain_loop(tmp_path):
    options = dict(
        model="random:qwen3.5-tiny",
        baseline="plain",
        scripts=["sft"],
        repeats=1,
        micro_batches=[2],
        batch_size=2,
        steps=2,
        max_length=256,
    )
    result = launch("sweeps.bench", "--no-ablations", out=tmp_path / "bench.json", **options).succeeded()
    timings = json.loads((tmp_path / "bench.json").read_text())["sft"]["timings"]
    assert [len(runs[0]["step_seconds"]) for runs in timings.values()] == [2, 2] and "| plaintune |" in result.output
    assert "at least" not in result.output

    stopped = launch("sweeps.bench", "--no-ablations", peer_limit=0.2, **options).succeeded().output
    assert "plain stopped at" in stopped and re.search(r"\| plaintune \| [\d.]+ s \| at least [\d.]+x", stopped)


@pytest.mark.parametrize("baseline", ["plain", "trl"])
@pytest.mark.parametrize("script", ["sft", "reward", "dpo", "grpo"])
@pytest.mark.slow
def test_each_peer_takes_its_steps(llama, tmp_path, monkeypatch, script, baseline):
    from sweeps.bench import baseline as peer

    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [{name: [{"role": role, "content": row[name]}] for name, role in roles.items()} for row in tiny.pairs(4)]
    if script == "sft":
        rows = [{"messages": (row["prompt"] + row["chosen"]) * 7} for row in rows]
    job = dict(
        script=script,
        baseline=baseline,
        model=llama,
        data=tiny.write_rows(tmp_path / "rows.jsonl", rows),
        out=str(tmp_path),
    )
    job |= dict(
        batch_size=2,
        steps=2,
        group_size=2,
        max_new_tokens=4,
        micro_batch=1,
        checkpointing=False,
        images=False,
        lora_rank=2 if script == "dpo" else 0,
        quantize=None,
        lr=1e-3,
        precision="bf16",
        max_length=256,
    )
    (tmp_path / "job.json").write_text(json.dumps(job))
    monkeypatch.setattr(sys, "argv", ["baseline.py", str(tmp_path / "job.json")])
    peer.main()
    assert len(json.loads((tmp_path / "step_seconds.json").read_text())["step_seconds"]) == 2


def test_our_recipes_are_found_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found, whole = (read_sweep(base / "sweeps/recipes/demo.yaml", {}) for base in (Path(), ROOT))
    assert found.trials == whole.trials and found.trials


def test_random_draws_are_all_different_or_a_line_says_why_not(sweep_file, capsys):
    text = "script: dpo.py\nrandom: {beta: [1, 2, 3], loss: [ipo, hinge, sigmoid]}\ntrials: "
    assert len(read_sweep(sweep_file(f"{text}8"), {}).trials) == 8 and not capsys.readouterr().out
    assert len(read_sweep(sweep_file(f"{text}12"), {}).trials) == 9 and "9 trials, not 12" in capsys.readouterr().out


def test_yaml_values_reach_the_flags_and_slurm_as_they_were_meant(sweep_file, tmp_path):
    path = sweep_file("""
        script: grpo.py
        ranks: 8
        flags: {model: "null", eval_size: null, eval_data: ~, mask_truncated: on, reward: [a, b], warmup_steps: 10}
        random: {lora_rank: {log_uniform: [4, 64]}}
        trials: 1
        scale: {samples: 100, warmup_steps: 0.5}
        slurm: {requeue: False, mail-type: [END, FAIL], exclusive: yes, account: null, export: NONE, hold: True}
    """)
    run.main(run.Args(path, out=tmp_path, slurm=True, check=False))
    args = read_sweep(path, {}).trials[0].parse(import_script("grpo.py"), path)
    assert (args.model, args.eval_size, args.eval_data, args.mask_truncated) == ("null", None, [], True)
    assert (args.reward, args.warmup_steps) == (["a", "b"], 16) and 4 <= args.lora_rank <= 64
    options = set(re.findall("#SBATCH --(.*)", (tmp_path / "sweep.sbatch").read_text()))
    assert {"no-requeue", 'mail-type="END,FAIL"', "exclusive", 'export="NONE"', "hold", 'cpus-per-task="32"'} < options
    assert not any(option.startswith(("account", "requeue")) for option in options)


def test_inputs_are_checked_before_any_trial_and_against_finished_ones(flags, sweep_file, tmp_path):
    fixed, out = flags("reward.py", run_dir=None, max_steps=1), tmp_path / "out"
    for name in ("model", "data"):
        others = {key: value for key, value in fixed.items() if key != name}
        path = sweep_file(dict(script="reward.py", flags=others, grid={name: [fixed[name], "/gone/for/good"]}))
        launch("sweeps.run", path, out=out).failed_with("/gone/for/good", "No trial was started")
        assert not out.exists()
    (trial,) = read_sweep(path := sweep_file(dict(script="reward.py", flags=fixed)), {}).trials
    launch("reward.py", *trial.arguments(out / trial.name)).succeeded()
    swapped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in flags.rows]
    tiny.write_rows(Path(fixed["data"]), swapped)
    launch("sweeps.run", path, out=out).failed_with("differs", "--data", "other content")


@pytest.mark.parametrize(
    ("change", "column"),
    [({}, []), ({"code": {"a.py": "2"}}, ["code version"]), ({"inputs": {"data": "2"}}, ["input version"])],
)
def test_runs_of_other_code_or_data_are_never_averaged(change, column):
    config = {"script": "a.py", "steps": 1, "code": {"a.py": "1"}, "inputs": {"data": "1"}}
    results = [Result(Path(), config | more, [{"step": 1, "m": 1.0}]) for more in ({"seed": 0}, {"seed": 1} | change)]
    assert [list(setting.flags) for setting in ranking.rank(results, "m", False)] == [column] * (1 + len(column))
