"""The results of a batch, and evaluation figures with their uncertainty."""

import math

import torch
from torch import Tensor

from common import distributed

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


class Results(dict[str, Tensor]):
    """Named columns, with one value for each of `count` rows, pairs or responses. Each rank fills in its own."""

    def __init__(self, count: int, **columns: Tensor) -> None:
        super().__init__(columns)
        self.count = count

    def add(self, index: Tensor, **columns: Tensor) -> None:
        """Add each column's values to its rows at `index`. Call it for every pack, also for one that is empty."""
        for name, values in columns.items():
            if name not in self:
                self[name] = torch.zeros(self.count, device=values.device)
            self[name].index_add_(0, index, values.detach().float())

    def sum_over_ranks(self) -> "Results":
        """All ranks' values, on the CPU. Every rank must call this."""
        summed = distributed.sum_over_ranks(torch.stack(list(self.values()))) if self else ()
        return Results(self.count, **dict(zip(self, summed, strict=True)))

    def of_rows(self, rows: slice) -> "Results":
        return Results(len(range(self.count)[rows]), **{name: values[rows] for name, values in self.items()})

    @staticmethod
    def joined(parts: list["Results"]) -> "Results":
        columns = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        return Results(sum(part.count for part in parts), **columns)

    def __missing__(self, name: str) -> Tensor:
        if self.count:
            raise KeyError(name)
        return torch.zeros(0)  # no pack ran
