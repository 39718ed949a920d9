import contextlib

import pytest
import torch
from emulator import emulated
from test_families import loaded

from common.kernels import attention_kernels, cpu, flash
from common.model.layers.attention import PackAttention
from common.model.packs.packing import Group, Pack, Piece
from common.model.selfcheck import self_check

KERNELS = {kernel.name: kernel for kernel in (*flash.FLASH_ATTN.values(), flash.TORCH_FLASH, cpu.FLASH, flash.PLAIN)}
LENGTHS = [(5, [3, 140, 1]), (1, [2]), (150, [4, 9, *[1] * 10])]  # the last group takes two calls of the kernel


def one_sequence_at_a_time(q, k, v, sinks, options):
    rows, start = [], 0
    for prompt, responses in LENGTHS:
        at = start + prompt
        for number, length in enumerate(responses):
            tokens = [*range(start, start + prompt), *range(at, at + length)]
            keys, values = (x[tokens].repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
            scores = torch.einsum("qhd,khd->hqk", q[tokens], keys) * options.scale
            if options.softcap:
                scores = options.softcap * torch.tanh(scores / options.softcap)
            distance = torch.arange(len(tokens))[:, None] - torch.arange(len(tokens))
            scores = scores.masked_fill((distance < 0) | (distance >= (options.window or 10**6)), -torch.inf)
            sink = torch.full((q.shape[1],), -torch.inf) if sinks is None else sinks
            weights = torch.cat([scores, sink[:, None, None].expand(-1, len(tokens), 1)], -1).softmax(-1)[..., :-1]
            rows.append(torch.einsum("hqk,khd->qhd", weights, values)[prompt if number else 0 :])
            at += length
        start = at
    return torch.cat(rows)


@pytest.mark.parametrize("with_sinks", [False, True])
@pytest.mark.parametrize(("window", "softcap"), [(None, None), (6, None), (1, None), (20, 2.0)])
@pytest.mark.parametrize(
    ("name", "device"),
    [(name, "cpu") for name in KERNELS]
    + [pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in KERNELS if "cpu" not in name],
)
def test_values_and_gradients(name, device, window, softcap, with_sinks):
    if device == "cuda" and KERNELS[name] not in attention_kernels(torch.device("cuda")):
        pytest.skip("not installed, or not for this GPU")
    pieces = [
        Piece(Group([row] * prompt, [[i] * n for i, n in enumerate(responses)]), 0, 0)
        for row, (prompt, responses) in enumerate(LENGTHS)
    ]
    pack, options = Pack(pieces, "shared", torch.device(device)), flash.Options(0.3, window, softcap)
    dtype, tolerance = (torch.float16, 3e-3) if name.startswith(("flash-attn", "torch")) else (torch.float32, 1e-5)
    torch.manual_seed(0)
    q, k, v, dout = (torch.randn(pack.tokens, heads, 16).to(dtype).float() for heads in (4, 2, 2, 4))
    inputs = [x.requires_grad_() for x in (q, k, v, torch.randn(4).to(dtype).float())[: 3 + with_sinks]]
    expected = one_sequence_at_a_time(q, k, v, inputs[3] if with_sinks else None, options)

    attend, cast = PackAttention(pack.paths, [KERNELS[name], flash.PLAIN]), [x.to(device, dtype) for x in inputs]
    with emulated() if device == "cpu" else contextlib.nullcontext():
        actual = attend(None, *cast[:3], options, cast[3] if with_sinks else None).float().cpu()
        grads = torch.autograd.grad(actual, inputs, dout)
    assert len(pack.paths.calls) == 2
    assert attend.used == {"plain tiles" if softcap and name in ("torch flash", "cpu flash") else name}
    for found, wanted in zip((actual, *grads), (expected, *torch.autograd.grad(expected, inputs, dout)), strict=True):
        assert (found - wanted).norm() <= tolerance * max(wanted.norm(), 10)


@pytest.mark.parametrize("kernel", ["flash-attn 2", "flash-attn 3", "flash-attn 4"])
def test_sinks_and_windows_pass_the_self_check_on_each_call_path(family, kernel):
    model = loaded(family("gpt-oss"), torch.bfloat16, check=False)
    model.attention_kernels = [KERNELS[kernel], flash.PLAIN]
    with emulated():
        self_check(model)
    assert model.describe()["attention"] == kernel


@pytest.mark.parametrize("kernel", [*flash.FLASH_ATTN.values(), flash.TORCH_FLASH], ids=lambda kernel: kernel.name)
def test_the_emulator_refuses_what_the_kernel_refuses(kernel):
    spans = Pack([Piece(Group([0] * 3, [[0]]), 0, 0)], "shared", torch.device("cpu")).paths.calls[0].spans
    good = torch.ones(4, 2, 8, dtype=torch.bfloat16)
    with emulated():
        kernel.forward(good, good, good, spans, flash.Options(1.0))
        for bad in (good.float(), good[..., :4], good[:3], good.mT.contiguous().mT):
            with pytest.raises(AssertionError):
                kernel.forward(bad, bad, bad, spans, flash.Options(1.0))
        spans.cu_keys = spans.cu_keys.long()
        with pytest.raises(AssertionError, match="int32"):
            kernel.forward(good, good, good, spans, flash.Options(1.0))


@pytest.mark.parametrize(
    ("generation", "installed", "expected"),
    [(9, (2, 3, 4), [3, 4, 2]), (9, (2, 4), [4, 2]), (10, (2, 3, 4), [4, 2]), (8, (2, 3, 4), [2]), (9, (), [])],
)
def test_cuda_prefers_flash_attn_then_torch(monkeypatch, capsys, generation, installed, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (generation, 0))
    with emulated(installed):
        found = [kernel.name for kernel in attention_kernels(torch.device("cuda"))]
    assert found == [*(f"flash-attn {n}" for n in expected), "torch flash", "plain tiles"]
    assert not capsys.readouterr().out


def test_a_flash_attn_that_does_not_import_is_named(monkeypatch, tmp_path, capsys):
    (tmp_path / "flash_attn_interface.py").write_text("import its_compiled_part")
    monkeypatch.syspath_prepend(tmp_path)
    assert flash.installed.__wrapped__(3) is None and "flash-attn 3 does not import" in capsys.readouterr().out
