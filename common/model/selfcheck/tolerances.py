"""How far a probe's result is from that of the plain forward, and how much of that distance rounding excuses.

Differences and their limits are vectors. The first entry is for the outputs (a mean, in nats), and each later one for
the gradient of one kind of parameter (relative). Each kind has a limit of its own, so that the noise in one cannot
excuse an error in another.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from common import distributed
from common.model.model import Model, Route
from common.model.selfcheck.probe import PLAIN_ROUTE, ProbeResult, run_probe


class _Limits(NamedTuple):
    outputs: float
    gradients: float

    def as_vector(self, plain: ProbeResult) -> Tensor:
        kinds = max(1, len(plain.gradients))  # `differences_between` gives a frozen model one entry, of 0
        return torch.tensor([self.outputs] + [self.gradients] * kinds, dtype=torch.float64)


_ALWAYS_ALLOWED = {torch.float32: _Limits(2e-4, 2e-3), torch.bfloat16: _Limits(0.06, 0.12)}
_TOO_NOISY = _Limits(0.3, 0.5)  # no limit widens past these, since that much noise could hide a real error
_NOISE_FACTOR = 4  # a route may differ by this many times the noise that jittered embeddings cause
_JITTER_SEEDS = range(6, 0, -1)  # one probe with jittered embeddings for each seed
_FLOOR_SHARE = 0.05  # of the median gradient's size: added to each size that an error is divided by


class Tolerances:
    """Limits that start tight, and widen as far as the model's measured rounding noise justifies."""

    def __init__(self, model: Model, plain: ProbeResult) -> None:
        self._limits = _ALWAYS_ALLOWED[model.dtype].as_vector(plain)
        self._ceiling = _TOO_NOISY.as_vector(plain)
        self._wider_limits = _limits_from_noise(model, plain)  # a generator, so no probe runs until it is needed

    def allow(self, differences: Tensor) -> bool:
        """Whether rounding explains the differences. This may run more probes, so every rank must call it."""
        while not (differences <= self._limits).all():  # a NaN is within no limit
            wider = next(self._wider_limits, None)
            if wider is None:
                return False
            self._limits = self._limits.maximum(wider.nan_to_num(nan=0, posinf=0)).minimum(self._ceiling)
        return True


def _limits_from_noise(model: Model, plain: ProbeResult) -> Iterator[Tensor]:
    """Yield limits, as multiples of differences that rounding alone causes.

    Each costs a probe, which runs only when it is asked for. Some models magnify rounding errors, and in a router they
    can flip the choice of an expert.
    """
    # Every flash kernel's backward pass reads its own rounded output, and large keys carry that error into the queries'
    # gradient. torch's SDPA shows how large the effect is, provided that its outputs agree with the plain forward's.
    with_sdpa = differences_between(run_probe(model, Route()), plain)  # the plain route, but with SDPA if it can
    if with_sdpa[0] <= _ALWAYS_ALLOWED[model.dtype].outputs:  # entry 0 is the difference in the outputs
        yield 2 * with_sdpa  # a route may differ from the plain forward by twice as much as SDPA does
    for jitter_seed in _JITTER_SEEDS:  # the plain forward, with its input moved by one bit
        yield _NOISE_FACTOR * differences_between(run_probe(model, PLAIN_ROUTE, jitter_seed), plain)


def differences_between(result: ProbeResult, plain: ProbeResult) -> Tensor:
    """The vector of differences, which is the same on every rank. Every rank must call this."""
    # Each row is (error, size, count). It is summed over ranks, and then its error and size are divided by its count.
    #   The outputs' row, first:   (mean absolute error, unused, 1), which gives the mean over ranks.
    #   Each kind of gradient's:   (sum of squared errors, sum of the plain gradient's squares, number of elements).
    rows = [((result.values - plain.values).abs().mean().item(), 0.0, 1.0)]
    for kind, expected in plain.gradients.items():
        squared_error = (result.gradients[kind] - expected).square().sum().item()
        rows.append((squared_error, expected.square().sum().item(), len(expected)))
    totals = distributed.sum_over_ranks(torch.tensor(rows, dtype=torch.float64))
    means = totals[:, :2] / totals[:, 2:]

    in_outputs = means[:1, 0]
    if not plain.gradients:
        return torch.cat([in_outputs, totals.new_zeros(1)])
    rms_error, rms_size = means[1:].sqrt().T
    # Some gradients are zero but for rounding. A floor under the size keeps their relative errors from being huge.
    floor = _FLOOR_SHARE * rms_size[rms_size > 0].median() if rms_size.any() else 1e-30
    return torch.cat([in_outputs, rms_error / (rms_size + floor)])
