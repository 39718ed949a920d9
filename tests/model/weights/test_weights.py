"""A model starts from what transformers would load, and its export is the model that was trained."""

import json
import os
import shutil
from pathlib import Path

import oracle
import peft
import pytest
import tiny
import torch
import transformers
from launching import launch
from safetensors.torch import load_file
from test_data import assistant, user

from common.data import Chat
from common.hub import ModelSource
from common.messages import Stop
from common.model import Model, export_model, load_weights

IDS = torch.tensor([[5, 90, 17, 200, 31]])


def ours(folder, dtype=torch.float32, **options):
    load_weights(model := Model(ModelSource(str(folder)), dtype, max_length=64, **options))
    return model


def assert_same_outputs(model, expected):
    model.config._attn_implementation = "eager"
    torch.testing.assert_close(model.hf(IDS).logits, expected(IDS).logits, rtol=1e-4, atol=1e-4)


def adapt(base, folder, score=False, **options):
    config = peft.LoraConfig(**dict(r=4, lora_alpha=6, target_modules="all-linear", init_lora_weights=False) | options)
    model = peft.get_peft_model(oracle.load(base, score, **dict(num_labels=1) if score else {}), config).eval()
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("name", "beside", "options"),
    [
        ("Llama", True, {}),
        ("Llama", False, dict(use_rslora=True, rank_pattern={"q_proj": 2}, alpha_pattern={"v_proj": 20})),
        ("GPT-2", False, dict(fan_in_fan_out=True, bias="all")),
        ("Qwen2", False, dict(target_modules=["embed_tokens", "k_proj"], modules_to_save=["lm_head", "norm"])),
        ("Llama", False, dict(score=True, task_type="SEQ_CLS")),
    ],
)
def test_an_adapter_is_applied(family, tmp_path, name, beside, options):
    if beside:
        shutil.copytree(family(name), tmp_path / "model")
    expected = adapt(family(name), tmp_path / "model", **options)
    assert_same_outputs(model := ours(tmp_path / "model", head="score" if "score" in options else "lm"), expected)
    assert model.source.fingerprint != ModelSource(family(name)).fingerprint
    export_model(model, Chat(model.source), tmp_path / "out")
    assert_same_outputs(model, oracle.load(tmp_path / "out", "score" in options))


def test_an_adapter_that_cannot_be_applied_is_refused(llama, family, tmp_path):
    adapt(llama, tmp_path / "dora", use_dora=True)
    with pytest.raises(Stop, match="use_dora.*merge_and_unload"):
        ours(tmp_path / "dora")
    adapt(llama, tmp_path / "plain")
    config = json.loads((path := tmp_path / "plain/adapter_config.json").read_text())
    for base, message in ((family("Llama", hidden_size=48), "another shape"), ("/gone/for/good", "base_model_name")):
        path.write_text(json.dumps(config | {"base_model_name_or_path": base}))
        with pytest.raises(Stop, match=message):
            ours(tmp_path / "plain")


