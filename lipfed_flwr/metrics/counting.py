"""The one step from rows to counts. Runs, audits and deployed nodes all take it.

It runs where the rows are, so under `hide-below` it returns only what a site may send.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lipfed_flwr.core.types import Floats, Indices, Marks
from lipfed_flwr.metrics import pairing
from lipfed_flwr.metrics.curves import auc, least_variance_size
from lipfed_flwr.metrics.hiding import is_small, merged, rough_effects
from lipfed_flwr.metrics.layout import Layout
from lipfed_flwr.metrics.people import first_rows, people_by
from lipfed_flwr.metrics.risks import site_fits
from lipfed_flwr.metrics.tally import RESAMPLES, Tally, counted, standard_edges

_BITS = np.arange(256)[:, None] >> np.arange(8) & 1
_QUANTILES, _WIDEST_AUC_STEP = 1024, 0.003
_Sums = dict[str, Any]
_Keys = tuple[Indices, tuple[int, int]]


def count_rows(
    layout: Layout,
    sites: Indices,
    groups: Indices,
    predictions: Indices,
    scores: Floats | None = None,
    people: Indices | None = None,
    *,
    edges: Floats | None = None,
    resample: bool = False,
    fewest: int = 0,
    is_named: Marks | None = None,
    with_small: bool = False,
) -> Tally:
    """Count rows.

    Args:
        layout: The names that the other arguments number.
        sites: Each row's client.
        groups: Each row's group, which includes its true label.
        predictions: Each row's predicted label. Decisions come from this alone, never from `scores`.
        scores: Probabilities, a column per label. With two labels, the positive one's will do.
        people: The same number for all the rows of one person. Unset: each row is a person.
        edges: The score bins. Unset: `standard_edges`, which `fewest` needs.
        resample: Whether to fill `Tally.resamples`.
        fewest: Describe no group of fewer people. Such a subgroup looks like an empty one.
        is_named: With `fewest`, False for a row with a `group-by` value that the layout lacks.
            Only the label of its group counts.
        with_small: With `fewest`, fill `Tally.small`. Only for a server that has the rows anyway.
    """
    true, edges = groups // layout.shape[2], standard_edges() if edges is None else edges
    rows = _Rows(layout, sites, groups, true, predictions == true, scores, people)
    if fewest > 1:
        is_named = np.ones(len(sites), bool) if is_named is None else is_named
        return _for_sending(rows, edges, resample, fewest, is_named, with_small)
    sums = _decisions(rows, resample)
    if scores is not None:
        sums |= _binned(rows, edges, in_halves=True) | _of_each_site(rows, resample, fewest)
    return Tally(**sums)


@dataclass(frozen=True)
class _Rows:
    layout: Layout
    sites: Indices
    groups: Indices
    true: Indices
    is_correct: Marks
    scores: Any
    people: Indices | None

    def __getitem__(self, marks: Marks) -> "_Rows":
        return self if marks.all() else self.at(np.flatnonzero(marks))

    def at(self, rows: Indices) -> "_Rows":
        columns = self.sites, self.groups, self.true, self.is_correct, self.scores, self.people
        taken: list[Any] = [None if each is None else each[rows] for each in columns]
        return _Rows(self.layout, *taken)

    @cached_property
    def cells(self) -> _Keys:
        """Each row's subgroup, and the shape of their counts."""
        clients, labels, strata = self.layout.shape
        return self.sites * (labels * strata) + self.groups, (clients, labels * strata)

    @cached_property
    def levels(self) -> list[_Keys]:
        """The same for a subgroup, a label at a site, and a site."""
        clients, labels, _ = self.layout.shape
        by_label = self.sites * labels + self.true, (clients, labels)
        return [self.cells, by_label, (self.sites, (clients, 1))]

    @cached_property
    def site_strata(self) -> Indices:
        return self.sites * self.layout.shape[2] + self.groups % self.layout.shape[2]

    @cached_property
    def persons(self) -> Any:
        """Each row's person, numbered from 0."""
        return (
            slice(None) if self.people is None else np.unique(self.people, return_inverse=True)[1]
        )

    @property
    def risks(self) -> Any:
        """With two labels, the score of the positive one."""
        return self.scores if self.scores.ndim == 1 else self.scores[:, self.layout.positive]

    def members(self) -> list[Indices]:
        """Return each site's rows."""
        sizes = counted(self.sites, self.layout.shape[:1])
        return np.split(np.argsort(self.sites, kind="stable"), sizes.cumsum()[:-1])

    def one_a_person(self) -> "_Rows":
        return self if self.people is None else self.at(first_rows(self.site_strata, self.people))


