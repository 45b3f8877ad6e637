"""`lipfed_flwr.audit`: is a model equally good at every site? Only a run's model needs PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from lipfed_flwr.api.results import Audit, Run, SavedSiteModel, load_run
from lipfed_flwr.config.audit import LOCAL, audit_settings, check_columns
from lipfed_flwr.config.fields import spelled, split_list
from lipfed_flwr.config.settings import AuditSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.problems import Problem, confirmed, summary_of
from lipfed_flwr.core.version import __version__
from lipfed_flwr.data.layouts import NamesFound, agree_on_layout, problems_in
from lipfed_flwr.data.names import key_of
from lipfed_flwr.data.scores import ScoredRows, read_scores
from lipfed_flwr.data.tables.finding import Given, Source, as_source, is_folder
from lipfed_flwr.metrics.analysis import Analysis
from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.hiding import MANY
from lipfed_flwr.metrics.layout import Layout
from lipfed_flwr.metrics.mistakes import holds_confidences
from lipfed_flwr.metrics.performance import ALL
from lipfed_flwr.metrics.tally import Tally, bins_for, fitted_edges, standard_edges
from lipfed_flwr.reporting.audit import audit_page
from lipfed_flwr.storage import run_folder as folder
from lipfed_flwr.storage.stored_run import tables_of

if TYPE_CHECKING:
    from lipfed_flwr.api.audit_run import NewData


def audit(
    table: Given | Run,
    /,
    *,
    data: Given | Callable[[], Any] | None = None,
    site: str | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Audit:
    """Find where a model serves the same kind of people worse than elsewhere, and why.

    Args:
        table: Any model's outputs, a row per case: a DataFrame, a file, or a folder with a file per
            site. Or a run, or its folder, whose model is then applied to `data`.
        data: With a run: a table with labels, a folder of them, or a folder of SITE/LABEL/* images.
            A run on a dataset function takes such a function.
        site: With a run that has site models: the one to use. Unset: each row's own.
        quiet: Print nothing.
        **settings: `label`, `client_column`, and `score` or `prediction` name the columns. A run
            supplies its own. `docs/audit.md` has the rest. Without `out`, nothing is written.

    Raises:
        InputError: A setting or a file cannot be used, or the data would make a figure wrong.

    Example:
        result = lipfed_flwr.audit(frame, label="died", client_column="hospital", score="risk")
        result.summary["findings"]
    """
    console = Console.for_user(quiet)
    source = table.path if isinstance(table, Run | SavedSiteModel) else as_source(table)
    if isinstance(source, Path) and source.suffix == ".safetensors":
        raise InputError(
            f"{source} is a model's file. Give a run's folder. For one site's model, run `lipfed "
            "predict` with the label's column in keep, and audit the table that it prints."
        )
    markers = folder.SUMMARY, folder.SWEEP
    if isinstance(source, Path) and any((source / name).is_file() for name in markers):
        result = _audit_run(load_run(source), data, site, settings, console.with_progress_only())
    elif data is not None or site is not None:
        name = "site" if data is None else "data"
        raise InputError(f"{name} goes with a run. To audit a table of scores, leave it out.")
    else:
        result = _audit_scores(source, audit_settings(settings), console.with_progress_only())
    console.say(str(result))
    return result


def _audit_scores(source: Source, settings: AuditSettings, console: Console) -> Audit:
    check_columns(settings)
    if settings.out:
        folder.check_free(settings.folder)
    if not settings.client_column and not is_folder(source):
        raise InputError(
            "Set client-column to the column that names each row's site. Or give a folder with "
            "one file per site."
        )
    layout, tally = _count(*read_scores(source, settings, console), settings, console)
    facts = {"data": str(source) if isinstance(source, Path) else None}
    return finish(layout, tally, settings, console.problems, facts)


def _audit_run(
    run: Run, data: Any, site: str | None, given: dict[str, Any], console: Console
) -> Audit:
    from lipfed_flwr.api.audit_run import NewData, settings_for  # slow to import

    if data is None:
        raise InputError(
            "Set data to the labelled cases to audit this run on. For its own test data, see "
            f"{run.path / folder.REPORT}."
        )
    settings = settings_for(run, given)
    if settings.out:
        folder.check_free(settings.folder)
    new = NewData(run, data, site, settings, console)
    layout, tally = _count(new.sites, new.problems, settings, console, run)
    facts = {"data": str(new.source) if isinstance(new.source, Path | str) else None}
    facts |= {"site": site} if site else {}
    # Rows that the model trained on are told together with a reversal of their labels.
    return finish(layout, tally, settings, [*new.trained_on(), *console.problems], facts, new)


def _count(
    sites: dict[str, ScoredRows],
    problems: list[Problem],
    settings: AuditSettings,
    console: Console,
    run: Run | None = None,
) -> tuple[Layout, Tally]:
    """Check the sites against each other, agree on their names, and count their rows."""
    fewest = settings.hide_below
    found = [rows.names(fewest) for rows in sites.values()]
    for names in found if run else ():  # a run's scores are known to be probabilities
        names.span = None
    problems = problems + problems_in([*sites], found, settings, labels_given=bool(run))
    console.warn(*confirmed(problems, settings.accepted))
    if run and (settings.group_by or "auto") == run.settings["group-by"]:  # it keeps its groups
        own = {name: dict.fromkeys(v, 0) for name, v in run.evidence.layout.attributes.items()}
        found.append(NamesFound(labels={}, attributes=own))
    layout = agree_on_layout([*sites], found, settings, run.task.labels if run else None)
    rows = every = ScoredRows.joined([*sites.values()])
    edges = None if rows.scores is None else standard_edges(bins_for(layout))
    # A label that a site can name is not rare. If a run lacks it, counting refuses the data.
    named = {key_of(label) for names in found for label in names.labels}
    if fewest < 2 and (scores := rows.scores_for(layout)) is not None:
        edges = fitted_edges(scores, bins_for(layout))
    elif fewest > 1 and not (run and named - {*map(key_of, layout.labels)}):
        rows = every.without_rare_labels(layout.labels, fewest)
    if rows is not every:
        console.warn(f"Rows are left out whose label no {fewest} people at a site share.")
    if rows.people is not None and (settings.id_column or _has_found_an_id(console)):
        pairs = pd.DataFrame({"id": rows.people, "site": rows.sites}).drop_duplicates()
        if pairs["id"][pairs["id"] != ""].duplicated().any():
            console.warn(Problem("shared-ids"))
    return layout, rows.count(layout, settings.threshold, edges, fewest, len(sites) >= MANY)


def _has_found_an_id(console: Console) -> bool:
    return any(problem.code == "same-person" and problem.column for problem in console.problems)


def finish(
    layout: Layout,
    tally: Tally,
    settings: AuditSettings,
    problems: Sequence[Problem],
    facts: dict[str, Any],
    new: "NewData | None" = None,
) -> Audit:
    """Go from counts to the result, and write its folder if there is to be one."""
    run, reference = (new.run, new.reference(layout)) if new else (None, None)
    evidence = Evidence(layout, tally, settings.min_subgroup_size, settings.hide_below, reference)
    cut = run.summary.get("threshold") if run else None
    if settings.threshold is not None:
        cut = float(layout.scale.to_unit(settings.threshold))
    analysis = Analysis(evidence, settings.min_gap, cut)
    if "round" not in facts:  # after the training of a user's own app, a stop would lose the audit
        problems = confirmed([*_mistakes(analysis, settings, run), *problems], settings.accepted)
    is_undecided = settings.score and settings.threshold is None and not settings.prediction
    if layout.is_binary and is_undecided:
        settings = settings.changed(threshold=layout.scale.from_unit(0.5))
    used = {spelled(name): getattr(settings, name) for name in LOCAL if name != "out"}
    summary = {"format_version": folder.FORMAT_VERSION, "kind": "audit", "status": "completed"}
    summary |= {"deployed": False, "run": str(run.path) if run else None} | facts
    summary |= {"settings": {name: value for name, value in used.items() if value is not None}}
    summary |= analysis.summary() | summary_of([*problems], evidence.fewest)
    summary |= new.compared(evidence) if new else {}
    if run and run.summary.get("site_models") and "site" not in facts:
        summary["new_site"] = {}  # a new site has no such model
    summary |= {"versions": {"lipfed-flwr": __version__}}
    tables = tables_of(analysis)
    words, page = audit_page(analysis, summary, tables["subgroups"], run)
    path = settings.folder if settings.out else None
    result = Audit(summary | words, **tables, _page=page, path=path)
    if path:
        result._write(path)
    return result


def _mistakes(analysis: Analysis, settings: AuditSettings, run: Run | None) -> Iterator[Problem]:
    """Find outputs that cannot mean what the settings say. A run's own do, so its labels are at fault."""
    layout, evidence = analysis.layout, analysis.evidence
    yes, no = layout.labels[layout.positive], layout.labels[1 - layout.positive]
    sites: dict[int | None, str] = dict(enumerate(layout.clients))
    confident: list[int | None] = []
    if len(split_list(settings.score)) == 1:
        confident = [k for k in range(len(sites)) if holds_confidences(evidence, slice(k, k + 1))]
        confident = [None] if holds_confidences(evidence, ALL) else confident
    for client in confident:
        yield Problem("confidence", sites.get(client), settings.score, {"yes": yes, "no": no})
    for client, figure in analysis.reversed.items():
        if run:
            facts = {"where": "in the model's training data", "label": settings.label or "label"}
            yield Problem("reversed-labels", sites.get(client), facts=facts)
        elif not {client, None} & {*confident}:
            is_all = layout.is_binary and (client is None or len(sites) == 1)
            problem = Problem("reversed-scores", sites.get(client), facts={"figure": figure})
            is_open = settings.positive is None and not problem.is_among(settings.accepted)
            if is_all and is_open and figure.startswith("AUC"):
                raise InputError(
                    f"The scores are higher for '{no}' than for '{yes}' ({figure}), so they look "
                    "reversed. Set positive to the label that they are the probability of."
                )
            yield problem
