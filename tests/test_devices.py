"""What goes wrong only beside a GPU or a server, each shown with a stand-in for that part."""

import asyncio
import ctypes
import re
from types import SimpleNamespace

import pytest
import torch
from launching import launch
from test_families import loaded

from common.distributed import machine
from common.kernels import delta
from common.model import Model, reference, reference_logps
from common.rollouts import Sampler
from common.rollouts.sampling.vllm.servers import Fault, Prompt, Server, ServerSettings


@pytest.mark.parametrize("logprob", [-9999.0, float("nan"), float("-inf")])
def test_a_completion_with_a_log_prob_that_is_no_number_is_not_trained(logprob):
    async def call(*_):
        logprobs = {"content": [{"logprob": -0.5}, {"logprob": logprob}]}
        return {
            "choices": [
                dict(token_ids=[5, 1], finish_reason="stop", logprobs=logprobs, weight_versions=[{"version": 1}])
            ]
        }

    server = Server("http://127.0.0.1:1", ServerSettings("model", 9, 0, "folder"))
    server.call = call
    with pytest.raises(Fault, match="log-prob is not a number"):
        asyncio.run(server.generate(Prompt({"token_ids": [0]}), {"stop_token_ids": [1], "max_tokens": 4}, {}))


def test_nccls_version_is_that_of_the_loaded_library(monkeypatch):
    def get_version(pointer):
        ctypes.cast(pointer, ctypes.POINTER(ctypes.c_int))[0] = 22803

    monkeypatch.setattr("torch.cuda.nccl.version", lambda: (2, 27, 5))
    monkeypatch.setattr("ctypes.CDLL", lambda *_: SimpleNamespace(ncclGetVersion=get_version))
    assert machine.nccl_version() == "2.28.3"


def test_the_references_cache_knows_the_kernels_versions(llama, load, tmp_path, monkeypatch):
    model, data = loaded(llama), load([{"prompt": "a", "chosen": "the", "rejected": "cat"}])
    for version in ("2.8", "2.8", "2.9"):
        monkeypatch.setattr(reference, "library_versions", lambda version=version: {"flash-attn": version})
        reference_logps(model, data.train, [[0]])
    assert len(list((tmp_path / "cache/reference").iterdir())) == 2


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_sampler_beside_training_shares_no_autotuned_kernel_with_it(family, staleness):
    policy = loaded(family("Qwen3.5"))
    copy = Model(policy.source, torch.float32, max_length=256, trainable=False)
    policy.scan = copy.scan = lambda *given: delta.plain(*given)
    sizes = dict(max_new_tokens=4, max_prompt_tokens=8, prompts=1, samples=2)
    Sampler(copy, {1}, temperature=1, staleness=staleness, **sizes).refresh(policy)
    assert (copy.scan is delta.plain) == bool(staleness)


def test_syncs_are_forbidden_only_before_any_reward_runs(flags):
    pytest.importorskip("triton")
    hooks = [("fake_cuda",), ("count_calls", "torch.cuda:set_sync_debug_mode"), ("count_calls", "common.run:Run.begin")]
    options = flags(
        "grpo.py", precision="bf16", max_steps=1, batch_size=2, group_size=3, max_new_tokens=3, pack_tokens=40
    )
    before, _, after = launch("grpo.py", hooks=hooks, **options).succeeded().output.partition("Run.begin]")
    assert "set_sync_debug_mode" in before and "set_sync_debug_mode" not in after and "CUDA graphs" in after


@pytest.mark.slow
def test_pinned_memory_is_estimated_in_powers_of_two(flags, family):
    def host_gib(width):
        model = family("Llama", hidden_size=1024, intermediate_size=width, num_attention_heads=8, num_hidden_layers=1)
        options = flags("sft.py", model=model, data=None, columns=None, cpu_offload=True, devices=1, devices_per_node=1)
        return float(
            re.search(r"host memory +([\d.]+)", launch("sweeps.fit", "sft.py", **options).succeeded().output)[1]
        )

    three_matrices, copies = 3 * 1024 * 4096 * 4 / 2**30, 3  # the weights, and two steps' gradients
    assert host_gib(4097) - host_gib(4096) == pytest.approx(copies * three_matrices, abs=0.03)
