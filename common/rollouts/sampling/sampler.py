"""Samples completions from an unsharded copy of the policy: token ids in; tokens, log-probs and stop reasons out."""

import asyncio
import math
import time
from collections.abc import Collection
from concurrent.futures import Future
from contextlib import nullcontext
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from common import distributed, memory
from common.distributed import utilisation
from common.kernels.cpu import native
from common.messages import require
from common.model.accumulation import gathered_bytes
from common.model.model import Model
from common.model.weights import allocate
from common.rollouts import loop
from common.rollouts.sampling.choice import Choice
from common.rollouts.sampling.decoding import ContinuousBatch
from common.rollouts.sampling.draws import Reply, Request, Seed, Sequence
from common.rollouts.sampling.forward import MAX_ROWS
from common.rollouts.sampling.kvcache import cache_size, working_bytes
from common.rollouts.sampling.own_cache import OwnCache

BESIDE = 0.15  # of the device, for a cache that training cannot borrow


class SamplerFlags(Protocol):
    batch_size: int
    group_size: int
    max_new_tokens: int
    temperature: float
    sampler_tokens: int | None
    max_staleness: int


class Sample(NamedTuple):
    """What `generate` gives of a `Reply`."""

    tokens: list[int]
    logps: list[float]
    stop: Literal["end", "length"]


