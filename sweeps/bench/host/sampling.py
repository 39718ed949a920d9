"""The sampler's bookkeeping, with a GPU's bursts of tokens."""

import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast
from unittest import mock

import torch

from common.data import Chat
from common.model import Model
from common.rollouts import loop
from common.rollouts.sampling import Request, Sampler
from common.rollouts.sampling.builtin import decoding, forward
from common.rollouts.sampling.builtin.decoding import ContinuousBatch
from common.rollouts.sampling.builtin.kvcache import BURST_TOKENS
from common.rollouts.sampling.draws import Sequence, Stops
from common.rollouts.tasks.request import ChatRequest
from sweeps.bench.host.measuring import Finding, counting, loaded, source_of


@torch.inference_mode()
def _decode(model: Model, rows: int, requests: list[Request]) -> float:
    """Decode `requests`, up to `rows` at once, and return the seconds that it took."""
    longest = max(len(request.prompt) + request.limit for request in requests)
    decoder = ContinuousBatch(model, longest, rows, 1.0)
    decoder.open(rows * longest, rows)
    decoder.tokens_per_burst = BURST_TOKENS
    began = time.perf_counter()
    decoder.waiting.extend(Sequence(request, frozenset([0])) for request in requests)
    while decoder.has_work:
        decoder.step(0)
    return time.perf_counter() - began


def _bookkeeping(model: Model, rows: int, stops: Stops | None) -> float:
    """The seconds that it takes to advance all sequences by a token, with admission. The model does not run."""

    def draw_random_tokens(self: Any, size: int, is_warped: bool) -> None:
        if not self._burst[1, 0, 0]:
            self._burst[1] = torch.randint(2, len(model.source.tokenizer), self._burst[1].shape)

    requests = [Request([2 + n // 8] * 200, (n,), 1024, stops) for n in range(rows)]
    with mock.patch.object(forward.Bursts, "_next_token", draw_random_tokens), mock.patch.object(decoding, "prefill"):
        return min(_decode(model, rows, requests) for _ in range(3)) / 1024


def prefills(model: Model, rows: int, prompts: int, samples: int) -> float:
    """The prefill calls for every 32 prompts. Completions end at different times, so a queue could trickle in."""
    generator = random.Random(0)
    requests = [
        Request([2 + prompt] * 8, (prompt, sample), generator.randint(1, 48))
        for prompt in range(prompts)
        for sample in range(samples)
    ]
    with counting(forward, "_prefill_at_once") as calls:
        _decode(model, rows, requests)
    return 32 * len(calls) / prompts


def captures(policy: Model, steps: int) -> list[int]:
    """The captures of CUDA graphs in each step, on a device with memory to spare. The graphs are stand-ins."""
    sizes = {"max_new_tokens": 4, "max_prompt_tokens": 4, "prompts": 4, "samples": 4}
    sampler = Sampler(Model(policy.source, policy.dtype, max_length=64, trainable=False), (), temperature=1.0, **sizes)
    sampler.prepare(policy)
    cast(ContinuousBatch, sampler._decoder).use_graphs = True
    policy.stage = "training"
    counts = []
    for step in range(steps):
        with mock.patch.object(forward, "capture", side_effect=lambda work, *_: work) as capture:
            sampler.refresh(policy, step)
            requests = [Request([5], (n,), 1 + n % 4) for n in range(4 + 6 * step)]
            loop.run(loop.together(sampler.sample(request) for request in requests))
            sampler.release()
        counts.append(capture.call_count)
    sampler.close()
    return counts


def findings(folder: Path) -> Iterator[Finding]:
    model = loaded(source_of("qwen3-tiny", folder), pack_tokens=8192)
    body = {"messages": [{"role": "user", "content": "Go"}], "stop": ["\nObservation:"]}
    for where, rows, stops in (
        ("Bookkeeping at 512 sequences", 512, None),
        ("Bookkeeping at 256 sequences with a stop string", 256, ChatRequest(body, Chat(model.source)).first_stop),
    ):
        milliseconds = _bookkeeping(model, rows, stops) * 1e3
        yield Finding(where, f"{milliseconds:.2f} ms a token", "0.3 ms", milliseconds <= 0.3)
    recurrent = loaded(source_of("qwen3.5-tiny", folder), pack_tokens=8192)
    for where, count in (
        ("Prefills, for a queue of 128 x 8 and a batch of 128", prefills(model, rows=128, prompts=128, samples=8)),
        ("Prefills of Qwen3.5, for 32 x 4 at once", prefills(recurrent, rows=128, prompts=32, samples=4)),
    ):
        yield Finding(where, f"{count:.3g} for 32 prompts", "2", count <= 2)
    first, *later = captures(model, steps=3)
    measured = f"{first} in step 1, and {sum(later)} in the next two"
    yield Finding("Captures of CUDA graphs", measured, "None after step 1", not any(later))
