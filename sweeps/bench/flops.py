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
    """The best FLOP/s of a large square matmul, in the precision that our matmuls really use."""
    device = distributed.device()
    dtype = torch.float32 if widening.helps(device, dtype) else dtype
    size = 8192 if device.type == "cuda" else 1536
    best = 0.0
    matrix = torch.randn(size, size, device=device).to(dtype)
    for _ in range(12):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()  # reading a value waits for the device
        best = max(best, 2 * size**3 / (time.perf_counter() - began))
    return best


def useful_flops(model: Model, lengths: list[list[float]], with_head: bool) -> float:
    """The FLOPs of a forward and a backward pass over rows of these lengths, with each prompt computed once.

    Padding, recomputation, the reference model and sampling do not count.
    """
    total = 0.0
    for prompt, *responses in lengths:
        attended_pairs = prompt**2 / 2 + sum(length * (prompt + length / 2) for length in responses)
        head_tokens = sum(responses) if with_head else 0
        total += model.arithmetic.flops_of(prompt + sum(responses), head_tokens, attended_pairs)
    return total
