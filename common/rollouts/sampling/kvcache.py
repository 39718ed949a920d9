"""The sampler's keys and values, in pages of one token. Sequences that start alike hold the same pages.

Linear attention has a state in place of keys. Each running sequence has its own, and a remembered one a copy.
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
from torch import Tensor, nn

from common.distributed import put
from common.kernels import delta, twins
from common.kernels.checks import Shape
from common.kernels.flash import Options
from common.model import Model
from common.model.attention import Attend
from common.model.deltanet import Inputs

_CPU_CACHE = 2**22  # bytes of states that a CPU works on at a time
_COPIED_AT_ONCE = 64  # states
GROWTH = 16  # tokens for which a sequence takes pages at a time

Pages = np.ndarray
"""(pools, tokens): the page of each token of a sequence. Page 0 stands for none, and takes the writes of idle rows."""


class Kind(NamedTuple):
    """Layers of one kind share a pool of pages."""

    window: int | None
    heads: int
    width: int
    dtype: torch.dtype


class Layout:
    """How many pages each pool gets. `layers` are the attention modules, and `longest` is a sequence's limit."""

    def __init__(
        self,
        layers: dict[nn.Module, Kind],
        states: dict[nn.Module, list[Tensor]],
        longest: int,
        shapes: Collection[Shape] = (),
    ) -> None:
        """`states` has an example of each recurrent layer's, and `shapes` what the decoding kernel will meet."""
        self.longest, self.states, self.shapes = longest, states, shapes
        self.row_bytes = 2 * sum(part.nbytes for state in states.values() for part in state)
        self.kinds: dict[Kind, list[nn.Module]] = defaultdict(list)
        for layer, kind in layers.items():
            self.kinds[kind].append(layer)

    def pages(self, tokens: int, rows: int) -> list[int]:
        """To hold `tokens` of `rows` sequences. A window's pool has room for one whole prompt beside the windows."""
        windows = [kind.window and self.longest + rows * (2 * kind.window + 2 * GROWTH) for kind in self.kinds]
        return [min(tokens, window or tokens) for window in windows]

    def bytes(self, tokens: int, rows: int) -> int:
        sizes = (2 * len(layers) * k.heads * k.width * k.dtype.itemsize for k, layers in self.kinds.items())
        return rows * self.row_bytes + sum(
            size * pages for size, pages in zip(sizes, self.pages(tokens, rows), strict=True)
        )

    def tokens_within(self, size: float, wanted: int, rows: int) -> int:
        """The most, up to `wanted`, that `size` bytes hold. It is never less than one sequence."""
        return max(self.longest, bisect.bisect(range(1, wanted + 1), size, key=lambda n: self.bytes(n, rows)))


def working_bytes(model: Model, rows: int) -> int:
    """For the logits of `rows` sequences, and the activations of one prefill."""
    return 16 * rows * model.config.vocab_size + 48 * model.pack_tokens * model.config.hidden_size


def cache_size(model: Model, layout: Layout, rows: int, spare: float, tokens: int | None) -> tuple[int, int]:
    """Its tokens and rows, up to what `rows` sequences can need, in what `spare` bytes leave beside their work.

    States get half of that at most. `tokens` is the user's choice."""
    spare -= working_bytes(model, rows)
    rows = max(1, min(rows, int(spare / 2 / layout.row_bytes))) if layout.row_bytes else rows
    wanted = rows * layout.longest
    return min(tokens or layout.tokens_within(spare, wanted, rows), wanted), rows


