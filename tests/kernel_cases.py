"""Calls of every kernel, at awkward sizes. As a program: `interpret` checks the Triton ones, `compile` builds them.

Each needs a process of its own, because Triton reads TRITON_INTERPRET when a kernel is defined.
"""

import copy
import importlib
import sys

import torch

from common.kernels import twins
from common.kernels.flash import Options


def merged(ops):
    def attend(*arguments):
        out, lse = ops.decode_attention(*arguments)
        return (out * lse.softmax(0)[..., None]).sum(0), lse.logsumexp(0)

    return attend


def cases(device, dtype):
    """(function name, arguments)"""
    torch.manual_seed(0)

    def random(*shape, dtype=dtype):
        return torch.randn(shape).to(device, dtype)

    for columns, transform in ((5, (0.0, 1.0)), (4099, (0.0, 0.5 / 0.7)), (333, (2 / 3, 3 / 1.3))):
        logits, targets = (
            3 * random(4, columns, dtype=torch.float32),
            torch.tensor([0, columns - 1, -2, columns], device=device),
        )
        yield "head_forward", (logits, targets, transform, True)
        lse, _, mean = twins.head_forward(logits.clone(), targets, transform, True)
        dlogp, dentropy = random(2, 4, dtype=torch.float32)
        yield (
            "head_backward",
            (logits, targets, (lse, mean, dlogp, dentropy if transform[0] else None), transform, dtype),
        )
    for rows, width, offset in ((1, 7, 0.0), (37, 100, 1.0), (515, 1100, 0.0)):
        x, weight = random(rows, width), random(width)
        yield "rms_norm_forward", (x, weight, 1e-5, offset)
        yield (
            "rms_norm_backward",
            (random(rows, width), x, weight, twins.rms_norm_forward(x, weight, 1e-5, offset)[1], offset),
        )
    for heads, width, half, inverse in ((3, 10, 5, False), (19, 24, 3, True), (1, 64, 32, True)):
        yield (
            "rope",
            (
                random(5, heads, 3 * width)[..., :width],
                random(5, 2 * half)[:, :half],
                random(5, 2 * half)[:, :half],
                inverse,
            ),
        )
    for shape in ((1, 1, 6), (1, 3, 1398)):
        gate, up = (4 * random(*shape)).chunk(2, -1)
        yield "swiglu_forward", (gate, up)
        yield "swiglu_backward", (random(*gate.shape), gate, up)
    for heads, width, options in (
        (6, 24, Options(0.2)),
        (2, 128, Options(0.1, softcap=2.0)),
        (4, 64, Options(0.1, window=133)),
        (2, 80, Options(0.1)),
    ):
        rows, ends = torch.tensor([[2, 0, 2, 1], [300, 140, 1, 5]], device=device)
        table = torch.randperm(900, dtype=torch.int32).view(3, 300).to(device)
        yield "decode_attention", (random(4, heads, width), *random(2, 900, 2, width), table, rows, ends, options)


def check(device, dtype, module="gpu"):
    tested = importlib.import_module(f"common.kernels.{module}")
    checked = set()
    for name, arguments in cases(device, dtype):
        actual, expected = (
            merged(ops) if name == "decode_attention" else getattr(ops, name) for ops in (tested, twins)
        )
        found = actual(*copy.deepcopy(arguments))  # a kernel may overwrite its input
        wanted = expected(*arguments)
        for one, other in zip(*([x] if torch.is_tensor(x) else x for x in (found, wanted)), strict=True):
            assert one.dtype == other.dtype and one.shape == other.shape, name
            tolerance = 2e-5 if dtype == torch.float32 else 2e-2
            one, other = one.double(), other.double()
            assert ((one - other).abs() <= tolerance * (other.abs() + other.abs().clamp(max=100).mean() + 0.1)).all(), (
                name
            )
        checked.add(name)
    assert checked == {
        name
        for name, value in vars(tested).items()
        if getattr(value, "__module__", "") == tested.__name__ and name[0] != "_"
    } - {"thin_linear"}


def compile_all():
    """Catch each launch that the real wrappers make, and build it for both architectures instead."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from common.kernels import gpu

    types = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.int64: "*i64", int: "i32", float: "fp32"}
    types[torch.int32] = "*i32"
    built = set()

    def build(kernel, *arguments, grid, warmup, num_warps=4, **named):
        given = dict(zip(kernel.arg_names, arguments, strict=False)) | named
        constants = {name: value for name, value in given.items() if name.isupper()}
        if "HALF" in constants:
            constants["HALF"] = given["q"].dtype == torch.bfloat16  # as on CUDA
        signature = {
            name: "constexpr" if name in constants else types[getattr(given[name], "dtype", type(given[name]))]
            for name in kernel.arg_names
        }
        signature |= {p.name: p.annotation for p in kernel.params if p.annotation == "i64"}
        for architecture in (80, 90):
            target = GPUTarget("cuda", architecture, 32)
            compiled = triton.compile(ASTSource(kernel, signature, constants), target, {"num_warps": num_warps})
            assert compiled.asm["cubin"] and compiled.metadata.shared <= 99 * 1024  # the least that an Ampere card has
            # No pointer is advanced by the 32-bit product of a row and a width.
            for line in compiled.asm["ttir"].splitlines():
                assert not ("arith.muli" in line and "%columns" in line and ": i32" in line), line
        built.add(kernel.__name__)

    triton.runtime.JITFunction.run = build
    for dtype in (torch.bfloat16, torch.float32):
        for name, arguments in cases("cpu", dtype):
            if dtype == torch.bfloat16 or name == "decode_attention":
                getattr(gpu, name)(*arguments)
    assert built == {name for name, value in vars(gpu).items() if isinstance(value, triton.runtime.JITFunction)} - {
        "_tanh"
    }


def whole_model(folder):
    """The Triton kernels inside a real model, through the self-check and the sampler's check."""
    from common.hub import ModelSource
    from common.kernels import gpu
    from common.model import Model
    from common.model.selfcheck import self_check
    from common.model.weights import load_weights
    from common.rollouts.sampler import Sampler

    sys.modules["common.kernels"].fastest = lambda *_: gpu
    policy, unsharded = (
        Model(ModelSource(folder), torch.float32, max_length=64, trainable=flag) for flag in (True, False)
    )
    load_weights(policy)
    self_check(policy)
    sampler = Sampler(unsharded, {1}, temperature=1.0, max_new_tokens=3, max_prompt_tokens=12, prompts=2, samples=2)
    sampler.refresh(policy)
    assert policy.describe()["fused_by"] == "triton" and "paged cache" in sampler.describe()["sampler"]


if __name__ == "__main__":
    if sys.argv[1] == "compile":
        compile_all()
    elif sys.argv[1] == "interpret":
        check("cpu", getattr(torch, sys.argv[2]))
    else:
        whole_model(sys.argv[2])
