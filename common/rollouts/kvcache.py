"""The sampler's keys and values. A prompt's are stored once for its group, and each sequence stores only its own."""

from types import ModuleType

import torch
from torch import Tensor, nn

from common.kernels.flash import Options
from common.model.attention import Attend


class KVCache:
    """Running sequences fill slots 0 to n - 1. `layers` lists the attention modules; all have one (Hkv, D) shape."""

    def __init__(
        self, layers: list[nn.Module], like: Tensor, prompts: tuple[int, int], sequences: tuple[int, int]
    ) -> None:
        """`like` is one token's keys. `prompts` and `sequences` are each (slots, tokens in a slot)."""
        heads, width = like.shape
        self.layers = {layer: index for index, layer in enumerate(layers)}
        self.prompts = like.new_zeros(len(layers), 2, prompts[0], heads, prompts[1], width)
        self.own = like.new_zeros(len(layers), 2, sequences[0], heads, sequences[1], width)

    def recording(self, attend: Attend, slots: Tensor, positions: Tensor, tokens: Tensor) -> Attend:
        """For the prefill: `attend`, and also store the keys and values of `tokens` at (`slots`, `positions`)."""

        def record(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options, sinks: Tensor | None) -> Tensor:
            for store, new in zip(self.prompts[self.layers[layer]], (k, v), strict=True):
                store[slots, :, positions] = new[tokens]
            return attend(layer, q, k, v, options, sinks)

        return record

    def move(self, source: int, target: int, length: int) -> None:
        self.own[:, :, target, :, :length] = self.own[:, :, source, :, :length]


class DecodeAttention:
    """The `Attend` of one decoding step: attention to the prompt and to the sequence's own tokens, merged.

    Each tensor has one entry for each running sequence. `cached` counts its own tokens before this step.
    Nothing here reads a value back, so a CUDA graph can hold it.
    """

    def __init__(
        self, cache: KVCache, ops: ModuleType, prompt_slot: Tensor, prompt_length: Tensor, cached: Tensor
    ) -> None:
        self._cache, self._ops = cache, ops
        self._prompt_slot, self._prompt_length, self._cached = prompt_slot, prompt_length, cached
        self._slot = torch.arange(len(cached), device=cached.device)
        self._ranges: dict[int | None, list[Tensor]] = {}

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options, sinks: Tensor | None
    ) -> Tensor:
        index = self._cache.layers[layer]
        prompts, own = self._cache.prompts[index], self._cache.own[index]
        own[0][self._slot, :, self._cached], own[1][self._slot, :, self._cached] = k, v
        if options.window not in self._ranges:
            ends = self._cached + 1
            first = (self._prompt_length + ends - options.window).clamp(min=0) if options.window else 0 * ends
            own_first = (first - self._prompt_length).clamp(min=0)
            self._ranges[options.window] = [first, self._prompt_length, own_first, ends]
        ranges = self._ranges[options.window]
        parts = [
            self._ops.decode_attention(q, *prompts, self._prompt_slot, *ranges[:2], options),
            self._ops.decode_attention(q, *own, self._slot, *ranges[2:], options),
        ]
        out, lse = (torch.cat(values) for values in zip(*parts, strict=True))  # (parts, B, H, D) and (parts, B, H)
        logits = lse if sinks is None else torch.cat([lse, sinks.float().expand_as(lse[:1])])
        return (out * logits.softmax(0)[: len(out), :, :, None]).sum(0).to(q.dtype)
