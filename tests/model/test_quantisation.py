"""--quantize nf4 is LoRA on weights that were rounded beforehand, and frozen weights exist once on one rank."""

import functools
import json
import shutil

import oracle
import pytest
import tiny
import torch
import transformers
from cases import each_once
from launching import launch
from safetensors.torch import load_file, save_file

from common.hub import ModelSource
from common.kernels import nf4
from common.messages import Stop
from common.model import Model, load_weights, quantisation, self_check
from common.model.weights import read

SCRIPTS = ["sft.py", "dpo.py", "reward.py", "grpo.py", "distill.py"]
QLORA = dict(lora_rank=4, quantize="nf4")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def round_to_nf4(weight):
    """By plain torch, with the levels from the appendix of QLoRA's paper."""
    negative = [-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004]
    positive = [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0]
    rounded = []
    for block in weight.flatten().split(64):
        levels = block.abs().max() * torch.tensor([*negative, 0, *positive])
        rounded.append(levels[(block[:, None] - levels).abs().argmin(1)])
    return torch.cat(rounded).view(weight.shape)


def rounded_copy(folder, out):
    shutil.copytree(folder, out)
    weights = load_file(out / "model.safetensors")
    weights |= {key: round_to_nf4(value) for key, value in weights.items() if key.endswith("_proj.weight")}
    save_file(weights, out / "model.safetensors", {"format": "pt"})
    return str(out)


def loaded(folder, dtype=torch.float32, **options):
    model = Model(ModelSource(str(folder)), dtype, max_length=64, **QLORA | options)
    load_weights(model)
    return model


@pytest.mark.parametrize(
    ("script", "ranks"), [case if case == ("grpo.py", 1) else slow(*case) for case in each_once(SCRIPTS, (3, 1))]
)
def test_it_is_lora_on_rounded_weights(flags, llama, tmp_path, script, ranks):
    options = flags(script, lora_rank=4, lr=1e-2, max_steps=2) | (dict(kl_coef=0.1) if script == "grpo.py" else {})
    hooks = [("record_gradients",)]
    ours = launch(script, ranks=ranks, hooks=hooks, **options | QLORA).succeeded()
    options |= dict(model=rounded_copy(llama, tmp_path / "rounded"), run_dir=tmp_path / "plain")
    plain = launch(script, hooks=hooks, **options).succeeded()
    assert ours.config["kernels"]["quantize"] == "nf4" and "self-check" not in ours.output
    assert ours.series("train/loss") == pytest.approx(plain.series("train/loss"), rel=1e-4, abs=1e-6)
    for found, expected in zip(ours.gradients, plain.gradients, strict=True):
        found, expected = (torch.cat([step[name].flatten() for name in expected]) for step in (found, expected))
        assert (found - expected).norm() < 1e-4 * expected.norm()
    exports = [load_file(run.dir / "model/model.safetensors") for run in (ours, plain)]
    torch.testing.assert_close(*exports, rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_blocks_cross_rows_and_chunks_as_in_bitsandbytes(family, monkeypatch, dtype):
    monkeypatch.setattr(read, "_CHUNK_ELEMENTS", 200)
    folder = family("Qwen2", intermediate_size=45)  # with biases, and a last block that is not full
    model = loaded(folder, dtype)
    stored = load_file(f"{folder}/model.safetensors")
    layers = quantisation.layers(model.hf)
    assert layers.keys() == {key for key in stored if key.endswith("_proj.weight")}
    for name, layer in layers.items():
        expected = round_to_nf4(stored[name].to(dtype).float())
        assert (layer.weight.float() - expected).norm() < (1e-6 if dtype == torch.float32 else 1e-2) * expected.norm()
    self_check(model)
    assert model.route.fused and model.route.layout == "shared"


def test_a_backward_pass_keeps_no_dequantised_weight(llama):
    layer = next(iter(quantisation.layers(loaded(llama).hf).values()))
    x = torch.randn(3, layer.in_features, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        y = layer(x)
    y.sum().backward()
    assert not saved
    torch.testing.assert_close(x.grad, layer.weight.sum(0).expand(3, -1))


def test_the_self_check_catches_wrong_conversions(llama, monkeypatch):
    model = loaded(llama)
    dequantise = nf4.dequantise
    monkeypatch.setattr(nf4, "dequantise", lambda codes, scales: dequantise(codes << 4 | codes >> 4, scales))
    with pytest.raises(Stop, match="converts NF4 wrongly"):
        self_check(model)


def assert_adapter_on_nf4_is_the_model(name, run_dir):
    import bitsandbytes
    import peft

    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, quantization_config=config)
    in_peft = peft.PeftModel.from_pretrained(base, run_dir / "adapter")
    for layer in in_peft.modules():
        layer.training = isinstance(layer, bitsandbytes.nn.Linear4bit)  # or some CPUs would multiply in bf16
    ids = torch.arange(5, 25)[None]
    torch.testing.assert_close(in_peft(ids).logits, oracle.load(run_dir / "model")(ids).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_exports_give_the_logged_loss_and_train_on(flags, llama, tmp_path):
    rows = flags.rows[:3]
    held_out = tiny.write_rows(tmp_path / "held.jsonl", [row | dict(prompt="so " + row["prompt"]) for row in rows])
    options = flags("sft.py", eval_size=None, eval_data=held_out, lr=3e-3, save_every=3, **QLORA)
    run = launch("sft.py", **options).succeeded()
    first, *_, logged = run.series("eval/loss")
    assert abs(logged - first) > 1e-2

    def loss_of(model, name, **changes):
        evaluation = options | dict(model=model, eval_only=True, run_dir=tmp_path / name) | changes
        return launch("sft.py", **{key: value for key, value in evaluation.items() if value}).succeeded()

    for name in ("model", "checkpoints/step-3"):
        again = loss_of(run.dir / name, name[:5], quantize=None, lora_rank=None)
        assert again.series("eval/loss") == pytest.approx([logged], rel=1e-5)
    assert loss_of(run.dir / "adapter", "adapter").series("eval/loss") == pytest.approx([logged], rel=1e-5)
    with pytest.raises(Stop, match="would round the adapter away.*adapter/"):
        loaded(run.dir)
    with pytest.raises(Stop, match="trained on a quantised base.*model/"):
        loaded(run.dir / "adapter", quantize=None)

    assert_adapter_on_nf4_is_the_model(llama, run.dir)

    onward = flags("grpo.py", model=run.dir / "adapter", run_dir=tmp_path / "onward", **QLORA)
    onward = launch("grpo.py", **onward).succeeded()
    assert max(onward.series("train/sampler_gap")) < 1e-5
    assert_adapter_on_nf4_is_the_model(llama, onward.dir)


@pytest.mark.parametrize("quantize", [slow(None), "nf4"])
def test_one_rank_holds_frozen_weights_once(flags, quantize):
    options = flags("grpo.py", lora_rank=4, quantize=quantize, max_steps=1)
    result = launch("grpo.py", hooks=[("report_second_copies",)], **options).succeeded()
    assert "frozen weights: 0 sharded, 0 copied" in result.output


@pytest.mark.slow
def test_other_models_are_quantised_only_if_asked(flags, family, tmp_path):
    teacher = flags("distill.py")["teacher"]
    asked = flags("distill.py", quantize_teacher="nf4", max_steps=1)
    rounded = flags("distill.py", teacher=rounded_copy(teacher, tmp_path / "t"), max_steps=1, run_dir=tmp_path / "r")
    losses = [launch("distill.py", **options).succeeded().series("train/loss") for options in (asked, rounded)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)

    scorer = launch("reward.py", **flags("reward.py", run_dir=tmp_path / "rm")).succeeded().dir / "model"
    rewards = []
    for number, (model, quantize) in enumerate([(scorer, "nf4"), (rounded_copy(scorer, tmp_path / "s"), None)]):
        options = flags("grpo.py", reward=[f"model:{model}"], quantize_reward=quantize, max_steps=1, **QLORA)
        options["run_dir"] = tmp_path / str(number)
        rewards += launch("grpo.py", **options).succeeded().series("train/reward")
    assert rewards[0] == pytest.approx(rewards[1], rel=1e-4)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [("Qwen3-MoE", {}, "fused experts"), ("GPT-2", {}, "not torch's Linear"), ("Llama", dict(lora_rank=0), "--lora")],
)
def test_the_flag_is_refused_and_never_ignored(family, name, options, message):
    with pytest.raises(Stop, match=message):
        loaded(family(name), **options)


def test_a_checkpoint_of_bitsandbytes_names_the_model_to_pass(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "bitsandbytes"}}))
    (folder / "README.md").write_text("---\nbase_model:\n- acme/whole-8B\n---\nA model.\n")
    with pytest.raises(Stop, match="quantised with bitsandbytes.*Use acme/whole-8B. .*--quantize nf4"):
        ModelSource(str(folder))


