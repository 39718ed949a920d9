import math

import oracle
import pytest
import tiny
import torch
from launching import launch
from safetensors.torch import load_file
from transformers import AutoModel, AutoTokenizer


@pytest.mark.parametrize("ranks", [1, 3])
def test_losses_and_gradients_match_the_oracle_when_continuing_a_reward_model(flags, tmp_path, ranks):
    first = launch("reward.py", **flags("reward.py", run_dir=tmp_path / "first", max_steps=1)).succeeded()
    rows = [row | ({"margin": index / 10} if index % 2 else {}) for index, row in enumerate(flags.rows)]
    data = tiny.write_rows(tmp_path / "margins.jsonl", rows)
    options = flags(
        "reward.py", model=first.dir / "model", data=data, center_weight=0.05, batch_size=5, pack_tokens=100
    )
    result = launch("reward.py", ranks=ranks, hooks=[("record_gradients",)], **options).succeeded()
    model, tokenizer = oracle.load(options["model"], score=True), AutoTokenizer.from_pretrained(options["model"])
    oracle.assert_matches(result, oracle.reward(model, tokenizer, rows, **options))


def test_the_head_starts_small_and_depends_on_the_seed_alone(flags, tmp_path):
    heads = []
    for ranks, seed in ((1, 0), (3, 0), (1, 1)):
        options = flags("reward.py", run_dir=tmp_path / f"{ranks}-{seed}", seed=seed, max_steps=1, lr=1e-6)
        result = launch("reward.py", ranks=ranks, **options).succeeded()
        assert result.series("train/loss")[0] == pytest.approx(math.log(2), abs=0.1)
        heads.append(load_file(result.dir / "model/model.safetensors")["score.weight"])
    assert torch.allclose(heads[0], heads[1], atol=3e-6) and not torch.allclose(heads[0], heads[2], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "raw"),
    [
        ("Llama", False),
        ("Qwen2", False),
        ("GPT-NeoX", True),
        ("GPT-2", True),
        ("gpt-oss", False),
        ("Gemma 3 multimodal", False),
        ("Qwen3.5", False),
    ],
)
def test_the_export_gives_our_scores_alone_and_padded(flags, family, tmp_path, name, raw):
    held_out = tiny.pairs(6, seed=1)
    model = family(name, template=None) if raw else family(name)  # pad is EOS, and EOS closes the last turn
    options = flags(
        "reward.py", model=model, eval_size=None, eval_data=tiny.write_rows(tmp_path / "eval.jsonl", held_out)
    )
    result = launch("reward.py", **options).succeeded()
    exported, tokenizer = (
        oracle.load(result.dir / "model", score=True),
        AutoTokenizer.from_pretrained(result.dir / "model"),
    )
    texts = [(row["prompt"], row[side]) for row in held_out for side in ("chosen", "rejected")]
    if raw:
        ids = [tokenizer(prompt + response + tokenizer.eos_token)["input_ids"] for prompt, response in texts]
    else:
        ids = [sum(oracle.encode(tokenizer, *text), []) for text in texts]
    with torch.no_grad():
        alone = torch.cat([exported(input_ids=torch.tensor([sequence])).logits[0] for sequence in ids])
        padded = exported(**tokenizer.pad({"input_ids": ids}, return_tensors="pt")).logits[:, 0]
    torch.testing.assert_close(padded, alone, atol=1e-5, rtol=1e-4)
    last = result.metrics[-1]
    ours = last["eval/score_mean"], last["eval/score_std"], last["eval/margin"]
    expected = torch.stack([alone.mean(), alone.std(), (alone[0::2] - alone[1::2]).mean()])
    assert ours == pytest.approx(expected.tolist(), abs=1e-5)


def test_it_learns_and_shows_when_it_has_only_learnt_length(flags, tmp_path):
    rows = [
        row | {"chosen": "the cat sat " * 5 + row["chosen"][:8], "rejected": row["chosen"][:8]}
        for row in tiny.pairs(90)
    ]
    options = flags(
        "reward.py", data=tiny.write_rows(tmp_path / "long.jsonl", rows), eval_size=20, max_steps=15, lr=3e-3
    )
    last = launch("reward.py", **options).succeeded().metrics[-1]
    assert last["eval/accuracy"] > 0.9 and last["eval/length_correlation"] > 0.7
    assert last["eval/longer_wins_accuracy"] == 1


@pytest.mark.parametrize("name", ["Qwen3.5-MoE", pytest.param("OLMo 2", marks=pytest.mark.slow)])
def test_a_family_without_a_classifier_gets_a_head_and_its_export_scores_alike(flags, family, tmp_path, name):
    held_out = tiny.pairs(1, seed=5)
    options = dict(model=family(name), eval_size=None, eval_data=tiny.write_rows(tmp_path / "held.jsonl", held_out))
    result = launch("reward.py", **flags("reward.py", **options)).succeeded()
    folder = result.dir / "model"
    ids = sum(oracle.encode(AutoTokenizer.from_pretrained(folder), held_out[0]["prompt"], held_out[0]["chosen"]), [])
    state = AutoModel.from_pretrained(folder)(torch.tensor([ids])).last_hidden_state[0, -1]
    score = state @ load_file(folder / "model.safetensors")["score.weight"][0]
    assert score.item() == pytest.approx(result.series("eval/chosen_score")[-1], abs=1e-5)
