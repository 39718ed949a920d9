"""The sampler's KV cache, in pages of one token, and attention over it. Sequences with one prefix share its pages.

Linear attention has a recurrent state in place of keys and values. Each running sequence has a state, and each saved
prefix has a snapshot of one.
"""

import bisect
from collections import defaultdict
from collections.abc import Collection
from itertools import chain
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn

from common.data.groups import shared_length_of_arrays
from common.distributed import put
from common.kernels import delta, reference
from common.kernels.checks import Shape
from common.kernels.decoding import delta_rule_step
from common.kernels.flash import Options
from common.model import Model, quantisation
from common.model.layers.attention import Attend
from common.model.layers.deltanet import Inputs
from common.model.vision.two_way import TwoWay

_STATES_COPIED_AT_ONCE = 64
BURST_TOKENS = 16  # the most tokens that a sequence draws in one launch (a burst), and takes new pages for at a time
# Allowances for temporary tensors, over all the copies that are alive at once.
_BYTES_PER_LOGIT = 16
_PREFILL_BYTES_PER_HIDDEN_VALUE = 48

Pages = np.ndarray
"""(pools, tokens): the page of each token of a sequence. Page 0 stands for none, and takes the writes of idle rows."""


class PoolSpec(NamedTuple):
    """What an attention layer caches. Layers with equal specs share a pool of pages."""

    window: int | None
    heads: int
    width: int
    dtype: torch.dtype


class CacheLayout:
    """The pools that a model's cache has, and the pages and bytes that they take."""

    def __init__(
        self,
        layers: dict[nn.Module, PoolSpec],
        states: dict[nn.Module, list[Tensor]],
        longest: int,
        shapes: Collection[Shape] = (),
    ) -> None:
        self.longest = longest
        """The most tokens in one sequence."""
        self.states = states
        """An example of each recurrent layer's state."""
        self.shapes = shapes
        """The shapes that the decoding kernel will meet."""
        self.state_bytes_per_row = 2 * sum(part.nbytes for part in chain(*states.values()))  # a state and a snapshot
        self.pools: dict[PoolSpec, list[nn.Module]] = defaultdict(list)
        for layer, spec in layers.items():
            self.pools[spec].append(layer)

    def pool_pages(self, spec: PoolSpec, tokens: int, rows: int) -> int:
        """The pages that a pool needs to hold `tokens` tokens of `rows` sequences."""
        if not spec.window:
            return tokens
        # A sliding window's pool has room for one whole prompt beside the windows.
        return min(tokens, self.longest + rows * (2 * spec.window + 2 * BURST_TOKENS))

    def bytes(self, tokens: int, rows: int) -> int:
        total = rows * self.state_bytes_per_row
        for spec, layers in self.pools.items():
            page_bytes = 2 * len(layers) * spec.heads * spec.width * spec.dtype.itemsize  # keys and values
            total += page_bytes * self.pool_pages(spec, tokens, rows)
        return total

    def tokens_within(self, budget: float, wanted: int, rows: int) -> int:
        """The most tokens, up to `wanted`, that `budget` bytes hold, but never fewer than one sequence has."""
        # `bytes` grows with the tokens, so the number of sizes that fit is also the largest size that fits.
        fitting = bisect.bisect(range(1, wanted + 1), budget, key=lambda tokens: self.bytes(tokens, rows))
        return max(self.longest, fitting)


def working_bytes(model: Model, rows: int) -> int:
    """The memory for the logits of `rows` sequences, and for the activations of one prefill or of one image."""
    quantised_layers = quantisation.layers(model.hf).values() if model.quantize else ()
    dequantised = [layer.in_features * layer.out_features for layer in quantised_layers]
    logit_bytes = _BYTES_PER_LOGIT * rows * model.config.vocab_size
    prefill_bytes = _PREFILL_BYTES_PER_HIDDEN_VALUE * model.pack_tokens * model.config.hidden_size
    prefill_bytes += model.dtype.itemsize * max(dequantised, default=0)  # one weight at a time
    return logit_bytes + max(prefill_bytes, model.vision.working_bytes if model.vision else 0)