@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit_and_on_other_ranks(flags, tmp_path):
    options = flags("dpo.py", max_steps=4, save_every=2, activation_checkpointing=True, **QLORA)
    unbroken = launch("dpo.py", **options | dict(run_dir=tmp_path / "unbroken")).succeeded()
    assert all(launch("dpo.py", hooks=[("signal_at", "common.run.guards:check_finite", 4)], **options).codes)
    shutil.copytree(options["run_dir"], tmp_path / "wider")
    resumed = launch("dpo.py", **options).succeeded()
    wider = launch("dpo.py", ranks=3, **options | dict(run_dir=tmp_path / "wider")).succeeded()
    assert "resuming after step 2" in resumed.output and "resuming after step 2" in wider.output
    expected, same, close = (load_file(run.dir / "model/model.safetensors") for run in (unbroken, resumed, wider))
    torch.testing.assert_close(same, expected, rtol=0, atol=0)
    torch.testing.assert_close(close, expected, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_dpo_is_evaluated_only_against_the_reference_that_it_had(flags, tmp_path):
    options = flags("dpo.py", eval_size=3, max_steps=2, save_every=2, **QLORA)
    run = launch("dpo.py", **options).succeeded()
    evaluation = dict(eval_only=True, run_dir=tmp_path / "again")
    export = flags("dpo.py", model=run.dir, eval_size=3, **evaluation)
    launch("dpo.py", **export).failed_with("had a quantised reference", "--init-from")
    again = launch("dpo.py", **options | evaluation, init_from=run.dir).succeeded()
    assert again.series("eval/margin") == pytest.approx(run.series("eval/margin")[-1:], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen3.5 multimodal", "Gemma 4", "GPT-NeoX"])
def test_other_families_train_and_sample(flags, family, name):
    options = flags("grpo.py", model=family(name), max_steps=2, **QLORA)
    result = launch("grpo.py", **options).succeeded()
    assert "self-check" not in result.output and max(result.series("train/sampler_gap")) < 1e-4
