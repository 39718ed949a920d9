"""A convergence verdict in words, as a bar in the terminal, and as an image."""

import math
from pathlib import Path
from typing import Any

from common.messages import Stop, say
from sweeps.converge.crossings import Entry, Reference
from sweeps.converge.verdict import Verdict


def describe(verdict: Verdict, tolerated: float) -> str:
    headline = {"pass": "PASS", "regression": "REGRESSION", "unclear": "CANNOT TELL"}[verdict.outcome]
    if verdict.ratio is None:
        return f"  {headline}. {verdict.reason}"
    low, estimate, high = verdict.ratio
    if verdict.at_least:
        factor, interval = f"at least {estimate:.2f}", f"{low:.2f} or more"
    else:
        factor, interval = f"{estimate:.2f}", f"{low:.2f} to {high:.2f}"
    return (
        f"  {headline}. These runs need {factor} times the reference's samples (95% interval: {interval}). "
        f"{verdict.reason}\n{_interval_bar(verdict.ratio, verdict.at_least, tolerated)}"
    )


def _interval_bar(ratio: tuple[float, float, float], at_least: bool, tolerated: float) -> str:
    """Two lines of text that draw the ratio's interval above a logarithmic axis, with 1x in its middle."""
    low, estimate, high = ratio
    axis_end = max(2 * tolerated, 1 / low, high)

    def column(value: float) -> int:
        return round(30 + 30 * math.log(value) / math.log(axis_end))

    bar = " " * column(low) + "=" * (column(high) - column(low) + 1)
    if at_least:
        bar += ">"
    bar = bar[: column(estimate)] + "o" + bar[column(estimate) + 1 :]
    axis = "-" * column(1) + "|" + "-" * (column(tolerated) - column(1) - 1) + "!"
    return f"           {bar}\n    faster {axis.ljust(61, '-')} slower    (| is 1x, ! is {tolerated:g}x)"


def plot(
    path: Path, reference: Reference, checked: dict[int, list[Entry]], verdicts: dict[int, Verdict], tolerated: float
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(2, 1))
    _plot_curves(left, reference, [entry for entries in checked.values() for entry in entries])
    _plot_ratios(right, verdicts, tolerated)
    try:
        figure.savefig(path)
    except ValueError as error:
        raise Stop(f"--plot {path}: {error}") from None
    say(f"Wrote {path}")


def _plot_curves(axes: Any, reference: Reference, checked: list[Entry]) -> None:
    for side, colour, entries in (("reference", "grey", reference["runs"]), ("checked", "C0", checked)):
        with_curves = [entry for entry in entries if entry["values"]]
        for index, entry in enumerate(with_curves):
            label = side if index == 0 else None
            axes.plot(entry["evaluated_at"], entry["values"], ".-", color=colour, alpha=0.7, label=label)
    axes.axhline(reference["target"], color="black", linestyle=":", label="target")
    axes.set_xlabel("samples")
    axes.set_ylabel(reference["metric"], parse_math=False)
    axes.legend(frameon=False)


def _plot_ratios(axes: Any, verdicts: dict[int, Verdict], tolerated: float) -> None:
    for batch, verdict in verdicts.items():
        if verdict.ratio:
            low, estimate, high = verdict.ratio
            label = f"batch {batch}\n{verdict.outcome}"
            errors = [[estimate - low], [high - estimate]]
            axes.errorbar([label], [estimate], errors, fmt="o", capsize=4, lolims=verdict.at_least)
    axes.axhline(1, color="grey")
    axes.axhline(tolerated, color="C3", linestyle=":")
    axes.set_ylabel("samples / reference's samples")
