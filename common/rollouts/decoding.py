"""Two ways to continue prompts: our continuous batch over a shared-prompt cache, and transformers' own `generate`.

Both leave the choice of each token to `Sequence`s and `draw`, so they sample the same distribution from the same seeds.
"""

from collections import Counter, deque
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import distributed
from common.data import Group
from common.kernels import cpu, twins
from common.kernels.flash import Options
from common.model import Model
from common.model.attention import Attend
from common.model.packing import Pack, Piece
from common.rollouts.kvcache import DecodeAttention, KVCache

_BLOCK = 128


@dataclass
class Sequence:
    """One completion in the making. Its randomness is drawn up front, so its neighbours cannot change it."""

    prompt: int  # index among the call's prompts
    uniforms: np.ndarray  # one for each token that it may have
    stop_ids: Collection[int]
    tokens: list[int] = field(default_factory=list)
    logps: list[float] = field(default_factory=list)

    @property
    def done(self) -> bool:
        return len(self.tokens) == len(self.uniforms) or (bool(self.tokens) and self.tokens[-1] in self.stop_ids)


def draw(logits: Tensor, sequences: list[Sequence], greedy: bool) -> None:
    """Add one token to each sequence, from softmax(logits) by its inverse distribution function."""
    count, size = logits.shape
    probabilities = logits.softmax(-1)
    if greedy:
        tokens = logits.argmax(-1, keepdim=True)
    else:  # first a block of the vocabulary, then a token in it: two short sums in fp64 instead of a long one
        blocks = F.pad(probabilities, (0, -size % _BLOCK)) if size % _BLOCK else probabilities
        blocks = blocks.view(count, -1, _BLOCK)
        uniforms = torch.tensor([[sequence.uniforms[len(sequence.tokens)]] for sequence in sequences])
        block, rest = _invert(blocks.sum(-1), 1 - uniforms.to(logits.device))
        within, _ = _invert(blocks.take_along_dim(block[..., None], 1)[:, 0], rest)
        tokens = (block * _BLOCK + within).clamp(max=size - 1)
    logps = probabilities.gather(1, tokens).log()
    for sequence, token, logp in zip(sequences, tokens.flatten().tolist(), logps.flatten().tolist(), strict=True):
        sequence.tokens.append(token)
        sequence.logps.append(logp)


