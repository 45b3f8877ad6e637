"""The report on one model. `model` is all that a notebook shows."""

_MARKS = """
{% macro forest(plots, rows) %}
<table class="forest"><colgroup><col style="width:14%">
{%- for _ in range(2) %}<col style="width:23%"><col style="width:20%">{% endfor %}</colgroup>
<thead><tr><th></th>
{%- for plot in plots %}<th colspan="2">{{ plot.title }}<small>{{ plot.meaning }}</small></th>{% endfor %}
</tr><tr><th></th>
{%- for plot in plots %}<td><svg>{% for x, text in plot.ticks -%}
<text x="{{ x }}%" y="13">{{ text }}</text>{% endfor %}</svg></td><td></td>{% endfor %}
</tr></thead><tbody>
{% for row in rows %}{% set place = loop.index0 %}<tr class="{{ row.kind }}"><th>{{ row.name }}</th>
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
{%- if not panel[kind] %}<text x="50" y="30">too few cases</text>
{%- elif kind == "calibration" %}{% for at, seen, low, high in panel.bands -%}
<path d="M{{ at }} {{ low }}V{{ high }}"/><circle cx="{{ at }}" cy="{{ seen }}" r="1.6"/>{% endfor %}
{%- elif panel.point %}<circle cx="{{ panel.point[0] }}" cy="{{ panel.point[1] }}" r="3"/>
{%- set all = curves.panels[0].point %}
{%- if not loop.first %}<circle class="all" cx="{{ all[0] }}" cy="{{ all[1] }}" r="3"/>{% endif %}
{%- endif %}</svg><figcaption>{{ panel.name }}{{ ' *' if panel.flagged }}</figcaption></figure>
{% endfor %}</div>
{% endmacro %}
"""

_MODEL = """{% import "parts" as parts %}{% import "marks" as marks %}{{ parts.style() }}
<div class="lipfed"><h1>{{ title }}</h1><p class="note">{{ subtitle }}</p>
{{ parts.answer(verdict, warnings) }}
{% if forests is defined %}
<section><h2>Next step</h2><p>{{ next_step.text }}</p><pre>{{ next_step.command }}</pre></section>

{% if by_site or by_category %}<h2>Findings</h2>{% endif %}
{% for site, lines in by_site.items() %}<section><h3>{{ site }}</h3>
{% for line in lines %}<p>{{ line }}</p>{% endfor %}</section>{% endfor %}
{% if by_category %}<section><h3>Across the sites</h3>
{% for line in by_category %}<p>{{ line }}</p>{% endfor %}</section>{% endif %}
{% if moves %}<p class="note">What a moved threshold would give is measured on other cases than it
was chosen on. It changes decisions, and not the model's scores. Scores also run higher or lower
where a site's cases are more or less severe, so a gap need not mean that the scores are wrong: see
observed over expected, below.</p>{% endif %}
{% if site_models is defined and site_models.rows %}
<section><h2>Site models</h2>{{ parts.table(site_models) }}</section>{% endif %}
{% if limits %}<section><h2>What is left out</h2>
{% for line in limits %}<p>{{ line }}</p>{% endfor %}</section>{% endif %}

<h2>Each site against all sites</h2>
<p class="note">A dot is the measured value, and its bar is the 95% interval: where the true value
plausibly lies. The dashed line is the value over all sites. A star marks a finding.</p>
{% for plots in forests | batch(2) %}{{ marks.forest(plots, rows) }}{% endfor %}

{% if curves %}
<section><h2>ROC curves: how well the scores tell the cases apart</h2>
<p class="note">Each curve shows what every possible threshold would give. Nearer the top left is
better, and the dashed curve is all sites together.
{% if is_binary %}The dot is where the model works now, and the ring is that for all sites together. A dot
that has slid along the same curve is a matter of the threshold. A lower curve is poorer separation.
{% else %}It is the mean over the labels, each against the rest.{% endif %}
{% if curves.left_out %}There is no room here for {{ curves.left_out }} more.{% endif %}</p>
{{ marks.panels(curves, "roc", "False alarms", "Detected", "100%") }}</section>
<section><h2>Calibration: do the probabilities come true?</h2>
<p class="note">Cases are sorted into bands by their score. On the diagonal, the predicted share is
the observed one. Above it the model predicts too little, and below it too much.</p>
{{ marks.panels(curves, "calibration", "Predicted", "Observed", curves.top) }}</section>
{% endif %}

<section><h2>Who is served how well</h2>{{ parts.heat_map(heat) }}</section>
<section><h2>How to read this</h2>
<p>A <b>subgroup</b> is the cases at one site that have the same true label{{ same_values }}.
A <b>finding</b> is a gap of at least {{ min_gap }} points that chance does not explain. This report
made {{ comparisons }} comparisons. If everyone were served equally well, there would be at most a 5%
chance of any finding among them all. Each interval stands alone, so about one in twenty misses the
true value. {{ independence }} A gap shows that the model's errors differ, and not why the cases do.</p>
{{ parts.definitions() }}
<div class="tiles">{% for name, value in tiles.items() %}
<div>{{ name }}<b>{{ value }}</b></div>{% endfor %}</div></section>
{% endif %}</div>
"""

TEMPLATES = {"marks": _MARKS, "model": _MODEL}
