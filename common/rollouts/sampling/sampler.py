"""Samples completions from an unsharded copy of the policy: token ids in; tokens, log-probs and stop reasons out."""

import asyncio
import dataclasses
import math
import time
from collections.abc import Collection
from concurrent.futures import Future
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from common import distributed, memory
from common.data import Group
from common.kernels import checks, twins
from common.kernels.cpu import native
from common.messages import first_line, require, warn
from common.model.model import Model, disabled
from common.model.packing import Pack, plan
from common.model.selfcheck import probe_ids
from common.model.weights import allocate
from common.rollouts import loop
from common.rollouts.sampling.decoding import GRAPH_ROWS, MAX_ROWS, ContinuousBatch, OwnCache
from common.rollouts.sampling.draws import Reply, Request, Seed, Sequence
from common.rollouts.sampling.kvcache import GROWTH, Layout

BESIDE = 0.15  # of the device, for a cache that training cannot borrow
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.08}  # mean gap to the training forward, in nats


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


def cache_size(model: Model, layout: Layout, rows: int, spare: float, tokens: int | None) -> tuple[int, int]:
    """Its tokens and rows, up to what `rows` sequences can need, in what `spare` bytes leave beside their logits and
    the activations of one prefill. States get half of that at most. `tokens` is the user's choice."""
    spare -= 16 * rows * model.config.vocab_size + 48 * model.pack_tokens * model.config.hidden_size
    rows = max(1, min(rows, int(spare / 2 / layout.row_bytes))) if layout.row_bytes else rows
    wanted = rows * layout.longest
    return min(tokens or layout.tokens_within(spare, wanted, rows), wanted), rows


class Sampler:
    """`model` is an unsharded `Model` without weights; `refresh` fills it. Temperature 0 is greedy.

    `prompts` and `samples` give the size of a usual step on one rank, for which the cache is made. More work queues.
    It decodes on a thread of its own. With a `staleness` that goes on beside training, and the sampler lends no memory.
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
        self._model, self._stop_ids, self._temperature = model, stop_ids, temperature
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
        self._device = distributed.device()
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
                self._decoder = self._choose_decoder()
            if isinstance(self._decoder, ContinuousBatch):
                self._open(self._decoder, first)
        self.sync_seconds = time.perf_counter() - began
        self._paused = False
        if self._awaited:
            self._worker.submit(self._decode)

    def release(self) -> None:
        """Lend the cache and the trained weights' memory to training, until the next `refresh`."""
        if self._beside:
            return
        self.pause()
        if isinstance(self._decoder, ContinuousBatch):
            self._decoder.close()
        self._released = list(self._copied)
        for tensor in self._released:
            tensor.untyped_storage().resize_(0)

    def pause(self) -> None:
        """Stop decoding, until the next `refresh`."""
        self._paused = True
        self._worker.submit(native.release_threads).result()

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
        if not (self._decoder and (self._decoder.waiting or self._decoder.running)):
            return False
        with torch.inference_mode():
            ended = self._decoder.step(self.version)
        self.most_at_once = max(self.most_at_once, len(ended) + len(self._decoder.running))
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
        return self._samples + min(self._decoder.rows if self._decoder else 0, fitting)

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

    def _open(self, decoder: ContinuousBatch, first: bool) -> None:
        if self._beside and not first:
            return decoder.forget()
        decoder.close()
        spare = BESIDE * memory.device_bytes() if self._beside else memory.spare_bytes() // 2**28 * 2**28
        self._tokens, rows = cache_size(self._model, decoder.layout, self._rows, spare, self._cache_tokens)
        decoder.open(self._tokens, rows)
        if self._beside:
            decoder.capture_graphs()

    def _checked(self, request: Request) -> Sequence:
        """A sample's randomness depends on its seed alone."""
        require(
            self._decoder is not None and not self._released,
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
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
            while not self._paused and self._step():
                pass
        except Exception as error:
            self._paused = True
            for future in (future for future in list(self._awaited) if not future.done()):
                future.set_exception(error)

    def _choose_decoder(self) -> ContinuousBatch | OwnCache:
        """The fastest decoder whose log-probs agree with the training forward."""
        model, route = self._model, self._model.route
        own = OwnCache(
            model, int(min(self._samples, (self._cache_tokens or math.inf) / self._longest)), self._temperature
        )
        own_route = dataclasses.replace(route, layout="padded")
        problem = "it is not on the packed path" if route.layout == "padded" else ""
        if not problem and not route.chunked_head:
            problem = "it needs the model's own logits"
        if not problem:
            try:
                fast = ContinuousBatch(model, self._longest, self._rows, self._temperature)
                for shape in fast.layout.shapes:
                    if fast.ops is not twins and (wrong := checks.decoding(fast.ops, shape, self._longest)):
                        warn(f"The self-check refused the decoding kernel ({wrong}). Using plain torch, slowly.")
                        fast.ops = twins
                fast.open(self._longest + 8 * GROWTH, min(self._rows, 4))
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
        """The graph of each size must stay as close to the training forward as the eager step did."""
        decoder.close()
        tokens, rows = cache_size(self._model, decoder.layout, self._rows, memory.spare_bytes(), None)
        decoder.open(min(tokens, self._longest + 3 * GROWTH * rows), rows)
        decoder.use_graphs = True
        try:
            decoder.capture_graphs()  # all first, since they share their memory
            gap = torch.tensor([self._gap(decoder, count) for count in {min(rows, n) for n in GRAPH_ROWS}]).max()
            problem = "" if gap <= limit else f"their log-probs were {gap:.2g} off"
        except RuntimeError as error:
            problem = first_line(error)
            decoder.close()
            decoder.waiting.clear()
        if problem:
            decoder.use_graphs = False
            warn(f"Decoding without CUDA graphs ({problem}): correct, but slower.")

    def _gap(self, decoder: ContinuousBatch | OwnCache, count: int = 3) -> float:
        """Of `count` sequences at once, and at temperature 1, for which the tolerances are."""
        ids, limit = probe_ids(self._model, min(12, self._prompt_tokens)), min(6, self._new_tokens)
        prompts = [ids] * (count - 1) + [ids[: len(ids) // 2 + 1]]
        sequences = [Sequence(Request(prompt, (seed,), limit), ()) for seed, prompt in enumerate(prompts)]
        decoder.waiting += sequences
        decoder.temperature = 1.0
        with torch.inference_mode():
            while not all(sequence.stop for sequence in sequences):
                decoder.step(0)
        decoder.temperature = self._temperature
        groups, gaps = [Group(s.request.prompt, [s.tokens]) for s in sequences], []
        for pieces in plan(groups, self._model.pack_tokens, self._model.route.layout, world=1):
            scored = self._model(Pack(pieces, self._model.route.layout, distributed.device()))
            gaps.append((scored.cpu() - torch.tensor([sequences[piece.index].logps for piece in pieces])).abs())
        return torch.cat(gaps).mean().item()
