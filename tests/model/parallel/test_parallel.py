"""Expert and context parallelism never change the objective."""

import oracle
import pytest
import tiny
import torch
from cases import EVERYTHING, each_once
from launching import launch
from safetensors.torch import load_file, save_file
from test_episodes import LOADS
from test_families import assert_same_function, loaded
from test_resume import STEP
from transformers import AutoTokenizer

import grpo
from common.kernels import delta
from common.model.layers import deltanet

GRADIENTS = ("record_gradients",)
MODELS = ["gpt-oss", "Qwen3-MoE", "Qwen3.5-MoE"]
SCRIPTS = ["dpo.py", "reward.py", "sft.py", "grpo.py"]
LAYOUTS = [(4, 1), (1, 4), (2, 2)]  # in the last, ranks also outnumber each group
if EVERYTHING:
    LAYOUTS += [(2, 1), (1, 2)]
CASES = [(script, name, *layout) for script, name, layout in each_once(SCRIPTS[::-1], MODELS[::-1], LAYOUTS[::-1])]


def check(flags, model, script, ranks=4, start=None, **changes):
    """Two steps against the one-rank oracle, and the export in plain transformers."""
    tokenizer, hooks = AutoTokenizer.from_pretrained(model), [GRADIENTS]
    if script == "grpo.py":
        changes |= dict(loss="gspo", updates_per_step=2, clip_low=0.002, clip_high=0.003, kl_coef=0.1)
        hooks.append(("fixed_completions",))
    options = flags(script, model=model, lr=1e-5, max_steps=2, **changes)
    result = launch(script, ranks=ranks, hooks=hooks, **options).succeeded()
    assert result.config["kernels"]["layout"] == "shared-prefix packs" and "self-check" not in result.output
    policy = start or oracle.load(model, **dict(score=True, num_labels=1) if script == "reward.py" else {})
    if script == "reward.py":
        policy.score.weight.data.copy_(loaded(model, check=False, head="score").hf.score.weight)
        expected = oracle.reward(policy, tokenizer, flags.rows, **options)
    elif script == "sft.py":
        expected = oracle.sft(policy, tokenizer, flags.rows, **options)
    else:
        expected = getattr(oracle, script[:-3])(policy, oracle.load(model), tokenizer, flags.rows, **options)
    oracle.assert_matches(result, expected)
    assert_same_function(oracle.load(result.dir / "model", score=script == "reward.py"), policy)
    return result


@pytest.mark.parametrize(("script", "name", "experts", "context"), CASES)
@pytest.mark.slow
def test_every_layout_matches_one_rank(flags, family, script, name, experts, context):
    name = "Qwen3-Next" if (script, name) == ("reward.py", "Qwen3.5-MoE") else name  # transformers has no classifier
    kernels = check(flags, family(name), script, expert_parallel=experts, context_parallel=context).config["kernels"]
    assert (kernels["expert_parallel"] or 1, kernels["context_parallel"] or 1) == (experts, context)


@pytest.mark.parametrize(("name", "context", "warns"), [("gpt-oss", 1, True), ("Qwen3.5-MoE", 4, False)])
@pytest.mark.slow
def test_a_batch_of_one(flags, family, name, context, warns):
    result = check(flags, family(name), "dpo.py", batch_size=1, expert_parallel=4, context_parallel=context)
    assert ("work for 1 of the 4 ranks" in result.output) == ("--context-parallel 4" in result.output) == warns


@pytest.mark.slow
def test_ranks_whose_experts_get_no_token(flags, tmp_path):
    folder = tiny.save_model(tmp_path / "model", "gpt-oss")
    tensors = load_file(f"{folder}/model.safetensors")
    for name in (name for name in tensors if name.endswith("router.bias")):
        tensors[name][2:] = -100
    save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})
    gradient = check(flags, folder, "dpo.py", expert_parallel=4).gradients[0]["model.layers.0.mlp.experts.down_proj"]
    assert gradient[:2].any() and not gradient[2:].any()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("Qwen3.5-MoE", dict(expert_parallel=2, context_parallel=4, shard_size=2, activation_checkpointing=True)),
        ("gpt-oss", dict(expert_parallel=2, context_parallel=2, cpu_offload=True, pack_tokens=20)),
        ("Llama", dict(context_parallel=4, shard_size=2)),
    ],
)
@pytest.mark.slow
def test_with_the_other_memory_flags(flags, family, name, changes):
    check(flags, family(name), "dpo.py", **changes)