class Sampler:
    """`model` is an unsharded `Model` without weights; `refresh` fills it. Temperature 0 is greedy.

    `prompts` and `samples` give the size of a usual step on one rank, for which the cache is made. More work queues.
    It decodes on a thread of its own. With a `staleness` that goes on beside training, on a CUDA stream of its own.
    """

    fault = ""  # only servers have any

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
        staleness: int = 0,
    ) -> None:
        self._model, self._stop_ids, self._temperature = model, frozenset(stop_ids), temperature
        self._prompt_tokens, self._new_tokens = max_prompt_tokens, max_new_tokens
        self._samples, self._cache_tokens = samples, cache_tokens
        self._longest, self._rows = (
            max_prompt_tokens + max_new_tokens,
            min(prompts * samples * (1 + staleness), MAX_ROWS),
        )
        self._decoder: ContinuousBatch | OwnCache | None = None
        self._copied: list[Tensor] = []  # the weights that training changes
        self._released: list[Tensor] = []
        self._beside, self._paused, self._worker = staleness > 0, False, loop.Worker()
        self._stays, self._has_weights = self._beside, False  # the first says whether it keeps its memory
        self._stream = utilisation.second_stream() if self._beside and distributed.device().type == "cuda" else None
        self._arrived: list[Sequence] = []
        self._awaited: set[Future[Reply]] = set()
        self._tokens, self._ended, self._ended_tokens = 0, 0, 0
        self.most_at_once = 0
        """Sequences, since this was last set to 0."""
        self.sync_seconds = 0.0
        """That the last `refresh` took."""
        self.version = 0
        """The steps that its weights have been trained for, as `refresh` was told."""
        needed, available = sum(parameter.nbytes for parameter in model.parameters()), memory.device_bytes()
        require(
            needed < memory.USABLE * available,
            f"Sampling needs a whole copy of {model.source.name} on each device, and its {needed / 2**30:.1f} GiB do "
            f"not fit in {available / 2**30:.1f} GiB. More ranks will not help: sample with --engine instead.",
        )
        require(
            (cache_tokens or math.inf) >= self._longest,
            f"--sampler-tokens {cache_tokens} cannot hold one sequence. Give it {self._longest} or more.",
        )

    @classmethod
    def for_training(
        cls, model: Model, stop_ids: Collection[int], longest_prompt: int, args: SamplerFlags
    ) -> "Sampler":
        return cls(
            model,
            stop_ids,
            temperature=args.temperature,
            max_new_tokens=args.max_new_tokens,
            max_prompt_tokens=longest_prompt,
            prompts=math.ceil(args.batch_size / distributed.world()),
            samples=args.group_size,
            cache_tokens=args.sampler_tokens,
            staleness=args.max_staleness,
        )

    def prepare(self, policy: Model) -> None:
        """Choose the decoder, and hold just the memory that it will hold while the policy trains."""
        self.refresh(policy)
        self.release()

    @torch.no_grad()
    def refresh(self, policy: Model, version: int = 0) -> None:
        """Copy the policy's weights. Every rank must call this; sampling then needs no other rank.

        Where nothing trains, the policy may be the sampler's own model.
        """
        first, self.version, began = self._decoder is None, version, time.perf_counter()
        self.pause()
        begins_to_stay = not self._stays and policy.stage == "training" and self._fits_beside(policy)
        with memory.phase("copying weights to the sampler"):
            if first and policy is not self._model:
                allocate(self._model)
            while self._released:
                tensor = self._released.pop()
                tensor.untyped_storage().resize_(tensor.nbytes)
            ours = self._model.state_dict(keep_vars=True)
            adapted = {each: list(getattr(each.module, "lora_A", ())) for each in self._model.experts}
            merged = {getattr(each.module, name) for each, names in adapted.items() for name in names}
            self._copied = [
                ours[name] for name, p in policy.named_parameters() if p.requires_grad or ours[name] in merged
            ]
            for name, tensor in policy.named_parameters():
                if first or tensor.requires_grad or ours[name] in merged:
                    if isinstance(tensor, DTensor) and distributed.world() > 1:
                        tensor = tensor.to(ours[name].device, ours[name].dtype).full_tensor()  # type: ignore[attr-defined]
                    ours[name].copy_(distributed.local(tensor))
            for (each, names), theirs in zip(adapted.items(), policy.experts, strict=True):
                scale, each.scale = theirs.scale, 0.0  # merged once, and not at every token
                for name in names:
                    weights, a, b = getattr(each.module, name), each.module.lora_A[name], each.module.lora_B[name]
                    weights.copy_(each.adapted(weights, a, b, scale))
        with memory.phase("sampling"):
            if first:
                for name, buffer in self._model.named_buffers():
                    buffer.copy_(policy.get_buffer(name))
                self._model.use(policy.route)
                self._model.attention_kernels = policy.attention_kernels
                own_rows = int(min(self._samples, (self._cache_tokens or math.inf) / self._longest))
                self._decoder = Choice(self._model, self._prompt_tokens, self._new_tokens).decoder(self._rows, own_rows)
                self._decoder.temperature = self._temperature
            if isinstance(self._decoder, ContinuousBatch):
                if self._stays and not first:
                    self._decoder.forget()
                else:
                    self._stays |= begins_to_stay
                    self._open(self._decoder)
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        self.sync_seconds = time.perf_counter() - began
        self._paused, self._has_weights = False, True
        if self._awaited:
            self._worker.submit(self._decode)

    def release(self) -> None:
        """Lend the cache and the trained weights' memory to training, until the next `refresh`, unless there is room.

        CUDA graphs hold the addresses of both, so a sampler that lends them must capture its graphs again.
        """
        if self._beside:
            return
        self.pause()
        self._has_weights = False
        if self._stays:
            return
        if isinstance(self._decoder, ContinuousBatch):
            self._decoder.close()
        self._released = list(self._copied)
        for tensor in self._released:
            tensor.untyped_storage().resize_(0)

    def pause(self) -> None:
        """Stop decoding, until the next `refresh`."""
        self._paused = True
        self._worker.submit(native.release_threads).result()
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)

    def close(self) -> None:
        self.pause()
        self._worker.close()

    def recover(self) -> None:
        """It has no `fault` to recover from."""

    async def sample(self, request: Request) -> Reply:
        """Requests that arrive together enter together, so that their batches do not depend on timing."""
        self._arrived.append(sequence := self._checked(request))
        self._awaited.add(sequence.future)
        if len(self._arrived) == 1:
            asyncio.get_running_loop().call_soon(self._admit)
        try:
            return await asyncio.shield(asyncio.wrap_future(sequence.future))
        finally:
            self._awaited.discard(sequence.future)

    def _step(self) -> bool:
        """Decode a little. False if there was nothing to do."""
        if not (self._decoder and self._decoder.has_work):
            return False
        with torch.inference_mode(), utilisation.computing():
            ended = self._decoder.step(self.version)
        self.most_at_once = max(self.most_at_once, self._decoder.at_once)
        for sequence in ended:
            self._ended, self._ended_tokens = self._ended + 1, self._ended_tokens + sequence.length
            sequence.deliver()
        return True

    @property
    def capacity(self) -> int:
        """The sequences that keep it busy, if they are as long as those so far."""
        if isinstance(self._decoder, OwnCache):
            return self._decoder.rows
        fitting = self._tokens * self._ended // self._ended_tokens if self._ended else MAX_ROWS
        return self._samples + min(self._decoder.rows + self._decoder.ahead if self._decoder else 0, fitting)

    def generate(self, prompts: list[list[int]], seeds: list[list[Seed]]) -> list[list[Sample]]:
        """For each prompt, one sample for each of its seeds."""
        requests = [
            Request(prompt, seed, self._new_tokens) for prompt, own in zip(prompts, seeds, strict=True) for seed in own
        ]
        native.release_threads()
        with memory.phase("sampling"):
            replies = iter(loop.run(loop.together(map(self.sample, requests))))
        return [[Sample(*next(replies)[:3]) for _ in own] for own in seeds]

    def describe(self) -> dict[str, str]:
        if isinstance(self._decoder, ContinuousBatch):
            graphs = ", CUDA graphs" if self._decoder.use_graphs else ""
            at_once = f"up to {self._decoder.rows} sequences at once"
            return {"sampler": f"paged cache of {self._tokens:,} tokens, {at_once}{graphs}"}
        return {"sampler": "transformers' cache"}

    def _fits_beside(self, policy: Model) -> bool:
        """Whether all that it has lent, and its graphs, fit on top of the peak that training reached without them."""
        decoder = self._decoder
        if not (self._released and isinstance(decoder, ContinuousBatch) and decoder.use_graphs):
            return False
        needed = decoder.layout.bytes(self._tokens, decoder.rows) + working_bytes(self._model, decoder.rows)
        needed += sum(tensor.nbytes for tensor in self._released) + gathered_bytes(policy) * policy.keeps_gathered
        return needed < memory.room_above_the_peak()

    def _open(self, decoder: ContinuousBatch) -> None:
        decoder.close()
        spare = BESIDE * memory.device_bytes() if self._beside else memory.spare_bytes() // 2**28 * 2**28
        self._tokens, rows = cache_size(self._model, decoder.layout, self._rows, spare, self._cache_tokens)
        decoder.open(self._tokens, rows)
        if self._stays:
            decoder.capture_graphs()

    def _checked(self, request: Request) -> Sequence:
        """A sample's randomness depends on its seed alone."""
        require(
            self._has_weights,
            "The sampler has no weights. Call its `refresh` before sampling, and again after `release`.",
        )
        require(
            request.prompt and 0 < request.limit <= self._longest - len(request.prompt),
            f"The sampler was made for prompts of 1 to {self._prompt_tokens} tokens. Raise its max_prompt_tokens.",
        )
        return Sequence(request, self._stop_ids)

    def _admit(self) -> None:
        assert self._decoder
        arrived, self._arrived = self._arrived, []
        self._decoder.waiting.extend(arrived)
        self._worker.submit(self._decode)

    def _decode(self) -> None:
        try:
            distributed.use_this_ranks_device()
            with torch.cuda.stream(self._stream) if self._stream else nullcontext():
                while not self._paused and self._step():
                    pass
        except Exception as error:
            self._paused = True
            for future in (future for future in list(self._awaited) if not future.done()):
                future.set_exception(error)
