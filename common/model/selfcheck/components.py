"""Checks of the head, the divergence, NF4 and linear attention, on made-up inputs where rounding hides nothing."""

import dataclasses
from collections.abc import Sequence
from types import ModuleType, SimpleNamespace

import torch
from torch import Tensor

from common import distributed
from common.kernels import delta, nf4, reference
from common.model.layers.deltanet import Inputs, Tree
from common.model.layers.divergence import MIN_TILE_TOKENS, Logits, divergences
from common.model.layers.head import Head
from common.model.model import Model
from common.model.selfcheck.probe import TEMPERATURE


def nf4_is_right(dtype: torch.dtype) -> bool:
    """Whether a round trip through NF4 takes values to their nearest level. Every route shares those conversions."""
    from bitsandbytes.functional import get_4bit_type

    blocks = _random(torch.Generator().manual_seed(0), dtype, 96, nf4.BLOCK)
    found = nf4.dequantise(*nf4.quantise(blocks.flatten())).float()
    scales = blocks.float().abs().amax(1, keepdim=True)
    levels = scales * get_4bit_type("nf4", device=blocks.device)  # (blocks, 16)
    nearest = (blocks[:, :, None] - levels[:, None]).abs().argmin(-1)
    return _all_close([found], [levels.gather(1, nearest)], tolerance=0.02)  # unrounded values are 9% off


@torch.enable_grad()
def head_is_right(model: Model) -> bool:
    """Whether the chunked head gives the values and gradients of whole logits, on a vocabulary of three tiles."""
    generator = torch.Generator().manual_seed(0)
    hidden = (_random(generator, model.dtype, 8, 16) / 2).requires_grad_()
    weight = (_random(generator, model.dtype, 384, 16) / 2).requires_grad_()  # 384 ids: three tiles of 128
    targets = torch.arange(0, 384, 48, device=distributed.device())  # one for each token, spread over all tiles

    head = dataclasses.replace(model.head, tile_elements=0)  # the smallest tiles
    layer = SimpleNamespace(weight=weight, bias=None)
    ops = model.ops if model.route.fused else reference
    token_logp, entropy = head.logprobs(hidden, layer, targets, TEMPERATURE, True, ops)
    chunked = token_logp + entropy  # the sum checks both at once

    logp = _whole_logits(hidden, weight, head).log_softmax(-1)
    plain_token_logp = logp.gather(1, targets[:, None])[:, 0]
    negative_entropy = (logp.exp() * logp).sum(-1)
    plain = plain_token_logp - negative_entropy

    found = [chunked, *torch.autograd.grad(chunked.sum(), (hidden, weight))]
    expected = [plain, *torch.autograd.grad(plain.sum(), (hidden, weight))]
    return _all_close(found, expected, tolerance=0.03)  # 3% of each expected tensor's norm


@torch.enable_grad()
def divergence_is_right(model: Model, ops: ModuleType) -> bool:
    """Whether the tiled divergence gives the values and gradients of whole logits.

    The tokens fill two tiles. The teacher is wider than the student, and has a softcap and a padded vocabulary.
    """
    generator = torch.Generator().manual_seed(0)
    tokens = MIN_TILE_TOKENS + 3
    hidden = (_random(generator, model.dtype, tokens, 16) / 2).requires_grad_()
    weight = (_random(generator, model.dtype, 300, 16) / 2).requires_grad_()
    teacher_hidden = _random(generator, model.dtype, tokens, 24) / 2
    teacher_weight = _random(generator, model.dtype, 320, 24) / 2

    head = dataclasses.replace(model.head, tile_elements=0)  # the smallest tiles
    student = Logits(hidden, weight, None, head)
    teacher = Logits(teacher_hidden, teacher_weight, None, Head(softcap=3.0))
    token_weights = torch.ones(tokens, device=distributed.device())
    targets = token_weights.long()  # any ids do: the divergence does not depend on them
    kind = reference.Divergence(of_student=0.7, of_teacher=0.3, teacher_share=0.3)
    total, by_token = divergences(student, teacher, kind, TEMPERATURE, targets, token_weights, ops)

    # The same divergence from whole logits, with the numbers of `kind` and of the teacher's softcap written out.
    # p is the student's distribution, and q the teacher's.
    p = _whole_logits(hidden, weight, head).softmax(-1)
    teacher_logits = teacher_hidden.float() @ teacher_weight[:300].float().T  # without the vocabulary's padding
    softcapped = 3 * torch.tanh(teacher_logits / 3)
    q = (softcapped / TEMPERATURE).softmax(-1)
    mixture = 0.7 * p + 0.3 * q
    plain = (0.7 * p * (p / mixture).log() + 0.3 * q * (q / mixture).log()).sum(-1)

    found = [by_token[:, 0], *torch.autograd.grad(total, (hidden, weight))]
    expected = [plain, *torch.autograd.grad(plain.sum(), (hidden, weight))]
    return _all_close(found, expected, tolerance=0.05)  # 5% of each expected tensor's norm


@torch.enable_grad()
def state_crosses_forks(model: Model) -> bool:
    """Whether linear attention carries its state, and that state's gradient, from a prefix into a later branch.

    The state does not decay here. A real model's state may fade too fast for a fault to show above rounding.
    """
    device = distributed.device()
    layer = model.recurrent[0]
    scan = model.scan if model.route.fused else delta.plain
    generator = torch.Generator().manual_seed(0)
    widths = layer.head_k_dim, layer.head_k_dim, layer.head_v_dim  # of q, k and v
    qkv = [_random(generator, model.dtype, 12, 1, width).requires_grad_() for width in widths]  # 12 tokens, 1 head
    # The convolution's filters have length 2: each token sees itself and the token that it follows.
    filters = [torch.ones(1, width, 2, dtype=model.dtype, device=device) for width in widths]

    def last_outputs_and_prefix_gradient(tokens: list[int], branches: dict[int, int]) -> list[Tensor]:
        no_decay = torch.zeros(len(tokens), 1, device=device)
        beta = torch.full_like(no_decay, 0.5)
        inputs = Inputs([part[tokens] for part in qkv], filters, no_decay, beta)
        last_outputs = Tree(branches, len(tokens), device).recur(inputs, scan)[-2:]
        (value_grad,) = torch.autograd.grad(last_outputs.sum(), qkv[2])
        # Token 10's convolution reads token 7. Tokens 0 to 6 get a gradient only through the state.
        return [last_outputs.float(), value_grad[:7].float()]

    # Tokens 10 and 11 follow token 7: first as a branch of a tree, and then in a plain sequence.
    # `branches` maps each branch's first token to the token that it follows, or to -1.
    forked = last_outputs_and_prefix_gradient([*range(12)], branches={0: -1, 10: 7})
    straight = last_outputs_and_prefix_gradient([*range(8), 10, 11], branches={0: -1})
    pairs = zip(forked, straight, strict=True)
    # The outputs and the gradient must each be off by less than 10% of the norm that the plain sequence gives.
    return all((found - expected).norm() < 0.1 * expected.norm() for found, expected in pairs)


def _random(generator: torch.Generator, dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator).to(distributed.device(), dtype)


def _whole_logits(hidden: Tensor, weight: Tensor, head: Head) -> Tensor:
    return reference.transform_logits(hidden.float() @ weight.float().T, head.transform(TEMPERATURE))


def _all_close(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> bool:
    """Whether each tensor's error is at most `tolerance`, relative to the norm of the expected one."""
    pairs = zip(found, expected, strict=True)
    return all((tensor - wanted).norm() <= tolerance * wanted.norm() for tensor, wanted in pairs)
