"""Every kernel that this device can use, against its plain twin."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from common import kernels
from common.kernels import checks, delta, flash, twins
from common.kernels.flash import Options
from common.kernels.twins import Divergence
from common.messages import require

_TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2e-2}
_ATTENTION = (
    (64, Options(0.125)),
    (128, Options(0.09, window=128)),
    (256, Options(0.06)),
    (64, Options(0.1, 200, 30.0)),
)


def all_checks(device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, Callable[[], str]]]:
    if (ops := kernels.fastest(device, dtype)) is not twins:
        for name in dict.fromkeys(name for name, _ in cases("cpu", dtype) if hasattr(ops, name)):
            yield f"{ops.NAME} {name}", partial(operation, ops, name, device, dtype)
    for kernel in kernels.attention_kernels(device)[:-1]:
        if kernel.serves(like := torch.empty(1, 1, 64, dtype=dtype), like, Options(1.0)):
            yield f"{kernel.name} attention", partial(attention, kernel, device, dtype)
    if (scan := delta.fastest(device.type, dtype)) is not delta.plain:
        yield f"{scan.__name__} delta rule", partial(delta_rule, scan, device, dtype)


def operation(ops: ModuleType, name: str, device: torch.device | str, dtype: torch.dtype) -> str:
    """Element by element."""
    errors = []
    for arguments in (arguments for each, arguments in cases(device, dtype) if each == name):
        results = [getattr(module, name)(*copy.deepcopy(arguments)) for module in (ops, twins)]  # inputs may change
        if name == "decode_attention":
            results = [(twins.merged(out, lse), lse.logsumexp(0)) for out, lse in results]
        for found, wanted in zip(*([x] if torch.is_tensor(x) else x for x in results), strict=True):
            require((found.dtype, found.shape) == (wanted.dtype, wanted.shape), "its result has another type or shape")
            size = wanted.double().abs()
            errors.append(((found.double() - wanted).abs() / (size + size.clamp(max=100).mean() + 0.1)).max())
    return _judged(errors, _TOLERANCES[dtype])


def attention(kernel: flash.Kernel, device: torch.device, dtype: torch.dtype) -> str:
    served = [
        case for case in _ATTENTION if kernel.serves(like := torch.empty(1, 1, case[0], dtype=dtype), like, case[1])
    ]
    for width, options in served:
        problem = checks.attention(kernel, checks.Shape(6, 2, width, width, dtype, device, options), 4096)
        require(not problem, f"with heads of {width} and {options}, {problem}")
    return f"{len(served)} kinds of layer, forward and backward"


def delta_rule(scan: delta.Scan, device: torch.device, dtype: torch.dtype) -> str:
    torch.manual_seed(0)
    lengths = [150, 1, 70]
    g, beta = torch.rand(2, sum(lengths), 4, device=device)
    qkv, states = (
        torch.randn(3, sum(lengths), 4, 128, device=device).to(dtype),
        torch.randn(3, 4, 128, 128, device=device),
    )
    inputs, results = [x.clone().requires_grad_() for x in (*qkv, -0.05 * g, beta, states)], []
    for function in (scan, delta.plain):
        out, last = function(*inputs, lengths)  # type: ignore[call-arg, arg-type]
        results.append([out, last, *torch.autograd.grad([out, last], inputs, [qkv[0], states])])
    pairs = zip(*results, strict=True)
    return _judged([(found.float() - wanted).norm() / wanted.float().norm() for found, wanted in pairs], 0.05)


def _judged(errors: list[Tensor], limit: float) -> str:
    worst = torch.stack(errors).max().item()
    require(worst <= limit, f"it differs by {worst:.2g}, and the limit is {limit:g}")
    return f"within {worst:.1g}"


def cases(device: torch.device | str, dtype: torch.dtype) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Each function's name, with arguments of awkward sizes."""
    torch.manual_seed(0)

    def random(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(shape).to(device, dtype)

    for columns, transform in ((5, (0.0, 1.0)), (4099, (0.0, 0.5 / 0.7)), (333, (2 / 3, 3 / 1.3))):
        logits, targets = (
            3 * random(4, columns, dtype=torch.float32),
            torch.tensor([0, columns - 1, -2, columns], device=device),
        )
        yield "head_forward", (logits, targets, transform, True)
        lse, _, mean = twins.head_forward(logits.clone(), targets, transform, True)
        dlogp, dentropy = random(2, 4, dtype=torch.float32)
        yield (
            "head_backward",
            (logits, targets, (lse, mean, dlogp, dentropy if transform[0] else None), transform, dtype),
        )
    plain, capped = (0.0, 1 / 0.7), (2 / 3, 3 / 1.3)
    for columns, transforms, kind in (
        (5, (plain, plain), Divergence(1, 0, 1)),
        (4099, (capped, plain), Divergence(0, 1, 0)),
        (333, (plain, capped), Divergence(0.7, 0.3, 0.3)),
    ):
        pair = tuple((3 * random(3, columns + padding, dtype=torch.float32))[:, :columns] for padding in (0, 7))
        for weights in (None, random(3, dtype=torch.float32)):
            yield "divergence", (pair, transforms, kind, weights, dtype)
    for rows, width, offset in ((1, 7, 0.0), (37, 100, 1.0), (515, 1100, 0.0)):
        x, weight = random(rows, width), random(width)
        yield "rms_norm_forward", (x, weight, 1e-5, offset)
        yield (
            "rms_norm_backward",
            (random(rows, width), x, weight, twins.rms_norm_forward(x, weight, 1e-5, offset)[1], offset),
        )
        yield "add_norm_forward", (x, random(rows, width), weight, 1e-5, offset)
        yield "add_norm_backward", (*random(2, rows, width), x, weight, random(rows, dtype=torch.float32).abs(), offset)
    for heads, width, half, offset in ((3, 10, 5, 0.0), (19, 24, 3, 1.0), (4, 128, 64, 0.0)):
        cos, sin = random(2, 5, 2 * half)[..., :half]
        inputs = random(5, heads, 2 * width)[..., :width], cos, sin, random(width)
        yield "norm_rope_forward", (*inputs, 1e-5, offset)
        yield (
            "norm_rope_backward",
            (random(5, heads, width), *inputs, twins.norm_rope_forward(*inputs, 1e-5, offset)[1], offset),
        )
    for heads, width, half, inverse in ((3, 10, 5, False), (19, 24, 3, True), (1, 64, 32, True)):
        yield (
            "rope",
            (
                random(5, heads, 3 * width)[..., :width],
                random(5, 2 * half)[:, :half],
                random(5, 2 * half)[:, :half],
                inverse,
            ),
        )
    for shape in ((1, 1, 6), (1, 3, 1398)):
        gate, up = (4 * random(*shape)).chunk(2, -1)
        yield "swiglu_forward", (gate, up)
        yield "swiglu_backward", (random(*gate.shape), gate, up)
    for heads, width, options in (
        (6, 24, Options(0.2)),
        (2, 128, Options(0.1, softcap=2.0)),
        (4, 64, Options(0.1, window=133)),
        (2, 80, Options(0.1)),
    ):
        rows, ends = torch.tensor([[2, 0, 2, 1], [300, 140, 1, 5]], device=device)
        table = torch.randperm(900, dtype=torch.int32).view(3, 300).to(device)
        yield "decode_attention", (random(4, heads, width), *random(2, 900, 2, width), table, rows, ends, options)
