import json
import math

import oracle
import pytest
import tiny
import torch
from cases import each_once
from launching import launch
from transformers import AutoTokenizer

import grpo

FUNCTIONS = "tests/reward_functions.py"
CLIPPED = dict(updates_per_step=2, clip_low=0.02, clip_high=0.03, max_steps=2)
MLPERF = dict(
    advantage="leave_one_out", mask_truncated=True, importance_cap=1.05, mask_ratio_below=0.97, mask_ratio_above=1.04
)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    ("ranks", "changes"),
    each_once(
        [1, 3],
        [
            dict(loss="dapo", temperature=0.7, **CLIPPED),
            dict(loss="grpo", kl_coef=0.3, pack_tokens=48, **CLIPPED),
            dict(loss="dr_grpo", advantage="mean", batch_size=2, **CLIPPED),
            dict(loss="gspo", **CLIPPED),
            dict(loss="cispo", **CLIPPED),
            MLPERF,
        ],
    ),
)
def test_losses_and_gradients_match_the_oracle(flags, llama, ranks, changes):
    options, shift = flags("grpo.py", **changes), 0.2 * (changes is MLPERF)
    hooks = [("record_gradients",), ("fixed_completions", shift)]
    result = launch("grpo.py", ranks=ranks, hooks=hooks, **options).succeeded()
    tokenizer = AutoTokenizer.from_pretrained(llama)
    oracle.assert_matches(
        result, oracle.grpo(oracle.load(llama), oracle.load(llama), tokenizer, flags.rows, shift=shift, **options)
    )
    assert max(result.series("train/ratio_masked" if changes is MLPERF else "train/clip_share")) > 0


@pytest.mark.parametrize("kind", ["standardised", "mean", "leave_one_out"])
def test_equal_rewards_give_exactly_zero_and_missing_ones_stay_out(kind):
    nan = float("nan")
    rewards = torch.tensor([[0.7] * 8, [0.1] * 7 + [nan], [nan] * 8, [1.0, 0.0] + [nan] * 6])
    advantages = grpo.group_advantages(rewards, grpo.Args("model", advantage=kind))
    size = {"standardised": 0.5 / (0.5**0.5 + 1e-4), "mean": 0.5, "leave_one_out": 1.0}[kind]
    assert not advantages[:3].any()
    assert advantages[3].tolist() == pytest.approx([size, -size] + [0] * 6)


def test_flat_groups_and_old_logprobs_cost_no_forward_and_no_reference_is_loaded(flags, tmp_path):
    rows = [row | {"flat": index > 0} for index, row in enumerate(flags.rows[:3])]
    options = flags("grpo.py", data=tiny.write_rows(tmp_path / "flat.jsonl", rows), batch_size=1)
    hooks = [
        ("count_calls", name)
        for name in ("common.model:Model.forward", "common.model.weights.load:load_weights", "common.run:Run.steps")
    ]
    result = launch("grpo.py", hooks=hooks, **options).succeeded()
    assert result.output.count("load_weights]") == 1
    assert result.output.partition("steps]")[2].count("forward]") == 2  # one group, and the last check
    assert sorted(result.series("train/flat_groups")) == sorted(result.series("train/skipped")) == [0, 1, 1]


@pytest.mark.parametrize(
    "changes",
    [{}, pytest.param(dict(lora_rank=8, kl_coef=0.001, temperature=0.3, eval_temperature=0.3), marks=pytest.mark.slow)],
    ids=["full", "lora"],
)
def test_it_learns_from_its_own_samples_and_the_sampler_keeps_up(flags, changes):
    settings = dict(
        reward=[f"{FUNCTIONS}:low_ids"],
        max_steps=25,
        lr=1e-2,
        group_size=8,
        eval_size=3,
        pass_reward=0.5,
        temperature=1.3,
        eval_temperature=1.3,
    )
    result = launch("grpo.py", **flags("grpo.py", **settings | changes)).succeeded()
    before, after = result.series("eval/reward")
    assert after > before + 0.15
    assert max(result.series("train/sampler_gap")) < 1e-5
    last = result.metrics[-1]
    assert last["eval/reward_low"] <= after <= last["eval/reward_high"] and last["eval/pass@1"] <= last["eval/pass@4"]
    assert {
        "train/entropy",
        "train/length",
        "train/truncated",
        "perf/generate_seconds",
        "perf/score_seconds",
    } < last.keys()
    assert (last.get("train/kl", 0) > 0) == bool(changes)
    assert [line.get("eval", False) for line in lines(result.dir / "rollouts.jsonl")] == [True] * 4 + [False] * 200 + [
        True
    ] * 4
    assert {"step", "row", "where", "source", "prompt", "completion", "reward", "reward/low_ids"} == lines(
        result.dir / "rollouts.jsonl"
    )[4].keys()


@pytest.mark.slow
def test_samples_do_not_depend_on_ranks_or_memory(flags, tmp_path):
    runs = []
    for name, ranks, changes in (("one", 1, {}), ("three", 3, dict(sampler_tokens=70, pack_tokens=40))):
        options = flags("grpo.py", run_dir=tmp_path / name, **changes)
        launch("grpo.py", ranks=ranks, hooks=[("record_rollouts",)], **options).succeeded()
        runs.append(lines(tmp_path / f"{name}-rollouts.jsonl"))
    assert runs[0] == runs[1] and len(runs[0]) == 3


def test_refills_replace_flat_groups_a_bounded_number_of_times(flags, tmp_path):
    result = launch("grpo.py", **flags("grpo.py", refill_rounds=1, batch_size=5, max_steps=2)).succeeded()
    assert result.series("train/flat_groups") == [0, 0] and set(result.series("train/prompts_drawn")) <= {5, 10}
    assert 10 in result.series("train/prompts_drawn")


