"""Today's scripts on the runs that each release began.

A folder in released/ is named for its release's commit, and is frozen. It has some inputs, and the runs that the
release's scripts left at step 2 of 3. With tests/ on PYTHONPATH, run this file with CHECKOUT FOLDER to add those.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from launching import ROOT, Result, launch, words
from test_resume import STEP

RELEASED = ROOT / "tests/released"
SHARED = dict(model="model", data="rows.jsonl", batch_size=4, max_steps=3, save_every=2, eval_size=4, eval_every=1)
SHARED |= dict(lr=1e-3, precision="fp32")
SAMPLED = dict(data="prompts.json", reward=["rewards.py:low_ids"], group_size=3, max_new_tokens=8, kl_coef=0.1)
RUNS = {
    "fa65749": {
        "dpo": {},
        "reward": {},
        "grpo": SAMPLED,
        "dpo-named": dict(loss="ipo", beta=2, lora_rank=2, warmup_steps=1, weight_decay=0.1),
        "reward-named": dict(center_weight=0.1, lr_schedule="cosine"),
        "grpo-named": SAMPLED | dict(loss="gspo", updates_per_step=2, lora_rank=2),
    },
    "313189c": {
        "sft": dict(data="chats.jsonl"),
        "dpo": dict(data=["pairs.jsonl", "with-a-huge-row.jsonl"], data_weights=[1, 2]),
        "grpo": SAMPLED | dict(data="prompts.jsonl"),
        "sft-growing": dict(data="growing.jsonl"),
        "sft-masked": dict(data="masked.jsonl"),
        "sft-labelled": dict(data="labelled.jsonl"),
    },
    "155c1f7": {
        "sft": dict(data="chats.jsonl", lora_rank=2),
        "reward": dict(data="pairs.jsonl"),
        "grpo": SAMPLED | dict(data="prompts.jsonl", minibatches=2),
        "distill": dict(data="hinted.jsonl", teacher_context="hint", max_new_tokens=8),
    },
}
WRONG = {"sft-growing": [], "sft-masked": [], "sft-labelled": ["weight=label"]}  # with the --columns that each needs
RIGHT = [(release, name) for release, runs in RUNS.items() for name in runs if name not in WRONG]


def command(release, name):
    script, _, named = name.partition("-")
    return f"{script}.py", SHARED | RUNS[release][name] | ({"run_dir": f"runs/{name}"} if named else {})


def run_of(folder, name):
    (path,) = folder.glob(f"runs/{name}" if "-" in name else f"runs/{name}-{'[0-9a-f]' * 8}")
    return Result([], "", path)


def assert_same_metrics(actual, expected):
    assert len(actual) == len(expected) == 4
    for found, wanted in zip(actual, expected, strict=True):
        for key in (key for key in wanted if not key.startswith("perf/")):
            tolerance = dict(abs=1e-5) if key.endswith("/loss") else dict(abs=1e-5, rel=1e-4)
            assert found[key] == pytest.approx(wanted[key], **tolerance), (wanted["step"], key)


def unpacked(release, folder):
    shutil.copytree(ROOT / "tests/stored/format-1/model", folder / "model")
    rows = [{"prompt": "the cat " * count, "chosen": "a", "rejected": "b"} for count in (1, 2, 3, 4, 5, 6, 7, 90_000)]
    (folder / "with-a-huge-row.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return shutil.copytree(RELEASED / release, folder, dirs_exist_ok=True)


@pytest.mark.parametrize(("release", "name"), RIGHT)
@pytest.mark.slow
def test_the_same_command_finishes_the_releases_run_and_gives_its_results_from_the_start(tmp_path, release, name):
    folder, (script, flags), expected = (
        unpacked(release, tmp_path),
        command(release, name),
        run_of(RELEASED / release, name),
    )
    assert "resuming after step 2" in launch(script, cwd=folder, **flags).succeeded().output
    assert (run_of(folder, name).dir / "model/model.safetensors").is_file()
    assert_same_metrics(run_of(folder, name).metrics, expected.metrics)

    shutil.rmtree(folder / "runs")
    launch(script, cwd=folder, **flags).succeeded()
    assert_same_metrics(run_of(folder, name).metrics, expected.metrics)


@pytest.mark.parametrize("name", WRONG)
def test_a_run_on_rows_that_were_read_wrongly_names_init_from_which_works(tmp_path, name):
    folder, (script, flags) = unpacked("313189c", tmp_path), command("313189c", name)
    refused = launch(script, cwd=folder, columns=WRONG[name], **flags)
    assert refused.codes == [1] and f"--init-from runs/{name}" in refused.output, refused.output
    assert run_of(folder, name).metrics == run_of(RELEASED / "313189c", name).metrics
    flags |= dict(init_from=f"runs/{name}", run_dir="runs/next", columns=WRONG[name], max_steps=1)
    launch(script, cwd=folder, **flags).succeeded()


def test_a_run_resumes_once_a_column_is_said_to_be_no_label(tmp_path):
    script, flags = command("313189c", "sft-labelled")
    result = launch(script, cwd=unpacked("313189c", tmp_path), columns=["ignore=label"], **flags)
    assert "resuming after step 2" in result.succeeded().output


@pytest.mark.parametrize("name", ["dpo", "grpo", "reward-named"])
def test_a_new_flag_is_an_edit_and_counts_as_its_default_in_a_run_that_lacks_it(tmp_path, name):
    folder, (script, flags) = unpacked("fa65749", tmp_path), command("fa65749", name)
    (folder / script).write_text(
        (ROOT / script).read_text().replace("    seed: int", "    novel: float = 0.5\n    seed: int")
    )
    assert f"The code of {script} has changed" in launch(folder / script, cwd=folder, **flags).output
    began, flags = run_of(folder, name).dir, flags | dict(on_edit="resume")
    changed = launch(folder / script, cwd=folder, novel=0.7, **flags)
    if "run_dir" in flags:
        changed.failed_with("--novel: 0.5 then, 0.7 now")
    else:
        assert "resuming" not in changed.succeeded().output and not (began / "model").exists()
    assert f"{began.name}, resuming after step 2" in launch(folder / script, cwd=folder, **flags).succeeded().output


def test_a_stored_run_names_the_flag_that_keeps_its_temperature_of_evaluation(tmp_path):
    folder, (script, flags) = unpacked("313189c", tmp_path), command("313189c", "grpo")
    stored = run_of(folder, "grpo")
    (stored.dir / "config.json").write_text(json.dumps(stored.config | {"temperature": 0.9}))
    assert "Pass --eval-temperature 0.9" in launch(script, cwd=folder, temperature=0.9, **flags).output
    resumed = launch(script, cwd=folder, temperature=0.9, eval_temperature=0.9, **flags).succeeded()
    assert f"{stored.dir.name}, resuming after step 2" in resumed.output


def test_a_stored_run_names_the_flag_that_keeps_its_length_limit(flags, family, tmp_path):
    rows = [*flags.rows, {"prompt": "the", "chosen": " cat" * 4200, "rejected": "a"}]
    options = flags("dpo.py", model=family("Llama", max_position_embeddings=6000), run_dir=None, save_every=1)
    options["data"] = tiny.write_rows(tmp_path / "long.jsonl", rows)
    launch("dpo.py", cwd=tmp_path, max_length=4096, hooks=[("signal_at", STEP, 2, "SIGTERM")], **options)
    stored = run_of(tmp_path, "dpo")
    earlier = {key: value for key, value in stored.config.items() if key != "length-limit"} | {"max_length": None}
    (stored.dir / "config.json").write_text(json.dumps(earlier))
    assert "4096 then, 5120 now. Pass --max-length 4096" in launch("dpo.py", cwd=tmp_path, **options).output
    assert "resuming after step 2" in launch("dpo.py", cwd=tmp_path, max_length=4096, **options).succeeded().output


def write(checkout, folder):
    unpacked(folder.name, scratch := Path(f"{folder}.scratch"))
    for name in RUNS[folder.name]:
        script, flags = command(folder.name, name)
        subprocess.run([sys.executable, "-B", checkout / script, *words(flags)], cwd=scratch, check=True)
    left_out = shutil.ignore_patterns("model", "adapter", "step-3", "*.py", ".*.json", ".lock", "evaluation.json")
    shutil.copytree(scratch / "runs", folder / "runs", ignore=left_out)
    shutil.rmtree(scratch)


if __name__ == "__main__":
    write(*(Path(word).resolve() for word in sys.argv[1:]))
