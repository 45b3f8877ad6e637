"""A document as HTML. The template is a string because Flower's app bundle drops .html files.

Names stay text in the page, so they are never cut short and use the reader's own fonts.
"""

from base64 import b64encode
from functools import cache
from typing import Any

from jinja2 import Environment, Template

from lipfed_flwr.reporting.document import Document

# From pale (served badly) to dark blue (served well): one hue, so it suits any colour vision.
HEAT_COLOURS = ((255, 250, 235), (8, 62, 128))
DARK_FROM = 0.62

_STYLE = """<style>
.lipfed{font:15px/1.5 system-ui,sans-serif;color:#1a1a1a;background:#fff;max-width:1040px;
  margin:auto;padding:8px 20px 24px;overflow-wrap:anywhere}
.lipfed h1{font-size:26px;margin:16px 0 0}.lipfed h2{font-size:19px;margin:28px 0 8px}
.lipfed .answer{border-left:4px solid #0072b2;background:#f2f7fb;padding:1px 16px;margin:16px 0}
.lipfed .warning{border-left:4px solid #d55e00;background:#fdf3ea;padding:10px 16px}
.lipfed .note{color:#555;font-size:13px;margin:6px 0 16px}
.lipfed pre{background:#f4f4f4;padding:10px 16px;white-space:pre-wrap;font-size:13px;margin:0}
.lipfed details{border-top:1px solid #d8dde2}.lipfed summary{cursor:pointer;padding:8px 0;font-weight:700}
.lipfed img{max-width:100%;zoom:.7}.lipfed .scroll{overflow-x:auto}
.lipfed table{border-collapse:collapse;font-size:14px;font-variant-numeric:tabular-nums;
  overflow-wrap:normal;color:#1a1a1a}
.lipfed th,.lipfed td{padding:3px 9px;text-align:right;border-bottom:1px solid #e3e6e9}
.lipfed th{vertical-align:top}.lipfed td{white-space:nowrap}
.lipfed .name{text-align:left;white-space:normal;overflow-wrap:break-word;max-width:640px}
.lipfed small{display:block;font-size:11px;line-height:1.2;font-weight:400;white-space:normal}
.lipfed .finding{color:#a84300;font-weight:700}
.lipfed .heat td:not(.name),.lipfed .heat th:not(.name){text-align:center;border:1px solid #fff}
.lipfed .heat td:not(.name){background:#eee;line-height:1.2;min-width:52px}
.lipfed .heat td.finding{outline:3px solid #d55e00;outline-offset:-3px}
.lipfed .forest th,.lipfed .forest td{text-align:left}.lipfed .forest th{max-width:260px}
.lipfed .forest{margin-top:16px}.lipfed .forest .name{min-width:7em}
.lipfed .forest svg{width:120px;height:20px;margin-right:8px;vertical-align:middle;background:#f6f8fa}
.lipfed svg{stroke:#0072b2;fill:#0072b2;overflow:visible}.lipfed td svg{stroke-width:2}
.lipfed td.finding svg,.lipfed svg .finding{stroke:#d55e00;fill:#d55e00}
.lipfed svg text{stroke:none;fill:#555;text-anchor:middle;font-size:8px}
.lipfed svg .dashed,.lipfed svg .ring{stroke:#444;stroke-width:.8;fill:none}
.lipfed svg .dashed{stroke-dasharray:3 2}.lipfed svg .grid{stroke:#ccc;stroke-width:.5;fill:none}
.lipfed polyline{fill:none;stroke-width:1.4}
.lipfed .plots{display:grid;grid-template-columns:repeat(auto-fill,minmax(150px,1fr));gap:12px 6px}
.lipfed .large{grid-template-columns:repeat(3,1fr)}.lipfed .large text{font-size:5px}
.lipfed .large svg{stroke-width:0}.lipfed .large circle{r:1px}.lipfed .large polyline{stroke-width:.7}
.lipfed figure{margin:0}.lipfed figcaption{font-size:13px;text-align:center;padding-left:10%}
@media print{
  .lipfed{font-size:12px;padding:0;print-color-adjust:exact}.lipfed .note{font-size:10px}
  .lipfed table,.lipfed pre,.lipfed figcaption{font-size:10px}.lipfed small{font-size:8px}
  .lipfed th,.lipfed td{padding:1px 4px}.lipfed .forest svg{width:70px;height:14px}
  .lipfed .heat td:not(.name){min-width:0}.lipfed .heat th{overflow-wrap:anywhere}
  .lipfed .plots:not(.large){grid-template-columns:repeat(6,1fr)}.lipfed .scroll{overflow:visible}
  .lipfed tr,.lipfed figure{break-inside:avoid}.lipfed h2,.lipfed summary{break-after:avoid}
  .lipfed details::details-content{content-visibility:visible;display:block}
}
</style>"""

