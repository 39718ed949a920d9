"""Samples completions from an unsharded copy of the policy: token ids in; tokens, log-probs and stop reasons out."""

import asyncio
import math
import time
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from common import distributed, memory
from common.data.images.stand_ins import STAND_IN
from common.distributed import utilisation
from common.flags import SamplingFlags
from common.kernels import delta
from common.kernels.decoding import release_threads
from common.messages import require
from common.model.model import Model
from common.model.parallel.accumulation import gathered_bytes
from common.model.weights.load import allocate
from common.rollouts import loop
from common.rollouts.sampling.builtin.decoder_choice import Decoder, DecoderSelector
from common.rollouts.sampling.builtin.decoding import ContinuousBatch
from common.rollouts.sampling.builtin.forward import MAX_ROWS
from common.rollouts.sampling.builtin.kvcache import cache_size, working_bytes
from common.rollouts.sampling.builtin.transformers_cache import TransformersDecoder
from common.rollouts.sampling.builtin.weights import copy_weights, shareable_weights
from common.rollouts.sampling.draws import Reply, Request, Seed, Sequence, with_image_token

# The share of the device's memory that the cache gets if decoding overlaps training, which then cannot borrow it.
OVERLAP_CACHE_SHARE = 0.15
# Without overlap, the cache gets the spare memory, rounded down to a multiple of this many bytes.
_BUDGET_STEP = 2**28


class Sample(NamedTuple):
    """The part of a `Reply` that `generate` returns."""

    tokens: list[int]
    logps: list[float]
    stop: Literal["end", "length"]


