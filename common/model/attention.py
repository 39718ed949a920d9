"""Attention over a pack, registered with transformers. Each response sees its prompt and, causally, itself."""

import sys
from collections.abc import Callable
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
    return given["attend"](module, q, k, v, options, given.get("s_aux"))[None], None


class PackAttention:
    """The `Attend` of one pack. It notes each layer's window and the kernels used, for the self-check."""

    def __init__(self, pack: Paths, kernels: list[Kernel], scan: delta.Scan = delta.plain) -> None:
        self._pack, self._kernels, self._scan = pack, kernels, scan
        self._tree: Tree | None = None
        self.windows: dict[nn.Module, int | None] = {}
        self.used: set[str] = set()

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options, sinks: Tensor | None
    ) -> Tensor:
        kernel = next(kernel for kernel in self._kernels if kernel.serves(q, v, options))
        self.windows[layer] = options.window
        self.used.add(kernel.name)
        return _Attention.apply(q.contiguous(), k.contiguous(), v.contiguous(), sinks, self._pack, options, kernel)

    def recur(self, layer: nn.Module, inputs: Inputs) -> Tensor:
        assert self._pack.branches
        self._tree = self._tree or Tree(self._pack.branches, len(inputs.g), inputs.g.device)
        self.used.add(f"{self._scan.__name__} delta rule")
        return self._tree.recur(inputs, self._scan)


class _Attention(torch.autograd.Function):
    """Gathers [prompt, response] keys for each response. The gathered copies are made again, not kept for backward.

    A sink is one more logit in each softmax, with no value. Kernels give no gradient for their log-sum-exp, so the
    sink is merged in here, and the kernel's backward is handed the merged output and log-sum-exp, which is exact.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, pack: Paths, options: Options, kernel: Kernel
    ) -> Tensor:
        out, lse = kernel.forward(q, _gathered(k, pack), _gathered(v, pack), pack.spans, options)
        if sinks is not None:
            merged = torch.logaddexp(lse, sinks.float()[:, None])
            out, lse = out.mul_((lse - merged).exp().T[..., None]), merged
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.call = pack, options, kernel
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        pack, options, kernel = ctx.call
        dout = dout.contiguous()
        dq, dk, dv = kernel.backward(dout, q, _gathered(k, pack), _gathered(v, pack), out, lse, pack.spans, options)
        if pack.key_index is not None:
            dk, dv = (
                torch.zeros_like(like, dtype=torch.float32).index_add_(0, pack.key_index, grad.float())
                for like, grad in ((k, dk), (v, dv))
            )
        dsinks = None
        if sinks is not None:
            share = (sinks.float()[:, None] - lse).exp()  # (H, T): the attention that went to the sink
            dsinks = -(share * (dout.float() * out).sum(-1).T).sum(-1).to(sinks.dtype)
        return dq, dk.to(k.dtype), dv.to(v.dtype), dsinks, None, None, None


def _gathered(kv: Tensor, pack: Paths) -> Tensor:
    return kv if pack.key_index is None else kv.index_select(0, pack.key_index)
