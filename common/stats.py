"""The results of a batch, and evaluation figures with their uncertainty."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from common import distributed
from common.records.intervals import wilson_interval


def wins(first: Tensor, second: Tensor) -> Tensor:
    """1 where `first` is larger, 0 where it is smaller, and a half for a tie."""
    return (torch.sign(first - second) + 1) / 2


def proportion(name: str, outcomes: Tensor) -> dict[str, float]:
    """The mean of per-row outcomes in [0, 1], with Wilson's 95% interval as NAME_low and NAME_high."""
    count = outcomes.numel()
    if not count:
        return {}
    mean = outcomes.double().mean().item()
    low, high = wilson_interval(mean, count)
    return {name: mean, f"{name}_low": low, f"{name}_high": high}


def mean_with_interval(name: str, values: Tensor) -> dict[str, float]:
    """The mean of per-row values, with Student's 95% interval when there are two or more."""
    from scipy.special import stdtrit

    count = values.numel()
    if not count:
        return {}
    mean = values.double().mean().item()
    if count == 1:
        return {name: mean}
    t_quantile = float(stdtrit(count - 1, 0.975))  # leaves 2.5% in each tail
    radius = t_quantile * values.double().std().item() / math.sqrt(count)
    return {name: mean, f"{name}_low": mean - radius, f"{name}_high": mean + radius}


def correlation(x: Tensor, y: Tensor) -> float:
    """Pearson's r; 0 if either side is constant."""
    variables = torch.stack([x.double().flatten(), y.double().flatten()])
    return torch.corrcoef(variables)[0, 1].nan_to_num(0).item()


def pass_at_k(passed: Tensor, k: int) -> Tensor:
    """For each row of (prompts, samples), the chance that k of its samples hold a pass (arXiv:2107.03374, eq. 1).

    A sample that was not scored is NaN, and is left out. A row with fewer than k scored samples gives NaN.
    """
    scored_counts = passed.isfinite().sum(1).tolist()
    pass_counts = (passed == 1).sum(1).tolist()
    chances = [chance_of_a_pass(scored, passes, k) for scored, passes in zip(scored_counts, pass_counts, strict=True)]
    return torch.tensor(chances, dtype=torch.float64)


def chance_of_a_pass(scored: int, passes: int, k: int) -> float:
    """1 less the chance that k of the `scored` samples are all failures, or NaN if there are fewer than k."""
    return 1 - math.comb(scored - passes, k) / math.comb(scored, k) if scored >= k else math.nan


def of_all_tokens(values_by_pack: Iterable[Tensor]) -> Tensor:
    """The values at all of a batch's tokens, sorted and on the CPU, so that neither packs nor ranks show in them.

    Each rank passes `values[pack.mask]` for each of its packs, and every rank gets the whole.
    """
    parts = [values.detach().float().cpu() for values in values_by_pack]
    on_this_rank = torch.cat(parts) if parts else torch.zeros(0)
    return torch.cat(distributed.gather(on_this_rank)).sort().values


def as_token_sum(values: Tensor) -> Tensor:
    """Tag `values` so that `Results.means` divides them by tokens, not rows. Derived tensors lack the tag."""
    values.is_token_sum = True  # type: ignore[attr-defined]
    return values


class Results(dict[str, Tensor]):
    """Named columns, with one value for each of `count` rows, pairs or responses. Each rank fills in its share."""

    def __init__(self, count: int, **columns: Tensor) -> None:
        super().__init__(columns)
        self.count = count
        self._token_sums: set[str] = set()

    def add(self, index: Tensor, **columns: Tensor) -> None:
        """Add each column's values to its rows at `index`. Call it for every pack, also for one that is empty."""
        for name, values in columns.items():
            if name not in self:
                self[name] = torch.zeros(self.count, device=values.device)
            if getattr(values, "is_token_sum", False):
                self._token_sums.add(name)
            self[name].index_add_(0, index, values.detach().float())

    def means(self) -> dict[str, float]:
        """Each column's mean: per token if tagged by `as_token_sum` (as `pack.sum` does), and otherwise per row."""
        tokens = self["tokens"].double().sum().item()
        if not tokens:
            return {}
        means = {}
        for name, values in self.items():
            if name != "tokens":
                denominator = tokens if name in self._token_sums else self.count
                means[name] = values.double().sum().item() / denominator
        return means

    def sum_over_ranks(self) -> "Results":
        """All ranks' values, on the CPU. Every rank must call this."""
        if not self:
            return self._with_values(self.count, {})
        summed = distributed.sum_over_ranks(torch.stack(list(self.values())))
        return self._with_values(self.count, dict(zip(self, summed, strict=True)))

    def of_rows(self, rows: slice) -> "Results":
        count = len(range(self.count)[rows])
        return self._with_values(count, {name: values[rows] for name, values in self.items()})

    @staticmethod
    def joined(parts: list["Results"]) -> "Results":
        """The rows of all `parts`, in order."""
        columns = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        return parts[0]._with_values(sum(part.count for part in parts), columns)

    def _with_values(self, count: int, columns: dict[str, Tensor]) -> "Results":
        """New results with these `columns`, which remember the columns that are sums over tokens."""
        results = Results(count, **columns)
        results._token_sums = set(self._token_sums)
        return results

    def __missing__(self, name: str) -> Tensor:
        """With no rows, no pack has run to create the columns, so every column reads as empty."""
        if self.count:
            raise KeyError(name)
        return torch.zeros(0)
