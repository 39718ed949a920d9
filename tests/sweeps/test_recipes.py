"""The recipes hold their jobs' values, run on their data's shapes, and fit their hardware."""

import math
import re
from pathlib import Path

import players
import pytest
import tiny
import transformers
from cases import exhaustive
from launching import ROOT, launch
from players import user

from sweeps.converge.verdict import Crossing, judge
from sweeps.lib.command import import_script
from sweeps.run import check
from sweeps.run.spec import read_sweep

RECIPES = ROOT / "sweeps/recipes"
THINKING = "{{ '<think>' if enable_thinking else '' }}" + players.TEMPLATE


def ultrafeedback(row, _):
    sides = {
        side: [user(row["prompt"]), {"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")
    }
    return sides | {"score_chosen": 8.0, "score_rejected": 3.0}


def helpsteer3(row, number):
    verdict = {"overall_preference": number % 5 - 2, "individual_preference": [{"score": 1}], "domain": "general"}
    return {"context": [user(row["prompt"])], "response1": row["chosen"], "response2": row["rejected"]} | verdict


def dolly(row, number):
    return {
        "instruction": row["prompt"],
        "context": "a cat" * (number % 2),
        "response": row["chosen"],
        "category": "qa",
    }


def gsm8k(row, number):
    return {"question": row["prompt"], "answer": f"So it is.\n#### {number}"}


# recipe, the family, its rows, and flags that a tiny model needs
CASES = [
    ("demo", "GPT-NeoX", lambda row, _: row, {}),
    ("reward-ultrafeedback", "Qwen2", ultrafeedback, {}),
    ("reward-ultrafeedback", "Llama", ultrafeedback, {}),
    ("dpo-7b", "Qwen2", ultrafeedback, {}),
    ("dpo-helpsteer3", "Qwen2", helpsteer3, {}),
    ("dpo-gpt-oss-120b", "gpt-oss", ultrafeedback, {}),
    ("sft-dolly", "GPT-NeoX", dolly, {}),
    ("grpo-gsm8k", "Qwen2", gsm8k, dict(reward=["math", "tests/reward_functions.py:low_ids"], max_new_tokens=9)),
    ("grpo-mlperf", "Qwen3.5-MoE", gsm8k, dict(agent="tests/players.py:game", max_new_tokens=40, precision="fp32")),
]


@pytest.mark.parametrize(("name", "kind", "shape", "more"), CASES, ids=[f"{case[0]}-{case[1]}" for case in CASES])
@pytest.mark.slow
def test_every_recipe_runs_for_two_steps(family, tmp_path, capsys, name, kind, shape, more):
    path = RECIPES / f"{name}.yaml"
    assert {case[0] for case in CASES} == {each.stem for each in RECIPES.glob("*.yaml")}
    check.validate(whole := read_sweep(path, {}), path, tmp_path)
    assert "# Run at full size: " in path.read_text() and "warning" not in capsys.readouterr().out
    data, held = (
        tiny.write_rows(tmp_path / f"{seed}.jsonl", list(map(shape, tiny.pairs(count, seed), range(count))))
        for seed, count in ((0, 12), (1, 3))
    )
    model = family(kind, template=None if kind == "GPT-NeoX" else THINKING)
    small = dict(
        model=model, data=data, max_steps=2, max_length=400, batch_size=2, expert_parallel=1, context_parallel=1
    )
    small |= dict(eval_data=held) if "eval_data" in whole.trials[0].flags else dict(eval_size=2)
    small |= dict(eval_from=2, warmup_steps=0)
    sweep = read_sweep(path, small | more)
    result = launch(sweep.script, *sweep.trials[0].arguments(tmp_path / "run"), cwd=ROOT).succeeded()
    assert (tmp_path / "run/model/config.json").exists()
    if name == "sft-dolly":
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model")
        turns = [{"role": "system", "content": "C"}, user("I"), {"role": "assistant", "content": "R"}]
        text = tokenizer.apply_chat_template(turns, tokenize=False)
        assert text.endswith("request.\n\n### Instruction:\nI\n\nInput:\nC\n\n### Response:\nR\n\n### End")
        assert re.search(r"### Response:\\n'\n  response >>>'[\w ]+\\n\\n### End'<<<", result.output), result.output


@pytest.mark.parametrize(("samples", "rate", "clip"), [(256, 1e-6, 0.125), (1152, 2.1213203436e-06, 0.0589255651)])
def test_mlperfs_values(samples, rate, clip):
    path = RECIPES / "grpo-mlperf.yaml"
    sweep = read_sweep(path, {})
    trials = [trial.parse(import_script("grpo.py"), path) for trial in sweep.trials]
    assert all(args.eval_from == math.ceil(2.5 + 3840 / (args.batch_size * 16)) for args in trials)
    point = [args for args in trials if args.batch_size * args.group_size == samples]
    expected = dict(group_size=16, shuffle=False, template_args='{"enable_thinking": false}', mask_truncated=True)
    expected |= dict(importance_cap=math.inf, drop_gap_above=2, inflight_updates=False, engine_sync="nccl")
    expected |= dict(eval_temperature=0.1, eval_top_p=0.95, eval_every=1, eval_samples=4, stop_at="eval/pass@4=0.69")
    expected |= dict(max_turns=30, max_length=65536, max_staleness=1, freeze_router=True, kl_coef=0, loss="dapo")
    expected |= dict(advantage="leave_one_out_standardised", mask_ratio_below=0.999, mask_ratio_above=1.002)
    expected |= dict(minibatches=1, updates_per_step=1, lr_schedule="constant")
    assert len({args.seed for args in point}) == 6 and {name: getattr(point[0], name) for name in expected} == expected
    assert (point[0].lr, point[0].max_grad_norm) == pytest.approx((rate, clip), rel=1e-9)
    assert (int(sweep.slurm["nodes"]) - sweep.engine["nodes"], sweep.engine["nodes"], sweep.ranks) == (8, 24, 8)


@pytest.mark.parametrize(
    ("checked", "outcome"),
    [(Crossing(0, 6912), "unclear"), (Crossing(6912, 8064), "unclear"), (Crossing(11520, None), "regression")],
)
def test_runs_that_all_stopped_at_their_first_evaluation_give_only_a_bound(checked, outcome):
    verdict = judge([(1, [Crossing(0, 6912)] * 6)], [checked] * 6)
    assert verdict.outcome == outcome and "only a bound: they converged within 6,912" in verdict.reason


def decoder(layers, width, inner, heads, key_heads, vocabulary, **more):
    sizes = dict(num_hidden_layers=layers, hidden_size=width, intermediate_size=inner, vocab_size=vocabulary)
    return sizes | dict(num_attention_heads=heads, num_key_value_heads=key_heads, max_position_embeddings=2**17) | more


QWEN_397B = dict(head_dim=256, num_experts=512, num_experts_per_tok=10, moe_intermediate_size=1024)
QWEN_397B |= dict(shared_expert_intermediate_size=1024, linear_num_value_heads=64)
SIZES = [
    ("reward-ultrafeedback", "qwen2", decoder(24, 896, 4864, 14, 2, 151936, tie_word_embeddings=True)),
    ("reward-ultrafeedback", "llama", decoder(16, 2048, 8192, 32, 8, 128256, tie_word_embeddings=True)),
    ("dpo-helpsteer3", "qwen2", decoder(28, 3584, 18944, 28, 4, 152064)),
    ("sft-dolly", "gpt_neox", decoder(32, 2560, 10240, 32, 32, 50280)),
    ("dpo-gpt-oss-120b", "gpt_oss", {}),
    ("grpo-mlperf", "qwen3_5_moe_text", decoder(60, 4096, 1024, 32, 2, 248320, **QWEN_397B)),
]


@exhaustive
@pytest.mark.parametrize(("name", "kind", "sizes"), SIZES, ids=[f"{case[0]}-{case[1]}" for case in SIZES])
def test_every_jobs_recipe_fits_its_hardware(tmp_path, name, kind, sizes):
    path = RECIPES / f"{name}.yaml"
    devices, gib = re.search(r"# Hardware: (\d+) x (\d+) GiB", path.read_text()).groups()
    transformers.AutoConfig.for_model(kind, **sizes).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    sweep = read_sweep(path, dict(model=tmp_path, data=None))  # every row is then taken to fill --max-length
    words = sweep.trials[-1].arguments(Path()) + ["--engine=URL"] * bool(sweep.engine)
    print(launch("sweeps.fit", sweep.script, *words, devices=devices, device_gib=gib).succeeded().output)