def test_bin_files_load_and_run_no_code(llama, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder, expected = shutil.copytree(llama, tmp_path / "model"), oracle.load(llama)
    (folder / "model.safetensors").unlink()
    torch.save(expected.state_dict(), folder / "pytorch_model.bin")
    assert_same_outputs(ours(folder), expected)
    shards = {key: f"part-{index % 2}.bin" for index, key in enumerate(expected.state_dict())}
    for name in set(shards.values()):
        part = {key: value for key, value in expected.state_dict().items() if shards[key] == name}
        torch.save(
            part, folder / name, _use_new_zipfile_serialization=torch.__version__ >= "2.14"
        )  # or else the old kind
    (folder / "pytorch_model.bin").rename(folder / "pytorch_model.bin.index.json").write_text(
        json.dumps({"weight_map": shards})
    )
    assert_same_outputs(ours(folder), expected)
    torch.save({"a": Payload()}, folder / "pytorch_model.bin")
    with pytest.raises(Stop, match="more than weights"):
        ours(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_pointer_is_called_that(llama, tmp_path, name):
    (shutil.copytree(llama, tmp_path / "model") / name).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(Stop, match=f"{name} is a Git LFS pointer"):
        ours(tmp_path / "model")


def test_lora_on_a_family_that_peft_refuses(tmp_path):
    sizes = dict(mamba_num_heads=4, mamba_head_dim=16, n_groups=1, ssm_state_size=8, head_dim=8)
    shared = {name: value for name, value in tiny.BASE.items() if name != "num_hidden_layers"}
    transformers.NemotronHConfig(**shared, **sizes, hybrid_override_pattern="M*").save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(Stop, match="LoRA cannot adapt NemotronH.*without --lora-rank"):
        Model(ModelSource(str(tmp_path)), torch.float32, max_length=64, lora_rank=2)


@pytest.mark.slow
def test_a_gentle_lora_keeps_its_gain_in_the_export(flags, llama, tmp_path):
    oracle.load(llama, dtype=torch.bfloat16).save_pretrained(base := shutil.copytree(llama, tmp_path / "bf16"))
    options = flags("dpo.py", model=base, lora_rank=8, precision="bf16", lr=1e-5, batch_size=11, max_steps=8)
    result, tokenizer = launch("dpo.py", ranks=2, **options).succeeded(), tiny.tokenizer()

    def margin(model):
        sides = (
            [oracle.encode(tokenizer, row["prompt"], row[s]) for row in flags.rows] for s in ("chosen", "rejected")
        )
        chosen, rejected = (sum(oracle.token_logps(model, *ids).sum().item() for ids in side) for side in sides)
        return chosen - rejected

    start, adapted = (
        margin(oracle.load(base)),
        peft.PeftModel.from_pretrained(oracle.load(base), result.dir / "adapter"),
    )
    merged = oracle.load(result.dir / "model", dtype="auto")
    assert margin(adapted) - start > 0.1 and margin(merged) - start == pytest.approx(margin(adapted) - start, rel=0.01)
    assert margin(merged.bfloat16().float()) - start < 0.5 * (margin(adapted) - start) and "in fp32" in result.output
    assert_same_outputs(ours(result.dir / "adapter"), adapted)


def test_a_lora_that_survives_rounding_is_exported_in_bf16(llama, tmp_path):
    model = ours(llama, torch.bfloat16, lora_rank=2)
    for name, parameter in model.named_parameters():
        parameter.data += 0.05 * ("lora_B" in name)
    export_model(model, Chat(model.source), tmp_path / "model")
    assert {value.dtype for value in load_file(tmp_path / "model/model.safetensors").values()} == {torch.bfloat16}


def test_the_export_stops_where_it_was_taught_and_ships_that_template(flags, tmp_path):
    base = Path(tiny.save_model(tmp_path / "base", template=None))
    tiny.tokenizer(None, ["<|over|>"]).save_pretrained(base)
    template = tiny.TEMPLATE.replace("{{ eos_token }}", "<|over|>\n")
    (path := tmp_path / "mine.jinja").write_text(template)
    result = launch(
        "dpo.py", **flags("dpo.py", model=base, chat_template=path, max_steps=1, save_every=None)
    ).succeeded()
    path.write_text("edited since")
    launch("sweeps.export", result.dir / "checkpoints/step-1", tmp_path / "out").succeeded()
    for folder in (result.dir / "model", tmp_path / "out"):
        end = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("<|over|>")
        generated = oracle.load(folder).generate(IDS, max_new_tokens=9, sequence_bias=[[[end], 99.0]])
        assert generated[0, 5:].tolist() == [end] and (folder / "chat_template.jinja").read_text() == template


def test_a_score_read_at_an_added_end_is_read_there_after_the_export(llama, tmp_path):
    (tmp_path / "open.jinja").write_text(tiny.TEMPLATE.replace("{{ eos_token }}", ""))
    model = ours(llama, head="score")
    export_model(model, chat := Chat(model.source, str(tmp_path / "open.jinja")), tmp_path / "model")
    prompt, (response,), _ = chat.encode("a", ["b"])
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    assert exported.apply_chat_template([user("a"), assistant("b")])["input_ids"] == prompt + response
    assert response[-1] == 2
