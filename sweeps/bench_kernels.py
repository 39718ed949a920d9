"""Time each fused kernel beside its reference kernel, at the sizes of a 1B Llama. Triton on a GPU, and C on a CPU.

python -m sweeps.bench_kernels
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.benchmark import Timer

from common import distributed, kernels
from common.flags import check_ranges, parse
from common.kernels import reference
from common.kernels.flash import Options
from sweeps.lib.command import errors_exit_with_2


@dataclass
class Args:
    tokens: int = 8192
    """Tokens in the pack."""


def calls(tokens: int, device: torch.device) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Each kernel's name, with arguments for a pack of `tokens`."""

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, device=device).bfloat16()

    per_token = random(tokens).float()
    targets = torch.zeros(tokens, dtype=torch.int64, device=device)
    logits = random(tokens, 16_384)
    identity = (0.0, 1.0)  # the transform that neither caps nor scales the logits
    yield "head_forward", (logits, targets, identity, True)
    yield "head_backward", (logits, targets, (per_token + 12, per_token, per_token, None), identity, torch.bfloat16)

    tile_tokens = math.ceil(tokens / 8)
    both_logits = tuple(random(2, tile_tokens, 128_256).float())
    kind = reference.Divergence(1, 0, 1)
    yield "divergence", (both_logits, (identity, identity), kind, per_token[:tile_tokens], torch.bfloat16)

    x = random(tokens, 2048)
    weight = random(2048)
    yield "rms_norm_forward", (x, weight, 1e-5, 0.0)
    yield "rms_norm_backward", (x, x, weight, per_token.abs(), 0.0)
    yield "add_norm_forward", (x, x, weight, 1e-5, 0.0)
    yield "add_norm_backward", (x, x, x, weight, per_token.abs(), 0.0)

    heads = x.view(tokens, 32, 64)
    cos, sin = random(tokens, 32), random(tokens, 32)
    yield "rope", (heads, cos, sin, False)
    yield "norm_rope_forward", (heads, cos, sin, weight[:64], 1e-5, 0.0)
    yield "norm_rope_backward", (heads, heads, cos, sin, weight[:64], per_token.abs().repeat(32), 0.0)

    gate, up = random(2, tokens, 8192)
    yield "swiglu_forward", (gate, up)
    yield "swiglu_backward", (up, gate, up)

    rows = torch.arange(math.ceil(tokens / 128), device=device)  # sequences, each with 512 tokens in the cache
    table = torch.randperm(len(rows) * 512, dtype=torch.int32, device=device).view(-1, 512)
    keys, values = random(2, table.numel(), 8, 64)
    ends = torch.full_like(rows, 512)
    yield "decode_attention", (random(len(rows), 32, 64), keys, values, table, rows, ends, Options(0.125))


def milliseconds(kernel: Any, arguments: tuple[Any, ...]) -> float:
    names = {"kernel": kernel, "arguments": arguments}
    return Timer("kernel(*arguments)", globals=names, num_threads=torch.get_num_threads()).timeit(5).median * 1e3


def main(args: Args) -> None:
    check_ranges(vars(args), positive="tokens", non_negative="")
    device = distributed.device()
    modules = list(dict.fromkeys((reference, kernels.fastest(device, torch.bfloat16))))
    print(f"{'ms on ' + device.type:20}" + "".join(f"{module.NAME:>10}" for module in modules))
    for name, arguments in calls(args.tokens, device):
        times = [milliseconds(getattr(module, name), arguments) for module in modules if hasattr(module, name)]
        print(f"{name:20}" + "".join(f"{time:10.3f}" for time in times))


if __name__ == "__main__":
    with errors_exit_with_2():
        main(parse(Args, description=__doc__))