def _invert(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The entry at which each row's running sum reaches a share in (0, 1] of its total, and how far into it."""
    running = weights.cumsum(-1, dtype=torch.float64)
    point = shares * running[:, -1:]
    index = torch.searchsorted(running, point).clamp(max=weights.shape[1] - 1)
    return index, (1 - (running.gather(1, index) - point) / weights.gather(1, index)).clamp(1e-12, 1)


def capture(step: Callable[[], Tensor], pool: Any) -> Callable[[], Tensor]:
    """`step` as a CUDA graph. It must read its inputs from tensors that stay where they are."""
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
            output = step()
    finally:  # a failed capture would leave its own stream current
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.set_stream(main)
        main.wait_stream(side)

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


class ContinuousBatch:
    """Finished sequences leave and waiting ones enter, within `cache_tokens`. A prompt is prefilled once."""

    def __init__(
        self,
        model: Model,
        prompt_tokens: int,
        new_tokens: int,
        prompts: int,
        samples: int,
        cache_tokens: int | None,
        device_bytes: int,
    ) -> None:
        self._model, self._ops = model, model.ops if model.route.fused else twins
        layers, like = self._discover()
        if cache_tokens is None:
            cache_tokens = int(0.15 * device_bytes) // (2 * len(layers) * like.nbytes)

        def prompt_slots(slots: int) -> int:  # stragglers hold on to their prompts, so allow twice the fewest
            return min(prompts, slots, 2 * -(-slots // samples))

        fitting = range(min(prompts * samples, 512), 0, -1)
        self.slots = next((n for n in fitting if n * new_tokens + prompt_slots(n) * prompt_tokens <= cache_tokens), 1)
        self._prompt_slots = prompt_slots(self.slots)
        self._cache = KVCache(layers, like, (self._prompt_slots, prompt_tokens), (self.slots, new_tokens))
        self.cache_tensors = [self._cache.prompts, self._cache.own]
        # For each slot: its last token, prompt slot, prompt length, and own tokens cached.
        self._state = torch.zeros(4, self.slots, dtype=torch.int64, device=like.device)
        self.graphs: dict[int, Callable[[], Tensor]] = {}

    def capture_graphs(self) -> None:
        """One graph for each of a few batch sizes, largest first, all in one memory pool."""
        pool = torch.cuda.graph_pool_handle() if self._state.is_cuda else None
        sizes = {self.slots, *(size for size in (4, 8, 16, 32, 64, 128, 192, 256, 384) if size < self.slots)}
        self._state.zero_()
        self.graphs = {n: capture(lambda n=n: self._step(n), pool) for n in sorted(sizes, reverse=True)}  # type: ignore[misc]

    def run(self, prompts: list[list[int]], sequences: list[Sequence], temperature: float) -> None:
        with cpu.thin_linears(self._model) if self._ops is cpu else nullcontext():
            self._run(prompts, sequences, temperature)

    def _run(self, prompts: list[list[int]], sequences: list[Sequence], temperature: float) -> None:
        waiting = deque(sequences)
        running: list[Sequence] = []
        unfinished = Counter(sequence.prompt for sequence in sequences)
        free, slot_of = list(range(self._prompt_slots))[::-1], {}
        last_hidden: dict[int, Tensor] = {}  # of each prefilled prompt: it gives every member's first token
        hidden: list[Tensor] = []
        while waiting or running:
            entering: list[Sequence] = []
            new_prompts = []
            while waiting and len(running) + len(entering) < self.slots and (waiting[0].prompt in slot_of or free):
                entering.append(waiting.popleft())
                if entering[-1].prompt not in slot_of:
                    slot_of[entering[-1].prompt] = free.pop()
                    new_prompts.append(entering[-1].prompt)
            last_hidden |= self._prefill({index: prompts[index] for index in new_prompts}, slot_of)
            running += entering
            hidden += [last_hidden[sequence.prompt][None] for sequence in entering]

            logits = self._model.head.logits(torch.cat(hidden), self._model.output_layer, temperature or 1, self._ops)
            draw(logits, running, greedy=not temperature)
            for slot in [slot for slot, sequence in enumerate(running) if sequence.done][::-1]:
                prompt, last = running[slot].prompt, running.pop()
                if slot < len(running):  # the last sequence fills the gap
                    self._cache.move(len(running), slot, len(last.tokens) - 1)
                    running[slot] = last
                unfinished[prompt] -= 1
                if not unfinished[prompt]:
                    free = sorted([*free, slot_of.pop(prompt)], reverse=True)
                    del last_hidden[prompt]
            state = [(s.tokens[-1], slot_of[s.prompt], len(prompts[s.prompt]), len(s.tokens) - 1) for s in running]
            hidden = [self._decode(state)] if running else []

    def _decode(self, state: list[tuple[int, int, int, int]]) -> Tensor:
        size = min((size for size in self.graphs if size >= len(state)), default=len(state))
        self._state[:, :size] = torch.tensor(state + [(0,) * 4] * (size - len(state))).T  # spare slots do idle work
        return (self.graphs[size]() if self.graphs else self._step(size))[: len(state)]

    def _step(self, size: int) -> Tensor:
        tokens, prompt_slot, prompt_length, cached = self._state[:, :size]
        attend = DecodeAttention(self._cache, self._ops, prompt_slot, prompt_length, cached)
        return self._hidden(tokens[None], (prompt_length + cached)[None], attend)

    def _hidden(self, input_ids: Tensor, position_ids: Tensor, attend: Attend) -> Tensor:
        backbone = self._model.hf.base_model
        return backbone(
            input_ids=input_ids, position_ids=position_ids, use_cache=False, attend=attend
        ).last_hidden_state[0]

    def _prefill(self, prompts: dict[int, list[int]], slot_of: dict[int, int]) -> dict[int, Tensor]:
        """Cache these prompts, a pack at a time, and return the hidden state at the end of each."""
        packs: list[list[int]] = []
        filled = 0
        for index, prompt in prompts.items():
            filled += len(prompt) + 1
            if not packs or filled > self._model.pack_tokens:
                packs.append([])
                filled = len(prompt) + 1
            packs[-1].append(index)
        last_hidden: dict[int, Tensor] = {}
        for indices in packs:
            pack = _prompt_pack([prompts[index] for index in indices])
            owners = np.concatenate([[slot_of[index]] * len(prompts[index]) + [-1] for index in indices])  # -1: dummy
            real = np.flatnonzero(owners >= 0)
            slots, tokens = (torch.tensor(values, device=self._state.device) for values in (owners[real], real))
            attend = self._model.attention_for(pack)
            recording = self._cache.recording(attend, slots, pack.position_ids[0, tokens], tokens)
            last_hidden |= zip(
                indices, self._hidden(pack.input_ids, pack.position_ids, recording)[pack.predictors], strict=True
            )
        return last_hidden

    def _discover(self) -> tuple[list[nn.Module], Tensor]:
        """The attention layers, and one token's keys as an example of their shape and type."""
        seen: dict[nn.Module, list[Tensor]] = {}

        def note(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options, sinks: Tensor | None) -> Tensor:
            seen[layer] = [k[0], v[0]]
            return q.new_zeros(*q.shape[:2], v.shape[-1])

        pack = _prompt_pack([[0]])
        self._hidden(pack.input_ids, pack.position_ids, note)
        if len({tensor.shape for pair in seen.values() for tensor in pair}) != 1:
            raise ValueError("its keys and values are not all of one shape")
        return list(seen), next(iter(seen.values()))[0]


def _prompt_pack(prompts: list[list[int]]) -> Pack:
    """Each prompt gets a dummy response of one token, so `predictors` points at its end."""
    return Pack([Piece(Group(prompt, [[0]]), 0, 0) for prompt in prompts], "shared", distributed.device())


class OwnCache:
    """For any architecture: transformers' `generate` and cache. One prompt at a time, so nothing is padded."""

    def __init__(self, model: Model, slots: int) -> None:
        from transformers import GenerationConfig

        self._model, self.slots = model, slots
        model.hf.generation_config = GenerationConfig()  # no top-k, top-p or penalty from anywhere

    def run(self, prompts: list[list[int]], sequences: list[Sequence], temperature: float) -> None:
        for index, prompt in enumerate(prompts):
            group = [sequence for sequence in sequences if sequence.prompt == index]
            for start in range(0, len(group), self.slots):
                self._generate(prompt, group[start : start + self.slots], temperature)

    def _generate(self, prompt: list[int], group: list[Sequence], temperature: float) -> None:
        device = distributed.device()

        def choose(input_ids: Tensor, logits: Tensor) -> Tensor:
            """Draws the tokens, and answers with logits that leave greedy search no other choice."""
            rows = [row for row, sequence in enumerate(group) if not sequence.done]
            if rows:
                draw(logits[rows].float() / (temperature or 1), [group[row] for row in rows], greedy=not temperature)
            chosen = torch.tensor([sequence.tokens[-1:] for sequence in group], device=device)
            return torch.zeros_like(logits).scatter_(1, chosen, 1.0)

        input_ids = torch.tensor([prompt] * len(group), device=device)
        self._model.hf.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            do_sample=False,
            use_cache=True,
            max_new_tokens=len(group[0].uniforms),
            logits_processor=[choose],
            stopping_criteria=[lambda *_, **__: torch.tensor([sequence.done for sequence in group], device=device)],
        )
