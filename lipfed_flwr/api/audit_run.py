"""Applying a run's model to other data, for an audit."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lipfed_flwr.api.predict import outputs_for
from lipfed_flwr.api.results import Run
from lipfed_flwr.api.serving import Serving
from lipfed_flwr.config.audit import LOCAL, audit_settings
from lipfed_flwr.config.catalog import DATASETS
from lipfed_flwr.config.fields import spelled
from lipfed_flwr.config.resolve import by_setting_name, is_unset
from lipfed_flwr.config.sections import TableSettings
from lipfed_flwr.config.settings import AuditSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.files import visible_entries
from lipfed_flwr.core.problems import Problem, Problems
from lipfed_flwr.core.schema import CategoryColumn
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.examples import Features
from lipfed_flwr.data.layouts import NamesFound
from lipfed_flwr.data.names import Names, key_of, positions, tidy
from lipfed_flwr.data.scores import ScoredRows, by_site, distinct, scored_rows
from lipfed_flwr.data.splitting import SIDE_NAMES
from lipfed_flwr.data.tables.encoding import cells_of
from lipfed_flwr.data.tables.finding import Source, as_source, find_sites, is_folder
from lipfed_flwr.data.tables.frames import takes_frames
from lipfed_flwr.data.tables.reading.sheet import Sheet
from lipfed_flwr.data.tables.site import Site
from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.falls import find_falls
from lipfed_flwr.metrics.intervals import Figure
from lipfed_flwr.metrics.layout import Layout
from lipfed_flwr.metrics.performance import largest_effect, performance
from lipfed_flwr.storage.trained_on import TrainedOn, file_checksums, gap_places, sketch

_Part = tuple[ScoredRows, Indices, list[Problem]]
"""One site's rows in one file, their sketches, and their problems."""


def settings_for(run: Run, given: Mapping[str, Any]) -> AuditSettings:
    """The run's own settings hold unless they are given."""
    given = {name: v for name, v in by_setting_name(given).items() if not is_unset(v)}
    if misplaced := given.keys() & {"score", "prediction", "score_scale"}:
        raise InputError(f"Leave out {spelled(min(misplaced))}: the run's model supplies it.")
    if "threshold" in given and len(run.task.labels) != 2:
        raise InputError("threshold goes with two labels. Leave it out.")
    reads_tables = bool(run.task.table or run.setting("path_column") or run.task.checksum)
    if not reads_tables and given.keys() & {"group_by", "id_column", "client_column"}:
        raise InputError("A folder of files has no columns. Leave out the settings that name one.")
    own = by_setting_name(run.settings).items()
    dropped = ("out", "accept", "sheet", "threshold", *(() if reads_tables else ("group_by",)))
    settings = audit_settings({n: v for n, v in own if n in LOCAL and n not in dropped} | given)
    if run.task.table and not settings.label:
        raise InputError("Set label to the column with the true outcome.")
    return settings


