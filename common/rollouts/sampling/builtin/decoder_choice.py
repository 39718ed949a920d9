"""Chooses, at start-up, the fastest decoder whose log-probs agree with the training forward pass."""

import dataclasses

import torch

from common import distributed, memory
from common.data import Group
from common.kernels import checks, reference
from common.messages import first_line, warn
from common.model.model import Model
from common.model.packs.packing import Pack
from common.model.packs.planning import plan
from common.model.selfcheck import probe_ids
from common.model.switches import disabled
from common.rollouts.sampling.builtin.decoding import ContinuousBatch
from common.rollouts.sampling.builtin.forward import GRAPH_ROWS
from common.rollouts.sampling.builtin.kvcache import BURST_TOKENS, cache_size
from common.rollouts.sampling.builtin.transformers_cache import TransformersDecoder
from common.rollouts.sampling.draws import Request, Sequence

_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.08}  # mean gap to the training forward, in nats

Decoder = ContinuousBatch | TransformersDecoder


class _Unsupported(Exception):
    """The paged decoder cannot serve this model. The message says why."""


@dataclasses.dataclass
class DecoderSelector:
    """Builds and checks decoders. They run at temperature 1, because the tolerances assume that."""

    model: Model
    prompt_tokens: int
    new_tokens: int

    def select(self, rows: int, fallback_rows: int) -> Decoder:
        """The paged decoder, for `rows` sequences at once, or else transformers' decoder, for `fallback_rows`.

        The paged decoder comes without a cache, so the caller must `open` it.
        """
        model = self.model
        fallback = TransformersDecoder(model, fallback_rows, temperature=1.0)
        try:
            return self._checked_paged_decoder(rows, fallback)
        except _Unsupported as problem:
            warn(
                f"Our sampler cannot serve {model.source.name} ({problem}). "
                "Using transformers' cache: correct, but slower."
            )
        model.use(dataclasses.replace(model.route, layout="padded"))
        return fallback

    def _checked_paged_decoder(self, rows: int, fallback: TransformersDecoder) -> ContinuousBatch:
        model = self.model
        if model.route.layout == "padded":
            raise _Unsupported("it is not on the packed path")
        if not model.route.chunked_head:
            raise _Unsupported("it needs the model's own logits")

        longest = self.prompt_tokens + self.new_tokens
        try:
            decoder = ContinuousBatch(model, longest, rows, temperature=1.0)
            _check_decoding_kernel(decoder)
            decoder.open(longest + 8 * BURST_TOKENS, min(rows, 4))  # a small cache, just for the check's sequences
            gap = self._logp_gap(decoder)
            tolerance = _TOLERANCES[model.dtype]
            decoder.close()
        except Exception as error:
            if memory.is_out_of_memory(error):
                raise
            raise _Unsupported(f"{type(error).__name__}: {first_line(error)}") from None

        # The comparisons are written so that a gap of NaN fails them.
        if not gap <= tolerance:
            # A model may magnify rounding. Then transformers' cache is far off too, so allow three times its gap.
            tolerance = max(tolerance, 3 * self._fallback_gap(fallback))
        if not gap <= tolerance:
            raise _Unsupported(f"its log-probs were {gap:.2g} off in the start-up check")
        if distributed.device().type == "cuda" and not disabled("graphs"):
            # With graphs, the log-probs may be twice as far off as they were without.
            self.try_graphs(decoder, rows, max(tolerance, 2 * gap))
        return decoder

    def try_graphs(self, decoder: ContinuousBatch, rows: int, tolerance: float) -> None:
        """Turn CUDA graphs on, if the graph of every batch size stays within `tolerance` of the training forward."""
        tokens, rows = cache_size(self.model, decoder.layout, rows, memory.spare_bytes(), None)
        tokens_for_check = decoder.layout.longest + 3 * BURST_TOKENS * rows  # the check's sequences are short
        decoder.open(min(tokens, tokens_for_check), rows)
        decoder.use_graphs = True
        try:
            decoder.capture_graphs(check_syncs=True)  # all before any is checked, since they share their memory
            batch_sizes = {min(rows, size) for size in GRAPH_ROWS}
            gap = torch.tensor([self._logp_gap(decoder, size) for size in batch_sizes]).max()
            problem = "" if gap <= tolerance else f"their log-probs were {gap:.2g} off"
        except RuntimeError as error:
            problem = first_line(error)
        decoder.close()
        decoder.waiting.clear()  # a check that raised may have left its sequences here
        if problem:
            decoder.use_graphs = False
            warn(f"Decoding without CUDA graphs ({problem}): correct, but slower.")

    def _fallback_gap(self, fallback: TransformersDecoder) -> float:
        route = self.model.route
        self.model.use(dataclasses.replace(route, layout="padded"))
        gap = self._logp_gap(fallback)
        self.model.use(route)
        return gap

    def _logp_gap(self, decoder: Decoder, batch_size: int = 3) -> float:
        """The mean absolute gap, in nats, between the decoder's log-probs and those of the training forward."""
        model = self.model
        sequences = self._decode_test_prompts(decoder, batch_size)
        groups = [Group(sequence.request.prompt, [sequence.tokens]) for sequence in sequences]
        gaps = []
        for pieces in plan(groups, model.pack_tokens, model.route.layout, world=1):
            trainer_logp = model(Pack(pieces, model.route.layout, distributed.device())).cpu()
            sampler_logp = torch.tensor([sequences[piece.index].logps for piece in pieces])
            gaps.append((trainer_logp - sampler_logp).abs())
        return torch.cat(gaps).mean().item()

    def _decode_test_prompts(self, decoder: Decoder, batch_size: int) -> list[Sequence]:
        """Decode a few tokens for `batch_size` prompts at once. All are the same, except that the last is shorter."""
        ids = probe_ids(self.model, min(12, self.prompt_tokens))
        prompts = [ids] * (batch_size - 1) + [ids[: len(ids) // 2 + 1]]
        limit = min(6, self.new_tokens)
        sequences = [Sequence(Request(prompt, (seed,), limit), frozenset()) for seed, prompt in enumerate(prompts)]
        decoder.waiting += sequences
        with torch.inference_mode():
            while decoder.has_work:
                decoder.step(0)  # the weights' version does not matter here
        return sequences


def _check_decoding_kernel(decoder: ContinuousBatch) -> None:
    """Switch to the reference kernels if the fast decoding kernel is wrong on any of the model's shapes."""
    if decoder.ops is reference:
        return
    for shape in decoder.layout.shapes:
        if problem := checks.decoding(decoder.ops, shape, decoder.layout.longest):
            warn(f"The self-check refused the decoding kernel ({problem}). Using plain torch, slowly.")
            decoder.ops = reference
            return
