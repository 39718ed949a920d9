"""Decoding for any architecture, by transformers' own `generate` and cache."""

from collections import deque

import numpy as np
import torch
from torch import Tensor

from common import distributed
from common.model import Model
from common.rollouts.sampling.draws import UNSHAPED, Sequence, draw, shaped


class OwnCache:
    """Has the `waiting` and `step` of `ContinuousBatch`. It takes one prompt at a time, so nothing is padded."""

    def __init__(self, model: Model, rows: int, temperature: float) -> None:
        from transformers import GenerationConfig

        self._model, self.rows, self.temperature, self.waiting = model, rows, temperature, deque[Sequence]()
        self.at_once = 0
        model.hf.generation_config = GenerationConfig()  # no top-k, top-p or penalty from anywhere

    @property
    def has_work(self) -> bool:
        return bool(self.waiting)

    def step(self, version: int) -> list[Sequence]:
        if not self.waiting:
            return []
        group, device = [self.waiting.popleft()], distributed.device()
        prompt, alone = group[0].request.prompt, group[0].request.episode  # timing must not choose a call's company
        while self.waiting and self.waiting[0].request.prompt == prompt and len(group) < self.rows and not alone:
            group.append(self.waiting.popleft())
        self.at_once = len(group)
        ends = [len(prompt) + sequence.request.limit for sequence in group]
        uniforms = np.zeros((len(group), max(ends)))  # by the position of the token that each one draws
        for own, sequence, end in zip(uniforms, group, ends, strict=True):
            own[len(prompt) : end] = sequence.uniforms(greedy=not self.temperature)

        def choose(input_ids: Tensor, logits: Tensor) -> Tensor:
            """Draws the tokens, and answers with logits that leave greedy search no other choice."""
            tempered = logits.float() / (self.temperature or 1)
            shaping = [each.shaping(self.temperature) for each in group]
            if any(each != UNSHAPED for each in shaping):
                tempered = shaped(tempered, torch.tensor(shaping, device=device))
            tokens, logps = draw(
                tempered, distributed.put(uniforms[:, input_ids.shape[1], None], device), any_greedy=True
            )
            for sequence, token, logp in zip(group, tokens.tolist(), logps.tolist(), strict=True):
                sequence.extend(token, logp, version)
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
