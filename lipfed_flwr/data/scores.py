"""A table of a model's outputs: from its rows to the counts of an audit. It needs no PyTorch."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lipfed_flwr.config.fields import split_list
from lipfed_flwr.config.sections import USUAL_THRESHOLD
from lipfed_flwr.config.settings import AuditSettings
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.files import TABLE_FILE, visible_entries
from lipfed_flwr.data.grouping import group_indices, parse_group_by
from lipfed_flwr.data.layouts import NamesFound
from lipfed_flwr.data.left_out import LeftOut
from lipfed_flwr.data.names import Names, key_of, positions, tidy, vocabulary
from lipfed_flwr.data.tables.reading.sheet import Sheet, read_sheet, sheet_from_frame
from lipfed_flwr.data.tables.reading.values import Kind
from lipfed_flwr.data.tables.site import Roles, Site
from lipfed_flwr.metrics.layout import Layout
from lipfed_flwr.metrics.tally import Floats, Integers, Tally, count_rows

Table = Path | pd.DataFrame


@dataclass(frozen=True)
class ScoredRows:
    """One entry per row. `scores` has the columns that `score_names` names."""

    sites: Names
    labels: Names
    attributes: dict[str, Names]
    people: Names | None = None
    predictions: Names | None = None
    scores: Floats | None = None
    score_names: Sequence[str] = ()

    @staticmethod
    def joined(parts: Sequence["ScoredRows"]) -> "ScoredRows":
        return _combined(parts, np.concatenate)

    def where(self, chosen: NDArray[Any]) -> "ScoredRows":
        return _combined([self], lambda arrays: arrays[0][chosen])

    def names(self) -> NamesFound:
        attributes = {column: distinct(values) for column, values in self.attributes.items()}
        return NamesFound(labels=distinct(self.labels), attributes=attributes)

    def count(self, layout: Layout, threshold: float | None, edges: Floats | None) -> Tally:
        """Without `edges`, the scores only make the decisions."""
        labels, scores = positions(self.labels, layout.labels), self._scores_for(layout)
        if (labels < 0).any():
            raise InputError(
                f"The model knows the labels {listing(layout.labels)}, but the data also has "
                f"{listing(distinct(self.labels[labels < 0]))}. Spell them alike, or remove those rows."
            )
        if self.predictions is not None:
            predictions = _known_predictions(self.predictions, layout)
        elif scores is not None and layout.is_binary:
            is_positive = scores >= (USUAL_THRESHOLD if threshold is None else threshold)
            predictions = np.where(is_positive, layout.positive, 1 - layout.positive)
        else:
            predictions = np.argmax(np.asarray(scores), axis=1)
        values = [(positions(self.attributes[c], v), len(v)) for c, v in layout.attributes.items()]
        return count_rows(
            layout,
            positions(self.sites, layout.clients),
            group_indices(labels, values),
            predictions,
            None if edges is None else scores,
            None if self.people is None else pd.factorize(self.people, sort=True)[0],
            edges=edges,
        )

    def _scores_for(self, layout: Layout) -> Floats | None:
        """Return the positive label's scores or, with more labels, a column for each."""
        if self.scores is None:
            return None
        if len(self.score_names) == 1 and layout.is_binary:
            return self.scores[:, 0]
        owners = [_label_named_in(name, layout.labels) for name in self.score_names]
        if sorted(owners) != list(range(len(layout.labels))):
            raise InputError(
                f"There are {len(layout.labels)} labels: {listing(layout.labels)}. So score needs a "
                f"column for each, whose name ends in that label, as in p_{layout.labels[0]}. Or set "
                "prediction in its place. If there should be two labels, correct the others."
            )
        ordered = self.scores[:, np.argsort(owners)]
        return ordered[:, layout.positive] if layout.is_binary else ordered


def _combined(parts: Sequence[ScoredRows], combine: Callable[[list[Any]], Any]) -> ScoredRows:
    first = parts[0]
    arrays = [name for name, value in vars(first).items() if isinstance(value, np.ndarray)]
    attributes = {name: combine([p.attributes[name] for p in parts]) for name in first.attributes}
    whole = {name: combine([vars(part)[name] for part in parts]) for name in arrays}
    return replace(first, attributes=attributes, **whole)


def distinct(names: Names) -> list[str]:
    return vocabulary([Counter(names)])


def _label_named_in(column: str, labels: list[str]) -> int:
    """Return the place of the longest label that ends a name such as p_cat or p(cat), or -1."""
    fitting = [
        (len(label), index)
        for index, label in enumerate(labels)
        if re.search(rf"(?<![^\W_]){re.escape(key_of(label))}[)\]]?$", key_of(column))
    ]
    return max(fitting, default=(0, -1))[1]


def _known_predictions(predictions: Names, layout: Layout) -> Integers:
    """Among many labels a model may name one that no row has, which is an error like any other."""
    places = positions(predictions, layout.labels)
    if (places < 0).mean() > (0 if layout.is_binary else 0.05):
        raise InputError(
            f"The predictions include {listing(distinct(predictions[places < 0]), 4)}, but the labels "
            f"are {listing(layout.labels)}. Spell them alike. For probabilities, set score instead."
        )
    return places


