"""A convergence verdict in words, as a bar in the terminal, and as an image."""

import math
from pathlib import Path

from common.messages import Stop, say
from sweeps.converge.crossings import Entry, Reference
from sweeps.converge.verdict import Verdict


def describe(verdict: Verdict, tolerated: float) -> str:
    headline = {"pass": "PASS", "regression": "REGRESSION", "unclear": "CANNOT TELL"}[verdict.outcome]
    if verdict.ratio is None:
        return f"  {headline}. {verdict.reason}"
    low, estimate, high = verdict.ratio
    reach = max(2 * tolerated, 1 / low, high)

    def column(ratio: float) -> int:
        return round(30 + 30 * math.log(ratio) / math.log(reach))

    bar = " " * column(low) + "=" * (column(high) - column(low) + 1) + ">" * verdict.at_least
    axis = "-" * column(1) + "|" + "-" * (column(tolerated) - column(1) - 1) + "!"
    interval = f"95% interval: {low:.2f} {'or more' if verdict.at_least else f'to {high:.2f}'}"
    return (
        f"  {headline}. These runs need {'at least ' * verdict.at_least}{estimate:.2f} times the reference's samples "
        f"({interval}). {verdict.reason}\n"
        f"           {bar[: column(estimate)]}o{bar[column(estimate) + 1 :]}\n"
        f"    faster {axis.ljust(61, '-')} slower    (| is 1x, ! is {tolerated:g}x)"
    )


def plot(
    path: Path, reference: Reference, checked: dict[int, list[Entry]], verdicts: dict[int, Verdict], tolerated: float
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    curves, ratios = figure.subplots(1, 2, width_ratios=(2, 1))
    for label, colour, entries in (
        ("reference", "grey", reference["runs"]),
        ("checked", "C0", sum(checked.values(), [])),
    ):
        for index, entry in enumerate(entry for entry in entries if entry["values"]):
            curves.plot(
                entry["evaluated_at"], entry["values"], ".-", color=colour, alpha=0.7, label=None if index else label
            )
    curves.axhline(reference["target"], color="black", linestyle=":", label="target")
    curves.set_xlabel("samples")
    curves.set_ylabel(reference["metric"], parse_math=False)
    curves.legend(frameon=False)
    for batch, verdict in verdicts.items():
        if verdict.ratio:
            low, estimate, high = verdict.ratio
            ratios.errorbar(
                [f"batch {batch}\n{verdict.outcome}"],
                [estimate],
                [[estimate - low], [high - estimate]],
                fmt="o",
                capsize=4,
                lolims=verdict.at_least,
            )
    ratios.axhline(1, color="grey")
    ratios.axhline(tolerated, color="C3", linestyle=":")
    ratios.set_ylabel("samples / reference's samples")
    try:
        figure.savefig(path)
    except ValueError as error:
        raise Stop(f"--plot {path}: {error}") from None
    say(f"Wrote {path}")