def _decisions(rows: _Rows, resample: bool) -> _Sums:
    cells, shape = rows.cells
    sums = {"count": counted(cells, shape), "correct": counted(cells[rows.is_correct], shape)}
    if rows.people is not None:
        sums["repeats"] = np.concatenate([_repeats(rows, *level) for level in rows.levels], axis=1)
    if resample:
        draws = np.random.default_rng(0).integers(2**RESAMPLES, size=len(cells))[rows.persons]
        # Each byte of a draw is counted once, which gives the counts of its eight bits.
        keys, each_byte = (2 * cells + rows.is_correct) * 256, range(0, RESAMPLES, 8)
        bits = [counted(keys + (draws >> at & 255), (*shape, 2, 256)) @ _BITS for at in each_byte]
        wrong, right = np.moveaxis(np.concatenate(bits, axis=-1), 2, 0)
        sums["resamples"] = np.stack([wrong + right, right], axis=2)
    return sums


def _repeats(rows: _Rows, keys: Indices, shape: tuple[int, int]) -> Indices:
    pairs, pair = np.unique(keys * len(keys) + rows.persons, return_inverse=True)
    m, c = np.bincount(pair), np.bincount(pair, rows.is_correct)
    sums = [counted(pairs // len(keys), shape, w) for w in (None, m * m, m * c, c * c)]
    return np.stack(sums, axis=-1).astype(np.int64)


def _binned(rows: _Rows, edges: Floats, in_halves: bool = False) -> _Sums:
    (cells, shape), size = rows.cells, len(edges) - 1
    clients, labels, strata = rows.layout.shape

    def keyed(cell: Indices, scores: Floats) -> Indices:
        return cell * size + np.searchsorted(edges[1:-1], scores, side="right")

    if rows.layout.is_binary:
        keys = keyed(cells, rows.risks)
        sums = {"score_sums": counted(rows.site_strata, (clients, strata), rows.risks)}
    else:
        keys = keyed(cells, rows.scores[np.arange(len(cells)), rows.true])
        rivals = [
            keyed(cells + (label - rows.true) * strata, rows.scores[:, label])[rows.true != label]
            for label in range(labels)
        ]
        sums = {"rival_bins": counted(np.concatenate(rivals), (*shape, size))}
    if not in_halves:
        return sums | {"edges": edges, "bins": counted(keys, (*shape, size))}
    # A person stays in one half. Other rows are sorted, so that their order is no matter.
    coins = np.random.default_rng(0).integers(2, size=len(cells))[rows.persons]
    bins = counted(2 * (np.sort(keys) if rows.people is None else keys) + coins, (*shape, size, 2))
    return sums | {"edges": edges, "bins": np.ascontiguousarray(bins.swapaxes(2, 3))}


def _of_each_site(rows: _Rows, resample: bool, fewest: int) -> _Sums:
    """Return `Tally.fits` and `Tally.pairing`, where they apply."""
    layout, true, scores = rows.layout, rows.true, rows.scores
    if not layout.scale.gives_probabilities:
        return {}
    sums, members = {}, rows.members()
    if layout.is_binary:
        sums["fits"] = [
            site_fits(rows.risks[r], true[r] == layout.positive, fewest) for r in members
        ]
    if resample and scores.ndim > 1:
        halves = np.random.default_rng(0).integers(2, size=(len(true), RESAMPLES), dtype="u1")
        halves = halves[rows.persons]
        sums["pairing"] = [pairing.sums(true[r], scores[r], halves[r], fewest) for r in members]
    return {name: np.array(each) for name, each in sums.items()}


def _for_sending(
    rows: _Rows, edges: Floats, resample: bool, fewest: int, is_named: Marks, with_small: bool
) -> Tally:
    layout, (cells, (clients, _)) = rows.layout, rows.cells
    exact = Tally(**_decisions(rows[is_named], resample))
    is_sent = exact.people >= fewest
    is_shown = is_sent.ravel()[cells] & is_named
    count, rest = exact.count * is_sent, _pools(rows[~is_shown], fewest)
    told = count.reshape(layout.shape).sum(axis=2) + rest[:, :-1, 0]
    sums: _Sums = {"rest": rest, "fewest": np.full(clients, fewest)}
    if exact.repeats is not None:
        is_told = np.hstack([is_sent, told > 0, told.any(axis=1, keepdims=True)])
        sums["effects"] = np.where(is_told[..., None], rough_effects(exact, fewest), 1.0)
    if exact.resamples is not None:
        sums["resamples"] = exact.resamples * is_sent[..., None, None]
    if with_small:
        is_pooled = ~is_sent & is_small(counted(rows.sites, (clients,)), layout)[:, None]
        sums |= _small(rows[is_pooled.ravel()[cells] & is_named], exact, is_pooled, edges)
    if rows.scores is not None:
        sums |= _scores_to_send(rows[is_shown], is_sent, edges, resample, fewest)
        is_common = people_by(rows.levels[1][0], rows.people, told.size) >= fewest
        sites: Any = zip(rows.members(), is_common.reshape(told.shape), told, is_sent, strict=True)
        sums["own"] = np.array([_own(rows, fewest, *site) for site in sites])
    return Tally(count, exact.correct * is_sent, **sums)


def _pools(rows: _Rows, fewest: int) -> Indices:
    """Return `Tally.rest`: small subgroups are pooled by label, and what is still too small by site."""
    pools = []
    for level in (1, 2):
        parts, (keys, shape) = rows.levels[level - 1][0], rows.levels[level]
        # If every part had the most that can be hidden, their sum would tell each.
        is_full = people_by(parts, rows.people)[parts] == fewest - 1
        is_safe = counted(keys[~is_full], shape).ravel() > 0
        is_safe &= people_by(keys, rows.people, math.prod(shape)) >= fewest
        both = is_safe[keys], is_safe[keys] & rows.is_correct
        pools.append(np.stack([counted(keys[each], shape) for each in both], axis=-1))
        rows = rows[~is_safe[keys]]
    return np.concatenate(pools, axis=1)


def _small(rows: _Rows, exact: Tally, is_pooled: Marks, edges: Floats) -> _Sums:
    totals = np.maximum(exact.count.sum(axis=1, keepdims=True), 1)
    squares = totals if exact.repeats is None else exact.repeats[:, -1:, 1]
    small = exact.count, exact.correct, exact.people, -(-exact.count * squares // totals)
    sums = {"small": np.stack(small, axis=-1) * is_pooled[..., None]}
    if exact.resamples is not None:
        sums["small_resamples"] = exact.resamples * is_pooled[..., None, None]
    if rows.scores is not None and rows.layout.is_binary:
        both = [_binned(each, edges)["bins"] for each in (rows, rows.one_a_person())]
        sums["small_bins"] = np.stack(both, axis=2, dtype="i2")
    return sums


def _scores_to_send(
    rows: _Rows, is_sent: Marks, edges: Floats, resample: bool, fewest: int
) -> _Sums:
    """Describe only rows that the counts describe, so that no figure tells of a hidden one."""
    sums = _binned(rows, edges)
    people = sums if rows.people is None else _binned(rows.one_a_person(), edges)
    bins, sums["spreads"] = merged(sums["bins"], people["bins"], fewest)
    sums["bins"] = np.stack([bins, 0 * bins], axis=2)
    if rows.layout.is_binary:
        is_whole = np.asarray(is_sent.reshape(rows.layout.shape).all(axis=1))
        sums["score_sums"] *= is_whole
        rows = rows[is_whole.ravel()[rows.site_strata]]
    else:
        rivals = merged(sums["rival_bins"], people["rival_bins"], fewest)
        sums["rival_bins"], sums["rival_spreads"] = rivals
    return sums | _of_each_site(rows, resample, fewest)


def _own(
    rows: _Rows, fewest: int, site: Indices, is_common: Marks, told: Indices, is_sent: Marks
) -> list[float]:
    """Return a site's `Tally.own`, from all its rows. `told` are the rows it sends of each label."""
    if is_common.sum() < 2:
        return [0, 0, 0]
    layout, true = rows.layout, rows.true[site]
    scores = (rows.risks if layout.is_binary else rows.scores)[site]
    bins, labels = [], [layout.positive] if layout.is_binary else np.flatnonzero(is_common)
    places = np.linspace(0, 1, min(_QUANTILES, len(true)))
    for label in labels:
        column = scores if layout.is_binary else scores[:, label]
        sides = [np.sort(column.compress(each)) for each in (true == label, true != label)]
        quantiles = [side[np.rint(places * (len(side) - 1)).astype(int)] for side in sides]
        cuts = np.sort(quantiles, None)
        bins.append([np.diff(np.searchsorted(side, cuts), append=len(side)) for side in sides])
    own, rivals = np.swapaxes(bins, 0, 1)
    value, size = auc(own, rivals)
    if not is_sent.all():  # exact figures would tell the number of rows, and so the hidden ones
        m, n = (np.maximum(each[labels], fewest) for each in (told, told.sum() - told))
        share = size / least_variance_size(value, own.sum(axis=1), rivals.sum(axis=1))
        step = np.clip(1 / (m * n).min(), 1e-4, _WIDEST_AUC_STEP)
        value = float(np.clip(1 - np.rint((1 - value) / step) * step, 0, 1))
        size = np.clip(round(share, 1), 0.1, 1) * least_variance_size(value, m, n)
    return [value * size, size, float(scores.min() < 0.5)]
