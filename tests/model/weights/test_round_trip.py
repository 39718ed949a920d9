"""A model gives transformers' or peft's own outputs or is refused, comes out as it went in, and can learn to stop."""

import json
import shutil
from pathlib import Path

import oracle
import pytest
import tiny
import torch
import transformers
from launching import launch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from test_families import assert_same_function, loaded
from test_resume import STEP, assert_same_run

from common.hub import ModelSource
from common.messages import Stop
from common.model.model import Route

UNTAUGHT = tiny.TEMPLATE.replace("{{ eos_token }}", "<|over|>")


def save_adapter(base, folder, model=None, **options):
    torch.manual_seed(3)
    config = LoraConfig(
        **dict(r=3, lora_alpha=5, target_modules=["v_proj", "up_proj"], init_lora_weights=False) | options
    )
    adapted = get_peft_model(model or oracle.load(base), config)
    for name, parameter in adapted.named_parameters():
        if parameter.requires_grad and "lora_" not in name:
            parameter.data = parameter.data + 0.3 * torch.randn_like(parameter)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.eval()


def plain(folder):
    """transformers' model, with the weights as we load them."""
    model = loaded(folder, check=False)
    model.use(Route())
    return model.hf


def change_json(path, **changes):
    content = json.loads(Path(path).read_text()) | changes
    Path(path).write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))


@pytest.mark.parametrize("module", ["embed_tokens", "lm_head"])
def test_an_adapter_that_unties_the_embeddings_is_refused_and_one_on_untied_ones_loads(family, llama, tmp_path, module):
    save_adapter(llama, tmp_path / "tied", modules_to_save=[module])
    with pytest.raises(Stop, match=f"it unties .*{module}.* Merge it"):
        loaded(tmp_path / "tied")
    expected = save_adapter(family("Qwen3"), tmp_path / "untied", modules_to_save=[module])
    assert_same_function(plain(tmp_path / "untied"), expected)


