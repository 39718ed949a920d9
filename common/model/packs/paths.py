"""Which keys each token of a pack attends to, in the form that attention kernels take.

A *span* is a run of tokens that the pack stores together: the end of one sequence. A kernel takes each span's queries
with a gathered copy of the keys of its whole path. Many spans under one long opening would gather that opening many
times, so they go to the kernel a few at a time.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common import distributed
from common.kernels.flash import Spans

KEYS_PER_TOKEN = 4  # a kernel call gathers up to this many keys for each token in the pack


class KernelCall(NamedTuple):
    """Some consecutive spans."""

    queries: slice  # of the pack's tokens
    spans: Spans
    key_index: Tensor | None  # for each key that the spans count, its token's index. None means key i is token i


class Paths(NamedTuple):
    """The part of a pack that attention needs. `deltanet.Tree` explains `branches`."""

    calls: list[KernelCall]
    branches: dict[int, int] | None = None  # for linear attention: each span's first token -> its parent, or -1


def without_gathering(span_lengths: list[int], device: torch.device) -> list[KernelCall]:
    """For spans that share nothing, so that each is its own path."""
    return [KernelCall(slice(None), _spans(span_lengths, span_lengths, device), key_index=None)]


def gathering(
    span_lengths: list[int], paths: list[np.ndarray], most_keys: int, device: torch.device
) -> list[KernelCall]:
    """Calls of up to `most_keys` keys, or else of one span. `paths` has the indices of each span's keys."""
    span_starts = [0, *accumulate(span_lengths)]
    path_lengths = [len(path) for path in paths]
    calls = []
    masks: dict[int | None, Tensor] = {}
    for part in _in_parts(path_lengths, most_keys):
        queries = slice(span_starts[part.start], span_starts[part.stop])
        spans = _spans(span_lengths[part], path_lengths[part], device)
        spans.masks = masks
        calls.append(KernelCall(queries, spans, distributed.put(np.concatenate(paths[part]), device)))
    return calls


def _in_parts(sizes: list[int], limit: int) -> Iterator[slice]:
    """Consecutive parts whose sizes add up to `limit` at most. None is empty."""
    start = 0
    total = 0
    for index, size in enumerate(sizes):
        if total and total + size > limit:
            yield slice(start, index)
            start = index
            total = 0
        total += size
    yield slice(start, len(sizes))


def _spans(query_counts: list[int], key_counts: list[int], device: torch.device) -> Spans:
    query_ends = [0, *accumulate(query_counts)]
    key_ends = [0, *accumulate(key_counts)]
    cu_queries, cu_keys = (distributed.put(np.array(ends, np.int32), device) for ends in (query_ends, key_ends))
    return Spans(query_ends, key_ends, cu_queries, cu_keys)
