"""The gated delta rule (arXiv:2412.06464) over sequences laid end to end: flash-linear-attention's, and a plain twin.

For each head, S <- exp(g) S, then S <- S + k (beta (v - k S))^T, and the output is q S. Queries and keys, (T, H, Dk),
are first scaled to length 1, and queries again by Dk^-0.5. Values are (T, H, Dv), and `g` and `beta` (T, H). Each
sequence has a state, (H, Dk, Dv) in fp32, which goes in and comes out, and both are differentiated.
"""

import functools
from collections.abc import Callable
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from common.distributed import put
from common.messages import first_line, warn

CHUNK = 64

Scan = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, list[int]], tuple[Tensor, Tensor]]
"""(q, k, v, g, beta, states, lengths) -> outputs, states"""


def _unit(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q.float(), k.float()))
    return q * q.shape[-1] ** -0.5, k


def one_token(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor) -> Tensor:
    """Of each sequence. It changes `states` in place."""
    q, k = _unit(q, k)
    by_query, by_key = (torch.stack([q, k], -2) @ states.mul_(g.exp()[..., None, None])).unbind(-2)
    written = beta[..., None] * (v - by_key)
    states.addcmul_(k[..., None], written[..., None, :])
    return (by_query + (q * k).sum(-1, keepdim=True) * written).to(v.dtype)


def plain(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, lengths: list[int]
) -> tuple[Tensor, Tensor]:
    """Within a chunk, what each token writes is a triangular system. Only the states go from chunk to chunk."""
    order, ends, dtype = np.argsort(np.negative(lengths), kind="stable"), np.cumsum(lengths), v.dtype
    rounds = [[n for n in order if lengths[n] > start] for start in range(0, max(lengths), CHUNK)]
    owners, sizes = np.concatenate(rounds), list(map(len, rounds))
    tokens = (
        (ends - lengths)[owners, None] + np.repeat(np.arange(len(rounds)), sizes)[:, None] * CHUNK + np.arange(CHUNK)
    )
    is_real = (tokens < ends[owners, None]).ravel()
    gather = put(np.where(is_real, tokens.ravel(), 0), q.device)
    g, beta = (
        x.float().index_select(0, gather) * put(is_real, q.device)[:, None] for x in (g, beta)
    )  # padding writes 0
    q, k, v = (x.index_select(0, gather) for x in (*_unit(q, k), v.float()))
    q, k, v, g, beta = (
        x.unflatten(0, (-1, CHUNK)).transpose(1, 2).contiguous() for x in (q, k, v, g[..., None], beta[..., None])
    )

    decay = g.cumsum(2)  # (chunks, H, CHUNK, 1)
    between = (decay - decay.mT).tril().exp().tril()  # no clamp, whose gradient at its bound varies by release
    system, seen = (k @ k.mT) * (beta * between), (q @ k.mT) * between
    identity = torch.eye(CHUNK, device=q.device).expand_as(system)
    inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True) * beta.mT
    readers = torch.cat([(inverse * decay.mT.exp()) @ k, q * decay.exp()], 2)
    parts = inverse @ v, readers, k * (decay[:, :, -1:] - decay).exp(), decay[:, :, -1:].exp()
    states, written, read, finals = states.index_select(0, put(order, q.device)), [], [], []
    for values, reader, keys, kept in zip(*(part.split(sizes) for part in parts), strict=True):
        if len(values) < len(states):
            states, ended = states.split([len(values), len(states) - len(values)])
            finals.append(ended)
        known, from_before = (reader @ states).chunk(2, 2)
        written.append(values - known)
        read.append(from_before)
        states = torch.addcmul(keys.mT @ written[-1], states, kept)
    out = (torch.cat(read) + seen @ torch.cat(written)).transpose(1, 2).flatten(0, 1)
    places = np.flatnonzero(is_real)[np.argsort(tokens.ravel()[is_real])]
    states = torch.cat([states, *finals[::-1]]).index_select(0, put(np.argsort(order), q.device))
    return out.index_select(0, put(places, q.device)).to(dtype), states


@functools.cache
def fastest(device_type: str, dtype: torch.dtype) -> Scan:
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
            cu_seqlens_cpu=torch.tensor(ends),  # or it would read them back from the device, in every layer
        )
        return out[0], states

    return fla
