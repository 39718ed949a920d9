"""The CUDA branches, in whole runs on the fake device of fake_cuda.py."""

import json
import math
import re
from collections import Counter
from itertools import combinations
from pathlib import Path

import pytest
import tiny
from cases import exhaustive
from launching import launch
from test_resume import assert_same_run

pytest.importorskip("triton")

COUNTS = "tolist in experts.py:_sum_per_rank"  # --expert-parallel must know how many tokens arrive
# On the per-sequence path, transformers looks at the positions and at the mask, once for all layers.
OWN_WAITS = re.compile(r"(_local_scalar_dense|a copy) in (masking_utils|modeling_rope_utils|modeling_phimoe)\.py")


@pytest.fixture
def run(flags, family):
    def on_fake_cuda(script, name="Qwen3", ranks=1, device=(), hooks=(), env=None, **changes):
        options = dict(model=family(name), precision="bf16", max_steps=1, pack_tokens=40)
        options |= dict(batch_size=2, group_size=3, max_new_tokens=3) if script == "grpo.py" else {}
        hooks = [("fake_cuda", *device), *hooks]
        result = launch(script, ranks=ranks, hooks=hooks, env=env, **flags(script, **options | changes)).succeeded()
        result.seen = [json.loads(Path(f"{result.dir}-cuda-{rank}.json").read_text()) for rank in range(ranks)]
        return result

    return on_fake_cuda


def faults(result):
    found = {fault for seen in result.seen for fault in seen["mixed"] + seen["waits"]}
    for pair in combinations(range(len(result.seen)), 2):
        first, second = ([c[:3] for c in result.seen[rank]["collectives"] if {*pair} <= {*c[0]}] for rank in pair)
        found |= set() if first and first == second else {f"other collectives on ranks {pair}"}
    return found


# Each of these takes the same branches as another family, or has a run of its own below.
ALIKE = ("Qwen2", "Qwen3", "Mistral", "Granite", "OLMo 2", "Gemma 3", "Qwen3.5", "Qwen3.5 multimodal", "Qwen3-Next")


@pytest.mark.parametrize("name", [name for name in tiny.FAMILIES if name not in ALIKE])
@pytest.mark.slow
def test_every_kind_of_family_trains_and_decodes(run, name):
    result = run("grpo.py", name)
    kernels, packed = result.config["kernels"], tiny.FAMILIES[name][2]
    fused_by = None if name == "Phi-MoE" else "triton"  # the self-check steps down to the path without fused kernels
    assert (kernels["device"], kernels["fused_by"], kernels["head"]) == ("cuda", fused_by, "chunked"), result.output
    assert ("CUDA graphs" in kernels["sampler"]) == (result.seen[0]["replays"] > 0) == packed, result.output
    assert ("torch flash" in kernels["attention"]) == (packed and name not in ("Gemma 2", "DeepSeek-V3"))
    assert ("self-check" in result.output) == (name == "Phi-MoE") and result.series("train/sampler_gap")[0] < 0.05
    assert not {fault for fault in faults(result) if packed or not OWN_WAITS.match(fault)}


SAVING = dict(max_steps=2, eval_size=2, save_every=2)


