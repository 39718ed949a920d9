"""sft.py --add-tokens."""

import oracle
import pytest
import tiny
import torch
from launching import launch
from test_families import assert_same_function
from test_resume import STEP
from transformers import AutoTokenizer

TEMPLATE = tiny.TEMPLATE.replace("{{ eos_token }}", "<end>").replace("<|turn|>", "<new turn>")
OLD = len(tiny.tokenizer())


def resized(folder, tokens):
    """As a user of plain transformers would start."""
    model, tokenizer = oracle.load(folder), AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    model.resize_token_embeddings(max(tiny.VOCAB, len(tokenizer)), mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[OLD : len(tokenizer)] = layer.weight.data[:OLD].mean(0)
    return model, tokenizer


@pytest.fixture
def options(flags, tmp_path):
    (template := tmp_path / "new.jinja").write_text(TEMPLATE)
    return lambda **changes: flags("sft.py", chat_template=template, lr=1e-4, **changes)


def tokens(count):
    return [*(f"<spare {number}>" for number in range(count - 2)), "<new turn>", "<end>"]


@pytest.mark.parametrize(
    ("name", "ranks", "count"), [("Llama", 3, 45), ("GPT-NeoX", 1, 2)], ids=["grown", "in padding"]
)
def test_training_matches_a_resized_model_and_the_export_agrees_with_its_tokenizer(
    flags, options, family, name, ranks, count
):
    given = options(model=family(name), add_tokens=tokens(count))
    result = launch("sft.py", ranks=ranks, hooks=[("record_gradients",)], **given).succeeded()
    model, tokenizer = resized(family(name), tokens(count))
    oracle.assert_matches(result, oracle.sft(model, tokenizer, flags.rows, **given))
    exported, own = oracle.load(result.dir / "model"), AutoTokenizer.from_pretrained(result.dir / "model")
    assert_same_function(exported, model)
    assert own.get_vocab() == tokenizer.get_vocab() and exported.config.vocab_size == max(tiny.VOCAB, OLD + count)
    assert len(own) - 1 in exported.generation_config.eos_token_id and "<end>" in own.all_special_tokens


@pytest.mark.parametrize(
    ("name", "ranks"), [pytest.param("Llama", 2, marks=pytest.mark.slow), ("GPT-NeoX", 1)], ids=["tied", "untied"]
)
def test_under_lora_just_the_new_rows_train(options, family, tmp_path, name, ranks):
    import peft

    given = options(model=family(name), add_tokens=tokens(45), lora_rank=2, weight_decay=0.5, save_every=1) | {
        "lr": 1e-2
    }
    assert all(launch("sft.py", ranks=ranks, hooks=[("signal_at", STEP, 2)], **given).codes)
    result = launch("sft.py", ranks=ranks, **given).succeeded()
    start, exported = resized(family(name), tokens(45))[0], oracle.load(result.dir / "model")
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        before, after = (getattr(model, layer)().weight for model in (start, exported))
        assert torch.equal(before[:OLD], after[:OLD]) and (before[-2:] - after[-2:]).abs().amax(1).min() > 1e-2
    launch("sweeps.export", result.dir / "checkpoints/step-3", tmp_path / "again").succeeded()
    ids = torch.arange(OLD + 10, OLD + 45)[None]
    for other in (oracle.load(tmp_path / "again"), peft.PeftModel.from_pretrained(start, result.dir / "adapter")):
        torch.testing.assert_close(other(input_ids=ids).logits, exported(input_ids=ids).logits, rtol=0, atol=1e-4)


def test_a_token_that_is_there_keeps_its_row(flags, llama):
    result = launch("sft.py", **flags("sft.py", add_tokens=["<|turn|>"], max_steps=1, lr=1e-5)).succeeded()
    before, after = (oracle.load(folder).lm_head.weight for folder in (llama, result.dir / "model"))
    assert "already" in result.output and (before - after).abs().max() < 2e-5
