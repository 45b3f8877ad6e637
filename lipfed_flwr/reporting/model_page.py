"""Filling the report on one model, for an audit or a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from lipfed_flwr.core.text import METRIC_TITLES, metric_text, number
from lipfed_flwr.metrics.analysis import Analysis
from lipfed_flwr.reporting import html
from lipfed_flwr.reporting.decisions import site_models_table
from lipfed_flwr.reporting.sites import plots
from lipfed_flwr.reporting.sites.answer import Answer
from lipfed_flwr.reporting.sites.next_step import NextStep, after_audit, after_run
from lipfed_flwr.reporting.sites.terms import Terms, counted, joined
from lipfed_flwr.reporting.verdict import answer_of, run_verdict
from lipfed_flwr.storage.stored_run import StoredRun

_FIRST_RARE_LETTER = "\u0530"  # every computer has Latin, Greek and Cyrillic


def audit_page(
    analysis: Analysis, summary: dict[str, Any], subgroups: pd.DataFrame, run: StoredRun | None
) -> tuple[dict[str, Any], str]:
    """Return the entries of the summary that are sentences, and the whole page."""
    settings = summary["settings"]
    terms = Terms(analysis.layout, *map(settings.get, ("label", "client-column", "positive")))
    answer = Answer(analysis, terms, summary.get("site_warnings", {}))
    step = after_audit(answer, summary, run.settings if run else None)
    facts = [f"data: {Path(summary['data']).name}"] if summary["data"] else []
    if run:
        facts.append(f"model: {run.path.name}")
    if "round" in summary:
        facts.append(f"the model after round {summary['round']}")
    if "threshold" in settings:
        positive = terms.label(analysis.layout.positive)
        facts.append(f"a score of {settings['threshold']:g} or more counts as {positive}")
    context = {
        "title": "Does the model work equally well everywhere?",
        "subtitle": "; ".join([_size(analysis), *facts]),
        "verdict": answer.opening(),
        "warnings": summary["warnings"],
    } | _details(answer, step, summary, subgroups)
    page = html.render("page", top="model", settings=settings | summary["versions"], **context)
    return {"answer": context["verdict"] + answer.limits(), "next_step": step._asdict()}, page


def run_context(run: StoredRun) -> dict[str, Any]:
    context = {
        "title": f"{run.settings['method']} on {run.settings['dataset']}",
        "subtitle": "",
        "verdict": run_verdict(run),
        "warnings": run.summary["warnings"],
    }
    if run.status != "completed":
        return context
    answer = answer_of(run)
    context["subtitle"] = f"{_size(run.analysis)}, held out of training"
    context["site_models"] = site_models_table(run)
    step = after_run(answer, run.path, run.settings)
    return context | _details(answer, step, run.summary, run.subgroups)


def _size(analysis: Analysis) -> str:
    rows = analysis.evidence.cells.count
    sites = counted(int(analysis.evidence.tally.count.any(axis=1).sum()), "site")
    if analysis.evidence.hidden.any():  # whoever knows the total could work out the rest
        return sites
    return f"{counted(int(rows.sum()), 'case')} at {sites}"


def _details(
    answer: Answer, step: NextStep, summary: Mapping[str, Any], subgroups: pd.DataFrame
) -> dict[str, Any]:
    analysis, terms = answer.analysis, answer.terms
    parts, columns = plots.parts_of(analysis, terms), list(analysis.layout.attributes)
    tiles = {title: metric_text(name, summary.get(name)) for name, title in METRIC_TITLES.items()}
    names = [*analysis.layout.clients, *analysis.layout.groups]
    independence = "Every row is taken to be a different person."
    if analysis.evidence.tally.repeats is not None:
        independence = "Intervals and findings allow for one person having several rows."
    return {
        "next_step": step,
        "by_site": answer.by_site(),
        "by_category": answer.by_category(),
        "moves": bool(analysis.moved_thresholds),
        "limits": answer.limits(),
        "has_rare_letters": max("".join(names)) >= _FIRST_RARE_LETTER,
        "rows": parts,
        "forests": plots.forest_plots(parts, terms),
        "curves": plots.curves(analysis, parts),
        "is_binary": analysis.layout.is_binary,
        "heat": html.heat_map(subgroups, terms),
        "same_values": f", and the same {joined(columns)}" if columns else "",
        "min_gap": f"{100 * analysis.min_gap:g}",
        "comparisons": f"{analysis.findings.comparisons:,}",
        "independence": independence,
        "tiles": tiles | {"Sampling floor": number(summary.get("sampling_floor"))},
    }
