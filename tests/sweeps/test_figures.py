"""A figure is of what it says: the export as it was trained, the sample that was drawn, the answer that was given."""

import json
import tracemalloc

import pytest
import tiny
import torch
import transformers
from launching import launch
from test_after_the_run import chat_ids, lines

from common.data import Chat
from common.hub import ModelSource
from common.messages import Stop
from common.rollouts import loop
from common.rollouts.rewards.answers import stated_answer
from common.rollouts.rewards.maths import MathReward
from common.rollouts.rewards.model import load_scorer

SWITCHED = "{% if think is not defined or think %}the cat{% endif %}" + tiny.TEMPLATE


@pytest.mark.parametrize("rendering", [dict(template_args='{"think": false}'), dict(chat_template="none")])
def test_an_export_is_rendered_as_it_was_trained_unless_a_flag_says_otherwise(flags, family, tmp_path, rendering):
    options = flags("sft.py", model=family("Llama", template=SWITCHED), eval_size=3, max_steps=1, lora_rank=2)
    first = launch("sft.py", **options | rendering).succeeded()
    options |= dict(model=first.dir / "model", run_dir=tmp_path / "next", save_every=1)
    second = launch("sft.py", **options).succeeded()
    assert second.series("eval/loss")[0] == pytest.approx(first.series("eval/loss")[-1], abs=1e-5)
    launch("sweeps.export", second.dir / "checkpoints/step-1", tmp_path / "out").succeeded()
    for folder in (first.dir / "adapter", second.dir / "model", tmp_path / "out"):
        chat = Chat(ModelSource(str(folder)))
        assert "the cat" not in chat.decode(chat.encode("a", []).prompt)
    (tmp_path / "mine.jinja").write_text(SWITCHED)
    chat = Chat(ModelSource(str(first.dir / "model")), str(tmp_path / "mine.jinja"), '{"think": true}')
    assert "the cat" in chat.decode(chat.encode("a", []).prompt)


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "the cat", "input": "sat", "response": "on the mat"},
        {"prompt": "the cat\n\nsat", "chosen": "good", "rejected": "bad"},
        {"messages": [{"role": "user", "content": "the cat\n\nsat"}, {"role": "assistant", "content": "good"}]},
    ],
    ids=["demonstration", "pair", "chat"],
)
def test_a_file_of_samples_is_scored_by_its_samples(flags, llama, tmp_path, row):
    long = json.loads(json.dumps(row).replace("the cat", "the cat " * 300))
    options = dict(data=tiny.write_rows(tmp_path / "rows", [long, row]), samples=3, max_new_tokens=6, precision="fp32")
    launch("sweeps.generate", model=llama, out=tmp_path / "samples", **options).succeeded()
    judge = launch("reward.py", **flags("reward.py", max_steps=1, lr=0.1)).succeeded().dir / "model"
    options = dict(data=tmp_path / "samples", precision="fp32")
    launch("sweeps.score", model=judge, out=tmp_path / "by model", **options).succeeded()
    rewards = dict(reward=[f"model:{judge}", "tests/reward_functions.py:low_ids"], reward_weights=[2, 0])
    launch("sweeps.score", ranks=2, out=tmp_path / "by rewards", **rewards, **options).succeeded()

    model = transformers.AutoModelForSequenceClassification.from_pretrained(judge)
    tokenizer = transformers.AutoTokenizer.from_pretrained(judge)
    (dropped, *by_model), (_, *by_rewards) = lines(tmp_path / "by model"), lines(tmp_path / "by rewards")
    assert dropped == long | {"dropped": "too long"} and len({line["score"] for line in by_model}) == 3
    for line, other in zip(by_model, by_rewards, strict=True):
        expected = model(chat_ids(tokenizer, "the cat\n\nsat", line["completion"])).logits.item()
        assert [line["score"], other["score/model"], other["score"] / 2] == pytest.approx([expected] * 3, abs=1e-5)
        assert other["score/low_ids"] is not None


