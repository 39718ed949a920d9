import json
import re
from pathlib import Path

import oracle
import pytest
import tiny
import torch
from launching import ROOT, launch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from common.data.chat.chat import Chat
from common.hub import ModelSource
from common.messages import Stop
from common.model import Model
from common.model.selfcheck import self_check
from common.model.weights import export
from common.model.weights.load import load_weights
from common.rollouts.sampling.builtin.sampler import Sampler

CASES = [(name, 1) for name in tiny.FAMILIES] + [(name, 3) for name in ("Qwen3-MoE", "Mixtral", "gpt-oss", "Phi-MoE")]


def loaded(folder, dtype=torch.float32, check=True, **options):
    model = Model(ModelSource(str(folder)), dtype, max_length=256, **options)
    load_weights(model)
    for parameter in model.parameters():  # as FSDP would, for the forward pass
        parameter.data = parameter.data.to(dtype)
    if check:
        self_check(model)
    return model


def assert_same_function(actual, expected):
    ids = torch.arange(3, 60)[None]
    torch.testing.assert_close(actual(input_ids=ids).logits, expected(input_ids=ids).logits, rtol=0, atol=2e-4)


@pytest.mark.parametrize(("name", "ranks"), CASES)
@pytest.mark.slow
def test_training_matches_the_oracle_and_the_export_loads(flags, family, name, ranks):
    options = flags("dpo.py", model=family(name), max_steps=2, sft_weight=0.1, lr=1e-4)
    result = launch("dpo.py", ranks=ranks, hooks=[("record_gradients",)], **options).succeeded()
    policy, tokenizer = oracle.load(family(name)), AutoTokenizer.from_pretrained(family(name))
    oracle.assert_matches(result, oracle.dpo(policy, oracle.load(family(name)), tokenizer, flags.rows, **options))

    packed = tiny.FAMILIES[name][2]
    assert result.config["kernels"]["layout"] == ("shared-prefix packs" if packed else "per-sequence")
    assert result.config["kernels"]["head"] == "chunked"
    assert result.output.count("warning:") == result.output.count("per-sequence path") == (not packed), result.output
    assert (
        load_file(result.dir / "model/model.safetensors").keys()
        == load_file(f"{family(name)}/model.safetensors").keys()
    )
    assert_same_function(oracle.load(result.dir / "model"), policy)


@pytest.mark.parametrize("name", tiny.FAMILIES)
@pytest.mark.slow
def test_greedy_sampling_equals_generate(family, name):
    policy, plain = loaded(family(name)), oracle.load(family(name))
    copy = Model(policy.source, torch.float32, max_length=256, trainable=False)
    sampler = Sampler(copy, {1}, temperature=0, max_new_tokens=14, max_prompt_tokens=20, prompts=3, samples=2)
    sampler.refresh(policy)
    assert ("paged cache" in sampler.describe()["sampler"]) == tiny.FAMILIES[name][2]
    prompts = [list(range(40, 60)), [77], list(range(200, 205))]
    for prompt, group in zip(prompts, sampler.generate(prompts, [[(0,), (1,)]] * 3), strict=True):
        expected = plain.generate(
            torch.tensor([prompt]), do_sample=False, max_new_tokens=14, eos_token_id=1, pad_token_id=1
        )
        assert [sample.tokens for sample in group] == [expected[0, len(prompt) :].tolist()] * 2


@pytest.mark.parametrize("name", [name for name, (_, _, packed) in tiny.FAMILIES.items() if packed])
@pytest.mark.slow
def test_bf16_rounding_does_not_fail_the_self_check(family, name, capsys):
    assert loaded(family(name), torch.bfloat16).route.layout == "shared"
    assert "warning" not in capsys.readouterr().out


def test_the_docs_list_these_families_on_these_paths():
    rows = re.findall(r"^\| (.+?) \| (packed|per-sequence) \|", (ROOT / "docs/models.md").read_text(), re.MULTILINE)
    assert {name: path == "packed" for name, path in rows} == {name: case[2] for name, case in tiny.FAMILIES.items()}


