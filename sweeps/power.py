"""Simulate the convergence check with 6 reference and 3 checked runs, and print how often it gives each verdict.

python -m sweeps.power
"""

import math
import random
from collections import Counter

from sweeps.converge.verdict import Crossing, judge


def simulate(
    slowdown: float, spread: float, interval: float, checked_interval: float | None = None, trials: int = 2000
) -> dict[str, float]:
    """The share of each verdict, if the samples that a run needs to reach the target are log-normal.

    `interval` is the gap between evaluations, as a share of the median of those samples.
    """
    generator = random.Random(0)
    outcomes = Counter[str]()

    def run(median: float, gap: float) -> Crossing:
        evaluations = math.ceil(median * generator.lognormvariate(0, spread) / gap)
        return Crossing((evaluations - 1) * gap, evaluations * gap)

    for _ in range(trials):
        median = generator.uniform(0.8, 1.25)  # so that the median lies anywhere between two evaluations
        reference = [run(median, interval) for _ in range(6)]
        checked = [run(median * slowdown, checked_interval or interval) for _ in range(3)]
        outcomes[judge([(1.0, reference)], checked).outcome] += 1
    return {outcome: outcomes[outcome] / trials for outcome in ("regression", "pass", "unclear")}


def table() -> str:
    lines = ["| Spread | Evaluation gap | No change | 1.25x | 1.5x | 2x | 3x |", "|---|---|---|---|---|---|---|"]
    for spread in (0.05, 0.15, 0.3):
        for interval in (0.05, 0.25, 0.5, 1.0):
            rates = [simulate(slowdown, spread, interval) for slowdown in (1, 1.25, 1.5, 2, 3)]
            cells = [f"{rate['regression']:.1%} / {rate['pass']:.0%}" for rate in rates]
            lines.append(f"| {spread:.0%} | {interval:.0%} | {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(f"Each cell: regression / pass. The rest cannot tell.\n\n{table()}")
