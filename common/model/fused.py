"""Swaps fused RMSNorm, SwiGLU and RoPE into a transformers model, wherever a module's maths matches.

A match is decided by behaviour: each kind of module is run on random numbers beside the plain twin. So a new family
that copies Llama's norm gets the kernel, and one that changes it keeps its own code. Where the kernels have them, a
norm also takes in the residual sum before it, or the rotation after it.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from common.kernels import twins
from common.private import of_torch

Forward = Callable[..., Any]


class _Norm(NamedTuple):
    module: Any
    eps: float
    offset: float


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


class _AddNorm(torch.autograd.Function):
    """With nothing to add, it still hands x on, so that the backward pass joins x's two gradients in the kernel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, added: Tensor | None, weight: Tensor, norm: _Norm, ops: ModuleType) -> Any:
        if added is None:
            (y, rstd), total = ops.rms_norm_forward(x, weight, *norm[1:]), x
        else:
            y, rstd, total = ops.add_norm_forward(x, added, weight, *norm[1:])
        ctx.save_for_backward(total, weight, rstd)
        ctx.offset, ctx.ops = norm.offset, ops
        return y, total

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dtotal: Tensor) -> tuple[Tensor | None, ...]:
        dx, dweight = ctx.ops.add_norm_backward(dy, dtotal, *ctx.saved_tensors, ctx.offset)
        return dx, dx if ctx.needs_input_grad[1] else None, dweight, None, None


class _NormRoPE(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor, norm: _Norm, ops: ModuleType) -> Tensor:
        y, rstd = ops.norm_rope_forward(x, cos, sin, weight, *norm[1:])
        ctx.save_for_backward(x, cos, sin, weight, rstd)
        ctx.offset, ctx.ops = norm.offset, ops
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx, dweight = ctx.ops.norm_rope_backward(dy, *ctx.saved_tensors, ctx.offset)
        return dx, None, None, dweight, None, None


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


def _rope(x: Tensor, cos: Tensor, sin: Tensor, norm: _Norm | None, ops: ModuleType) -> Tensor:
    if norm:
        return _NormRoPE.apply(x, cos, sin, norm.module.weight, norm, ops)
    return _RoPE.apply(x, cos, sin, ops) if torch.is_grad_enabled() else ops.rope(x, cos, sin, False)


def _rms_norm(norm: _Norm, ops: ModuleType, x: Tensor) -> Tensor:
    inputs = x.reshape(-1, x.shape[-1]), norm.module.weight, norm.eps, norm.offset
    y = _RMSNorm.apply(*inputs, ops) if torch.is_grad_enabled() else ops.rms_norm_forward(*inputs)[0]
    return y.view(x.shape)


def _block(block: Any, norms: list[_Norm], ops: ModuleType, hidden_states: Tensor, *rest: Any, **named: Any) -> Tensor:
    """Llama's layer. Its second sum ends the unit that FSDP gathers, so that one stays apart."""
    if rest:
        return type(block).forward(block, hidden_states, *rest, **named)
    shape, (first, second) = hidden_states.shape, norms
    y, x = _AddNorm.apply(hidden_states.flatten(0, -2), None, first.module.weight, first, ops)
    attended = block.self_attn(hidden_states=y.view(shape), **named)[0]
    y, x = _AddNorm.apply(x, attended.flatten(0, -2), second.module.weight, second, ops)
    fed = block.mlp(y.view(shape))
    return x.view(shape) + (fed[0] if isinstance(fed, tuple) else fed)


def _gated_mlp(module: Any, ops: ModuleType, x: Tensor) -> Tensor:
    if hasattr(module, "gate_up_proj"):
        gate, up = module.gate_up_proj(x).chunk(2, -1)
    else:
        gate, up = module.gate_proj(x), module.up_proj(x)
    return module.down_proj(_SwiGLU.apply(gate, up, ops) if torch.is_grad_enabled() else ops.swiglu_forward(gate, up))


