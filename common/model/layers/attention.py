"""Attention over a pack, registered with transformers. Each response sees its prompt and, causally, itself."""

import itertools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from common.kernels import delta
from common.kernels.flash import Kernel, Options
from common.model.layers.deltanet import Inputs, Tree
from common.model.packs.paths import KernelCall, Paths

NAME = "plaintune"
FP32_EAGER = "fp32_eager"

Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, Options, Tensor | None], Tensor]
"""(layer, q (T, H, D), k, v (T, Hkv, D), options, sinks (H,)) -> (T, H, D). A forward pass brings one as `attend=`.
For linear attention, an `Attend` also has the method `recur`: see deltanet.py."""


# What transformers calls


def register() -> None:
    """Makes `NAME` and `FP32_EAGER` attention implementations that transformers knows."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, _packed_attention)
    AttentionInterface.register(FP32_EAGER, _fp32_eager_attention)
    AttentionMaskInterface.register(FP32_EAGER, AttentionMaskInterface()["eager"])


def _fp32_eager_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """The family's eager attention, in fp32. Large q and k biases give scores in the hundreds, too much for bf16."""
    eager_attention = sys.modules[type(module).__module__].eager_attention_forward
    out = eager_attention(module, query.float(), key.float(), value.float(), *args, **kwargs)[0]
    return out.to(value.dtype), None


def _packed_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """Passes transformers' (1, H, T, D) tensors to the `attend` of this forward pass."""
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    options = Options(scale, kwargs.get("sliding_window"), kwargs.get("softcap"))
    q, k, v = (tensor.squeeze(0).transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    attend = kwargs["attend"]
    sinks = kwargs.get("s_aux")  # transformers' name for the attention sinks
    if not torch.compiler.is_compiling():
        out = attend(module, q, k, v, options, sinks)
    elif isinstance(attend, PackAttention):
        out, _ = _attention_operator(q.contiguous(), k.contiguous(), v.contiguous(), sinks, attend.handle, *options)
    else:
        out = _call_outside_the_graph(attend, module, q, k, v, options, sinks)
    return out[None], None


@torch.compiler.disable
def _call_outside_the_graph(function: Callable[..., Tensor], *args: Any) -> Tensor:
    return function(*args)


# Attention over one pack


class PackAttention:
    """The `Attend` of one pack. For the self-check, it records each layer's window and the kernels that were used."""

    def __init__(self, pack: Paths, kernels: list[Kernel], scan: delta.Scan = delta.plain) -> None:
        self._pack = pack
        self._kernels = kernels
        self._scan = scan
        self._tree: Tree | None = None
        self.windows: dict[nn.Module, int | None] = {}
        self.used: set[str] = set()
        self.handle = _new_handle(pack, kernels)
        """The handle stands for this pack in a compiled graph, so that one graph serves all packs."""

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options, sinks: Tensor | None
    ) -> Tensor:
        kernel = _kernel_for(self._kernels, q, v, options)
        self.windows[layer] = options.window
        self.used.add(kernel.name)
        call = _Call(self._pack, options, kernel)
        return _Attention.apply(q.contiguous(), k.contiguous(), v.contiguous(), sinks, call)

    @torch.compiler.disable
    def recur(self, layer: nn.Module, inputs: Inputs) -> Tensor:
        """Runs one layer's linear attention over the pack, and returns (T, H, Dv)."""
        assert self._pack.branches
        if self._tree is None:
            self._tree = Tree(self._pack.branches, len(inputs.g), inputs.g.device)
        self.used.add(f"{self._scan.__name__} delta rule")
        return self._tree.recur(inputs, self._scan)


class _Call(NamedTuple):
    """The inputs of one layer's attention that get no gradient."""

    pack: Paths
    options: Options
    kernel: Kernel


def _kernel_for(kernels: list[Kernel], q: Tensor, v: Tensor, options: Options) -> Kernel:
    """Returns the first of the `kernels` that supports these inputs."""
    return next(kernel for kernel in kernels if kernel.serves(q, v, options))


def _gather_keys(k: Tensor, v: Tensor, part: KernelCall) -> tuple[Tensor, Tensor]:
    """Returns the keys and values along each span's path. The backward pass gathers them again, to save memory."""
    if part.key_index is None:
        return k, v
    return k.index_select(0, part.key_index), v.index_select(0, part.key_index)


def _joined(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)  # `cat` would copy even a single part


def _kernel_forward(q: Tensor, k: Tensor, v: Tensor, call: _Call) -> tuple[Tensor, Tensor]:
    pack, options, kernel = call
    results = [kernel.forward(q[part.queries], *_gather_keys(k, v, part), part.spans, options) for part in pack.calls]
    outs, lses = zip(*results, strict=True)
    return _joined(outs), _joined(lses, dim=1)


