"""Chooses the fastest kernels and the fastest route that agree with transformers' own forward.

Routes are compared on the *probe*: one small pack of ordinary text, run forward and backward.
"""

import functools
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

import torch
from torch import Tensor

from common import distributed, memory
from common.kernels import checks, delta, flash, reference
from common.messages import Stop, first_line, require, warn
from common.model import families
from common.model.model import Model, Route
from common.model.parallel.accumulation import reshard
from common.model.selfcheck import components
from common.model.selfcheck.images import check_images
from common.model.selfcheck.probe import PLAIN_ROUTE, ProbeResult, run_probe
from common.model.selfcheck.tolerances import Tolerances, differences_between

_ADVICE = "PLAINTUNE_DISABLE turns speed-ups off: try =kernels, then =kernels,packing, then =kernels,packing,head."


@memory.phase("the self-check")
@torch.compiler.set_stance("force_eager")  # if a script compiles the blocks, each route would compile them again
def self_check(model: Model) -> None:
    """Leave `model` on the fastest of three routes that agrees with transformers. Every rank must call this."""
    require(model.stage != "empty", "Call load_weights on the model before self_check.")
    if model.why_padded:
        warn(f"{model.source.name} runs on the per-sequence path, without packing: {model.why_padded}.")
    refused: dict[str, str] = {}  # the reason, by the kernel's name
    with _stopping_on_errors(model):
        _check_attention_kernels_on_first_use(model, refused)
        _check_delta_rule(model, refused)
        require(
            not model.quantize or components.nf4_is_right(model.dtype),
            "The self-check found that bitsandbytes converts NF4 wrongly here. Upgrade it, or do not quantise.",
        )
        model.use(_fastest_route_that_agrees(model))
    reshard(model)
    if model.source.largest_image:
        self_check_with_an_image(model)
    model.stage = "checked"
    _warn_of_refused_kernels(refused)


@memory.phase("the self-check")
@torch.compiler.set_stance("force_eager")
def self_check_with_an_image(model: Model) -> None:
    """`self_check` calls this if the data has images. It leaves gradients alone, so it may also run between steps."""
    with _stopping_on_errors(model):
        check_images(model)


def divergence_kernel(model: Model) -> ModuleType:
    """The module of kernels for a student's divergence: its fast one if that is right, or else the reference.

    Every rank must call this.
    """
    if model.route.fused and hasattr(model.ops, "divergence") and model.ops is not reference:
        with _stopping_on_errors(model):
            is_wrong = distributed.any_rank(not components.divergence_is_right(model, model.ops))
        if not is_wrong:
            return model.ops
        warn("The self-check refused the divergence kernel. Using plain torch: correct, but slower.")
    require(
        components.divergence_is_right(model, reference),
        "The self-check found the tiled divergence wrong on this device. Try --precision fp32, and report this.",
    )
    return reference


