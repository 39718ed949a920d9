"""The gated delta rule (arXiv:2412.06464) over sequences laid end to end: flash-linear-attention's, and a reference.

For each head, S <- exp(g) S, then S <- S + k (beta (v - k S))^T, and the output is q S. Queries and keys, (T, H, Dk),
are first scaled to length 1, and queries again by Dk^-0.5. Values are (T, H, Dv), and `g` and `beta` (T, H). Each
sequence has a state, (H, Dk, Dv) in fp32, which goes in and comes out. Gradients flow through both.
"""

import functools
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.distributed import put
from common.messages import first_line, warn

CHUNK = 64

Scan = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, list[int]], tuple[Tensor, Tensor]]
"""(q, k, v, g, beta, states, lengths) -> outputs, states"""


def _normalised(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """Returns q at length Dk^-0.5 and k at length 1, both in fp32."""
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q.float(), k.float()))
    return q * q.shape[-1] ** -0.5, k


def one_token(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor) -> Tensor:
    """Advances each sequence by one token, and returns the outputs. `states` are changed in place."""
    q, k = _normalised(q, k)
    states.mul_(g.exp()[..., None, None])
    read_by_query, read_by_key = (torch.stack([q, k], -2) @ states).unbind(-2)
    written = beta[..., None] * (v - read_by_key)
    states.addcmul_(k[..., None], written[..., None, :])
    return (read_by_query + (q * k).sum(-1, keepdim=True) * written).to(v.dtype)


class _Chunks(NamedTuple):
    """Sequences cut into chunks, and ordered in rounds: round n has chunk n of every sequence that is long enough."""

    order: np.ndarray  # the sequences, longest first, which is their order in each round
    round_sizes: list[int]  # the chunks in each round
    tokens: np.ndarray  # (chunks * CHUNK,): the token in each slot, or 0 in the padding
    is_real: np.ndarray  # (chunks * CHUNK,): False in the padding

    @classmethod
    def of(cls, lengths: list[int]) -> "_Chunks":
        order = np.argsort(np.negative(lengths), kind="stable")
        rounds = [[n for n in order if lengths[n] > start] for start in range(0, max(lengths), CHUNK)]
        round_sizes = [len(sequences) for sequences in rounds]
        sequence_of_chunk = np.concatenate(rounds)
        round_of_chunk = np.repeat(np.arange(len(rounds)), round_sizes)
        ends = np.cumsum(lengths)
        chunk_starts = (ends - lengths)[sequence_of_chunk] + round_of_chunk * CHUNK
        tokens = chunk_starts[:, None] + np.arange(CHUNK)
        is_real = tokens < ends[sequence_of_chunk, None]
        return cls(order, round_sizes, np.where(is_real, tokens, 0).ravel(), is_real.ravel())

    def slots(self) -> np.ndarray:
        """Returns the slot of each token, (T,)."""
        return np.flatnonzero(self.is_real)[np.argsort(self.tokens[self.is_real])]


def _in_chunks(chunks: _Chunks, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> list[Tensor]:
    """Returns the inputs as (chunks, H, CHUNK, D) in fp32, with q and k normalised. For g and beta, D is 1."""
    index = put(chunks.tokens, q.device)
    # With g and beta at 0, the padding neither decays the state nor writes to it.
    g, beta = (x.float().index_select(0, index) * put(chunks.is_real, q.device)[:, None] for x in (g, beta))
    q, k, v = (x.index_select(0, index) for x in (*_normalised(q, k), v.float()))
    return [x.unflatten(0, (-1, CHUNK)).transpose(1, 2).contiguous() for x in (q, k, v, g[..., None], beta[..., None])]


def plain(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, lengths: list[int]
) -> tuple[Tensor, Tensor]:
    """The reference kernel. What the tokens of a chunk write solves a triangular system, so only states need a loop."""
    dtype = v.dtype
    chunks = _Chunks.of(lengths)
    q, k, v, g, beta = _in_chunks(chunks, q, k, v, g, beta)

    # Within each chunk, all at once. The pairwise decay has no clamp, whose gradient at its bound varies by release.
    log_decay = g.cumsum(2)  # (chunks, H, CHUNK, 1): since the chunk's start
    pairwise_decay = (log_decay - log_decay.mT).tril().exp().tril()
    system = (k @ k.mT) * (beta * pairwise_decay)
    scores = (q @ k.mT) * pairwise_decay
    identity = torch.eye(CHUNK, device=q.device).expand_as(system)
    inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True) * beta.mT
    state_readers = torch.cat([(inverse * log_decay.mT.exp()) @ k, q * log_decay.exp()], 2)  # keys, then queries
    solved_values = inverse @ v
    keys_at_end = k * (log_decay[:, :, -1:] - log_decay).exp()
    chunk_decay = log_decay[:, :, -1:].exp()

    # From chunk to chunk, one round at a time. The shortest sequences are last, and drop out as they end.
    states = states.index_select(0, put(chunks.order, q.device))
    by_round = [x.split(chunks.round_sizes) for x in (solved_values, state_readers, keys_at_end, chunk_decay)]
    written = []
    read = []
    ended_states = []
    for values, readers, keys, decay in zip(*by_round, strict=True):
        if len(values) < len(states):
            states, ended = states.split([len(values), len(states) - len(values)])
            ended_states.append(ended)
        read_by_keys, read_by_queries = (readers @ states).chunk(2, 2)
        written.append(values - read_by_keys)
        read.append(read_by_queries)
        states = torch.addcmul(keys.mT @ written[-1], states, decay)

    # Back to the order of the inputs.
    out = (torch.cat(read) + scores @ torch.cat(written)).transpose(1, 2).flatten(0, 1)
    states = torch.cat([states, *reversed(ended_states)]).index_select(0, put(np.argsort(chunks.order), q.device))
    return out.index_select(0, put(chunks.slots(), q.device)).to(dtype), states


@functools.cache
def fastest(device_type: str, dtype: torch.dtype) -> Scan:
    """Returns flash-linear-attention's kernel where it can run, and otherwise the reference kernel."""
    if device_type != "cuda" or dtype == torch.float32:
        return plain
    try:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    except (ImportError, RuntimeError) as error:
        warn(f"Linear attention runs in plain torch, far slower ({first_line(error)}). Install flash-linear-attention.")
        return plain

    def fla(
        q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, lengths: list[int]
    ) -> tuple[Tensor, Tensor]:
        ends = [0, *accumulate(lengths)]
        inputs = {"q": q, "k": k, "v": v, "g": g, "beta": beta.to(v.dtype)}
        out, states = chunk_gated_delta_rule(
            **{name: tensor[None].contiguous() for name, tensor in inputs.items()},
            initial_state=states,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=put(ends, q.device),
            cu_seqlens_cpu=torch.tensor(ends),  # or the kernel would read them back from the device, in every layer
        )
        return out[0], states

    return fla
