"""Swaps fused RMSNorm, SwiGLU and RoPE into a transformers model, wherever a module's maths matches.

A match is decided by behaviour: each kind of module is run on random numbers beside the reference kernel. So a new
family that copies Llama's norm gets the kernel, and one that changes it keeps its code. Where the kernels offer it, a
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

from common.kernels import reference
from common.private import of_torch

Forward = Callable[..., Any]


class _Norm(NamedTuple):
    """A module that computes x / rms(x) * (weight + offset)."""

    module: Any
    eps: float
    offset: float  # 0 in most families, and 1 in Gemma


class _Rotation(NamedTuple):
    """A family's `apply_rotary_pos_emb`, which our kernel matches."""

    original: Forward
    repeats: int  # how often cos and sin list each angle: twice in most families, and once in gpt-oss


# Installing and switching forwards


def install(module: Any, forward: Forward) -> None:
    """Makes `forward`, which is `switchable` or `recomputed`, the module's forward.

    All modules get methods of the same function, which lets torch.compile use one graph for all layers.
    """
    bare_forward = inspect.unwrap(type(module).forward)  # torch.compile cannot trace all of transformers' decorators
    module.forward = MethodType(forward, module)
    module.bare_forward = MethodType(bare_forward, module)
    module.fused_forward = None


