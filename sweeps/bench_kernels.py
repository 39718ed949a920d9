"""Time each fused kernel beside its plain twin, at the sizes of a 1B Llama. Triton on a GPU, and C on a CPU.

python -m sweeps.bench_kernels
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.benchmark import Timer

from common import distributed, kernels
from common.flags import check_ranges, parse
from common.kernels import twins
from common.kernels.flash import Options
from sweeps.command import errors_exit_with_2


@dataclass
class Args:
    tokens: int = 8192
    """Tokens in the pack."""


def calls(tokens: int, device: torch.device) -> Iterator[tuple[str, tuple[Any, ...]]]:
    def random(*shape: int) -> Tensor:
        return torch.randn(shape, device=device).bfloat16()

    row, targets = random(tokens).float(), torch.zeros(tokens, dtype=torch.int64, device=device)
    logits = random(tokens, 16_384)
    yield "head_forward", (logits, targets, (0.0, 1.0), True)
    yield "head_backward", (logits, targets, (row + 12, row, row, None), (0.0, 1.0), torch.bfloat16)
    pair, as_is = tuple(random(2, -(-tokens // 8), 128_256).float()), (0.0, 1.0)
    yield "divergence", (pair, (as_is, as_is), twins.Divergence(1, 0, 1), row[: len(pair[0])], torch.bfloat16)
    x, weight = random(tokens, 2048), random(2048)
    yield "rms_norm_forward", (x, weight, 1e-5, 0.0)
    yield "rms_norm_backward", (x, x, weight, row.abs(), 0.0)
    yield "add_norm_forward", (x, x, weight, 1e-5, 0.0)
    yield "add_norm_backward", (x, x, x, weight, row.abs(), 0.0)
    turned = x.view(tokens, 32, 64), random(tokens, 32), random(tokens, 32)
    yield "rope", (*turned, False)
    yield "norm_rope_forward", (*turned, weight[:64], 1e-5, 0.0)
    yield "norm_rope_backward", (turned[0], *turned, weight[:64], row.abs().repeat(32), 0.0)
    gate, up = random(2, tokens, 8192)
    yield "swiglu_forward", (gate, up)
    yield "swiglu_backward", (up, gate, up)
    rows = torch.arange(-(-tokens // 128), device=device)
    table = torch.randperm(len(rows) * 512, dtype=torch.int32, device=device).view(-1, 512)
    cache = random(2, table.numel(), 8, 64)
    yield "decode_attention", (random(len(rows), 32, 64), *cache, table, rows, 0 * rows + 512, Options(0.125))


def main(args: Args) -> None:
    check_ranges(vars(args), positive="tokens", non_negative="")
    device = distributed.device()
    modules = list(dict.fromkeys((twins, kernels.fastest(device, torch.bfloat16))))
    print(f"{'ms on ' + device.type:20}" + "".join(f"{module.NAME:>10}" for module in modules))
    for name, arguments in calls(args.tokens, device):
        timers = [
            Timer("f(*a)", globals={"f": getattr(module, name), "a": arguments}, num_threads=torch.get_num_threads())
            for module in modules
            if hasattr(module, name)
        ]
        print(f"{name:20}" + "".join(f"{timer.timeit(5).median * 1e3:10.3f}" for timer in timers))


if __name__ == "__main__":
    with errors_exit_with_2():
        main(parse(Args, description=__doc__))
