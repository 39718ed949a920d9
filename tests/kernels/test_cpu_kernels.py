import functools
import platform

import kernel_cases
import pytest
import torch
import torch.nn.functional as F
from launching import launch
from test_families import loaded

from common.kernels import cpu, flash, reference
from common.kernels.cpu import native
from common.kernels.flash import Options
from common.model.layers.attention import PackAttention
from common.model.packs.packing import Group, Pack, Piece

DTYPES = [torch.float32, torch.bfloat16]
COMPILERS = {"native": "cc"}
if platform.machine() == "x86_64":  # each has another vector width
    COMPILERS |= {"256 bits": "cc -mno-avx512f", "128 bits": "cc -mno-avx"}


@functools.cache
def build(compiler, dtype, make=native.library.__wrapped__):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", compiler)
        library = make(dtype)
    assert library, "the C kernels did not build"
    return library


@pytest.fixture(params=COMPILERS)
def each_build(request, monkeypatch):
    monkeypatch.setattr(native, "library", functools.partial(build, COMPILERS[request.param]))


def attention(kernel, dtype, heads, width, window):
    """The output and the three gradients."""
    lengths = [(70, [1, 131, 64]), (1, [1]), (21, [43])]
    pieces = [
        Piece(Group([row] * prompt, [[i] * n for i, n in enumerate(responses)]), 0, 0)
        for row, (prompt, responses) in enumerate(lengths)
    ]
    pack = Pack(pieces, "shared", torch.device("cpu"))
    torch.manual_seed(0)
    q, dout, k, v = (torch.randn(pack.tokens, count, width).to(dtype) for count in (heads[0], *heads, heads[1]))
    inputs = [tensor.requires_grad_() for tensor in (q, k, v)]
    out = PackAttention(pack.paths, [kernel])(None, *inputs, Options(2 * width**-0.5, window), None)
    return out, *torch.autograd.grad(out, inputs, dout)


@pytest.mark.parametrize("dtype", DTYPES)
def test_kernels_match_their_references(each_build, dtype):
    kernel_cases.check("cpu", dtype, "cpu")


@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_matches_its_reference(each_build, dtype):
    for case in (((9, 3), 64, None), ((7, 1), 80, 65), ((2, 2), 6, 64), ((70, 1), 8, 3), ((2, 1), 256, None)):
        for found, wanted in zip(*(attention(k, dtype, *case) for k in (cpu.FLASH, flash.PLAIN)), strict=True):
            tolerance = 1e-5 if dtype == torch.float32 else 1e-2
            assert (found - wanted).abs().max() <= tolerance * wanted.abs().max(), case


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 2, 8), (17, 70, 24), (32, 576, 192), (97, 258, 40)])
def test_the_decoding_matmul(each_build, dtype, rows, inputs, outputs):
    torch.manual_seed(0)
    x, weight = torch.randn(1, rows, inputs).to(dtype), torch.randn(outputs, inputs).to(dtype)
    for bias in (None, torch.randn(outputs).to(dtype)):
        wide = cpu.thin_linear(x, weight, bias, wide=True)
        wanted = F.linear(x.double(), weight.double(), None if bias is None else bias.double())
        torch.testing.assert_close(wide, wanted.float(), rtol=1e-4, atol=1e-4)
        assert torch.equal(cpu.thin_linear(x, weight, bias, wide=False), wide.to(dtype))
    assert cpu.thin_linear(x, weight[1:], None, wide=False) is None


def test_exp_is_accurate_over_its_whole_range():
    gate = torch.cat([torch.linspace(-120, 120, 100_001), torch.tensor([-3e38, 3e38, 0, 1e-40])])
    found = cpu.swiglu_forward(gate, torch.ones_like(gate))
    torch.testing.assert_close(found.double(), F.silu(gate.double()), rtol=5e-7, atol=1e-35)


def own_cases(dtype):
    return [case for case in kernel_cases.cases("cpu", dtype) if hasattr(cpu, case[0])]


@pytest.mark.parametrize("dtype", DTYPES)
def test_no_kernel_hides_a_nan(dtype):
    for name, arguments in own_cases(dtype):
        arguments[0][(0,) * arguments[0].dim()] = torch.nan
        result = getattr(cpu, name)(*arguments)
        assert (result if torch.is_tensor(result) else result[0]).isnan().any(), name
        arguments[0].nan_to_num_()
    pack = Pack([Piece(Group([0] * 3, [[0]]), 0, 0)], "shared", torch.device("cpu"))
    for spoiled in range(3):
        inputs = torch.ones(3, 4, 1, 8, dtype=dtype)
        inputs[spoiled, 3] = torch.nan
        assert cpu.FLASH.forward(*inputs, pack.paths.calls[0].spans, Options(1.0))[0][3].isnan().all()


def test_the_number_of_threads_changes_no_bit():
    def results(threads):
        torch.set_num_threads(threads)
        try:
            found = [getattr(cpu, name)(*arguments) for name, arguments in own_cases(torch.float32)]
            return found, attention(cpu.FLASH, torch.float32, (6, 2), 24, None)
        finally:
            torch.set_num_threads(1)

    torch.testing.assert_close(results(1), results(3), rtol=0, atol=0)


def test_shapes_that_the_c_code_would_read_past_never_reach_it():
    x, one = torch.randn(3, 8), torch.randn(1)
    torch.testing.assert_close(cpu.rms_norm_forward(x, one, 1e-5, 0.0), reference.rms_norm_forward(x, one, 1e-5, 0.0))
    torch.testing.assert_close(cpu.swiglu_forward(x, x[:1]), reference.swiglu_forward(x, x[:1]))
    spans = Pack([Piece(Group([0] * 3, [[0]]), 0, 0)], "shared", torch.device("cpu")).paths.calls[0].spans
    short = x[:, None]
    with pytest.raises(AssertionError, match="do not match the pack"):
        cpu.FLASH.forward(short, short, short, spans, Options(1.0))


def test_two_builds_are_the_same_so_the_reference_cache_serves_later_runs():
    assert native.library.__wrapped__(torch.float32).fingerprint == native.library(torch.float32).fingerprint


def test_they_are_on_by_default(llama):
    described = loaded(llama).describe()
    assert (described["attention"], described["fused_by"]) == ("cpu flash", "c")


@pytest.mark.parametrize(("script", "compiler"), [("dpo.py", "no-such-compiler"), ("grpo.py", "cc -no-such-option")])
def test_without_a_compiler_a_run_says_so_and_gives_the_same_result(flags, tmp_path, script, compiler):
    usual = launch(script, **flags(script)).succeeded()
    options = flags(script, run_dir=tmp_path / "plain")
    plain = launch(script, env={"CC": compiler, "CXX": compiler}, hooks=[("forget_the_builds",)], **options).succeeded()
    assert [plain.output.count(f"The CPU {what} did not build") for what in ("kernels", "allocator")] == [1, 1]
    assert "no-such" in plain.output and "did not build" not in usual.output
    assert (plain.config["kernels"]["attention"], plain.config["kernels"]["fused_by"]) == ("plain tiles", "torch")
    assert plain.series("train/grad_norm") == pytest.approx(usual.series("train/grad_norm"), rel=1e-4)
