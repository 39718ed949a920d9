"""Requests, the sequences that serve them, and the drawing of tokens. All decoders share these, so they agree."""

from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.hub import ModelSource

_BLOCK = 128  # `draw` splits the vocabulary into blocks of this many tokens
NO_WARP = 1.0, 1.0  # the scale and top-p with which `warp_logits` changes nothing

Seed = tuple[int, ...]
Stops = Callable[[list[int], int], int | None]
"""A search for stop strings. Takes the tokens so far, and how many of them earlier calls have searched. Returns the
number of tokens to keep if there is a stop string, or None."""


def with_image_token(stop_ids: Collection[int], source: ModelSource) -> frozenset[int]:
    """A policy can sample the token of an image. That ends its turn, since masking the logit would change log-probs."""
    image_token_id = source.image_token_id
    can_be_sampled = image_token_id is not None and image_token_id < source.text_config.vocab_size
    return frozenset([*stop_ids, image_token_id] if can_be_sampled else stop_ids)


class Request(NamedTuple):
    prompt: list[int]
    seed: Seed
    limit: int  # the most new tokens
    stops: Stops | None = None
    episode: Seed | None = None  # the episode's seed, set if later requests may continue this one
    greedy: bool = False
    temperature: float | None = None  # overrides the sampler's
    top_p: float = 1.0


class Reply(NamedTuple):
    tokens: list[int]  # including the token that ended the turn, if one did
    logps: list[float]  # one for each token, at the sampling temperature
    stop: Literal["end", "length"]
    version: int  # the training step of the oldest weights that wrote a token


@dataclass(eq=False)
class Sequence:
    """A request that is being decoded.

    Its random numbers, one for each token, come from its seed alone, so the rest of the batch cannot change them.
    """

    request: Request
    stop_ids: frozenset[int]
    future: Future[Reply] = field(default_factory=Future)
    tokens: list[int] = field(default_factory=list)
    logps: list[float] = field(default_factory=list)
    version: int = 0  # the training step of the weights that wrote the first token
    stop: Literal["end", "length", ""] = ""  # empty until the sequence has ended
    shared_tokens: int = 0  # of its prompt, which it found in the cache

    def uniforms(self, greedy: bool) -> np.ndarray:
        """One random number for each token up to the limit. The value -1 asks `draw` for the likeliest token."""
        if greedy or self.request.greedy:
            return np.full(self.request.limit, -1.0)
        return np.random.default_rng(self.request.seed).random(self.request.limit)

    def warp(self, sampler_temperature: float) -> tuple[float, float]:
        """The scale and top-p for `warp_logits`, on logits that are already divided by the sampler's temperature."""
        applied = sampler_temperature or 1  # a greedy sampler has temperature 0, and divides by 1
        wanted = self.request.temperature or applied
        return applied / wanted, self.request.top_p

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.tokens)

    @property
    def last_token(self) -> int:
        return (self.tokens or self.request.prompt)[-1]

    @cached_property
    def prompt_ids(self) -> np.ndarray:
        return np.array(self.request.prompt, np.int32)

    def context(self) -> np.ndarray:
        """The ids whose keys and values must be cached before the next draw: all but the last token."""
        return np.concatenate([self.prompt_ids, np.array(self.tokens, np.int32)])[:-1]

    def extend(self, tokens: list[int], logps: list[float], version: int) -> bool:
        """Append drawn tokens, and return whether the sequence has ended. Tokens after its end are ignored."""
        if self.stop:
            return True
        request = self.request
        old_count = len(self.tokens)
        if not old_count:
            self.version = version
        room = request.limit - old_count
        if room < len(tokens):
            tokens, logps = tokens[:room], logps[:room]
        self.tokens += tokens
        self.logps += logps

        if not self.stop_ids.isdisjoint(tokens):
            first_stop = [token in self.stop_ids for token in tokens].index(True)
            self._end_at(old_count + first_stop + 1)
        length_at_stop_string = request.stops(self.tokens, old_count) if request.stops else None
        if length_at_stop_string:
            self._end_at(length_at_stop_string)
        if not self.stop and len(self.tokens) == request.limit:
            self.stop = "length"
        return bool(self.stop)

    def _end_at(self, length: int) -> None:
        del self.tokens[length:], self.logps[length:]
        self.stop = "end"

    def deliver(self) -> None:
        assert self.stop
        self.future.set_result(Reply(self.tokens, self.logps, self.stop, self.version))


def warp_logits(logits: Tensor, scale_and_top_p: Tensor) -> Tensor:
    """Scale each row of (B, V) logits, and keep only its top-p tokens. `scale_and_top_p` is (B, 2)."""
    scale, top_p = scale_and_top_p.float().split(1, dim=1)
    logits = logits * scale
    ranked = logits.sort(-1, descending=True).values
    probabilities = ranked.softmax(-1)
    # A token is dropped if the likelier ones already reach top-p. Rounding must not drop any at a top-p of 1.
    is_dropped = (probabilities.cumsum(-1) - probabilities >= top_p) & (top_p < 1)
    lowest_kept = ranked.masked_fill(is_dropped, torch.inf).amin(-1, keepdim=True)
    return logits.masked_fill(logits < lowest_kept, -torch.inf)


def draw(logits: Tensor, uniforms: Tensor, any_greedy: bool) -> tuple[Tensor, Tensor]:
    """Draw a token from each row's softmax by inverting its CDF. Returns the tokens and their log-probs.

    `logits` is (B, V). `uniforms` and both results are (B, 1). With `any_greedy`, a negative uniform takes the argmax.
    """
    rows, vocab_size = logits.shape
    probabilities = logits.softmax(-1)
    # Draw a block of the vocabulary, then a token in it. That takes two short sums in fp64 instead of a long one.
    padding = -vocab_size % _BLOCK
    blocks = F.pad(probabilities, (0, padding)) if padding else probabilities
    blocks = blocks.view(rows, -1, _BLOCK)
    block, quantile_in_block = _inverse_cdf(blocks.sum(-1), 1 - uniforms)  # 1 - u is in (0, 1]
    index_in_block, _ = _inverse_cdf(blocks.take_along_dim(block[..., None], 1)[:, 0], quantile_in_block)
    tokens = (block * _BLOCK + index_in_block).clamp(max=vocab_size - 1)
    if any_greedy:
        tokens = torch.where(uniforms < 0, logits.argmax(-1, keepdim=True), tokens)
    return tokens, probabilities.gather(1, tokens).log()


def _inverse_cdf(weights: Tensor, quantiles: Tensor) -> tuple[Tensor, Tensor]:
    """Find the entry of each row of `weights` that holds its quantile, which is in (0, 1].

    Returns the entry's index, and the quantile within that entry. Both are (B, 1).
    """
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    target = quantiles * cumulative[:, -1:]
    index = torch.searchsorted(cumulative, target).clamp(max=weights.shape[1] - 1)
    share_above_target = (cumulative.gather(1, index) - target) / weights.gather(1, index)  # of the entry's weight
    return index, (1 - share_above_target).clamp(1e-12, 1)  # a quantile of 0 could select an entry of weight 0
