"""Continuous batching: which sequences run, and which pages they hold. The host's share of that is done on arrays."""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from common import distributed
from common.kernels import cpu, twins
from common.kernels.cpu import rowwise
from common.model import Model
from common.rollouts.sampling.draws import Sequence
from common.rollouts.sampling.forward import GRAPH_ROWS, Bursts, cache_layout, prefill
from common.rollouts.sampling.kvcache import GROWTH, KVCache

AHEAD = 256  # sequences that are prefilled before they have a place in the batch, so that a prefill serves many


class _Launched(NamedTuple):
    """A burst whose tokens the host has not read."""

    rows: list[int]
    sequences: list[Sequence]
    version: int
    wait: Callable[[], np.ndarray]


class _Entering(NamedTuple):
    row: int
    ids: np.ndarray  # all but its last
    cached: int  # of those
    twin: int | None  # the row that computes the same ids, where a recurrent state can be shared only afterwards


class ContinuousBatch:
    """Takes sequences from `waiting`, which any thread may add to. `step` makes progress, and returns those that end.

    The oldest `rows` are decoded together. When pages run out, the youngest is preempted, and is computed again later.
    With a `burst` of several tokens, the next is launched before this one is read, so the device never waits.

    With the CPU's kernels, every token is computed alike whatever runs beside it, and whether it is read or written,
    so timing and the cache's size change no bit. Only linear attention rounds otherwise when it reads.
    """

    def __init__(self, model: Model, longest: int, rows: int, temperature: float) -> None:
        self._model, self.ops, self.temperature = model, model.ops if model.route.fused else twins, temperature
        self.layout, self.rows, self.waiting = cache_layout(model, longest), rows, deque[Sequence]()
        self._matrices = rowwise.with_matrices(model)
        self.burst, self.use_graphs = GROWTH if distributed.device().type == "cuda" else 1, False
        self.ahead = 0 if self.layout.states else AHEAD  # a state costs far more than a prompt's shared pages
        self.at_once = 0
        """Sequences in the latest burst."""
        self._running: dict[int, Sequence] = {}  # by row of the table, oldest first
        self._ended: list[Sequence] = []
        self._unread: _Launched | None = None
        self._refill_at = math.inf  # running sequences

    def open(self, tokens: int, rows: int) -> None:
        count = rows + self.ahead
        self.rows, self._free_rows = rows, list(range(count))
        self._cache = KVCache(self.layout, tokens, rows, self.ahead, distributed.device())
        self._bursts = Bursts(self._model, self._cache, self.ops, rows, self.temperature)
        # By row: where the token that it reads next stands, where that ends, and for how many tokens it has pages.
        self._position, self._end, self._held = np.zeros((3, count), np.int64)
        self._uniforms = np.zeros((count, self.layout.longest + GROWTH))  # by position
        self._shaping = np.ones((count, 2))

    def close(self) -> None:
        """Give all memory back. The graphs go too, because they hold its addresses."""
        if hasattr(self, "_cache"):
            self.forget()
            self._bursts.graphs.clear()
            del self._cache, self._bursts

    def forget(self) -> None:
        """Drop every key and value, as the weights change. Running sequences are computed again."""
        self._read_burst()
        while self._running:
            self._preempt()
        self._cache.forget_all()

    def capture_graphs(self) -> None:
        """Now, and not when each is first needed, because a capture cannot run beside another thread's work."""
        with torch.inference_mode():
            for size in GRAPH_ROWS[::-1] if self.use_graphs else ():
                self._bursts.graph(size)

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self._running or self._ended)

    def step(self, version: int) -> list[Sequence]:
        self._grow()
        with rowwise.row_by_row(self._matrices if self.ops is cpu else []):
            if self.waiting and len(self._unfinished()) < self.rows and len(self._running) <= self._refill_at:
                self._prefill(self._admit())
            launched = self._launch(version)
        self._read_burst()
        self._unread = launched
        if self.burst == 1:
            self._read_burst()
        ended, self._ended = self._ended, []
        return ended

    def _unfinished(self) -> np.ndarray:
        """The rows that have tokens yet to launch, oldest first."""
        rows = np.fromiter(self._running, np.int64)
        return rows[self._position[rows] < self._end[rows]]

    def _grow(self) -> None:
        """Give the batch pages for its next burst."""
        while True:
            rows = self._unfinished()[: self.rows]
            rows = rows[self._held[rows] < np.minimum(self._position[rows] + self.burst, self._end[rows])]
            if not len(rows):
                return
            self._cache.slide_windows(rows, self._position[rows] - self.burst)  # it may have ended a burst ago
            wanted = np.minimum(self._position[rows] + GROWTH, self._end[rows])
            if self._cache.extend(rows, self._held[rows], wanted):
                self._held[rows] = wanted
                return
            if self._unread:
                self._read_burst()
            elif len(self._running) > 1 or not self._cache.forget_all():
                self._preempt()

    def _admit(self) -> list[_Entering]:
        """If some must go on waiting, the next admission is when an eighth of the running ones have ended."""
        cache, entering, computing = self._cache, list[_Entering](), dict[bytes, int]()
        decoded = len(self._unfinished())
        while self.waiting and self._free_rows:
            sequence, row = self.waiting[0], self._free_rows[-1]
            request, ids = sequence.request, np.array(sequence.request.prompt + sequence.tokens, np.int32)[:-1]
            twin = computing.get(ids.tobytes())
            known = cache.recall(ids) if twin is None else cache.hold(cache.pages[:, twin, : len(ids)].copy())
            end = len(request.prompt) + request.limit - 1  # the last token that is drawn needs no page
            is_decoded = decoded + len(entering) < self.rows
            held = min(len(ids) + GROWTH, end) if is_decoded else len(ids)
            others = min(len(self._running), self.rows)
            spare = others * (GROWTH + len(sequence.tokens) // 8)  # or it would soon be preempted again
            if (new := cache.take(held - known.shape[1], spare)) is None:
                cache.release(known)
                if self._running or not cache.forget_all():
                    break
                continue
            self._running[self._free_rows.pop()] = self.waiting.popleft()
            cache.assign(row, np.concatenate([known, new], 1))
            self._position[row], self._end[row], self._held[row] = len(ids), end, held
            self._uniforms[row, len(request.prompt) - 1 : end] = sequence.uniforms(greedy=not self.temperature)
            self._shaping[row] = sequence.shaping(self.temperature)
            entering.append(_Entering(row, ids, known.shape[1], twin))
            if cache.states:
                computing.setdefault(ids.tobytes(), row)
                cache.start_state(row, ids[: known.shape[1] if twin is None else 0])
            elif not sequence.tokens:  # those that enter after it can share its pages already
                cache.remember(ids, row)
        self._refill_at = len(self._running) * 7 // 8 if self.waiting else math.inf
        return entering

    def _prefill(self, entering: list[_Entering]) -> None:
        if not entering:
            return
        cache, sequences = self._cache, [self._running[each.row] for each in entering]
        cache.upload()
        prefill(self._model, cache, self.ops, [(row, cached, ids[cached:]) for row, ids, cached, _ in entering])
        for (row, ids, _, twin), sequence in zip(entering, sequences, strict=True):
            if twin is not None:
                cache.share_state(row, twin)
            elif cache.states and not sequence.tokens:
                cache.remember(ids, row)
        for row, ids, *_ in entering:
            cache.keep_windows(row, ids)
        self._bursts.begin([each.row for each in entering], [(s.tokens or s.request.prompt)[-1] for s in sequences])

    def _launch(self, version: int) -> _Launched | None:
        rows = self._unfinished()[: self.rows]
        if not len(rows):
            return None
        self._cache.upload()
        position, end, self.at_once = self._position[rows], self._end[rows], len(rows)
        length = min(self.burst, (end - position).max())
        uniforms = self._uniforms[rows[:, None], position[:, None] + np.arange(length)]
        wait = self._bursts.launch(np.stack([rows, end, position]), uniforms, self._shaping[rows], self.use_graphs)
        self._position[rows] = np.minimum(position + length, end)
        listed = rows.tolist()
        return _Launched(listed, [self._running[row] for row in listed], version, wait)

    def _read_burst(self) -> None:
        """A sequence that has ended may be in the next burst too. Whatever gets its pages is queued behind that."""
        launched, self._unread = self._unread, None
        if not launched:
            return
        tokens, logps = launched.wait()
        drawn = zip(launched.rows, launched.sequences, tokens.astype(np.int64), logps, strict=True)
        for row, sequence, own_tokens, own_logps in drawn:
            if not sequence.stop and sequence.extend(own_tokens.tolist(), own_logps.tolist(), launched.version):
                if sequence.request.episode and not self._cache.states:  # which may have run on past its end
                    self._cache.remember(np.array(sequence.request.prompt + sequence.tokens[:-1], np.int32), row)
                self._ended.append(self._leave(row))

    def _preempt(self) -> None:
        self.waiting.appendleft(self._leave(next(reversed(self._running))))

    def _leave(self, row: int) -> Sequence:
        self._cache.release(self._cache.pages[:, row, : self._held[row]])
        self._free_rows.append(row)
        return self._running.pop(row)
