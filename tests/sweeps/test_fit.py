import re
from pathlib import Path

import pytest
import tiny
import transformers
from cases import exhaustive
from launching import launch

WIDE = dict(hidden_size=256, intermediate_size=512, vocab_size=4096, num_hidden_layers=2, max_position_embeddings=2048)


def peaks(output):
    return [float(size) * 2**30 for size in re.findall(r"peak +([\d.]+) GiB", output)]


@pytest.mark.parametrize(
    ("script", "name", "ranks", "changes"),
    [
        ("dpo.py", "Llama", 1, dict(precision="bf16")),
        ("reward.py", "gpt-oss", 2, dict(precision="bf16", activation_checkpointing=True)),
        ("grpo.py", "Qwen3", 1, dict(kl_coef=0.1, max_new_tokens=40, max_steps=1)),
        ("grpo.py", "Qwen3", 1, dict(lora_rank=8, quantize="nf4", max_new_tokens=40, max_steps=1)),
    ],
)
@pytest.mark.slow
def test_the_estimate_is_within_15_percent_of_a_real_run(flags, family, tmp_path, script, name, ranks, changes):
    rows = [row | {"prompt": row["prompt"] * 12, "chosen": row["chosen"] * 9} for row in flags.rows]
    options = flags(
        script,
        model=family(name, **WIDE),
        data=tiny.write_rows(tmp_path / "long.jsonl", rows),
        **dict(max_steps=3) | changes,
    )
    hooks, least = [("profile_tensor_memory", tmp_path / "peak")], {"PLAINTUNE_DISABLE": "gathered"}
    launch(script, ranks=ranks, hooks=hooks, env=least, **options).succeeded()
    (estimate,) = peaks(launch("sweeps.fit", script, devices=ranks, device="cpu", **options).succeeded().output)
    assert estimate == pytest.approx(int((tmp_path / "peak").read_text()), rel=0.15)


@pytest.mark.parametrize(("script", "name"), [("dpo.py", "gpt-oss"), ("grpo.py", "Qwen3.5")])
@pytest.mark.slow
def test_it_needs_no_weights_and_names_flags_that_fit(tmp_path, script, name):
    folder = tiny.save_model(tmp_path / "model", name, **WIDE)
    Path(folder, "model.safetensors").unlink()
    options = dict(
        model=folder,
        devices=3,
        max_length=128,
        pack_tokens=4096,
        **(dict(max_new_tokens=64) if script == "grpo.py" else {}),
    )
    (peak,) = peaks(launch("sweeps.fit", script, **options).succeeded().output)
    result = launch("sweeps.fit", script, device_gib=0.8 * peak / 2**30, **options)
    assert result.codes == [1] and "make it fit: --pack-tokens 2048" in result.output
    assert peaks(result.output)[1] < 0.72 * peak


@pytest.mark.slow
def test_it_suggests_quantising_a_frozen_base_and_counts_what_offloading_gathers(family):
    model = family("Qwen3", **WIDE | dict(intermediate_size=8192, num_hidden_layers=3))
    options = dict(model=model, devices=1, max_length=16, pack_tokens=16, lora_rank=2, activation_checkpointing=True)
    whole, offloaded = (launch("sweeps.fit", "sft.py", cpu_offload=on, **options).output for on in (False, True))
    assert sizes(offloaded, "activations") > sizes(whole, "activations")
    result = launch("sweeps.fit", "sft.py", device_gib=peaks(whole)[0] / 2**30, **options)
    assert "make it fit: --quantize nf4\n" in result.output


def described(folder, config):
    config.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def sizes(output, name):
    return [float(size) for size in re.findall(rf"  {name} +([\d.]+) GiB", output)]


@pytest.mark.slow
def test_state_falls_past_the_number_of_experts(tmp_path):
    model = described(tmp_path, transformers.MixtralConfig())
    result = launch("sweeps.fit", "dpo.py", model=model, devices=64, activation_checkpointing=True).succeeded()
    assert sizes(result.output, "optimizer") == [pytest.approx(46.7e9 * 8 / 64 / 2**30, rel=0.01)]
    sent = re.search(r"by arithmetic alone: weights ([\d.]+), gradients ([\d.]+)", result.output)
    assert [float(size) for size in sent.groups()] == [pytest.approx(46.7 * 4 * 63 / 64, rel=0.01)] * 2


@pytest.mark.slow
@exhaustive
def test_two_short_models_predict_a_deep_one_under_any_layout(tmp_path, family):
    deep = dict(num_hidden_layers=12, hidden_size=256, vocab_size=4096, max_position_embeddings=2048)
    model = family("Qwen3-MoE", moe_intermediate_size=256, **deep)
    options = dict(model=model, devices=4, expert_parallel=2, context_parallel=2, activation_checkpointing=True)
    quick, whole = (
        launch("sweeps.fit", "dpo.py", hooks=hooks, **options).succeeded() for hooks in ([], [("trace_all_layers",)])
    )
    assert peaks(quick.output) == pytest.approx(peaks(whole.output), rel=0.02)


@pytest.mark.slow
@exhaustive
def test_a_long_pair_gets_context_parallelism_and_a_large_sampler_an_engine(tmp_path):
    model = described(tmp_path, transformers.LlamaConfig(num_hidden_layers=2, max_position_embeddings=2**18))
    result = launch("sweeps.fit", "dpo.py", model=model, max_length=2**17, device_gib=40, activation_checkpointing=True)
    assert "make it fit: --context-parallel" in result.output, result.output
    model = described(tmp_path, transformers.LlamaConfig())
    result = launch("sweeps.fit", "grpo.py", model=model, device_gib=13, devices=64, activation_checkpointing=True)
    assert "make it fit: --engine URL\n" in result.output, result.output
