"""A table of a model's outputs: from its rows to the counts of an audit. It needs no PyTorch."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import softmax

from lipfed_flwr.config.audit import TOPS
from lipfed_flwr.config.fields import split_list
from lipfed_flwr.config.settings import AuditSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.problems import Problem, Problems
from lipfed_flwr.core.types import Floats, Indices
from lipfed_flwr.data.grouping import group_indices, parse_group_by
from lipfed_flwr.data.layouts import NamesFound, Span, classes_named, label_places
from lipfed_flwr.data.names import Names, key_of, positions, tally, vocabulary
from lipfed_flwr.data.splitting import count_people, number_people
from lipfed_flwr.data.survey import Kind
from lipfed_flwr.data.tables.finding import Source, find_sites, site_at_node
from lipfed_flwr.data.tables.people import is_named_like_id
from lipfed_flwr.data.tables.site import Site
from lipfed_flwr.metrics.counting import count_rows
from lipfed_flwr.metrics.layout import Layout
from lipfed_flwr.metrics.people import people_by
from lipfed_flwr.metrics.tally import Tally

_FEWEST_ROWS, _OTHER_COLUMNS, _ROUNDING = 3, 16, 1e-4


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
            cause = (
                "No site has a label and a model's output for as many people as hide-below asks. Check "
                "those columns and client-column, or join tiny sites into larger ones."
            )
            raise InputError(cause).sent_as(cause)
        if any(part.people is not None for part in parts):
            parts = [
                replace(p, people=np.full(len(p.sites), "", object)) if p.people is None else p
                for p in parts
            ]
        return _combined(parts, np.concatenate) if parts[1:] else parts[0]

    def where(self, chosen: NDArray[Any]) -> "ScoredRows":
        return _combined([self], lambda arrays: arrays[0][chosen])

    def names(self, fewest: int = 0) -> NamesFound:
        columns = [self.labels, *self.attributes.values()]
        labels, *values = self._shared(columns, fewest) if fewest > 1 else map(tally, columns)
        span = None if self.scores is None else _span_of(self.scores)
        attributes = dict(zip(self.attributes, values, strict=True))
        return NamesFound.model_construct(
            labels=labels, attributes=attributes, span=span, fewest=fewest if fewest > 1 else 0
        )

    def _shared(self, columns: list[Names], fewest: int) -> Iterator[Counter[str]]:
        """Yield the names that `fewest` people share. A total would tell the rows of a small
        subgroup, so only those of the others are counted."""
        people, cells, found = number_people(self.people), np.zeros(len(self.labels), int), []
        for column in columns:
            codes, spellings = pd.factorize(column)
            names = vocabulary([Counter(dict(zip(spellings, np.bincount(codes), strict=True)))])
            found.append((names, places := positions(np.asarray(spellings), names)[codes]))
            cells = pd.factorize(cells * len(names) + places)[0] if found[1:] else places
        is_shown = (people_by(cells, people) >= fewest)[cells]
        for names, places in found:
            rows = np.bincount(places, is_shown).astype(int).clip(fewest).tolist()
            shared = np.flatnonzero(people_by(places, people) >= fewest)
            yield Counter({names[place]: rows[place] for place in shared})

    def count(
        self,
        layout: Layout,
        threshold: float | None,
        edges: Floats | None,
        fewest: int = 0,
        with_small: bool = False,
    ) -> Tally:
        """Without `edges`, the scores only make the decisions."""
        labels, scores = positions(self.labels, layout.labels), self.scores_for(layout)
        if (labels < 0).any():
            raise InputError(
                f"The model knows the labels {listing(layout.labels)}, but the data also has "
                f"{listing(_distinct(self.labels[labels < 0]))}. Spell them alike, or remove those rows."
            )
        if self.predictions is not None:
            predictions = _known_predictions(self.predictions, labels, self.sites, layout.labels)
        elif scores is not None and layout.is_binary:
            is_positive = scores >= (0.5 if threshold is None else layout.scale.to_unit(threshold))
            predictions = np.where(is_positive, layout.positive, 1 - layout.positive)
        else:
            predictions = np.argmax(np.asarray(scores), axis=1)
        values = [(positions(self.attributes[c], v), len(v)) for c, v in layout.attributes.items()]
        starts = np.flatnonzero(np.append(True, self.sites[1:] != self.sites[:-1]))
        is_named = np.all([places >= 0 for places, _ in values], axis=0) if values else None
        return count_rows(
            layout,
            positions(self.sites[starts], layout.clients).repeat(np.diff([*starts, len(labels)])),
            group_indices(labels, [(places.clip(0), size) for places, size in values]),
            predictions,
            None if edges is None else scores,
            number_people(self.people),
            fewest=fewest,
            edges=edges,
            is_named=is_named,
            with_small=with_small,
        )

    def without_rare_labels(self, labels: list[str], fewest: int) -> "ScoredRows":
        """Leave out the rows whose label no site could name. Predicting such a label is an error."""
        if (positions(np.array([*set(self.labels.tolist())], object), labels) >= 0).all():
            return self
        is_rare = (places := positions(self.labels, labels)) < 0
        if is_rare.sum() > max(len(places) / 10, 2 * fewest) or is_rare.all():
            cause = (
                f"Many rows have a label that fewer than {fewest} people at their site share "
                "(hide-below). Check label, merge labels, or set label-threshold to cut a number."
            )
            raise InputError(cause).sent_as(cause)
        rows, rare = self.where(~is_rare), _distinct(self.labels[is_rare])
        if rows.predictions is None:
            return rows
        wrong = np.array(labels, object)[places[~is_rare] - 1]
        is_said = positions(rows.predictions, rare) >= 0
        return replace(rows, predictions=np.where(is_said, wrong, rows.predictions))

    def scores_for(self, layout: Layout) -> Floats | None:
        """Return the positive label's scores or, with more labels, a column for each. All are 0 to 1."""
        if self.scores is None:
            return None
        if len(self.score_names) == 1 and layout.is_binary:
            return np.asarray(layout.scale.to_unit(self.scores[:, 0]))
        owners = np.array(classes_named(self.score_names, layout.labels), dtype=object)
        ordered: Floats = self.scores[:, np.argsort(positions(owners, layout.labels))]
        are_logits = layout.scale.name == "logit"
        ordered = softmax(ordered, axis=1) if are_logits else layout.scale.to_unit(ordered)
        return ordered[:, layout.positive] if layout.is_binary else ordered


