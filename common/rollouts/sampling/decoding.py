"""Two ways to continue prompts: our continuous batch over a paged cache, and transformers' own `generate`.

Each takes sequences from `waiting`, which any thread may add to. `step` makes some progress, and returns those that
have ended.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common import distributed
from common.kernels import checks, cpu, delta, twins
from common.kernels.cpu import rowwise
from common.kernels.flash import Options, Spans
from common.model import Model
from common.model.attention import Attend, Paths
from common.model.deltanet import Inputs
from common.rollouts.sampling.draws import UNSHAPED, Sequence, draw, shaped
from common.rollouts.sampling.kvcache import GROWTH, Kind, KVCache, Layout, PagedAttention, Pages

MAX_ROWS = 512
GRAPH_ROWS = (4, 8, 16, 32, 64, 128, 192, 256, 384, MAX_ROWS)

Chunk = tuple[int, int, list[int]]  # a row of the table, a position, and the ids from there on


def capture(step: Callable[[], None], pool: Any) -> Callable[[], None]:
    """`step` as a CUDA graph. It must read and write tensors that stay where they are."""
    main, side, graph = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(main)
    try:
        torch.cuda.set_stream(side)
        step()  # compiles kernels and makes workspaces, which a capture may not do
        torch.cuda.set_sync_debug_mode("error")  # a step that reads a value back fails here, before a capture begins
        step()
        torch.cuda.set_sync_debug_mode("default")
        # Thread-local, because NCCL's watchdog thread keeps running.
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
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


@dataclass
class _Running:
    sequence: Sequence
    row: int
    pages: Pages


class ContinuousBatch:
    """Up to `rows` sequences run at once. When pages run out, the youngest is preempted, and is computed again later.

    The host looks at the tokens once in a `burst` of them. With the CPU's kernels, every token is computed alike
    whatever runs beside it, and whether it is read or written, so timing and the cache's size change no bit. Only
    linear attention rounds otherwise when it reads.
    """

    def __init__(self, model: Model, longest: int, rows: int, temperature: float) -> None:
        self._model, self.ops, self.temperature = model, model.ops if model.route.fused else twins, temperature
        self.layout, self.rows, self.waiting = cache_layout(model, longest), rows, deque[Sequence]()
        self._matrices = rowwise.with_matrices(model)
        self._device = device = distributed.device()
        self.burst, self.use_graphs = GROWTH if device.type == "cuda" else 1, False
        self.running: list[_Running] = []
        self._unwritten: list[tuple[int, int, Pages]] = []  # for the table: a row, a position, and the pages from there
        self._state = torch.zeros(4, rows, 1, dtype=torch.int64, device=device)  # token, row, position, place in burst
        self._burst = torch.zeros(3, rows, GROWTH, dtype=torch.float64, device=device)  # uniforms, tokens, log-probs
        self._shaping = torch.ones(rows, 2, dtype=torch.float64, device=device)
        self._graphs: dict[tuple[int, bool], Callable[[], object]] = {}

    def open(self, tokens: int, rows: int) -> None:
        """With at most the rows that it was made for."""
        self.rows, self._free_rows = rows, list(range(rows))
        self._cache = KVCache(self.layout, tokens, self.rows, self._device)
        self._graph_pool = torch.cuda.graph_pool_handle() if self._state.is_cuda else None

    def close(self) -> None:
        """Give all memory back. The graphs go too, because they hold its addresses."""
        self.forget()
        self._graphs.clear()
        vars(self).pop("_cache", None)

    def forget(self) -> None:
        """Drop every key and value, as the weights change. Running sequences are computed again."""
        while self.running:
            self._preempt()
        if hasattr(self, "_cache"):
            self._cache.forget_all()

    def capture_graphs(self) -> None:
        """Now, and not when each is first needed, because a capture cannot run beside another thread's work."""
        with torch.inference_mode():
            for size in GRAPH_ROWS[::-1] if self.use_graphs else ():
                self._graph(size)

    def _graph(self, count: int, is_shaped: bool = False) -> tuple[int, Callable[[], object]]:
        """Only an evaluation has `shaped` draws, and nothing trains beside that."""
        size = min(self.rows, next(size for size in GRAPH_ROWS if size >= count))
        if (size, is_shaped) not in self._graphs:
            self._state[:, :size, 0] = self._put([(0, self.rows, 0, 0)] * size).T
            step = functools.partial(self._next_token, size, is_shaped)
            self._graphs[size, is_shaped] = capture(step, self._graph_pool)
        return size, self._graphs[size, is_shaped]

    def step(self, version: int) -> list[Sequence]:
        self._grow()
        with rowwise.row_by_row(self._matrices if self.ops is cpu else []):
            # A state can be shared only once it is computed, so recurrent models let sequences in one at a time.
            for entering in ([one] for one in self._admit()) if self._cache.states else [list(self._admit())]:
                self._write_table()
                self._prefill([(row, start, ids[start:]) for (row, start, ids), _ in entering])
                for (row, start, ids), held in entering:
                    self._cache.save_state(row, ids if start < len(ids) else [])
                    for pages in held:
                        self._cache.keep_windows(pages, len(ids))
            if self.running:
                self._write_table()
                self._decode(version)
        ended = [each for each in self.running if each.sequence.stop]
        self.running = [each for each in self.running if not each.sequence.stop]
        for each in ended:
            if each.sequence.request.episode and not self._cache.states:  # which may have run on past its end
                self._cache.remember(each.sequence.request.prompt + each.sequence.tokens[:-1], each.pages)
            self._leave(each)
        return [each.sequence for each in ended]

    def _needs(self, sequence: Sequence, more: int) -> int:
        """The pages that it must hold to draw `more` tokens. The last one drawn needs none."""
        return min(sequence.length + more, len(sequence.request.prompt) + sequence.request.limit) - 1

    def _grow(self) -> None:
        for each in self.running:  # oldest first, while the list may shrink from its end
            sequence, held = each.sequence, each.pages.shape[1]
            if held >= self._needs(sequence, self.burst):
                continue
            self._cache.keep_windows(each.pages, sequence.length - 1)
            while (pages := self._cache.take(self._needs(sequence, GROWTH) - held)) is None:
                if (len(self.running) > 1 or not self._cache.forget_all()) and self._preempt() is each:
                    return
            each.pages = np.concatenate([each.pages, pages], 1)
            self._unwritten.append((each.row, held, pages))

    def _admit(self) -> Iterator[tuple[tuple[int, int, list[int]], list[Pages]]]:
        """For each that enters: its row, the tokens that are cached, all its ids but the last, and who holds them."""
        while self.waiting and self._free_rows:
            sequence = self.waiting[0]
            ids = (sequence.request.prompt + sequence.tokens)[:-1]
            known = self._cache.recall(ids)
            spare = len(self.running) * (GROWTH + len(sequence.tokens) // 8)  # or it would soon be preempted again
            new = self._cache.take(self._needs(sequence, GROWTH) - known.shape[1], spare)
            if new is None:
                self._cache.release(known)
                if self.running or not self._cache.forget_all():
                    return
                continue
            each = _Running(self.waiting.popleft(), self._free_rows.pop(), np.concatenate([known, new], 1))
            self.running.append(each)
            self._unwritten.append((each.row, 0, each.pages))
            self._cache.load_state(each.row, ids[: known.shape[1]])
            shared = [] if sequence.tokens else [self._cache.remember(ids, each.pages)]
            yield (each.row, known.shape[1], ids), [each.pages, *shared]

    def _preempt(self) -> _Running:
        self._leave(youngest := self.running.pop())
        self.waiting.appendleft(youngest.sequence)
        return youngest

    def _leave(self, each: _Running) -> None:
        self._cache.release(each.pages)
        self._free_rows.append(each.row)

    def _put(self, values: Any) -> Tensor:
        return distributed.put(values, self._device)

    def _write_table(self) -> None:
        if self._unwritten:
            width = self._cache.table.shape[2]
            at = [row * width + start + np.arange(pages.shape[1]) for row, start, pages in self._unwritten]
            pages = np.concatenate([pages for *_, pages in self._unwritten], 1)
            self._cache.table.flatten(1).index_copy_(1, self._put(np.concatenate(at)), self._put(pages))
            self._unwritten.clear()

    def _prefill(self, chunks: list[Chunk]) -> None:
        """In order, since one may share the pages of those before, and a pack's worth at a time."""
        size, batch, filled = self._model.pack_tokens, list[Chunk](), 0
        for row, start, ids in chunks:
            for at in range(0, len(ids), size):
                cost = max(len(ids[at : at + size]), (start + at) // 8)  # flash gathers the keys before it
                if batch and filled + cost > size:
                    self._read(batch)
                    batch, filled = [], 0
                batch.append((row, start + at, ids[at : at + size]))
                filled += cost
        if batch:
            self._read(batch)

    def _read(self, chunks: list[Chunk]) -> None:
        tokens = [(token, row, start + at) for row, start, ids in chunks for at, token in enumerate(ids)]
        ids, rows, positions = self._put(np.array(tokens).T.copy())
        flash: list[Attend] = []
        if self.ops is not cpu:
            queries = [0, *accumulate(len(ids) for *_, ids in chunks)]
            keys = [0, *accumulate(start + len(ids) for _, start, ids in chunks)]
            spans = Spans(queries, keys, *self._put(np.array([queries, keys], np.int32)))
            paths = torch.cat([self._cache.table[:, row, : start + len(ids)] for row, start, ids in chunks], 1)
            flash += (self._model.attention_for(Paths(spans, pages)) for pages in paths)
        scan = self._model.scan if self._model.route.fused else delta.plain
        _hidden(self._model, ids, positions, PagedAttention(self._cache, self.ops, rows, positions, flash, scan))

    def _decode(self, version: int) -> None:
        sequences, count = [each.sequence for each in self.running], len(self.running)
        shaping = [sequence.shaping(self.temperature) for sequence in sequences]
        if is_shaped := any(each != UNSHAPED for each in shaping):
            self._shaping[:count] = self._put(shaping)
        eager = count, functools.partial(self._next_token, count, is_shaped)
        size, step = self._graph(count, is_shaped) if self.use_graphs else eager
        last = [(s.tokens or s.request.prompt)[-1] for s in sequences]
        state = [(token, each.row, each.sequence.length - 1, 0) for token, each in zip(last, self.running, strict=True)]
        burst = min(self.burst, *(s.request.limit - len(s.tokens) for s in sequences))
        self._state[:, :size, 0] = self._put(state + [(0, self.rows, 0, 0)] * (size - count)).T
        self._burst[0, :count, :burst] = self._put(
            [sequence.uniforms(burst, not self.temperature) for sequence in sequences]
        )
        for _ in range(burst):
            step()
        for sequence, tokens, logps in zip(sequences, *self._burst[1:, :count, :burst].tolist(), strict=True):
            for token, logp in zip(tokens, logps, strict=True):
                sequence.add(int(token), logp, version)

    def _next_token(self, size: int, is_shaped: bool) -> None:
        model, (token, row, position, place) = self._model, self._state[:, :size]
        uniforms, tokens, logps = self._burst[:, :size]
        attend = PagedAttention(self._cache, self.ops, row[:, 0], position[:, 0])
        hidden = _hidden(model, token[:, 0], position[:, 0], attend)
        with rowwise.Tiles() if self.ops is cpu else nullcontext():
            logits = model.head.logits(hidden, model.output_layer, self.temperature or 1, self.ops)
        logits = shaped(logits, self._shaping[:size]) if is_shaped else logits
        drawn, logp = draw(logits, uniforms := uniforms.gather(1, place), logits.is_cuda or bool(uniforms.min() < 0))
        tokens.scatter_(1, place, drawn.double())
        logps.scatter_(1, place, logp.double())
        token.copy_(drawn)
        self._state[2:, :size] += 1


class OwnCache:
    """For any architecture: transformers' `generate` and cache. One prompt at a time, so nothing is padded."""

    def __init__(self, model: Model, rows: int, temperature: float) -> None:
        from transformers import GenerationConfig

        self._model, self.rows, self.temperature, self.waiting = model, rows, temperature, deque[Sequence]()
        self.running = ()  # between two steps
        model.hf.generation_config = GenerationConfig()  # no top-k, top-p or penalty from anywhere

    def step(self, version: int) -> list[Sequence]:
        if not self.waiting:
            return []
        group, device = [self.waiting.popleft()], distributed.device()
        prompt, alone = group[0].request.prompt, group[0].request.episode  # timing must not choose a call's company
        while self.waiting and self.waiting[0].request.prompt == prompt and len(group) < self.rows and not alone:
            group.append(self.waiting.popleft())

        def choose(input_ids: Tensor, logits: Tensor) -> Tensor:
            """Draws the tokens, and answers with logits that leave greedy search no other choice."""
            uniforms = torch.tensor(
                np.stack([sequence.uniforms(1, not self.temperature) for sequence in group]), device=device
            )
            tempered, shaping = (
                logits.float() / (self.temperature or 1),
                [each.shaping(self.temperature) for each in group],
            )
            if any(each != UNSHAPED for each in shaping):
                tempered = shaped(tempered, torch.tensor(shaping, device=device))
            tokens, logps = draw(tempered, uniforms, any_greedy=True)
            for sequence, (token,), (logp,) in zip(group, tokens.tolist(), logps.tolist(), strict=True):
                sequence.add(token, logp, version)
            return torch.zeros_like(logits).scatter_(1, tokens, 1.0)

        input_ids = torch.tensor([prompt] * len(group), device=device)
        self._model.hf.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            do_sample=False,
            use_cache=True,
            max_new_tokens=max(sequence.request.limit for sequence in group),
            logits_processor=[choose],
            stopping_criteria=[lambda *_, **__: torch.tensor([bool(each.stop) for each in group], device=device)],
        )
        return group
