"""What a sampler does differently on a CPU and on a GPU, behind functions that are called alike on both.

`ops` is the module of kernels in use. With the CPU's C kernels, decoding is batch-invariant: a token is rounded in the
same way whatever is computed beside it.
"""

from contextlib import AbstractContextManager, nullcontext
from types import ModuleType

import torch
from torch import Tensor, nn

from common.kernels import cpu, delta
from common.kernels.cpu import native, rowwise

_CPU_CACHE_BYTES = 2**22  # of recurrent states, which a CPU works on at a time


class BatchInvariance:
    """Makes the matmuls in a model's layers batch-invariant, where the kernels allow it. It finds the layers once."""

    def __init__(self, model: nn.Module) -> None:
        self._layers = rowwise.layers_with_matrices(model)

    def enabled(self, ops: ModuleType) -> AbstractContextManager[object]:
        return rowwise.row_by_row(self._layers) if ops is cpu else nullcontext()


def batch_invariant_matmuls(ops: ModuleType) -> AbstractContextManager[object]:
    """Like `BatchInvariance`, for matmuls outside any layer. It is too slow to go around a whole model."""
    return rowwise.Tiles() if ops is cpu else nullcontext()


def prefills_with_flash(ops: ModuleType) -> bool:
    """Whether prompts go through flash attention. The C kernels use the decoding kernel, to stay batch-invariant."""
    return ops is not cpu


def may_be_negative(values: Tensor) -> bool:
    """Whether any value may be negative. On a GPU the answer is always yes, because looking would stall the host."""
    return values.is_cuda or bool(values.min() < 0)


def delta_rule_step(inputs: list[Tensor], states: Tensor, rows: Tensor) -> Tensor:
    """Run the delta rule for one token of each sequence, and update `states[rows]` in place. Returns (B, H, Dv).

    `inputs` are q, k, v, g and beta. A CPU takes only as many sequences at a time as have room in its cache.
    """
    at_once = len(rows) if states.is_cuda else max(1, _CPU_CACHE_BYTES // states[0].nbytes)
    chunks = [tensor.split(at_once) for tensor in (rows, *inputs)]
    outputs = []
    for chunk_rows, q, k, v, g, beta in zip(*chunks, strict=True):
        chunk_states = states.index_select(0, chunk_rows)
        outputs.append(delta.one_token(q, k, v, g, beta, chunk_states))
        states.index_copy_(0, chunk_rows, chunk_states)
    return torch.cat(outputs)


def release_threads() -> None:
    """Free the cores that the calling thread computes on, before another thread takes over the work."""
    native.release_threads()
