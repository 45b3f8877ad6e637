"""Jinja templates. They are Python strings because Flower's app bundle drops .html files."""

_PARTS = """
{% macro style() %}<style>
.lipfed{font:15px/1.5 system-ui,sans-serif;color:#1a1a1a;background:#fff;max-width:1080px;
  margin:auto;padding:8px 20px 24px;overflow-wrap:anywhere}
.lipfed h1{font-size:26px;margin:16px 0 8px}.lipfed h2{font-size:19px;margin:28px 0 8px}
.lipfed .answer{border-left:4px solid #0072b2;background:#f2f7fb;padding:4px 16px}
.lipfed .warning{border-left:4px solid #d55e00;background:#fdf3ea;padding:10px 16px}
.lipfed .note{color:#555;font-size:13px}
.lipfed .tiles{display:flex;flex-wrap:wrap;gap:10px;margin:16px 0}
.lipfed .tiles div{flex:1 1 130px;border:1px solid #d8dde2;padding:8px 12px;font-size:13px}
.lipfed .tiles b{display:block;font-size:22px}
.lipfed .scroll{overflow-x:auto}
.lipfed table{border-collapse:collapse;font-size:14px;font-variant-numeric:tabular-nums;
  overflow-wrap:normal;color:#1a1a1a}
.lipfed th,.lipfed td{padding:4px 9px;text-align:right;border-bottom:1px solid #e3e6e9}
.lipfed td{white-space:nowrap}.lipfed th:first-child{text-align:left}
.lipfed th.name,.lipfed td.name{text-align:left;white-space:normal}
.lipfed .settings td{text-align:left;white-space:normal;overflow-wrap:anywhere}
.lipfed .heat td,.lipfed .heat thead th{text-align:center;border:1px solid #fff;line-height:1.2}
.lipfed .heat tbody th{position:sticky;left:0;background:#fff}
.lipfed .heat small{display:block;font-size:11px}
.lipfed .heat .worst{outline:3px solid #d55e00;outline-offset:-3px;font-weight:700}
.lipfed .heat .small{background:#eee;color:#555;font-style:italic}
.lipfed img{max-width:100%}.lipfed summary{cursor:pointer;padding:3px 0}
.lipfed h3{font-size:16px;margin:16px 0 2px}.lipfed h3~p{margin:4px 0}
.lipfed pre{background:#f4f4f4;padding:10px 16px;white-space:pre-wrap;font-size:13px;margin:0}
.lipfed svg{display:block;stroke:#0072b2;fill:#0072b2;overflow:visible}
.lipfed svg text{stroke:none;fill:#555;text-anchor:middle;font-size:11px}
.lipfed svg .grid{stroke:#ddd;stroke-width:1}
.lipfed svg .all{stroke:#444;stroke-width:1;stroke-dasharray:3 2;fill:none}
.lipfed svg circle.all{stroke-dasharray:none}
.lipfed .flagged{color:#a84300;font-weight:700}.lipfed .flagged svg{stroke:#d55e00;fill:#d55e00}
.lipfed .forest{width:100%;margin:20px 0;font-size:13px;table-layout:fixed}
.lipfed .forest th,.lipfed .forest td{padding:0 4px;border:0;text-align:left;font-weight:400}
.lipfed .forest th{overflow-wrap:anywhere}.lipfed .forest td.flagged{font-weight:700}
.lipfed .forest thead th{font-weight:700;font-size:15px;vertical-align:top;padding-right:16px}
.lipfed .forest small{display:block;font-size:12px;font-weight:400;color:#555}
.lipfed .forest svg{width:100%;height:20px;stroke-width:2}
.lipfed .forest .pooled th,.lipfed .forest .pooled td{font-weight:700;border-bottom:1px solid #ccc}
.lipfed .forest tbody tr{border-top:1px solid #f0f0f0}
.lipfed .forest tbody .site+.category{border-top:1px solid #ccc}
.lipfed .panels{display:grid;grid-template-columns:repeat(auto-fill,minmax(150px,1fr));gap:12px 6px}
.lipfed figure{margin:0;display:flex;flex-direction:column-reverse;justify-content:flex-start}
.lipfed figcaption{font-size:13px;text-align:center;padding-left:10%;line-height:1.2}
.lipfed figure text{font-size:8px;font-weight:400}.lipfed figure rect{fill:none;stroke:#bbb;stroke-width:.7}
.lipfed polyline{fill:none;stroke-width:1.4}.lipfed figure path{stroke-width:.8}
@media print{
  .lipfed{font-size:12px;padding:0;print-color-adjust:exact}.lipfed .note{font-size:11px}
  .lipfed table,.lipfed .forest,.lipfed pre,.lipfed figcaption{font-size:10px}
  .lipfed .forest svg{height:15px}.lipfed .forest svg text,.lipfed .heat small{font-size:8px}
  .lipfed .panels{grid-template-columns:repeat(6,1fr)}.lipfed .scroll{overflow:visible}
  .lipfed .heat th,.lipfed .heat td{padding:2px 3px;white-space:normal;overflow-wrap:anywhere}
  .lipfed section,.lipfed tr,.lipfed figure,.lipfed .forest{break-inside:avoid}
  .lipfed h2,.lipfed h2+.note{break-after:avoid}
  .lipfed details::details-content{content-visibility:visible;display:block}
  .lipfed .settings{display:block;columns:2}.lipfed .settings th,.lipfed .settings td{padding:0 6px}
}
</style>{% endmacro %}

{% macro answer(verdict, warnings) %}
<div class="answer">{% for line in verdict %}<p>{{ line }}</p>{% endfor %}</div>
{% for warning in warnings %}<p class="warning"><b>Warning.</b> {{ warning }}</p>{% endfor %}
{% endmacro %}

{% macro table(t) %}
<div class="scroll"><table>
<thead><tr>{% for title in t.header -%}
<th{% if loop.index <= t.name_columns %} class="name"{% endif %}>{{ title }}</th>
{%- endfor %}</tr></thead>
<tbody>{% for row in t.rows %}<tr><th>{{ row[0] }}</th>
{%- for cell in row[1:] -%}
<td{% if loop.index < t.name_columns %} class="name"{% endif %}>{{ cell }}</td>
{%- endfor %}</tr>
{% endfor %}</tbody></table></div><p class="note">{{ t.caption }}</p>
{% endmacro %}

{% macro heat_map(heat) %}
<div class="scroll"><table class="heat">
<thead><tr><th>Site</th>{% for g in heat.groups %}<th>{{ g }}</th>{% endfor %}</tr></thead>
<tbody>{% for client, cells in heat.rows.items() %}<tr><th>{{ client }}</th>
{%- for c in cells %}<td class="{{ c.kind }}" style="{{ c.style }}" title="{{ c.hover }}">
{{- c.text }}<small>{{ c.interval }}</small></td>{% endfor %}</tr>
{% endfor %}</tbody></table></div>
<p class="note">The share of each subgroup that the model gets right (its TPR, in %), above its 95% interval.
Darker is better. A fair model has columns of one shade. The worst subgroup is outlined.
{% if heat.has_small %}Grey cells are empty, hidden, or too small to judge.{% endif %}</p>
{% endmacro %}

{% macro definitions() %}
<p>The <b>subgroup discrepancy</b> takes each group's gap between its best and its worst site, and
then the median over groups. A group is one label, unless <code>group-by</code> divides it. The
<b>group discrepancy</b> takes each site's gap between its best and its worst group, and then the
median over sites. The <b>sampling floor</b> is the subgroup discrepancy that a perfectly fair model
would show on this many cases. A model that always gives the same answer has no subgroup discrepancy,
so read it beside the worst subgroup and the <b>accuracy</b>, which here counts every site alike.
A <b>client</b> is a site.</p>
{% endmacro %}
"""