def cache_size(model: Model, layout: CacheLayout, rows: int, spare: float, tokens: int | None) -> tuple[int, int]:
    """The tokens and the batch size of a cache that fits in `spare` bytes, beside its working memory.

    The cache is no larger than `rows` sequences can need, and recurrent states get half of the memory at most.
    `tokens` is the user's choice, if there is one, and is used even if it does not fit.
    """
    spare -= working_bytes(model, rows)
    if layout.state_bytes_per_row:
        rows = max(1, min(rows, int(spare / 2 / layout.state_bytes_per_row)))
    wanted = rows * layout.longest
    tokens = tokens or layout.tokens_within(spare, wanted, rows)
    return min(tokens, wanted), rows


class _PagePool:
    """The reference counts and the free list of one pool. Its pages are numbered from 1."""

    def __init__(self, size: int, window: int | None) -> None:
        self.size = size
        self.window = window
        self.ref_counts = np.zeros(1 + size, np.int32)
        self.free_count = size
        self._free = np.arange(size, 0, -1, dtype=np.int32)  # a stack, whose top is at `free_count`

    def pop_free(self, count: int) -> np.ndarray:
        self.free_count -= count
        return self._free[self.free_count : self.free_count + count][::-1]

    def release(self, pages: np.ndarray) -> None:
        """Drop one reference for each entry of `pages`, and overwrite the entries with 0."""
        used = pages[pages > 0]
        np.subtract.at(self.ref_counts, used, np.int32(1))  # several rows may give up the same page
        freed = np.sort(used[self.ref_counts[used] == 0])
        freed = freed[np.diff(freed, prepend=0) > 0]  # each page once
        self._free[self.free_count : self.free_count + len(freed)] = freed[::-1]
        self.free_count += len(freed)
        pages[:] = 0


class _LayerStore(NamedTuple):
    pool: int
    keys: Tensor  # (pages, Hkv, D)
    values: Tensor


