"""Every script trains on images as transformers' own forward on `pixel_values` does, one sequence at a time."""

import json
import shutil

import oracle
import pytest
import seeing
import test_distill
import torch
import transformers
from cases import exhaustive
from launching import ROOT, launch
from safetensors.torch import load_file

from common.model.weights.read import _initial_values

SCRIPTS = ["sft.py", "dpo.py", "reward.py", "grpo.py", "distill.py"]
RANKS_AND_LORA = [(1, 0), (3, 4), (1, 4), (3, 0), (1, 0)]
HOOKS = [("record_gradients",), ("fixed_completions",)]
# Every two of family, script, ranks and LoRA meet in some case. The usual run has each of their values.
CASES = [
    pytest.param(
        name, script, *RANKS_AND_LORA[(row + column) % 5], marks=pytest.mark.slow if column == row % 5 else exhaustive
    )
    for row, name in enumerate(seeing.FAMILIES)
    for column, script in enumerate(SCRIPTS)
]


class Scorer(torch.nn.Module):
    """As docs/models.md loads a reward model of a family that has no classifier."""

    def __init__(self, folder):
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32).eval()
        self.score = torch.nn.Linear(32, 1, bias=False)
        stored = load_file(f"{folder}/model.safetensors")
        self.score.weight.data = stored.get("score.weight", _initial_values("score.weight", (1, 32), 0))
        self.config, self.get_decoder = self.model.config, self.model.get_decoder

    base_model = property(lambda self: self.model)


def expected(script, options, rows, folder):
    model = options["model"]
    eyes = seeing.Eyes(model)
    rows = list(eyes.rows(rows, folder))
    policy = eyes.watch(Scorer(model) if script == "reward.py" else oracle.load(model))
    if script == "distill.py":
        return test_distill.expected(options, rows, policy, eyes.watch(oracle.load(options["teacher"])), eyes)
    if script == "sft.py":
        return oracle.sft(policy, eyes, rows, **options)
    if script == "reward.py":
        return oracle.reward(policy, eyes, rows, **options)
    return getattr(oracle, script[:-3])(policy, eyes.watch(oracle.load(model)), eyes, rows, **options)


def through_adapters(gradients, actual):
    """While B is 0, A has no gradient, and B's follows from the weight's. alpha / rank is 2."""
    adapted = {name: gradients[name] for name in actual if name in gradients}
    for name, gradient in actual.items():
        if ".lora_A." in name:
            weight_gradient = gradients.get(name.replace("lora_A.default.", ""))
            if weight_gradient is not None:
                a = _initial_values(name, gradient.shape, 0)
                adapted[name.replace("lora_A", "lora_B")] = 2 * weight_gradient @ a.T
    return adapted


def check(flags, seer, tmp_path, name, script, ranks, **changes):
    data, rows = seeing.write_rows(tmp_path)
    options = flags(script, model=seer(name), batch_size=5, max_steps=1, **changes) | dict(data=data)
    if script == "distill.py":
        options["teacher"] = seer(name, seed=1)
    result = launch(script, ranks=ranks, hooks=HOOKS, **options).succeeded()
    losses, (gradients,) = expected(script, options, rows, tmp_path)
    if changes.get("lora_rank"):
        gradients = through_adapters(gradients, result.gradients[0])
    oracle.assert_matches(result, (losses, [gradients]))
    return result