@pytest.mark.parametrize(("name", "ranks"), [("Llama", 3), ("GPT-2", 1), ("Mixtral", 1)])
def test_lora_matches_peft_and_exports_merged_and_as_an_adapter(flags, family, name, ranks):
    import peft

    options = flags("dpo.py", model=family(name), lora_rank=2, lora_alpha=6)
    result = launch("dpo.py", ranks=ranks, hooks=[("record_gradients",)], **options).succeeded()
    config = peft.LoraConfig.from_pretrained(result.dir / "adapter")
    assert (config.r, config.lora_alpha) == (2, 6)
    policy = peft.get_peft_model(oracle.load(family(name)), config).base_model.model.eval()
    start = dict(loaded(family(name), check=False, lora_rank=2).hf.named_parameters())
    for key, parameter in policy.named_parameters():
        if parameter.requires_grad:
            parameter.data.copy_(start[key])
    tokenizer = AutoTokenizer.from_pretrained(family(name))
    oracle.assert_matches(result, oracle.dpo(policy, oracle.load(family(name)), tokenizer, flags.rows, **options))
    assert_same_function(oracle.load(result.dir / "model"), policy)
    assert_same_function(
        peft.PeftModel.from_pretrained(oracle.load(family(name)), result.dir / "adapter").eval(), policy
    )


def test_a_lora_reward_model_keeps_its_head_in_the_adapter(flags, llama):
    import peft

    result = launch("reward.py", ranks=2, **flags("reward.py", lora_rank=2, precision="bf16")).succeeded()
    adapted = peft.PeftModel.from_pretrained(
        oracle.load(llama, score=True, num_labels=1), result.dir / "adapter"
    ).eval()
    ids = torch.arange(3, 60)[None]
    assert adapted(ids).logits.item() == pytest.approx(
        oracle.load(result.dir / "model", score=True)(ids).logits.item(), abs=0.01
    )


def test_mxfp4_is_dequantised_on_load(flags, tmp_path):
    from transformers import Mxfp4Config

    folder = Path(tiny.save_model(tmp_path / "mxfp4", "gpt-oss"))
    tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(key).shape
        shape = experts, outputs, inputs // 32
        tensors[f"{key}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator)
        tensors[f"{key}_scales"] = torch.randint(121, 124, shape, dtype=torch.uint8, generator=generator)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    result = launch("dpo.py", ranks=3, **flags("dpo.py", model=folder, lr=1e-7, max_steps=1)).succeeded()
    expected = oracle.load(folder, quantization_config=Mxfp4Config(dequantize=True)).float()
    torch.testing.assert_close(oracle.load(result.dir / "model").state_dict(), expected.state_dict(), rtol=0, atol=1e-6)


def test_sharded_files_are_read_and_written_in_pieces(family, tmp_path, monkeypatch):
    original = oracle.load(family("Qwen3-MoE"))
    original.save_pretrained(tmp_path / "sharded", max_shard_size="30KB")
    tiny.tokenizer().save_pretrained(tmp_path / "sharded")
    monkeypatch.setattr("common.model.weights.read._CHUNK_ELEMENTS", 100)
    monkeypatch.setattr("common.model.weights.write._FILE_BYTES", 50_000)
    model = loaded(tmp_path / "sharded", check=False)
    export.export_model(model, Chat(model.source), tmp_path / "out")
    assert len(list((tmp_path / "out").glob("model-*.safetensors"))) > 1
    torch.testing.assert_close(oracle.load(tmp_path / "out").state_dict(), original.state_dict(), rtol=0, atol=0)


def test_any_other_conversion_of_transformers_round_trips(family, tmp_path, monkeypatch):
    monkeypatch.setattr("common.model.weights.keymap._only_stacks", lambda converter: False)
    model = loaded(family("Mixtral"), check=False)
    export.export_model(model, Chat(model.source), tmp_path / "out")
    torch.testing.assert_close(
        *(load_file(f"{folder}/model.safetensors") for folder in (tmp_path / "out", family("Mixtral"))), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("damage", "phrase"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "no tensor for model.norm.weight"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(33)}), r"is \(33,\) in the files"),
        (lambda tensors: tensors.update({"lm_head.weight": torch.ones(tiny.VOCAB, 32)}), "hold different values"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused(tmp_path, damage, phrase):
    path = Path(tiny.save_model(tmp_path / "model")) / "model.safetensors"
    tensors = load_file(path)
    damage(tensors)
    save_file(tensors, path)
    with pytest.raises(Stop, match=phrase):
        loaded(path.parent)


@pytest.mark.parametrize("name", ["gpt-oss", "GPT-2", "Gemma 3 multimodal", "Qwen3.5-MoE"])
@pytest.mark.slow
def test_grpo_runs_in_bf16_with_a_reference(flags, family, name):
    options = flags("grpo.py", model=family(name), precision="bf16", kl_coef=0.1, max_steps=2)
    result = launch("grpo.py", **options).succeeded()
    assert result.series("train/kl")[0] == 0 < result.series("train/kl")[1]
    assert max(result.series("train/sampler_gap")) < 0.05