def _rotate(
    own: Forward, repeats: int, norms: list[_Norm], ops: ModuleType, q: Tensor, k: Tensor, *rest: Any, **named: Any
) -> Any:
    """Stands in for `apply_rotary_pos_emb`. Most families list each angle twice (`repeats`); gpt-oss lists it once.

    `norms` are those of q and k, if their modules have left the work to this.
    """
    if named or len(rest) != 2 or len(q) != 1 or rest[0].dim() != 3:
        q, k = (_rms_norm(norm, ops, x) for norm, x in zip(norms, (q, k), strict=True)) if norms else (q, k)
        return own(q, k, *rest, **named)
    cos, sin = (angles[0, :, : angles.shape[-1] // repeats] for angles in rest)
    pairs = zip((q, k), norms or (None, None), strict=True)
    return tuple(_rope(x.squeeze(0).transpose(0, 1), cos, sin, norm, ops).transpose(0, 1)[None] for x, norm in pairs)


def install(module: nn.Module, forward: Forward) -> None:
    """`switchable` or `recomputed`. As methods of one function, they let torch.compile use one graph for all layers."""
    bare = inspect.unwrap(type(module).forward)  # it cannot trace all of transformers' decorators
    vars(module).update(forward=MethodType(forward, module), bare_forward=MethodType(bare, module), fused_forward=None)


def switchable(module: Any, *given: Any, **named: Any) -> Any:
    """A forward for any module, which `module.fused_forward` overrides. torch.compile fuses the module's own itself."""
    if torch.compiler.is_compiling():
        return module.bare_forward(*given, **named)
    if module.fused_forward is None:
        return type(module).forward(module, *given, **named)
    return module.fused_forward(*given, **named)


def recomputed(block: Any, *given: Any, **named: Any) -> Any:
    """`switchable`, with activation checkpointing."""
    return checkpoint(lambda: switchable(block, *given, **named), use_reentrant=False, preserve_rng_state=False)


def find_fused(model: nn.Module, ops: ModuleType) -> dict[nn.Module, tuple[str, Forward]]:
    """For each module that matches a kernel: the kernel's name, and the forward that uses it."""
    norms = {module: norm for module in model.modules() if (norm := _as_norm(module))}
    found: dict[nn.Module, tuple[str, Forward]]
    found = {module: ("rms_norm", functools.partial(_rms_norm, norm, ops)) for module, norm in norms.items()}
    joins = hasattr(ops, "add_norm_forward")

    def norms_of(module: nn.Module, *names: str) -> list[_Norm]:
        children = [of_torch.children(module).get(name) for name in names]
        return [norms[child] for child in children if child] if joins and norms.keys() >= set(children) else []

    for module in model.modules():
        if hasattr(module, "down_proj") and isinstance(module.down_proj, nn.Module):
            if _is_swiglu(module):
                found[module] = "swiglu", functools.partial(_gated_mlp, module, ops)
        elif pair := norms_of(module, "input_layernorm", "post_attention_layernorm"):
            if _is_plain_block(module, pair):
                found[module] = "add_norm", functools.partial(_block, module, pair, ops)
        elif rotation := _rotation(type(module).forward):
            if (pair := norms_of(module, "q_norm", "k_norm")) and not _rotates_what_it_norms(module, pair):
                pair = []
            found[module] = "rope", _rotating_by(module, functools.partial(_rotate, *rotation, pair, ops))
            found |= {norm.module: ("norm_rope", lambda x: x) for norm in pair}
    return found


@contextmanager
def _standing_in(module: Any, stand_ins: dict[str, Forward]) -> Iterator[None]:
    """For some of its children."""
    children = dict(of_torch.children(module))
    of_torch.children(module).update(stand_ins)
    try:
        yield
    finally:
        of_torch.children(module).update(children)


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


def _as_norm(module: Any) -> _Norm | None:
    """The offset is 0 for x * weight, and 1 for Gemma's x * (1 + weight)."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(eps, float) or "RMSNorm" not in type(module).__name__ or not _takes_one_input(module):
        return None
    if [(name, parameter.dim()) for name, parameter in module.named_parameters()] != [("weight", 1)]:
        return None
    weight = _random(len(module.weight))
    x = _random(2, len(weight)) * torch.tensor([[1.0], [eps**0.5]])  # the small row shows where eps goes
    theirs = functools.cache(lambda: functional_call(module, {"weight": weight}, x))
    for offset in (0.0, 1.0):
        if _agree(theirs, lambda o=offset: twins.rms_norm_forward(x, weight, eps, o)[0]):  # type: ignore[misc]
            return _Norm(module, eps, offset)
    return None


def _is_swiglu(module: Any) -> bool:
    """Runs the module with small stand-ins for its projections. Inputs are large, to show any clamp."""
    names = [
        name for name in ("gate_proj", "up_proj", "gate_up_proj", "down_proj") if name in of_torch.children(module)
    ]
    if any(name.split(".")[0] not in names for name, _ in module.named_parameters()) or not _takes_one_input(module):
        return False
    x = _random(3, 1, 8) * torch.tensor([0.5, 5.0, 200.0])[:, None, None]
    matrices = {name: _random(8 + n, 16 if name == "gate_up_proj" else 8)[:8] for n, name in enumerate(names)}
    with _standing_in(module, {name: matrix.__rmatmul__ for name, matrix in matrices.items()}):
        return _agree(lambda: module.forward(x), lambda: _gated_mlp(module, twins, x))


def _is_plain_block(block: Any, norms: list[_Norm]) -> bool:
    """Runs it with stand-ins for its four children. Some expect the router's scores from `mlp` too."""
    small = [norm._replace(module=SimpleNamespace(weight=_random(8 + n)[:8])) for n, norm in enumerate(norms)]
    stand_ins: dict[str, Forward] = {
        "input_layernorm": functools.partial(_rms_norm, small[0], twins),
        "self_attn": lambda hidden_states, **named: (hidden_states.sin() * named["position_embeddings"], None),
        "post_attention_layernorm": functools.partial(_rms_norm, small[1], twins),
    }
    if {name.split(".")[0] for name, _ in block.named_parameters()} != {*stand_ins, "mlp"}:
        return False
    x, named = _random(1, 3, 8), {"position_embeddings": _random(3, 8), "attention_mask": None}
    for mlp in (torch.cos, lambda y: (y.cos(), None)):
        with _standing_in(block, stand_ins | {"mlp": mlp}):
            if _agree(lambda: type(block).forward(block, x, **named), lambda: _block(block, small, twins, x, **named)):
                return True
    return False


def _rotates_what_it_norms(module: Any, norms: list[_Norm]) -> bool:
    """Whether each head of q and k goes from its norm to the rotation unchanged. The forward is run just that far."""
    normed: dict[int, Tensor] = {}
    rotated: list[Tensor] = []

    def norm(number: int, x: Tensor) -> Tensor:
        normed[number] = _random(*x.shape) + number
        return normed[number].clone()

    def rotate(q: Tensor, k: Tensor, *_: Any) -> None:
        rotated.extend((q, k))

    def heads(x: Tensor) -> Tensor:
        return x.flatten(0, -2).unique(dim=0)  # in an order that no transposing changes

    widths = {name: child.out_features for name, child in module.named_children() if hasattr(child, "out_features")}
    stand_ins: dict[str, Forward] = {name: lambda x, n=n: torch.zeros(1, 2, n) for name, n in widths.items()}
    stand_ins |= {"q_norm": functools.partial(norm, 0), "k_norm": functools.partial(norm, 1)}
    with _standing_in(module, stand_ins), suppress(Exception):
        _rotating_by(module, rotate)(torch.zeros(1, 2, 8), position_embeddings=(None, None), attention_mask=None)
    return _agree(lambda: list(map(heads, rotated)), lambda: [heads(normed[number]) for number in range(len(norms))])


@functools.cache
def _rotation(method: Forward) -> tuple[Forward, int] | None:
    """For an attention class's forward: its own rotation and that one's `repeats`, if ours can stand in."""
    forward = inspect.unwrap(method)
    if "apply_rotary_pos_emb" not in getattr(getattr(forward, "__code__", None), "co_names", ()):
        return None
    own = forward.__globals__["apply_rotary_pos_emb"]
    q, k, angles = _random(1, 4, 3, 8), _random(1, 2, 3, 8), _random(1, 3, 4)
    for repeats in (2, 1):
        inputs = q, k, angles.cos().repeat(1, 1, repeats), angles.sin().repeat(1, 1, repeats)
        if _agree(functools.partial(own, *inputs), functools.partial(_rotate, own, repeats, [], twins, *inputs)):
            return own, repeats
    return None


def _rotating_by(module: nn.Module, rotate: Forward) -> Forward:
    """A copy of the module's forward that calls `rotate` instead of its own rotation. Nothing global changes."""
    forward = inspect.unwrap(type(module).forward)
    names = forward.__globals__ | {"apply_rotary_pos_emb": rotate}
    copy = FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return MethodType(copy, module)
