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
    """Forward and backward of a dense model, each prompt once. No padding, recomputation, reference or sampling.

    Of linear attention, only the projections count.
    """
    body = sum(parameter.numel() for block in model.blocks for parameter in block.parameters())
    head = model.output_layer.weight.numel() * with_head
    config, total = model.config, 0.0
    width = config.num_attention_heads * (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    for prompt, *responses in lengths:
        pairs_of_tokens = prompt**2 / 2 + sum(length * (prompt + length / 2) for length in responses)
        total += (
            6 * (body * (prompt + sum(responses)) + head * sum(responses))
            + 12 * (config.num_hidden_layers - len(model.recurrent)) * width * pairs_of_tokens
        )
    return total