@pytest.mark.parametrize(
    ("name", "ranks", "changes"),
    [
        pytest.param(
            "gpt-oss",
            4,
            dict(expert_parallel=2, context_parallel=2, activation_checkpointing=True),
            marks=pytest.mark.slow,
        ),
        ("Qwen3-MoE", 1, {}),
    ],
)
def test_lora_on_experts_matches_peft(flags, family, tmp_path, name, ranks, changes):
    import peft

    from common.model.weights import export

    lora = dict(lora_rank=2, lora_alpha=600, lora_experts=True)
    export.export_adapter(loaded(family(name), check=False, **lora), tmp_path / "start")
    policy = peft.PeftModel.from_pretrained(oracle.load(family(name)), tmp_path / "start", is_trainable=True).eval()
    options = flags("dpo.py", model=family(name), lr=1e-4, save_every=3, **lora, **changes)
    result = launch("dpo.py", ranks=ranks, hooks=[GRADIENTS], **options).succeeded()
    tokenizer = AutoTokenizer.from_pretrained(family(name))
    losses, gradients = oracle.dpo(policy, oracle.load(family(name)), tokenizer, flags.rows, **options)
    assert result.series("train/loss") == pytest.approx(losses, rel=1e-4)
    for ours, theirs in zip(result.gradients, gradients, strict=True):
        theirs = {key.replace(".default.", "."): value for key, value in theirs.items()}
        oracle.assert_same_gradients(export.lora.as_in_peft(ours)[0], theirs)
    assert any(value.any() for key, value in result.gradients[-1].items() if "experts.lora_A" in key)
    launch("sweeps.export", result.dir / "checkpoints/step-3", tmp_path / "again").succeeded()
    for folder in (result.dir / "model", tmp_path / "again"):
        assert_same_function(oracle.load(folder), policy)
    assert_same_function(
        peft.PeftModel.from_pretrained(oracle.load(family(name)), result.dir / "adapter").eval(), policy
    )


@pytest.mark.parametrize(
    "changes", [dict(lora_rank=2, lora_experts=True, kl_coef=0.1, lr=1e-2), dict(freeze_router=True)]
)
@pytest.mark.slow
def test_the_sampler_keeps_up_with_split_experts(flags, family, changes):
    options = flags("grpo.py", model=family("Qwen3.5-MoE"), expert_parallel=2, context_parallel=2, **changes)
    result = launch("grpo.py", ranks=4, **options).succeeded()
    assert max(result.series("train/sampler_gap")) < 1e-5 and "paged cache" in result.config["kernels"]["sampler"]
    before, after = (oracle.load(folder).state_dict() for folder in (options["model"], result.dir / "model"))
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert "model.layers.0.mlp.experts.down_proj" in moved and "model.layers.0.mlp.gate.weight" not in moved
    assert result.series("train/kl")[:1] in ([], [0]) and all(result.series("train/kl")[1:])


@pytest.mark.slow
def test_a_checkpoint_resumes_under_any_other_layout(flags, family, tmp_path):
    """Two experts, so that ranks outnumber them. Six ranks cut what each holds unevenly."""
    model = family("Qwen3-MoE", num_experts=2, num_experts_per_tok=1)
    options = flags("dpo.py", model=model, max_steps=5, lr=1e-4)
    layouts = [(4, {}), (4, dict(expert_parallel=2, context_parallel=2)), (6, dict(expert_parallel=2)), (3, {})]
    for ranks, layout in layouts:
        stopped = launch("dpo.py", ranks=ranks, hooks=[("signal_at", STEP, 1, "SIGTERM")], **options, **layout)
        assert "which is saved" in stopped.output, stopped.output
    result = launch("dpo.py", **options).succeeded()
    policy = oracle.load(model)
    losses, _ = oracle.dpo(policy, oracle.load(model), AutoTokenizer.from_pretrained(model), flags.rows, **options)
    assert "resuming after step 4" in result.output and result.series("train/loss") == pytest.approx(losses, rel=1e-4)
    assert_same_function(oracle.load(result.dir / "model"), policy)