def tables_in(source: Table, left_out: LeftOut) -> Iterator[tuple[str, Table]]:
    """Yield the table, or each one in a folder, with the site that its name stands for."""
    if isinstance(source, pd.DataFrame):
        yield "new data", source
        return
    if not source.is_dir():
        yield (
            tidy(match[1] if (match := TABLE_FILE.fullmatch(source.name)) else source.stem),
            source,
        )
        return
    seen: dict[str, Path] = {}
    for path in visible_entries(source):
        if not (match := TABLE_FILE.fullmatch(path.name)) or path.is_dir():
            left_out.add("files and folders that are not tables", path)
        elif (other := seen.setdefault(key_of(match[1]), path)) != path:
            raise InputError(f"{other} and {path} may hold the same rows. Move or rename one.")
        else:
            yield tidy(match[1]), path
    if not seen:
        raise InputError(
            f"{source} holds no CSV, TSV, Excel or Parquet file. Put one there per site."
        )


def open_sheet(table: Table, settings: AuditSettings, left_out: LeftOut) -> Sheet:
    wanted = [settings.label, settings.client_column, settings.prediction, settings.id_column]
    wanted += [*split_list(settings.score), *(a.name for a in parse_group_by(settings.group_by))]
    names = [name for name in wanted if name]
    if twice := [name for name, times in Counter(map(key_of, names)).items() if times > 1]:
        raise InputError(f"The column '{twice[0]}' is named in two settings. Give it one role.")
    if isinstance(table, Path):
        return read_sheet(table, settings, names, left_out)
    keys = set(map(key_of, names))
    used = table.loc[:, [key_of(str(name)) in keys for name in table.columns]]
    is_whole = len(used.columns) >= len(keys)  # else the message should list all the columns
    return sheet_from_frame(used if is_whole else table, "The DataFrame", settings, left_out)


def read_rows(
    sheet: Sheet, site_name: str, settings: AuditSettings, left_out: LeftOut
) -> tuple[ScoredRows, Integers]:
    """Return the rows that can be used, and their places in the sheet."""
    attributes = parse_group_by(settings.group_by)
    roles = Roles(str(settings.label), settings.label_threshold, attributes)
    site = Site(site_name, sheet, roles, np.arange(len(sheet.lines)))
    everyone, score_names = site.rows, split_list(settings.score)

    sites = np.full(len(everyone), site_name, dtype=object)
    if settings.client_column:
        sites = sheet.column(settings.client_column, "client-column").names(everyone)
    labels = site.label_names(everyone)
    predictions = _predictions(site, settings.prediction) if settings.prediction else None
    scores = np.column_stack([_scores(site, name) for name in score_names]) if score_names else None
    for what, is_there in (
        ("site", sites != ""),
        ("label", labels != ""),
        ("prediction", None if predictions is None else predictions != ""),
        ("score", None if scores is None else np.isfinite(scores.sum(axis=1))),
    ):
        if is_there is not None:
            site.keep(is_there[site.rows], f"rows without a {what}", left_out)
            if not len(site.rows):
                raise InputError(
                    f"{sheet.source} has no row with a {what}. Check the columns' names."
                )

    rows, people = site.rows, None
    if settings.id_column:
        people = sheet.column(settings.id_column, "id-column").names(rows)
        if len(nameless := rows[people == ""]):
            left_out.note(
                "Rows without an id, each taken for one person",
                sheet.place(nameless[0]),
                len(nameless),
            )
            people[people == ""] = [sheet.place(row) for row in nameless]
    return ScoredRows(
        sites[rows],
        labels[rows],
        {attribute.name: site.attribute_names(attribute, rows) for attribute in attributes},
        people,
        None if predictions is None else predictions[rows],
        None if scores is None else scores[rows],
        score_names,
    ), rows


def _predictions(site: Site, name: str) -> Names:
    """With `label-threshold`, they are numbers on the label's own scale, or else all 0 or 1."""
    column = site.sheet.column(name, "prediction")
    if site.roles.threshold is None:
        return column.names(site.rows)
    values = site.sheet.numbers(column, site.rows, Kind.NUMBER)
    are_classes = np.isin(values[~np.isnan(values)], (0, 1)).all()
    is_above = values > (0.5 if are_classes else site.roles.threshold)
    names = np.array([*site.roles.threshold_labels, ""], dtype=object)
    return names[np.where(np.isnan(values), 2, is_above)]


def _scores(site: Site, name: str) -> Floats:
    column = site.sheet.column(name, "score")
    values = site.sheet.numbers(column, site.rows, Kind.NUMBER)
    if len(outside := np.flatnonzero((values < 0) | (values > 1))):
        raise InputError(
            f"{site.sheet.place(outside[0])}, column '{name}': the score {values[outside[0]]:g} is not "
            "between 0 and 1. Give probabilities, not percentages or logits, or set prediction instead."
        )
    return values
