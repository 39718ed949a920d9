"""The sampler's keys and values. A prompt's are stored once for its group, and each sequence stores only its own."""

from types import ModuleType

import torch
from torch import Tensor, nn

from common.attention import Attend
from common.flash import Options
from common.kernels import twins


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

    Each tensor has one entry for each running sequence. `cached` counts its own tokens before this step, and `member`
    is its number within its group. Off the CPU nothing here reads a value back, so a CUDA graph can hold it.
    """

    def __init__(
        self,
        cache: KVCache,
        ops: ModuleType,
        prompt_slot: Tensor,
        prompt_length: Tensor,
        cached: Tensor,
        member: Tensor,
    ) -> None:
        self._cache, self._ops = cache, ops
        self._prompt_slot, self._prompt_length, self._cached, self._member = prompt_slot, prompt_length, cached, member
        self._slot = torch.arange(len(cached), device=cached.device)
        self._ranges: dict[int | None, list[Tensor]] = {}
        self._masks: dict[int | None, list[Tensor]] = {}

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options, sinks: Tensor | None
    ) -> Tensor:
        index = self._cache.layers[layer]
        prompts, own = self._cache.prompts[index], self._cache.own[index]
        own[0][self._slot, :, self._cached], own[1][self._slot, :, self._cached] = k, v
        if options.window not in self._ranges:
            ends = self._cached + 1
            first = (self._prompt_length + ends - options.window).clamp(min=0) if options.window else 0 * ends
            self._ranges[options.window] = [
                first,
                self._prompt_length,
                (first - self._prompt_length).clamp(min=0),
                ends,
            ]
        ranges = self._ranges[options.window]
        if self._ops is twins and q.device.type == "cpu" and not options.softcap:
            parts = self._on_cpu(q, prompts, own, options)
        else:
            parts = [
                self._ops.decode_attention(q, *prompts, self._prompt_slot, *ranges[:2], options),
                self._ops.decode_attention(q, *own, self._slot, *ranges[2:], options),
            ]
        out, lse = (torch.cat(values) for values in zip(*parts, strict=True))  # (parts, B, H, D) and (parts, B, H)
        logits = lse if sinks is None else torch.cat([lse, sinks.float().expand_as(lse[:1])])
        return (out * logits.softmax(0)[: len(out), :, :, None]).sum(0).to(q.dtype)

    def _on_cpu(self, q: Tensor, prompts: Tensor, own: Tensor, options: Options) -> list[tuple[Tensor, Tensor]]:
        """Without the C kernels: two fused calls and no copy of the cache. Queries that share keys share a call."""
        count, heads, width = q.shape
        kv_heads, slot, member = own.shape[2], self._prompt_slot, self._member
        if options.window not in self._masks:
            first, last, own_first, own_last = self._ranges[options.window]
            bounds = first.new_zeros(2, int(slot.max()) + 1, int(member.max()) + 1)
            bounds[0][slot, member], bounds[1][slot, member] = first, last
            self._masks[options.window] = [
                twins.range_mask(bounds[0], bounds[1], int(last.max())).repeat_interleave(heads // kv_heads, 1)[
                    :, None
                ],
                twins.range_mask(own_first, own_last, int(own_last.max()))[:, None, None],
            ]

        def attend(queries: Tensor, store: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
            keys, values = store[:, : len(mask), :, : mask.shape[-1]]
            sdpa = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
            return sdpa(queries, keys, values, attn_mask=mask, scale=options.scale)

        prompt_mask, own_mask = self._masks[options.window]
        q = q.reshape(count, kv_heads, -1, width)
        grouped = q.new_zeros(len(prompt_mask), kv_heads, prompt_mask.shape[2] // q.shape[2], *q.shape[2:])
        grouped[slot, :, member] = q
        shared = attend(grouped.flatten(2, 3), prompts, prompt_mask)
        shared_out, shared_lse = (value.unflatten(2, grouped.shape[2:4])[slot, :, member] for value in shared)
        parts = (shared_out, shared_lse), attend(q, own, own_mask)
        return [(out.reshape(1, count, heads, width), lse.reshape(1, count, heads)) for out, lse in parts]