@pytest.mark.parametrize(
    ("name", "changes", "phrase"),
    [
        ("gpt-oss", dict(expert_parallel=3), "the 4 experts. Choose from: 1, 2."),
        ("gpt-oss", dict(expert_parallel=2, shard_size=1), "--shard-size 1 and the 4 experts. Choose from: 1."),
        ("gpt-oss", dict(context_parallel=4), "the heads of every layer. Choose from: 1, 2."),
        ("Llama", dict(expert_parallel=2), "it has no fused experts"),
        ("Llama", dict(freeze_router=True), "Leave --freeze-router out"),
        ("BLOOM", dict(context_parallel=2), "its attention cannot be replaced"),
    ],
)
def test_a_size_that_does_not_divide_is_refused_before_weights_load(flags, family, name, changes, phrase):
    result = launch("dpo.py", ranks=2, hooks=[LOADS], **flags("dpo.py", model=family(name), **changes))
    assert "[called" not in result.failed_with(phrase).output


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_self_check_catches_a_detached_state(family, monkeypatch, capsys, dtype):
    recur = deltanet.Tree.recur

    def detached(self, inputs, scan):
        return recur(self, inputs, lambda *given: scan(*given[:5], given[5].detach(), given[6]))

    monkeypatch.setattr(deltanet.Tree, "recur", detached)
    assert loaded(family("Qwen3.5"), dtype).route.layout == "padded"
    assert "does not carry its state" in capsys.readouterr().out


def test_the_chunked_delta_rule_is_the_recurrence():
    torch.manual_seed(0)
    lengths = [70, 1, 200, 64, 129]
    q, k, v = torch.randn(3, sum(lengths), 2, 8)
    inputs = [q, k, v, -(torch.rand(len(q), 2) ** 6), torch.rand(len(q), 2), torch.randn(5, 2, 8, 8)]
    inputs = [tensor.requires_grad_() for tensor in inputs]
    outputs, finals = [], []
    for state, *sequence in zip(inputs[5], *(tensor.split(lengths) for tensor in inputs[:5]), strict=True):
        for query, key, value, g, beta in zip(*sequence, strict=True):
            query, key = torch.nn.functional.normalize(torch.stack([query, key]), dim=-1)
            state = state * g.exp()[:, None, None]
            state = state + key[..., None] * (beta[:, None] * (value - (key[..., None] * state).sum(1)))[:, None]
            outputs.append((query[..., None] * state).sum(1) / 8**0.5)
        finals.append(state)
    results = [
        (*found, *torch.autograd.grad(sum(x.sin().sum() for x in found), inputs))
        for found in (delta.plain(*inputs, lengths), (torch.stack(outputs), torch.stack(finals)))
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_linear_attention_over_rewritten_histories(flags, family, tmp_path):
    """Trees several forks deep, cut into slices."""
    options = flags("grpo.py", model=family("Qwen3-Next"), agent="tests/players.py:rewriter", reward=None)
    options |= dict(max_new_tokens=400, max_length=500, batch_size=1, group_size=2, max_steps=1, context_parallel=2)
    result = launch("grpo.py", ranks=2, **options | dict(reward=["tests/players.py:at_random"])).succeeded()
    assert result.series("train/sampler_gap")[0] < 1e-5 and result.series("train/turns")[0] > 2


def test_the_advantage_of_mlperfs_reference():
    rewards = torch.tensor([[1.0, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 1], [3, 1, 0, float("nan")]], dtype=torch.float64)
    found = grpo.group_advantages(rewards, grpo.Args("model", advantage="leave_one_out_standardised"))
    third = 3**-0.5
    expected = [
        [1, -third, -third, -third],
        [2 * third] * 2 + [-2 * third] * 2,
        [0] * 4,
        [2.5 * 2**0.5, -(18**-0.5), -(2**0.5), 0],
    ]
    torch.testing.assert_close(found, torch.tensor(expected), rtol=1e-5, atol=0)
