"""Per-token log-probs from hidden states, one tile of the vocabulary at a time. The logits never exist whole."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from common.kernels import cpu, twins
from common.kernels.cpu.widening import mm

TILE_ELEMENTS = {"cpu": 2**20, "cuda": 2**27}  # on CPU a tile stays in cache; on CUDA it keeps the matmuls large


@dataclass(frozen=True)
class Head:
    """What a model does to its logits, and how we compute them."""

    scale: float = 1.0
    softcap: float = 0.0
    tile_elements: int = TILE_ELEMENTS["cpu"]

    @classmethod
    def of(cls, config: Any, device: torch.device) -> "Head":
        """Cohere multiplies, Granite divides and Gemma caps. The self-check catches any other habit."""
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        return cls(scale, float(getattr(config, "final_logit_softcapping", None) or 0), TILE_ELEMENTS[device.type])

    def logprobs(
        self, hidden: Tensor, layer: Any, targets: Tensor, temperature: float, entropy: bool, ops: ModuleType
    ) -> tuple[Tensor, Tensor]:
        """fp32 log p(target) and entropy (meaningful only if asked for), each (T,), for `hidden` (T, D)."""
        call = self, self.transform(temperature), entropy, ops
        return _Logprobs.apply(hidden, layer.weight, layer.bias, targets, call)

    def logits(self, hidden: Tensor, layer: Any, temperature: float, ops: ModuleType) -> Tensor:
        """fp32 logits for a few tokens, up to a constant in each row. For sampling."""
        raw = cpu.thin_linear(hidden, layer.weight, layer.bias, wide=True) if ops is cpu else None
        if raw is None:
            raw = project(hidden, layer.weight, layer.bias, self.shift(hidden, layer.weight))
        return twins.transform_logits(raw, self.transform(temperature))

    def transform(self, temperature: float) -> twins.Transform:
        return self.scale / self.softcap if self.softcap else 0.0, (self.softcap or self.scale) / temperature

    def shift(self, hidden: Tensor, weight: Tensor) -> Tensor | None:
        """Minus each token's mean logit, roughly, where logits have to pass through bf16.

        Some models put all logits near -100 or 1000, where bf16 steps by 0.5 or 4. Softmax ignores the shift, and the
        matmul adds it before rounding. CUDA needs none, because its matmul can return fp32.
        """
        if hidden.is_cuda or hidden.dtype == torch.float32 or self.softcap:
            return None
        return hidden @ -weight[:: max(1, len(weight) // 128)].mean(0)[:, None]

    def _tiles(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
        width, shift = max(128, self.tile_elements // len(hidden) // 128 * 128), self.shift(hidden, weight)
        for start in range(0, len(weight), width):
            columns = slice(start, start + width)
            yield columns, project(hidden, weight[columns], None if bias is None else bias[columns], shift)


def project(hidden: Tensor, weight: Tensor, bias: Tensor | None, shift: Tensor | None) -> Tensor:
    if hidden.is_cuda and hidden.dtype != torch.float32:
        logits = torch.mm(hidden, weight.T, out_dtype=torch.float32)
    else:
        logits = mm(hidden, weight.T, shift)
    return logits if bias is None else logits.float().add_(bias)


class _Logprobs(torch.autograd.Function):
    """Backward computes each tile again. Tiling by vocabulary gives each row of the weight's gradient in one matmul."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, call: Any) -> Any:
        head, transform, entropy, ops = ctx.call = call
        picked, mean = (hidden.new_zeros(len(hidden), dtype=torch.float32) for _ in range(2))
        lse = torch.full_like(picked, -torch.inf, dtype=torch.float64)  # fp64, because it is updated for every tile
        for columns, logits in head._tiles(hidden, weight, bias):
            tile_lse, tile_picked, tile_mean = ops.head_forward(logits, targets - columns.start, transform, entropy)
            torch.logaddexp(lse, tile_lse.double(), out=lse)
            picked += tile_picked
            mean.lerp_(tile_mean, (tile_lse - lse).exp().float())
        lse = lse.float()
        ctx.save_for_backward(hidden, weight, bias, targets, lse, mean)
        ctx.set_materialize_grads(False)
        return picked - lse, lse - mean

    @staticmethod
    def backward(ctx: Any, dlogp: Tensor | None, dentropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, lse, mean = ctx.saved_tensors
        head, transform, _, ops = ctx.call
        by_row = lse, mean, torch.zeros_like(lse) if dlogp is None else dlogp, dentropy
        dhidden = torch.zeros_like(hidden, dtype=torch.float32)
        dweight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        dbias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for columns, logits in head._tiles(hidden, weight, bias):
            dlogits = ops.head_backward(logits, targets - columns.start, by_row, transform, hidden.dtype)
            dhidden += mm(dlogits, weight[columns])
            if dweight is not None:
                mm(dlogits.T, hidden, out=dweight[columns])
            if dbias is not None:
                dbias[columns] = dlogits.sum(0, dtype=torch.float32)
        return dhidden.to(hidden.dtype), dweight, dbias, None, None