def test_math_scores_samples(tmp_path):
    samples = [("It is 18.", False), ("It is 17.", False), ("So 9 + 9 = 18 eggs. Next we", True), ("", False)]
    samples += [("Answer: She has 9 * 2 = 18 eggs. Next we", True)]
    rows = [
        {"prompt": "Eggs?", "answer": "18", "output": "18", "completion": text, "truncated": cut}
        for text, cut in samples
    ]
    data = tiny.write_rows(tmp_path / "samples", rows)
    for name, columns in (("out", []), ("named", ["response=completion"]), ("as generated", ["response=output"])):
        launch("sweeps.score", reward=["math"], data=data, out=tmp_path / name, columns=columns).succeeded()
        assert [line["score"] for line in lines(tmp_path / name)] == [1, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("cut_off", "gold", "score"),
    [
        ("9 + 9 = 18 eggs. Next we must subtract", "18", 0),
        ("18", "18", 0),
        ("So we have\n$18$", "18", 0),
        ("#### 18", "18", 0),  # of 180, perhaps
        ("So \\boxed{18", "18", 0),
        ("#### Step 18\nFirst we", "18", 0),
        ("<think>Perhaps \\boxed{18}. But", "18", 0),
        ("Not that one.\nB", "B", 0),
        ("So \\boxed{18}. To check, 7", "18", 1),
        ("#### 18\n\nQuestion: 7 cats", "18", 1),
        ("The answer is 18. To check, 7", "18", 1),
        ("The answer is (B). To check", "B", 1),
    ],
)
def test_a_completion_that_was_cut_off_counts_only_by_an_answer_that_it_states(cut_off, gold, score):
    assert loop.run(MathReward()([stated_answer(cut_off)], answer=[gold])) == [score]


@pytest.mark.parametrize("labels", [None, 3])
def test_no_reward_model_scores_with_a_head_that_was_not_loaded(tmp_path, labels):
    sizes = dict(vocab_size=tiny.VOCAB, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    kind = transformers.BertForSequenceClassification if labels else transformers.BertModel
    kind(transformers.BertConfig(num_labels=labels or 1, **sizes)).save_pretrained(tmp_path)
    transformers.BertConfig(num_labels=1, architectures=["BertForSequenceClassification"], **sizes).save_pretrained(
        tmp_path
    )
    tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(Stop, match="no tensor of the right shape for classifier.bias, classifier.weight"):
        load_scorer(ModelSource(str(tmp_path)), torch.float32, 64, None)


@pytest.mark.parametrize(
    ("completion", "score"), [("So the answer is 4. But", 0), ("Hm.</think> The answer is 4. But", 1)]
)
def test_a_sample_that_is_cut_off_inside_reasoning_that_its_template_opened_scores_0(
    family, tmp_path, completion, score
):
    model = family("Llama", template=tiny.TEMPLATE.replace("assistant\n{% endif", "assistant\n<think>\n{% endif"))
    data, samples = tiny.write_rows(tmp_path / "rows", [{"prompt": "the cat", "answer": 4}]), tmp_path / "samples"
    launch("sweeps.generate", model=model, data=data, out=samples, max_new_tokens=2).succeeded()
    tiny.write_rows(samples, [line | {"completion": completion, "truncated": True} for line in lines(samples)])
    launch("sweeps.score", reward=["math"], data=samples, out=tmp_path / "scores").succeeded()
    assert [line["score"] for line in lines(tmp_path / "scores")] == [score]


@pytest.mark.slow
def test_scoring_holds_no_more_rows_than_a_batch(tmp_path):
    from sweeps.score import __main__ as score

    rows = [{"prompt": f"q{n}", "completion": "4", "answer": 4, "note": "x" * 10_000} for n in range(1500)]
    args = score.Args([tiny.write_rows(tmp_path / "rows", rows)], tmp_path / "scores", reward=["math"])
    two_rows = tiny.write_rows(tmp_path / "two-rows", rows[:2])
    score.main(score.Args([two_rows], tmp_path / "warm-up", reward=["math"]))  # so that no first import is counted
    tracemalloc.start()
    score.main(args)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8e6 and len(lines(args.out)) == 1500
