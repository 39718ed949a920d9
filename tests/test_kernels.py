import os
import subprocess
import sys

import kernel_cases
import pytest
import torch
from launching import ROOT
from test_families import loaded

from common.kernels import cpu, flash, twins
from common.model.fused import find_fused
from common.model.head import Head
from common.model.selfcheck import self_check


def in_own_process(*arguments, interpret):
    pytest.importorskip("triton")
    environment = dict(os.environ, PYTHONPATH=str(ROOT), TRITON_INTERPRET=str(int(interpret)), CUDA_VISIBLE_DEVICES="")
    done = subprocess.run(
        [sys.executable, kernel_cases.__file__, *arguments], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_kernels_match_their_twins_in_the_interpreter(dtype):
    in_own_process("interpret", dtype, interpret=True)


def test_kernels_compile_for_sm80_and_sm90():
    in_own_process("compile", interpret=False)


def test_kernels_pass_the_start_up_checks_inside_a_model(family):
    in_own_process("model", family("Qwen2"), interpret=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_kernels_match_their_twins_on_the_gpu(dtype):
    kernel_cases.check("cuda", dtype)


@pytest.mark.gpu
def test_the_head_indexes_past_two_to_the_31():
    from common.kernels import gpu

    logits = torch.zeros(11_000, 201_088, dtype=torch.bfloat16, device="cuda")
    logits[-1, -1] = 5
    _, picked, _ = gpu.head_forward(logits, torch.full((11_000,), 201_087, device="cuda"), (0.0, 1.0), False)
    assert picked[-1] == 5 and not picked[:-1].any()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Llama", ["rms_norm", "rope", "swiglu"]),
        ("Phi-3", ["rms_norm", "rope", "swiglu"]),
        ("Gemma 2", ["rms_norm", "rope"]),  # GELU
        ("gpt-oss", ["rms_norm", "rope"]),  # a clamped gate
        ("Cohere", ["swiglu"]),  # LayerNorm, and interleaved RoPE
        ("GPT-2", []),
    ],
)
def test_only_modules_with_the_same_maths_are_fused(family, name, expected):
    assert sorted({kind for kind, _ in find_fused(loaded(family(name), check=False).hf, twins).values()}) == expected


WRONG = {
    "rms_norm_forward": lambda right: lambda x, weight, eps, offset: right(x, weight, eps, 1 - offset),
    "rms_norm_backward": lambda right: lambda *given: (right(*given)[0], 2 * right(*given)[1]),
    "rope": lambda right: lambda x, cos, sin, inverse: right(x, cos, sin, False),
    "swiglu_backward": lambda right: lambda *given: right(*given)[::-1],
    "head_backward": lambda right: lambda *given: 0.5 * right(*given),
    "head_forward": lambda right: lambda *given: (*right(*given)[:2], 0 * right(*given)[2]),  # the entropy alone
    "swiglu_forward": lambda right: lambda *given: right(*given[:1]),  # raises
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", WRONG)
def test_the_self_check_catches_a_wrong_kernel(llama, monkeypatch, capsys, name, dtype):
    broken = type(sys)("broken")
    vars(broken).update(vars(twins), **{name: WRONG[name](getattr(twins, name))})
    monkeypatch.setattr("common.kernels.fastest", lambda *_: broken)
    route = loaded(llama, dtype).route
    assert (route.layout, route.fused, route.chunked_head) == ("shared", False, True)
    assert "Falling back to no fused kernels" in capsys.readouterr().out


def test_wrong_c_attention_costs_only_the_fused_kernels(llama, monkeypatch):
    backward = cpu.FLASH.backward
    monkeypatch.setattr(cpu, "FLASH", cpu.FLASH._replace(backward=lambda *x: [2 * g for g in backward(*x)]))
    described = loaded(llama).describe()
    assert (described["layout"], described["attention"], described["fused"]) == (
        "shared-prefix packs",
        "plain tiles",
        [],
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_self_check_catches_wrong_attention(llama, capsys, dtype):
    model = loaded(llama, dtype, check=False)
    backward = flash.PLAIN.backward
    model.attention_kernels = [
        flash.PLAIN._replace(backward=lambda *given: (0 * backward(*given)[0], *backward(*given)[1:]))
    ]
    self_check(model)
    assert model.route.layout == "padded" and "the per-sequence path" in capsys.readouterr().out


def test_the_self_check_catches_a_leak_that_the_config_does_not_announce(family, monkeypatch, capsys):
    monkeypatch.setattr("common.model.families.why_not_packed", lambda *given: None)
    monkeypatch.setattr("common.model.deltanet.find", lambda _: [])  # so it keeps its own recurrent layers
    assert loaded(family("Qwen3.5"), torch.bfloat16).route.layout == "padded"
    assert "influence one another" in capsys.readouterr().out


def test_the_self_check_catches_an_unknown_habit_of_the_head(family, monkeypatch):
    monkeypatch.setattr(Head, "of", lambda *given: Head())
    route = loaded(family("Granite")).route
    assert (route.layout, route.chunked_head) == ("shared", False)


def test_every_kernel_has_a_timing(capsys):
    from sweeps import bench_kernels

    bench_kernels.main(bench_kernels.Args(tokens=8))
    timed = {line.split()[0]: float(line.split()[1]) for line in capsys.readouterr().out.splitlines()[1:]}
    assert timed.keys() == {name for name, _ in kernel_cases.cases("cpu", torch.float32)} and min(timed.values()) > 0


def test_a_model_that_bf16_cannot_hold_gets_a_warning(llama, capsys):
    model = loaded(llama, torch.bfloat16, check=False)
    for parameter in model.parameters():
        parameter.data *= 20
    self_check(model)
    assert "Consider --precision fp32" in capsys.readouterr().out
