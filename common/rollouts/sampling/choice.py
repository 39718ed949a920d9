"""At start-up: chooses the fastest decoder whose log-probs agree with the training forward."""

import dataclasses

import torch

from common import distributed, memory
from common.data import Group
from common.kernels import checks, twins
from common.messages import first_line, warn
from common.model.model import Model, disabled
from common.model.packing import Pack
from common.model.planning import plan
from common.model.selfcheck import probe_ids
from common.rollouts.sampling.decoding import ContinuousBatch
from common.rollouts.sampling.draws import Request, Sequence
from common.rollouts.sampling.forward import GRAPH_ROWS
from common.rollouts.sampling.kvcache import GROWTH, cache_size
from common.rollouts.sampling.own_cache import OwnCache

_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.08}  # mean gap to the training forward, in nats


@dataclasses.dataclass
class Choice:
    """Its decoders run at temperature 1, for which the tolerances are."""

    model: Model
    prompt_tokens: int
    new_tokens: int

    def decoder(self, rows: int, own_rows: int) -> ContinuousBatch | OwnCache:
        """Ours for `rows` sequences at once, which is left closed, or else transformers' for `own_rows`."""
        model, route, longest = self.model, self.model.route, self.prompt_tokens + self.new_tokens
        own, own_route = OwnCache(model, own_rows, temperature=1.0), dataclasses.replace(route, layout="padded")
        problem = "it is not on the packed path" if route.layout == "padded" else ""
        if not problem and not route.chunked_head:
            problem = "it needs the model's own logits"
        if not problem:
            try:
                fast = ContinuousBatch(model, longest, rows, temperature=1.0)
                for shape in fast.layout.shapes:
                    if fast.ops is not twins and (wrong := checks.decoding(fast.ops, shape, longest)):
                        warn(f"The self-check refused the decoding kernel ({wrong}). Using plain torch, slowly.")
                        fast.ops = twins
                fast.open(longest + 8 * GROWTH, min(rows, 4))
                gap, limit = self._gap(fast), _TOLERANCES[model.dtype]
                fast.close()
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
                        self.try_graphs(fast, rows, max(limit, 2 * gap))
                    return fast
                problem = f"its log-probs were {gap:.2g} off in the start-up check"
        warn(
            f"Our sampler cannot serve {model.source.name} ({problem}). Using transformers' cache: correct, but slower."
        )
        model.use(own_route)
        return own

    def try_graphs(self, decoder: ContinuousBatch, rows: int, limit: float) -> None:
        """The graph of each size must stay as close to the training forward as the eager step did."""
        tokens, rows = cache_size(self.model, decoder.layout, rows, memory.spare_bytes(), None)
        decoder.open(min(tokens, decoder.layout.longest + 3 * GROWTH * rows), rows)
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
        """Of `count` sequences at once."""
        model = self.model
        ids, limit = probe_ids(model, min(12, self.prompt_tokens)), min(6, self.new_tokens)
        prompts = [ids] * (count - 1) + [ids[: len(ids) // 2 + 1]]
        sequences = [Sequence(Request(prompt, (seed,), limit), frozenset()) for seed, prompt in enumerate(prompts)]
        decoder.waiting += sequences
        with torch.inference_mode():
            while decoder.has_work:
                decoder.step(0)
        groups, gaps = [Group(s.request.prompt, [s.tokens]) for s in sequences], []
        for pieces in plan(groups, model.pack_tokens, model.route.layout, world=1):
            scored = model(Pack(pieces, model.route.layout, distributed.device()))
            gaps.append((scored.cpu() - torch.tensor([sequences[piece.index].logps for piece in pieces])).abs())
        return torch.cat(gaps).mean().item()
