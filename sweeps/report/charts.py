"""A chart of every logged metric, in sections."""

import base64
import io
import math
import re
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sweeps.lib.results import Result

_MAX_POINTS = 1000  # on a curve
_SECTIONS = {  # a metric goes into the first section whose pattern it matches
    "Evaluation": r"eval/.*",
    "Rewards in training": r"train/.*(reward|margin|accuracy|score|flat_groups).*",
    "Training": r"train/.*",
    "Speed and memory": r"perf/.*",
    "Other metrics": r".*",
}
_CONSTANT = "Metrics that never changed"
_AXES = ("step", "train/samples")  # what the charts are drawn against


class Section(NamedTuple):
    title: str
    charts: dict[str, str]  # by metric: an SVG image in base64
    is_folded: bool  # whether the page shows only its title until that is clicked


def sections(settings: list[list[Result]], colours: list[str], first_metric: str) -> list[Section]:
    """The charts of `settings`, each of which has its seeds' runs. `first_metric` leads its section."""
    results = [result for setting in settings for result in setting]
    charts_by_title: dict[str, dict[str, str]] = {title: {} for title in (*_SECTIONS, _CONSTANT)}
    for metric in _logged_metrics(results, first_metric):
        values = {record[metric] for result in results for record in result.records_with(metric)}
        title = next(title for title, pattern in _SECTIONS.items() if re.fullmatch(pattern, metric, re.DOTALL))
        if len(values) == 1 and metric != first_metric:
            title = _CONSTANT
        charts_by_title[title][metric] = _chart(settings, colours, metric)
    return [Section(title, charts, title == _CONSTANT) for title, charts in charts_by_title.items() if charts]


def _logged_metrics(results: list[Result], first_metric: str) -> list[str]:
    """The metrics that have a number somewhere. The ends of an interval are drawn in its metric's chart."""
    names = {first_metric: None}
    for result in results:
        for record in result.metrics:
            names |= dict.fromkeys(record)
    interval_ends = {f"{name}_{end}" for name in names for end in ("low", "high")}
    charted = [name for name in names if name not in interval_ends and name not in _AXES]
    return [name for name in charted if any(result.records_with(name) for result in results)]


def _binned(points: list[tuple[int, float]]) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Each bin's mean x, and its mean, lowest and highest y.

    A bin holds all seeds' points at one x. In a long run, neighbouring steps share a bin too.
    """
    x, y = np.array(sorted(points)).T
    _, starts = np.unique(x, return_index=True)
    starts = starts[:: math.ceil(len(starts) / _MAX_POINTS)]
    sizes = np.diff([*starts, len(x)])
    mean_x = np.add.reduceat(x, starts) / sizes
    mean_y = np.add.reduceat(y, starts) / sizes
    return mean_x, mean_y, np.minimum.reduceat(y, starts), np.maximum.reduceat(y, starts)


def _points(setting: list[Result], metric: str) -> list[tuple[int, float]]:
    return [(result.samples(record), record[metric]) for result in setting for record in result.records_with(metric)]


@matplotlib.rc_context({"svg.fonttype": "none", "font.family": "sans-serif", "font.size": 9})
def _chart(settings: list[list[Result]], colours: list[str], metric: str) -> str:
    figure = Figure(figsize=(4.2, 2.7))
    axes = figure.add_axes((0.15, 0.16, 0.81, 0.72))
    for setting, colour in zip(settings, colours, strict=True):
        if not (points := _points(setting, metric)):
            continue
        x, mean, low, high = _binned(points)
        axes.plot(x, mean, color=colour, linewidth=1.5, marker="o" if len(x) < 12 else None, markersize=3)
        axes.fill_between(x, low, high, color=colour, alpha=0.18, linewidth=0)
        lows, highs = _points(setting, f"{metric}_low"), _points(setting, f"{metric}_high")
        if len(setting) == 1 and lows and len(lows) == len(highs):
            interval_x, interval_low, *_ = _binned(lows)
            axes.vlines(interval_x, interval_low, _binned(highs)[1], color=colour, alpha=0.4, linewidth=1)
    axes.set_title(metric, parse_math=False, fontsize=11, y=1.04)
    axes.set_xlabel("samples")
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.yaxis.set_major_locator(MaxNLocator(4))
    axes.ticklabel_format(axis="y", scilimits=(-3, 5))
    axes.spines[["top", "right"]].set_visible(False)
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return base64.b64encode(image.getvalue()).decode()