@contextmanager
def _stopping_on_errors(model: Model) -> Iterator[None]:
    """Turn an exception into a `Stop` that says how to switch speed-ups off.

    There is no falling back: an exception leaves FSDP in the middle of a pass, after which no result could be trusted.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, Stop) or memory.is_out_of_memory(error):
            raise
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise Stop(
            f"Before step 1: the self-check of {model.source.name} raised {type(error).__name__} in {frame.filename} "
            f"line {frame.lineno} ({first_line(error)}). {_ADVICE}"
        ) from None


# Single kernels, on made-up inputs that are longer than the probe.


def _check_attention_kernels_on_first_use(model: Model, refused: dict[str, str]) -> None:
    """Make each attention kernel's `serves` also check the kernel's results, for the shapes that it is asked about.

    Nothing is checked yet. A check runs, and may add to `refused`, when a layer first asks for the kernel.
    """

    def with_check(kernel: flash.Kernel) -> flash.Kernel:
        return kernel._replace(serves=functools.partial(_serves_and_passes, kernel, model.max_length, refused))

    model.attention_kernels = [
        kernel if kernel is flash.PLAIN else with_check(kernel) for kernel in model.attention_kernels
    ]


def _serves_and_passes(
    kernel: flash.Kernel, max_length: int, refused: dict[str, str], q: Tensor, v: Tensor, options: flash.Options
) -> bool:
    if not kernel.serves(q, v, options):
        return False
    problem = checks.attention(kernel, checks.Shape.of(q, v, options), max_length)
    if problem:
        refused[kernel.name] = problem
    return not problem


def _check_delta_rule(model: Model, refused: dict[str, str]) -> None:
    """Fall back to the plain delta rule if the fast one is in use, and is wrong on any rank."""
    if model.scan is delta.plain or not model.route.fused or model.route.layout == "padded":
        return  # the fast one is not in use
    layer = model.recurrent[0]
    local_problem = checks.delta_rule(model.scan, layer.head_k_dim, layer.head_v_dim, model.dtype, distributed.device())
    # A rank without a problem gives "", so `max` picks some rank's problem if there is one, alike on every rank.
    problem = max(distributed.gather(local_problem))
    if problem:
        refused["flash-linear-attention"] = problem
        model.scan = delta.plain


def _warn_of_refused_kernels(refused: dict[str, str]) -> None:
    refused_anywhere: dict[str, str] = {}
    for refused_on_rank in distributed.gather(refused):
        refused_anywhere |= refused_on_rank
    for name, reason in refused_anywhere.items():
        warn(f"The self-check refused the {name} kernel ({reason}). Using the next: correct, but slower.")


# Whole routes, on the probe.


def _fastest_route_that_agrees(model: Model) -> Route:
    """Try the model's route, then the padded one without fused kernels, then transformers' own forward."""
    padded_route = Route(chunked_head=model.route.chunked_head)
    distinct_routes = dict.fromkeys([model.route, padded_route, PLAIN_ROUTE])  # in order, without repeats
    plain = run_probe(model, PLAIN_ROUTE)
    require(
        plain.values.isfinite().all(),
        f"Before step 1: {model.source.name} gives non-finite outputs for ordinary text, in transformers' own forward "
        "too. Likely causes: damaged or overflowing weights. Try --precision fp32, or another checkpoint.",
    )
    tolerances = Tolerances(model, plain)
    problems: list[str] = []
    for route in distinct_routes:
        problem = _problem_with_route(model, route, plain, tolerances)
        if problem:
            problems.append(problem)
            continue
        if problems:
            fallback = "the per-sequence path without fused kernels" if route == padded_route else "that forward"
            warn(
                f"The self-check found that the fast path does not match the plain forward of {model.source.name} "
                f"({problems[0]}). Falling back to {fallback}: correct, but slower. If bf16's rounding is the cause, "
                f"--precision fp32 mends it. {_ADVICE}"
            )
        return route
    raise Stop(
        f"Before step 1: transformers' own forward of {model.source.name} does not give the same result twice "
        f"({problems[-1]}). Likely causes: an edit of the script made it random, or the device is faulty. "
        "Try --precision fp32."
    )


def _problem_with_route(model: Model, route: Route, plain: ProbeResult, tolerances: Tolerances) -> str | None:
    """Put `model` on `route`, and say how it disagrees with `plain`, the plain route's result. None if it agrees."""
    result = run_probe(model, route)
    structural_problem = _structural_problem(model, result)
    differences = differences_between(result, plain)
    if structural_problem:
        return structural_problem
    if not tolerances.allow(differences):
        in_outputs, in_gradients = differences[0], differences[1:]
        return f"outputs differ by {in_outputs:.2g} and gradients by {in_gradients.max():.1%}"
    return None


def _structural_problem(model: Model, result: ProbeResult) -> str | None:
    """A fault in the route that has just been probed, of a kind that no amount of rounding excuses."""
    if distributed.any_rank(result.leaks):
        return "the sequences of a pack influence one another"
    if model.kind == "lm" and model.route.chunked_head and distributed.any_rank(not components.head_is_right(model)):
        return "the head's values or gradients are wrong"
    if model.route.layout == "padded" or model.last_attention is None:
        return None
    if model.recurrent and distributed.any_rank(not components.state_crosses_forks(model)):
        return "linear attention does not carry its state, or that state's gradient, across a fork"

    seen_windows = list(model.last_attention.windows.values())  # one for each layer that called our attention
    configured_windows = families.windows(model.config)
    if len(seen_windows) != len(configured_windows):
        return f"only {len(seen_windows)} of its {len(configured_windows)} layers use replaceable attention"
    if _effective_windows(seen_windows, model.max_length) != _effective_windows(configured_windows, model.max_length):
        return "its layers do not pass on the sliding window that its config sets"
    return None


def _effective_windows(windows: Iterable[int | None], max_length: int) -> list[int | None]:
    """The windows, with None for any that no sequence is long enough to exceed."""
    return [window if window and window < max_length else None for window in windows]
