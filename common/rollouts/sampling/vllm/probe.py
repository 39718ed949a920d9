"""Checks after each update that the servers' log-probs are the trainer's, and names the likely cause if not."""

import asyncio
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from common import distributed
from common.data import Group
from common.data.images.tokens import ImageTokens
from common.failure import StopTogether
from common.model import Model
from common.model.selfcheck import probe_ids
from common.rollouts.sampling.vllm.fanout import on_each_server, on_rank_0
from common.rollouts.sampling.vllm.servers import Completion, Prompt, Server, ServerSettings

_PROMPT_TOKENS = 136  # enough to fill blocks of the prefix cache
_NEW_TOKENS = 8
_FP32_GAP = 1e-3  # the mean gap, in nats, that is allowed if the trainer and the server are both in fp32


class _Gap(NamedTuple):
    """One server's mean absolute gap to the trainer's log-probs, in nats."""

    cached: float  # through its prefix cache
    uncached: float


@dataclass
class Probe:
    """Has each server continue one prompt twice: through its prefix cache, and bypassing that cache."""

    servers: list[Server]
    settings: ServerSettings
    model_name: str
    temperature: float
    max_gap: float  # --max-sampler-gap, from which `_allowed_gap` derives the limit; 0 for no limit
    timeout: float

    def check(self, policy: Model, label: str, version: int, configs: list[dict[str, Any]]) -> None:
        """Stop the run if a server is too far from `policy`. Every rank must call this, with each server's config."""
        max_length = min(policy.max_length, *(config["max_model_len"] for config in configs))
        new_tokens = min(_NEW_TOKENS, max_length - 1)
        prompt = probe_ids(policy, min(_PROMPT_TOKENS, max_length - new_tokens))
        tokens = policy.vision.tower.tokens if policy.vision else ImageTokens(policy.source)
        if policy.source.largest_image:  # a server may resize an image in another way, or lack the tower's weights
            prompt = _with_image(prompt, policy.source.largest_image, tokens, max_length - new_tokens)
        completions = self._complete(Prompt.of(prompt, tokens), new_tokens, label, seed=version)

        for index, gap in enumerate(_gaps(policy, prompt, completions, self.temperature)):
            limit = self._allowed_gap(policy, configs[index])
            if gap.cached <= limit and gap.uncached <= limit:
                continue
            if gap.uncached <= limit:
                cause = "It has a stale prefix cache. Start it with --no-enable-prefix-caching."
            elif self.temperature != 1 and _gaps(policy, prompt, completions, 1.0)[index].uncached <= limit:
                cause = "It gives raw log-probs. Start it with --logprobs-mode processed_logprobs."
            else:
                cause = (
                    f"It did not load every tensor, or serves another model. Start it anew from {self.model_name}. "
                    "If the gap is only a sensitive model's rounding, raise --max-sampler-gap."
                )
            raise StopTogether(
                f"With the weights of step {version}, the log-probs of the server at {self.servers[index].url} are "
                f"{max(gap):.2g} nats from the trainer's, where {limit:.2g} is allowed. {cause}"
            )

    def _complete(self, prompt: Prompt, new_tokens: int, label: str, seed: int) -> list[Completion]:
        """Two completions from each server in turn: the cached one, then the uncached one."""
        sampling = {"temperature": self.temperature, "stop_token_ids": [], "max_tokens": new_tokens, "seed": seed}
        cached_fields = self.settings.adapter_fields(label)
        uncached_fields = cached_fields | {"cache_salt": f"{label}-probe"}  # a new salt matches no cached prefix

        async def complete_twice(server: Server) -> tuple[Completion, Completion]:
            return await asyncio.gather(
                server.generate(prompt, sampling, cached_fields, self.timeout),
                server.generate(prompt, sampling, uncached_fields, self.timeout),
            )

        pairs = on_rank_0(lambda: on_each_server(self.servers, complete_twice))
        return [completion for pair in pairs for completion in pair]

    def _allowed_gap(self, policy: Model, config: dict[str, Any]) -> float:
        if not self.max_gap:
            return math.inf
        both_fp32 = policy.dtype == torch.float32 and "float32" in config["dtype"]
        limit = _FP32_GAP if both_fp32 else self.max_gap / 2
        return limit / min(self.temperature, 1)  # a low temperature magnifies every gap


def _with_image(prompt: list[int], digest: str, tokens: ImageTokens, max_tokens: int) -> list[int]:
    """The image, and then as much of the prompt's end as there is room for."""
    image = tokens.ids(f"<image:{digest}>")
    return image + prompt[-max(1, max_tokens - len(image)) :]


def _gaps(policy: Model, prompt: list[int], completions: list[Completion], temperature: float) -> list[_Gap]:
    """Score the completions with the policy, and return each server's gaps. Every rank must call this."""
    last_id = policy.config.vocab_size - 1  # a server of another model may sample higher ids
    group = Group(prompt, [[min(token, last_id) for token in completion.ids] for completion in completions])
    server_logp = torch.tensor([completion.logps for completion in completions])  # (2 * servers, tokens)
    trainer_logp = torch.zeros(server_logp.shape, device=distributed.device())
    for pack in policy.packs([group], split=True):
        trainer_logp[pack.responses] = policy(pack, temperature)
    gaps = (distributed.sum_over_ranks(trainer_logp) - server_logp).abs().mean(1)
    return [_Gap(cached, uncached) for cached, uncached in gaps.view(-1, 2).tolist()]
