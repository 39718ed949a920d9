"""The probe: one small pack of ordinary text, run forward and backward on a given route."""

import dataclasses
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from common import distributed
from common.data.groups import Group
from common.model.model import Model, Route
from common.model.packs.packing import Pack, Piece

PROBE_TEXT = (
    "The ferry left the harbour at dawn, and by noon the island was in sight. Nobody on deck spoke until the captain "
    "came down from the bridge with a pot of tea and a map that was older than the boat. "
)
PLAIN_ROUTE = Route(eager=True)
TEMPERATURE = 1.25  # not 1, so that the check covers the head's scaling of the logits
_SAMPLED_ELEMENTS = 4096  # of each parameter's gradient, roughly


class ProbeResult(NamedTuple):
    values: Tensor  # each trained token's log-prob plus its entropy, or each response's score
    gradients: dict[str, Tensor]  # by kind of parameter: a sample of this rank's shards
    leaks: bool  # whether a token that the loss cannot see got a gradient


def probe_ids(model: Model, count: int) -> list[int]:
    """`count` ids of ordinary text. Random ids would make a trained model far more sensitive to rounding."""
    ids = model.source.tokenizer(PROBE_TEXT)["input_ids"]
    return (ids * count)[:count]


@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def gives_finite_outputs(model: Model) -> bool:
    """Whether the outputs for a short text are finite on all ranks. Every rank must call this."""
    ids = probe_ids(model, 16)
    pack = Pack([Piece(Group(ids[:8], [ids[8:]]), 0, 0)], model.route.layout, distributed.device())
    return not distributed.any_rank(not model(pack).isfinite().all())


def run_probe(model: Model, route: Route, jitter_seed: int | None = None) -> ProbeResult:
    """Put `model` on `route` and run the probe. With `jitter_seed`, each embedding is moved by one bit, at random.

    The pack has a decoy group, and then a group whose two responses start alike. The loss is of the last response only,
    so a gradient in the decoy, or in the other response's branch, shows that sequences leak into one another.
    """
    model.use(route)
    vocabulary = min(len(model.source.tokenizer), model.config.vocab_size)
    ids = probe_ids(model, 40)
    prompt, shared_start = ids[:11], ids[11:13]
    # Ordinary text has low ids, which all lie in the head's first tile. So the last response ends with a high id.
    high_id = vocabulary * 3 // 4
    other_response = shared_start + ids[25:28]
    last_response = shared_start + ids[13:29] + [high_id]
    group = Group(prompt, [other_response, last_response])
    decoy = Group(ids[30:34], [ids[34:38]])
    pack = Pack([Piece(decoy, 0, 0), Piece(group, 1, 1)], route.layout, distributed.device(), as_given=True)

    trains = any(parameter.requires_grad for parameter in model.parameters())
    with (
        _watching_embeddings(model, jitter_seed) as embedding_grads,
        _head_tiles_of(model, elements=len(pack.targets) * vocabulary // 4),  # about four tiles
        torch.set_grad_enabled(trains),
    ):
        values = _outputs(model, pack)
        if trains:
            values[2].sum().backward()  # the last of the pack's three responses

    gradients = _take_gradient_samples(model)
    unseen_places = sorted(set(range(pack.tokens)) - set(pack.path(2).tolist()))
    leaks = route.layout == "shared" and _has_gradient_at(unseen_places, embedding_grads, model.ranks_per_pack)
    values = values.detach()
    if values.dim() == 2:  # (R, L): keep only the trained tokens
        values = values[pack.mask]
    return ProbeResult(values.cpu(), gradients, leaks)


def _outputs(model: Model, pack: Pack) -> Tensor:
    """Each response's score, (R,), or else each token's log-prob plus its entropy, (R, L), which checks both."""
    if model.kind != "lm":
        return model(pack)
    token_logp, entropy = model(pack, TEMPERATURE, entropy=True)
    return token_logp + entropy


@contextmanager
def _watching_embeddings(model: Model, jitter_seed: int | None) -> Iterator[list[Tensor]]:
    """Yields a list that collects the gradient of the embedding layer's output, (rows, tokens, features).

    With `jitter_seed`, each element of that output is also scaled by 1 + eps or 1 - eps, for its dtype's eps.
    """
    grads: list[Tensor] = []

    def watch(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        if jitter_seed is not None:
            generator = torch.Generator().manual_seed(jitter_seed)
            signs = torch.randn(output.shape, generator=generator).sign().to(output)
            output = output * (1 + torch.finfo(output.dtype).eps * signs)
        if torch.is_grad_enabled():
            output.requires_grad_().register_hook(grads.append)
        return output

    with model.hf.get_input_embeddings().register_forward_hook(watch):
        yield grads


@contextmanager
def _head_tiles_of(model: Model, elements: int) -> Iterator[None]:
    """Inside, the head's tiles have this many elements, so that even the probe needs several."""
    head = model.head
    model.head = dataclasses.replace(head, tile_elements=elements)
    try:
        yield
    finally:
        model.head = head


def _take_gradient_samples(model: Model) -> dict[str, Tensor]:
    """Sample each trained parameter's gradient and clear it. A parameter's kind is its name without the digits."""
    samples: dict[str, list[Tensor]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            kind = re.sub(r"\d+", "", name)  # so the same parameter of all layers is one kind
            samples.setdefault(kind, []).append(_gradient_sample(parameter))
            parameter.grad = None
    return {kind: torch.cat(parts) for kind, parts in samples.items()}


def _gradient_sample(parameter: nn.Parameter) -> Tensor:
    """Evenly spaced elements of this rank's shard of the gradient, in fp64. They are zeros if there is no gradient."""
    # Without a gradient, the parameter stands in, only to give the sample its size.
    shard = distributed.local(parameter if parameter.grad is None else parameter.grad).flatten()
    # An odd stride is never 0, and does not keep to a few columns of a matrix whose width is a power of two.
    odd_stride = (shard.numel() // _SAMPLED_ELEMENTS) | 1
    sample = shard[::odd_stride].to("cpu", torch.float64, copy=True)
    return sample.zero_() if parameter.grad is None else sample


def _has_gradient_at(places: list[int], embedding_grads: list[Tensor], ranks_per_pack: int) -> bool:
    """Whether any of these places in the row has a gradient, in this rank's slice of the row.

    In exact arithmetic and in floating point alike, a token that the loss cannot see gets a gradient of exactly zero.
    """
    for grad in embedding_grads:
        slice_length = grad.shape[1]
        slice_start = (distributed.rank() % ranks_per_pack) * slice_length
        in_slice = [place - slice_start for place in places if 0 <= place - slice_start < slice_length]
        if grad[0, in_slice].any():
            return True
    return False
