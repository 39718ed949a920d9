import os
import subprocess
import sys

import kernel_cases
import numpy
import oracle
import pytest
import torch
from launching import ROOT
from test_families import loaded

from common.kernels import reference
from common.model.layers.fused import find_fused


def in_own_process(*arguments, interpret):
    triton = pytest.importorskip("triton")
    if interpret and triton.__version__.startswith("3.6.") and numpy.lib.NumpyVersion(numpy.__version__) >= "2.4.0":
        pytest.skip("the interpreter of Triton 3.6 needs a numpy before 2.4")
    environment = dict(os.environ, PYTHONPATH=str(ROOT), TRITON_INTERPRET=str(int(interpret)), CUDA_VISIBLE_DEVICES="")
    done = subprocess.run(
        [sys.executable, kernel_cases.__file__, *arguments], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_in_the_interpreter_kernels_match_their_references_and_pass_the_start_up_checks_inside_a_model(family):
    in_own_process("interpret", family("Qwen3"), interpret=True)


@pytest.mark.slow
def test_kernels_compile_for_sm80_and_sm90():
    in_own_process("compile", interpret=False)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_kernels_match_their_references_on_the_gpu(dtype):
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
        ("Llama", ["add_norm", "rms_norm", "rope", "swiglu"]),
        ("Phi-3", ["add_norm", "rms_norm", "rope", "swiglu"]),
        ("Qwen3", ["add_norm", "norm_rope", "rms_norm", "rope", "swiglu"]),
        ("Qwen3.5", ["add_norm", "norm_rope", "rms_norm", "rope", "swiglu"]),  # rotates a quarter of each head
        ("OLMo 2", ["rms_norm", "rope", "swiglu"]),  # one norm over all heads
        ("Gemma 3", ["norm_rope", "rms_norm", "rope"]),  # GELU, and four norms in a layer
        ("gpt-oss", ["add_norm", "rms_norm", "rope"]),  # a clamped gate
        ("Cohere", ["swiglu"]),  # LayerNorm, and interleaved RoPE
        ("GPT-2", []),
    ],
)
@pytest.mark.parametrize("layout", ["shared", "padded"])
@pytest.mark.slow
def test_only_modules_with_the_same_maths_are_fused(family, monkeypatch, capsys, name, expected, layout):
    monkeypatch.setattr("common.kernels.fastest", lambda *_: reference)
    monkeypatch.setenv("PLAINTUNE_DISABLE", "packing" * (layout == "padded"))
    model = loaded(family(name), activation_checkpointing=layout == "shared")  # in fp32, to 0.2% of each gradient
    assert (model.describe()["fused"], model.route.layout) == (expected, layout), capsys.readouterr().out


def test_a_layer_that_scales_its_residual_keeps_its_own_sums(family):
    found = find_fused(oracle.load(family("Granite", residual_multiplier=0.5)), reference)
    assert {kind for kind, _ in found.values()} == {"rms_norm", "rope", "swiglu"}


def test_every_kernel_has_a_timing(capsys):
    from sweeps import bench_kernels

    bench_kernels.main(bench_kernels.Args(tokens=8))
    timed = {line.split()[0]: float(line.split()[1]) for line in capsys.readouterr().out.splitlines()[1:]}
    assert timed.keys() == {name for name, _ in kernel_cases.cases("cpu", torch.float32)} and min(timed.values()) > 0
