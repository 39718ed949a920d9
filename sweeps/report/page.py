"""The report as one HTML page with no script and no outside file. Everything from a run is escaped as text."""

import base64
import io
import math
from typing import Any

import jinja2
import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sweeps.lib.results import Result
from sweeps.report import samples

_MAX_DRAWN_SETTINGS = 10
_MAX_POINTS = 1000  # on a curve
_CHARTS = ("eval/loss", "train/loss", "train/reward", "train/grad_norm", "train/length", "train/entropy", "train/lr")
_CHARTS_UNLESS_CONSTANT = ("train/turns", "train/tool_errors")
_TEMPLATE = jinja2.Environment(autoescape=True).from_string("""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>plaintune report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330; max-width: 1140px; margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.5em; } h2 { font-size: 1.15em; margin-top: 1.6em; }
table { border-collapse: collapse; display: block; overflow-x: auto; }
th, td { text-align: left; vertical-align: top; padding: .3em 1.6em .3em 0; border-bottom: 1px solid #dde1e8; }
.note { background: #f2f5fa; border-left: 4px solid #4a6fa5; padding: .6em 1em; }
.key { display: inline-block; width: .8em; height: .8em; border-radius: 50%; margin-right: .5em; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(330px, 1fr)); gap: .5em; }
.charts img { width: 100%; }
.text { white-space: pre-wrap; overflow-wrap: anywhere; font: 13px ui-monospace, monospace; }
.texts { display: table; width: 100%; } .texts td { min-width: 4em; } .before-after { table-layout: fixed; }
.turn + .turn { border-top: 1px dotted #b8c0cc; margin-top: .3em; padding-top: .3em; }
</style></head><body>
<h1>{{ runs }} runs, {{ "ranked" if is_ranked else "not comparable" }} by {{ metric }}</h1>
{% for note in notes %}<p class="note">{{ note }}</p>{% endfor %}
<table id="ranking"><tr>{% for name in table[0] %}<th>{{ name }}</th>{% endfor %}</tr>
{% for row in table[1:] %}{% set colour = colours[loop.index0] if loop.index0 < colours|length else "transparent" %}
<tr>{% for cell in row %}
<td>{% if loop.first %}<span class="key" style="background: {{ colour }}"></span>{% endif %}{{ cell }}</td>
{% endfor %}</tr>{% endfor %}</table>
<h2>Curves</h2>
<p>A line is the mean over seeds, and its band spans the lowest to the highest seed.
In a long run, both also cover neighbouring steps.
{% if table|length - 1 > colours|length %}Only the first {{ colours|length }} settings are drawn.{% endif %}</p>
<div class="charts">{% for name, image in charts.items() %}
<img alt="{{ name }}" src="data:image/svg+xml;base64,{{ image }}">{% endfor %}</div>
{% for kind, title, header, rows in texts if rows %}<h2>{{ title }}</h2>
<table class="{{ kind }} texts"><tr>{% for name in header %}<th>{{ name }}</th>{% endfor %}</tr>
{% for row in rows %}<tr>{% for cell in row %}<td class="text">
{%- for text in cell %}<div class="turn">{{ text }}</div>{% endfor %}</td>{% endfor %}</tr>
{% endfor %}</table>{% endfor %}
<h2>Flags that all runs share</h2>
<p class="text">{% for name, value in shared.items() %}{{ name }}={{ value }}  {% endfor %}</p>
</body></html>
""")


def render(
    settings: list[list[Result]],
    table: list[list[str]],
    notes: list[str],
    metric: str,
    texts: list[samples.Table],
    is_ranked: bool,
) -> str:
    """The page's HTML. `settings` are in rank order, each with its seeds' runs. `table` has a header and their rows."""
    results = [result for setting in settings for result in setting]
    drawn = settings[:_MAX_DRAWN_SETTINGS]
    colours = [to_hex(colormaps["tab10"](index)) for index in range(len(drawn))]
    charts = {name: _chart(drawn, colours, name) for name in _charted_metrics(results, metric)}
    run_texts = [text for setting in drawn for text in samples.of_run(setting[0])]
    return _TEMPLATE.render(
        runs=len(results),
        metric=metric,
        is_ranked=is_ranked,
        notes=notes,
        table=table,
        colours=colours,
        charts=charts,
        texts=texts + run_texts,
        shared=_shared_flags(results),
    )


def _charted_metrics(results: list[Result], metric: str) -> list[str]:
    names = []
    for name in dict.fromkeys((metric, *_CHARTS)):
        if any(result.records_with(name) for result in results):
            names.append(name)
    for name in _CHARTS_UNLESS_CONSTANT:
        values = {record[name] for result in results for record in result.records_with(name)}
        if len(values) > 1:
            names.append(name)
    return names


def _shared_flags(results: list[Result]) -> dict[str, Any]:
    flags = results[0].flags
    return {name: value for name, value in flags.items() if all(result.flags.get(name) == value for result in results)}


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


def _chart(settings: list[list[Result]], colours: list[str], metric: str) -> str:
    """The curves of one metric, as an SVG image in base64."""
    figure = Figure(figsize=(4.2, 2.9), layout="constrained")
    axes = figure.subplots()
    for setting, colour in zip(settings, colours, strict=True):
        points = []
        for result in setting:
            points += [(result.samples(record), record[metric]) for record in result.records_with(metric)]
        if not points:
            continue
        x, mean, low, high = _binned(points)
        axes.plot(x, mean, color=colour, linewidth=1.5, marker="o" if len(x) < 12 else None, markersize=3)
        axes.fill_between(x, low, high, color=colour, alpha=0.18, linewidth=0)
    axes.set_title(metric, parse_math=False, fontsize=11)
    axes.set_xlabel("samples")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return base64.b64encode(image.getvalue()).decode()