class Sampler:
    """Decodes on a worker thread, with `model`: an unsharded `Model` without weights, which `refresh` fills.

    On one rank, `model` shares the policy's frozen weights.

    `prompts` and `samples` give the size of a usual step on one rank, for which the cache is made. Requests beyond
    that size wait. Temperature 0 is greedy. `staleness` is how many steps the weights may lag training. If it is not 0,
    decoding goes on during training, on a second CUDA stream.
    """

    fault = ""  # only an `Engine` can have one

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
        self._model = model
        self._stop_ids = with_image_token(stop_ids, model.source)
        self._temperature = temperature
        self._prompt_tokens = max_prompt_tokens
        self._new_tokens = max_new_tokens
        self._longest = max_prompt_tokens + max_new_tokens
        self._samples_per_prompt = samples
        self._rows = min(prompts * samples * (1 + staleness), MAX_ROWS)  # the most sequences to decode at once
        self._overlaps_training = staleness > 0

        # Memory
        self._requested_cache_tokens = cache_tokens
        self._cache_tokens = 0
        self._keeps_memory = self._overlaps_training  # instead of lending it to training
        self._has_weights = False
        self._trained_weights: list[Tensor] = []  # the sampler's copies of the weights that training changes
        self._lent_weights: list[Tensor] = []  # those of them whose storage `release` has freed

        # Decoding
        self._decoder: Decoder | None = None
        self._worker = loop.Worker()
        self._stream = None
        if self._overlaps_training and distributed.device().type == "cuda":
            self._stream = utilisation.second_stream()
        self._paused = False
        self._arrived: list[Sequence] = []  # not yet handed to the decoder
        self._awaited: set[Future[Reply]] = set()
        self._ended_sequences = 0
        self._ended_tokens = 0

        self.most_at_once = 0
        """The most sequences that were decoded at once, since this was last set to 0."""
        self.sync_seconds = 0.0
        """How long the last `refresh` took."""
        self.version = 0
        """The training step of the weights, as given to `refresh`."""
        self._check_sizes()

    def _check_sizes(self) -> None:
        needed = sum(parameter.nbytes for parameter in self._model.parameters())
        available = memory.device_bytes()
        require(
            needed < memory.USABLE * available,
            f"Sampling needs a whole copy of {self._model.source.name} on each device, and its {needed / 2**30:.1f} "
            f"GiB do not fit in {available / 2**30:.1f} GiB. More ranks will not help: sample with --engine instead.",
        )
        requested = self._requested_cache_tokens
        require(
            not requested or requested >= self._longest,
            f"--sampler-tokens {requested} cannot hold one sequence. Give it {self._longest} or more.",
        )

    @classmethod
    def for_training(
        cls, model: Model, stop_ids: Collection[int], longest_prompt: int, args: SamplingFlags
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

    def describe(self) -> dict[str, str]:
        if isinstance(self._decoder, ContinuousBatch):
            graphs = ", CUDA graphs" if self._decoder.use_graphs else ""
            at_once = f"up to {self._decoder.batch_size} sequences at once"
            return {"sampler": f"paged cache of {self._cache_tokens:,} tokens, {at_once}{graphs}"}
        return {"sampler": "transformers' cache"}

    # Weights and memory

    def prepare(self, policy: Model) -> None:
        """Choose the decoder, and hold just the memory that the sampler will hold while the policy trains."""
        self.refresh(policy)
        self.release()

    @torch.no_grad()
    def refresh(self, policy: Model, version: int = 0) -> None:
        """Copy the policy's weights. Every rank must call this; sampling then needs no other rank.

        Where nothing trains, the policy may be the sampler's own model.
        """
        began = time.perf_counter()
        self.version = version
        self.pause()
        if self._decoder is None:
            self._start_up(policy)
        elif self._keeps_memory:
            self._update_in_place(policy)
        else:
            self._reclaim_and_update(policy)
        self.sync_seconds = time.perf_counter() - began
        self._has_weights = True
        self._resume()

    def _start_up(self, policy: Model) -> None:
        with memory.phase("copying weights to the sampler"):
            if policy is not self._model:
                allocate(self._model, existing=shareable_weights(policy, self._model))
            self._trained_weights = copy_weights(policy, self._model, include_frozen=True)
        with memory.phase("sampling"):
            self._match_policy(policy)
            self._decoder = self._select_decoder()
            self._open_cache()

    def _update_in_place(self, policy: Model) -> None:
        with memory.phase("copying weights to the sampler"):
            self._trained_weights = copy_weights(policy, self._model, include_frozen=False)
        with memory.phase("sampling"):
            if isinstance(self._decoder, ContinuousBatch):
                self._decoder.reset_cache()

    def _reclaim_and_update(self, policy: Model) -> None:
        """Take back the memory that `release` lent, and keep it from now on if training has left room for it."""
        # This comes first, because `_fits_beside_training` reads `_lent_weights`, which the loop below empties.
        has_room = policy.stage == "training" and self._fits_beside_training(policy)
        with memory.phase("copying weights to the sampler"):
            while self._lent_weights:
                tensor = self._lent_weights.pop()
                tensor.untyped_storage().resize_(tensor.nbytes)
            self._trained_weights = copy_weights(policy, self._model, include_frozen=False)
        with memory.phase("sampling"):
            self._keeps_memory = has_room
            self._open_cache()

    def _match_policy(self, policy: Model) -> None:
        """Give the sampler's model the policy's buffers, and the kernels that passed the policy's self-check."""
        # Triton's autotuner, which flash-linear-attention uses, cannot serve two threads at once.
        self._model.scan = delta.plain if self._overlaps_training else policy.scan
        for name, buffer in list(policy.named_buffers()):
            layer, _, attribute = name.rpartition(".")
            setattr(self._model.get_submodule(layer), attribute, buffer.clone())  # where it may have been None
        self._model.use(policy.route)
        self._model.attention_kernels = policy.attention_kernels

    def _select_decoder(self) -> Decoder:
        fallback_rows = self._samples_per_prompt
        if self._requested_cache_tokens:
            fallback_rows = min(fallback_rows, self._requested_cache_tokens // self._longest)
        decoder = DecoderSelector(self._model, self._prompt_tokens, self._new_tokens).select(self._rows, fallback_rows)
        decoder.temperature = self._temperature
        return decoder

    def _open_cache(self) -> None:
        """Give a paged decoder a new cache, as large as the memory now allows."""
        decoder = self._decoder
        if not isinstance(decoder, ContinuousBatch):
            return
        decoder.close()
        if self._overlaps_training:
            budget = OVERLAP_CACHE_SHARE * memory.device_bytes()
        else:
            budget = memory.spare_bytes() // _BUDGET_STEP * _BUDGET_STEP
        tokens, rows = cache_size(self._model, decoder.layout, self._rows, budget, self._requested_cache_tokens)
        self._cache_tokens = tokens
        decoder.open(tokens, rows)
        if self._keeps_memory:
            decoder.capture_graphs()

    def _fits_beside_training(self, policy: Model) -> bool:
        """Whether all that was lent, and the graphs, fit on top of the peak that training reached without them.

        The answer is False if nothing is lent, or if the decoder uses no CUDA graphs.
        """
        decoder = self._decoder
        if not self._lent_weights or not isinstance(decoder, ContinuousBatch) or not decoder.use_graphs:
            return False
        needed = decoder.layout.bytes(self._cache_tokens, decoder.batch_size)
        needed += working_bytes(self._model, decoder.batch_size)
        needed += sum(tensor.nbytes for tensor in self._lent_weights)
        if policy.keeps_gathered:
            needed += gathered_bytes(policy)
        return needed < memory.room_above_the_peak()

    def release(self) -> None:
        """Lend the cache and the trained weights' memory to training, until the next `refresh`.

        Nothing is lent if decoding overlaps training, or if training has left room for the sampler.
        CUDA graphs hold the addresses of the cache and the weights, so a sampler that lends must capture anew.
        """
        if self._overlaps_training:
            return
        self.pause()
        self._has_weights = False
        if self._keeps_memory:
            return
        if isinstance(self._decoder, ContinuousBatch):
            self._decoder.close()
        self._lent_weights = list(self._trained_weights)
        for tensor in self._lent_weights:
            tensor.untyped_storage().resize_(0)

    @contextmanager
    def lending_memory(self, policy: Model) -> Iterator[None]:
        """Lend memory to passes that change no weight, such as an evaluation's. Every rank must enter."""
        self.release()
        yield
        if not self._has_weights:
            self.refresh(policy, self.version)

    def pause(self) -> None:
        """Stop decoding, until the next `refresh`."""
        self._paused = True
        self._worker.submit(release_threads).result()  # this runs only once the worker has left `_decode`
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)

    def _resume(self) -> None:
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        self._paused = False
        if self._awaited:
            self._worker.submit(self._decode)

    def close(self) -> None:
        self.pause()
        self._worker.close()

    def recover(self) -> None:
        """Do nothing: only an `Engine` has faults to recover from."""

    # Sampling

    def generate(self, prompts: list[list[int]], seeds: list[list[Seed]]) -> list[list[Sample]]:
        """For each prompt, one sample for each of its seeds."""
        requests = []
        for prompt, prompt_seeds in zip(prompts, seeds, strict=True):
            requests += [Request(prompt, seed, self._new_tokens) for seed in prompt_seeds]
        release_threads()
        with memory.phase("sampling"):
            replies = loop.run(loop.together(map(self.sample, requests)))
        samples = (Sample(reply.tokens, reply.logps, reply.stop) for reply in replies)
        return [list(islice(samples, len(prompt_seeds))) for prompt_seeds in seeds]

    async def sample(self, request: Request) -> Reply:
        """Sample one completion, whose randomness depends on its seed alone.

        Requests that arrive together go to the decoder together, so that their batches do not depend on timing.
        """
        sequence = self._new_sequence(request)
        self._arrived.append(sequence)
        self._awaited.add(sequence.future)
        if len(self._arrived) == 1:  # the first to arrive schedules the handover for all
            asyncio.get_running_loop().call_soon(self._submit_arrived)
        try:
            return await asyncio.shield(asyncio.wrap_future(sequence.future))
        finally:
            self._awaited.discard(sequence.future)

    @property
    def capacity(self) -> int:
        """How many sequences keep the sampler busy, if they take as much of the cache as those so far."""
        if isinstance(self._decoder, TransformersDecoder):
            return self._decoder.batch_size
        table_rows = self._decoder.batch_size + self._decoder.prefill_only_rows if self._decoder else 0
        if self._ended_sequences:
            sequences_in_cache = self._cache_tokens * self._ended_sequences // self._ended_tokens
        else:
            sequences_in_cache = MAX_ROWS
        return self._samples_per_prompt + min(table_rows, sequences_in_cache)  # one group more than can run at once

    def _new_sequence(self, request: Request) -> Sequence:
        require(
            self._has_weights,
            "The sampler has no weights. Call its `refresh` before sampling, and again after `release`.",
        )
        require(
            request.prompt and 0 < request.limit <= self._longest - len(request.prompt),
            f"The sampler was made for prompts of 1 to {self._prompt_tokens} tokens. Raise its max_prompt_tokens.",
        )
        require(request.prompt[-1] < STAND_IN, "A prompt ends with an image, which has no next token. Add text to it.")
        return Sequence(request, self._stop_ids)

    def _submit_arrived(self) -> None:
        assert self._decoder
        arrived, self._arrived = self._arrived, []
        self._decoder.waiting.extend(arrived)
        self._worker.submit(self._decode)

    def _decode(self) -> None:
        """Decode on the worker thread, until paused or out of work. An error goes to every awaited request."""
        try:
            distributed.use_this_ranks_device()
            with torch.cuda.stream(self._stream) if self._stream else nullcontext():
                while not self._paused:
                    had_work = self._step()
                    if not had_work:
                        break
        except Exception as error:
            self._paused = True
            for future in list(self._awaited):
                if not future.done():
                    future.set_exception(error)

    def _step(self) -> bool:
        """Run one step of the decoder, and deliver what has ended. Returns False if there was nothing to do."""
        if self._decoder is None or not self._decoder.has_work:
            return False
        with torch.inference_mode(), utilisation.computing():
            ended = self._decoder.step(self.version)
        self.most_at_once = max(self.most_at_once, self._decoder.at_once)
        for sequence in ended:
            # The tokens are added first, because `capacity` divides by them on another thread.
            self._ended_tokens += sequence.length - sequence.shared_tokens
            self._ended_sequences += 1
            sequence.deliver()
        return True
