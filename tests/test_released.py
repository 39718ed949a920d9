"""Today's scripts on the runs that a release began.

Each folder in released/ is frozen. It has some inputs, and the runs that the release's scripts left, without model/.
"""

import shutil
from pathlib import Path

import pytest
from launching import ROOT, Result, launch

RELEASE = Path(__file__).with_name("released") / "0.1.0"
SHARED = dict(model="model", data="rows.jsonl", batch_size=4, max_steps=3, save_every=2, eval_size=4, eval_every=1)
SHARED |= dict(lr=1e-3, precision="fp32")
SAMPLED = dict(data="prompts.json", reward=["rewards.py:low_ids"], group_size=3, max_new_tokens=8, kl_coef=0.1)
RUNS = {
    "dpo": {},
    "reward": {},
    "grpo": SAMPLED,
    "dpo-named": dict(loss="ipo", beta=2, lora_rank=2, warmup_steps=1, weight_decay=0.1),
    "reward-named": dict(center_weight=0.1, lr_schedule="cosine"),
    "grpo-named": SAMPLED | dict(loss="gspo", updates_per_step=2, lora_rank=2),
}
NEW_FLAG = "    # Optimisation\n", "    novel: float = 0.5\n"


def command(name):
    script, _, named = name.partition("-")
    return f"{script}.py", SHARED | RUNS[name] | ({"run_dir": f"runs/{name}"} if named else {})


def run_of(folder, name):
    (path,) = folder.glob(f"runs/{name}" if "-" in name else f"runs/{name}-{'[0-9a-f]' * 8}")
    return Result([], "", path)


def assert_same_metrics(actual, expected):
    assert len(actual) == len(expected) == 4
    for found, wanted in zip(actual, expected, strict=True):
        for key in (key for key in wanted if not key.startswith("perf/")):
            tolerance = dict(abs=1e-5) if key.endswith("/loss") else dict(abs=1e-5, rel=1e-4)
            assert found[key] == pytest.approx(wanted[key], **tolerance), (wanted["step"], key)


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(ROOT / "tests/stored/format-1/model", tmp_path / "release/model")
    return shutil.copytree(RELEASE, tmp_path / "release", dirs_exist_ok=True)


@pytest.mark.parametrize("name", RUNS)
def test_the_same_command_finishes_the_releases_run_and_gives_its_results_from_the_start(folder, name):
    (script, flags), expected = command(name), run_of(RELEASE, name)
    assert "resuming after step 2" in launch(script, cwd=folder, **flags).succeeded().output
    assert (run_of(folder, name).dir / "model/model.safetensors").is_file()
    assert_same_metrics(run_of(folder, name).metrics, expected.metrics)

    shutil.rmtree(folder / "runs")
    launch(script, cwd=folder, **flags).succeeded()
    assert_same_metrics(run_of(folder, name).metrics, expected.metrics)


@pytest.mark.parametrize("name", ["dpo", "reward", "grpo", "reward-named"])
def test_a_new_flag_counts_as_its_default_in_a_run_that_lacks_it(folder, name):
    script, flags = command(name)
    text = (ROOT / script).read_text()
    assert NEW_FLAG[0] in text
    (folder / script).write_text(text.replace(*NEW_FLAG))
    began = run_of(folder, name).dir
    changed = launch(folder / script, cwd=folder, novel=0.7, **flags)
    if "run_dir" in flags:
        changed.failed_with("--novel: 0.5 then, 0.7 now")
    else:
        assert "resuming" not in changed.succeeded().output and not (began / "model").exists()
    assert f"{began.name}, resuming after step 2" in launch(folder / script, cwd=folder, **flags).succeeded().output
