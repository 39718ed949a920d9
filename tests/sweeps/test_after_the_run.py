"""Looking at a model, carrying on from it, and comparing it with another."""

import json
import re
import shutil

import numpy as np
import pytest
import tiny
import torch
from cases import EVERYTHING
from launching import launch
from scipy import stats
from test_resume import STEP, assert_same_run, snapshot, weights
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from common import files
from common.messages import Stop
from common.run.results import Best

SCRIPTS = ["sft.py", "reward.py", "dpo.py", "grpo.py"]
MARKUP = "<script>alert(1)</script><b>x</b>"


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def evaluation(record):
    return {name: value for name, value in record.items() if name.startswith("eval/")}


def chat_ids(tokenizer, *texts):
    turns = [{"role": role, "content": text} for role, text in zip(("user", "assistant"), texts, strict=False)]
    return torch.tensor([tokenizer.apply_chat_template(turns, add_generation_prompt=len(texts) == 1)["input_ids"]])


@pytest.mark.parametrize(("saved", "ranks"), [("model", 2), ("adapter", 1), ("checkpoints/step-3", 1)])
def test_greedy_samples_are_those_of_transformers(flags, tmp_path, saved, ranks):
    run = launch("sft.py", **flags("sft.py", lora_rank=4, lr=0.03, save_every=3)).succeeded().dir
    rows = [*flags.rows[:4], flags.rows[4] | {"prompt": "the cat " * 200}, *flags.rows[5:]]
    options = dict(data=tiny.write_rows(tmp_path / "prompts.jsonl", rows), out=tmp_path / "out.jsonl", batch_size=2)
    options |= dict(temperature=0, max_new_tokens=10, max_length=128, precision="fp32")
    launch("sweeps.generate", ranks=ranks, model=run / saved, **options).succeeded()
    written = lines(options["out"])
    assert [{name: line[name] for name in rows[0]} for line in written] == rows
    assert written.pop(4)["dropped"] == "too long"
    model, tokenizer = (kind.from_pretrained(run / "model") for kind in (AutoModelForCausalLM, AutoTokenizer))
    for line in written:
        prompt = chat_ids(tokenizer, line["prompt"])
        ids = model.generate(prompt, do_sample=False, max_new_tokens=10)[0, prompt.shape[1] :]
        assert line["completion"] == tokenizer.decode(ids if line["truncated"] else ids[:-1])
    launch("sweeps.generate", model=run / saved, **options).failed_with("exists already")


def test_samples_depend_on_the_seed_and_not_on_the_ranks(flags, llama, tmp_path):
    options = dict(model=llama, data=flags("dpo.py")["data"], samples=2, max_new_tokens=8, precision="fp32")
    for name, ranks, seed in (("a", 1, 0), ("b", 3, 0), ("c", 1, 1)):
        launch("sweeps.generate", ranks=ranks, seed=seed, out=tmp_path / name, **options).succeeded()
    assert lines(tmp_path / "a") == lines(tmp_path / "b") != lines(tmp_path / "c")
    assert [line["number"] for line in lines(tmp_path / "a")] == sorted([*range(11)] * 2)


@pytest.mark.parametrize(("saved", "ranks"), [("model", 2), ("checkpoints/step-3", 1)])
def test_scores_are_those_of_transformers(flags, llama, tmp_path, saved, ranks):
    run = launch("reward.py", **flags("reward.py", lr=0.01, save_every=3)).succeeded().dir
    single = [{"prompt": row["prompt"], "completion": row["chosen"], "score": "mine"} for row in flags.rows]
    data = [flags("reward.py")["data"], tiny.write_rows(tmp_path / "single.jsonl", single)]
    options = dict(data=data, out=tmp_path / "out.jsonl", precision="fp32")
    launch("sweeps.score", model=llama, **options).failed_with("not a reward model")
    launch("sweeps.score", ranks=ranks, model=run / saved, **options).succeeded()
    kinds, written = (AutoModelForSequenceClassification, AutoTokenizer), lines(options["out"])
    model, tokenizer = (kind.from_pretrained(run / "model") for kind in kinds)
    for row, pair, one in zip(flags.rows, written[:11], written[11:], strict=True):
        good, bad = (model(chat_ids(tokenizer, row["prompt"], row[n])).logits.item() for n in ("chosen", "rejected"))
        assert [pair["chosen_score"], pair["rejected_score"], one["score"]] == pytest.approx(
            [good, bad, good], abs=1e-5
        )
        assert pair.items() >= row.items() and one["original_score"] == "mine"


@pytest.mark.parametrize("script", SCRIPTS if EVERYTHING else ["dpo.py", "grpo.py"])
@pytest.mark.slow
def test_four_steps_extended_are_eight_and_their_export_evaluates_alike(flags, tmp_path, script):
    options = flags(script, eval_size=3, eval_every=4, save_every=4, max_steps=8)
    whole = launch(script, **options | {"run_dir": tmp_path / "whole"}).succeeded()
    launch(script, **options | {"max_steps": 4}).succeeded()
    assert_same_run(launch(script, **options).succeeded(), whole)
    options |= {"model": whole.dir / "model", "run_dir": tmp_path / "evaluated", "eval_only": True}
    again = launch(script, **options).succeeded()
    assert evaluation(*again.metrics) == pytest.approx(evaluation(whole.metrics[-1]), abs=1e-5)
    assert not (again.dir / "model").exists()