@pytest.mark.parametrize(("name", "script", "ranks", "lora_rank"), CASES)
def test_loss_and_gradient_are_those_of_pixel_values(flags, seer, tmp_path, name, script, ranks, lora_rank):
    result = check(flags, seer, tmp_path, name, script, ranks, lora_rank=lora_rank)
    assert result.config["kernels"]["layout"] == "shared-prefix packs" and "self-check" not in result.output


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen3-VL", "Gemma 3"])
def test_ranks_may_split_an_image(flags, seer, tmp_path, name):
    check(flags, seer, tmp_path, name, "sft.py", ranks=2, context_parallel=2, activation_checkpointing=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen2.5-VL", "Gemma 3"])
def test_one_sequence_a_row(flags, seer, tmp_path, monkeypatch, name):
    monkeypatch.setenv("PLAINTUNE_DISABLE", "packing,head")
    check(flags, seer, tmp_path, name, "dpo.py", ranks=1)


@pytest.mark.slow
def test_a_rank_without_an_image_loads_nothing_for_it_and_hangs_nobody(flags, seer, tmp_path):
    data, rows = seeing.write_rows(tmp_path)
    options = flags("sft.py", model=seer("Qwen3-VL"), batch_size=2, max_steps=1, lora_rank=0)
    options["data"] = seeing.tiny.write_rows(tmp_path / "two.jsonl", rows[2::2])
    result = launch("sft.py", ranks=3, hooks=HOOKS, **options).succeeded()
    oracle.assert_matches(result, expected("sft.py", options, rows[2::2], tmp_path))


def test_a_run_without_images_has_no_tower_but_exports_it(flags, seer):
    model = seer("LLaVA")
    hooks = [("count_calls", "common.model.vision.tower:Tower._fill")]
    result = launch("sft.py", hooks=hooks, **flags("sft.py", model=model, max_steps=1)).succeeded()
    assert "Tower._fill" not in result.output
    before, after = load_file(f"{model}/model.safetensors"), load_file(result.dir / "model/model.safetensors")
    assert before.keys() == after.keys()
    unchanged = {key for key in before if torch.equal(before[key], after[key])}
    assert unchanged == {key for key in before if "vision_tower" in key or "projector" in key} != set()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen2.5-VL", "SmolVLM"])
def test_a_reward_model_with_our_head_scores_alike_when_loaded_again(flags, seer, tmp_path, name):
    data, rows = seeing.write_rows(tmp_path)
    held_out = seeing.tiny.write_rows(tmp_path / "held.jsonl", [rows[1] | dict(prompt="<image> a tree")])
    options = flags("reward.py", model=seer(name), eval_size=None, eval_data=held_out) | dict(data=data)
    result = launch("reward.py", **options).succeeded()
    logged = result.series("eval/chosen_score")[-1]
    assert abs(logged - result.series("eval/chosen_score")[0]) > 1e-3

    eyes = seeing.Eyes(result.dir / "model")
    (row,) = eyes.rows([rows[1] | dict(prompt="<image> a tree")], tmp_path)
    score = oracle.score(eyes.watch(Scorer(result.dir / "model")), eyes, row["prompt"], row["chosen"])
    assert score.item() == pytest.approx(logged, abs=1e-5)
    launch("sweeps.score", model=result.dir, data=held_out, out=tmp_path / "scores.jsonl", precision="fp32").succeeded()
    assert json.loads((tmp_path / "scores.jsonl").read_text())["chosen_score"] == pytest.approx(logged, abs=1e-5)


@pytest.mark.slow
def test_an_adapter_of_the_tower_is_used_and_exported(flags, seer, tmp_path):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["fc1"], init_lora_weights=False)
    adapted = peft.get_peft_model(oracle.load(seer("LLaVA")), config)
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(shutil.copytree(seer("LLaVA"), tmp_path / "merged"))
    data, _ = seeing.write_rows(tmp_path)
    runs = [
        launch("sft.py", **flags("sft.py", model=tmp_path / name, run_dir=tmp_path / f"{name}-run") | dict(data=data))
        for name in ("adapter", "merged")
    ]
    torch.testing.assert_close(*(run.succeeded().series("train/loss") for run in runs))
    torch.testing.assert_close(*(load_file(run.dir / "model/model.safetensors") for run in runs), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit(flags, seer, tmp_path):
    data, _ = seeing.write_rows(tmp_path)
    options = flags("grpo.py", model=seer("Gemma 3"), batch_size=2, max_steps=4, save_every=2) | dict(data=data)
    unbroken = launch("grpo.py", **options | dict(run_dir=tmp_path / "unbroken")).succeeded()
    assert all(launch("grpo.py", hooks=[("signal_at", "common.run.guards:check_finite", 4)], **options).codes)
    resumed = launch("grpo.py", **options).succeeded()
    assert "resuming after step 2" in resumed.output
    for metric in ("train/loss", "train/grad_norm", "train/sampler_gap"):
        assert resumed.series(metric) == unbroken.series(metric)
    weights = [(run.dir / "model/model.safetensors").read_bytes() for run in (resumed, unbroken)]
    assert weights[0] == weights[1]


def test_a_fork_that_would_ignore_image_args_is_stopped(flags, tmp_path):
    (tmp_path / "fork.py").write_text((ROOT / "dpo.py").read_text().replace(", image_args=args.image_args", ""))
    options = flags("dpo.py", image_args='{"max_pixels": 999}')
    launch(tmp_path / "fork.py", **options).failed_with("fork.py would ignore --image-args")
