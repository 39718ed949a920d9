"""What a release wrote must open in every later one. Each folder in stored/ is frozen: add one, never remake one.

`python -m tests.test_stored FOLDER`, with tests/ on PYTHONPATH, writes a new folder when a format's version rises.
"""

import csv
import shutil
import sys
from pathlib import Path

import pytest
import tiny
import torch
from launching import Result, launch
from safetensors.torch import load_file

RELEASES = sorted(Path(__file__).parent.with_name("stored").glob("*"))
SHARED = dict(model="model", data="rows.jsonl", batch_size=4, max_steps=3, save_every=2, eval_size=4, eval_every=1)
SHARED |= dict(lr=1e-2, precision="fp32")
RUNS = {  # in this order: GRPO reads the stored reward model
    "dpo": {},
    "reward": {},
    "grpo": dict(reward=["model:runs/reward/model"], group_size=2, max_new_tokens=6, lora_rank=2),
}


def train(script, folder):
    result = launch(f"{script}.py", cwd=folder, run_dir=f"runs/{script}", **SHARED, **RUNS[script])
    return Result(result.codes, result.output, folder / "runs" / script).succeeded()


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


@pytest.mark.parametrize("script", RUNS)
def test_a_stored_run_is_known_as_finished_and_its_checkpoint_resumes_to_the_same_result(stored, script):
    before = train(script, stored)
    assert "already finished" in before.output
    metrics, weights = before.metrics, load_file(before.dir / "model/model.safetensors")
    shutil.move(before.dir / "model", stored / "old")

    after = train(script, stored)
    assert "resuming after step 2" in after.output and after.metrics[:-1] == metrics[:-1]
    for name, value in metrics[-1].items():
        if name.startswith("eval/pass@"):  # a reward model's score says nothing of a pass
            assert name not in after.metrics[-1]
        elif not name.startswith("perf/"):
            assert after.metrics[-1][name] == pytest.approx(value, rel=1e-3, abs=1e-5), name
    torch.testing.assert_close(load_file(after.dir / "model/model.safetensors"), weights, rtol=0, atol=1e-4)


def test_the_tools_open_stored_runs_checkpoints_and_references(stored):
    launch("sweeps.export", "runs/dpo/checkpoints/step-2", "exported", cwd=stored).succeeded()
    assert (
        load_file(stored / "exported/model.safetensors").keys() == load_file(stored / "model/model.safetensors").keys()
    )
    launch("sweeps.report", "runs/dpo", cwd=stored).succeeded()
    (row,) = csv.DictReader((stored / "runs/dpo/report.csv").read_text().splitlines())
    assert float(row["eval/accuracy"]) == Result([], "", stored / "runs/dpo").series("eval/accuracy")[-1]
    checked = launch("sweeps.converge", "check", "runs/dpo", reference="reference.json", cwd=stored)
    assert checked.codes == [3], checked.output  # one run on each side cannot tell


def write(folder):
    tiny.save_model(folder / "model", hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    tiny.write_rows(folder / "rows.jsonl", tiny.pairs(16))
    losses = {script: train(script, folder) for script in RUNS}["dpo"].series("eval/loss")
    target = dict(metric="eval/loss", target=(losses[0] + min(losses)) / 2)
    launch("sweeps.converge", "record", "runs/dpo", cwd=folder, **target).succeeded()
    for path in (*folder.glob("runs/*/*.py"), *folder.glob("runs/*/.lock")):  # nothing reads these back
        path.unlink()


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
