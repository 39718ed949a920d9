"""Decoding for any architecture, by transformers' `generate` and its cache."""

from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import distributed
from common.data.images.stand_ins import images_in
from common.model import Model
from common.model.packs.packing import Span
from common.rollouts.sampling.draws import NO_WARP, Sequence, draw, warp_logits


class TransformersDecoder:
    """The fallback for `ContinuousBatch`, with the same `waiting` and `step`.

    It decodes one prompt at a time, so nothing is padded.
    """

    def __init__(self, model: Model, batch_size: int, temperature: float) -> None:
        from transformers import GenerationConfig

        self._model = model
        self.batch_size = batch_size
        self.temperature = temperature
        self.waiting = deque[Sequence]()
        self.at_once = 0
        """The number of sequences in the latest group."""
        model.hf.generation_config = GenerationConfig()  # no top-k, top-p or penalty from anywhere

    @property
    def has_work(self) -> bool:
        return bool(self.waiting)

    def step(self, version: int) -> list[Sequence]:
        """Decode the next group of sequences to its end, and return it."""
        if not self.waiting:
            return []
        group = self._next_group()
        self.at_once = len(group)
        uniforms = self._uniforms_by_position(group)
        device = distributed.device()

        def force_drawn_tokens(input_ids: Tensor, logits: Tensor) -> Tensor:
            """Draw the tokens, and return logits that leave greedy search no other choice."""
            position = input_ids.shape[1]
            tokens = self._draw(group, logits, uniforms[:, position, None], version)
            return torch.zeros_like(logits).scatter_(1, tokens, 1.0)

        def has_ended(*_: object, **__: object) -> Tensor:
            return torch.tensor([bool(sequence.stop) for sequence in group], device=device)

        input_ids = torch.tensor([group[0].request.prompt] * len(group), device=device)
        self._model.hf.generate(
            **self._inputs(input_ids, group[0].prompt_ids),
            attention_mask=torch.ones_like(input_ids),
            do_sample=False,
            use_cache=True,
            max_new_tokens=max(sequence.request.limit for sequence in group),
            logits_processor=[force_drawn_tokens],
            stopping_criteria=[has_ended],
        )
        return group

    def _inputs(self, input_ids: Tensor, prompt: np.ndarray) -> dict[str, Any]:
        """The inputs for rows that all have this prompt. `generate` works out their positions itself."""
        vision = self._model.vision
        if not vision:
            return {"input_ids": input_ids}
        images = images_in(prompt)
        spans = [Span(prompt, 0, row * len(prompt)) for row in range(len(input_ids))] if images else []
        inputs = vision.inputs(input_ids, torch.zeros_like(input_ids), spans)
        del inputs["position_ids"]
        if images:
            inputs |= vision.token_types(input_ids)
        if images and vision.has_three_axes:
            grids = vision.tower.grids([image.digest for image in images])
            inputs["image_grid_thw"] = grids.repeat(len(input_ids), 1).to(input_ids.device)
        return inputs

    def _next_group(self) -> list[Sequence]:
        """Take the first waiting sequence, and those right behind it that have the same prompt."""
        first = self.waiting.popleft()
        group = [first]
        # A call of a multi-turn episode runs alone, or timing would decide its batch.
        if first.request.episode:
            return group
        prompt = first.request.prompt
        while self.waiting and self.waiting[0].request.prompt == prompt and len(group) < self.batch_size:
            group.append(self.waiting.popleft())
        return group

    def _uniforms_by_position(self, group: list[Sequence]) -> np.ndarray:
        """Each sequence's random numbers, at the positions of the tokens that they draw: (B, positions)."""
        start = len(group[0].request.prompt)
        uniforms = np.zeros((len(group), start + max(sequence.request.limit for sequence in group)))
        for row, sequence in enumerate(group):
            uniforms[row, start : start + sequence.request.limit] = sequence.uniforms(greedy=not self.temperature)
        return uniforms

    def _draw(self, group: list[Sequence], logits: Tensor, uniforms: np.ndarray, version: int) -> Tensor:
        """Extend each sequence by one token, and return the tokens, (B, 1)."""
        device = distributed.device()
        logits = logits.float() / (self.temperature or 1)
        scale_and_top_p = [sequence.warp(self.temperature) for sequence in group]
        if any(pair != NO_WARP for pair in scale_and_top_p):
            logits = warp_logits(logits, torch.tensor(scale_and_top_p, device=device))
        tokens, logps = draw(logits, distributed.put(uniforms, device), any_greedy=True)
        for sequence, token, logp in zip(group, tokens.tolist(), logps.tolist(), strict=True):
            sequence.extend(token, logp, version)  # lists of one, which a sequence that has ended ignores
        return tokens