def switchable(module: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs `module.fused_forward` if it is set. torch.compile gets the original forward, which it fuses itself."""
    if torch.compiler.is_compiling():
        return module.bare_forward(*args, **kwargs)
    if module.fused_forward is None:
        return type(module).forward(module, *args, **kwargs)
    return module.fused_forward(*args, **kwargs)


def recomputed(block: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs `switchable` with activation checkpointing."""
    return checkpoint(lambda: switchable(block, *args, **kwargs), use_reentrant=False, preserve_rng_state=False)


def find_fused(model: nn.Module, ops: ModuleType) -> dict[nn.Module, tuple[str, Forward]]:
    """Maps each module that matches a kernel of `ops` to the kernel's name and the forward that uses it."""
    norms: dict[nn.Module, _Norm] = {}
    found: dict[nn.Module, tuple[str, Forward]] = {}
    for module in model.modules():
        if norm := _match_norm(module):
            norms[module] = norm
            found[module] = "rms_norm", functools.partial(_rms_norm, norm, ops)

    # Only some `ops` can fuse a norm with a residual sum or a rotation, and those have kernels for both.
    fusable_norms = norms if hasattr(ops, "add_norm_forward") else {}
    for module in model.modules():
        if isinstance(getattr(module, "down_proj", None), nn.Module):  # an MLP
            if _is_swiglu(module):
                found[module] = "swiglu", functools.partial(_gated_mlp, module, ops)
        elif block_norms := _child_norms(module, fusable_norms, "input_layernorm", "post_attention_layernorm"):
            if _is_llama_block(module, block_norms):
                found[module] = "add_norm", functools.partial(_llama_block, module, block_norms, ops)
        elif rotation := _match_rotation(type(module).forward):
            qk_norms = _child_norms(module, fusable_norms, "q_norm", "k_norm")
            found |= _fuse_attention(module, rotation, qk_norms, ops)
    return found


def _child_norms(module: nn.Module, norms: dict[nn.Module, _Norm], *names: str) -> list[_Norm]:
    """Returns the children of these names if all of them are in `norms`, and otherwise an empty list."""
    children: list[Any] = [of_torch.children(module).get(name) for name in names]
    if not all(child in norms for child in children):
        return []
    return [norms[child] for child in children]


def _fuse_attention(
    module: nn.Module, rotation: _Rotation, qk_norms: list[_Norm], ops: ModuleType
) -> dict[nn.Module, tuple[str, Forward]]:
    """Returns the forwards of an attention module, and of its norms of q and k if they can be fused into RoPE."""
    if qk_norms and not _rotates_right_after_norms(module, qk_norms):
        qk_norms = []
    rotate = functools.partial(_apply_rotary_pos_emb, rotation, qk_norms, ops)
    forwards: dict[nn.Module, tuple[str, Forward]] = {module: ("rope", _forward_with_rotation(module, rotate))}
    for norm in qk_norms:
        forwards[norm.module] = "norm_rope", lambda x: x  # the rotation does this norm's work
    return forwards


def _forward_with_rotation(module: nn.Module, rotate: Forward) -> Forward:
    """Returns a copy of the module's forward that calls `rotate` as `apply_rotary_pos_emb`. Nothing global changes."""
    forward = inspect.unwrap(type(module).forward)
    namespace = forward.__globals__ | {"apply_rotary_pos_emb": rotate}
    copy = FunctionType(forward.__code__, namespace, forward.__name__, forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return MethodType(copy, module)


# The fused forwards. Without gradients, a lone norm, SwiGLU or RoPE calls its kernel directly, because in a decoding
# step autograd's `apply` would cost more than the kernel does.


def _rms_norm(norm: _Norm, ops: ModuleType, x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    if torch.is_grad_enabled():
        y = _RMSNorm.apply(rows, norm.module.weight, norm.eps, norm.offset, ops)
    else:
        y, _ = ops.rms_norm_forward(rows, norm.module.weight, norm.eps, norm.offset)
    return y.view(x.shape)


def _gated_mlp(module: Any, ops: ModuleType, x: Tensor) -> Tensor:
    if hasattr(module, "gate_up_proj"):
        gate, up = module.gate_up_proj(x).chunk(2, -1)
    else:
        gate, up = module.gate_proj(x), module.up_proj(x)
    activated = _SwiGLU.apply(gate, up, ops) if torch.is_grad_enabled() else ops.swiglu_forward(gate, up)
    return module.down_proj(activated)


def _llama_block(
    block: Any, norms: list[_Norm], ops: ModuleType, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Llama's decoder layer. The second residual sum is not fused, because it ends the unit that FSDP gathers."""
    if args:  # the code below passes only keyword arguments to the attention, so this call needs the original
        return type(block).forward(block, hidden_states, *args, **kwargs)
    shape = hidden_states.shape
    input_norm, mlp_norm = norms
    normed, residual = _AddNorm.apply(hidden_states.flatten(0, -2), None, input_norm.module.weight, input_norm, ops)
    attended = block.self_attn(hidden_states=normed.view(shape), **kwargs)[0]
    normed, residual = _AddNorm.apply(residual, attended.flatten(0, -2), mlp_norm.module.weight, mlp_norm, ops)
    mlp_out = block.mlp(normed.view(shape))
    if isinstance(mlp_out, tuple):  # some mixtures of experts also return the router's scores
        mlp_out = mlp_out[0]
    return residual.view(shape) + mlp_out


def _apply_rotary_pos_emb(
    rotation: _Rotation, qk_norms: list[_Norm], ops: ModuleType, q: Tensor, k: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Replaces transformers' function of this name. `qk_norms`, if there are any, are applied to q and k first."""
    # The kernel serves a batch of one, when `args` is just cos and sin, each (1, T, angles).
    is_usual_call = not kwargs and len(args) == 2 and len(q) == 1 and args[0].dim() == 3
    if not is_usual_call:
        if qk_norms:
            q, k = _rms_norm(qk_norms[0], ops, q), _rms_norm(qk_norms[1], ops, k)
        return rotation.original(q, k, *args, **kwargs)
    # The kernel takes each angle once, so any repeat is cut off.
    cos, sin = (angles[0, :, : angles.shape[-1] // rotation.repeats] for angles in args)
    q_norm, k_norm = qk_norms or (None, None)
    return _rope(q, cos, sin, q_norm, ops), _rope(k, cos, sin, k_norm, ops)


def _rope(x: Tensor, cos: Tensor, sin: Tensor, norm: _Norm | None, ops: ModuleType) -> Tensor:
    """Rotates x (1, H, T, D), after applying any `norm` to each head."""
    x = x.squeeze(0).transpose(0, 1)
    if norm:
        rotated = _NormRoPE.apply(x, cos, sin, norm.module.weight, norm, ops)
    elif torch.is_grad_enabled():
        rotated = _RoPE.apply(x, cos, sin, ops)
    else:
        rotated = ops.rope(x, cos, sin, False)  # not the inverse rotation
    return rotated.transpose(0, 1)[None]


# The kernels as autograd functions


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float, ops: ModuleType) -> Tensor:
        y, rstd = ops.rms_norm_forward(x, weight, eps, offset)
        ctx.save_for_backward(x, weight, rstd)
        ctx.offset = offset
        ctx.ops = ops
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx, dweight = ctx.ops.rms_norm_backward(dy, *ctx.saved_tensors, ctx.offset)
        return dx, dweight, None, None, None


class _AddNorm(torch.autograd.Function):
    """Returns the norm of x + added, and that sum.

    With nothing to add, the second output is x itself. The backward kernel then sums the gradients that x gets from
    the norm and from the residual path.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, added: Tensor | None, weight: Tensor, norm: _Norm, ops: ModuleType
    ) -> tuple[Tensor, Tensor]:
        if added is None:
            y, rstd = ops.rms_norm_forward(x, weight, norm.eps, norm.offset)
            total = x
        else:
            y, rstd, total = ops.add_norm_forward(x, added, weight, norm.eps, norm.offset)
        ctx.save_for_backward(total, weight, rstd)
        ctx.offset = norm.offset
        ctx.ops = ops
        return y, total

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dtotal: Tensor) -> tuple[Tensor | None, ...]:
        dx, dweight = ctx.ops.add_norm_backward(dy, dtotal, *ctx.saved_tensors, ctx.offset)
        dadded = dx if ctx.needs_input_grad[1] else None
        return dx, dadded, dweight, None, None


class _NormRoPE(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor, norm: _Norm, ops: ModuleType) -> Tensor:
        y, rstd = ops.norm_rope_forward(x, cos, sin, weight, norm.eps, norm.offset)
        ctx.save_for_backward(x, cos, sin, weight, rstd)
        ctx.offset = norm.offset
        ctx.ops = ops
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
        dgate, dup = ctx.ops.swiglu_backward(dy, *ctx.saved_tensors)
        return dgate, dup, None


class _RoPE(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, ops: ModuleType) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.ops = ops
        return ops.rope(x, cos, sin, False)  # not the inverse rotation

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx = ctx.ops.rope(dy, *ctx.saved_tensors, True)  # the inverse rotation
        return dx, None, None, None


# Matching modules to kernels, by running both on small random inputs


def _match_norm(module: Any) -> _Norm | None:
    """Returns the module with its eps and offset, if it is an RMSNorm that the kernel matches."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(eps, float) or "RMSNorm" not in type(module).__name__ or not _takes_one_input(module):
        return None
    if [(name, parameter.dim()) for name, parameter in module.named_parameters()] != [("weight", 1)]:
        return None
    weight = _random(len(module.weight))
    # The second row's mean square is about eps, so the result shows where in the formula eps is added.
    x = _random(2, len(weight)) * torch.tensor([[1.0], [eps**0.5]])

    @functools.cache
    def run_module() -> Tensor:
        return functional_call(module, {"weight": weight}, x)

    def run_kernel(offset: float) -> Tensor:
        return reference.rms_norm_forward(x, weight, eps, offset)[0]

    for offset in (0.0, 1.0):
        if _agree(run_module, functools.partial(run_kernel, offset)):
            return _Norm(module, eps, offset)
    return None


def _is_swiglu(module: Any) -> bool:
    """Whether the module matches `_gated_mlp`, when small random matrices replace its projections."""
    children = of_torch.children(module)
    projections = [name for name in ("gate_proj", "up_proj", "gate_up_proj", "down_proj") if name in children]
    # A parameter outside the projections rules out a match, because `_gated_mlp` would not use it.
    if not _parameter_owners(module) <= set(projections) or not _takes_one_input(module):
        return False
    x = _random(3, 1, 8) * torch.tensor([0.5, 5.0, 200.0])[:, None, None]  # large inputs show any clamp
    stubs: dict[str, Forward] = {}
    for number, name in enumerate(projections):
        outputs = 16 if name == "gate_up_proj" else 8
        matrix = _random(8 + number, outputs)[:8]  # `_random` seeds by shape, so extra rows make each differ
        stubs[name] = matrix.__rmatmul__  # x -> x @ matrix
    with _stubbed_children(module, stubs):
        return _agree(lambda: module.forward(x), lambda: _gated_mlp(module, reference, x))


def _is_llama_block(block: Any, norms: list[_Norm]) -> bool:
    """Whether the block matches `_llama_block`, when stubs replace its four children."""
    if _parameter_owners(block) != {"input_layernorm", "self_attn", "post_attention_layernorm", "mlp"}:
        return False
    # Stand-ins of width 8. `_random` seeds by shape, so the extra entries make the two weights differ.
    small_norms = [
        norm._replace(module=SimpleNamespace(weight=_random(8 + number)[:8])) for number, norm in enumerate(norms)
    ]
    x = _random(1, 3, 8)
    kwargs = {"position_embeddings": _random(3, 8), "attention_mask": None}

    def attention(hidden_states: Tensor, **kwargs: Any) -> tuple[Tensor, None]:
        return hidden_states.sin() * kwargs["position_embeddings"], None

    def mlp_with_router_scores(y: Tensor) -> tuple[Tensor, None]:
        return y.cos(), None

    def matches_with(mlp: Forward) -> bool:
        stubs: dict[str, Forward] = {
            "input_layernorm": functools.partial(_rms_norm, small_norms[0], reference),
            "self_attn": attention,
            "post_attention_layernorm": functools.partial(_rms_norm, small_norms[1], reference),
            "mlp": mlp,
        }
        with _stubbed_children(block, stubs):
            return _agree(
                lambda: type(block).forward(block, x, **kwargs),
                lambda: _llama_block(block, small_norms, reference, x, **kwargs),
            )

    return matches_with(torch.cos) or matches_with(mlp_with_router_scores)


@functools.cache
def _match_rotation(class_forward: Forward) -> _Rotation | None:
    """Returns the rotation that an attention class's forward calls, if there is one and the kernel matches it."""
    forward = inspect.unwrap(class_forward)
    if not hasattr(forward, "__code__") or "apply_rotary_pos_emb" not in forward.__code__.co_names:
        return None
    original = forward.__globals__["apply_rotary_pos_emb"]
    q, k = _random(1, 4, 3, 8), _random(1, 2, 3, 8)
    angles = _random(1, 3, 4)
    for repeats in (2, 1):
        rotation = _Rotation(original, repeats)
        inputs = q, k, angles.cos().repeat(1, 1, repeats), angles.sin().repeat(1, 1, repeats)
        run_kernel = functools.partial(_apply_rotary_pos_emb, rotation, [], reference, *inputs)
        if _agree(functools.partial(original, *inputs), run_kernel):
            return rotation
    return None


def _rotates_right_after_norms(module: Any, qk_norms: list[_Norm]) -> bool:
    """Whether each head of q and k goes from its norm to the rotation unchanged. The forward is run just that far."""
    norm_outputs: dict[int, Tensor] = {}  # 0 is q, and 1 is k
    rotation_inputs: list[Tensor] = []

    def projection(width: int, x: Tensor) -> Tensor:
        return torch.zeros(1, 2, width)

    def norm(number: int, x: Tensor) -> Tensor:
        norm_outputs[number] = _random(*x.shape) + number  # so that q and k differ even if their shapes agree
        return norm_outputs[number].clone()

    def rotate(q: Tensor, k: Tensor, *_: Any) -> None:
        rotation_inputs.extend((q, k))  # the forward then fails to unpack None, and the error is suppressed

    def sorted_heads(x: Tensor) -> Tensor:
        return x.flatten(0, -2).unique(dim=0)  # `unique` sorts, so the result is the same after a transpose

    stubs: dict[str, Forward] = {
        name: functools.partial(projection, child.out_features)
        for name, child in module.named_children()
        if hasattr(child, "out_features")
    }
    stubs["q_norm"] = functools.partial(norm, 0)
    stubs["k_norm"] = functools.partial(norm, 1)
    with _stubbed_children(module, stubs), suppress(Exception):
        forward = _forward_with_rotation(module, rotate)
        forward(torch.zeros(1, 2, 8), position_embeddings=(None, None), attention_mask=None)
    return _agree(
        lambda: [sorted_heads(x) for x in rotation_inputs],
        lambda: [sorted_heads(norm_outputs[number]) for number in range(len(qk_norms))],
    )


@contextmanager
def _stubbed_children(module: Any, stubs: dict[str, Forward]) -> Iterator[None]:
    """Inside the block, `stubs` replace the module's children of the same names."""
    originals = dict(of_torch.children(module))
    of_torch.children(module).update(stubs)
    try:
        yield
    finally:
        of_torch.children(module).update(originals)


def _agree(first: Callable[[], Any], second: Callable[[], Any]) -> bool:
    """Whether both functions run, and give the same result."""
    try:
        torch.testing.assert_close(first(), second(), rtol=1e-4, atol=1e-3)
    except Exception:  # a module that fails on the reference kernel's inputs is no match either
        return False
    return True


def _random(*shape: int) -> Tensor:
    """Returns normal noise whose seed is the sum of the shape."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _takes_one_input(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def _parameter_owners(module: nn.Module) -> set[str]:
    """Returns the names of the module's children that have parameters, and of the module's direct parameters."""
    return {name.split(".")[0] for name, _ in module.named_parameters()}
