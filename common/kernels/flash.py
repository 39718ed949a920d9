"""Variable-length causal attention kernels behind one signature: flash-attn's, torch's, and a reference kernel.

Queries are (T, H, D), keys and values (S, Hkv, D), and the log-sum-exp (H, T). A span's last query lines up with its
last key. `window` counts the keys that a query sees, itself included.
"""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from common.messages import first_line, warn
from common.private import of_torch


class Spans:
    """Where each span's queries and keys start and end: as lists for loops, and as int32 tensors for kernels.

    All four arguments are cumulative lengths that start with 0.
    """

    def __init__(self, query_ends: list[int], key_ends: list[int], cu_queries: Tensor, cu_keys: Tensor) -> None:
        self.bounds = list(zip(query_ends, query_ends[1:], key_ends, key_ends[1:], strict=False))
        """Each span's (query start, query end, key start, key end)."""
        self.cu_queries = cu_queries
        self.cu_keys = cu_keys
        self.masks: dict[int | None, Tensor] = {}  # the reference kernel's cache, by window. A pack's calls share it
        self.max_queries = max(end - start for start, end, _, _ in self.bounds)
        self.max_keys = max(end - start for _, _, start, end in self.bounds)


class Options(NamedTuple):
    scale: float
    window: int | None = None
    softcap: float | None = None


class Kernel(NamedTuple):
    name: str
    serves: Callable[[Tensor, Tensor, Options], bool]  # (q, v, options)
    forward: Callable[..., tuple[Tensor, Tensor]]  # (q, k, v, spans, options) -> out, lse
    backward: Callable[..., tuple[Tensor, Tensor, Tensor]]  # (dout, q, k, v, out, lse, spans, options) -> dq, dk, dv


def _suits_flash(q: Tensor, v: Tensor, options: Options) -> bool:
    width = q.shape[-1]
    return q.dtype in (torch.bfloat16, torch.float16) and width == v.shape[-1] and width % 8 == 0 and width <= 256


def _suits_version_4(q: Tensor, v: Tensor, options: Options) -> bool:
    """Version 4 also takes DeepSeek's heads, whose values are narrower than their keys."""
    if (q.shape[-1], v.shape[-1]) == (192, 128):
        return _suits_flash(q, q, options)
    return _suits_flash(q, v, options)


# The flash-attn packages. Their public functions hide the backward, which attention sinks need, so these are the calls
# under them. Arguments go by name, since their order changes between releases.

MODULES = {2: "flash_attn.flash_attn_interface", 3: "flash_attn_interface", 4: "flash_attn.cute.interface"}


@functools.cache
def installed(version: int) -> Any:
    """Returns the module of this version of flash-attn, or None. Only a broken installation gets a warning."""
    try:
        return importlib.import_module(MODULES[version])
    except Exception as error:  # such as a build for another torch
        is_absent = isinstance(error, ModuleNotFoundError) and error.name and MODULES[version].startswith(error.name)
        if not is_absent:
            warn(f"flash-attn {version} does not import ({first_line(error)}). Using the next best kernel.")
        return None


def _arguments(version: int, spans: Spans, options: Options) -> dict[str, Any]:
    """Returns the arguments that the forward and the backward share."""
    no_window = None if version == 4 else -1
    arguments = {
        "cu_seqlens_q": spans.cu_queries,
        "cu_seqlens_k": spans.cu_keys,
        "max_seqlen_q": spans.max_queries,
        "max_seqlen_k": spans.max_keys,
        "softmax_scale": options.scale,
        "causal": True,
        "window_size_left": options.window - 1 if options.window else no_window,
        "window_size_right": 0,
        "softcap": options.softcap or 0.0,
    }
    if version == 2:
        arguments |= {"dropout_p": 0.0, "alibi_slopes": None}
    return arguments


def _forward(version: int, q: Tensor, k: Tensor, v: Tensor, spans: Spans, options: Options) -> tuple[Tensor, Tensor]:
    library = installed(version)
    arguments = {"q": q, "k": k, "v": v} | _arguments(version, spans, options)
    if version == 4:
        return library._flash_attn_fwd(**arguments, return_lse=True)[:2]
    if version == 3:
        return library._flash_attn_forward(**arguments)[:2]
    return library._flash_attn_varlen_forward(**arguments)[:2]


def _backward(
    version: int,
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    spans: Spans,
    options: Options,
) -> tuple[Tensor, Tensor, Tensor]:
    library = installed(version)
    arguments = _arguments(version, spans, options)
    dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
    arguments |= {"dout": dout, "q": q, "k": k, "v": v, "out": out, "dq": dq, "dk": dk, "dv": dv}
    arguments["deterministic"] = torch.are_deterministic_algorithms_enabled()
    if version == 4:
        return library._flash_attn_bwd(lse=lse, **arguments)
    if version == 3:
        library._flash_attn_backward(softmax_lse=lse, is_causal=arguments.pop("causal"), **arguments)
    else:
        library._flash_attn_varlen_backward(softmax_lse=lse, **arguments)
    return dq, dk, dv


# The copy of FlashAttention 2 inside torch. These two operators are what `varlen_attn` calls.


def _suits_torch(q: Tensor, v: Tensor, options: Options) -> bool:
    return _suits_flash(q, v, options) and not options.softcap


def _torch_arguments(spans: Spans, options: Options) -> dict[str, Any]:
    return {
        "cum_seq_q": spans.cu_queries,
        "cum_seq_k": spans.cu_keys,
        "max_q": spans.max_queries,
        "max_k": spans.max_keys,
        "dropout_p": 0.0,
        "is_causal": True,
        "scale": options.scale,
        "window_size_left": options.window - 1 if options.window else -1,
        "window_size_right": 0,
    }


