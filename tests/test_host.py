"""The counts behind `sweeps.bench.host`: what a rank reads, sends, writes, prefills and issues."""

import functools
import json
import re
import signal
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from launching import Job, launch, wait_until
from safetensors.torch import load_file
from test_families import loaded
from test_resume import RUN, STEP, assert_same_run, weights
from torch.utils.flop_counter import FlopCounterMode

from common.data import Chat, Group
from common.data.cache import stored_group
from common.hub import ModelSource
from common.kernels import delta
from common.model import Model
from common.model.packs import planning
from common.model.weights import note
from common.rollouts.sampling.builtin import forward
from common.rollouts.sampling.builtin.decoding import ContinuousBatch
from common.rollouts.sampling.draws import Request, Sequence
from common.rollouts.tasks.request import ChatRequest
from sweeps.bench.host import batches, layers, sampling, text
from sweeps.bench.host.measuring import counting


def test_a_rank_reads_only_its_share_of_a_batch(llama, tmp_path):
    model = loaded(llama)
    data = batches.pairs(model.source, tmp_path, count=128, length=10)
    assert all(0.8 < share <= 1.2 for share in batches.shares_read(model, data, world=8))


def test_the_next_batch_is_planned_and_read_when_this_ones_packs_have_been_issued(llama, tmp_path):
    model = loaded(llama)
    data = batches.pairs(model.source, tmp_path, count=4, length=10)
    (expected,) = model.packs(data.groups([2, 3]))
    model.prefetch(data.groups([2, 3]))
    list(model.packs(data.groups([0, 1])))
    with counting(stored_group, "read_ids") as reads, counting(planning, "plan") as plans:
        (pack,) = model.packs(data.groups([2, 3]))
    assert not reads + plans and torch.equal(pack.input_ids, expected.input_ids)


def test_a_forks_edit_of_a_stored_group_is_what_trains(llama, tmp_path):
    model = loaded(llama)
    data = batches.pairs(model.source, tmp_path, count=2, length=10)
    model.prefetch(data.groups([1]), split=True)
    list(model.packs(data.groups([0])))
    (group,) = data.groups([1])
    (same,) = data.groups([1])
    assert group.sizes == Group(same.prompt, same.responses).sizes
    group.responses[:] = [[7], [8, 9], [10]]
    (pack,) = model.packs([group], split=True)
    assert pack.by_response(pack.targets).tolist() == [[7, 0], [8, 9], [10, 0]] and pack.responses.tolist() == [0, 1, 2]


def test_planning_does_as_much_for_each_response_however_many_there_are():
    def work(prompts, samples):
        groups = [Group([0] * 5, [[n] * (20 + n % 7) for n in range(samples)])] * prompts
        with counting(planning.PrefixTree, "tokens") as loads, counting(planning.heapq, "heapreplace") as placings:
            planning.plan(groups, 64, "shared", split=True, world=8)
        return len(loads + placings) / (prompts * samples)

    assert max(work(256, 8), work(16, 128)) <= 1.1 * work(16, 8)


def test_sampled_tokens_go_only_to_the_rank_that_trains_them(flags):
    result = launch("grpo.py", ranks=3, hooks=[("say_tokens_sent",)], **flags("grpo.py", batch_size=6)).succeeded()
    sent = sum(map(int, re.findall(r"\[sends (\d+)\]", result.output)))
    assert 0 < sent < 6 * 4 * sum(result.series("train/length"))  # to all, each would be sent once, and to two ranks


@pytest.mark.slow
def test_a_fork_that_reads_another_ranks_tokens_is_told_how_to_get_them(flags, tmp_path):
    line = "        sampler.release()"
    reading = Path("grpo.py").read_text().replace(line, f"        [list(each.prompt) for each in rollouts]\n{line}")
    (tmp_path / "mine.py").write_text(reading)
    launch(tmp_path / "mine.py", ranks=2, **flags("grpo.py")).failed_with("tokens_to_all=True")
    (tmp_path / "mine.py").write_text(reading.replace("data.train, order, args)", "data.train, order, args, True)"))
    launch(tmp_path / "mine.py", ranks=2, **flags("grpo.py", run_dir=tmp_path / "all")).succeeded()


