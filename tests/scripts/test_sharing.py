"""Rows that open alike are computed together, in every script, and train just as they would apart."""

import random

import oracle
import pytest
import test_distill
import tiny
from cases import exhaustive
from launching import launch
from test_families import loaded
from transformers import AutoTokenizer

SCRIPTS = ["sft.py", "dpo.py", "reward.py", "grpo.py", "distill.py"]
MODELS = ["gpt-oss", "Qwen3.5", "Gemma 2"]  # sinks and windows, linear attention, and a softcap
LAYOUTS = [(1, {}), (3, dict(pack_tokens=200)), (2, dict(context_parallel=2))]
# Each script meets each model and each layout.
MARKS_BY_SHIFT = [(), pytest.mark.slow, exhaustive]
CASES = [
    pytest.param(script, MODELS[(at + shift) % 3], LAYOUTS[(at + 2 * shift) % 3], marks=marks)
    for at, script in enumerate(SCRIPTS)
    for shift, marks in enumerate(MARKS_BY_SHIFT)
]


def forest_of_rows():
    """One instruction, two documents, and questions of which two are the same, as are the starts of their answers."""
    generator = random.Random(0)
    instruction, *documents = (tiny.sentence(generator, 40, 40) for _ in range(3))
    rows = [
        row | {"prompt": f"{instruction} {documents[at % 2]} {row['prompt']}", "flat": False}
        for at, row in enumerate(tiny.pairs(7))
    ]
    return [*rows, rows[0] | {"chosen": rows[0]["chosen"] + " and then good"}]


def expected(script, options, rows):
    model = options["model"]
    tokenizer = AutoTokenizer.from_pretrained(model)
    if script == "distill.py":
        return test_distill.expected(options, rows)
    if script == "sft.py":
        return oracle.sft(oracle.load(model), tokenizer, rows, **options)
    if script == "reward.py":
        policy = oracle.load(model, score=True, num_labels=1)
        policy.score.weight.data.copy_(loaded(model, check=False, head="score").hf.score.weight)
        return oracle.reward(policy, tokenizer, rows, **options)
    return getattr(oracle, script[:-3])(oracle.load(model), oracle.load(model), tokenizer, rows, **options)


@pytest.mark.parametrize(("script", "name", "layout"), CASES)
def test_losses_and_gradients_are_those_of_one_sequence_at_a_time(flags, family, tmp_path, script, name, layout):
    (ranks, changes), rows = layout, forest_of_rows()
    options = flags(script, model=family(name), batch_size=8, max_steps=2, lr=1e-5, **changes)
    options["data"] = tiny.write_rows(tmp_path / "forest.jsonl", rows)
    if name == "Qwen3.5" and "pack_tokens" in changes:
        options["pack_tokens"] *= 3  # each of its branches takes a whole chunk, so 200 tokens hold just one row
    hooks = [("record_gradients",), ("fixed_completions",)]
    result = launch(script, ranks=ranks, hooks=hooks, **options).succeeded()
    oracle.assert_matches(result, expected(script, options, rows))

    tokenizer = AutoTokenizer.from_pretrained(options["model"])
    responses_per_row = options.get("group_size", 1)
    prompts_apart = responses_per_row * sum(len(oracle.prompt_ids(tokenizer, row["prompt"])) for row in rows)
    assert result.config["kernels"]["layout"] == "shared-prefix packs"
    assert max(result.series("perf/computed_tokens")) < prompts_apart  # with the responses


def test_computed_tokens_are_the_distinct_prefixes_and_a_small_pack_is_named(flags, llama, tmp_path):
    rows, tokenizer = forest_of_rows(), AutoTokenizer.from_pretrained(llama)
    options = flags("sft.py", batch_size=8, max_steps=1) | dict(data=tiny.write_rows(tmp_path / "forest.jsonl", rows))
    sequences = [sum(oracle.encode(tokenizer, row["prompt"], row["chosen"]), []) for row in rows]
    prefixes = {tuple(ids[:end]) for ids in sequences for end in range(1, len(ids) + 1)}
    whole = launch("sft.py", **options).succeeded()
    assert whole.series("perf/computed_tokens") == [len(prefixes)] and "--pack-tokens" not in whole.output

    cut = launch("sft.py", **options | dict(pack_tokens=2, run_dir=tmp_path / "cut")).succeeded()
    assert cut.series("perf/computed_tokens")[0] > 2 * len(prefixes)
    assert cut.output.count("Raise --pack-tokens") == 1


@pytest.mark.slow
def test_packs_fit_a_teacher_that_can_share_nothing(flags, family, tmp_path):
    rows = forest_of_rows()
    options = flags("distill.py", off_policy=True, batch_size=8, max_steps=1, pack_tokens=400, teacher=family("BLOOM"))
    options["data"] = tiny.write_rows(tmp_path / "forest.jsonl", rows)
    result = launch("distill.py", hooks=[("record_gradients",), ("refuse_packs_over", 400)], **options).succeeded()
    oracle.assert_matches(result, test_distill.expected(options, rows))


def test_rows_that_differ_only_in_the_teachers_context_are_taught_apart(flags, tmp_path):
    rows = [flags.rows[0] | {"hint": hint} for hint in ("the cat sat", "Paris is very good", "a dog", "the cat sat")]
    options = flags("distill.py", off_policy=True, max_steps=1) | dict(teacher_context="hint")
    options["data"] = tiny.write_rows(tmp_path / "hinted.jsonl", rows)
    result = launch("distill.py", hooks=[("record_gradients",)], **options).succeeded()
    oracle.assert_matches(result, test_distill.expected(options, rows))