def _combined(parts: Sequence[ScoredRows], combine: Callable[[list[Any]], Any]) -> ScoredRows:
    first = parts[0]
    arrays = [name for name, value in vars(first).items() if isinstance(value, np.ndarray)]
    attributes = {name: combine([p.attributes[name] for p in parts]) for name in first.attributes}
    whole = {name: combine([vars(part)[name] for part in parts]) for name in arrays}
    return replace(first, attributes=attributes, **whole)


def _known_predictions(
    predictions: Names, true: Indices, sites: Names, labels: list[str]
) -> Indices:
    """Among many labels a model may name one that no row has, which is an error like any other.

    It is another spelling if a common label is never predicted at that site.
    """
    places = label_places(predictions, labels)
    members = pd.Series(places).groupby(sites).indices if (places < 0).any() else {}
    for site, rows in members.items():
        own = places[rows]
        doubts = min((own < 0).sum(), np.isin(true[rows], own, invert=True).sum())
        if (own < 0).any() and (len(labels) == 2 or doubts > max(2, 0.05 * len(own))):
            unknown = listing(vocabulary([tally(predictions[rows][own < 0])]), 4)
            advice = "Spell them alike. For probabilities, set score instead."
            raise InputError(
                f"At site {site}, the predictions include {unknown}, but the labels are "
                f"{listing(labels)}. {advice}"
            ).sent_as(f"some of its predictions are none of the labels. {advice}")
    return places


