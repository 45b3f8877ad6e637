"""The report on an audit."""

from pathlib import Path
from typing import Any

import pandas as pd

from lipfed_flwr.metrics.analysis import Analysis
from lipfed_flwr.reporting.document import Document, NextStep
from lipfed_flwr.reporting.next_step import after_audit
from lipfed_flwr.reporting.page import as_html
from lipfed_flwr.reporting.sites.answer import AS_A_WHOLE, NOTES, model_document
from lipfed_flwr.reporting.sites.pictures import findings_table, first_picture
from lipfed_flwr.reporting.words import Names, Subject, Summary, settings_text
from lipfed_flwr.storage.stored_run import StoredRun

_TITLE = "Does the model work equally well everywhere?"


def audit_document(summary: Summary, subgroups: pd.DataFrame) -> Document:
    """Return what an audit's folder can tell again, although it keeps no counts."""
    names = Names(*map(summary["settings"].get, ("label", "client-column")))
    picture, step = first_picture(summary, subgroups, names), NextStep(**summary["next_step"])
    document = Document(_TITLE, summary["answer"], summary["warnings"], "", picture, step)
    document.sections["Findings"] = [findings_table(summary, names)]
    return document


def audit_page(
    analysis: Analysis, summary: Summary, subgroups: pd.DataFrame, run: StoredRun | None
) -> tuple[dict[str, Any], str]:
    """Return the entries of the summary that are sentences, and the whole page."""
    settings, case = summary["settings"], Names.of_run(run).case if run else "case"
    names = Names(settings.get("label"), settings.get("client-column"), case)
    subject = Subject(analysis, summary, names, settings.get("positive"))
    document = model_document(_TITLE, subject, subgroups)
    if summary["data"]:
        document.subtitle += f"; data: {Path(summary['data']).name}"
    if run:
        document.subtitle += f"; model: {run.path.name}"
    if "round" in summary:
        document.subtitle += f"; the model after round {summary['round']}"
    if "threshold" in settings:
        score, label = subject.score(settings["threshold"]), subject.label(subject.layout.positive)
        document.subtitle += f"; a score of {score} or more counts as {label}"
    document.step = step = after_audit(subject, run)
    details, last = document.details(), [settings_text(settings | summary["versions"])]
    document.details = lambda: details | {"Settings and versions": last}
    answer = [*document.answer, *document.sections[AS_A_WHOLE], *document.sections[NOTES]]
    return {"answer": answer, "next_step": step._asdict()}, as_html(document, is_whole=True)
