"""Swaps fused RMSNorm, SwiGLU and RoPE into a transformers model, wherever a module's maths matches.

A match is decided by behaviour: each kind of module is run on random numbers beside the plain twin. So a new family
that copies Llama's norm gets the kernel, and one that changes it keeps its own code.
"""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from common.kernels import twins

Forward = Callable[..., Any]


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float, ops: ModuleType) -> Tensor:
        y, rstd = ops.rms_norm_forward(x, weight, eps, offset)
        ctx.save_for_backward(x, weight, rstd)
        ctx.offset, ctx.ops = offset, ops
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.ops.rms_norm_backward(dy, *ctx.saved_tensors, ctx.offset), None, None, None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, ops: ModuleType) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.ops = ops
        return ops.swiglu_forward(gate, up)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.ops.swiglu_backward(dy, *ctx.saved_tensors), None


class _RoPE(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, ops: ModuleType) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.ops = ops
        return ops.rope(x, cos, sin, False)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.ops.rope(dy, *ctx.saved_tensors, True), None, None, None


# Without gradients the kernels are called directly: in a decoding step, `apply` would cost more than they do.


def _rope(x: Tensor, cos: Tensor, sin: Tensor, ops: ModuleType) -> Tensor:
    return _RoPE.apply(x, cos, sin, ops) if torch.is_grad_enabled() else ops.rope(x, cos, sin, False)


def _rms_norm(module: Any, eps: float, offset: float, ops: ModuleType, x: Tensor) -> Tensor:
    inputs = x.reshape(-1, x.shape[-1]), module.weight, eps, offset
    y = _RMSNorm.apply(*inputs, ops) if torch.is_grad_enabled() else ops.rms_norm_forward(*inputs)[0]
    return y.view(x.shape)


def _gated_mlp(module: Any, ops: ModuleType, x: Tensor) -> Tensor:
    if hasattr(module, "gate_up_proj"):
        gate, up = module.gate_up_proj(x).chunk(2, -1)
    else:
        gate, up = module.gate_proj(x), module.up_proj(x)
    return module.down_proj(_SwiGLU.apply(gate, up, ops) if torch.is_grad_enabled() else ops.swiglu_forward(gate, up))


def _rotate(own: Forward, repeats: int, ops: ModuleType, q: Tensor, k: Tensor, *rest: Any, **named: Any) -> Any:
    """Stands in for `apply_rotary_pos_emb`. Most families list each angle twice (`repeats`); gpt-oss lists it once."""
    if named or len(rest) != 2 or len(q) != 1 or rest[0].dim() != 3:
        return own(q, k, *rest, **named)
    cos, sin = (angles[0, :, : angles.shape[-1] // repeats] for angles in rest)
    return tuple(_rope(x.squeeze(0).transpose(0, 1), cos, sin, ops).transpose(0, 1)[None] for x in (q, k))


def find_fused(model: nn.Module, ops: ModuleType) -> dict[nn.Module, tuple[str, Forward]]:
    """For each module that matches a kernel: the kernel's name, and the forward that uses it."""
    found: dict[nn.Module, tuple[str, Forward]] = {}
    for module in model.modules():
        eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
        if isinstance(eps, float) and "RMSNorm" in type(module).__name__:
            if (offset := _norm_offset(module, eps)) is not None:
                found[module] = "rms_norm", functools.partial(_rms_norm, module, eps, offset, ops)
        elif hasattr(module, "down_proj") and isinstance(module.down_proj, nn.Module):
            if _is_swiglu(module):
                found[module] = "swiglu", functools.partial(_gated_mlp, module, ops)
        elif forward := _with_fused_rope(type(module).forward, ops):
            found[module] = "rope", MethodType(forward, module)
    return found


def _agree(first: Callable[[], Any], second: Callable[[], Any]) -> bool:
    try:
        torch.testing.assert_close(first(), second(), rtol=1e-4, atol=1e-3)
    except Exception:  # whatever cannot even be called as the twin is has other maths
        return False
    return True


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _takes_one_input(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def _norm_offset(module: Any, eps: float) -> float | None:
    """0 for x * weight, 1 for Gemma's x * (1 + weight), None for anything else."""
    if [name for name, _ in module.named_parameters()] != ["weight"] or not _takes_one_input(module):
        return None
    weight = _random(module.weight.shape[-1])
    x = _random(2, len(weight)) * torch.tensor([[1.0], [eps**0.5]])  # the small row shows where eps goes
    theirs = functools.cache(lambda: functional_call(module, {"weight": weight}, x))
    for offset in (0.0, 1.0):
        if module.weight.dim() == 1 and _agree(theirs, lambda o=offset: twins.rms_norm_forward(x, weight, eps, o)[0]):  # type: ignore[misc]
            return offset
    return None


def _is_swiglu(module: Any) -> bool:
    """Runs the module with small stand-ins for its projections. Inputs are large, to show any clamp."""
    children = dict(module.named_children())
    names = [name for name in ("gate_proj", "up_proj", "gate_up_proj", "down_proj") if name in children]
    if any(name.split(".")[0] not in names for name, _ in module.named_parameters()) or not _takes_one_input(module):
        return False
    x = _random(3, 1, 8) * torch.tensor([0.5, 5.0, 200.0])[:, None, None]
    try:
        for number, name in enumerate(names):
            matrix = _random(8 + number, 16 if name == "gate_up_proj" else 8)[:8]
            module._modules[name] = lambda x, matrix=matrix: x @ matrix
        return _agree(lambda: module.forward(x), lambda: _gated_mlp(module, twins, x))
    finally:
        module._modules.update(children)


@functools.cache
def _with_fused_rope(method: Forward, ops: ModuleType) -> Forward | None:
    """A copy of an attention class's forward that calls our rotation instead of its own. Nothing global changes."""
    forward = inspect.unwrap(method)
    if "apply_rotary_pos_emb" not in getattr(getattr(forward, "__code__", None), "co_names", ()):
        return None
    own = forward.__globals__["apply_rotary_pos_emb"]
    q, k, angles = _random(1, 4, 3, 8), _random(1, 2, 3, 8), _random(1, 3, 4)
    for repeats in (2, 1):
        inputs = q, k, angles.cos().repeat(1, 1, repeats), angles.sin().repeat(1, 1, repeats)
        if _agree(functools.partial(own, *inputs), functools.partial(_rotate, own, repeats, twins, *inputs)):
            names = forward.__globals__ | {"apply_rotary_pos_emb": functools.partial(_rotate, own, repeats, ops)}
            copy = FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, forward.__closure__)
            copy.__kwdefaults__ = forward.__kwdefaults__
            return copy
    return None
