"""Whole runs on CUDA. Without a GPU these skip, and test_fake_cuda.py stands in for them."""

import math

import pytest
import torch
from launching import launch
from test_families import loaded

from common.model.packs.packing import Group

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["Llama", "gpt-oss", "Qwen3-MoE", "Gemma 3"])
@pytest.mark.parametrize("script", ["sft.py", "dpo.py", "reward.py", "grpo.py"])
def test_bf16_runs_stay_on_the_fast_path(flags, family, script, name):
    result = launch(script, **flags(script, model=family(name), precision="bf16", save_every=2)).succeeded()
    kernels = result.config["kernels"]
    assert "flash" in kernels["attention"] and kernels["fused_by"] == "triton", result.output
    assert script != "dpo.py" or result.series("train/loss")[0] == pytest.approx(math.log(2), abs=1e-5)


def test_the_micro_batch_loop_never_waits_for_the_device(llama):
    model = loaded(llama, torch.bfloat16, pack_tokens=32)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for pack in model.packs([Group([5] * 9, [[6] * 7, [7] * 3])] * 4):
            model(pack).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
