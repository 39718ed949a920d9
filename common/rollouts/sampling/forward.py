"""The model's forward pass over the paged cache: the prefill of prompts, and the decoding of a burst of tokens."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from itertools import accumulate
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common import distributed
from common.kernels import checks, cpu, delta
from common.kernels.cpu import rowwise
from common.kernels.flash import Options, Spans
from common.model import Model
from common.model.attention import Attend, Paths
from common.model.deltanet import Inputs
from common.rollouts.sampling.draws import UNSHAPED, draw, shaped
from common.rollouts.sampling.kvcache import GROWTH, Kind, KVCache, Layout, PagedAttention

MAX_ROWS = 512
GRAPH_ROWS = (4, 8, 16, 32, 64, 128, 192, 256, 384, MAX_ROWS)

Chunk = tuple[int, int, np.ndarray]  # a row of the table, a position, and the ids from there on


@functools.cache
def _capturing_stream() -> Any:
    """One for all captures, because cuBLAS keeps a workspace for every stream that it has met."""
    return torch.cuda.Stream()


def capture(step: Callable[[], None], pool: Any) -> Callable[[], None]:
    """`step` as a CUDA graph. It must read and write tensors that stay where they are."""
    main, side, graph = torch.cuda.current_stream(), _capturing_stream(), torch.cuda.CUDAGraph()
    side.wait_stream(main)
    try:
        torch.cuda.set_stream(side)
        step()  # compiles kernels and makes workspaces, which a capture may not do
        torch.cuda.set_sync_debug_mode("error")  # a step that reads a value back fails here, before a capture begins
        step()
        torch.cuda.set_sync_debug_mode("default")
        # Thread-local, because NCCL's watchdog thread keeps running.
        with torch.cuda.graph(graph, pool=pool, stream=side, capture_error_mode="thread_local"):
            step()
    finally:  # a failed capture would leave its own stream current
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.set_stream(main)
        main.wait_stream(side)
    return graph.replay


def cache_layout(model: Model, longest: int) -> Layout:
    """Finds the layers that need a cache by running one token."""
    shapes: set[checks.Shape] = set()
    layers: dict[nn.Module, Kind] = {}
    states: dict[nn.Module, list[Tensor]] = {}

    def note(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options, sinks: Tensor | None) -> Tensor:
        window = options.window if (options.window or longest) < longest else None
        layers[layer] = Kind(window, k.shape[1], max(k.shape[2], v.shape[2]), k.dtype)
        shapes.add(checks.Shape.of(q, v, options))
        return q.new_zeros(*q.shape[:2], v.shape[2])

    def recur(layer: nn.Module, inputs: Inputs) -> Tensor:
        (_, k, v), x = inputs.qkv, inputs.joined()
        history = torch.empty(inputs.filters[0].shape[2] - 1, x.shape[1], dtype=x.dtype, device="meta")
        states[layer] = [history, torch.empty(v.shape[1], k.shape[2], v.shape[2], device="meta")]
        return torch.zeros_like(v)

    note.recur = recur  # type: ignore[attr-defined]
    zero = torch.zeros(1, dtype=torch.int64, device=distributed.device())
    _hidden(model, zero, zero, note)
    return Layout(layers, states, longest, shapes)


def _hidden(model: Model, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    inputs = {"input_ids": ids[None], "position_ids": positions[None]}
    return model.hf.base_model(**inputs, use_cache=False, attend=attend).last_hidden_state[0]


def prefill(model: Model, cache: KVCache, ops: ModuleType, chunks: list[Chunk]) -> None:
    """In order, since one may share the pages of those before, and a pack's worth at a time."""
    size, batch, filled = model.pack_tokens, list[Chunk](), 0
    for row, start, ids in chunks:
        for at in range(0, len(ids), size):
            cost = max(len(ids[at : at + size]), (start + at) // 8)  # flash gathers the keys before it
            if batch and filled + cost > size:
                _prefill_at_once(model, cache, ops, batch)
                batch, filled = [], 0
            batch.append((row, start + at, ids[at : at + size]))
            filled += cost
    if batch:
        _prefill_at_once(model, cache, ops, batch)


def _prefill_at_once(model: Model, cache: KVCache, ops: ModuleType, chunks: list[Chunk]) -> None:
    device, lengths = distributed.device(), [len(ids) for *_, ids in chunks]
    by_chunk = [(ids, np.full(len(ids), row), start + np.arange(len(ids))) for row, start, ids in chunks]
    ids, rows, positions = distributed.put(np.concatenate(by_chunk, 1, dtype=np.int64), device)
    flash: list[Attend] = []
    if ops is not cpu:
        queries, keys = [0, *accumulate(lengths)], [0, *accumulate(start + len(ids) for _, start, ids in chunks)]
        spans = Spans(queries, keys, *distributed.put(np.array([queries, keys], np.int32), device))
        paths = np.concatenate([cache.pages[:, row, : start + len(ids)] for row, start, ids in chunks], 1)
        flash += (model.attention_for(Paths(spans, pages)) for pages in distributed.put(paths, device))
    scan = model.scan if model.route.fused else delta.plain
    _hidden(model, ids, positions, PagedAttention(cache, ops, rows, positions, flash, scan, lengths))


class Bursts:
    """Draws several tokens for each sequence with no help from the host. The last of each stays on the device."""

    def __init__(self, model: Model, cache: KVCache, ops: ModuleType, rows: int, temperature: float) -> None:
        self._model, self._cache, self._ops, self._rows, self._temperature = model, cache, ops, rows, temperature
        self._device = device = distributed.device()
        self._last = torch.zeros(cache.idle_row + 1, dtype=torch.int64, device=device)  # by row of the table
        self._state = torch.zeros(5, rows, 1, dtype=torch.int64, device=device)  # token, row, end, position, place
        self._burst = torch.zeros(3, rows, GROWTH, dtype=torch.float64, device=device)  # uniforms, tokens, log-probs
        self._shaping = torch.ones(rows, 2, dtype=torch.float64, device=device)
        self.graphs: dict[tuple[int, bool], Callable[[], object]] = {}
        self._graph_pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def begin(self, rows: list[int], tokens: list[int]) -> None:
        """These rows go on from these tokens."""
        self._last.index_copy_(0, *self._put([rows, tokens]))

    def launch(
        self, places: np.ndarray, uniforms: np.ndarray, shaping: np.ndarray, use_graphs: bool
    ) -> Callable[[], np.ndarray]:
        """`places` has each sequence's row, end and position, (3, B), and `uniforms` is (B, tokens).

        Returns the function that waits for the tokens and their log-probs, (2, B, tokens).
        """
        count, length = uniforms.shape
        if is_shaped := bool((shaping != UNSHAPED).any()):
            self._shaping[:count] = self._put(shaping)
        eager = count, functools.partial(self._next_token, count, is_shaped)
        size, step = self.graph(count, is_shaped) if use_graphs else eager
        self._set_state(places, size)
        self._burst[0, :count, :length] = self._put(uniforms)
        rows = self._state[1, :count, 0].clone()
        for _ in range(length):
            step()
        self._last.index_copy_(0, rows, self._state[0, :count, 0])
        drawn = self._burst[1:, :count, :length].to("cpu", non_blocking=True, copy=True)
        if self._device.type != "cuda":
            return drawn.numpy
        (arrived := torch.cuda.Event()).record()

        def wait() -> np.ndarray:
            arrived.synchronize()
            return drawn.numpy()

        return wait

    def graph(self, count: int, is_shaped: bool = False) -> tuple[int, Callable[[], object]]:
        """Only an evaluation has `shaped` draws, and nothing trains beside that."""
        size = min(self._rows, next(size for size in GRAPH_ROWS if size >= count))
        if (size, is_shaped) not in self.graphs:
            self._set_state(np.zeros((3, 0)), size)
            step = functools.partial(self._next_token, size, is_shaped)
            self.graphs[size, is_shaped] = capture(step, self._graph_pool)
        return size, self.graphs[size, is_shaped]

    def _put(self, values: Any) -> Tensor:
        return distributed.put(values, self._device)

    def _set_state(self, places: np.ndarray, size: int) -> None:
        state = np.zeros((4, size), np.int64)
        state[0] = self._cache.idle_row
        state[:3, : places.shape[1]] = places
        self._state[1:, :size, 0] = self._put(state)
        self._state[0, :size, 0] = self._last.index_select(0, self._state[1, :size, 0])

    def _next_token(self, size: int, is_shaped: bool) -> None:
        model, (token, row, end, position, place) = self._model, self._state[:, :size]
        uniforms, tokens, logps = self._burst[:, :size]
        attend = PagedAttention(self._cache, self._ops, row[:, 0], position[:, 0])
        hidden = _hidden(model, token[:, 0], position[:, 0], attend)
        with rowwise.Tiles() if self._ops is cpu else nullcontext():
            logits = model.head.logits(hidden, model.output_layer, self._temperature or 1, self._ops)
        logits = shaped(logits, self._shaping[:size]) if is_shaped else logits
        drawn, logp = draw(logits, uniforms := uniforms.gather(1, place), logits.is_cuda or bool(uniforms.min() < 0))
        tokens.scatter_(1, place, drawn.double())
        logps.scatter_(1, place, logp.double())
        token.copy_(drawn)
        self._state[3:, :size] += 1
        at_its_limit = position >= end  # it idles for the rest of the burst
        row.masked_fill_(at_its_limit, self._cache.idle_row)
        position.masked_fill_(at_its_limit, 0)
