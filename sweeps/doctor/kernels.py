"""Every kernel that this device can use, against its reference kernel."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from common import kernels
from common.kernels import checks, delta, flash, reference
from common.kernels.flash import Options
from common.kernels.reference import Divergence
from common.messages import require

_TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2e-2}
_ATTENTION_LAYERS = (  # the width of a head, and the layer's options
    (64, Options(0.125)),
    (128, Options(0.09, window=128)),
    (256, Options(0.06)),
    (64, Options(0.1, 200, 30.0)),
)

Case = tuple[str, tuple[Any, ...]]  # the name of a kernel, and arguments for it


def all_checks(device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, Callable[[], str]]]:
    """A title and a check for each fast kernel that serves this device and precision."""
    ops = kernels.fastest(device, dtype)
    if ops is not reference:
        for name in dict.fromkeys(name for name, _ in cases("cpu", dtype) if hasattr(ops, name)):
            yield f"{ops.NAME} {name}", partial(operation, ops, name, device, dtype)
    *fast_attention, _plain = kernels.attention_kernels(device)
    for kernel in fast_attention:
        if _serves(kernel, 64, dtype, Options(1.0)):
            yield f"{kernel.name} attention", partial(attention, kernel, device, dtype)
    scan = delta.fastest(device.type, dtype)
    if scan is not delta.plain:
        yield f"{scan.__name__} delta rule", partial(delta_rule, scan, device, dtype)


def operation(ops: ModuleType, name: str, device: torch.device | str, dtype: torch.dtype) -> str:
    """Compare the kernel `name` of `ops` with the reference kernel, element by element, in all its cases."""
    errors = []
    for case_name, arguments in cases(device, dtype):
        if case_name != name:
            continue
        for found, wanted in zip(_outputs(ops, name, arguments), _outputs(reference, name, arguments), strict=True):
            require((found.dtype, found.shape) == (wanted.dtype, wanted.shape), "its result has another type or shape")
            size = wanted.double().abs()
            scale = size + size.clamp(max=100).mean() + 0.1
            errors.append(((found.double() - wanted).abs() / scale).max())
    return _require_within(errors, _TOLERANCES[dtype])


def _outputs(ops: ModuleType, name: str, arguments: tuple[Any, ...]) -> Sequence[Tensor]:
    result = getattr(ops, name)(*copy.deepcopy(arguments))  # a kernel may overwrite its inputs
    if name == "decode_attention":  # kernels may split the keys differently, so only the merged parts compare
        out, lse = result
        return reference.merged(out, lse), lse.logsumexp(0)
    return [result] if torch.is_tensor(result) else result


def _serves(kernel: flash.Kernel, width: int, dtype: torch.dtype, options: Options) -> bool:
    like = torch.empty(1, 1, width, dtype=dtype)
    return kernel.serves(like, like, options)


def attention(kernel: flash.Kernel, device: torch.device, dtype: torch.dtype) -> str:
    served = [(width, options) for width, options in _ATTENTION_LAYERS if _serves(kernel, width, dtype, options)]
    for width, options in served:
        problem = checks.attention(kernel, checks.Shape(6, 2, width, width, dtype, device, options), 4096)
        require(not problem, f"with heads of {width} and {options}, {problem}")
    return f"{len(served)} kinds of layer, forward and backward"


def delta_rule(scan: delta.Scan, device: torch.device, dtype: torch.dtype) -> str:
    """Compare the outputs, last states and gradients of `scan` with those of the reference kernel."""
    torch.manual_seed(0)
    lengths = [150, 1, 70]
    g, beta = torch.rand(2, sum(lengths), 4, device=device)
    q, k, v = torch.randn(3, sum(lengths), 4, 128, device=device).to(dtype)
    states = torch.randn(3, 4, 128, 128, device=device)
    inputs = [tensor.clone().requires_grad_() for tensor in (q, k, v, -0.05 * g, beta, states)]

    def outputs_and_gradients(function: Callable[..., tuple[Tensor, Tensor]]) -> list[Tensor]:
        out, last_states = function(*inputs, lengths)
        return [out, last_states, *torch.autograd.grad([out, last_states], inputs, grad_outputs=[q, states])]

    pairs = zip(outputs_and_gradients(scan), outputs_and_gradients(delta.plain), strict=True)
    return _require_within([(found.float() - wanted).norm() / wanted.float().norm() for found, wanted in pairs], 0.05)


def _require_within(errors: list[Tensor], limit: float) -> str:
    worst = torch.stack(errors).max().item()
    require(worst <= limit, f"it differs by {worst:.2g}, and the limit is {limit:g}")
    return f"within {worst:.1g}"


def cases(device: torch.device | str, dtype: torch.dtype) -> Iterator[Case]:
    """Each kernel's name, with arguments of awkward sizes."""
    torch.manual_seed(0)

    def random(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(shape).to(device, dtype)

    yield from _head_cases(random, device, dtype)
    yield from _divergence_cases(random, dtype)
    yield from _norm_cases(random)
    yield from _rope_cases(random)
    yield from _swiglu_cases(random)
    yield from _decode_cases(random, device)


def _head_cases(random: Callable[..., Tensor], device: torch.device | str, dtype: torch.dtype) -> Iterator[Case]:
    for columns, transform in ((5, (0.0, 1.0)), (4099, (0.0, 0.5 / 0.7)), (333, (2 / 3, 3 / 1.3))):
        logits = 3 * random(4, columns, dtype=torch.float32)
        targets = torch.tensor([0, columns - 1, -2, columns], device=device)
        yield "head_forward", (logits, targets, transform, True)
        lse, _, mean = reference.head_forward(logits.clone(), targets, transform, True)
        dlogp, dentropy = random(2, 4, dtype=torch.float32)
        per_token = (lse, mean, dlogp, dentropy if transform[0] else None)
        yield "head_backward", (logits, targets, per_token, transform, dtype)


def _divergence_cases(random: Callable[..., Tensor], dtype: torch.dtype) -> Iterator[Case]:
    plain = (0.0, 1 / 0.7)
    capped = (2 / 3, 3 / 1.3)
    for columns, transforms, kind in (
        (5, (plain, plain), Divergence(1, 0, 1)),
        (4099, (capped, plain), Divergence(0, 1, 0)),
        (333, (plain, capped), Divergence(0.7, 0.3, 0.3)),
    ):
        student = 3 * random(3, columns, dtype=torch.float32)
        teacher = (3 * random(3, columns + 7, dtype=torch.float32))[:, :columns]  # with another stride
        for weights in (None, random(3, dtype=torch.float32)):
            yield "divergence", ((student, teacher), transforms, kind, weights, dtype)


def _norm_cases(random: Callable[..., Tensor]) -> Iterator[Case]:
    for rows, width, offset in ((1, 7, 0.0), (37, 100, 1.0), (515, 1100, 0.0)):
        x = random(rows, width)
        weight = random(width)
        yield "rms_norm_forward", (x, weight, 1e-5, offset)
        inverse_rms = reference.rms_norm_forward(x, weight, 1e-5, offset)[1]
        yield "rms_norm_backward", (random(rows, width), x, weight, inverse_rms, offset)
        yield "add_norm_forward", (x, random(rows, width), weight, 1e-5, offset)
        yield "add_norm_backward", (*random(2, rows, width), x, weight, random(rows, dtype=torch.float32).abs(), offset)


def _rope_cases(random: Callable[..., Tensor]) -> Iterator[Case]:
    for heads, width, half, offset in ((3, 10, 5, 0.0), (19, 24, 3, 1.0), (4, 128, 64, 0.0)):
        cos, sin = random(2, 5, 2 * half)[..., :half]
        x = random(5, heads, 2 * width)[..., :width]
        weight = random(width)
        yield "norm_rope_forward", (x, cos, sin, weight, 1e-5, offset)
        inverse_rms = reference.norm_rope_forward(x, cos, sin, weight, 1e-5, offset)[1]
        yield "norm_rope_backward", (random(5, heads, width), x, cos, sin, weight, inverse_rms, offset)
    for heads, width, half, inverse in ((3, 10, 5, False), (19, 24, 3, True), (1, 64, 32, True)):
        x = random(5, heads, 3 * width)[..., :width]
        cos = random(5, 2 * half)[:, :half]
        sin = random(5, 2 * half)[:, :half]
        yield "rope", (x, cos, sin, inverse)


def _swiglu_cases(random: Callable[..., Tensor]) -> Iterator[Case]:
    for shape in ((1, 1, 6), (1, 3, 1398)):
        gate, up = (4 * random(*shape)).chunk(2, -1)
        yield "swiglu_forward", (gate, up)
        yield "swiglu_backward", (random(*gate.shape), gate, up)


def _decode_cases(random: Callable[..., Tensor], device: torch.device | str) -> Iterator[Case]:
    for heads, width, options in (
        (6, 24, Options(0.2)),
        (2, 128, Options(0.1, softcap=2.0)),
        (4, 64, Options(0.1, window=133)),
        (2, 80, Options(0.1)),
    ):
        rows, ends = torch.tensor([[2, 0, 2, 1], [300, 140, 1, 5]], device=device)
        table = torch.randperm(900, dtype=torch.int32).view(3, 300).to(device)
        yield "decode_attention", (random(4, heads, width), *random(2, 900, 2, width), table, rows, ends, options)
