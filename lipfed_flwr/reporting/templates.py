"""The page's Jinja template. It is a Python string because Flower's app bundle drops .html files."""

_STYLE = """<style>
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
.lipfed .large{grid-template-columns:repeat(3,minmax(0,260px))}.lipfed .large figure text{font-size:6px}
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
</style>"""

_MACROS = """
{% macro table(t) %}
<div class="scroll"><table>
{% for row in [t.header] + t.rows %}{% set is_header = loop.first %}<tr>
{%- for cell in row %}{% set tag = "th" if is_header or loop.first else "td" -%}
<{{ tag }}{% if loop.index <= t.name_columns %} class="name"{% endif %}>{{ cell }}</{{ tag }}>
{%- endfor %}</tr>
{% endfor %}</table></div><p class="note">{{ t.caption }}</p>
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

{% macro forest(plots, rows) %}
<table class="forest"><colgroup><col style="width:14%">
{%- for _ in range(2) %}<col style="width:23%"><col style="width:20%">{% endfor %}</colgroup>
<thead><tr><th></th>
{%- for plot in plots %}<th colspan="2">{{ plot.title }}<small>{{ plot.meaning }}</small></th>{% endfor %}
</tr><tr><th></th>
{%- for plot in plots %}<td><svg>{% for x, text in plot.ticks -%}
<text x="{{ x }}%" y="13">{{ text }}</text>{% endfor %}</svg></td><td></td>{% endfor %}
</tr></thead><tbody>
{% for row in rows %}{% set place = loop.index0 %}<tr class="{{ row.kind }}">
<th class="{{ 'flagged' if row.flagged }}">{{ row.name }}{{ ' *' if row.flagged }}</th>
{%- for plot in plots %}{% set mark = plot.marks[place] %}
<td class="bar{{ ' flagged' if mark.flagged }}"><svg>
{%- for x, _ in plot.ticks %}<line class="grid" x1="{{ x }}%" x2="{{ x }}%" y2="100%"/>{% endfor %}
{%- if plot.marks[0].place %}<line class="all" x1="{{ plot.line }}%" x2="{{ plot.line }}%" y2="100%"/>
{%- endif %}{% if mark.place -%}
<line x1="{{ mark.place.low }}%" x2="{{ mark.place.high }}%" y1="50%" y2="50%"/>
{{- '' }}<circle cx="{{ mark.place.value }}%" cy="50%" r="3.5"/>{% endif %}</svg></td>
<td class="{{ 'flagged' if mark.flagged }}">{{ mark.text }}{{ ' *' if mark.flagged }}</td>
{%- endfor %}</tr>
{% endfor %}</tbody></table>
{% endmacro %}

{% macro panels(curves, kind, x, y, top) %}
<div class="panels">{% for panel in curves.panels %}
<figure class="{{ 'flagged' if panel.flagged }}">
<svg viewBox="-22 -5 132 127"><rect width="100" height="100"/><path class="grid" d="M0 100L100 0"/>
<text x="0" y="109">0</text><text x="97" y="109">{{ top }}</text><text x="-11" y="4">{{ top }}</text>
<text x="50" y="118">{{ x }}</text><text transform="translate(-8 55) rotate(-90)">{{ y }}</text>
{%- if not loop.first %}<polyline class="all" points="{{ curves.panels[0][kind] }}"/>{% endif -%}
<polyline points="{{ panel[kind] }}"/>
{%- if not panel[kind] %}<text x="50" y="30">no curve</text>
{%- elif kind == "calibration" %}{% for at, seen, low, high in panel.bands -%}
<path d="M{{ at }} {{ low }}V{{ high }}"/><circle cx="{{ at }}" cy="{{ seen }}" r="1.6"/>{% endfor %}
{%- elif panel.point %}<circle cx="{{ panel.point[0] }}" cy="{{ panel.point[1] }}" r="3"/>
{%- set all = curves.panels[0].point %}
{%- if not loop.first %}<circle class="all" cx="{{ all[0] }}" cy="{{ all[1] }}" r="3"/>{% endif %}
{%- endif %}</svg><figcaption>{{ panel.name }}{{ ' *' if panel.flagged }}</figcaption></figure>
{% endfor %}</div>
{% endmacro %}

{% macro lines(panels, x, y="", size="") %}
<div class="panels {{ size }}">{% for panel in panels %}<figure class="{{ 'flagged' if panel.flagged }}">
<svg viewBox="-22 -5 132 127"><rect width="100" height="100"/>
{%- for at, text in panel.y %}<path class="grid" d="M0 {{ at }}H100"/>
<text x="-11" y="{{ at + 3 }}">{{ text }}</text>
{%- endfor %}<text x="0" y="109">{{ panel.x[0] }}</text><text x="97" y="109">{{ panel.x[1] }}</text>
<text x="50" y="118">{{ x }}</text><text transform="translate(-8 42) rotate(-90)">{{ y }}</text>
{%- for line in panel.lines %}<polyline class="{{ 'all' if not loop.first }}" points="{{ line }}"/>
{%- endfor %}</svg><figcaption>{{ panel.name }}{{ ' *' if panel.flagged }}</figcaption></figure>
{% endfor %}</div>
{% endmacro %}
"""

