"""Applying a run's model to other data, for an audit."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import compress, groupby
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lipfed_flwr.api.results import Run
from lipfed_flwr.config.audit import LOCAL, audit_settings
from lipfed_flwr.config.fields import spelled
from lipfed_flwr.config.resolve import by_setting_name, is_unset
from lipfed_flwr.config.sections import TableSettings
from lipfed_flwr.config.settings import AuditSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.files import visible_entries
from lipfed_flwr.core.problems import Problem
from lipfed_flwr.core.schema import CategoryColumn
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.names import key_of, positions, tidy
from lipfed_flwr.data.scores import ScoredRows, by_site, scored_rows
from lipfed_flwr.data.splitting import SIDE_NAMES
from lipfed_flwr.data.tables.encoding import cells_of
from lipfed_flwr.data.tables.finding import Source, find_sites, is_folder
from lipfed_flwr.data.tables.frames import takes_frames
from lipfed_flwr.data.tables.site import Site
from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.falls import find_falls
from lipfed_flwr.metrics.intervals import Figure
from lipfed_flwr.metrics.layout import Layout
from lipfed_flwr.metrics.performance import largest_effect, performance
from lipfed_flwr.storage.trained_on import TrainedOn, file_checksums, gap_places, sketch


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
    """The cases that a run is audited on, and how they compare with the run's own.

    `sites` has each site's rows with the model's outputs. `problems` are still to be confirmed.
    """

    def __init__(
        self, run: Run, data: Any, site: str | None, settings: AuditSettings, console: Console
    ) -> None:
        self.run, self._settings = run, settings
        self._model = run._predictor(console, site=site, accept=settings.accept)
        self._model.sketch = partial(sketch, task=run.task)
        self._record = TrainedOn.read(run.path, len(run.task.clients))
        self._columns = run.task.table.used_columns if run.task.table else []
        self._rows: Counter[str] = Counter()
        self._gaps: Counter[tuple[str, str]] = Counter()
        """Missing cells, by the key of the site and the column."""
        self._parts: list[ScoredRows] = []
        self._sketches: list[Indices] = []
        self.problems: list[Problem] = []
        self.source = source = self._model.source_of(data)
        if isinstance(source, str):
            self._read_function(source)
        elif run.task.table or (run.setting("path_column") and not is_folder(source)):
            self._read_tables(source)
        elif isinstance(source, Path) and source.is_dir():
            self._read_folders(source)
        else:
            kind = run.settings["dataset"]
            raise InputError(f"This model takes {kind}. Set data to a folder of SITE/LABEL/*.")
        self._model.warn()
        self.sites = by_site(self._parts)

    def _read_tables(self, data: Source) -> None:
        """One new site's own file may lack the run's columns for the site and the person."""
        model, settings = self._model, self._settings
        own, console = model.settings, model.console
        given = settings.model_dump(include=TableSettings.model_fields.keys() & LOCAL)
        reading = own.changed(**given, split_column=None, test_after=None)
        is_inherited = settings.client_column == own.client_column
        found = find_sites(data, reading, model.problems, self._columns, is_inherited, console)
        every = [site.read() for site in console.progress(found, "Reading sites")]
        for sheet, in_sheet in groupby(every, lambda site: site.sheet):
            sites = [*in_sheet]
            model.usual_site = sites[0].name if len(sites) == 1 else ""
            outputs = model.of_table(sheet, Path(sheet.source))
            # The run's privacy was for its own records. These are counted exactly, people too.
            sheet.settings = sheet.settings.changed(dp_epsilon=None, dp_total_epsilon=None)
            if settings.id_column == own.id_column and not sheet.has(own.id_column):
                sheet.settings = sheet.settings.changed(id_column=None)
            parts = []
            for site in sites:
                site.rows = site.rows[outputs.index.get_indexer(pd.Index(site.rows)) >= 0]
                rows, problems = scored_rows(site, settings)
                parts.append((rows, outputs.index.get_indexer(pd.Index(site.rows))))
                self.problems += problems
                self._count_gaps(site)
            self._add(parts, outputs)

    def _read_function(self, function: str) -> None:
        names = self._settings.model_dump(include={"group_by", "id_column"})
        settings = self._model.settings.changed(**names)
        outputs, items = self._model.of_function(function, settings, labelled=True)
        sites = outputs["site"].replace("", "new data").to_numpy(object)
        self._add_each_site(ScoredRows(sites, items.labels, items.attributes, items.ids), outputs)

    def _read_folders(self, folder: Path) -> None:
        """A folder of LABEL/* is one site. Folders such as `train` are passed over."""
        outputs = self._model.of_files(folder)
        labels = set(map(key_of, self.run.task.labels))
        sides = SIDE_NAMES.keys() - labels
        paths = []
        for file in outputs["file"]:
            below = Path(file).relative_to(folder).parts
            paths.append([tidy(part) for part in below if key_of(part) not in sides])
        if all(key_of(parts[0]) in labels for parts in paths):
            paths = [[tidy(folder.resolve().name), *parts] for parts in paths]
        if loose := next((parts for parts in paths if len(parts) < 3), None):
            raise InputError(
                f"{folder.joinpath(*loose)} has no label. Put each file in SITE/LABEL/, or for one "
                f"site in LABEL/. The model's labels are {listing(self.run.task.labels)}."
            )
        sites, names = np.array([parts[:2] for parts in paths], object).T
        self._add_each_site(ScoredRows(sites, names, {}), outputs)
        known = {*map(key_of, set(sites)), *labels, *sides}
        for entry in visible_entries(folder):
            if entry.is_dir() and key_of(entry.name) not in known:
                facts = {"least": "1", "what": "usable file"}
                self.problems.append(Problem("lost-site", tidy(entry.name), facts=facts))

    def _add_each_site(self, rows: ScoredRows, outputs: pd.DataFrame) -> None:
        members = map(np.asarray, outputs.groupby(rows.sites).indices.values())
        self._add([(rows.where(at), at) for at in members], outputs)

    def _add(self, parts: list[tuple[ScoredRows, Indices]], outputs: pd.DataFrame) -> None:
        """Each part is one site's rows, and their places among the outputs."""
        names = self._model.score_names
        scores, sketches = outputs[names].to_numpy(), outputs[["checksum", "gaps"]].to_numpy()
        predictions = outputs["prediction"].to_numpy(object)
        for rows, at in parts:
            said = predictions[at] if self._settings.threshold is None else None
            self._parts.append(
                replace(rows, predictions=said, scores=scores[at], score_names=names)
            )
            self._sketches.append(sketches[at])

    def _count_gaps(self, site: Site) -> None:
        rules = self.run.task.table.columns if self.run.task.table else {}
        self._rows[key_of(site.name)] += len(site.rows)
        for name in self._columns:
            cells = cells_of(site.sheet, site.rows, name, rules[name])
            is_missing = cells == "" if isinstance(rules[name], CategoryColumn) else np.isnan(cells)
            self._gaps[key_of(site.name), name] += int(is_missing.sum())

    def trained_on(self) -> list[Problem]:
        """Find the sites whose rows the run trained on, or else that it had the data as a whole."""
        is_old = self._is_the_runs_source()
        if self._record.by_client:
            sites = np.concatenate([part.sites for part in self._parts])
            labels = np.concatenate(
                [positions(p.labels, self.run.task.labels) for p in self._parts]
            )
            members = pd.Series(sites).groupby(sites).indices
            parts = [np.arange(len(sites)), *map(np.asarray, members.values())]
            whole, *each = self._record.old_parts(np.concatenate(self._sketches), labels, parts)
            if any(each):
                return [Problem("trained-on", str(site)) for site in compress(members, each)]
            is_old |= whole
        return [Problem("trained-on")] if is_old else []

    def _is_the_runs_source(self) -> bool:
        """Its name or its path counts only if the run kept no checksums of rows."""
        run, data, record = self.run, self.source, self._record
        if isinstance(data, str):  # a run that scored its own test sets meets those again
            is_same = data == run.settings["dataset"] and not run.task.has_split_folders
            return is_same and not record.by_client
        old = Path(run.settings["data"]).resolve()
        if not record.by_client and isinstance(data, Path) and data.resolve().is_relative_to(old):
            return True
        name = takes_frames(lambda data: str(data))
        return bool(record.files and record.files & file_checksums(name(data=data)))

    def reference(self, layout: Layout) -> Evidence | None:
        """A single site is compared with the run's own test counts, if those count the same."""
        own = self.run.evidence
        is_alike = own.layout.groups == layout.groups and own.layout.positive == layout.positive
        if len(layout.clients) > 1 or not is_alike or self._settings.threshold is not None:
            return None
        return replace(own, hide_below=max(own.hide_below, self._settings.hide_below))

    def compared(self, new: Evidence) -> dict[str, Any]:
        """Return the summary's entries on what has fallen since the run, and what cannot be told."""
        layout, old = new.layout, self.run.evidence
        known = {key_of(name): k for k, name in enumerate(old.layout.clients)}
        places = {name: known.get(key_of(name)) for name in layout.clients}
        usual = performance(old)
        if old.layout.positive != layout.positive:
            usual = {"auc": usual["auc"]}
        wanted = ["auc", "observed_over_expected"] if layout.is_binary else ["auc"]
        lacking = [metric for metric in wanted if np.isnan(usual.get(metric, Figure()).value)]
        metrics = [metric for metric in wanted if metric not in lacking]
        if "auc" in lacking and self._settings.threshold is None:
            metrics.append("balanced_accuracy")
        falls: list[dict[str, Any]] = []
        for metric in metrics:
            before, after = partial(_figure, old, metric), partial(_figure, new, metric)
            falls += find_falls(metric, before, after, places)

        rows, gaps = self._gaps_in_the_run()
        sites = [*map(key_of, places)]
        new_rows = np.array([self._rows[site] for site in sites])
        new_gaps = {name: np.array([self._gaps[site, name] for site in sites]) for name in gaps}
        before, after = partial(_filled, old, rows, gaps), partial(_filled, new, new_rows, new_gaps)
        for fall in find_falls("filled", before, after, places):
            # An exact share would tell a site's rows, and so those of its hidden subgroups.
            rough = {when: round(20 * fall[when]) / 20 for when in ("before", "now")}
            falls.append(fall | rough if new.fewest else fall)
        lacking += ["filled"] if len(gaps) < len(self._columns) else []
        return {"falls": falls, "not_compared": lacking}

    def _gaps_in_the_run(self) -> tuple[Indices, dict[str, Indices]]:
        """Return each client's rows, and its missing cells in the columns for which they are known."""
        run, record = self.run, self._record
        places, rows = gap_places(run.task.table), run.evidence.tally.count.sum(axis=1)
        gaps = {}
        if not run.setting("schema_file"):  # which may leave gaps unmarked
            gaps = {name: np.zeros_like(rows) for name in self._columns if name not in places}
        if len(record.by_client) < len(rows):
            return rows, gaps
        stored = np.array([arrays["gaps"] for arrays in record.by_client]).T
        return record.rows, gaps | dict(zip(places, stored, strict=True))


def _figure(evidence: Evidence, metric: str, clients: Any) -> dict[str | None, Figure]:
    return {None: performance(evidence, clients)[metric]}


def _filled(
    evidence: Evidence, rows: Indices, gaps: dict[str, Indices], clients: Any
) -> dict[str | None, Figure]:
    total = max(rows[clients].sum(), 1)
    size = total / largest_effect(evidence, clients)
    return {name: Figure.of_share(1 - n[clients].sum() / total, size) for name, n in gaps.items()}
