"""A completion in the making, and the choice of its tokens. All decoders use these, so their samples agree."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_BLOCK = 128

Seed = tuple[int, ...]
Stops = Callable[[list[int], int], int | None]
"""From the tokens so far, and how many of them it has seen before: the length at which a stop string ends them."""


class Request(NamedTuple):
    prompt: list[int]
    seed: Seed
    limit: int  # of new tokens
    stops: Stops | None = None
    episode: Seed | None = None  # of a call that later ones may go on from
    greedy: bool = False
    temperature: float | None = None  # in place of the sampler's
    top_p: float = 1.0


class Reply(NamedTuple):
    tokens: list[int]  # with the token that ended the turn, if one did
    logps: list[float]  # of each token, at the sampling temperature
    stop: Literal["end", "length"]
    version: int  # the steps that the oldest weights behind it had been trained for


@dataclass(eq=False)
class Sequence:
    """Its random numbers come from its seed alone, one for each token, so its neighbours cannot change them."""

    request: Request
    stop_ids: frozenset[int]
    future: Future[Reply] = field(default_factory=Future)
    tokens: list[int] = field(default_factory=list)
    logps: list[float] = field(default_factory=list)
    version: int = 0
    stop: Literal["end", "length", ""] = ""

    def uniforms(self, greedy: bool) -> np.ndarray:
        """For all the tokens that it may have. -1 asks for the likeliest."""
        seed, limit = self.request.seed, self.request.limit
        return np.full(limit, -1.0) if greedy or self.request.greedy else np.random.default_rng(seed).random(limit)

    def shaping(self, temperature: float) -> tuple[float, float]:
        """For `shaped`, given the sampler's temperature."""
        return (temperature or 1) / (self.request.temperature or temperature or 1), self.request.top_p

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.tokens)

    def extend(self, tokens: list[int], logps: list[float], version: int) -> bool:
        """Whether it has ended. Tokens after the end are ignored."""
        if self.stop:
            return True
        request, before = self.request, len(self.tokens)
        self.version = self.version if before else version
        if (room := request.limit - before) < len(tokens):
            tokens, logps = tokens[:room], logps[:room]
        self.tokens += tokens
        self.logps += logps
        if not self.stop_ids.isdisjoint(tokens):
            self._end_at(before + 1 + [token in self.stop_ids for token in tokens].index(True))
        if request.stops and (length := request.stops(self.tokens, before)):
            self._end_at(length)
        if not self.stop and len(self.tokens) == request.limit:
            self.stop = "length"
        return bool(self.stop)

    def _end_at(self, length: int) -> None:
        del self.tokens[length:], self.logps[length:]
        self.stop = "end"

    def deliver(self) -> None:
        assert self.stop
        self.future.set_result(Reply(self.tokens, self.logps, self.stop, self.version))


UNSHAPED = 1.0, 1.0


def shaped(logits: Tensor, shaping: Tensor) -> Tensor:
    """Each row times its scale, with only the likeliest tokens that make up its top-p. `shaping` is (B, 2)."""
    scale, top_p = shaping.float().split(1, dim=1)
    logits = logits * scale
    ranked = logits.sort(-1, descending=True).values
    probabilities = ranked.softmax(-1)
    is_cut = (probabilities.cumsum(-1) - probabilities >= top_p) & (top_p < 1)
    return logits.masked_fill(logits < ranked.masked_fill(is_cut, torch.inf).amin(-1, keepdim=True), -torch.inf)


def draw(logits: Tensor, uniforms: Tensor, any_greedy: bool) -> tuple[Tensor, Tensor]:
    """A token from each row's softmax, by its inverse distribution function, and its log-prob. All three are (B, 1)."""
    count, size = logits.shape
    probabilities = logits.softmax(-1)
    # First a block of the vocabulary, then a token in it: two short sums in fp64 instead of a long one.
    blocks = F.pad(probabilities, (0, -size % _BLOCK)) if size % _BLOCK else probabilities
    blocks = blocks.view(count, -1, _BLOCK)
    block, rest = _invert(blocks.sum(-1), 1 - uniforms)
    within, _ = _invert(blocks.take_along_dim(block[..., None], 1)[:, 0], rest)
    tokens = (block * _BLOCK + within).clamp(max=size - 1)
    if any_greedy:
        tokens = torch.where(uniforms < 0, logits.argmax(-1, keepdim=True), tokens)
    return tokens, probabilities.gather(1, tokens).log()


def _invert(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The entry at which each row's running sum reaches a share in (0, 1] of its total, and how far into it."""
    running = weights.cumsum(-1, dtype=torch.float64)
    point = shares * running[:, -1:]
    index = torch.searchsorted(running, point).clamp(max=weights.shape[1] - 1)
    return index, (1 - (running.gather(1, index) - point) / weights.gather(1, index)).clamp(1e-12, 1)
