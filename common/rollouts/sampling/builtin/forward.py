"""The model's forward pass over the paged cache: the prefill of prompts, and the decoding of a burst of tokens."""

import functools
from collections.abc import Callable, Iterator
from itertools import accumulate
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from common import distributed
from common.data.images.stand_ins import STAND_IN, image_around
from common.kernels import checks, delta
from common.kernels.decoding import batch_invariant_matmuls, may_be_negative, prefills_with_flash
from common.kernels.flash import Options
from common.model import Model
from common.model.layers.attention import Attend
from common.model.layers.deltanet import Inputs
from common.model.packs import paths
from common.model.packs.packing import Span
from common.rollouts.sampling.builtin.kvcache import BURST_TOKENS, CacheLayout, KVCache, PagedAttention, PoolSpec
from common.rollouts.sampling.draws import NO_WARP, draw, warp_logits

MAX_ROWS = 512
GRAPH_ROWS = (4, 8, 16, 32, 64, 128, 192, 256, 384, MAX_ROWS)  # the batch sizes that get a CUDA graph

# The entries of `Bursts._state`: a sequence's next input token, its row of the page table, the position at which it
# reaches its limit, its current position, and how many tokens of the burst have been drawn.
_TOKEN, _ROW, _END, _POSITION, _STEP = range(5)
_UNIFORMS, _TOKENS, _LOGPS = range(3)  # the entries of `Bursts._burst`


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence, to be prefilled."""

    row: int  # of the page table
    start: int  # the position of the first token
    context: np.ndarray  # the sequence's ids, from its first token up to the chunk's last

    @property
    def ids(self) -> np.ndarray:
        return self.context[self.start :]

    @property
    def end(self) -> int:
        return len(self.context)


@functools.cache
def _capturing_stream() -> Any:
    """The one stream for all captures, because cuBLAS keeps a workspace for every stream that it has met."""
    return torch.cuda.Stream()


def capture(step: Callable[[], None], pool: Any, check_syncs: bool) -> Callable[[], None]:
    """Capture `step` as a CUDA graph, and return its replay. The tensors that `step` uses must stay where they are.

    With `check_syncs`, a step that reads a value back from the device fails before the capture begins. The check
    also fails such reads by other threads, such as a reward's, so `check_syncs` is only for the start-up.
    """
    main_stream = torch.cuda.current_stream()
    side_stream = _capturing_stream()
    graph = torch.cuda.CUDAGraph()
    side_stream.wait_stream(main_stream)
    try:
        torch.cuda.set_stream(side_stream)
        step()  # compiles kernels and makes workspaces, which a capture may not do
        if check_syncs:
            _run_without_syncs(step)
        # The mode is thread-local, because NCCL's watchdog thread keeps running.
        with torch.cuda.graph(graph, pool=pool, stream=side_stream, capture_error_mode="thread_local"):
            step()
    finally:  # a failed capture would leave the side stream current
        torch.cuda.set_stream(main_stream)
        main_stream.wait_stream(side_stream)
    return graph.replay


def _run_without_syncs(step: Callable[[], None]) -> None:
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


class _LayerRecorder:
    """An `Attend` that returns zeros, and records what each layer needs of a cache."""

    def __init__(self, longest: int) -> None:
        self._longest = longest
        self.layers: dict[nn.Module, PoolSpec] = {}
        self.states: dict[nn.Module, list[Tensor]] = {}
        self.shapes: set[checks.Shape] = set()

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options, sinks: Tensor | None
    ) -> Tensor:
        # A sliding window that no sequence outgrows counts as none.
        window = options.window if options.window and options.window < self._longest else None
        self.layers[layer] = PoolSpec(window, heads=k.shape[1], width=max(k.shape[2], v.shape[2]), dtype=k.dtype)
        self.shapes.add(checks.Shape.of(q, v, options))
        return q.new_zeros(*q.shape[:2], v.shape[2])

    def recur(self, layer: nn.Module, inputs: Inputs) -> Tensor:
        _, k, v = inputs.qkv
        x = inputs.joined()
        filter_width = inputs.filters[0].shape[2]
        conv_history = torch.empty(filter_width - 1, x.shape[1], dtype=x.dtype, device="meta")
        delta_state = torch.empty(v.shape[1], k.shape[2], v.shape[2], device="meta")
        self.states[layer] = [conv_history, delta_state]
        return torch.zeros_like(v)


def cache_layout(model: Model, longest: int) -> CacheLayout:
    """Find the layers that need a cache, by running the model on one token."""
    recorder = _LayerRecorder(longest)
    zero = torch.zeros(1, dtype=torch.int64, device=distributed.device())
    _hidden_states(model, zero, zero, recorder)
    return CacheLayout(recorder.layers, recorder.states, longest, recorder.shapes)


def _hidden_states(
    model: Model, ids: Tensor, positions: Tensor, attend: Attend, image_spans: list[Span] | None = None
) -> Tensor:
    inputs = model.inputs(ids[None], positions[None], image_spans or [])
    output = model.hf.base_model(**inputs, use_cache=False, attend=attend)
    return output.last_hidden_state[0]  # (T, hidden)


def prefill(model: Model, cache: KVCache, ops: ModuleType, chunks: list[Chunk]) -> None:
    """Fill the cache, a pack's worth of tokens at a time. Chunks go in order, since one may use an earlier's pages."""
    batch: list[Chunk] = []
    batch_tokens = 0
    for chunk in _split_chunks(chunks, model.pack_tokens):
        if batch and batch_tokens + len(chunk.ids) > model.pack_tokens:
            _prefill_at_once(model, cache, ops, batch)
            batch = []
            batch_tokens = 0
        batch.append(chunk)
        batch_tokens += len(chunk.ids)
    if batch:
        _prefill_at_once(model, cache, ops, batch)


def _split_chunks(chunks: list[Chunk], max_tokens: int) -> Iterator[Chunk]:
    """No cut divides an image, whose tokens may see one another both ways. So a chunk of one image may be longer."""
    for row, start, context in chunks:
        while start < len(context):
            stop = min(start + max_tokens, len(context))
            if image := image_around(context, stop):
                stop = image.start if image.start > start else image.stop
            yield Chunk(row, start, context[:stop])
            start = stop


def _prefill_at_once(model: Model, cache: KVCache, ops: ModuleType, chunks: list[Chunk]) -> None:
    by_chunk = [(chunk.ids, np.full(len(chunk.ids), chunk.row), np.arange(chunk.start, chunk.end)) for chunk in chunks]
    by_token = np.concatenate(by_chunk, 1, dtype=np.int64)  # (3, T)
    ids, rows, positions = distributed.put(by_token, distributed.device())
    flash = _flash_by_pool(model, cache, chunks) if prefills_with_flash(ops) else []
    scan = model.scan if model.route.fused else delta.plain
    lengths = [len(chunk.ids) for chunk in chunks]
    attend = PagedAttention(cache, ops, rows, positions, flash, scan, lengths)

    with_images = [index for index, chunk in enumerate(chunks) if chunk.context.max() >= STAND_IN]
    places = [0, *accumulate(lengths)]
    spans = [Span(chunks[index].context, chunks[index].start, places[index]) for index in with_images]
    if model.vision:
        image_rows = [chunks[index].row for index in with_images]
        attend.two_way = [model.vision.two_way(spans, list(pool_pages[image_rows])) for pool_pages in cache.pages]
    _hidden_states(model, ids, positions, attend, spans)


def _flash_by_pool(model: Model, cache: KVCache, chunks: list[Chunk]) -> list[Attend]:
    """For each pool of pages, the attention of every chunk to its sequence's pages, up to the chunk's end."""
    lengths = [len(chunk.ids) for chunk in chunks]
    most_keys = paths.KEYS_PER_TOKEN * model.pack_tokens
    attends: list[Attend] = []
    for pool_pages in cache.pages:
        pages_by_chunk = [pool_pages[chunk.row, : chunk.end] for chunk in chunks]
        calls = paths.gathering(lengths, pages_by_chunk, most_keys, distributed.device())
        attends.append(model.attention_for(paths.Paths(calls)))
    return attends


class Bursts:
    """Draws several tokens for each sequence with no help from the host.

    Each sequence's last token stays on the device, as the input of its next burst.
    """

    def __init__(self, model: Model, cache: KVCache, ops: ModuleType, batch_size: int, temperature: float) -> None:
        device = distributed.device()
        self._model = model
        self._cache = cache
        self._ops = ops
        self._max_batch_size = batch_size
        self._temperature = temperature
        self._device = device
        self._last_token = torch.zeros(cache.idle_row + 1, dtype=torch.int64, device=device)  # by row of the page table
        self._rope_offset = torch.zeros_like(self._last_token)  # after an image, Qwen's positions lag behind the pages
        # A CUDA graph reads and writes the next three in place. They have one entry for each sequence of the batch.
        self._state = torch.zeros(5, batch_size, 1, dtype=torch.int64, device=device)
        self._burst = torch.zeros(3, batch_size, BURST_TOKENS, dtype=torch.float64, device=device)
        self._scale_and_top_p = self._to_device(np.full((batch_size, 2), NO_WARP))
        self.graphs: dict[tuple[int, bool], Callable[[], object]] = {}
        """The replays, by batch size and by whether they call `warp_logits`."""
        self._graph_pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def begin(self, rows: list[int], tokens: list[int], rope_offsets: list[int]) -> None:
        """Set the token from which each of these rows continues, and what to add to its positions for RoPE."""
        on_device = self._to_device([rows, tokens, rope_offsets])
        self._last_token.index_copy_(0, on_device[0], on_device[1])
        if self._has_rope_offsets:
            self._rope_offset.index_copy_(0, on_device[0], on_device[2])

    @property
    def _has_rope_offsets(self) -> bool:
        return self._model.vision is not None and self._model.vision.has_three_axes

    def launch(
        self, cursors: np.ndarray, uniforms: np.ndarray, scale_and_top_p: np.ndarray, use_graphs: bool
    ) -> Callable[[], np.ndarray]:
        """Queue a burst. Returns a function that waits for the tokens and their log-probs, (2, B, tokens).

        `cursors` is (3, B): each sequence's `_ROW`, `_END` and `_POSITION`. `uniforms` is (B, tokens), and
        `scale_and_top_p` is (B, 2).
        """
        count, burst_length = uniforms.shape
        is_warped = bool((scale_and_top_p != NO_WARP).any())
        if is_warped:
            self._scale_and_top_p[:count] = self._to_device(scale_and_top_p)
        if use_graphs:
            padded_count, step = self.graph(count, is_warped)
        else:
            padded_count = count
            step = functools.partial(self._next_token, count, is_warped)
        self._set_state(cursors, padded_count)
        self._burst[_UNIFORMS, :count, :burst_length] = self._to_device(uniforms)
        rows = self._state[_ROW, :count, 0].clone()  # the steps overwrite the row of a sequence that reaches its limit
        for _ in range(burst_length):
            step()
        self._last_token.index_copy_(0, rows, self._state[_TOKEN, :count, 0])
        return self._start_download(self._burst[_TOKENS : _LOGPS + 1, :count, :burst_length])

    def graph(self, count: int, is_warped: bool = False, check_syncs: bool = False) -> tuple[int, Callable[[], object]]:
        """The batch size and the replay of the smallest graph for `count` sequences, which is captured if need be.

        With `is_warped`, the graph calls `warp_logits`. Such graphs are safe to capture on first use: only an
        evaluation needs them, and nothing trains then.
        """
        rounded_up = next(size for size in GRAPH_ROWS if size >= count)
        size = min(self._max_batch_size, rounded_up)
        if (size, is_warped) not in self.graphs:
            self._set_state(np.zeros((3, 0)), size)  # all rows idle, so the capture's warm-up harms no sequence
            step = functools.partial(self._next_token, size, is_warped)
            self.graphs[size, is_warped] = capture(step, self._graph_pool, check_syncs)
        return size, self.graphs[size, is_warped]

    def _to_device(self, values: Any) -> Tensor:
        return distributed.put(values, self._device)

    def _start_download(self, tensor: Tensor) -> Callable[[], np.ndarray]:
        """Queue a copy to the host, and return a function that waits for it."""
        on_host = tensor.to("cpu", non_blocking=True, copy=True)
        if self._device.type != "cuda":
            return on_host.numpy
        arrived = torch.cuda.Event()
        arrived.record()

        def wait() -> np.ndarray:
            arrived.synchronize()
            return on_host.numpy()

        return wait

    def _set_state(self, cursors: np.ndarray, size: int) -> None:
        """Prepare a batch of `size` for a burst. The entries beyond `cursors` are padding, on the idle row.

        `cursors` is (3, B), as for `launch`.
        """
        state = np.zeros((5, size), np.int64)
        state[_ROW] = self._cache.idle_row
        state[_ROW : _POSITION + 1, : cursors.shape[1]] = cursors
        self._state[_ROW:, :size, 0] = self._to_device(state[_ROW:])
        self._state[_TOKEN, :size, 0] = self._last_token.index_select(0, self._state[_ROW, :size, 0])

    def _next_token(self, size: int, is_warped: bool) -> None:
        """Draw one token for each of `size` sequences, and advance their state. A CUDA graph can hold all of this."""
        model = self._model
        token, row, end, position, index_in_burst = self._state[:, :size]  # each (B, 1)
        burst_uniforms, burst_tokens, burst_logps = self._burst[:, :size]  # each (B, BURST_TOKENS)

        attend = PagedAttention(self._cache, self._ops, row[:, 0], position[:, 0])
        rope_position = position + self._rope_offset[row] if self._has_rope_offsets else position
        hidden = _hidden_states(model, token[:, 0], rope_position[:, 0], attend)
        with batch_invariant_matmuls(self._ops):
            logits = model.head.logits(hidden, model.output_layer, self._temperature or 1, self._ops)
        if is_warped:
            logits = warp_logits(logits, self._scale_and_top_p[:size])
        uniforms = burst_uniforms.gather(1, index_in_burst)
        drawn, logp = draw(logits, uniforms, any_greedy=may_be_negative(uniforms))

        burst_tokens.scatter_(1, index_in_burst, drawn.double())
        burst_logps.scatter_(1, index_in_burst, logp.double())
        token.copy_(drawn)
        self._state[_POSITION : _STEP + 1, :size] += 1  # advances the views `position` and `index_in_burst`
        reached_limit = position >= end  # such a sequence idles for the rest of the burst
        row.masked_fill_(reached_limit, self._cache.idle_row)
        position.masked_fill_(reached_limit, 0)
