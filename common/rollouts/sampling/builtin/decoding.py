"""Continuous batching: which sequences run, and which pages they hold. The host does this bookkeeping on arrays."""

import math
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from common import distributed
from common.data.groups import shared_length_of_arrays
from common.data.images.stand_ins import image_around
from common.kernels import delta, reference
from common.kernels.decoding import BatchInvariance
from common.model import Model
from common.rollouts.sampling.builtin.forward import GRAPH_ROWS, MAX_ROWS, Bursts, Chunk, cache_layout, prefill
from common.rollouts.sampling.builtin.kvcache import BURST_TOKENS, KVCache
from common.rollouts.sampling.draws import NO_WARP, Sequence

# This many sequences may be prefilled before they have a place in the batch, so that one prefill serves many.
_PREFILL_ONLY_ROWS = 256


class _PendingBurst(NamedTuple):
    """A burst that has been launched, and whose tokens the host has not read."""

    rows: list[int]  # of the page table
    sequences: list[Sequence]
    version: int
    wait: Callable[[], np.ndarray]


class _Admitted(NamedTuple):
    """A sequence that has its row and pages, and awaits its prefill."""

    sequence: Sequence
    row: int
    context: np.ndarray  # all of its ids but the last
    cached_tokens: int  # how many leading tokens of `context` need no computing
    duplicate_of: int | None  # a row that prefills the same context, and then copies its recurrent state to `row`