class KVCache:
    """Reference-counted pages, held by running sequences and by saved prefixes, which stay until pages run out.

    The page table has a row for each running sequence: `batch_size` that are decoded, and `prefill_only_rows` more.
    The host keeps the table in `pages`, and `upload` brings the device's copy, `table`, up to date.
    """

    def __init__(
        self, layout: CacheLayout, tokens: int, batch_size: int, prefill_only_rows: int, device: torch.device
    ) -> None:
        self._pools = [_PagePool(layout.pool_pages(spec, tokens, batch_size), spec.window) for spec in layout.pools]
        self.stores: dict[nn.Module, _LayerStore] = {}
        for index, (spec, layers) in enumerate(layout.pools.items()):
            shape = 2, 1 + self._pools[index].size, spec.heads, spec.width
            for layer in layers:
                kv = torch.empty(shape, dtype=spec.dtype, device=device)
                kv[:, 0] = 0  # page 0, which stands for none
                self.stores[layer] = _LayerStore(index, kv[0], kv[1])

        self.idle_row = batch_size + prefill_only_rows
        """The row for a batch's padding, and for sequences that reach their limit in a burst."""
        table_rows = self.idle_row + 1
        self.pages = np.zeros((len(self._pools), table_rows, layout.longest + BURST_TOKENS), np.int32)
        self.table = torch.zeros(self.pages.shape, dtype=torch.int32, device=device)
        self._dirty: list[np.ndarray] = []  # indices into `_flat_pages` that the device has yet to get

        # A prefix's key is the bytes of its ids.
        self._prefixes: dict[bytes, Pages] = {}  # least recently used first
        self._sorted_keys: list[bytes] = []

        # Recurrent states have a slot for each row of the table, then `batch_size` for snapshots, then one of zeros.
        self._zero_slot = table_rows + batch_size
        self._free_snapshot_slots = list(range(table_rows, self._zero_slot))
        self._snapshot_slots: dict[bytes, int] = {}  # by the prefix's key
        self._pending_copies: dict[int, int] = {}  # the source slot, by target slot
        self.states = {
            layer: [torch.zeros(self._zero_slot + 1, *part.shape, dtype=part.dtype, device=device) for part in state]
            for layer, state in layout.states.items()
        }
        """By layer: the convolution's last inputs and the delta rule's state, both indexed by slot."""

    # Pages

    def allocate(self, count: int, headroom: int = 0) -> Pages | None:
        """New pages for `count` tokens, evicting prefixes as needed. None if fewer than `headroom` would stay free."""
        while min(pool.free_count for pool in self._pools) < count + headroom:
            key = self._oldest_unshared_prefix()
            if key is None:
                return None
            self._evict(key)
        return self.retain(np.stack([pool.pop_free(count) for pool in self._pools]))

    def retain(self, pages: Pages) -> Pages:
        """Add a reference to each of `pages`, and return them."""
        for pool, pages_in_pool in zip(self._pools, pages, strict=True):
            pool.ref_counts[pages_in_pool] += 1
        return pages

    def release(self, pages: Pages) -> None:
        for pool, pages_in_pool in zip(self._pools, pages, strict=True):
            pool.release(pages_in_pool)

    # The page table

    def assign(self, row: int, pages: Pages) -> None:
        self.pages[:, row, : pages.shape[1]] = pages
        self._dirty.append(row * self.pages.shape[2] + np.arange(pages.shape[1]))

    def extend(self, rows: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> bool:
        """Give each row new pages at positions `start:stop`. Gives none, and returns False, if there are too few."""
        indices = self._flat_indices(rows, starts, stops)
        pages = self.allocate(len(indices))
        if pages is None:
            return False
        self._flat_pages[:, indices] = pages
        self._dirty.append(indices)
        return True

    def upload(self) -> None:
        """Apply the changes to the page table, and the pending copies of states, on the device."""
        device = self.table.device
        if self._dirty:
            indices = np.concatenate(self._dirty)
            self.table.flatten(1).index_copy_(1, put(indices, device), put(self._flat_pages[:, indices], device))
            self._dirty.clear()
        copies = list(self._pending_copies.items())
        self._pending_copies = {}
        for start in range(0, len(copies), _STATES_COPIED_AT_ONCE):
            targets, sources = put(np.transpose(copies[start : start + _STATES_COPIED_AT_ONCE]).copy(), device)
            for part in chain(*self.states.values()):
                part.index_copy_(0, targets, part.index_select(0, sources))

    @property
    def _flat_pages(self) -> np.ndarray:
        """A view of `pages` as (pools, rows * positions)."""
        pools, rows, positions = self.pages.shape
        return self.pages.reshape(pools, rows * positions)

    def _flat_indices(self, rows: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """The indices into `_flat_pages` of each row's positions `start:stop`, concatenated."""
        counts = stops - starts
        flat_stops = rows * self.pages.shape[2] + stops
        shifts = flat_stops - counts.cumsum()  # by row: from an index into the result to one into `_flat_pages`
        return np.repeat(shifts, counts) + np.arange(counts.sum())

    # Sliding windows

    def trim_to_windows(self, row: int, ids: np.ndarray) -> None:
        """After the prefill of `ids`, release the pages that no later query sees, in the row and in a saved prefix."""
        for index, pool in enumerate(self._pools):
            if pool.window and len(ids) >= pool.window:
                first_visible = len(ids) - pool.window + 1
                pool.release(self.pages[index, row, :first_visible])
                if (saved := self._prefixes.get(ids.tobytes())) is not None:
                    pool.release(saved[index, :first_visible])

    def slide_windows(self, rows: np.ndarray, positions: np.ndarray) -> None:
        """Release each row's pages that no query at or after its entry of `positions` sees.

        This looks only `BURST_TOKENS` behind the window, so a row may advance at most that far between calls.
        """
        for index, pool in enumerate(self._pools):
            if pool.window:
                first_visible = positions - pool.window + 1
                indices = self._flat_indices(rows, (first_visible - BURST_TOKENS).clip(0), first_visible.clip(0))
                pool.release(self._flat_pages[index, indices])
                self._flat_pages[index, indices] = 0  # `release` was given a copy

    # The prefix cache

    def save_prefix(self, ids: np.ndarray, row: int) -> None:
        """Keep a row's pages of `ids` for later sequences, with a snapshot of its current recurrent state.

        Does nothing if `ids` is empty or already saved.
        """
        key = ids.tobytes()
        if not key or key in self._prefixes:
            return
        if self.states:
            if not self._free_snapshot_slots:
                oldest = next(iter(self._prefixes))
                self._evict(oldest)
            self._snapshot_slots[key] = self._free_snapshot_slots.pop()
            self.copy_state(self._snapshot_slots[key], row)
        self._prefixes[key] = self.retain(self.pages[:, row, : len(ids)].copy())
        bisect.insort(self._sorted_keys, key)

    def match_prefix(self, ids: np.ndarray) -> Pages:
        """Retain and return the pages of the longest prefix of `ids` from which decoding can continue."""
        exact_key = ids.tobytes()
        if exact_key in self._prefixes and self._can_continue(exact_key, len(ids)):
            return self._use_prefix(exact_key, len(ids))
        while len(ids):
            match_lengths = self._neighbour_matches(ids)  # by the saved prefix's key
            for key, length in match_lengths.items():
                if length == max(match_lengths.values()) and self._can_continue(key, length):
                    return self._use_prefix(key, length)
            # Decoding cannot continue from the best match, so cut `ids` to the longest partial match and search again.
            shorter = [length for length in match_lengths.values() if length < len(ids)]
            ids = ids[: max(shorter, default=0)]
        return np.zeros((len(self._pools), 0), np.int32)

    def _use_prefix(self, key: bytes, length: int) -> Pages:
        pages = self._prefixes[key] = self._prefixes.pop(key)  # which makes it the last to be evicted
        return self.retain(pages[:, :length].copy())

    @property
    def continues_from_any_token(self) -> bool:
        """Whether any part of a saved prefix can be used. Windows and recurrent states are kept only for its end."""
        return not self.states and not any(pool.window for pool in self._pools)

    def usable_tokens(self, ids: np.ndarray) -> int:
        """The length of what `match_prefix` would return."""
        pages = self.match_prefix(ids)
        self.release(pages)
        return pages.shape[1]

    def longest_saved_match(self, ids: np.ndarray) -> int:
        """The most leading tokens that `ids` shares with a saved prefix, whether or not they can be used."""
        return max(self._neighbour_matches(ids).values(), default=0)

    @property
    def has_prefixes(self) -> bool:
        return bool(self._prefixes)

    def evict_all(self) -> None:
        """Evict every saved prefix."""
        while self._sorted_keys:
            self._evict(self._sorted_keys[-1])

    def _neighbour_matches(self, ids: np.ndarray) -> dict[bytes, int]:
        """How many leading tokens `ids` shares with its two neighbours in `_sorted_keys`. No other key shares more."""
        index = bisect.bisect(self._sorted_keys, ids.tobytes())
        neighbours = self._sorted_keys[max(0, index - 1) : index + 1]
        return {key: shared_length_of_arrays(np.frombuffer(key, np.int32), ids) for key in neighbours}

    def _can_continue(self, key: bytes, length: int) -> bool:
        """Whether decoding can continue after the first `length` tokens of a saved prefix."""
        pages = self._prefixes[key]
        if self.states and length != pages.shape[1]:  # a snapshot holds only for the prefix's end
            return False
        for pool, pages_in_pool in zip(self._pools, pages, strict=True):
            first_visible = max(0, length - pool.window + 1) if pool.window else 0
            if not pages_in_pool[first_visible:length].all():  # a sliding window has released some
                return False
        return True

    def _oldest_unshared_prefix(self) -> bytes | None:
        """The key of the least recently used prefix whose last page nothing else holds."""
        ref_counts = self._pools[0].ref_counts
        return next((key for key, pages in self._prefixes.items() if ref_counts[pages[0, -1]] == 1), None)

    def _evict(self, key: bytes) -> None:
        self.release(self._prefixes.pop(key))
        if self.states:
            self._free_snapshot_slots.append(self._snapshot_slots.pop(key))
        del self._sorted_keys[bisect.bisect_left(self._sorted_keys, key)]

    # Recurrent states

    def restore_state(self, row: int, ids: np.ndarray) -> None:
        """Give a row the state after `ids`, a prefix that `match_prefix` has found, or zeros if `ids` is empty."""
        self.copy_state(row, self._snapshot_slots[ids.tobytes()] if len(ids) else self._zero_slot)

    def copy_state(self, target: int, source: int) -> None:
        """Copy one slot's state to another, at the next `upload`."""
        self._pending_copies[target] = source


class _ConvIndices(NamedTuple):
    """Where a prefill's convolution finds its inputs, in all chunks' histories followed by all tokens.

    A chunk's history is the `depth` inputs before its first token.
    """

    rows: Tensor  # (chunks,): each chunk's row of the page table
    ancestors: Tensor  # (depth, T): the indices of the inputs before each token
    next_history: Tensor  # (chunks, depth): the indices of each chunk's last inputs


class PagedAttention:
    """The `Attend` for some tokens, each given by its sequence's row of the page table and by its position.

    It stores their keys and values first, so a token may attend to another in the same call. Each query goes to the
    decoding kernel alone, unless `flash` has an `Attend` over each pool's pages. Nothing here reads a value back, so a
    CUDA graph can hold it. A prefill passes `scan`, the delta rule's kernel for linear attention, and the `lengths` of
    its chunks. A decoding step passes neither, and has one token of each sequence.
    """

    def __init__(
        self,
        cache: KVCache,
        ops: ModuleType,
        rows: Tensor,
        positions: Tensor,
        flash: list[Attend] | None = None,
        scan: delta.Scan | None = None,
        lengths: list[int] | None = None,
    ) -> None:
        self._cache = cache
        self._ops = ops
        self._rows = rows
        self._ends = positions + 1
        self._pages = cache.table[:, rows, positions].long()  # (pools, T)
        self._flash = flash
        self._scan = scan
        self._lengths = lengths or []
        self._conv_indices: dict[int, _ConvIndices] = {}  # by the depth of the convolution's history
        self.two_way: list[TwoWay | None] = []
        """For each pool, in a prefill: any images whose tokens see one another both ways."""

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options, sinks: Tensor | None
    ) -> Tensor:
        pool, keys, values = self._cache.stores[layer]
        value_width = v.shape[2]
        if q.shape[2] != value_width:
            # The kernels take one width. So pad all three to the cache's, which changes no product, and call again.
            cache_width = keys.shape[2]
            q, k, v = (F.pad(x, (0, cache_width - x.shape[2])) for x in (q, k, v))
            return self(layer, q, k, v, options, sinks)[..., :value_width]
        keys.index_copy_(0, self._pages[pool], k)
        values.index_copy_(0, self._pages[pool], v)
        if self._flash:
            out = self._flash[pool](layer, q, keys, values, options, sinks)
        else:
            table = self._cache.table[pool]
            parts, lse = self._ops.decode_attention(q, keys, values, table, self._rows, self._ends, options)
            out = reference.merged(parts, lse, sinks).to(q.dtype)  # one softmax over all parts of the keys, and sinks
        two_way = self.two_way[pool] if self.two_way else None
        return two_way.corrected(out, q, keys, values, options) if two_way else out

    def recur(self, layer: nn.Module, inputs: Inputs) -> Tensor:
        """Run a linear-attention layer from its rows' cached states, and update those in place."""
        history, states = self._cache.states[layer]
        if self._scan:
            return self._recur_over_chunks(self._scan, inputs, history, states)
        return self._recur_one_token(inputs, history, states)

    def _recur_one_token(self, inputs: Inputs, history: Tensor, states: Tensor) -> Tensor:
        x = inputs.joined()
        taps = torch.cat([history[self._rows], x[:, None]], 1)  # (B, depth + 1, channels)
        history[self._rows] = taps[:, 1:]
        return delta_rule_step(inputs.convolved(taps.unbind(1)), states, self._rows)

    def _recur_over_chunks(self, scan: delta.Scan, inputs: Inputs, history: Tensor, states: Tensor) -> Tensor:
        x = inputs.joined()
        depth = history.shape[1]
        if depth not in self._conv_indices:
            self._conv_indices[depth] = self._build_conv_indices(depth)
        rows, ancestors, next_history = self._conv_indices[depth]

        conv_inputs = torch.cat([history.index_select(0, rows).flatten(0, 1), x])
        history.index_copy_(0, rows, conv_inputs[next_history])
        # The convolution takes one tensor for each tap: the `depth` earlier inputs, then the token's own.
        q, k, v, g, beta = inputs.convolved([*(conv_inputs.index_select(0, index) for index in ancestors), x])
        out, final_states = scan(q, k, v, g, beta, states.index_select(0, rows), self._lengths)
        states.index_copy_(0, rows, final_states)
        return out

    def _build_conv_indices(self, depth: int) -> _ConvIndices:
        starts = np.cumsum([0, *self._lengths[:-1]])
        history_indices = np.arange(len(self._lengths) * depth).reshape(-1, depth)
        ancestors, next_history = [], []
        for chunk_history, start, length in zip(history_indices, starts, self._lengths, strict=True):
            chunk_tokens = history_indices.size + start + np.arange(length)
            windows = sliding_window_view(np.concatenate([chunk_history, chunk_tokens]), depth)  # (length + 1, depth)
            ancestors.append(windows[:-1])
            next_history.append(windows[-1])
        device = self._rows.device
        return _ConvIndices(
            rows=self._rows.index_select(0, put(starts, device)),
            ancestors=put(np.concatenate(ancestors).T.copy(), device),
            next_history=put(next_history, device),
        )
