"""The report on an audit."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from lipfed_flwr.metrics.analysis import Analysis
from lipfed_flwr.reporting.document import Document, NextStep
from lipfed_flwr.reporting.next_step import after_audit
from lipfed_flwr.reporting.page import as_html
from lipfed_flwr.reporting.sites.answer import answer, size
from lipfed_flwr.reporting.sites.details import details, settings_table
from lipfed_flwr.reporting.sites.limits import limits
from lipfed_flwr.reporting.sites.pictures import findings_table, first_picture
from lipfed_flwr.reporting.sites.subject import Subject
from lipfed_flwr.reporting.words import Names
from lipfed_flwr.storage.stored_run import StoredRun


def audit_document(
    summary: dict[str, Any], subgroups: pd.DataFrame, names: Names | None = None
) -> Document:
    """Return what an audit's folder can tell again, although it keeps no counts."""
    names = names or Names(*map(summary["settings"].get, ("label", "client-column")))
    return Document(
        "Does the model work equally well everywhere?",
        summary["answer"],
        summary["warnings"],
        picture=first_picture(summary, subgroups, names),
        step=NextStep(**summary["next_step"]),
        sections=[("Findings", [findings_table(summary, names)])],
    )


def audit_page(
    analysis: Analysis, summary: dict[str, Any], subgroups: pd.DataFrame, run: StoredRun | None
) -> tuple[dict[str, Any], str]:
    """Return the entries of the summary that are sentences, and the whole page."""
    settings = summary["settings"]
    case = Names.of_run(run).case if run else "case"
    names = Names(settings.get("label"), settings.get("client-column"), case)
    subject = Subject(analysis, summary, names, settings.get("positive"))
    (opening, overall), notes = answer(subject), [*limits(subject)]
    words = {
        "answer": [*filter(None, opening + overall + notes)],
        "next_step": after_audit(subject, run)._asdict(),
    }
    document = audit_document(summary | words, subgroups, names)
    last = "Settings and versions", [settings_table(settings | summary["versions"])]
    document = replace(
        document,
        subtitle=_subtitle(subject, run),
        answer=opening,
        sections=[*document.sections, ("The model as a whole", overall), ("Good to know", notes)],
        details=[*details(subject, subgroups), last],
    )
    return words, as_html(document, is_whole=True)


def _subtitle(subject: Subject, run: StoredRun | None) -> str:
    summary, facts = subject.summary, [size(subject)]
    if summary["data"]:
        facts.append(f"data: {Path(summary['data']).name}")
    if run:
        facts.append(f"model: {run.path.name}")
    if "round" in summary:
        facts.append(f"the model after round {summary['round']}")
    if "threshold" in summary["settings"]:
        score = subject.score(summary["settings"]["threshold"])
        facts.append(
            f"a score of {score} or more counts as {subject.label(subject.layout.positive)}"
        )
    return "; ".join(facts)
