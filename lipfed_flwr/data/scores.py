"""A table of a model's outputs: from its rows to the counts of an audit. It needs no PyTorch."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lipfed_flwr.config.fields import split_list
from lipfed_flwr.config.sections import USUAL_THRESHOLD
from lipfed_flwr.config.settings import AuditSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.problems import Problems
from lipfed_flwr.data.grouping import group_indices, parse_group_by
from lipfed_flwr.data.layouts import NamesFound
from lipfed_flwr.data.names import Names, key_of, positions, vocabulary
from lipfed_flwr.data.splitting import number_people
from lipfed_flwr.data.tables.finding import Source, find_sites, site_at_node
from lipfed_flwr.data.tables.reading.values import Kind
from lipfed_flwr.data.tables.site import Site
from lipfed_flwr.metrics.layout import Layout
from lipfed_flwr.metrics.tally import Floats, Integers, Tally, count_rows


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
        if not any(len(part.sites) for part in parts):
            raise InputError(
                "No row has both a label and a model's output. Check the columns' names."
            )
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
            number_people(self.people),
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


def read_scores(
    source: Source, settings: AuditSettings, console: Console, node: str | None = None
) -> ScoredRows:
    """Read a model's outputs at all sites, or at one node."""
    outputs, problems = [settings.prediction, *split_list(settings.score)], Problems()
    source = _used_columns(source, settings, outputs)
    if node:
        assert isinstance(source, Path)
        sites = [site_at_node(source, node, settings, problems, outputs)]
    else:
        found = find_sites(source, settings, problems, outputs, console=console)
        sites = [site.read() for site in console.progress(found, "Reading files")]
    rows = ScoredRows.joined([scored_rows(site, settings) for site in sites])
    problems.tell(console.warn)
    return rows


def _used_columns(source: Source, settings: AuditSettings, outputs: list[str | None]) -> Source:
    """Refuse a column with two roles, and spare a DataFrame's other columns from being read."""
    names = [settings.label, settings.client_column, settings.id_column, *outputs]
    names += [attribute.name for attribute in parse_group_by(settings.group_by)]
    keys = Counter(key_of(name) for name in names if name)
    if twice := [name for name, times in keys.items() if times > 1]:
        raise InputError(f"The column '{twice[0]}' is named in two settings. Give it one role.")
    if isinstance(source, Path):
        return source
    used = source.loc[:, [key_of(str(name)) in keys for name in source.columns]]
    return used if len(used.columns) >= len(keys) else source  # the message then lists them all


def scored_rows(site: Site, settings: AuditSettings) -> ScoredRows:
    """Return the rows that can be used. The site is left with those alone."""
    score_names, predictions, scores = split_list(settings.score), None, None
    site.keep_labelled()
    if settings.prediction:
        site.keep_those_with("prediction", _predictions(site, settings.prediction) != "")
    for name in score_names:
        site.keep_those_with("score", np.isfinite(_scores(site, name)))
    if settings.prediction:
        predictions = _predictions(site, settings.prediction)
    if score_names:
        scores = np.column_stack([_scores(site, name) for name in score_names])
    rows, people = site.rows, site.ids(site.rows)
    if people is not None and len(nameless := rows[people == ""]):
        site.sheet.problems.add("no-id", site.sheet.place(nameless[0]), len(nameless))
    return ScoredRows(
        np.full(len(rows), site.name, dtype=object),
        site.label_names(rows),
        {a.name: site.attribute_names(a, rows) for a in site.roles.attributes},
        people,
        predictions,
        scores,
        score_names,
    )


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
            f"{site.sheet.place(site.rows[outside[0]])}, column '{name}': the score "
            f"{values[outside[0]]:g} is not between 0 and 1. Give probabilities, not percentages or "
            "logits, or set prediction instead."
        )
    return values
