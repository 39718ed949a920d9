"""What a token costs in a model, in FLOPs and in memory, and so how many tokens a pack on a GPU should have."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from common import memory
from common.kernels.hardware import PACK_TOKENS
from common.model.packs.packing import Pack

MOST_TOKENS = 65_536  # in a pack by default, however small the model is
_TOKEN_MULTIPLE = 2048  # a pack's default size is rounded down to a multiple of it
# The work to aim for in each layer. It takes an H100 7.5 ms, which is longer than the host needs to launch a layer's
# forward and backward pass.
_TARGET_FLOPS_PER_LAYER = 3e12
_SHARE_OF_FREE_MEMORY = 0.6  # for activations. The rest is for the estimate's error, a reference and a sampler
_COPIES_IF_TRAINED = 4  # the weight, its gradient, and AdamW's two moments


class Arithmetic(NamedTuple):
    """The sizes of a model from which its FLOPs and its memory follow."""

    layers: int
    weights: float  # the weights in the blocks that one token is multiplied by
    trained_weights: float  # how many of those get a gradient
    head_weights: int
    trained_head_weights: int
    attention_width: int  # the queries' features, summed over the layers with full attention
    activation_bytes: float  # what one token keeps for the backward pass, roughly
    state_bytes: int  # weights, gradients and AdamW's state, if nothing is sharded

    @classmethod
    def of(cls, model: Any, blocks: list[nn.Module], activation_checkpointing: bool) -> "Arithmetic":
        """Measure a `Model` that is not yet sharded."""
        experts_per_token = getattr(model.config, "num_experts_per_tok", None) or 1
        # For each parameter of experts, the fraction of it that one token uses.
        expert_shares = {
            parameter: experts_per_token / layer.count
            for layer in model.experts
            for parameter in layer.module.parameters()
        }
        matrices = [parameter for block in blocks for parameter in block.parameters() if parameter.dim() > 1]

        def weights_per_token(parameters: Iterable[Tensor]) -> float:
            return sum(parameter.numel() * expert_shares.get(parameter, 1) for parameter in parameters)

        # About one value is kept for each input and output of a matrix. An adapter adds none to its layer's.
        adapters = {parameter for name, parameter in model.named_parameters() if ".lora_" in name}
        kept_values = 0
        for matrix in matrices:
            if matrix not in adapters:
                uses = experts_per_token if matrix in expert_shares else 1
                kept_values += (matrix.shape[-1] + matrix.shape[-2]) * uses
        if activation_checkpointing:  # then only one block's values are kept, and each block's input
            kept_values = kept_values // max(1, len(blocks)) + len(blocks) * model.config.hidden_size

        head = model.output_layer.weight
        return cls(
            layers=max(1, len(blocks)),
            weights=weights_per_token(matrices),
            trained_weights=weights_per_token(matrix for matrix in matrices if matrix.requires_grad),
            head_weights=head.numel(),
            trained_head_weights=head.numel() if head.requires_grad else 0,
            attention_width=_query_width(model.config) * (len(blocks) - len(model.recurrent)),
            activation_bytes=model.dtype.itemsize * kept_values,
            state_bytes=state_bytes(model),
        )

    def flops(self, pack: Pack, with_backward: bool) -> float:
        """A pack's useful FLOPs. Padding, repeats, recomputation and linear attention's recurrence are left out."""
        tokens, pairs = pack.useful_work
        return self.flops_of(tokens, len(pack.targets), pairs, with_backward)

    def flops_of(self, tokens: float, trained: float, pairs: float, with_backward: bool = True) -> float:
        """The FLOPs for `tokens` tokens, of which `trained` reach the head, and for `pairs` query-key pairs."""
        matmuls = 2 * (self.weights * tokens + self.head_weights * trained)  # 2 FLOPs for a multiply-add
        attention = 4 * self.attention_width * pairs  # two products (with the keys, then the values), at 2 FLOPs each
        if not with_backward:
            return matmuls + attention
        weight_gradients = 2 * (self.trained_weights * tokens + self.trained_head_weights * trained)
        # Input gradients cost the matmuls once more, and attention's backward pass costs twice its forward pass.
        return 2 * matmuls + weight_gradients + 3 * attention

    def gpu_pack_tokens(self, device_bytes: float, is_quantised: bool = False) -> int:
        """Enough tokens that the GPU never waits for the host to launch a layer, or fewer if memory is short."""
        least = _TOKEN_MULTIPLE if is_quantised else PACK_TOKENS["cuda"]  # whoever quantises has no memory to spare
        flops_per_token = max(1, self.flops_of(tokens=1, trained=0, pairs=0))
        tokens_to_keep_busy = _TARGET_FLOPS_PER_LAYER * self.layers / flops_per_token
        tokens = int(min(MOST_TOKENS, tokens_to_keep_busy, self.tokens_that_fit(device_bytes, shards=1)))
        return max(least, tokens // _TOKEN_MULTIPLE * _TOKEN_MULTIPLE)

    def tokens_that_fit(self, device_bytes: float, shards: int) -> int:
        """A cautious estimate of the tokens that one rank can train on at once, if `shards` ranks divide the state."""
        bytes_for_activations = _SHARE_OF_FREE_MEMORY * (memory.USABLE * device_bytes - self.state_bytes / shards)
        return int(bytes_for_activations / max(1, self.activation_bytes))


def _query_width(config: Any) -> int:
    """The features of one layer's queries, over all heads."""
    heads = getattr(config, "num_attention_heads", 0)
    if not heads:
        return 0
    head_dim = vars(config).get("head_dim") or config.hidden_size // heads
    return heads * head_dim


def state_bytes(model: nn.Module) -> int:
    return sum(weight.nbytes * (_COPIES_IF_TRAINED if weight.requires_grad else 1) for weight in model.parameters())