_PAGE = """{% import "parts" as parts %}<!doctype html>
<html lang="en"><head><meta charset="utf-8"><title>{{ title }}</title>
<meta name="viewport" content="width=device-width,initial-scale=1"><link rel="icon" href="data:,">
</head><body>
{% include top %}
<div class="lipfed">
{% for figure in figures | default([]) %}
<section><h2>{{ figure.title }}</h2>
<img src="data:image/png;base64,{{ figure.png }}" width="{{ figure.width }}" alt="{{ figure.title }}">
<p class="note">{{ figure.caption }}</p></section>
{% endfor %}
{% if heat_maps | default({}) %}<h2>Every subgroup, with its interval</h2>
{% for name, heat in heat_maps.items() %}
<details><summary>{{ name }}</summary>{{ parts.heat_map(heat) }}</details>
{% endfor %}
<h2>How to read this</h2>{{ parts.definitions() }}{% endif %}
<details><summary>Settings and versions</summary><table class="settings">
{% for name, value in settings.items() %}<tr><th>{{ name }}</th><td>{{ value }}</td></tr>
{% endfor %}</table></details>
</div></body></html>
"""

_SWEEP_TOP = """{% import "parts" as parts %}{{ parts.style() }}<div class="lipfed">
<h1>{{ title }}</h1>{{ parts.answer(verdict, warnings) }}
{% if summary.rows %}<h2>Results</h2>{{ parts.table(summary) }}{% endif %}
{% if differences.rows %}<h2>Differences from FedAvg</h2>{{ parts.table(differences) }}{% endif %}
{% if joining.rows %}<h2>Did joining help each site?</h2>{{ parts.table(joining) }}{% endif %}
{% if chosen.rows %}<h2>What tuning chose</h2>{{ parts.table(chosen) }}{% endif %}
{% if trials.rows %}<details><summary>All that was tried</summary>
{% for line in searched %}<p class="note">{{ line }}</p>{% endfor %}
{{ parts.table(trials) }}
</details>{% endif %}
</div>
"""

TEMPLATES = {"parts": _PARTS, "page": _PAGE, "sweep_top": _SWEEP_TOP}
