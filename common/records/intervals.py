"""The interval of a proportion. It needs no torch, so that a report gives the same interval as a run."""

import math

_Z = 1.959964  # 95% of a normal distribution lies within this many deviations


def wilson_interval(mean: float, count: int) -> tuple[float, float]:
    """The 95% interval for the mean of `count` outcomes in [0, 1]."""
    shrink = 1 + _Z**2 / count
    centre = (mean + _Z**2 / (2 * count)) / shrink
    radius = _Z * math.sqrt(mean * (1 - mean) / count + (_Z / (2 * count)) ** 2) / shrink
    return max(0.0, centre - radius), min(1.0, centre + radius)