def test_the_default_pack_follows_the_model_and_the_memory(family):
    def tokens(width, gib, **options):
        source = ModelSource(family("Qwen2"))
        sizes = dict(hidden_size=width, intermediate_size=5 * width, num_hidden_layers=24, layer_types=None)
        source.config = source.text_config = type(source.config)(**sizes, num_attention_heads=16, num_key_value_heads=2)
        return Model(source, torch.bfloat16, max_length=64, **options).arithmetic.gpu_pack_tokens(gib * 2**30)

    assert tokens(896, 140, lora_rank=8) > tokens(896, 140) > tokens(896, 40) > tokens(896, 16) == 8192
    assert tokens(896, 16, activation_checkpointing=True) > 16_384 and tokens(4096, 140) == 8192


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_flops_of_mfu_are_those_that_torch_counts(llama, monkeypatch, lora_rank):
    """On the plain path. It attends to all keys, and its head reads every token."""
    monkeypatch.setenv("PLAINTUNE_DISABLE", "packing,head,kernels")
    model = loaded(llama, lora_rank=lora_rank)
    (pack,) = model.packs([Group([1], [[2] * 199])])
    model.hf.get_input_embeddings().register_forward_hook(lambda _, __, output: output.requires_grad_())
    with FlopCounterMode(display=False) as counter:
        model(pack).sum().backward()
    matmuls = sum(
        count for op, count in counter.get_flop_counts()["Global"].items() if str(op).endswith((".mm", "addmm"))
    )
    attention = 12 * 2 * 32 * 200**2 / 2
    assert model.arithmetic.flops(pack, with_backward=True) == pytest.approx(matmuls + attention, rel=0.01)


def test_time_in_a_slow_reward_is_the_hosts_share(flags, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import time\ndef r(completion_ids):\n    time.sleep(0.2)\n    return list(map(sum, completion_ids))"
    )
    result = launch(
        "grpo.py", **flags("grpo.py", reward=[f"{tmp_path}/slow.py:r"], batch_size=1, max_steps=1)
    ).succeeded()
    (share,), (seconds,) = result.series("perf/host_share"), result.series("perf/step_seconds")
    assert 0.2 <= share * seconds < seconds and not result.series("perf/mfu")


@pytest.mark.parametrize(("name", "rows", "prompts"), [("Llama", 64, 64), ("Qwen3.5", 256, 32)])
def test_prefills_are_batched(family, name, rows, prompts):
    assert 0 < sampling.prefills(loaded(family(name)), rows, prompts, samples=8) <= 2


def test_the_next_burst_is_launched_before_this_one_is_read(llama, monkeypatch):
    events, launch_burst = [], forward.Bursts.launch

    def noted(*arguments):
        wait = launch_burst(*arguments)
        events.append("launch")
        return lambda: events.append("read") or wait()

    monkeypatch.setattr(forward.Bursts, "launch", noted)
    model = loaded(llama)
    with torch.inference_mode():
        decoder = ContinuousBatch(model, 64, 2, 1.0)
        decoder.open(128, 2)
        decoder.tokens_per_burst = 16
        decoder.waiting += [Sequence(Request([5], (0,), limit), frozenset()) for limit in (3, 40)]
        ended = [len(each.tokens) for _ in range(4) for each in decoder.step(0)]
    assert events == ["launch", "launch", "read", "launch", "read", "read"] and ended == [3, 40]


def test_a_sampler_with_room_captures_no_graph_after_step_1(llama):
    assert sampling.captures(loaded(llama), steps=3) == [3, 0, 0]


def test_a_conversation_is_tokenised_about_once(llama):
    chat, turns = Chat(ModelSource(llama)), text.conversation(32, length=10)
    assert 0.5 < text._tokenisations_by_an_agent(chat, turns) <= 3
    for last in (turns[-1], turns[-1] | {"weight": 1}):  # which is no plain turn
        with counting(type(chat.tokenizer), "__call__", lambda _, texts: sum(map(len, texts))) as characters:
            chat.encode_turns(turns[:-1], [last], None, only_response=False)
        assert sum(characters) <= 2 * len(chat.render(turns, None))
    with counting(type(chat.tokenizer), "apply_chat_template") as renderings:
        chat.encode_turns(turns[:-1], turns[-1:], None, only_response=False)
    assert len(renderings) == 1


def test_lora_takes_under_90_operations_a_layer(family):
    assert (
        70
        < layers.operations_in_a_layer(
            ModelSource(family("Llama", num_hidden_layers=3, attention_bias=True)), lora_rank=4
        )
        < 90
    )


@pytest.mark.parametrize("changes", [{}, dict(lora_rank=4, activation_checkpointing=True)], ids=["whole", "lora"])
@pytest.mark.slow
def test_a_fork_that_compiles_its_blocks_gets_one_graph_for_all_layers(flags, family, tmp_path, changes):
    """And one more once packs vary in size. Under LoRA the first layer has its own: its input needs no gradient."""
    line = "    load_weights(model"
    backend = "lambda graph, _: print('[graph]', flush=True) or graph.forward"
    compiling = (
        f"    backend = {backend}\n    for block in model.blocks:\n        block.compile(backend=backend)\n{line}"
    )
    (tmp_path / "mine.py").write_text(Path("sft.py").read_text().replace(line, compiling))
    options = flags("sft.py", model=family("Qwen3", num_hidden_layers=5), **changes)
    compiled = launch(tmp_path / "mine.py", **options).succeeded()
    assert compiled.output.count("[graph]") == (4 if changes else 2) and "self-check" not in compiled.output
    assert_same_run(compiled, launch("sft.py", **options | dict(run_dir=tmp_path / "eager")).succeeded(), 1e-4)