@pytest.mark.parametrize(
    ("script", "name", "ranks", "changes"),
    [
        ("sft.py", "Llama", 3, SAVING | dict(batch_size=2)),  # with filler
        ("reward.py", "Gemma 3", 2, SAVING | dict(cpu_offload=True, activation_checkpointing=True)),
        ("dpo.py", "Qwen3", 2, SAVING | dict(lora_rank=2, shard_size=1)),
        ("dpo.py", "Qwen3.5", 2, dict(context_parallel=2)),
        ("sft.py", "gpt-oss", 4, dict(expert_parallel=2, context_parallel=2, shard_size=2)),
        ("grpo.py", "Qwen3-MoE", 2, dict(expert_parallel=2, kl_coef=0.1, cpu_offload=True)),
        (
            "distill.py",
            "Gemma 2",
            2,
            SAVING | dict(batch_size=2, max_new_tokens=3, teacher_context="chosen", context_parallel=2),
        ),
        ("grpo.py", "Llama", 2, SAVING | dict(max_staleness=1, updates_per_step=2, precision="fp32")),
        ("grpo.py", "Qwen3", 2, dict(lora_rank=2, quantize="nf4")),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
@pytest.mark.slow
def test_every_script_and_layout(run, script, name, ranks, changes):
    result = run(script, name, ranks, **changes)
    assert faults(result) == ({COUNTS} if "expert_parallel" in changes else set())
    assert result.config["kernels"]["fused_by"] == "triton" and "self-check" not in result.output, result.output
    assert script != "dpo.py" or result.series("train/loss")[0] == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.slow
def test_planted_faults_are_found(run):
    """Each is harmless on a CPU."""
    by_response = "common.model.packs.packing:Pack.by_response"
    planted = [
        (by_response, "given[1].sum().item()"),
        (by_response, "given[1] + torch.ones(len(given[1]))"),
        ("common.rollouts.sampling.builtin.kvcache:PagedAttention.__call__", "given[2][[0]]"),
        # Of the right size, so gloo goes through with it.
        (
            "common.run:Run.perf",
            "torch.distributed.all_reduce(torch.ones(1, device=['cpu', 'cuda'][given[0]._logs._writes]))",
        ),
    ]
    result = run("grpo.py", ranks=2, hooks=[("plant", *each) for each in planted])
    assert {fault.removesuffix(" in <string>:<module>") for fault in faults(result)} == {
        "_local_scalar_dense",
        "add",
        "an index from the host",
        "other collectives on ranks (0, 1)",
    }


@pytest.mark.parametrize(("capability", "version"), [((9, 0), 3), ((10, 0), 4), ((8, 0), 2)])
def test_each_gpu_takes_its_own_flash_attn(run, capability, version):
    result = run("sft.py", "Gemma 2", device=(capability, (2, 3, 4)))
    assert result.config["kernels"]["attention"] == f"flash-attn {version}" and not faults(result), result.output


def test_flash_attn_4_takes_deepseeks_heads(run, family):
    model = family("DeepSeek-V3", qk_nope_head_dim=128, qk_rope_head_dim=64, head_dim=64, v_head_dim=128)
    result = run("sft.py", model=model, device=((9, 0), (2, 3, 4)))
    assert result.config["kernels"]["attention"] == "flash-attn 4" and "self-check" not in result.output, result.output


@pytest.mark.parametrize("has_room", [True, False])
@pytest.mark.slow
def test_graphs_are_captured_once_where_there_is_room_and_at_any_temperature(run, has_room):
    hooks = [
        ("count_calls", "common.rollouts.sampling.builtin.forward:capture"),
        ("count_calls", "common.run:Run.perf"),
    ]
    hooks += [] if has_room else [("no_room",)]
    result = run("grpo.py", hooks=hooks, temperature=0.6, max_steps=3, precision="fp32")
    assert "CUDA graphs" in result.config["kernels"]["sampler"] and max(result.series("train/sampler_gap")) < 1e-4
    assert ("capture]" in result.output.partition("Run.perf]")[2]) != has_room


@pytest.mark.slow
def test_stale_sampling_has_a_stream_of_its_own_and_both_streams_count_as_work(run, tmp_path):
    where = "print('[on]', torch.cuda.current_stream() is __import__('fake_cuda').DEFAULT_STREAM, flush=True)"
    hooks = [("plant", "common.rollouts.sampling.builtin.sampler:Sampler._step", where)]
    for staleness in (0, 1):
        given = dict(max_staleness=staleness, max_steps=2, run_dir=tmp_path / str(staleness))
        busy = [("keep_busy", "second_stream")] * staleness
        result = run("grpo.py", hooks=hooks + busy, env={"PLAINTUNE_PEAK_TFLOPS": "1"}, **given)
        assert set(re.findall(r"\[on\] (True|False)", result.output)) == {str(not staleness)}
        assert result.series("perf/host_share")[1] == pytest.approx(1 - staleness) and result.series("perf/mfu")[1] > 0


def test_a_graph_that_is_wrong_at_one_size_is_found(run):
    stale = "given[1] == 8 and given[0]._state[0].zero_()"
    hooks = [("plant", "common.rollouts.sampling.builtin.forward:Bursts._next_token", stale)]
    result = run("grpo.py", hooks=hooks, group_size=5)
    assert "without CUDA graphs" in result.output and result.series("train/sampler_gap")[0] < 0.05


@pytest.mark.parametrize("gathered", [True, False])
@pytest.mark.slow
def test_the_bytes_that_a_step_moves(run, family, gathered):
    """On two nodes of two ranks."""
    changes = dict(
        shard_size=2, batch_size=11, pack_tokens=8, env={"PLAINTUNE_DISABLE": "" if gathered else "gathered"}
    )
    result, packs, moved = run("reward.py", "Llama", 4, **changes), 3, Counter()
    for ranks, name, size, in_loop in result.seen[0]["collectives"]:
        kind = "gather" if "gather" in name else "scatter" if "scatter" in name else "sum"
        moved[kind, *ranks] += size if in_loop else 0
    blocks, root = (
        2 * (2 * 32 * 32 + 2 * 16 * 32 + 3 * 48 * 32 + 2 * 32),
        tiny.VOCAB * 32 + 32 + 2 * 32,
    )  # a padded head
    assert +moved == {
        ("gather", 0, 1): 2 * (root + blocks if gathered else (root + 2 * blocks) * packs),
        ("scatter", 0, 1): 4 * (root + blocks) * packs,
        ("sum", 0, 2): 4 * (root + blocks) // 2,
    }


@pytest.mark.slow
@exhaustive
def test_an_offloaded_optimizer_is_on_the_host_and_changes_no_result(run, tmp_path):
    """Its checkpoint resumes without it, and an evaluation has a graph of its own."""
    options = dict(script="grpo.py", ranks=2, precision="fp32", eval_size=1, eval_top_p=0.5, save_every=9, eval_every=2)
    check = "assert {{s['exp_avg'].to_local().device.type for s in given[0]._optimizers[0].state.values()}} == {{'{}'}}"
    hooks = {place: [("plant", "common.run:Run.perf", f'exec("{check.format(place)}")')] for place in ("cpu", "cuda")}
    usual = run(max_steps=3, run_dir=tmp_path / "usual", hooks=hooks["cuda"], **options)
    offloaded = run(max_steps=2, optimizer_offload=True, hooks=hooks["cpu"], **options)
    assert faults(offloaded) <= {"synchronize in optimizer.py:_step_parameters"} and "CUDA graphs" in offloaded.output
    assert_same_run(run(max_steps=3, **options), usual, 1e-5)


@pytest.mark.slow
def test_offloaded_gradients_add_up_to_the_same(run, tmp_path):
    options = dict(precision="fp32", max_steps=2, pack_tokens=8, hooks=[("one_way_to_take_norms",)])
    usual, offloaded = (
        run("dpo.py", cpu_offload=flag, run_dir=tmp_path / str(flag), **options) for flag in (False, True)
    )
    assert offloaded.series("train/grad_norm") == usual.series("train/grad_norm") and not faults(offloaded)


@pytest.mark.slow
def test_the_doctor_takes_its_cuda_branches(tmp_path):
    hooks = [("doctor_on_fake_cuda", tmp_path)]
    output = launch("sweeps.doctor", hooks=hooks, model="random:qwen3-tiny", scratch=tmp_path).succeeded().output
    for phrase in ("ok     triton norm_rope_backward in bf16", "ok     flash-attn 4 attention", "CUDA graphs"):
        assert phrase in output, output
    assert not json.loads((tmp_path / "seen-0.json").read_text())["mixed"]
