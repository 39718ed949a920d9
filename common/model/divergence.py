"""The divergence between two models' next-token distributions, from their hidden states, a few tokens at a time.

The gradient is computed in the same pass, so each tile of logits is made once, and neither model's ever exist whole.
"""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from common.kernels import twins
from common.kernels.cpu.widening import mm
from common.kernels.twins import Divergence
from common.model.head import Head, project

FEWEST_TOKENS = 256  # in a tile. With fewer, reading the heads' weights would take longer than multiplying by them
_ROWS_AT_ONCE = 16_384  # of the head's gradient


class Logits(NamedTuple):
    """A model's logits for some tokens, not yet computed. Without a `weight`, `hidden` is the model's own logits."""

    hidden: Tensor
    weight: Tensor | None
    bias: Tensor | None
    head: Head

    @property
    def size(self) -> int:
        """Of the vocabulary, with its padding."""
        return self.hidden.shape[1] if self.weight is None else len(self.weight)

    def of(self, tokens: slice) -> Tensor:
        hidden = self.hidden[tokens]
        if self.weight is None:
            return hidden.to(torch.float32, copy=True)
        return project(hidden, self.weight, self.bias, self.head.shift(hidden, self.weight))


def divergences(
    student: Logits,
    teacher: Logits,
    kind: Divergence,
    temperature: float,
    tokens: Tensor,
    weights: Tensor,
    ops: ModuleType,
) -> tuple[Tensor, Tensor]:
    """The sum of the tokens' divergences times their `weights`, which alone has a gradient. Then (T, 3): each one's
    divergence, the student's entropy, and its log-prob of `tokens`.

    Both distributions are over the rows that both heads have. The rest is padding.
    """
    call = student.head, teacher, kind, temperature, tokens, weights, ops, torch.is_grad_enabled()
    return _Divergences.apply(student.hidden, student.weight, student.bias, call)


class _Divergences(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor | None, bias: Tensor | None, call: Any) -> Any:
        head, teacher, kind, temperature, tokens, weights, ops, trains = call
        student, transforms = (
            Logits(hidden, weight, bias, head),
            [h.transform(temperature) for h in (head, teacher.head)],
        )
        size, by_token = min(student.size, teacher.size), hidden.new_empty(len(hidden), 3, dtype=torch.float32)
        ctx.gradients = dhidden, dweight, dbias = [
            torch.zeros_like(tensor, dtype=torch.float32) if trains and is_needed and tensor is not None else None
            for tensor, is_needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        ctx.dtype, at_once = hidden.dtype, max(FEWEST_TOKENS, head.tile_elements // student.size // 128 * 128)
        for rows in (slice(start, start + at_once) for start in range(0, len(hidden), at_once)):
            logits = student.of(rows)
            picked = twins.transform_logits(logits.gather(1, tokens[rows, None]), transforms[0])[:, 0]
            of_padding = twins.transform_logits(logits[:, size:].clone(), transforms[0]).logsumexp(1)
            pair = logits[:, :size], teacher.of(rows)[:, :size]
            value, entropy, lse, *dlogits = ops.divergence(
                pair, transforms, kind, weights[rows] if trains else None, hidden.dtype
            )
            del logits, pair
            by_token[rows] = torch.stack([value, entropy, picked - torch.logaddexp(lse, of_padding)], 1)
            if dhidden is not None and weight is None:
                dhidden[rows, :size] = dlogits[0]
            elif dhidden is not None and weight is not None:
                dhidden[rows] = mm(dlogits[0], weight[:size])
            if dweight is not None:
                _add_product(dweight[:size], dlogits[0].T, hidden[rows])
            if dbias is not None:
                dbias[:size] += dlogits[0].sum(0, dtype=torch.float32)
        ctx.mark_non_differentiable(by_token)
        return (by_token[:, 0] * weights).sum(), by_token

    @staticmethod
    def backward(ctx: Any, dtotal: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = vars(ctx).pop("gradients")
        return *(None if each is None else each.mul_(dtotal).to(ctx.dtype) for each in gradients), None


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """To an fp32 `total`, in which many small parts can add up."""
    if a.dtype == total.dtype:
        total.addmm_(a, b)
        return
    for own_total, own_a in zip(total.split(_ROWS_AT_ONCE), a.split(_ROWS_AT_ONCE), strict=True):
        own_total += project(own_a, b.T, None, None)