def _span_of(scores: Floats) -> Span:
    """Return bounds on the scores. They are 0 or powers of two, so that they quote no row."""
    low, high = (2.0 ** np.ceil(np.log2(x)) if x > 0 else 0 for x in (-scores.min(), scores.max()))
    return 0.0 - float(low), float(high)


def _distinct(names: Names) -> list[str]:
    return vocabulary([Counter(names)])


def by_site(parts: Sequence[ScoredRows]) -> dict[str, ScoredRows]:
    """Join the parts of each site, which may come from several files, and put the sites in order."""
    if not (parts := [part for part in parts if len(part.sites)]):
        ScoredRows.joined(parts)  # refuses
    names = vocabulary([Counter(part.sites[0] for part in parts)])
    found: dict[str, list[ScoredRows]] = {key_of(name): [] for name in names}
    for part in parts:
        found[key_of(part.sites[0])].append(part)
    return {name: ScoredRows.joined(found[key_of(name)]) for name in names}


def read_scores(
    source: Source, settings: AuditSettings, console: Console, node: str | None = None
) -> tuple[dict[str, ScoredRows], list[Problem]]:
    """Read a model's outputs at all sites, or at one node. The problems are the sites' own."""
    outputs, problems = [settings.prediction, *split_list(settings.score)], Problems()
    source = _used_columns(source, settings, outputs)
    if node:
        assert isinstance(source, Path)
        sites = [site_at_node(source, node, settings, problems, outputs)]
    else:
        found = find_sites(source, settings, problems, outputs, console=console)
        sites = [site.read() for site in console.progress(found, "Reading files")]
    parts, own = zip(*(scored_rows(site, settings) for site in sites), strict=True)
    problems.tell(console.warn)
    return by_site(parts), [problem for each in own for problem in each]


def _used_columns(source: Source, settings: AuditSettings, outputs: list[str | None]) -> Source:
    """Refuse a column with two roles, and spare from being read what cannot tell a row's person."""
    names = [settings.label, settings.client_column, settings.id_column, *outputs]
    names += [attribute.name for attribute in parse_group_by(settings.group_by)]
    keys = Counter(key_of(name) for name in names if name)
    if twice := [name for name, times in keys.items() if times > 1]:
        raise InputError(f"The column '{twice[0]}' is named in two settings. Give it one role.")
    if isinstance(source, Path) or not keys.keys() <= {key_of(str(n)) for n in source.columns}:
        return source  # the message then lists all its columns
    if any(name is not None and name not in source for name in source.index.names):
        source = source.reset_index(allow_duplicates=True)
    others = [] if settings.id_column else _telling([*map(str, source.columns)], keys)
    is_used = [
        key_of(str(name)) in keys or (str(name) in others and _may_repeat(column))
        for name, column in source.items()
    ]
    return source.loc[:, is_used]


def _may_repeat(column: "pd.Series[Any]") -> bool:
    return column.dtype.kind not in "iufM" or column.duplicated().sum() > len(column) / 500


def _telling(columns: list[str], used: Collection[str]) -> list[str]:
    """Return where to look for people: in a wide table, at its two ends and in what is named so."""
    others, half = [name for name in columns if key_of(name) not in used], _OTHER_COLUMNS // 2
    return [
        n for k, n in enumerate(others) if not half <= k < len(others) - half or is_named_like_id(n)
    ]


def _find_people(site: Site, settings: AuditSettings, outputs: list[str], has_ties: bool) -> None:
    """One output stands for the features. Alone it tells people only if many rows repeat with their
    label: a model with few inputs has ties too, and so has one that is often certain.
    """
    used = [settings.label, settings.client_column, *(a.name for a in site.roles.attributes)]
    names, keys = site.sheet.names, {key_of(name or "") for name in (*used, *outputs)}
    passed_over = {n for n in names if key_of(n) not in keys} - set(_telling(names, keys))
    site.find_people([*passed_over, *outputs[1 if has_ties else 0 :]])
    if outputs and [*map(key_of, site.person or ())] == [key_of(outputs[0])]:
        pairs = pd.DataFrame({"id": site.ids(), "label": site.labels()})
        sizes = pairs["id"].value_counts()
        if len(pairs.drop_duplicates()) > 1.05 * len(sizes) or (sizes > 1).mean() < 0.25:
            site.person = []


