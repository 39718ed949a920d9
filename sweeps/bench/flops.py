"""The arithmetic that a step needs, and the most that this device does."""

import platform
import time

import torch

from common import distributed
from common.kernels.cpu import widening
from common.model import Model


def hardware() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    return f"{torch.get_num_threads()} {platform.machine()} cores"


def matmul_peak(dtype: torch.dtype) -> float:
    """The best FLOP/s of a large square matmul, in the type that ours run in."""
    device = distributed.device()
    dtype = torch.float32 if widening.helps(device, dtype) else dtype
    size, best = 8192 if device.type == "cuda" else 1536, 0.0
    matrix = torch.randn(size, size, device=device).to(dtype)
    for _ in range(12):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        best = max(best, 2 * size**3 / (time.perf_counter() - began))
    return best


def useful_flops(model: Model, lengths: list[list[float]], with_head: bool) -> float:
    """Forward and backward, each prompt once. No padding, recomputation, reference or sampling."""
    total = 0.0
    for prompt, *responses in lengths:
        pairs = prompt**2 / 2 + sum(length * (prompt + length / 2) for length in responses)
        total += model.arithmetic.flops_of(prompt + sum(responses), sum(responses) * with_head, pairs)
    return total
