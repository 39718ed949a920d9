"""What a token costs in a model, in FLOPs and in memory, and so how many tokens a pack should have."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from common import memory
from common.model.packing import Pack

PACK_TOKENS = {"cpu": 1280, "cuda": 8192}
"""By default. A small model on a GPU gets more, up to `_MOST_TOKENS`."""
_MOST_TOKENS = 65_536
_FLOPS_IN_A_LAYER = 3e12  # 7.5 ms of an H100: more than the host needs to issue a layer's forward and backward pass
_SHARE_OF_FREE_MEMORY = 0.6  # for activations. The rest is for the estimate's error, a reference and a sampler


class Arithmetic(NamedTuple):
    layers: int
    weights: float  # of the blocks, that one token is multiplied by
    trained_weights: float  # those of them that get a gradient
    head_weights: int
    trains_head: bool
    attention_width: int  # of the queries, over all layers with full attention
    activation_bytes: float  # that one token keeps for the backward pass, roughly
    state_bytes: int  # of weights, gradients and AdamW, if nothing is sharded

    @classmethod
    def of(cls, model: Any, blocks: list[nn.Module], recomputes: bool) -> "Arithmetic":
        """Before the model is sharded."""
        config = model.config
        chosen = getattr(config, "num_experts_per_tok", None) or 1
        stacked = {p: chosen / each.count for each in model.experts for p in each.module.parameters()}
        matrices = [p for block in blocks for p in block.parameters() if p.dim() > 1]

        def used(parameters: Iterable[Tensor]) -> float:
            return sum(p.numel() * stacked.get(p, 1) for p in parameters)

        heads = getattr(config, "num_attention_heads", 0)
        width = heads and heads * (vars(config).get("head_dim") or config.hidden_size // heads)
        # About one value is kept for each input and output of a matrix. An adapter shares its layer's.
        wide = [p for p in matrices if not model.lora or model.lora.rank not in p.shape[-2:]]
        features = sum((p.shape[-1] + p.shape[-2]) * (chosen if p in stacked else 1) for p in wide)
        if recomputes:
            features = features // max(1, len(blocks)) + len(blocks) * config.hidden_size
        return cls(
            layers=max(1, len(blocks)),
            weights=used(matrices),
            trained_weights=used(p for p in matrices if p.requires_grad),
            head_weights=model.output_layer.weight.numel(),
            trains_head=model.output_layer.weight.requires_grad,
            attention_width=width * (len(blocks) - len(model.recurrent)),
            activation_bytes=model.dtype.itemsize * features,
            state_bytes=sum(p.nbytes * (4 if p.requires_grad else 1) for p in model.parameters()),
        )

    def flops(self, pack: Pack, with_backward: bool) -> float:
        """The useful ones: none for padding or recomputation, and of linear attention only its projections'."""
        spans = [(end - start, last_key - first_key) for start, end, first_key, last_key in pack.spans.bounds]
        if pack.layout == "padded":  # its queries' bounds include the padding
            spans = [(keys, keys) for _, keys in spans]
        tokens = sum(queries for queries, _ in spans)
        pairs = sum(queries * (keys - queries / 2) for queries, keys in spans)  # of a query and a key that it sees
        return self.flops_of(tokens, len(pack.targets), pairs, with_backward)

    def flops_of(self, tokens: float, trained: float, pairs: float, with_backward: bool = True) -> float:
        forward = 2 * (self.weights * tokens + self.head_weights * trained)
        for_weights = 2 * (self.trained_weights * tokens + self.head_weights * self.trains_head * trained)
        attention = 4 * self.attention_width * pairs
        return 2 * forward + for_weights + 3 * attention if with_backward else forward + attention

    def gpu_pack_tokens(self, device_bytes: float) -> int:
        """Enough that the host issues a layer faster than the GPU computes it, where the activations fit."""
        room = _SHARE_OF_FREE_MEMORY * (memory.USABLE * device_bytes - self.state_bytes)
        wanted = min(_MOST_TOKENS, _FLOPS_IN_A_LAYER * self.layers / max(1, self.flops_of(1, 0, 0)))
        tokens = int(min(wanted, room / max(1, self.activation_bytes)))
        return max(PACK_TOKENS["cuda"], tokens // 2048 * 2048)


def cpu_pack_tokens(longest_sample: int | None) -> int:
    """Short samples get half a pack, so that a run which needs little memory for them takes little."""
    usual = PACK_TOKENS["cpu"]
    return usual // 2 if longest_sample and longest_sample <= usual // 4 else usual
