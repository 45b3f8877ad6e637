"""Applying a run's model to other data, for an audit."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lipfed_flwr.api.predict import outputs_for
from lipfed_flwr.api.results import Run
from lipfed_flwr.api.serving import Serving
from lipfed_flwr.config.audit import LOCAL, audit_settings
from lipfed_flwr.config.resolve import by_setting_name, is_unset
from lipfed_flwr.config.sections import TableSettings
from lipfed_flwr.config.settings import AuditSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.problems import Problem, Problems, confirmed
from lipfed_flwr.data.layouts import NamesFound
from lipfed_flwr.data.loading import refuse_new_inputs
from lipfed_flwr.data.names import Names, key_of, tidy
from lipfed_flwr.data.scores import (
    ScoredRows,
    scored_rows,
)
from lipfed_flwr.data.splitting import SIDE_NAMES
from lipfed_flwr.data.tables.finding import Source, find_sites, is_folder
from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.layout import Layout


def settings_for(run: Run, given: Mapping[str, Any]) -> AuditSettings:
    """The run's own settings hold unless they are given."""
    refuse_new_inputs(run.settings["dataset"])
    given = {name: v for name, v in by_setting_name(given).items() if not is_unset(v)}
    if misplaced := given.keys() & {"score", "prediction"}:
        raise InputError(f"Leave out {min(misplaced)}: the run's model supplies it.")
    if "threshold" in given and len(run.task.labels) != 2:
        raise InputError("threshold goes with two labels. Leave it out.")
    reads_tables = bool(run.task.table or run.setting("path_column"))
    if not reads_tables and given.keys() & {"group_by", "id_column", "client_column"}:
        raise InputError("A folder of images has no columns. Leave out the settings that name one.")
    own = by_setting_name(run.settings).items()
    dropped = ("out", "accept", "sheet", "threshold", *(() if reads_tables else ("group_by",)))
    settings = audit_settings({n: v for n, v in own if n in LOCAL and n not in dropped} | given)
    if run.task.table and not settings.label:
        raise InputError("Set label to the column with the true outcome.")
    return settings


def read_outputs(
    run: Run, data: Source, own_site: str | None, settings: AuditSettings, console: Console
) -> ScoredRows:
    trained_on, problems = Path(run.settings["data"]), Problems()
    if isinstance(data, Path) and data.resolve().is_relative_to(trained_on.resolve()):
        console.warn(*confirmed([Problem("trained-on")], settings.accepted))
    models = run._models(own_site)
    if run.task.table or (models.settings.path_column and not is_folder(data)):
        rows = _of_tables(models, data, settings, problems, console)
    elif isinstance(data, Path) and data.is_dir():
        outputs = outputs_for(models, None, data, settings.accepted, problems, console)
        rows = _with_outputs(ScoredRows(*_folders(outputs["file"], data, run), {}), outputs)
    else:
        raise InputError("This model takes images. Set data to a folder of SITE/LABEL/* images.")
    problems.tell(console.warn)
    models.warn(console)
    return rows if settings.threshold is None else replace(rows, predictions=None)


def _of_tables(
    models: Serving, data: Source, settings: AuditSettings, problems: Problems, console: Console
) -> ScoredRows:
    """One new site's own file may lack the run's columns for the site and the person."""
    own = models.settings
    given = {name: getattr(settings, name) for name in TableSettings.model_fields if name in LOCAL}
    reading = own.changed(**given, split_column=None, test_after=None)
    features = models.task.table.used_columns if models.task.table else []
    is_inherited = settings.client_column == own.client_column
    found = find_sites(data, reading, problems, features, is_inherited, console)
    sites = [site.read() for site in console.progress(found, "Reading sites")]
    if settings.id_column == own.id_column and not all(s.sheet.has(own.id_column) for s in sites):
        settings = settings.changed(id_column=None)
    parts = []
    for sheet, in_sheet in groupby(sites, lambda site: site.sheet):
        first, *others = in_sheet
        models.usual_site = first.name if is_folder(data) else ""
        here = console.for_one_run()
        outputs = outputs_for(models, sheet, Path(sheet.source), settings.accepted, problems, here)
        for problem in here.problems:
            console.warn(problem if others else replace(problem, site=first.name))
        for site in (first, *others):
            site.rows = site.rows[outputs.index.get_indexer(pd.Index(site.rows)) >= 0]
            parts.append(_with_outputs(scored_rows(site, settings), outputs.loc[site.rows]))
    return ScoredRows.joined(parts)


def _with_outputs(rows: ScoredRows, outputs: pd.DataFrame) -> ScoredRows:
    scores, predictions = outputs.iloc[:, 2:], outputs["prediction"].to_numpy(object)
    return replace(rows, predictions=predictions, scores=scores.to_numpy(), score_names=[*scores])


def _folders(files: "pd.Series[str]", folder: Path, run: Run) -> tuple[Names, Names]:
    """Return each image's site and label. A folder of LABEL/* is one site."""
    paths = [Path(file).relative_to(folder).parts for file in files]
    labels = set(map(key_of, run.task.labels))
    paths = [
        tuple(p for p in parts if key_of(p) not in SIDE_NAMES.keys() - labels) for parts in paths
    ]
    if all(key_of(parts[0]) in labels for parts in paths):
        paths = [(folder.resolve().name, *parts) for parts in paths]
    if loose := next((parts for parts in paths if len(parts) < 3), None):
        raise InputError(
            f"{folder.joinpath(*loose)} has no label. Put each image in SITE/LABEL/, or for one site "
            f"in LABEL/. The model's labels are {listing(run.task.labels)}."
        )
    sites, names = (np.array([tidy(parts[i]) for parts in paths], dtype=object) for i in (0, 1))
    return sites, names


def names_of(run: Run, settings: AuditSettings) -> NamesFound | None:
    """Return the run's own names, if the audit groups its cases in the same way."""
    if (settings.group_by or "auto") != run.settings["group-by"]:
        return None
    return NamesFound(labels=run.task.labels, attributes=run.evidence.layout.attributes)


def reference_for(run: Run, layout: Layout, settings: AuditSettings) -> Evidence | None:
    """A single site is compared with the run's own test counts, if those are counts of the same."""
    own = run.evidence
    is_alike = own.layout.groups == layout.groups and own.layout.positive == layout.positive
    if len(layout.clients) > 1 or not is_alike or settings.threshold is not None:
        return None
    return replace(own, hide_below=settings.hide_below)