@pytest.mark.slow
def test_each_rank_writes_its_share_of_the_export(flags, family, tmp_path):
    options = flags("sft.py", model=family("Qwen3-MoE"), max_steps=1)
    result = launch(
        "sft.py", ranks=3, hooks=[("share_out_every_export",), ("say_bytes_written",)], **options
    ).succeeded()
    written, files = Counter(), set()
    for rank, size, file in re.findall(r"\[rank (\d) writes (\d+) to (\S+)\]", result.output):
        written[rank] += int(size)
        files.add((rank, file))
    assert len(written) == len(files) == 3 and max(written.values()) <= 1.2 * written.total() / 3
    index = json.loads((result.dir / "model/model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == written.total() and note.is_whole(result.dir / "model")
    assert {file for _, file in files} < json.loads((result.dir / "model/plaintune.json").read_text())["digests"].keys()
    alone = launch("sft.py", ranks=3, **options | dict(run_dir=tmp_path / "alone")).succeeded()
    found = {key: load_file(result.dir / "model" / file)[key] for key, file in index["weight_map"].items()}
    torch.testing.assert_close(found, weights(alone), rtol=0, atol=0)
    torch.testing.assert_close(*(oracle.load(run.dir / "model").state_dict() for run in (result, alone)))


@pytest.mark.parametrize("ending", ["written", "killed", "an error"])
@pytest.mark.slow
def test_training_goes_on_while_a_checkpoint_is_written(flags, tmp_path, ending):
    """That of step 4 is held up, and still holds step 4's state."""
    options, held = flags("dpo.py", **RUN | dict(max_steps=6, save_every=2, keep_checkpoints=1)), tmp_path / "held"
    hooks = [("wait_at", "common.run.saving:Saver._write", 2, held)]
    hooks += [("raise_at", STEP, 6)] * (ending == "an error")
    job = Job("dpo.py", ranks=2, hooks=hooks, **options)
    wait_until(lambda: held.exists() and '"step": 5' in (job.dir / "metrics.jsonl").read_text())
    assert [path.name for path in (job.dir / "checkpoints").glob("step-*")] == ["step-2"]
    if ending == "killed":
        for process in job.processes:
            process.kill()
    held.unlink()
    result = job.wait()
    if ending != "written":
        assert signal.SIGKILL in map(abs, result.codes) or "the first cause" in result.output
        result = launch("dpo.py", ranks=2, **options)
        assert f"resuming after step {2 if ending == 'killed' else 4}" in result.output
    unbroken = launch("dpo.py", ranks=2, **options | dict(run_dir=tmp_path / "unbroken")).succeeded()
    assert_same_run(result.succeeded(), unbroken)


def test_every_group_of_a_mesh_waits_as_long_as_the_job(flags):
    result = launch("sft.py", ranks=2, hooks=[("say_timeouts",)], **flags("sft.py", shard_size=1, max_steps=1))
    assert set(re.findall(r"\[waits (\d+) s\]", result.succeeded().output)) == {"3600"}


def test_flash_linear_attention_gets_its_lengths_on_the_host_too(monkeypatch):
    def rule(v, initial_state, cu_seqlens, cu_seqlens_cpu, **_):
        assert cu_seqlens_cpu.tolist() == cu_seqlens.tolist() == [0, 2, 5] and cu_seqlens_cpu.dtype == torch.int64
        return v, initial_state

    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", SimpleNamespace(chunk_gated_delta_rule=rule))
    x = torch.ones(5, 1, 4)
    assert torch.equal(
        delta.fastest.__wrapped__("cuda", torch.bfloat16)(x, x, x, x[..., 0], x[..., 0], x, [2, 3])[0], x
    )


@given(st.text("ab :\né😀", min_size=1, max_size=20), st.text("ab :\né😀", min_size=1, max_size=3), st.integers(1, 16))
def test_a_stop_string_ends_the_same_token_in_bursts_of_any_length(llama, said, stop, burst):
    chat = chat_of(llama)
    request, ids = ChatRequest({"messages": [{"role": "user", "content": "a"}], "stop": stop}, chat), chat.ids(said)
    ends = (request.first_stop(ids[: seen + burst], seen) for seen in range(0, len(ids), burst))
    expected = (end for end in range(1, len(ids) + 1) if stop in chat.decode(ids[:end], special=True))
    assert next(filter(None, ends), None) == next(expected, None)


@functools.cache
def chat_of(folder):
    return Chat(ModelSource(folder))