def _kernel_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: _Call
) -> tuple[Tensor, Tensor, Tensor]:
    pack, options, kernel = call

    def backward(part: KernelCall) -> tuple[Tensor, Tensor, Tensor]:
        rows = part.queries
        keys, values = _gather_keys(k, v, part)
        part_lse = lse[:, rows].contiguous()
        return kernel.backward(dout[rows], q[rows], keys, values, out[rows], part_lse, part.spans, options)

    if pack.calls[0].key_index is None:  # then it is the only call
        return backward(pack.calls[0])
    # The gradients of all copies of a token's key or value are summed in fp32.
    dk = torch.zeros_like(k, dtype=torch.float32)
    dv = torch.zeros_like(v, dtype=torch.float32)

    def add_to_dk_and_dv(part: KernelCall) -> Tensor:
        """Returns the part's dq. The gradients of its copies are freed on return."""
        assert part.key_index is not None
        dq, dk_of_copies, dv_of_copies = backward(part)
        dk.index_add_(0, part.key_index, dk_of_copies.float())
        dv.index_add_(0, part.key_index, dv_of_copies.float())
        return dq

    return _joined([add_to_dk_and_dv(part) for part in pack.calls]), dk, dv


def _attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, call: _Call) -> tuple[Tensor, Tensor]:
    """Returns the output (T, H, D) and the log-sum-exp (H, T).

    A sink is one more logit in each softmax, with no value. Kernels give no gradient for their log-sum-exp, so the
    sink is merged in here, and the kernel's backward is handed the merged output and log-sum-exp, which is exact.
    """
    out, lse = _kernel_forward(q, k, v, call)
    if sinks is None:
        return out, lse
    merged_lse = torch.logaddexp(lse, sinks.float()[:, None])
    # exp(lse - merged_lse) is the share of the attention that the sink leaves to the real keys.
    return out.mul_((lse - merged_lse).exp().T[..., None]), merged_lse


def _gradients(dout: Tensor, saved: Sequence[Any], call: _Call) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Returns the gradients of q, k, v and any sinks. `saved` has those four and then the results of `_attend`."""
    q, k, v, sinks, out, lse = saved
    dout = dout.contiguous()
    dq, dk, dv = _kernel_backward(dout, q, k, v, out, lse, call)
    dk, dv = dk.to(k.dtype), dv.to(v.dtype)
    if sinks is None:
        return dq, dk, dv, None
    sink_share = (sinks.float()[:, None] - lse).exp()  # (H, T): the attention that went to the sink
    # A sink only scales the output down: d out / d sink = -sink_share * out. The sums are over D, and then T.
    dsinks = -(sink_share * (dout.float() * out).sum(-1).T).sum(-1).to(sinks.dtype)
    return dq, dk, dv, dsinks


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, call: _Call) -> Tensor:
        out, lse = _attend(q, k, v, sinks, call)
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.call = call
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        dq, dk, dv, dsinks = _gradients(dout, ctx.saved_tensors, ctx.call)
        return dq, dk, dv, dsinks, None


# Attention as a custom operator, which torch.compile takes whole. An operator is passed only tensors and numbers, so a
# tensor, the handle, stands for the pack and its kernels.

_by_handle: dict[int, tuple[Paths, list[Kernel]]] = {}
_handle_numbers = itertools.count()


def _new_handle(pack: Paths, kernels: list[Kernel]) -> Tensor:
    """Returns a tensor that stands for the arguments for as long as its storage lives."""
    number = next(_handle_numbers)
    handle = torch.tensor([number])
    _by_handle[number] = pack, kernels
    weakref.finalize(handle.untyped_storage(), _by_handle.pop, number)
    return handle


def _call_from_handle(handle: Tensor, q: Tensor, v: Tensor, options: Options) -> _Call:
    pack, kernels = _by_handle[int(handle)]
    return _Call(pack, options, _kernel_for(kernels, q, v, options))


@torch.library.custom_op("plaintune::attention", mutates_args=())
def _attention_operator(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    handle: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    call = _call_from_handle(handle, q, v, Options(scale, window, softcap))
    out, lse = _attend(q, k, v, sinks, call)
    return out.contiguous(), lse.contiguous()


@torch.library.custom_op("plaintune::attention_backward", mutates_args=())
def _gradients_operator(
    dout: Tensor, saved: list[Tensor | None], handle: Tensor, scale: float, window: int | None, softcap: float | None
) -> list[Tensor]:
    """An operator cannot return None, so without sinks the list has only three gradients."""
    q, _, v, *_ = saved
    assert q is not None and v is not None
    call = _call_from_handle(handle, q, v, Options(scale, window, softcap))
    return [gradient.contiguous() for gradient in _gradients(dout, saved, call) if gradient is not None]


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, sinks, handle, *options = inputs
    ctx.save_for_backward(handle, q, k, v, sinks, *output)
    ctx.options = options


def _operator_backward(ctx: Any, dout: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    handle, q, k, v, sinks, out, lse = ctx.saved_tensors
    gradients = _gradients_operator(dout, [q, k, v, sinks, out, lse], handle, *ctx.options)
    dq, dk, dv = gradients[:3]
    dsinks = None if sinks is None else gradients[3]
    return dq, dk, dv, dsinks, None, None, None, None  # the handle and the three options get no gradient


def _empty_outputs(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens, heads = q.shape[:2]
    return q.new_empty(tokens, heads, v.shape[2]), q.new_empty(heads, tokens, dtype=torch.float32)


def _empty_gradients(dout: Tensor, saved: list[Tensor | None], *_: Any) -> list[Tensor]:
    q, k, v, sinks = saved[:4]
    return [tensor.new_empty(tensor.shape) for tensor in (q, k, v, sinks) if tensor is not None]


_attention_operator.register_autograd(_operator_backward, setup_context=_save_for_backward)
_attention_operator.register_fake(_empty_outputs)
_gradients_operator.register_fake(_empty_gradients)