def test_functions_get_what_trl_gives_them(flags, tmp_path):
    rows = [
        {"question": "the cat", "answer": "007", "mixed": 1, "nested": {"a": [1.5, None]}},
        {"messages": [{"role": "user", "content": "a dog"}], "answer": "2024-01-05", "mixed": "1", "late": True},
    ]
    options = flags(
        "grpo.py",
        data=tiny.write_rows(tmp_path / "mixed.jsonl", rows),
        reward=[f"{FUNCTIONS}:spy"],
        max_steps=1,
        group_size=2,
    )
    launch("grpo.py", env={"SPY_FILE": str(tmp_path / "spy")}, **options).succeeded()
    calls = sorted(lines(tmp_path / "spy"), key=lambda call: call["answer"])
    assert {len(values) for call in calls for values in call.values()} == {2}  # one group in each
    text, chat = ({name: values[0] for name, values in call.items()} for call in calls)
    assert isinstance(text.pop("completions"), str) and chat.pop("completions")[0]["role"] == "assistant"
    assert all(type(token) is int for row in (text, chat) for token in row.pop("completion_ids"))
    assert text == {"prompts": "the cat", "answer": "007", "mixed": 1, "nested": {"a": [1.5, None]}, "late": None}
    assert chat == {"prompts": rows[1]["messages"], "answer": "2024-01-05", "mixed": "1", "nested": None, "late": True}


def test_weights_and_none(flags):
    sources = ["--reward", f"{FUNCTIONS}:low_ids", "--reward", f"{FUNCTIONS}:only_flat"]
    options = flags("grpo.py", reward=None, reward_weights=[2, 0.5], batch_size=11, max_steps=2)
    last = launch("grpo.py", *sources, **options).succeeded().metrics[-1]
    assert last["train/reward/only_flat"] == 2
    assert last["train/reward"] == pytest.approx(2 * last["train/reward/low_ids"] + 0.5 * 2 * 4 / 11)


def test_a_reward_model_scores_through_its_own_template(flags, family, tmp_path):
    other = family("Qwen2", template=tiny.TEMPLATE.replace("<|turn|>", "<|turn|>the "))
    trained = launch("reward.py", **flags("reward.py", model=other, run_dir=tmp_path / "rm")).succeeded().dir / "model"
    result = launch("grpo.py", ranks=2, **flags("grpo.py", reward=[f"model:{trained}"], max_steps=1)).succeeded()
    model, tokenizer = oracle.load(trained, score=True), AutoTokenizer.from_pretrained(trained)
    for sample in lines(result.dir / "rollouts.jsonl"):
        turns = [{"role": "user", "content": sample["prompt"]}, {"role": "assistant", "content": sample["completion"]}]
        score = model(**tokenizer.apply_chat_template(turns, return_tensors="pt")).logits.item()
        assert sample["reward"] == pytest.approx(score, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "ranks", "phrases"),
    [
        ("raises", 2, ["raises raised ZeroDivisionError", "rows.jsonl line 3"]),
        ("too_few", 1, ["too_few returned 3 values for 4"]),
        ("not_finite", 2, ["not_finite returned nan", "rows.jsonl line 3"]),
    ],
)
@pytest.mark.slow
def test_a_failing_reward_stops_all_ranks_and_shows_the_row(flags, name, ranks, phrases):
    launch("grpo.py", ranks=ranks, **flags("grpo.py", reward=[f"{FUNCTIONS}:{name}"], batch_size=11)).failed_with(
        *phrases
    )


@pytest.mark.parametrize(
    ("spec", "phrase"),
    [
        ("nowhere.py:f", "no Python file nowhere.py"),
        (f"{FUNCTIONS}:typo", "no function typo (found: by_tokens"),
        (f"{FUNCTIONS}:needs_more", 'takes "difficulty"'),
        ("maths", "none of: math"),
        ("math", 'line 1: --reward math needs a value in "answer"'),
        ("model:{llama}", "not a reward model"),
    ],
)
def test_a_wrong_reward_is_reported_before_weights_load(flags, llama, spec, phrase):
    options = flags("grpo.py", reward=[spec.format(llama=llama)])
    result = launch(
        "grpo.py", hooks=[("count_calls", "common.model.weights.load:load_weights")], **options
    ).failed_with(phrase)
    assert "[called" not in result.output


@pytest.mark.parametrize(
    ("loss", "low", "high"),
    [("dapo", 0.8, 1.28), ("grpo", 0.8, 1.2), ("dr_grpo", 0.8, 1.2), ("gspo", 0.9997, 1.0004), ("cispo", 0, 5)],
)
def test_each_loss_clips_where_its_paper_does(loss, low, high):
    logp = torch.tensor([[-21.0], [-1.0]], dtype=torch.float64)
    advantage = torch.tensor([[-1.0], [1.0]])  # the signs with which the clip holds a ratio of e^-10 and of e^10
    values, _ = grpo.policy_loss(
        logp, torch.full_like(logp, -11), advantage, torch.ones(2, 1), grpo.Args("m", loss=loss)
    )
    ratios = -values / advantage / (logp if loss == "cispo" else 1)
    assert ratios.flatten().tolist() == pytest.approx([max(low, math.exp(-10)), high], abs=1e-9)


def test_a_ratio_on_the_edge_of_the_clip_keeps_its_whole_gradient():
    logp, ones = torch.zeros(1, 1, requires_grad=True), torch.ones(1, 1)
    loss, _ = grpo.policy_loss(logp, logp.detach(), ones, ones, grpo.Args("model", clip_low=0, clip_high=0))
    assert torch.autograd.grad(loss, logp)[0] == -1