class NewData:
    """The cases that a run is audited on, and how they compare with the run's own."""

    def __init__(self, run: Run, settings: AuditSettings, console: Console) -> None:
        self._run, self._settings, self._console = run, settings, console
        self._record, self._problems = TrainedOn.read(run.path, len(run.task.clients)), Problems()
        self._columns = run.task.table.used_columns if run.task.table else []
        self._gaps: Counter[tuple[str, str]] = Counter()
        """Missing cells, by the key of the site and the column."""
        self._rows: Counter[str] = Counter()

    def source_of(self, data: Any) -> Source | str:
        """Return a table or a path, or else the name of a function."""
        if not DATASETS[dataset := self._run.settings["dataset"]].is_function:
            return as_source(data)
        from lipfed_flwr.api.function_inputs import function_name  # imports PyTorch

        return function_name(data, dataset)

    def read(
        self, data: Source | str, own_site: str | None
    ) -> tuple[dict[str, ScoredRows], list[Problem]]:
        """Return each site's rows with the model's outputs, and the problems still to be confirmed."""
        models = self._run._models(own_site)
        if isinstance(data, str):
            read = [*self._of_function(models, data)]
        elif self._run.task.table or (models.settings.path_column and not is_folder(data)):
            read = [*self._of_tables(models, data)]
        elif isinstance(data, Path) and data.is_dir():
            read = [*self._of_folders(models, data)]
        else:
            raise InputError(
                f"This model takes {models.settings.dataset}. Set data to a folder of SITE/LABEL/*."
            )
        self._problems.tell(self._console.warn)
        models.warn(self._console)
        parts, sketches, own = zip(*read, strict=True)
        if self._settings.threshold is not None:
            parts = tuple(replace(part, predictions=None) for part in parts)
        sites = by_site(parts)
        found = [problem for each in own for problem in each]
        return sites, [*self._trained_on(data, parts, np.concatenate(sketches)), *found]

    def _trained_on(
        self, data: Source | str, parts: tuple[ScoredRows, ...], sketches: Indices
    ) -> list[Problem]:
        record, old = self._record, Path(self._run.settings["data"])
        if record.by_client:
            sites = np.concatenate([part.sites for part in parts])
            labels = np.concatenate([positions(p.labels, self._run.task.labels) for p in parts])
            members = {None: np.arange(len(sites))} | pd.Series(sites).groupby(sites).indices
            are_old = record.old_parts(sketches, labels, [*map(np.asarray, members.values())])
            found = [site for site, is_old in zip(members, are_old, strict=True) if is_old]
            if found:  # None stands for all the data
                named = [Problem("trained-on", str(site)) for site in found if site]
                return named or [Problem("trained-on")]
        elif isinstance(data, str):  # a run that scored its own test sets meets those again
            is_old = data == self._run.settings["dataset"] and not self._run.task.has_split_folders
            return [Problem("trained-on")] * is_old
        elif isinstance(data, Path) and data.resolve().is_relative_to(old.resolve()):
            return [Problem("trained-on")]
        if isinstance(data, str) or not record.files:
            return []
        name = takes_frames(lambda data: str(data))(data=data)
        return [Problem("trained-on")] if record.files & file_checksums(name) else []

    def _outputs(
        self, models: Serving, sheet: Sheet | None, source: Path, console: Console
    ) -> tuple[pd.DataFrame, Indices]:
        """Return the model's outputs, and each row's sketch."""
        accept, parts = self._settings.accepted, list[Indices]()

        def note(at: Indices, features: Features) -> None:
            parts.append(np.column_stack([at, sketch(features, self._run.task)]))

        outputs = outputs_for(models, sheet, source, accept, self._problems, console, note)
        sketches = np.concatenate(parts)
        return outputs, sketches[np.argsort(sketches[:, 0]), 1:]

    def _of_tables(self, models: Serving, data: Source) -> Iterator[_Part]:
        """One new site's own file may lack the run's columns for the site and the person."""
        own, settings, console = models.settings, self._settings, self._console
        given = {
            name: getattr(settings, name) for name in TableSettings.model_fields if name in LOCAL
        }
        reading = own.changed(**given, split_column=None, test_after=None)
        is_inherited = settings.client_column == own.client_column
        found = find_sites(data, reading, self._problems, self._columns, is_inherited, console)
        sites = [site.read() for site in console.progress(found, "Reading sites")]
        for sheet, in_sheet in groupby(sites, lambda site: site.sheet):
            first, *others = in_sheet
            models.usual_site = first.name if is_folder(data) else ""
            outputs, sketches = self._outputs(
                models, sheet, Path(sheet.source), here := console.for_one_run()
            )
            for problem in here.problems:
                console.warn(problem if others else replace(problem, site=first.name))
            # The run's privacy was for its own records. These are counted exactly, people too.
            is_absent = settings.id_column == own.id_column and not sheet.has(own.id_column)
            changes = {"dp_epsilon": None, "dp_total_epsilon": None}
            sheet.settings = sheet.settings.changed(
                **changes | ({"id_column": None} if is_absent else {})
            )
            for site in (first, *others):
                site.rows = site.rows[outputs.index.get_indexer(pd.Index(site.rows)) >= 0]
                rows, problems = scored_rows(site, settings)
                self._count_gaps(site)
                places = outputs.index.get_indexer(pd.Index(site.rows))
                yield _with_outputs(rows, outputs.iloc[places]), sketches[places], problems

    def _of_function(self, models: Serving, function: str) -> Iterator[_Part]:
        from lipfed_flwr.api.function_inputs import scored_items

        names = {"group_by": self._settings.group_by, "id_column": self._settings.id_column}
        settings = models.settings.changed(**names)
        rows, sketches = scored_items(models, function, settings, self._console, labelled=True)
        rows.sites[rows.sites == ""] = "new data"
        for at in pd.Series(rows.sites).groupby(rows.sites).indices.values():
            yield rows.where(np.asarray(at)), sketches[at], []

    def _of_folders(self, models: Serving, data: Path) -> Iterator[_Part]:
        outputs, sketches = self._outputs(models, None, data, self._console)
        rows = _with_outputs(ScoredRows(*_folders(outputs["file"], data, self._run), {}), outputs)
        names = distinct(rows.sites)
        known = {*map(key_of, (*names, *self._run.task.labels)), *SIDE_NAMES}
        facts = {"least": "1", "what": "usable file"}
        folders = (tidy(entry.name) for entry in visible_entries(data) if entry.is_dir())
        lost = [
            Problem("lost-site", name, facts=facts) for name in folders if key_of(name) not in known
        ]
        places = positions(rows.sites, names)
        for k in range(len(names)):
            yield rows.where(places == k), sketches[places == k], [] if k else lost

    def _count_gaps(self, site: Site) -> None:
        rules = self._run.task.table.columns if self._run.task.table else {}
        self._rows[key_of(site.name)] += len(site.rows)
        for name in self._columns:
            cells = cells_of(site.sheet, site.rows, name, rules[name])
            is_missing = cells == "" if isinstance(rules[name], CategoryColumn) else np.isnan(cells)
            self._gaps[key_of(site.name), name] += int(is_missing.sum())

    def compared(self, new: Evidence) -> dict[str, Any]:
        """Return the summary's entries on what has fallen since the run's test, and what cannot be told."""
        layout, old = new.layout, self._run.evidence
        known = {key_of(name): k for k, name in enumerate(old.layout.clients)}
        places = {name: known.get(key_of(name)) for name in layout.clients}
        metrics = ["auc", *["observed_over_expected"] * layout.is_binary]
        usual = (
            performance(old)
            if old.layout.positive == layout.positive
            else {"auc": performance(old)["auc"]}
        )
        lacking = [metric for metric in metrics if np.isnan(usual.get(metric, Figure()).value)]
        metrics = [metric for metric in metrics if metric not in lacking]
        metrics += (
            ["balanced_accuracy"] if "auc" in lacking and self._settings.threshold is None else []
        )

        def figure(evidence: Evidence, metric: str, clients: Any) -> dict[str | None, Figure]:
            return {None: performance(evidence, clients)[metric]}

        falls = [
            fall
            for metric in metrics
            for fall in find_falls(
                metric, partial(figure, old, metric), partial(figure, new, metric), places
            )
        ]
        rows, gaps = self._gaps_in_the_run()
        now = {c: np.array([self._gaps[key_of(site), c] for site in places]) for c in gaps}
        before, after = (
            partial(_filled, old, rows, gaps),
            partial(_filled, new, np.array([self._rows[key_of(site)] for site in places]), now),
        )
        for fall in find_falls("filled", before, after, places):
            # An exact share would tell a site's rows, and so those of its hidden subgroups.
            rough = {when: round(20 * fall[when]) / 20 for when in ("before", "now")}
            falls.append(fall | rough if new.fewest else fall)
        lacking += ["filled"] if len(gaps) < len(self._columns) else []
        return {"falls": falls, "not_compared": lacking}

    def _gaps_in_the_run(self) -> tuple[Indices, dict[str, Indices]]:
        """Return each client's rows, and its missing cells in the columns for which they are known."""
        run, record = self._run, self._record
        places, rows = gap_places(run.task.table), run.evidence.tally.count.sum(axis=1)
        # A schema from a file may leave gaps unmarked.
        complete = (
            [] if run.setting("schema_file") else [c for c in self._columns if c not in places]
        )
        gaps = dict.fromkeys(complete, np.zeros_like(rows))
        if len(record.by_client) < len(rows):
            return rows, gaps
        stored = np.array([arrays["gaps"] for arrays in record.by_client]).T
        return record.rows, gaps | dict(zip(places, stored, strict=True))