def _torch_forward(q: Tensor, k: Tensor, v: Tensor, spans: Spans, options: Options) -> tuple[Tensor, Tensor]:
    arguments = _torch_arguments(spans, options)
    return of_torch.flash_attention_forward(q, k, v, return_debug_mask=False, **arguments)[:2]


def _torch_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, spans: Spans, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    rng_state = torch.empty(2, dtype=torch.uint64, device=q.device)  # read only with dropout
    arguments = _torch_arguments(spans, options) | {"rng_state": rng_state, "unused": torch.empty(0, device=q.device)}
    return of_torch.flash_attention_backward(dout, q, k, v, out, lse, **arguments)


# The reference kernel takes one dense tile at a time: a block of queries with the keys that they can see.


def _tiles(spans: Spans, options: Options, device: torch.device) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yields each tile's queries, its keys and its additive mask. torch's causal mask would align top-left."""
    block = 96 if device.type == "cpu" and spans.max_keys < 2048 else 512
    window = options.window
    if window not in spans.masks or spans.masks[window].shape[1] < spans.max_keys:
        spans.masks[window] = _largest_mask(block, spans.max_keys, window, device)
    for query_start, query_end, key_start, key_end in spans.bounds:
        for tile_start in range(query_start, query_end, block):
            tile_end = min(tile_start + block, query_end)
            queries = tile_end - tile_start
            tile_key_end = key_end - (query_end - tile_end)
            tile_key_start = max(key_start, tile_key_end - queries - window + 1) if window else key_start
            keys = tile_key_end - tile_key_start
            mask = spans.masks[window][-queries:, -keys:]
            yield slice(tile_start, tile_end), slice(tile_key_start, tile_key_end), mask


def _largest_mask(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """Returns the mask of the largest tile. Every tile's mask is a bottom-right corner of it."""
    blocked = torch.full((queries, keys), -torch.inf, device=device)
    mask = blocked.triu(keys - queries + 1)
    if window:
        mask += blocked.tril(keys - queries - window)
    return mask


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    """Turns each (T, H, D) into (1, H, T, D) in fp32."""
    return [tensor.float().transpose(0, 1)[None] for tensor in tensors]


def _per_query_head(kv: Tensor, q: Tensor) -> Tensor:
    return kv.repeat_interleave(q.shape[1] // kv.shape[1], dim=1)


def _scores(q: Tensor, k: Tensor, options: Options) -> Tensor:
    scores = q @ _per_query_head(k, q).mT * options.scale
    return options.softcap * torch.tanh(scores / options.softcap) if options.softcap else scores


def plain_tile(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """Attention as all kernels must compute it. Takes (batch, heads, tokens, D), and returns the output and lse."""
    scores = _scores(q, k, options) + mask
    return scores.softmax(-1) @ _per_query_head(v, q), scores.logsumexp(-1)


def _plain_forward(q: Tensor, k: Tensor, v: Tensor, spans: Spans, options: Options) -> tuple[Tensor, Tensor]:
    tokens, heads = q.shape[:2]
    out = q.new_empty(tokens, heads, v.shape[-1])
    lse = q.new_empty(heads, tokens, dtype=torch.float32)
    q, k, v = _heads_first(q, k, v)
    for rows, keys, mask in _tiles(spans, options, q.device):
        tile_out, tile_lse = plain_tile(q[:, :, rows], k[:, :, keys], v[:, :, keys], mask, options)
        out[rows] = tile_out[0].transpose(0, 1)
        lse[:, rows] = tile_lse[0]
    return out, lse


def _plain_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, spans: Spans, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    dq = torch.empty_like(q)
    dk = torch.zeros_like(k, dtype=torch.float32)
    dv = torch.zeros_like(v, dtype=torch.float32)
    by_query = _heads_first(dout, q, out)
    by_key = _heads_first(k, v)
    for rows, keys, mask in _tiles(spans, options, q.device):
        dout, q, out = (tensor[:, :, rows] for tensor in by_query)
        k, v = (tensor[:, :, keys] for tensor in by_key)
        scores = _scores(q, k, options)
        weights = (scores + mask - lse[:, rows, None]).exp()
        dscores = weights * (dout @ _per_query_head(v, q).mT - (dout * out).sum(-1, keepdim=True)) * options.scale
        if options.softcap:
            dscores = dscores * (1 - (scores / options.softcap).square())
        dq[rows] = (dscores @ _per_query_head(k, q))[0].transpose(0, 1)
        dk[keys] += _per_key_head(dscores.mT @ q, k)
        dv[keys] += _per_key_head(weights.mT @ dout, v)
    return dq, dk, dv


def _per_key_head(gradient: Tensor, kv: Tensor) -> Tensor:
    """Sums a gradient (1, H, S, D) over the query heads that share a key head, and returns (S, Hkv, D)."""
    return gradient[0].unflatten(0, (kv.shape[1], -1)).sum(1).transpose(0, 1)


def _flash_attn_kernel(version: int) -> Kernel:
    serves = _suits_version_4 if version == 4 else _suits_flash
    forward = functools.partial(_forward, version)
    backward = functools.partial(_backward, version)
    return Kernel(f"flash-attn {version}", serves, forward, backward)


FLASH_ATTN = {version: _flash_attn_kernel(version) for version in MODULES}
TORCH_FLASH = Kernel("torch flash", _suits_torch, _torch_forward, _torch_backward)
PLAIN = Kernel("plain tiles", lambda q, v, options: True, _plain_forward, _plain_backward)
