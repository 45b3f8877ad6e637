"""`lipfed_flwr.audit`: is a model equally good at every site? Only a run's model needs PyTorch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from lipfed_flwr.api.results import Audit, Run, load_run
from lipfed_flwr.config.audit import LOCAL, audit_settings, check_columns
from lipfed_flwr.config.fields import spelled
from lipfed_flwr.config.sections import USUAL_THRESHOLD
from lipfed_flwr.config.settings import AuditSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.problems import Problem, summary_of
from lipfed_flwr.core.version import __version__
from lipfed_flwr.data.layouts import agree_on_layout
from lipfed_flwr.data.scores import ScoredRows, distinct, read_scores
from lipfed_flwr.data.tables.finding import Given, as_source, is_folder
from lipfed_flwr.metrics.analysis import Analysis
from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.layout import Layout
from lipfed_flwr.metrics.tally import Tally, bins_for, fitted_edges
from lipfed_flwr.reporting.page import audit_page
from lipfed_flwr.storage import run_folder as folder
from lipfed_flwr.storage.stored_audit import tables_of


def audit(
    table: Given | Run,
    /,
    *,
    data: Given | None = None,
    site: str | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Audit:
    """Find where a model serves the same kind of people worse than elsewhere, and why.

    Args:
        table: Any model's outputs, a row per case: a DataFrame, a file, or a folder with a file per
            site. Or a run, or its folder, whose model is then applied to `data`.
        data: With a run: a table with labels, a folder of them, or a folder of SITE/LABEL/* images.
        site: With a run that has site models: the one to use. Unset: each row's own.
        quiet: Print nothing.
        **settings: `label`, `client_column`, and `score` or `prediction` name the columns. A run
            supplies its own. `docs/audit.md` has the rest. Without `out`, nothing is written.

    Raises:
        InputError: A setting or a file cannot be used.

    Example:
        result = lipfed_flwr.audit(frame, label="died", client_column="hospital", score="risk")
        result.summary["findings"]
    """
    source = table.path if isinstance(table, Run) else as_source(table)
    console, run = Console.for_user(quiet).with_progress_only(), None
    if isinstance(source, Path) and any(
        (source / f).is_file() for f in (folder.SUMMARY, folder.SWEEP)
    ):
        from lipfed_flwr.api import audit_run

        run = load_run(source)
        if data is None:
            raise InputError(
                "Set data to the labelled cases to audit this run on. For its own test data, see "
                f"{run.path / folder.REPORT}."
            )
        source = as_source(data)
        resolved = _with_free_folder(audit_run.settings_for(run, settings))
        rows = audit_run.read_outputs(run, source, site, resolved, console)
    elif data is not None or site is not None:
        name = "site" if data is None else "data"
        raise InputError(
            f"{name} goes with a run's folder. To audit a table of scores, leave it out."
        )
    else:
        check_columns(resolved := _with_free_folder(audit_settings(settings)))
        if not resolved.client_column and not is_folder(source):
            raise InputError(
                "Set client-column to the column that names each row's site. Or give a folder with "
                "one file per site."
            )
        rows = read_scores(source, resolved, console)

    sites = distinct(rows.sites)
    found, labels = [rows.names()], run.task.labels if run else None
    if run and (own := audit_run.names_of(run, resolved)):
        found.append(own)
    layout = agree_on_layout(sites, found, resolved, labels)
    edges = None if rows.scores is None else fitted_edges(rows.scores, bins_for(layout))
    tally = rows.count(layout, resolved.threshold, edges)
    _warn_about_people(rows, console)
    reference = audit_run.reference_for(run, layout, resolved) if run else None
    facts = {"data": str(source) if isinstance(source, Path) else None}
    result = finish(layout, tally, resolved, console.problems, facts, run, reference)
    Console.for_user(quiet).say(str(result))
    return result


def finish(
    layout: Layout,
    tally: Tally,
    settings: AuditSettings,
    problems: Sequence[Problem],
    facts: dict[str, Any],
    run: Run | None = None,
    reference: Evidence | None = None,
) -> Audit:
    """Go from counts to the result, and write its folder if there is to be one."""
    evidence = Evidence(layout, tally, settings.min_subgroup_size, settings.hide_below, reference)
    analysis = Analysis(evidence, settings.min_gap)
    if layout.is_binary and not run and (auc := analysis.pooled["auc"]).high < 0.5:
        yes, no = layout.labels[layout.positive], layout.labels[1 - layout.positive]
        if settings.positive is None:
            raise InputError(
                f"The scores are higher for '{no}' than for '{yes}' (AUC {auc.value:.2f}). Set "
                "positive to the label that they are the probability of."
            )
        told = {"yes": yes, "no": no, "auc": f"{auc.value:.2f}"}
        problems = [*problems, Problem("reversed-scores", facts=told)]
    if (
        layout.is_binary
        and settings.threshold is None
        and settings.score
        and not settings.prediction
    ):
        settings = settings.changed(threshold=USUAL_THRESHOLD)
    used = {spelled(name): getattr(settings, name) for name in LOCAL if name != "out"}
    summary = {"format_version": folder.FORMAT_VERSION, "kind": "audit", "status": "completed"}
    summary |= {"deployed": False, "run": str(run.path) if run else None} | facts
    summary |= {"settings": {name: value for name, value in used.items() if value is not None}}
    summary |= analysis.summary() | summary_of([*problems])
    summary |= {"versions": {"lipfed-flwr": __version__}}
    tables = tables_of(analysis)
    words, page = audit_page(analysis, summary, tables["subgroups"], run)
    result = Audit(summary | words, **tables, _page=page, path=None)
    return result._saved(settings.folder) if settings.out else result


def _with_free_folder(settings: AuditSettings) -> AuditSettings:
    if settings.out:
        folder.check_free(settings.folder)
    return settings


def _warn_about_people(rows: ScoredRows, console: Console) -> None:
    if rows.people is None:
        return
    pairs = pd.DataFrame({"id": rows.people, "site": rows.sites}).drop_duplicates()
    if pairs["id"][pairs["id"] != ""].duplicated().any():
        console.warn(Problem("shared-ids"))
