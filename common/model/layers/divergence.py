"""The divergence between two models' next-token distributions, from their hidden states, a few tokens at a time.

The gradient is computed in the same pass, so each tile of logits is made once, and the logits never exist whole.
"""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from common.kernels import reference
from common.kernels.matmul import mm, project
from common.kernels.reference import Divergence
from common.model.layers.head import TILE_MULTIPLE, Head

# With fewer tokens in a tile, reading the heads' weights would take longer than multiplying by them.
MIN_TILE_TOKENS = 256
_ROWS_AT_ONCE = 16_384  # rows of the head's gradient that one matmul computes


class Logits(NamedTuple):
    """A model's logits for some tokens, not yet computed. Without a `weight`, `hidden` already holds the logits."""

    hidden: Tensor
    weight: Tensor | None
    bias: Tensor | None
    head: Head

    @classmethod
    def already_computed(cls, logits: Tensor) -> "Logits":
        return cls(logits, weight=None, bias=None, head=Head())

    def whole(self) -> Tensor:
        """Computes all the logits, (T, V) in fp32 and with gradients, after any scale or softcap of the model's."""
        if self.weight is None:
            return self.hidden
        raw = torch.nn.functional.linear(self.hidden, self.weight, self.bias).float()
        scaled = raw * self.head.scale
        return self.head.softcap * torch.tanh(scaled / self.head.softcap) if self.head.softcap else scaled

    @property
    def size(self) -> int:
        """The size of the vocabulary, with its padding."""
        return self.hidden.shape[1] if self.weight is None else len(self.weight)

    def first(self, size: int) -> "Logits":
        """Returns the logits of only the first `size` tokens of the vocabulary."""
        if self.weight is None:
            return self._replace(hidden=self.hidden[:, :size])
        return self._replace(weight=self.weight[:size], bias=None if self.bias is None else self.bias[:size])

    def at(self, positions: slice) -> Tensor:
        """Computes the logits at `positions`, as a new tensor that the caller may overwrite."""
        hidden = self.hidden[positions]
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
    """Returns the sum of the tokens' divergences times their `weights`, and a table (T, 3) without a gradient.

    `tokens` (T,) has the target id at each position, and `weights` (T,) has each position's weight in the sum.
    The table has each position's divergence, the student's entropy, and the student's log-prob of the target.
    Both distributions are over the part of the vocabulary that both heads have. The rest is padding.
    """
    comparison = _Comparison(student.head, teacher, kind, temperature, tokens, weights, ops, torch.is_grad_enabled())
    return _Divergences.apply(student.hidden, student.weight, student.bias, comparison)


class _Comparison(NamedTuple):
    """The inputs of `divergences` that get no gradient."""

    student_head: Head
    teacher: Logits
    kind: Divergence
    temperature: float
    tokens: Tensor
    token_weights: Tensor
    ops: ModuleType
    compute_gradient: bool


class _Gradients(NamedTuple):
    """The student's gradients in fp32. One that is not needed is None."""

    hidden: Tensor | None
    weight: Tensor | None
    bias: Tensor | None

    def add_tile(self, student: Logits, rows: slice, dlogits: Tensor) -> None:
        """Adds the part that comes from the tokens `rows`, given the gradient of their logits."""
        shared_vocab = dlogits.shape[1]
        if self.hidden is not None:
            if student.weight is None:
                self.hidden[rows, :shared_vocab] = dlogits
            else:
                self.hidden[rows] = mm(dlogits, student.weight[:shared_vocab])
        if self.weight is not None:
            _add_product(self.weight[:shared_vocab], dlogits.T, student.hidden[rows])
        if self.bias is not None:
            self.bias[:shared_vocab] += dlogits.sum(0, dtype=torch.float32)


class _Divergences(torch.autograd.Function):
    """Forward computes the gradients too, and backward only scales them."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor | None, bias: Tensor | None, comparison: _Comparison
    ) -> tuple[Tensor, Tensor]:
        def zeros_if_needed(tensor: Tensor | None, is_needed: bool) -> Tensor | None:
            if tensor is not None and is_needed and comparison.compute_gradient:
                return torch.zeros_like(tensor, dtype=torch.float32)
            return None

        student = Logits(hidden, weight, bias, comparison.student_head)
        table = hidden.new_empty(len(hidden), 3, dtype=torch.float32)  # divergence, entropy, log-prob
        gradients = _Gradients(*map(zeros_if_needed, (hidden, weight, bias), ctx.needs_input_grad))
        tokens_that_fit = student.head.tile_elements // student.size
        tile_tokens = max(MIN_TILE_TOKENS, tokens_that_fit // TILE_MULTIPLE * TILE_MULTIPLE)
        for start in range(0, len(hidden), tile_tokens):
            rows = slice(start, start + tile_tokens)
            table[rows], dlogits = _compare_tile(student, comparison, rows)
            if dlogits is not None:
                gradients.add_tile(student, rows, dlogits)
        ctx.gradients = gradients
        ctx.dtype = hidden.dtype
        ctx.mark_non_differentiable(table)
        return (table[:, 0] * comparison.token_weights).sum(), table

    @staticmethod
    def backward(ctx: Any, dtotal: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients  # or they would live as long as the graph
        scaled = [None if gradient is None else gradient.mul_(dtotal).to(ctx.dtype) for gradient in gradients]
        return *scaled, None


def _compare_tile(student: Logits, comparison: _Comparison, rows: slice) -> tuple[Tensor, Tensor | None]:
    """Returns the table of `divergences` for the tokens `rows`, and in training the gradient of their logits."""
    teacher = comparison.teacher
    shared_vocab = min(student.size, teacher.size)
    student_transform = student.head.transform(comparison.temperature)
    teacher_transform = teacher.head.transform(comparison.temperature)

    # The log-prob is over the student's whole vocabulary, padding included. So the target's logit and the padding's
    # log-sum-exp are needed too, and are read before the kernel overwrites the logits.
    logits = student.at(rows)
    target_logit = reference.transform_logits(logits.gather(1, comparison.tokens[rows, None]), student_transform)[:, 0]
    padding_lse = reference.transform_logits(logits[:, shared_vocab:].clone(), student_transform).logsumexp(1)
    results = comparison.ops.divergence(
        (logits[:, :shared_vocab], teacher.at(rows)[:, :shared_vocab]),
        (student_transform, teacher_transform),
        comparison.kind,
        comparison.token_weights[rows] if comparison.compute_gradient else None,
        student.hidden.dtype,
    )
    del logits
    divergence, entropy, lse = results[:3]
    dlogits = results[3] if comparison.compute_gradient else None
    token_logp = target_logit - torch.logaddexp(lse, padding_lse)
    return torch.stack([divergence, entropy, token_logp], 1), dlogits


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Adds a @ b to `total`, which is fp32 so that many small parts can add up in it."""
    if a.dtype == total.dtype:
        total.addmm_(a, b)
        return
    for total_rows, a_rows in zip(total.split(_ROWS_AT_ONCE), a.split(_ROWS_AT_ONCE), strict=True):
        total_rows += project(a_rows, b.T, None, None)