def _filled(
    evidence: Evidence, rows: Indices, gaps: dict[str, Indices], clients: Any
) -> dict[str | None, Figure]:
    total, effect = max(rows[clients].sum(), 1), largest_effect(evidence, clients)
    return {
        c: Figure.of_share(1 - n[clients].sum() / total, total / effect) for c, n in gaps.items()
    }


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
            f"{folder.joinpath(*loose)} has no label. Put each file in SITE/LABEL/, or for one site "
            f"in LABEL/. The model's labels are {listing(run.task.labels)}."
        )
    sites, names = (np.array([tidy(parts[i]) for parts in paths], dtype=object) for i in (0, 1))
    return sites, names


def names_of(run: Run, settings: AuditSettings) -> NamesFound | None:
    """Return the run's own names, if the audit groups its cases in the same way."""
    if (settings.group_by or "auto") != run.settings["group-by"]:
        return None
    values = {
        column: dict.fromkeys(own, 0) for column, own in run.evidence.layout.attributes.items()
    }
    return NamesFound(labels={}, attributes=values)


def reference_for(run: Run, layout: Layout, settings: AuditSettings) -> Evidence | None:
    """A single site is compared with the run's own test counts, if those are counts of the same."""
    own = run.evidence
    is_alike = own.layout.groups == layout.groups and own.layout.positive == layout.positive
    if len(layout.clients) > 1 or not is_alike or settings.threshold is not None:
        return None
    return replace(own, hide_below=max(own.hide_below, settings.hide_below))