def test_an_extension_keeps_the_earlier_model_until_the_new_one_is_whole(flags, tmp_path):
    options = flags("dpo.py", run_dir=None, save_every=1, max_steps=None, epochs=1)
    launch("dpo.py", cwd=tmp_path, **options).succeeded()
    (run,) = (tmp_path / "runs").iterdir()
    before, kill = snapshot(run / "model"), [("signal_at", "common.model.weights.export:_write_tokenizer", 1)]
    assert launch("dpo.py", cwd=tmp_path, hooks=kill, **options | {"epochs": 2}).codes == [-9]
    assert snapshot(run / "model") == before
    launch("dpo.py", cwd=tmp_path, **options | {"epochs": 2}).succeeded()
    assert [*run.parent.iterdir()] == [run] and files.read_json(run / "model/plaintune.json")["step"] == 6
    assert "6 steps" in (card := (run / "model/README.md").read_text()) and str(tmp_path.parent) not in card


@pytest.mark.slow
def test_a_decayed_run_points_to_init_from_which_keeps_state_and_reference(flags, family, tmp_path):
    options = flags("dpo.py", save_every=3, lr_schedule="cosine")
    first = launch("dpo.py", **options).succeeded()
    before, refused = snapshot(first.dir), launch("dpo.py", **options | {"max_steps": 6})
    assert refused.codes == [1] and f"--init-from {first.dir}/checkpoints/step-3" in refused.output
    assert snapshot(first.dir) == before

    options = flags("dpo.py", batch_size=11, save_every=2, max_steps=4, run_dir=tmp_path / "whole")  # every row, always
    whole = launch("dpo.py", **options).succeeded()
    options |= {"init_from": whole.dir / "checkpoints/step-2", "max_steps": 2, "run_dir": tmp_path / "next"}
    launch("dpo.py", **options | {"model": family("Llama", seed=1)}).failed_with("it stays the reference")
    then = launch("dpo.py", ranks=2, **options).succeeded()
    assert then.series("train/loss") == pytest.approx(whole.series("train/loss")[2:], abs=1e-5)
    torch.testing.assert_close(weights(then), weights(whole), atol=2e-5, rtol=0)


def test_grpo_takes_another_reference_and_evaluates_greedily(flags, family, llama, tmp_path):
    options = flags("grpo.py", kl_coef=0.1, ref_model=family("Llama", seed=1), eval_size=3, eval_greedy=True)
    result = launch("grpo.py", **options | {"max_steps": 1, "logged_groups": 3}).succeeded()
    assert result.series("train/kl")[0] > 1e-3
    greedy = dict(data=options["data"], out=tmp_path / "out", temperature=0, max_new_tokens=12, precision="fp32")
    launch("sweeps.generate", model=llama, **greedy).succeeded()
    first = [line["completion"] for line in lines(result.dir / "rollouts.jsonl") if line["step"] == 0]
    assert len(first) == 3 and set(first) <= {line["completion"] for line in lines(tmp_path / "out")}


@pytest.mark.parametrize(("metric", "pick"), [("eval/loss", min), ("margin", max)])
def test_the_best_model_survives_a_resume(flags, tmp_path, metric, pick):
    swapped = [dict(prompt=f"a {row['prompt']}", chosen=row["rejected"], rejected=row["chosen"]) for row in flags.rows]
    options = flags("reward.py", eval_data=tiny.write_rows(tmp_path / "swapped.jsonl", swapped), eval_size=None)
    options |= dict(keep_best=metric, eval_every=1, save_every=1, max_steps=4, lr=0.01)
    assert launch("reward.py", hooks=[("signal_at", STEP, 3)], **options).codes == [-9]
    result = launch("reward.py", **options).succeeded()
    values = result.series("eval/" + metric.removeprefix("eval/"))
    assert files.read_json(result.dir / "best/plaintune.json")["step"] == values.index(pick(values)) < 2


@pytest.mark.parametrize("metric", ["eval/length", "train/loss"])
def test_a_metric_with_no_clear_best_is_refused(tmp_path, metric):
    with pytest.raises(Stop, match="--keep-best"):
        Best(metric, {})


@pytest.mark.slow
def test_the_report_pairs_rows_and_shows_texts_as_text(flags, tmp_path):
    rows = [row | {"prompt": MARKUP + row["prompt"]} for row in tiny.pairs(24, seed=1)]
    rows[5] |= {"chosen": "the cat bad", "rejected": "the cat good"}
    held = dict(eval_data=tiny.write_rows(tmp_path / "held.jsonl", rows), eval_size=None, max_steps=8)
    runs = [
        launch("reward.py", **flags("reward.py", lr=lr, run_dir=tmp_path / f"runs/{lr}", **held)).succeeded()
        for lr in (1e-2, 1e-5)
    ]
    sides = [
        tiny.write_rows(tmp_path / f"{name}.jsonl", [row | {"completion": MARKUP + name} for row in rows])
        for name in ("before", "after")
    ]
    output = launch("sweeps.report", tmp_path / "runs", samples=sides, metric="eval/loss").succeeded().output
    losses = sorted((files.read_json(r.dir / "evaluation.json")["values"]["eval/loss"] for r in runs), key=np.mean)
    assert sorted(run.series("eval/loss")[-1] for run in runs) == pytest.approx(np.mean(losses, 1))
    low, high = stats.ttest_rel(*losses).confidence_interval()
    assert re.search(rf"95%: {low:.3g} to {high:.3g}\) on 24 rows covers only the noise of the rows", output)

    browser = shutil.which("chromium") or pytest.skip("needs chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser).new_page()
        page.goto((tmp_path / "runs/report.html").as_uri())
        cells = page.locator(".before-after td").all_inner_texts()[:3]
        assert cells == [rows[0]["prompt"], MARKUP + "before", MARKUP + "after"]
        assert any("line 6" in text and MARKUP in text for text in page.locator(".pairs").all_inner_texts())
        assert page.locator("script, b").count() == 0
