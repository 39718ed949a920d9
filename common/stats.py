"""Evaluation figures with their uncertainty."""

import math

import torch
from torch import Tensor

_Z = 1.959964  # 95% of a normal distribution lies within this many deviations


def wins(first: Tensor, second: Tensor) -> Tensor:
    """1 where `first` is larger, 0 where it is smaller, and a half for a tie."""
    return (torch.sign(first - second) + 1) / 2


def proportion(name: str, outcomes: Tensor) -> dict[str, float]:
    """The mean of per-row outcomes in [0, 1], with Wilson's 95% interval as NAME_low and NAME_high."""
    count, mean = outcomes.numel(), outcomes.double().mean().item()
    shrink = 1 + _Z**2 / count
    centre = (mean + _Z**2 / (2 * count)) / shrink
    radius = _Z * math.sqrt(mean * (1 - mean) / count + (_Z / (2 * count)) ** 2) / shrink
    return {name: mean, f"{name}_low": max(0.0, centre - radius), f"{name}_high": min(1.0, centre + radius)}


def mean_with_interval(name: str, values: Tensor) -> dict[str, float]:
    """The mean of per-row values, with Student's 95% interval when there are two or more."""
    from scipy.special import stdtrit

    count, mean = values.numel(), values.double().mean().item()
    if count < 2:
        return {name: mean} if count else {}
    radius = float(stdtrit(count - 1, 0.975)) * values.double().std().item() / math.sqrt(count)
    return {name: mean, f"{name}_low": mean - radius, f"{name}_high": mean + radius}


def correlation(x: Tensor, y: Tensor) -> float:
    """Pearson's r; 0 if either side is constant."""
    return torch.corrcoef(torch.stack([x.double().flatten(), y.double().flatten()]))[0, 1].nan_to_num(0).item()


def pass_at_k(passed: Tensor, k: int) -> Tensor:
    """For each row of (prompts, samples), the chance that k of its samples hold a pass (arXiv:2107.03374, eq. 1)."""
    samples = passed.shape[1]
    misses = [math.comb(samples - count, k) / math.comb(samples, k) for count in passed.sum(1).tolist()]
    return 1 - torch.tensor(misses, dtype=torch.float64)
