"""Per-token log-probs from hidden states, one tile of the vocabulary at a time. The logits never exist whole."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from common.kernels import matmul, reference

TILE_ELEMENTS = {"cpu": 2**20, "cuda": 2**27}  # on CPU a tile stays in cache; on CUDA it keeps the matmuls large
TILE_MULTIPLE = 128  # a tile's tokens or columns are a multiple of this


@dataclass(frozen=True)
class Head:
    """What a model does to its logits, and how many of them are computed at a time."""

    scale: float = 1.0
    softcap: float = 0.0
    tile_elements: int = TILE_ELEMENTS["cpu"]

    @classmethod
    def of(cls, config: Any, device: torch.device) -> "Head":
        """Reads Cohere's multiplier, Granite's divisor and Gemma's cap. The self-check catches any other change."""
        multiplier = getattr(config, "logit_scale", None) or 1
        divisor = getattr(config, "logits_scaling", None) or 1
        softcap = getattr(config, "final_logit_softcapping", None) or 0
        return cls(multiplier / divisor, float(softcap), TILE_ELEMENTS[device.type])

    def logprobs(
        self, hidden: Tensor, layer: Any, targets: Tensor, temperature: float, entropy: bool, ops: ModuleType
    ) -> tuple[Tensor, Tensor]:
        """Returns log p(target) and the entropy, each (T,) in fp32, for `hidden` (T, D).

        `layer` is the model's output layer. The entropy is computed only if `entropy` is true, and is junk otherwise.
        """
        options = _Options(self, self.transform(temperature), entropy, ops)
        return _Logprobs.apply(hidden, layer.weight, layer.bias, targets, options)

    def logits(self, hidden: Tensor, layer: Any, temperature: float, ops: ModuleType) -> Tensor:
        """Returns fp32 logits to sample from, for a few tokens. Each row may be off by a constant."""
        raw = matmul.project_for_sampling(hidden, layer.weight, layer.bias, may_shift=not self.softcap, ops=ops)
        return reference.transform_logits(raw, self.transform(temperature))

    def transform(self, temperature: float) -> reference.Transform:
        """Returns the scale, the softcap and the temperature as the two factors that the kernels take.

        The factors (inner, outer) stand for outer * tanh(inner * logits), or for outer * logits if inner is 0.
        """
        if self.softcap:
            return self.scale / self.softcap, self.softcap / temperature
        return 0.0, self.scale / temperature

    def shift(self, hidden: Tensor, weight: Tensor) -> Tensor | None:
        """Returns what to add to each token's logits to keep them precise. None under a softcap, which is nonlinear."""
        return None if self.softcap else matmul.logit_shift(hidden, weight)

    def _tiles(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
        """Yields each tile's columns of the vocabulary, and its logits (T, columns)."""
        columns_that_fit = self.tile_elements // len(hidden)
        width = max(1, columns_that_fit // TILE_MULTIPLE) * TILE_MULTIPLE
        shift = self.shift(hidden, weight)
        for start in range(0, len(weight), width):
            columns = slice(start, start + width)
            tile_bias = None if bias is None else bias[columns]
            yield columns, matmul.project(hidden, weight[columns], tile_bias, shift)


class _Options(NamedTuple):
    head: Head
    transform: reference.Transform
    with_entropy: bool
    ops: ModuleType


class _Logprobs(torch.autograd.Function):
    """Backward computes each tile again. Tiling by vocabulary gives each row of the weight's gradient in one matmul."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, options: _Options
    ) -> tuple[Tensor, Tensor]:
        head, transform, with_entropy, ops = options
        target_logit = hidden.new_zeros(len(hidden), dtype=torch.float32)
        mean_logit = hidden.new_zeros(len(hidden), dtype=torch.float32)  # under the softmax
        lse = torch.full_like(target_logit, -torch.inf, dtype=torch.float64)  # fp64, because every tile updates it
        for columns, logits in head._tiles(hidden, weight, bias):
            tile_lse, tile_target_logit, tile_mean_logit = ops.head_forward(
                logits, targets - columns.start, transform, with_entropy
            )
            torch.logaddexp(lse, tile_lse.double(), out=lse)
            target_logit += tile_target_logit
            # A running mean, in which the tile is weighted by its share of the probability mass so far.
            mean_logit.lerp_(tile_mean_logit, (tile_lse - lse).exp().float())
        lse = lse.float()
        ctx.save_for_backward(hidden, weight, bias, targets, lse, mean_logit)
        ctx.options = options
        ctx.set_materialize_grads(False)
        return target_logit - lse, lse - mean_logit  # the log-prob and the entropy

    @staticmethod
    def backward(ctx: Any, dlogp: Tensor | None, dentropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, lse, mean_logit = ctx.saved_tensors
        head, transform, _, ops = ctx.options
        if dlogp is None:
            dlogp = torch.zeros_like(lse)
        by_row = lse, mean_logit, dlogp, dentropy
        dhidden = torch.zeros_like(hidden, dtype=torch.float32)
        dweight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        dbias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for columns, logits in head._tiles(hidden, weight, bias):
            dlogits = ops.head_backward(logits, targets - columns.start, by_row, transform, hidden.dtype)
            dhidden += matmul.mm(dlogits, weight[columns])
            if dweight is not None:
                matmul.mm(dlogits.T, hidden, out=dweight[columns])
            if dbias is not None:
                dbias[columns] = dlogits.sum(0, dtype=torch.float32)
        return dhidden.to(hidden.dtype), dweight, dbias, None, None
