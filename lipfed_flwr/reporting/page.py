"""Results as HTML, for a notebook or for `report.html`. The template escapes every name."""

from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import DictLoader, Environment, StrictUndefined

from lipfed_flwr.core.text import METRIC_TITLES, metric_text, number
from lipfed_flwr.metrics.analysis import Analysis
from lipfed_flwr.reporting.comparison import AnySweep, are_crowds
from lipfed_flwr.reporting.overview import Overview
from lipfed_flwr.reporting.run_overview import answer_of, run_overview
from lipfed_flwr.reporting.site_tables import GROUPS, groups_table, more_figures, new_site_table
from lipfed_flwr.reporting.sites import plots
from lipfed_flwr.reporting.sites.answer import Answer
from lipfed_flwr.reporting.sites.crowd import CROWD_TITLES
from lipfed_flwr.reporting.sites.next_step import after_audit
from lipfed_flwr.reporting.sites.terms import Terms, joined
from lipfed_flwr.reporting.sweep_overview import sweep_overview
from lipfed_flwr.reporting.templates import TEMPLATES
from lipfed_flwr.reporting.tuning import plan_lines, trials_table
from lipfed_flwr.storage.stored_run import StoredRun

_FIRST_RARE_LETTER = "\u0530"  # every computer has Latin, Greek and Cyrillic
_ENVIRONMENT = Environment(loader=DictLoader(TEMPLATES), autoescape=True, undefined=StrictUndefined)
_OPTIONAL = ["answer", "trials", "figures", "convergence", "heat_maps", "settings", "is_crowd"]
_ENVIRONMENT.globals |= dict.fromkeys(_OPTIONAL, ())


def _html(overview: Overview, **parts: Any) -> str:
    """With `settings` it is a whole document."""
    template = _ENVIRONMENT.get_template("document" if "settings" in parts else "body")
    return template.render(overview=overview, **parts)


def sweep_html(sweep: AnySweep, *notices: str, **parts: Any) -> str:
    if sweep.tuning:
        parts |= {"trials": trials_table(sweep.tuning), "searched": plan_lines(sweep.tuning)}
    return _html(sweep_overview(sweep, *notices), is_crowd=are_crowds(sweep.tested), **parts)


def run_html(run: StoredRun, **parts: Any) -> str:
    if answer := answer_of(run):
        parts |= _details(answer, pd.DataFrame(answer.analysis.subgroup_columns()))
    return _html(run_overview(run), **parts)


def audit_page(
    analysis: Analysis, summary: dict[str, Any], subgroups: pd.DataFrame, run: StoredRun | None
) -> tuple[dict[str, Any], str]:
    """Return the entries of the summary that are sentences, and the whole page."""
    settings = summary["settings"]
    terms = Terms(analysis.layout, *map(settings.get, ("label", "client-column", "positive")))
    answer = Answer(analysis, terms, summary)
    step = after_audit(answer, summary, run.settings if run else None)
    facts = [answer.size()]
    if summary["data"]:
        facts.append(f"data: {Path(summary['data']).name}")
    if run:
        facts.append(f"model: {run.path.name}")
    if "round" in summary:
        facts.append(f"the model after round {summary['round']}")
    if "threshold" in settings:
        positive = terms.label(analysis.layout.positive)
        facts.append(
            f"a score of {terms.score(settings['threshold'])} or more counts as {positive}"
        )
    title = "Does the model work equally well everywhere?"
    verdict, limits = answer.opening(), answer.limits()
    tables = {GROUPS: groups_table(terms, Right=analysis)}
    overview = Overview(title, verdict, summary["warnings"], "; ".join(facts), step, tables, limits)
    details = _details(answer, subgroups)
    page = _html(overview, settings=settings | summary["versions"], **details)
    return {"answer": verdict + limits, "next_step": step._asdict()}, page


def _details(answer: Answer, subgroups: pd.DataFrame) -> dict[str, Any]:
    """Return the parts of the page on one model."""
    analysis, terms, summary = answer.analysis, answer.terms, answer.summary
    parts, columns = plots.parts_of(analysis, terms), list(analysis.layout.attributes)
    tiles = {title: metric_text(name, summary.get(name)) for name, title in METRIC_TITLES.items()}
    tiles["Sampling floor"] = number(summary.get("sampling_floor"))
    if crowd := analysis.crowd:
        tiles = {title: metric_text(n, crowd.figures[n]) for n, title in CROWD_TITLES.items()}
        shown = [analysis.layout.clients[p.clients.start] for p in parts if p.kind == "site"]
        subgroups = subgroups[subgroups["client"].isin(shown)]
    names = [*analysis.layout.clients, *analysis.layout.groups]
    return {
        "answer": answer,
        "findings": [*answer.by_site().items(), ("Across the sites", answer.by_category())],
        "has_rare_letters": max("".join(names)) >= _FIRST_RARE_LETTER,
        "rows": parts,
        "sites_left_out": len(analysis.layout.clients) - sum(p.kind == "site" for p in parts),
        "figure_tables": {
            "More figures": more_figures(parts, analysis),
            "What to expect at a new site": new_site_table(summary),
        },
        "forests": plots.forest_plots(parts, terms),
        "curves": plots.curves(analysis, parts),
        "heat": plots.heat_map(subgroups, terms),
        "same_values": f", and the same {joined(columns)}" if columns else "",
        "min_gap": f"{100 * analysis.min_gap:g}",
        "comparisons": f"{analysis.findings.comparisons:,}",
        "tiles": tiles,
        "is_crowd": bool(crowd),
    }