class KVCache:
    """Counts each page's holders: running sequences, and remembered ones, which stay until their pages are needed.

    Its table has a row for each running sequence: `rows` that are decoded, and `ahead` more. The host keeps the table,
    and `upload` brings the device up to date.
    """

    def __init__(self, layout: Layout, tokens: int, rows: int, ahead: int, device: torch.device) -> None:
        self.stores: dict[nn.Module, tuple[int, Tensor, Tensor]] = {}  # its pool, keys and values: (pages, Hkv, D)
        self._windows, sizes = [kind.window for kind in layout.kinds], layout.pages(tokens, rows)
        for pool, ((kind, layers), size) in enumerate(zip(layout.kinds.items(), sizes, strict=True)):
            for layer in layers:
                both = torch.empty(2, 1 + size, kind.heads, kind.width, dtype=kind.dtype, device=device)
                both[:, 0] = 0
                self.stores[layer] = pool, both[0], both[1]
        self.idle_row = rows + ahead
        self.pages = np.zeros((len(sizes), self.idle_row + 1, layout.longest + GROWTH), np.int32)
        self.table = torch.zeros(self.pages.shape, dtype=torch.int32, device=device)
        self._unwritten: list[np.ndarray] = []  # places in a pool's flattened table
        self._holders = [np.zeros(1 + size, np.int32) for size in sizes]
        self._free, self._free_count = [np.arange(size, 0, -1, dtype=np.int32) for size in sizes], list(sizes)
        self._remembered: dict[bytes, Pages] = {}  # by ids, oldest first
        self._sorted: list[bytes] = []
        self._free_copies = list(range(self.idle_row + 1, self.idle_row + 1 + rows))
        self._first_state = self.idle_row + 1 + rows  # which stays zero
        self.states = {
            layer: [torch.zeros(self._first_state + 1, *part.shape, dtype=part.dtype, device=device) for part in state]
            for layer, state in layout.states.items()
        }
        """By layer: the convolution's last inputs and the delta rule's state, for each row, and then copies."""
        self._copies: dict[bytes, int] = {}
        self._uncopied: dict[int, int] = {}  # for each place in `states`, where its state is to come from

    def assign(self, row: int, pages: Pages) -> None:
        self.pages[:, row, : pages.shape[1]] = pages
        self._unwritten.append(row * self.pages.shape[2] + np.arange(pages.shape[1]))

    def extend(self, rows: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> bool:
        """Give each row new pages for these positions, if there are enough for all."""
        places = self._places(rows, starts, stops)
        if (pages := self.take(len(places))) is not None:
            self._flat[:, places] = pages
            self._unwritten.append(places)
        return pages is not None

    def upload(self) -> None:
        device = self.table.device
        if self._unwritten:
            places = np.concatenate(self._unwritten)
            self.table.flatten(1).index_copy_(1, put(places, device), put(self._flat[:, places], device))
            self._unwritten.clear()
        pairs, self._uncopied = list(self._uncopied.items()), {}
        for start in range(0, len(pairs), _COPIED_AT_ONCE):
            to, source = put(np.transpose(pairs[start : start + _COPIED_AT_ONCE]).copy(), device)
            for part in chain(*self.states.values()):
                part.index_copy_(0, to, part.index_select(0, source))

    def take(self, count: int, spare: int = 0) -> Pages | None:
        """New pages for `count` tokens, if `spare` more are then left."""
        while min(self._free_count) < count + spare:
            unshared = (ids for ids, pages in self._remembered.items() if self._holders[0][pages[0, -1]] == 1)
            if (oldest := next(unshared, None)) is None:
                return None
            self._forget(oldest)
        self._free_count = [left - count for left in self._free_count]
        taken = [free[left : left + count][::-1] for free, left in zip(self._free, self._free_count, strict=True)]
        return self.hold(np.stack(taken))

    def release(self, pages: Pages) -> None:
        for pool, own in enumerate(pages):
            self._release(pool, own)

    def hold(self, pages: Pages) -> Pages:
        for holders, own in zip(self._holders, pages, strict=True):
            holders[own] += 1
        return pages

    def keep_windows(self, row: int, ids: np.ndarray) -> None:
        """Once `ids` are prefilled, release what no later query will see, of the row's and the remembered pages."""
        for pool, window in enumerate(self._windows):
            if window and len(ids) >= window:
                for pages in (self.pages[:, row], self._remembered.get(ids.tobytes(), self.pages[:, row])):
                    self._release(pool, pages[pool, : len(ids) - window + 1])

    def slide_windows(self, rows: np.ndarray, positions: np.ndarray) -> None:
        """Release what no query from these positions on will see. They are at most `GROWTH` past the last ones."""
        for pool, window in enumerate(self._windows):
            if window:
                starts, stops = ((positions - window + 1 - back).clip(0) for back in (GROWTH, 0))
                places = self._places(rows, starts, stops)
                self._release(pool, self._flat[pool, places])
                self._flat[pool, places] = 0

    def remember(self, ids: np.ndarray, row: int) -> None:
        """Hold a row's pages of `ids` for later sequences, and its state as it is now."""
        key = ids.tobytes()
        if key and key not in self._remembered:
            if self.states:
                if not self._free_copies:
                    self._forget(next(iter(self._remembered)))
                self._copies[key] = self._free_copies.pop()
                self.share_state(self._copies[key], row)
            self._remembered[key] = self.hold(self.pages[:, row, : len(ids)].copy())
            bisect.insort(self._sorted, key)

    def recall(self, wanted: np.ndarray) -> Pages:
        """Hold the pages of the longest start of these ids that one can go on from. In sorted order it is close by."""
        if (key := wanted.tobytes()) in self._remembered and self._goes_on(key, len(wanted)):
            return self.hold(self._remembered[key].copy())
        while len(wanted):
            at, counts = bisect.bisect(self._sorted, wanted.tobytes()), {}
            for key in self._sorted[max(0, at - 1) : at + 1]:
                known = np.frombuffer(key, np.int32)[: len(wanted)]
                counts[key] = int(np.append(known != wanted[: len(known)], True).argmax())
            for key, count in counts.items():
                if count == max(counts.values()) and self._goes_on(key, count):
                    return self.hold(self._remembered[key][:, :count].copy())
            wanted = wanted[: max((count for count in counts.values() if count < len(wanted)), default=0)]
        return np.zeros((len(self._windows), 0), np.int32)

    def start_state(self, row: int, ids: np.ndarray) -> None:
        """Give a row the state after `ids`, which `recall` has found, or the first state if there are none."""
        self.share_state(row, self._copies[ids.tobytes()] if len(ids) else self._first_state)

    def share_state(self, to: int, source: int) -> None:
        """With the next `upload`."""
        self._uncopied[to] = source

    @property
    def _flat(self) -> np.ndarray:
        return self.pages.reshape(len(self.pages), self.pages.shape[1] * self.pages.shape[2])

    def _places(self, rows: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """In `_flat`, of each row's positions."""
        counts = stops - starts
        return np.repeat(rows * self.pages.shape[2] + stops - counts.cumsum(), counts) + np.arange(counts.sum())

    def _goes_on(self, key: bytes, count: int) -> bool:
        """A state holds only for a sequence's end, and a window may have been let go."""
        pages = self._remembered[key]
        starts = (max(0, count - window + 1) if window else 0 for window in self._windows)
        has_windows = all(own[start:count].all() for own, start in zip(pages, starts, strict=True))
        return has_windows and (not self.states or count == pages.shape[1])

    def forget_all(self) -> bool:
        """Whether anything was remembered."""
        had = bool(self._remembered)
        while self._sorted:
            self._forget(self._sorted[-1])
        return had

    def _forget(self, key: bytes) -> None:
        self.release(self._remembered.pop(key))
        self._free_copies += [self._copies.pop(key)] if self.states else []
        del self._sorted[bisect.bisect_left(self._sorted, key)]

    def _release(self, pool: int, pages: np.ndarray) -> None:
        holders, real, start = self._holders[pool], pages[pages > 0], self._free_count[pool]
        np.subtract.at(holders, real, np.int32(1))  # several rows may give up the same page
        freed = np.sort(real[holders[real] == 0])
        freed = freed[np.diff(freed, prepend=0) > 0][::-1]
        self._free[pool][start : start + len(freed)] = freed
        self._free_count[pool] += len(freed)
        pages[:] = 0


class PagedAttention:
    """The `Attend` of some tokens, each given by its sequence's row in the table and its position.

    It stores their keys and values first, so a token may attend to another in the same call. Each query goes to the
    decoding kernel alone, unless `flash` has an `Attend` over each pool's pages. Nothing here reads a value back, so a
    CUDA graph can hold it. With a `scan`, the tokens are runs of these `lengths`; otherwise one of each sequence.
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
        self._scan, self._lengths, self._ancestry = scan, lengths or [], dict[int, list[Tensor]]()
        self._cache, self._ops, self._rows, self._ends, self._flash = cache, ops, rows, positions + 1, flash
        self._pages = cache.table[:, rows, positions].long()

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options, sinks: Tensor | None
    ) -> Tensor:
        pool, keys, values = self._cache.stores[layer]
        if q.shape[2] != v.shape[2]:  # the kernels take one width, and zeros change no product
            padded = (F.pad(x, (0, keys.shape[2] - x.shape[2])) for x in (q, k, v))
            return self(layer, *padded, options, sinks)[..., : v.shape[2]]  # type: ignore[call-arg, arg-type]
        keys.index_copy_(0, self._pages[pool], k)
        values.index_copy_(0, self._pages[pool], v)
        if self._flash:
            return self._flash[pool](layer, q, keys, values, options, sinks)
        table = self._cache.table[pool]
        out, lse = self._ops.decode_attention(q, keys, values, table, self._rows, self._ends, options)
        return twins.merged(out, lse, sinks).to(q.dtype)

    def recur(self, layer: nn.Module, inputs: Inputs) -> Tensor:
        (history, states), x = self._cache.states[layer], inputs.joined()
        if self._scan:
            rows, ancestors, latest = self._where_in_the_runs(history.shape[1])
            known = torch.cat([history.index_select(0, rows).flatten(0, 1), x])
            history.index_copy_(0, rows, known[latest])
            q, k, v, g, beta = inputs.convolved([*(known.index_select(0, index) for index in ancestors), x])
            out, reached = self._scan(q, k, v, g, beta, states.index_select(0, rows), self._lengths)
            states.index_copy_(0, rows, reached)
            return out
        taps = torch.cat([history[self._rows], x[:, None]], 1)
        history[self._rows] = taps[:, 1:]
        size, outputs = len(x) if x.is_cuda else max(1, _CPU_CACHE // states[0].nbytes), []
        for rows, *given in zip(
            *(part.split(size) for part in (self._rows, *inputs.convolved(taps.unbind(1)))), strict=True
        ):
            outputs.append(delta.one_token(*given, own := states.index_select(0, rows)))  # type: ignore[call-arg]
            states.index_copy_(0, rows, own)
        return torch.cat(outputs)

    def _where_in_the_runs(self, depth: int) -> list[Tensor]:
        """Each run's row. Then, in all runs' histories followed by all tokens: each token's `depth` ancestors,
        (depth, T), and each run's next history, (runs, depth)."""
        if depth not in self._ancestry:
            starts, past = np.cumsum([0, *self._lengths[:-1]]), np.arange(len(self._lengths) * depth).reshape(-1, depth)
            runs = zip(past, past.size + starts, self._lengths, strict=True)
            whole = [np.concatenate([own, start + np.arange(length)]) for own, start, length in runs]
            windows = [np.lib.stride_tricks.sliding_window_view(run, depth) for run in whole]
            ancestors, latest = np.concatenate([own[:-1] for own in windows]).T.copy(), [own[-1] for own in windows]
            firsts, *indices = (put(values, self._rows.device) for values in (starts, ancestors, latest))
            self._ancestry[depth] = [self._rows.index_select(0, firsts), *indices]
        return self._ancestry[depth]
