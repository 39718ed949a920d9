"""Samples completions from an unsharded copy of the policy: token ids in; tokens, log-probs and stop reasons out."""

import dataclasses
import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from common import distributed, memory
from common.data import Group
from common.messages import Stop, first_line, require, warn
from common.model.model import Model, disabled
from common.model.packing import Pack, Piece
from common.model.selfcheck import probe_ids
from common.model.weights import allocate
from common.rollouts.decoding import ContinuousBatch, OwnCache, Sequence

Seed = tuple[int, ...]
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.08}  # mean gap to the training forward, in nats


class Sample(NamedTuple):
    tokens: list[int]  # with the token that ended the turn, if one did
    logps: list[float]  # of each token, at the sampling temperature
    stop: Literal["end", "length"]


class Sampler:
    """`model` is an unsharded `Model` without weights; `refresh` fills it. Temperature 0 is greedy.

    `prompts` and `samples` give the size of a usual call on one rank, for which the cache is made. Larger calls queue.
    """

    def __init__(
        self,
        model: Model,
        stop_ids: Collection[int],
        *,
        temperature: float,
        max_new_tokens: int,
        max_prompt_tokens: int,
        prompts: int,
        samples: int,
        cache_tokens: int | None = None,
    ) -> None:
        self._model, self._stop_ids, self._temperature = model, stop_ids, temperature
        self._prompt_tokens, self._new_tokens = max_prompt_tokens, max_new_tokens
        self._prompts, self._samples, self._cache_tokens = prompts, samples, cache_tokens
        self._decoder: ContinuousBatch | OwnCache | None = None
        self._copied: list[Tensor] = []  # the weights that training changes
        self._released: list[Tensor] = []
        needed, available = sum(parameter.nbytes for parameter in model.parameters()), memory.device_bytes()
        require(
            needed < 0.9 * available,
            f"Sampling needs a whole copy of {model.source.name} on each device, and its {needed / 2**30:.1f} GiB do "
            f"not fit in {available / 2**30:.1f} GiB. More ranks will not help: use a smaller model or larger devices.",
        )
        require(
            (cache_tokens or math.inf) >= max_prompt_tokens + max_new_tokens,
            f"--sampler-tokens {cache_tokens} cannot hold one sequence. "
            f"Give it {max_prompt_tokens + max_new_tokens} or more.",
        )

    @contextmanager
    def paused(self, policy: Model) -> Iterator[None]:
        """For a block that changes the policy: `release` before it, and `refresh` after. Every rank must enter."""
        self.release()
        yield
        self.refresh(policy)

    @torch.no_grad()
    def refresh(self, policy: Model) -> None:
        """Copy the policy's weights. Every rank must call this; `generate` then needs no other rank."""
        first = self._decoder is None
        with memory.phase("copying weights to the sampler"):
            if first:
                allocate(self._model)
            while self._released:
                tensor = self._released.pop()
                tensor.untyped_storage().resize_(tensor.nbytes)
                tensor.zero_()
            ours = self._model.state_dict(keep_vars=True)
            self._copied = [ours[name] for name, tensor in policy.named_parameters() if tensor.requires_grad]
            for name, tensor in policy.named_parameters():
                if first or tensor.requires_grad:
                    if isinstance(tensor, DTensor) and distributed.world() > 1:
                        tensor = tensor.to(ours[name].device, ours[name].dtype).full_tensor()  # type: ignore[attr-defined]
                    ours[name].copy_(distributed.local(tensor))
        if first:
            for buffer, source in zip(self._model.buffers(), policy.buffers(), strict=True):
                buffer.copy_(source)
            self._model.use(policy.route)
            with memory.phase("sampling"):
                self._decoder = self._choose_decoder()

    def release(self) -> None:
        """On CPU, lend the cache and the trained weights' memory to training, until the next `refresh`.

        On CUDA both stay where they are, because the graphs hold their addresses.
        """
        if distributed.device().type == "cpu":
            cache = self._decoder.cache_tensors if isinstance(self._decoder, ContinuousBatch) else []
            self._released = [*self._copied, *cache]
            for tensor in self._released:
                tensor.untyped_storage().resize_(0)

    def generate(self, prompts: list[list[int]], seeds: list[list[Seed]]) -> list[list[Sample]]:
        """For each prompt, one sample for each of its seeds. A sample's randomness depends on its seed alone."""
        if self._decoder is None or self._released:
            raise Stop("The sampler has no weights. Call its `refresh` before `generate`, and again after `release`.")
        require(
            all(0 < len(prompt) <= self._prompt_tokens for prompt in prompts),
            f"The sampler was made for prompts of 1 to {self._prompt_tokens} tokens. Raise its max_prompt_tokens.",
        )
        with memory.phase("sampling"):
            return self._run(self._decoder, prompts, seeds, self._stop_ids, self._new_tokens, self._temperature)

    def describe(self) -> dict[str, str]:
        if isinstance(self._decoder, ContinuousBatch):
            graphs = ", CUDA graphs" if self._decoder.graphs else ""
            return {"sampler": f"shared-prompt cache, {self._decoder.slots} sequences at once{graphs}"}
        return {"sampler": "transformers' cache"}

    @staticmethod
    @torch.inference_mode()
    def _run(
        decoder: ContinuousBatch | OwnCache,
        prompts: list[list[int]],
        seeds: list[list[Seed]],
        stop_ids: Collection[int],
        new_tokens: int,
        temperature: float,
    ) -> list[list[Sample]]:
        groups = [
            [Sequence(index, np.random.default_rng(seed).random(new_tokens), stop_ids) for seed in group_seeds]
            for index, group_seeds in enumerate(seeds)
        ]
        decoder.run(prompts, [sequence for group in groups for sequence in group], temperature)
        return [
            [Sample(s.tokens, s.logps, "end" if s.tokens[-1] in stop_ids else "length") for s in group]
            for group in groups
        ]

    def _choose_decoder(self) -> ContinuousBatch | OwnCache:
        """The fastest decoder whose log-probs agree with the training forward."""
        model, route = self._model, self._model.route
        budget = (self._cache_tokens or math.inf) / (self._prompt_tokens + self._new_tokens)
        own, own_route = OwnCache(model, int(min(self._samples, budget))), dataclasses.replace(route, layout="padded")
        problem = "it is not on the packed path" if route.layout == "padded" else ""
        if not problem and not route.chunked_head:
            problem = "it needs the model's own logits"
        if not problem:
            try:
                fast = ContinuousBatch(
                    model,
                    self._prompt_tokens,
                    self._new_tokens,
                    self._prompts,
                    self._samples,
                    self._cache_tokens,
                    memory.device_bytes(),
                )
                gap, limit = self._gap(fast), _TOLERANCES[model.dtype]
            except Exception as error:
                if memory.is_out_of_memory(error):
                    raise
                problem = f"{type(error).__name__}: {first_line(error)}"
            else:
                if not gap <= limit:  # in a model that magnifies rounding, transformers' cache is as far off
                    model.use(own_route)
                    limit = max(limit, 3 * self._gap(own))
                    model.use(route)
                if gap <= limit:
                    if distributed.device().type == "cuda" and not disabled("graphs"):
                        self._try_graphs(fast, max(limit, 2 * gap))
                    return fast
                problem = f"its log-probs were {gap:.2g} off in the start-up check"
        warn(
            f"Our sampler cannot serve {model.source.name} ({problem}). Using transformers' cache: correct, but slower."
        )
        model.use(own_route)
        return own

    def _try_graphs(self, decoder: ContinuousBatch, limit: float) -> None:
        """Graphs must stay as close to the training forward as the eager step did."""
        try:
            decoder.capture_graphs()
            gap = self._gap(decoder)
            problem = "" if gap <= limit else f"their log-probs were {gap:.2g} off"
        except RuntimeError as error:
            problem = first_line(error)
        if problem:
            decoder.graphs = {}
            warn(f"Decoding without CUDA graphs ({problem}): correct, but slower.")

    def _gap(self, decoder: ContinuousBatch | OwnCache) -> float:
        ids = probe_ids(self._model, min(12, self._prompt_tokens))
        prompts = [ids, ids[: len(ids) // 2 + 1]]
        samples = self._run(decoder, prompts, [[(0,), (1,)], [(2,)]], (), min(6, self._new_tokens), 1.0)
        groups = [Group(prompt, [s.tokens for s in group]) for prompt, group in zip(prompts, samples, strict=True)]
        scored = self._model(
            Pack([Piece(group, 0, 0) for group in groups], self._model.route.layout, distributed.device())
        )
        return (scored.cpu() - torch.tensor([s.logps for group in samples for s in group])).abs().mean().item()
