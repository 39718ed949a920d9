"""Attention over a pack, registered with transformers. Each response sees its prompt and, causally, itself."""

import itertools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from common.kernels import delta
from common.kernels.flash import Kernel, Options, Spans
from common.model.deltanet import Inputs, Tree

NAME, WIDE_EAGER = "plaintune", "fp32_eager"

Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, Options, Tensor | None], Tensor]
"""(layer, q (T, H, D), k, v (T, Hkv, D), options, sinks (H,)) -> (T, H, D). A forward pass brings one as `attend=`.
For linear attention it also has `recur`: see deltanet.py."""


class Paths(NamedTuple):
    """All that attention needs of a pack."""

    spans: Spans
    key_index: Tensor | None
    branches: dict[int, int] | None = None  # for a `Tree`


def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, _from_transformers)
    AttentionInterface.register(WIDE_EAGER, _wide_eager)
    AttentionMaskInterface.register(WIDE_EAGER, AttentionMaskInterface()["eager"])


def _wide_eager(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **named: Any) -> Any:
    """The family's own eager attention, in fp32. Large biases give scores in the hundreds, too coarse in bf16."""
    own = sys.modules[type(module).__module__].eager_attention_forward
    return own(module, query.float(), key.float(), value.float(), *rest, **named)[0].to(value.dtype), None


def _from_transformers(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **given: Any
) -> tuple[Tensor, None]:
    options = Options(
        given.get("scaling") or query.shape[-1] ** -0.5, given.get("sliding_window"), given.get("softcap")
    )
    q, k, v = (tensor.squeeze(0).transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    attend, sinks = given["attend"], given.get("s_aux")
    if not torch.compiler.is_compiling():
        return attend(module, q, k, v, options, sinks)[None], None
    if isinstance(attend, PackAttention):
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        return _as_one_operator(q, k, v, sinks, attend.handle, *options)[0][None], None
    return _outside_the_graph(attend, module, q, k, v, options, sinks)[None], None


@torch.compiler.disable
def _outside_the_graph(function: Callable[..., Tensor], *given: Any) -> Tensor:
    return function(*given)


class PackAttention:
    """The `Attend` of one pack. It notes each layer's window and the kernels used, for the self-check."""

    def __init__(self, pack: Paths, kernels: list[Kernel], scan: delta.Scan = delta.plain) -> None:
        self._pack, self._kernels, self._scan = pack, kernels, scan
        self._tree: Tree | None = None
        self.windows: dict[nn.Module, int | None] = {}
        self.used: set[str] = set()
        self.handle = torch.tensor([number := next(_numbers)])
        """Stands for this pack in a compiled graph, which so stays the same for all packs."""
        _by_handle[number] = pack, kernels
        weakref.finalize(self.handle.untyped_storage(), _by_handle.pop, number)

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options, sinks: Tensor | None
    ) -> Tensor:
        kernel = _kernel_for(self._kernels, q, v, options)
        self.windows[layer] = options.window
        self.used.add(kernel.name)
        return _Attention.apply(q.contiguous(), k.contiguous(), v.contiguous(), sinks, self._pack, options, kernel)

    @torch.compiler.disable
    def recur(self, layer: nn.Module, inputs: Inputs) -> Tensor:
        assert self._pack.branches
        self._tree = self._tree or Tree(self._pack.branches, len(inputs.g), inputs.g.device)
        self.used.add(f"{self._scan.__name__} delta rule")
        return self._tree.recur(inputs, self._scan)


def _kernel_for(kernels: list[Kernel], q: Tensor, v: Tensor, options: Options) -> Kernel:
    return next(kernel for kernel in kernels if kernel.serves(q, v, options))


def _attend(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, pack: Paths, options: Options, kernel: Kernel
) -> tuple[Tensor, Tensor]:
    """Gathers [prompt, response] keys for each response. The gathered copies are made again, not kept for backward.

    A sink is one more logit in each softmax, with no value. Kernels give no gradient for their log-sum-exp, so the
    sink is merged in here, and the kernel's backward is handed the merged output and log-sum-exp, which is exact.
    """
    out, lse = kernel.forward(q, _gathered(k, pack), _gathered(v, pack), pack.spans, options)
    if sinks is None:
        return out, lse
    merged = torch.logaddexp(lse, sinks.float()[:, None])
    return out.mul_((lse - merged).exp().T[..., None]), merged


def _gradients(dout: Tensor, saved: Sequence[Any], pack: Paths, options: Options, kernel: Kernel) -> list[Tensor]:
    """Of q, k and v, and of the sinks if there are any."""
    (q, k, v, sinks, out, lse), dout = saved, dout.contiguous()
    dq, dk, dv = kernel.backward(dout, q, _gathered(k, pack), _gathered(v, pack), out, lse, pack.spans, options)
    if pack.key_index is not None:
        dk, dv = (
            torch.zeros_like(like, dtype=torch.float32).index_add_(0, pack.key_index, grad.float())
            for like, grad in ((k, dk), (v, dv))
        )
    gradients = [dq, dk.to(k.dtype), dv.to(v.dtype)]
    if sinks is not None:
        share = (sinks.float()[:, None] - lse).exp()  # (H, T): the attention that went to the sink
        gradients.append(-(share * (dout.float() * out).sum(-1).T).sum(-1).to(sinks.dtype))
    return gradients


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *call: Any) -> Tensor:
        out, lse = _attend(q, k, v, sinks, *call)
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.call = call
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        return *(*_gradients(dout, ctx.saved_tensors, *ctx.call), None)[:4], None, None, None


# The same for torch.compile, which takes an operator whole, and passes it only tensors and numbers.

_by_handle: dict[int, tuple[Paths, list[Kernel]]] = {}
_numbers = itertools.count()


def _call_of(handle: Tensor, q: Tensor, v: Tensor, options: Options) -> tuple[Paths, Options, Kernel]:
    pack, kernels = _by_handle[int(handle)]
    return pack, options, _kernel_for(kernels, q, v, options)


@torch.library.custom_op("plaintune::attention", mutates_args=())
def _as_one_operator(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    handle: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    out, lse = _attend(q, k, v, sinks, *_call_of(handle, q, v, Options(scale, window, softcap)))
    return out.contiguous(), lse.contiguous()


@torch.library.custom_op("plaintune::attention_backward", mutates_args=())
def _backward_operator(
    dout: Tensor, saved: list[Tensor | None], handle: Tensor, scale: float, window: int | None, softcap: float | None
) -> list[Tensor]:
    q, _, v, *_ = saved
    assert q is not None and v is not None
    call = _call_of(handle, q, v, Options(scale, window, softcap))
    return [gradient.contiguous() for gradient in _gradients(dout, saved, *call)]


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, sinks, handle, *ctx.options = inputs
    ctx.save_for_backward(handle, q, k, v, sinks, *output)


def _backward(ctx: Any, dout: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    handle, *saved = ctx.saved_tensors
    return *(*_backward_operator(dout, saved, handle, *ctx.options), None)[:4], None, None, None, None


def _empty_outputs(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:2], v.shape[2]), q.new_empty(q.shape[1], q.shape[0], dtype=torch.float32)


def _empty_gradients(dout: Tensor, saved: list[Tensor | None], *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in saved[:4] if tensor is not None]


_as_one_operator.register_autograd(_backward, setup_context=_keep_for_backward)
_as_one_operator.register_fake(_empty_outputs)
_backward_operator.register_fake(_empty_gradients)


def _gathered(kv: Tensor, pack: Paths) -> Tensor:
    return kv if pack.key_index is None else kv.index_select(0, pack.key_index)