_BODY = """
{% macro cell(tag, c, is_name) -%}
<{{ tag }} class="{{ 'name' if is_name }}{{ ' finding' if c.is_finding }}"
{%- if c.shade is number %} style="{{ heat(c.shade) }}"{% endif %}>
{%- if c.bar %}{% set at, low, high, line = c.bar %}<svg>
{%- if line >= 0 %}<line class="dashed" x1="{{ x(line) }}%" x2="{{ x(line) }}%" y2="100%"/>{% endif %}
{%- if low >= 0 %}<line x1="{{ x(low) }}%" x2="{{ x(high) }}%" y1="50%" y2="50%"/>{% endif %}
{%- if at >= 0 %}<circle cx="{{ x(at) }}%" cy="50%" r="3"/>{% endif %}</svg>{% endif %}
{%- if c.is_best %}<b>{{ c }}</b>{% else %}{{ c }}{% endif %}
{%- if c.note %}<small>{{ c.note }}</small>{% endif %}</{{ tag }}>
{%- endmacro %}

{% macro table(t) %}<div class="scroll"><table class="{{ t.kind }}">
<thead><tr>{% for c in t.header %}{{ cell("th", c, loop.index <= t.name_columns) }}{% endfor %}</tr></thead>
{% for row in t.rows %}<tr>
{%- for c in row %}{{ cell("td", c, loop.index <= t.name_columns) }}{% endfor %}</tr>
{% endfor %}</table></div>{% endmacro %}

{% macro plots(b) %}<div class="plots{{ ' large' if b.is_large }}">{% for p in b.plots %}
<figure><figcaption class="{{ 'finding' if p.name.is_finding }}">{{ p.name }}</figcaption>
<svg viewBox="-24 -5 134 127"><rect class="grid" width="100" height="100"/>
{%- for at, text in p.x.items() %}<text x="{{ x(at) }}" y="109">{{ text }}</text>{% endfor %}
{%- for at, text in p.y.items() %}<path class="grid" d="M0 {{ y(at) }}H100"/>
<text x="-10" y="{{ y(at) }}" dy=".3em">{{ text }}</text>{% endfor %}
<text x="50" y="116">{{ b.x_title }}</text>
<text transform="translate(-19 50) rotate(-90)">{{ b.y_title }}</text>
<polyline class="dashed" points="{{ points(p.dashed) }}"/><polyline points="{{ points(p.line) }}"/>
{%- for dot in p.dots %}<circle class="{{ dot.kind }}" cx="{{ x(dot.x) }}" cy="{{ y(dot.y) }}" r="2"/>
{%- if dot.low >= 0 %}<path d="M{{ x(dot.x) }} {{ y(dot.low) }}V{{ y(dot.high) }}"/>{% endif %}
{%- endfor %}</svg></figure>{% endfor %}</div>{% endmacro %}

{% macro blocks(all) %}{% for b in all if b %}{% if b is string %}<p>{{ b }}</p>{% else %}
{% if b.rows %}{{ table(b) }}{% elif b.plots %}{{ plots(b) }}
{% else %}<img src="data:image/png;base64,{{ base64(b.png).decode() }}" alt="{{ b.caption }}">{% endif %}
{% if b.caption %}<p class="note">{{ b.caption }}</p>{% endif %}{% endif %}{% endfor %}{% endmacro %}

<div class="lipfed"><h1>{{ d.title }}</h1><p class="note">{{ d.subtitle }}</p>
<div class="answer">{{ blocks(d.answer) }}</div>
{{ blocks([d.picture]) }}
{% for warning in d.warnings %}<p class="warning">
{%- if not warning.startswith("Accepted: ") %}<b>Warning.</b> {% endif %}{{ warning }}</p>{% endfor %}
{% if d.step %}<h2>Next step</h2><p>{% for part in d.step.text.split("`") %}
{%- if loop.index is even %}<code>{{ part }}</code>{% else %}{{ part }}{% endif %}{% endfor %}</p>
<pre>{{ d.step.command }}</pre>{% endif %}
{% for title, all in d.sections.items() if any(all) %}<h2>{{ title }}</h2>{{ blocks(all) }}{% endfor %}
{% for title, all in d.details().items() if any(all) %}{% if loop.first %}<h2>Details</h2>{% endif %}
<details><summary>{{ title }}</summary>{{ blocks(all) }}</details>{% endfor %}</div>
"""

_PAGE = """{% if is_whole %}<!doctype html>
<html lang="en"><head><meta charset="utf-8"><title>{{ d.title }}</title>
<meta name="viewport" content="width=device-width,initial-scale=1"><link rel="icon" href="data:,">
</head><body>{% endif %}"""


def as_html(document: Document, is_whole: bool = False) -> str:
    """Return what a notebook shows or, if `is_whole`, a file's content."""
    html = _template().render(d=document, is_whole=is_whole)
    return f"{html}</body></html>\n" if is_whole else html


@cache
def _template() -> Template:
    helpers = {"x": _x, "y": _y, "points": _points, "heat": _heat, "any": any, "base64": b64encode}
    return Environment(autoescape=True).from_string(_PAGE + _STYLE + _BODY, helpers)


def _x(place: float) -> str:
    return f"{100 * place:.1f}"


def _y(place: float) -> str:
    return _x(1 - place)


def _points(line: Any) -> str:
    return " ".join(f"{_x(x)},{_y(y)}" for x, y in zip(*line, strict=True))


def _heat(share: float) -> str:
    channels = (round(low + share * (high - low)) for low, high in zip(*HEAT_COLOURS, strict=True))
    return f"background:#{bytes(channels).hex()};color:{'#fff' if share > DARK_FROM else '#000'}"
