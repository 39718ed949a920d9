"""The doctor's calls of every kernel. As a program: `interpret` checks the Triton ones, `compile` builds them.

Each needs a process of its own, because Triton reads TRITON_INTERPRET when a kernel is defined.
"""

import importlib
import sys

import torch

from sweeps.doctor.kernels import cases, operation


def check(device, dtype, module="gpu"):
    tested = importlib.import_module(f"common.kernels.{module}")
    own = {name for name, value in vars(tested).items() if getattr(value, "__module__", "") == tested.__name__}
    for name in {name for name in own if name[0] != "_"} - {"thin_linear"}:
        operation(tested, name, device, dtype)  # which raises if the doctor has no case for it, too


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
        constants = {name: value for name, value in given.items() if name.isupper() or value is None}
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
        "_tanh",
        "_rotation_factors",
        "_tempered",
        "_logsumexp",
        "_divergence_terms",
    }


def whole_model(folder):
    """The Triton kernels inside a real model, through the self-check and the sampler's check."""
    from common.hub import ModelSource
    from common.kernels import gpu
    from common.model import Model
    from common.model.selfcheck import self_check
    from common.model.weights.load import load_weights
    from common.rollouts.sampling.builtin.sampler import Sampler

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
    else:
        check("cpu", torch.float32)
        check("cpu", torch.bfloat16)
        whole_model(sys.argv[2])