# A notebook shows `overview`, and any `answer` on one model. The rest is only in report.html.
_BODY = """
<div class="lipfed"><h1>{{ overview.title }}</h1><p class="note">{{ overview.subtitle }}</p>
<div class="answer">{% for line in overview.verdict %}<p>{{ line }}</p>{% endfor %}</div>
{% for warning in overview.warnings %}<p class="warning">
{%- if not warning.startswith("Accepted: ") %}<b>Warning.</b> {% endif %}{{ warning }}</p>{% endfor %}
{% if overview.step %}<section><h2>Next step</h2>
<p>{{ overview.step.text }}</p><pre>{{ overview.step.command }}</pre></section>{% endif %}

{% if answer %}
{% if has_rare_letters %}<p class="note">If a name shows as empty boxes, this computer lacks a font
for it. Install one, such as Noto Sans, and open the page again.</p>{% endif %}
{% for place, lines in findings if lines %}{% if loop.first %}<h2>Findings</h2>{% endif %}
<section><h3>{{ place }}</h3>{% for line in lines %}<p>{{ line }}</p>{% endfor %}</section>{% endfor %}
{% if answer.analysis.moved_thresholds %}
<p class="note">What a moved threshold would give is measured on other cases than it
was chosen on. It changes decisions, and not the model's scores.</p>{% endif %}
{% endif %}

{% for title, t in overview.tables.items() if t.rows %}<h2>{{ title }}</h2>{{ table(t) }}{% endfor %}
{% if trials and trials.rows %}<details><summary>All that was tried</summary>
{% for line in searched %}<p class="note">{{ line }}</p>{% endfor %}{{ table(trials) }}</details>{% endif %}
{% if overview.limits %}<section><h2>What is left out</h2>
{% for line in overview.limits %}<p>{{ line }}</p>{% endfor %}</section>{% endif %}

{% if answer %}<h2>{{ "The figures" if is_crowd else "Each site against all sites" }}</h2>
<p class="note">A dot is the measured value, and its bar is the 95% interval: where the true value
plausibly lies. The dashed line is the value over all sites. A star marks a finding.
{% if is_crowd %}Small sites without one are only in sites.csv.
{%- elif sites_left_out %}The {{ sites_left_out }} most accurate sites without one are only in sites.csv.
{%- endif %}</p>
{% for plots in forests | batch(2) %}{{ forest(plots, rows) }}{% endfor %}
{% for title, t in figure_tables.items() if t.rows %}
<section><h2>{{ title }}</h2>{{ table(t) }}</section>{% endfor %}

{% if curves %}
<section><h2>ROC curves: how well the scores tell the cases apart</h2>
<p class="note">Each curve shows what every possible threshold would give. Nearer the top left is
better, and the dashed curve is all sites together.
{% if answer.analysis.layout.is_binary %}
The dot is where the model works now, and the ring is that for all sites together. A dot
that has slid along the same curve is a matter of the threshold, and a lower curve is poorer separation.
Either can come from the site's patients alone.
{% else %}It is the mean over the labels, each against the rest.{% endif %}
{% if curves.left_out %}There is no room here for {{ curves.left_out }} more.{% endif %}</p>
{{ panels(curves, "roc", "False alarms", "Detected", "100%") }}</section>
{% if answer.analysis.layout.scale.gives_probabilities %}
<section><h2>Calibration: do the probabilities come true?</h2>
<p class="note">Cases are sorted into bands by their score. On the diagonal, the predicted share is
the observed one. Above it the model predicts too little, and below it too much.</p>
{{ panels(curves, "calibration", "Predicted", "Observed", curves.top) }}</section>{% endif %}
{% if curves.decisions %}<section><h2>Decision curves: does acting on the model do good?</h2>
<p class="note">The threshold is the risk at which you would act. The model is of use where its curve
lies above both the dashed line, which acts on everyone, and 0, which acts on no one.
A perfect model would run along the top.</p>
{{ lines(curves.decisions, "Threshold", "Net benefit") }}</section>{% endif %}
{% endif %}

{% if heat.rows %}<section><h2>Who is served how well</h2>{{ heat_map(heat) }}</section>{% endif %}
{% endif %}

{% if convergence %}<section><h2>Convergence</h2>
{{ lines(convergence, "Round", size="large") }}</section>{% endif %}
{% for chart, png, width in figures %}<section><h2>{{ chart.title }}</h2>
<img src="data:image/png;base64,{{ png }}" width="{{ width }}" alt="{{ chart.title }}">
<p class="note">{{ chart.caption }}</p></section>{% endfor %}
{% for name, heat in heat_maps %}{% if loop.first %}<h2>Every subgroup, with its interval</h2>{% endif %}
<details><summary>{{ name }}</summary>{{ heat_map(heat) }}</details>{% endfor %}

{% if answer or heat_maps or is_crowd %}<section><h2>How to read this</h2>
{% if answer %}<p>A <b>subgroup</b> is the cases at one site that have the same true label{{ same_values }}.
A <b>finding</b> is a gap of at least {{ min_gap }} points that chance does not explain. This report
made {{ comparisons }} comparisons. If everyone were served equally well, there would be at most a 5%
chance of any finding among them all. Each interval stands alone, so about one in twenty misses the
true value.
{%- set tally = answer.analysis.evidence.tally %}
{%- if tally.repeats is none and tally.effects is none %} Every row is taken to be a different person.
{%- else %} Intervals and findings allow for one person having several rows.{% endif %}
A gap shows that the model's errors differ, and not why the cases do.</p>
<div class="tiles">{% for name, value in tiles.items() %}<div>{{ name }}<b>{{ value }}</b></div>
{% endfor %}</div>{% endif %}
{% if is_crowd %}<p>The <b>spread beyond chance</b> is the standard deviation of the sites' true
accuracies: what is left once the luck of their few cases is taken out. Sites with another mix of labels
can differ in it too. The <b>worst tenth</b> is the mean of the lowest measured accuracies, so it is low
even for equal sites. The <b>worst group</b> pools each group over the sites. The <b>accuracy</b> counts
every site alike.</p>{% else %}
<p>The <b>subgroup discrepancy</b> takes each group's gap between its best and its worst site, and
then the median over groups. A group is one label, unless <code>group-by</code> divides it. The
<b>group discrepancy</b> takes each site's gap between its best and its worst group, and then the
median over sites. The <b>sampling floor</b> is the subgroup discrepancy that a perfectly fair model
would show on this many cases. A model that always gives the same answer has no subgroup discrepancy,
so read it beside the worst subgroup and the <b>accuracy</b>, which here counts every site alike.
A <b>client</b> is a site.</p>{% endif %}
</section>{% endif %}
{% if settings %}<details><summary>Settings and versions</summary><table class="settings">
{% for name, value in settings.items() %}<tr><th>{{ name }}</th><td>{{ value }}</td></tr>
{% endfor %}</table></details>{% endif %}</div>
"""

_DOCUMENT = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><title>{{ overview.title }}</title>
<meta name="viewport" content="width=device-width,initial-scale=1"><link rel="icon" href="data:,">
</head><body>{% include "body" %}</body></html>
"""

TEMPLATES = {"body": _MACROS + _STYLE + _BODY, "document": _DOCUMENT}
