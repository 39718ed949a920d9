import re
from pathlib import Path

import pytest
import tiny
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
    ],
)
def test_the_estimate_is_within_15_percent_of_a_real_run(flags, family, tmp_path, script, name, ranks, changes):
    rows = [row | {"prompt": row["prompt"] * 12, "chosen": row["chosen"] * 9} for row in flags.rows]
    options = flags(
        script,
        model=family(name, **WIDE),
        data=tiny.write_rows(tmp_path / "long.jsonl", rows),
        **dict(max_steps=3) | changes,
    )
    launch(script, ranks=ranks, hooks=[("profile_tensor_memory", tmp_path / "peak")], **options).succeeded()
    (estimate,) = peaks(launch("sweeps.fit", script, devices=ranks, device="cpu", **options).succeeded().output)
    assert estimate == pytest.approx(int((tmp_path / "peak").read_text()), rel=0.15)


@pytest.mark.parametrize(("script", "name"), [("dpo.py", "gpt-oss"), ("grpo.py", "Qwen3.5")])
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