def scored_rows(site: Site, settings: AuditSettings) -> tuple[ScoredRows, list[Problem]]:
    """Return the rows that can be used, and what is wrong with them. The site is left with those."""
    names, said, fewest = split_list(settings.score), settings.prediction, settings.hide_below
    in_file, top = len(site.rows), TOPS.get(settings.score_scale or "probability")
    site.keep_labelled()
    if site.is_stray and not len(site.rows):
        site.sheet.problems.add("stray-site", site.name)
        return _no_rows(), []
    if said:
        site.keep_those_with("prediction", _predictions(site, said) != "")
    for name in names:
        site.keep_those_with("score", np.isfinite(_scores(site, name, top)))
    if len(site.rows) < (_FEWEST_ROWS if in_file >= _FEWEST_ROWS else 1):
        return _lost(site, _FEWEST_ROWS, "rows with a label and a model's output")
    scores = np.column_stack([_scores(site, name, top) for name in names]) if names else None
    has_ties = scores is None or len(np.unique(scores[:, 0])) < len(scores)
    _find_people(site, settings, [*names, *filter(None, [said])], has_ties)
    if count_people(ids := site.ids(), len(site.rows)) < fewest:
        return _lost(site, fewest, "people with a label and a model's output (hide-below)")
    if ids is not None:
        site.sheet.note("no-id", site.rows[ids == ""])
    found = [*site.own_problems([] if top else names)]
    if top and scores is not None and len(names) > 1:
        tolerance = max(0.02, 0.005 * len(names))  # as after rounding to two places
        if off := np.count_nonzero(abs(scores.sum(axis=1) / top - 1) > tolerance):
            facts = {"columns": listing(names), "rows": f"{off:,}" if fewest < 2 else "some"}
            found.append(Problem("score-sum", site.name, facts=facts))
    sites = np.array([site.name], object).repeat(len(site.rows))
    attributes = {attribute.name: site.values_of(attribute) for attribute in site.roles.attributes}
    predictions = _predictions(site, said) if said else None
    return ScoredRows(sites, site.labels(), attributes, ids, predictions, scores, names), found


def _no_rows() -> ScoredRows:
    return ScoredRows(np.empty(0, object), np.empty(0, object), {})


def _lost(site: Site, least: int, what: str) -> tuple[ScoredRows, list[Problem]]:
    site.rows = site.rows[:0]
    return _no_rows(), [Problem("lost-site", site.name, facts={"least": least, "what": what})]


def _predictions(site: Site, name: str) -> Names:
    """With `label-threshold`, they are numbers on the label's own scale, or else all 0 or 1."""
    column = site.sheet.column(name, "prediction")
    if site.roles.threshold is None:
        return column.names(site.rows)
    cells = column.names(site.rows)
    if ((classes := label_places(cells, ["0", "1"])) >= 0)[cells != ""].all():
        return np.array([*site.roles.threshold_labels, ""], object)[classes]
    return site.roles.cut_labels(site.sheet.numbers(column, site.rows, Kind.NUMBER))


def _scores(site: Site, name: str, top: int | None) -> Floats:
    """A score that only rounding has put outside its range counts as its end."""
    values = site.sheet.numbers(site.sheet.column(name, "score"), site.rows, Kind.NUMBER)
    if not top:
        return values
    if len(outside := np.flatnonzero(abs(values / top - 0.5) > 0.5 + _ROUNDING)):
        cause = (
            f"is not between 0 and {top}. If all sites give percentages, logits or points, set "
            "score-scale. Otherwise convert it, or add it to missing-values."
        )
        raise InputError(
            f"Site {site.name}, {site.sheet.place(site.rows[outside[0]])}, column '{name}': the score "
            f"{values[outside[0]]:.8g} {cause}"
        ).sent_as(f"a score in '{name}' {cause}")
    return values.clip(0, top)
