"""The report as one HTML page with no script and no outside file. Everything from a run is escaped as text."""

from typing import Any, NamedTuple

import jinja2
from matplotlib import colormaps
from matplotlib.colors import to_hex

from sweeps.lib.results import Result
from sweeps.report import charts, samples

_MAX_DRAWN_SETTINGS = 10
_TEMPLATE = jinja2.Environment(autoescape=True).from_string("""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>plaintune report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330; max-width: 1140px; margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.5em; } h2 { font-size: 1.15em; margin-top: 1.6em; }
table { border-collapse: collapse; display: block; overflow-x: auto; }
th, td { text-align: left; vertical-align: top; padding: .3em 1.6em .3em 0; border-bottom: 1px solid #dde1e8; }
summary { font-size: 1em; font-weight: 600; color: #4a5568; margin: 1.2em 0 .4em; } summary { cursor: pointer; }
td { font-variant-numeric: tabular-nums; } #scores { margin-top: 1em; }
.note { color: #4a5568; }
.verdict { background: #f2f5fa; border-left: 4px solid #4a6fa5; padding: .6em 1em; }
.key { display: inline-block; width: .8em; height: .8em; border-radius: 50%; margin-right: .5em; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(330px, 1fr)); gap: .5em; }
.charts img { width: 100%; }
.text { white-space: pre-wrap; overflow-wrap: anywhere; font: 13px ui-monospace, monospace; }
.sample { display: block; max-width: 100%; margin: .3em 0; border: 1px solid #dde1e8; }
.texts { display: table; width: 100%; } .texts td { min-width: 4em; } .before-after { table-layout: fixed; }
.turn + .turn { border-top: 1px dotted #b8c0cc; margin-top: .3em; padding-top: .3em; }
</style></head><body>
<h1>{{ findings.title }}</h1>
<p class="verdict">{{ findings.verdict }}</p>
{% for note in findings.notes %}<p class="note">{{ note }}</p>{% endfor %}
{% for id, table in (("ranking", findings.ranking), ("scores", findings.scores)) if table %}
<table id="{{ id }}"><tr>{% for name in table[0] %}<th>{{ name }}</th>{% endfor %}</tr>
{% for row in table[1:] %}{% set colour = colours[loop.index0] if loop.index0 < colours|length else "transparent" %}
<tr>{% for cell in row %}
<td>{% if loop.first and id == "ranking" %}<span class="key" style="background: {{ colour }}"></span>{% endif %}
{{- cell }}</td>{% endfor %}</tr>{% endfor %}</table>{% endfor %}
{% if sections %}<h2>Curves</h2>
<p class="note">A line is the mean over seeds, and its band spans the lowest to the highest seed.
In a long run, both also cover neighbouring steps. Where there is one seed, bars are 95% intervals over the rows.
{% if findings.ranking|length - 1 > colours|length %}Only the first {{ colours|length }} settings are drawn.{% endif %}
</p>{% endif %}
{% for title, images, is_folded in sections %}
<details{% if not is_folded %} open{% endif %}><summary>{{ title }}</summary><div class="charts">
{% for name, image in images.items() %}<img alt="{{ name }}" src="data:image/svg+xml;base64,{{ image }}">{% endfor %}
</div></details>{% endfor %}
{% for table in texts if table.rows %}<h2>{{ table.title }}</h2>
<table class="{{ table.kind }} texts"><tr>{% for name in table.header %}<th>{{ name }}</th>{% endfor %}</tr>
{% for row in table.rows %}<tr>{% for cell in row %}<td class="text">
{%- for text in cell %}<div class="turn">{% for words, thumbnail in table.pieces(text) %}{{ words }}
{%- if thumbnail %}<img class="sample" alt="an image" src="data:image/jpeg;base64,{{ thumbnail }}">{% endif %}
{%- endfor %}</div>{% endfor %}</td>{% endfor %}</tr>
{% endfor %}</table>{% endfor %}
{% if shared %}<h2>Flags that all runs share</h2>
<p class="text">{% for name, value in shared.items() %}{{ name }}={{ value }}  {% endfor %}</p>{% endif %}
</body></html>
""")


class Findings(NamedTuple):
    """What both the terminal and the top of the page show. Each table has a header, or is empty."""

    title: str
    verdict: str
    notes: list[str]
    ranking: list[list[str]]
    scores: list[list[str]]  # of files of samples


def render(findings: Findings, settings: list[list[Result]], metric: str, texts: list[samples.Table]) -> str:
    """The page's HTML. `settings` are in the order of the ranking, each with its seeds' runs."""
    results = [result for setting in settings for result in setting]
    drawn = settings[:_MAX_DRAWN_SETTINGS]
    colours = [to_hex(colormaps["tab10"](index)) for index in range(len(drawn))]
    return _TEMPLATE.render(
        findings=findings,
        colours=colours,
        sections=charts.sections(drawn, colours, metric),
        texts=texts + [text for setting in drawn for text in samples.of_run(setting[0])],
        shared=_shared_flags(results) if results else {},
    )


def _shared_flags(results: list[Result]) -> dict[str, Any]:
    flags = results[0].flags
    return {name: value for name, value in flags.items() if all(result.flags.get(name) == value for result in results)}
