"""Before step 1: compares our fast path with the model's own plain forward, on this device, values and gradients."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from common import distributed, memory
from common.data.groups import Group, shared_length
from common.kernels import checks, delta, flash, twins
from common.messages import first_line, require, warn
from common.model import families
from common.model.accumulation import reshard
from common.model.deltanet import Inputs, Tree
from common.model.divergence import FEWEST_TOKENS, Logits, divergences
from common.model.head import Head
from common.model.model import Model, Route
from common.model.packing import Pack, Piece

PROBE_TEXT = (
    "The ferry left the harbour at dawn, and by noon the island was in sight. Nobody on deck spoke until the captain "
    "came down from the bridge with a pot of tea and a map that was older than the boat. "
)
_PLAIN = Route(eager=True)
_FALLBACKS = {"layout": "the per-sequence path", "fused": "no fused kernels"}
_FALLBACKS |= {"chunked_head": "the model's own whole logits", "eager": "eager attention"}
# Allowed differences: in the outputs (mean, in nats), and in the gradient of each kind of parameter (relative).
_TOLERANCES = {torch.float32: (2e-4, 2e-3), torch.bfloat16: (0.06, 0.12)}
_NOISE_FACTOR = 4
_TOO_NOISY = (0.3, 0.5)
_SAMPLED = 4096
PEER_SECONDS = 30  # within which an error that belongs to the model strikes every rank
_failures = itertools.count()
_TEMPERATURE = 1.25  # with the entropy added to each log-prob, this brings all of the head into the check


class _Result(NamedTuple):
    values: Tensor
    gradients: dict[str, Tensor]  # by kind of parameter: a sample of this rank's shards
    leaks: bool


def probe_ids(model: Model, count: int) -> list[int]:
    """Ordinary text. Random ids would make a trained model far more sensitive to rounding."""
    ids = model.source.tokenizer(PROBE_TEXT)["input_ids"]
    return (ids * count)[:count]


@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def gives_finite_outputs(model: Model) -> bool:
    """For a short text. Every rank must ask."""
    ids = probe_ids(model, 16)
    pack = Pack([Piece(Group(ids[:8], [ids[8:]]), 0, 0)], model.route.layout, distributed.device())
    return not distributed.any_rank(not model(pack).isfinite().all())


@memory.phase("the self-check")
@torch.compiler.set_stance("force_eager")  # a fork's compiled blocks would be compiled again for each route
def self_check(model: Model) -> None:
    """Leave `model` on the fastest route that agrees with its own forward. Every rank must call this."""
    require(model.stage != "empty", "Call load_weights on the model before self_check.")
    routes = list(_routes(model.route))
    if model.why_padded:
        warn(f"{model.source.name} runs on the per-sequence path, without packing: {model.why_padded}.")
    plain = _probe(model, _PLAIN)
    require(
        plain.values.isfinite().all(),
        f"Before step 1: {model.source.name} gives non-finite outputs for ordinary text, in transformers' own forward "
        "too. Likely causes: damaged or overflowing weights. Try --precision fp32, or another checkpoint.",
    )
    refused: dict[str, str] = {}
    model.attention_kernels = [
        kernel
        if kernel is flash.PLAIN
        else kernel._replace(serves=functools.partial(_passes, kernel, model.max_length, refused))
        for kernel in model.attention_kernels
    ]
    tolerances = _limits(_TOLERANCES[model.dtype], plain)
    noises, first_problem = _noises(model, plain), ""
    for route in routes:
        try:
            result = _probe(model, route)
        except Exception as error:
            if memory.is_out_of_memory(error) or route == routes[-1]:
                raise
            if not distributed.all_arrive(f"failed probe {next(_failures)}", PEER_SECONDS):
                raise  # the others are inside a collective, so only ending the job can free them
            getattr(model, "reset_iter_state", lambda: None)()  # FSDP was left in the middle of a pass
            problem = f"it raised {type(error).__name__}: {first_line(error)}"
        else:
            problem = _structural_problem(model, result)
            differences = _differences(result, plain)
            while not problem and not _within(differences, tolerances) and (noise := next(noises, None)) is not None:
                tolerances = tolerances.maximum(noise.nan_to_num(0, 0))
            if not problem and not _within(differences, tolerances):
                problem = f"outputs differ by {differences[0]:.2g} and gradients by {differences[1:].max():.1%}"
        if not problem:
            break
        first_problem = first_problem or problem
    model.use(route)
    reshard(model)
    model.stage = "checked"
    for name, why in {name: why for each in distributed.gather(refused) for name, why in each.items()}.items():
        warn(f"The self-check refused the {name} kernel ({why}). Using the next: correct, but slower.")
    if not _within(differences, _limits(_TOO_NOISY, plain)):
        warn(
            f"Rounding alone moves the outputs of {model.source.name} by about {differences[0]:.2g} and its gradients "
            f"by {differences[1:].max():.0%}, so the self-check could rule out only gross errors. "
            "Consider --precision fp32."
        )
    if first_problem:
        changes = [text for name, text in _FALLBACKS.items() if getattr(route, name) != getattr(routes[0], name)]
        warn(
            f"The self-check found that the fast path does not match the plain forward of {model.source.name} "
            f"({first_problem}). Falling back to {', '.join(changes)}: correct, but slower."
        )


def _noises(model: Model, plain: _Result) -> Iterator[Tensor]:
    """Differences that rounding alone explains. Some models magnify it, and in a router it can flip a choice."""
    # Every flash kernel's backward reads its own rounded output, and large keys carry that into the queries' gradient.
    own = _differences(_probe(model, Route()), plain)
    if own[0] <= _TOLERANCES[model.dtype][0]:
        yield 2 * own
    for jitter in range(6, 0, -1):  # the plain forward, with its input moved by one bit
        yield _NOISE_FACTOR * _differences(_probe(model, _PLAIN, jitter), plain)


def _passes(
    kernel: flash.Kernel, longest: int, refused: dict[str, str], q: Tensor, v: Tensor, options: flash.Options
) -> bool:
    """Takes the place of `kernel.serves`. Each kind of layer is checked when it first asks."""
    if not kernel.serves(q, v, options):
        return False
    if problem := checks.attention(kernel, checks.Shape.of(q, v, options), longest):
        refused[kernel.name] = problem
    return not problem


def _routes(fastest: Route) -> Iterator[Route]:
    """Give up one thing at a time, then more, ending with the plain forward itself."""
    routes = [
        dataclasses.replace(
            fastest, fused=fused and fastest.fused, chunked_head=head and fastest.chunked_head, layout=layout
        )
        for head in (True, False)
        for layout in (fastest.layout, "padded")
        for fused in (True, False)
    ]
    return iter(dict.fromkeys([*routes, _PLAIN]))


def _probe(model: Model, route: Route, jitter: int = 0) -> _Result:
    """Two groups. The loss leaves out the first group, and the branch of the second group's first response."""
    model.use(route)
    model.zero_grad()  # a probe that raised may have left some
    ids, vocabulary = probe_ids(model, 40), min(len(model.source.tokenizer), model.config.vocab_size)
    ids[29] = vocabulary * 3 // 4  # ordinary text has its targets in the head's first tile
    decoy, group = Group(ids[30:34], [ids[34:38]]), Group(ids[:11], [ids[11:13] + ids[25:28], ids[11:30]])
    pack = Pack([Piece(decoy, 0, 0), Piece(group, 1, 1)], route.layout, distributed.device())
    embedded: list[Tensor] = []

    def watch(module: Any, inputs: Any, output: Tensor) -> Tensor:
        if jitter:
            signs = torch.randn(output.shape, generator=torch.Generator().manual_seed(jitter)).sign().to(output)
            output = output * (1 + torch.finfo(output.dtype).eps * signs)
        if torch.is_grad_enabled():
            output.requires_grad_().register_hook(embedded.append)
        return output

    trains = any(parameter.requires_grad for parameter in model.parameters())
    hook = model.hf.get_input_embeddings().register_forward_hook(watch)
    head = model.head
    model.head = dataclasses.replace(head, tile_elements=len(pack.targets) * vocabulary // 4)
    try:
        with torch.set_grad_enabled(trains):
            values = torch.add(*model(pack, _TEMPERATURE, entropy=True)) if model.kind == "lm" else model(pack)
            if trains:
                values[2].sum().backward()
    finally:
        model.head = head
        hook.remove()

    samples: dict[str, list[Tensor]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            grad = distributed.local(parameter if parameter.grad is None else parameter.grad).flatten()
            sample = grad[:: grad.numel() // _SAMPLED | 1].to("cpu", torch.float64, copy=True)
            samples.setdefault(re.sub(r"\d+", "", name), []).append(
                sample.zero_() if parameter.grad is None else sample
            )
            parameter.grad = None
    # In exact arithmetic and in floating point alike, tokens that the loss cannot see get a gradient of exactly zero.
    unseen = [*range(8), *range(19 + shared_length(*group.responses), 24)]
    leaks = False
    for grad in embedded if route.layout == "shared" else ():
        start = distributed.rank() % model.sharing * grad.shape[1]
        leaks |= bool(grad[0, [at - start for at in unseen if 0 <= at - start < grad.shape[1]]].any())
    values = values.detach()[pack.mask] if values.dim() == 2 else values.detach()
    return _Result(values.cpu(), {kind: torch.cat(parts) for kind, parts in samples.items()}, leaks)


def _structural_problem(model: Model, result: _Result) -> str:
    if distributed.any_rank(result.leaks):
        return "the sequences of a pack influence one another"
    if model.kind == "lm" and model.route.chunked_head and distributed.any_rank(not _head_is_right(model)):
        return "the head's values or gradients are wrong"
    if model.route.layout == "padded" or model.last_attention is None:
        return ""
    if model.recurrent and distributed.any_rank(not _carries_its_state(model)):
        return "linear attention does not carry its state, or that state's gradient, across a fork"

    def reachable(windows: Any) -> list[int | None]:
        return [window if window and window < model.max_length else None for window in windows]

    passed, configured = list(model.last_attention.windows.values()), families.windows(model.config)
    if len(passed) != len(configured):
        return f"only {len(passed)} of its {len(configured)} layers use replaceable attention"
    if reachable(passed) != reachable(configured):
        return "its layers do not pass on the sliding window that its config sets"
    return ""


@torch.enable_grad()
def _head_is_right(model: Model) -> bool:
    """On a made-up vocabulary of three tiles, where the model's own rounding can hide nothing."""
    generator, device = torch.Generator().manual_seed(0), distributed.device()
    hidden, weight = (torch.randn(rows, 16, generator=generator).to(device, model.dtype) / 2 for rows in (8, 384))
    head, targets = dataclasses.replace(model.head, tile_elements=0), torch.arange(0, 384, 48, device=device)
    inputs, layer = (hidden.requires_grad_(), weight.requires_grad_()), SimpleNamespace(weight=weight, bias=None)
    ours = torch.add(
        *head.logprobs(hidden, layer, targets, _TEMPERATURE, True, model.ops if model.route.fused else twins)
    )
    logp = twins.transform_logits(hidden.float() @ weight.float().T, head.transform(_TEMPERATURE)).log_softmax(-1)
    plain = logp.gather(1, targets[:, None])[:, 0] - (logp.exp() * logp).sum(-1)
    results = ([values, *torch.autograd.grad(values.sum(), inputs)] for values in (ours, plain))
    return all((found - wanted).norm() <= 0.03 * wanted.norm() for found, wanted in zip(*results, strict=True))


def divergence_kernel(model: Model) -> ModuleType:
    """The fastest that gives the values and gradients of whole logits, for a student. Every rank must call this."""
    fast = model.ops if model.route.fused and hasattr(model.ops, "divergence") else twins
    if fast is not twins and distributed.any_rank(not _divergence_is_right(model, fast)):
        warn("The self-check refused the divergence kernel. Using plain torch: correct, but slower.")
        fast = twins
    require(
        fast is not twins or _divergence_is_right(model, twins),
        "The self-check found the tiled divergence wrong on this device. Try --precision fp32, and report this.",
    )
    return fast


@torch.enable_grad()
def _divergence_is_right(model: Model, ops: ModuleType) -> bool:
    """On two tiles of made-up tokens, beside a wider teacher with a softcap and a padded vocabulary."""
    generator, device, count = torch.Generator().manual_seed(0), distributed.device(), FEWEST_TOKENS + 3
    shapes = (count, 16), (300, 16), (count, 24), (320, 24)
    hidden, weight, *others = (torch.randn(each, generator=generator).to(device, model.dtype) / 2 for each in shapes)
    inputs = hidden.requires_grad_(), weight.requires_grad_()
    student = Logits(hidden, weight, None, dataclasses.replace(model.head, tile_elements=0))
    teacher, ones = Logits(others[0], others[1], None, Head(softcap=3.0)), torch.ones(count, device=device)
    try:
        total, by_token = divergences(
            student, teacher, twins.Divergence(0.7, 0.3, 0.3), _TEMPERATURE, ones.long(), ones, ops
        )
    except Exception as error:
        if ops is twins or memory.is_out_of_memory(error):
            raise
        return False
    p = twins.transform_logits(hidden.float() @ weight.float().T, student.head.transform(_TEMPERATURE)).softmax(-1)
    q = (3 * torch.tanh(others[0].float() @ others[1][:300].float().T / 3) / _TEMPERATURE).softmax(-1)
    mixture = 0.7 * p + 0.3 * q
    plain = (0.7 * p * (p / mixture).log() + 0.3 * q * (q / mixture).log()).sum(-1)
    results = (
        [values, *torch.autograd.grad(of, inputs)] for values, of in ((by_token[:, 0], total), (plain, plain.sum()))
    )
    return all((found - wanted).norm() <= 0.05 * wanted.norm() for found, wanted in zip(*results, strict=True))


@torch.enable_grad()
def _carries_its_state(model: Model) -> bool:
    """On made-up inputs that are never forgotten. A real model's states may fade too fast for rounding to show this."""
    layer, device, generator = model.recurrent[0], distributed.device(), torch.Generator().manual_seed(0)
    widths, results = (layer.head_k_dim, layer.head_k_dim, layer.head_v_dim), []
    qkv = [torch.randn(12, 1, width, generator=generator).to(device, model.dtype).requires_grad_() for width in widths]
    filters = [part.new_ones(1, width, 2) for part, width in zip(qkv, widths, strict=True)]
    for branches, tokens in (({0: -1, 10: 7}, [*range(12)]), ({0: -1}, [*range(8), 10, 11])):
        g = torch.zeros(len(tokens), 1, device=device)
        inputs = Inputs([part[tokens] for part in qkv], filters, g, g + 0.5)
        out = Tree(branches, len(tokens), device).recur(inputs, model.scan if model.route.fused else delta.plain)[-2:]
        results.append([out.float(), torch.autograd.grad(out.sum(), qkv[2])[0][:7].float()])
    return all((forked - straight).norm() < 0.1 * straight.norm() for forked, straight in zip(*results, strict=True))


def _differences(result: _Result, plain: _Result) -> Tensor:
    """In the outputs, then in each kind of gradient, and the same on every rank.

    Each kind gets a tolerance of its own, so that the noise in one cannot excuse an error in another.
    """
    sums = [((result.values - plain.values).abs().mean().item(), 0.0, 1.0)]
    for kind, expected in plain.gradients.items():
        sums.append(
            ((result.gradients[kind] - expected).square().sum().item(), expected.square().sum().item(), len(expected))
        )
    totals = distributed.sum_over_ranks(torch.tensor(sums, dtype=torch.float64))
    error, size = (totals[1:, :2] / totals[1:, 2:]).sqrt().T
    floor = 0.05 * size[size > 0].median() if size.any() else 1e-30  # some gradients are zero but for rounding
    return torch.cat([totals[:1, 0] / totals[:1, 2], error / (size + floor), totals.new_zeros(int(not len(size)))])


def _limits(pair: tuple[float, float], plain: _Result) -> Tensor:
    return torch.tensor([pair[0], *[pair[1]] * max(1, len(plain.gradients))], dtype=torch.float64)


def _within(differences: Tensor, tolerances: Tensor) -> bool:
    return bool((differences <= tolerances).all())  # false for NaN