class ContinuousBatch:
    """Decodes the sequences in `waiting`, to which any thread may add. `step` makes progress.

    Each running sequence has a row of the page table. The oldest `batch_size` of them are decoded together, and the
    others wait with their prompts prefilled. When pages run out, the youngest is preempted, and is computed again
    later. A burst draws up to `tokens_per_burst` tokens for each sequence. If that is more than one, each burst is
    launched before the previous one is read, so the device never waits.

    With the CPU's kernels, a token is computed alike whatever runs beside it, and whether it is prefilled or decoded,
    so timing and the cache's size change no bit. Only linear attention rounds differently in a prefill.
    """

    def __init__(self, model: Model, longest: int, batch_size: int, temperature: float) -> None:
        self._model = model
        self.ops = model.ops if model.route.fused else reference
        self.temperature = temperature
        self.layout = cache_layout(model, longest)
        self.batch_size = batch_size
        # Every row needs its own recurrent state, which costs far more than a prompt's shared pages.
        self.prefill_only_rows = 0 if self.layout.states else _PREFILL_ONLY_ROWS
        self.tokens_per_burst = BURST_TOKENS if distributed.device().type == "cuda" else 1
        self.use_graphs = False
        self.waiting = deque[Sequence]()
        self.at_once = 0
        """The number of sequences in the latest burst."""
        self._batch_invariance = BatchInvariance(model)
        self._running: dict[int, Sequence] = {}  # by row of the page table, oldest first
        self._ended: list[Sequence] = []
        self._pending: _PendingBurst | None = None
        self._admission_threshold = math.inf  # no sequence is admitted while more than this many are running

    def open(self, tokens: int, batch_size: int) -> None:
        """Allocate a cache of `tokens` tokens, for batches of `batch_size` sequences."""
        table_rows = batch_size + self.prefill_only_rows
        self.batch_size = batch_size
        self._free_rows = list(range(table_rows))
        self._cache = KVCache(self.layout, tokens, batch_size, self.prefill_only_rows, distributed.device())
        self._bursts = Bursts(self._model, self._cache, self.ops, batch_size, self.temperature)
        # These are indexed by row of the page table.
        self._position = np.zeros(table_rows, np.int64)  # of the next input token
        self._end = np.zeros(table_rows, np.int64)  # the position at which the sequence reaches its limit
        self._allocated = np.zeros(table_rows, np.int64)  # the number of tokens that have pages
        self._uniforms = np.zeros((table_rows, self.layout.longest + BURST_TOKENS))  # one for each position
        self._scale_and_top_p = np.full((table_rows, 2), NO_WARP)

    def close(self) -> None:
        """Free the cache. The CUDA graphs go too, because they hold its addresses. Does nothing unless it is open."""
        if hasattr(self, "_cache"):
            self.reset_cache()
            self._bursts.graphs.clear()
            del self._cache, self._bursts

    def reset_cache(self) -> None:
        """Drop every key and value, as new weights require. Running sequences are computed again."""
        self._read_burst()
        while self._running:
            self._preempt()
        self._cache.evict_all()

    def capture_graphs(self, check_syncs: bool = False) -> None:
        """Capture all graphs now, and not on first use, because a capture cannot run beside another thread's work."""
        if not self.use_graphs:
            return
        with torch.inference_mode():
            for size in reversed(GRAPH_ROWS):
                self._bursts.graph(size, check_syncs=check_syncs)

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self._running or self._ended)

    def step(self, version: int) -> list[Sequence]:
        """Prefill what can be admitted, and launch one burst. Returns the sequences that have ended."""
        self._allocate_for_burst()
        with self._batch_invariance.enabled(self.ops):
            if self._should_admit():
                self._prefill_openings()
                self._prefill(self._admit())
            launched = self._launch(version)
        self._read_burst()  # the previous step's
        self._pending = launched
        if self.tokens_per_burst == 1:  # single tokens are not overlapped with the host's work, so read this step's too
            self._read_burst()
        ended, self._ended = self._ended, []
        return ended

    def _unfinished_rows(self) -> np.ndarray:
        """The rows that have tokens yet to launch, oldest first."""
        rows = np.fromiter(self._running, np.int64)
        return rows[self._position[rows] < self._end[rows]]

    def _allocate_for_burst(self) -> None:
        """Give the batch pages for its next burst. While there are too few, free some and try again."""
        while True:
            rows = self._unfinished_rows()[: self.batch_size]
            burst_ends = np.minimum(self._position[rows] + self.tokens_per_burst, self._end[rows])
            rows = rows[self._allocated[rows] < burst_ends]  # only those that lack pages for the burst
            if not len(rows):
                return
            # Sliding windows lag by a burst, because a sequence may have ended in the burst that is still unread.
            self._cache.slide_windows(rows, self._position[rows] - self.tokens_per_burst)
            # Pages are taken for `BURST_TOKENS` at a time, even where a burst is one token.
            wanted_lengths = np.minimum(self._position[rows] + BURST_TOKENS, self._end[rows])
            got_pages = self._cache.extend(rows, self._allocated[rows], wanted_lengths)
            if got_pages:
                self._allocated[rows] = wanted_lengths
                return
            if self._pending:
                self._read_burst()  # the sequences that ended in it free their pages
            elif len(self._running) == 1 and self._cache.has_prefixes:
                self._cache.evict_all()  # saved prefixes hold all the pages that the only sequence does not
            else:
                self._preempt()

    def _should_admit(self) -> bool:
        if not self.waiting:
            return False
        batch_has_room = len(self._unfinished_rows()) < self.batch_size
        return batch_has_room and len(self._running) <= self._admission_threshold

    def _prefill_openings(self) -> None:
        """Save what the next prompts have in common as prefixes, if the cache can share only whole prefixes."""
        if self._cache.continues_from_any_token:
            return
        in_view = list(self.waiting)[:MAX_ROWS]  # a copy, because other threads may add to `waiting`
        contexts = [sequence.context().tobytes() for sequence in in_view]
        admitted_next = set(contexts[: len(self._free_rows)])
        for opening in _common_openings(contexts, self._cache):
            opening_bytes = opening.tobytes()
            if any(context.startswith(opening_bytes) for context in admitted_next):
                self._prefill_and_save(opening)

    def _prefill_and_save(self, opening: np.ndarray) -> None:
        """Do nothing if there are too few pages. The prompts that open so are then prefilled whole, when they fit."""
        cache = self._cache
        shared_pages = cache.match_prefix(opening)
        cached_tokens = shared_pages.shape[1]
        new_pages = cache.allocate(len(opening) - cached_tokens)
        if new_pages is None:
            cache.release(shared_pages)
            return
        row = self._free_rows[-1]  # which stays free
        cache.assign(row, np.concatenate([shared_pages, new_pages], 1))
        if cache.states:
            cache.restore_state(row, opening[:cached_tokens])
        cache.upload()
        prefill(self._model, cache, self.ops, [Chunk(row, cached_tokens, opening)])
        cache.save_prefix(opening, row)
        cache.upload()  # takes the snapshot of the state, before the row is used again
        cache.trim_to_windows(row, opening)
        cache.release(cache.pages[:, row, : len(opening)])

    def _admit(self) -> list[_Admitted]:
        """Admit waiting sequences while rows and pages last.

        If some must go on waiting, the next admission comes when an eighth of the running sequences have ended.
        """
        admitted: list[_Admitted] = []
        row_by_context: dict[bytes, int] = {}
        room_in_batch = self.batch_size - len(self._unfinished_rows())
        while self.waiting and self._free_rows:
            entry = self._admit_next(row_by_context, joins_batch=len(admitted) < room_in_batch)
            if entry:
                admitted.append(entry)
            elif not self._running and self._cache.has_prefixes:
                self._cache.evict_all()  # only saved prefixes hold pages, so waiting would free none
            else:
                break
        self._admission_threshold = len(self._running) * 7 // 8 if self.waiting else math.inf
        return admitted

    def _admit_next(self, row_by_context: dict[bytes, int], joins_batch: bool) -> _Admitted | None:
        """Give the first waiting sequence a row and pages. Returns None if there are too few pages.

        Only a sequence that `joins_batch` at once gets pages for a first burst too.
        In a model with recurrent states, this adds the row to `row_by_context`, which holds the first row admitted with
        each context since the last prefill. Later rows with that context share its pages, and get a copy of its state.
        """
        cache = self._cache
        sequence = self.waiting[0]
        context = sequence.context()
        duplicate_of = row_by_context.get(context.tobytes())
        if duplicate_of is None:
            shared_pages = cache.match_prefix(context)
        else:
            shared_pages = cache.retain(cache.pages[:, duplicate_of, : len(context)].copy())
        cached_tokens = shared_pages.shape[1]

        end = len(sequence.request.prompt) + sequence.request.limit - 1  # the last token that is drawn needs no page
        allocated = min(len(context) + BURST_TOKENS, end) if joins_batch else len(context)
        # The batch needs room to grow, or this sequence would soon be preempted again.
        headroom_per_row = BURST_TOKENS + len(sequence.tokens) // 8  # only a preempted sequence has tokens already
        headroom = min(len(self._running), self.batch_size) * headroom_per_row
        new_pages = cache.allocate(allocated - cached_tokens, headroom)
        if new_pages is None:
            cache.release(shared_pages)
            return None

        row = self._free_rows.pop()
        if not sequence.request.episode:  # an episode's cached tokens are mostly its own earlier turns
            sequence.shared_tokens = cached_tokens
        self._running[row] = self.waiting.popleft()
        cache.assign(row, np.concatenate([shared_pages, new_pages], 1))
        self._position[row] = len(context)
        self._end[row] = end
        self._allocated[row] = allocated
        first_draw_position = len(sequence.request.prompt) - 1
        self._uniforms[row, first_draw_position:end] = sequence.uniforms(greedy=not self.temperature)
        self._scale_and_top_p[row] = sequence.warp(self.temperature)
        if cache.states:
            row_by_context.setdefault(context.tobytes(), row)
            restored_tokens = cached_tokens if duplicate_of is None else 0  # `_prefill` copies a duplicate's state
            cache.restore_state(row, context[:restored_tokens])
        elif not sequence.tokens:  # save a new prompt before its prefill, so that later rows can share its pages
            cache.save_prefix(context, row)
        return _Admitted(sequence, row, context, cached_tokens, duplicate_of)

    def _prefill(self, admitted: list[_Admitted]) -> None:
        if not admitted:
            return
        cache = self._cache
        cache.upload()
        chunks = [Chunk(entry.row, entry.cached_tokens, entry.context) for entry in admitted]
        prefill(self._model, cache, self.ops, chunks)
        for entry in admitted:
            if entry.duplicate_of is not None:
                cache.copy_state(entry.row, entry.duplicate_of)
            elif cache.states and not entry.sequence.tokens:  # a new prompt, whose state exists only now
                cache.save_prefix(entry.context, entry.row)
        for entry in admitted:
            cache.trim_to_windows(entry.row, entry.context)
        vision = self._model.vision
        self._bursts.begin(
            rows=[entry.row for entry in admitted],
            tokens=[entry.sequence.last_token for entry in admitted],
            rope_offsets=[vision.rope_offset(entry.context) if vision else 0 for entry in admitted],
        )

    def _launch(self, version: int) -> _PendingBurst | None:
        rows = self._unfinished_rows()[: self.batch_size]
        if not len(rows):
            return None
        self._cache.upload()
        self.at_once = len(rows)
        position, end = self._position[rows], self._end[rows]
        burst_length = min(self.tokens_per_burst, (end - position).max())
        burst_positions = position[:, None] + np.arange(burst_length)  # (B, burst_length)
        uniforms = self._uniforms[rows[:, None], burst_positions]
        cursors = np.stack([rows, end, position])
        wait = self._bursts.launch(cursors, uniforms, self._scale_and_top_p[rows], self.use_graphs)
        self._position[rows] = np.minimum(position + burst_length, end)
        row_list = rows.tolist()
        return _PendingBurst(row_list, [self._running[row] for row in row_list], version, wait)

    def _read_burst(self) -> None:
        """Wait for the pending burst, if there is one, and hand its tokens to their sequences.

        A sequence that ends here may be in the next burst too. Its pages can still be freed, because whatever gets
        them is queued on the device behind that burst.
        """
        burst, self._pending = self._pending, None
        if not burst:
            return
        burst_tokens, burst_logps = burst.wait()
        drawn = zip(burst.rows, burst.sequences, burst_tokens.astype(np.int64), burst_logps, strict=True)
        for row, sequence, tokens, logps in drawn:
            if sequence.stop:  # it ended in the previous burst, and has given up its row
                continue
            has_ended = sequence.extend(tokens.tolist(), logps.tolist(), burst.version)
            if has_ended:
                self._finish(row, sequence)

    def _finish(self, row: int, sequence: Sequence) -> None:
        # An episode's next turn can reuse the pages, but not a recurrent state, which may have run on past the end.
        if sequence.request.episode and not self._cache.states:
            self._cache.save_prefix(sequence.context(), row)
        self._ended.append(self._vacate(row))

    def _preempt(self) -> None:
        youngest_row = next(reversed(self._running))
        self.waiting.appendleft(self._vacate(youngest_row))

    def _vacate(self, row: int) -> Sequence:
        """Free a row and its pages, and return the sequence that had them."""
        self._cache.release(self._cache.pages[:, row, : self._allocated[row]])
        self._free_rows.append(row)
        return self._running.pop(row)


def _common_openings(contexts: list[bytes], cache: KVCache) -> list[np.ndarray]:
    """The prefixes that `contexts` share with one another or with a saved prefix, and that the cache lacks.

    They come shortest first, and end where a chunk of the delta rule does, so that stopping there changes no rounding.
    """
    ordered = [np.frombuffer(context, np.int32) for context in sorted(set(contexts))]
    shared = [(second, shared_length_of_arrays(first, second)) for first, second in pairwise(ordered)]
    shared += [(context, cache.longest_saved_match(context)) for context in ordered]

    openings: dict[bytes, np.ndarray] = {}
    for context, length in shared:
        opening = context[: _last_cut(context, length)]
        if len(opening) > cache.usable_tokens(context):
            openings[opening.tobytes()] = opening
    return sorted(openings.values(), key=len)


def _last_cut(context: np.ndarray, length: int) -> int:
    """The longest opening of up to `length` tokens that has whole chunks, and whole images."""
    length -= length % delta.CHUNK
    while image := image_around(context, length):
        length = image.start - image.start % delta.CHUNK
    return length