def test_tied_weights_that_differ_in_any_row_are_refused(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("common.model.weights.read._CHUNK_ELEMENTS", 1000)
    weights = load_file(path := shutil.copytree(llama, tmp_path / "model") / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights["lm_head.weight"][-1, -1] += 1
    save_file(weights, path)
    with pytest.raises(Stop, match="its files hold different values"):
        loaded(path.parent)


@pytest.mark.parametrize("name", ["Llama", "Qwen3"])
def test_an_adapter_of_some_tokens_rows_loads(family, tmp_path, name):
    expected = save_adapter(family(name), tmp_path, trainable_token_indices=[40, 7])
    assert_same_function(plain(tmp_path), expected)


def test_an_adapter_of_only_the_text_model_loads_into_the_whole(family, tmp_path):
    text_model = transformers.AutoModelForCausalLM.from_pretrained(base := family("Qwen3.5 multimodal"))
    expected = save_adapter(base, tmp_path, text_model)
    assert not any("language_model" in key for key in load_file(tmp_path / "adapter_model.safetensors"))
    assert_same_function(plain(tmp_path), expected)


@pytest.mark.parametrize("name", ["Qwen3", "GPT-2"])
def test_adapters_that_were_trained_one_on_another_export_as_one(flags, family, tmp_path, name):
    base = family(name)
    save_adapter(base, model := tmp_path / "first", target_modules=["v_proj", "c_fc"], use_rslora=True)
    for ranks in (2, 1):
        options = flags("sft.py", model=model, run_dir=tmp_path / str(ranks), lora_rank=2, lr=1e-2, max_steps=2)
        run = launch("sft.py", ranks=ranks, **options).succeeded().dir
        assert_same_function(
            PeftModel.from_pretrained(oracle.load(base), model := run / "adapter"), oracle.load(run / "model")
        )


def test_an_adapter_that_replaces_the_embeddings_overrides_the_token_rows_of_its_base(family, tmp_path):
    options = dict(target_modules=["dense"])
    first = save_adapter(family("GPT-NeoX"), tmp_path / "first", trainable_token_indices=[5, 6], **options)
    second = save_adapter(None, tmp_path / "second", first.merge_and_unload(), modules_to_save=["embed_in"], **options)
    change_json(tmp_path / "second/adapter_config.json", base_model_name_or_path=str(tmp_path / "first"))
    expected = second.merge_and_unload().get_input_embeddings().weight
    torch.testing.assert_close(plain(tmp_path / "second").get_input_embeddings().weight, expected)


def test_no_adapter_is_written_that_would_differ_from_the_model(flags, family, tmp_path):
    save_adapter(family("Qwen3"), tmp_path / "first", modules_to_save=["norm"])
    result = launch("sft.py", **flags("sft.py", model=tmp_path / "first", lora_rank=2, max_steps=1)).succeeded()
    assert "only model/ is exported" in result.output and not (result.dir / "adapter").exists()


@pytest.mark.parametrize("name", ["Llama", "GPT-NeoX"])
def test_the_adapter_of_a_run_with_new_tokens_is_a_model(flags, family, tmp_path, name):
    (template := tmp_path / "new.jinja").write_text(UNTAUGHT)
    tokens = [*(f"<spare {number}>" for number in range(50)), "<|over|>"]
    options = flags("sft.py", model=family(name), chat_template=template, lora_rank=2, eval_size=3, lr=1e-2)
    first = launch("sft.py", add_tokens=tokens, **options).succeeded()
    second = launch("sft.py", **options | dict(model=first.dir / "adapter", run_dir=tmp_path / "next")).succeeded()
    assert second.series("eval/loss")[0] == pytest.approx(first.series("eval/loss")[-1], abs=1e-5)
    assert_same_function(plain(second.dir / "adapter"), oracle.load(second.dir / "model"))


@pytest.mark.parametrize("config", [{}, {"quantization_config": {"load_in_4bit": True}}])
def test_integers_are_not_taken_for_weights(llama, tmp_path, config):
    weights = load_file(path := shutil.copytree(llama, tmp_path / "model") / "model.safetensors")
    key = "model.layers.1.mlp.down_proj.weight"
    save_file(weights | {key: (100 * weights[key]).to(torch.uint8)}, path)
    change_json(path.with_name("config.json"), **config)
    with pytest.raises(Stop, match="is quantised.* Use its bf16 release"):
        loaded(path.parent)


def test_an_export_keeps_the_keys_that_transformers_4_reads(flags, llama, tmp_path):
    base, scaling = shutil.copytree(llama, tmp_path / "base"), {"rope_type": "linear", "factor": 2.0}
    old = dict(rope_theta=5e5, rope_scaling=scaling, torch_dtype="float16")
    change_json(base / "config.json", rope_parameters=..., dtype=..., auto_map={"AutoModel": "x.Y"}, **old)
    export = launch("sft.py", **flags("sft.py", model=base, max_steps=1, add_tokens=["<a>"])).succeeded().dir / "model"
    config, tokenizer = (json.loads((export / name).read_text()) for name in ("config.json", "tokenizer_config.json"))
    assert {key: config[key] for key in old} == old | {"torch_dtype": "float32"} and "auto_map" not in config
    assert oracle.load(export).config.rope_parameters == oracle.load(base).config.rope_parameters
    assert tokenizer["tokenizer_class"] == "PreTrainedTokenizerFast" and "extra_special_tokens" not in tokenizer
    assert "<a>" in transformers.AutoTokenizer.from_pretrained(export).all_special_tokens


def test_a_tokenizer_that_loses_spaces_is_refused(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    change_json(folder / "tokenizer.json", normalizer={"type": "Replace", "pattern": {"String": " "}, "content": ""})
    with pytest.raises(Stop, match="turns 'the cat sat' into 'thecatsat'"):
        ModelSource(str(folder))


@pytest.fixture
def base_model(family, tmp_path):
    """It has a token to end turns with, which it never writes."""
    folder = shutil.copytree(family("Qwen3"), tmp_path / "base")
    tiny.tokenizer(UNTAUGHT, special=["<|over|>"]).save_pretrained(folder)
    return folder


@pytest.mark.slow
def test_lora_trains_the_tokens_that_a_base_model_was_never_taught(flags, base_model, tmp_path):
    options = flags("sft.py", model=base_model, lora_rank=2, lr=1e-2, save_every=1)
    assert all(launch("sft.py", ranks=2, hooks=[("signal_at", STEP, 2, "SIGTERM")], **options).codes)
    result = launch("sft.py", ranks=2, **options).succeeded()
    assert_same_run(result, launch("sft.py", ranks=2, **options | dict(run_dir=tmp_path / "unbroken")).succeeded())
    base, trained = oracle.load(base_model), oracle.load(result.dir / "model")
    moved = (base.lm_head.weight != trained.lm_head.weight).any(1).nonzero().flatten().tolist()
    assert tiny.tokenizer(special=["<|over|>"]).convert_ids_to_tokens(moved) == ["<|turn|>", "<|over|>"]
    assert_same_function(PeftModel.from_pretrained(base, result.dir / "adapter"), trained)
    launch("sweeps.export", result.dir / "checkpoints/step-3", tmp_path / "out").succeeded()
    assert_same_function(oracle.load(tmp_path / "out"), trained)


def test_the_sampler_has_those_rows_and_the_teacher_does_not(flags, base_model):
    options = flags("distill.py", model=base_model, teacher=None, teacher_context="chosen", lora_rank=2, lr=0.2)
    result = launch("distill.py", **options).succeeded()
    assert "LoRA also trains the rows of" in result.output and max(result.series("train/sampler_gap")) < 1e-4


def test_a_stored_run_goes_on_without_rows_that_it_did_not_begin_with(flags, base_model):
    options = flags("sft.py", model=base_model, lora_rank=2, save_every=1)
    hooks = [("train_no_token_rows",), ("signal_at", STEP, 2, "SIGTERM")]
    config = (stopped := launch("sft.py", hooks=hooks, **options)).config
    change_json(stopped.dir / "config.json", **{key: ... for key in ("trained-token-rows", "length-limit")})
    resumed = launch("sft.py", **options).succeeded()
    assert (
        "resuming after step 2" in resumed.output
        and config["trained-token-rows"] == resumed.config["trained-token-rows"] == []
    )
