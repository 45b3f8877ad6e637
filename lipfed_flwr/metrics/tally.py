"""The one step from rows to counts. Runs, audits and deployed nodes all take it.

Everything here can be added up, over sites and over folds. Division happens later.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, stdtrit

from lipfed_flwr.metrics import pairing
from lipfed_flwr.metrics.intervals import UPPER_QUANTILE, Z, ratio
from lipfed_flwr.metrics.layout import Layout
from lipfed_flwr.metrics.risks import site_fits

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]

MAX_BINS = 512
RESAMPLES = 32
_BITS = np.arange(256)[:, None] >> np.arange(8) & 1
_MAX_BINNED_CELLS = 2**22


@dataclass(frozen=True)
class Tally:
    """Sums over rows, for K clients, L labels, A strata, G = L A groups and B score bins."""

    count: Integers
    correct: NDArray[Any]
    """Both [K, G]: the rows, and those whose predicted label is the true one."""
    repeats: Integers | None = None
    """[K, G + L + 1, 4], if people are known. For each group, each label and the whole client:
    sums over people of 1, m^2, m c and c^2, where a person has m rows, and c are correct."""
    edges: Floats | None = None
    """[B + 1]. Bin b holds the scores from edges[b] to under edges[b + 1]."""
    bins: Integers | None = None
    """[K, G, 2, B]: rows by score, in two random halves. The score is that for the positive label
    or, with more than two labels, for the row's own."""
    score_sums: Floats | None = None
    """[K, A], with two labels: the number of positive rows that the scores expect."""
    rival_bins: Integers | None = None
    """[K, G, B], with more labels: the stratum's other rows, by their score for the group's label."""
    resamples: Integers | None = None
    """[K, G, 2, RESAMPLES]: `count` and `correct` in random halves. The same rows fall into the
    same halves in every run, so a sweep can tell how much a difference owes to its test rows."""
    fewest: Integers | None = None
    """[K]: the `hide-below` under which a client counted. Only such counts have what follows."""
    rest: NDArray[Any] | None = None
    """[K, L + 1, 2]: `count` and `correct` of small subgroups, pooled by label and then by client."""
    effects: Floats | None = None
    """[K, G + L + 1, 2]: rounded `design_effects`, in place of `repeats`."""
    spreads: Floats | None = None
    rival_spreads: Floats | None = None
    """Both [K, G, B]: for a merged bin, its rows times the variance of their bins' numbers."""
    own: Floats | None = None
    """[K, 3]: a client's AUC times its effective size, that size, and 1 if a score is under a half."""
    fits: Floats | None = None
    """[K, 5, 2], with two labels: what `risks.site_fits` makes of a client's rows."""
    pairing: Floats | None = None
    """[K, 2, 2 + RESAMPLES], beside `resamples`: what `pairing.sums` makes of a client's rows."""
    small: NDArray[Any] | None = None
    """[K, G, 4], which no node sends: for a small client's hidden subgroups, `count`, `correct`,
    the people, and the rows times their design effect. They count only in a `Crowd`'s sums."""
    small_bins: Integers | None = None
    """[K, G, 2, B], with two labels: their rows by score, and their people."""
    small_resamples: Integers | None = None
    rounded: Integers | None = None
    """[K, G], after `hiding.shown`: nonzero where `correct` is not exact."""
    partial: Integers | None = None
    """[K, A], likewise: nonzero where some labels are hidden, and others are not."""
    lone: Integers | None = None
    """[K], likewise: nonzero where a client shows just one label, if only in one fold."""

    def design_effects(self) -> Floats:
        """Return [K, G + L + 1, 2]: the design effect d, and the largest that it could be.

            d = sum((c - p m)^2) / (n p (1 - p)) * J / (J - 1) * (t / z)^2

        The sum is over the J people, and Student's t allows for d being estimated from them. d is
        kept between 1 and sum(m^2) / n, which also stands in where p is 0 or 1.
        """
        assert self.repeats is not None
        labels = self.repeats.shape[1] - self.count.shape[1] - 1
        n, (people, mm, mc, cc) = (
            at_each_level(self.count, labels),
            np.moveaxis(self.repeats, -1, 0),
        )
        p = ratio(at_each_level(self.correct, labels), n)
        seen = ratio((cc - 2 * p * mc + p**2 * mm) * people, n * p * (1 - p) * (people - 1))
        seen *= (stdtrit(np.maximum(people - 1, 1), UPPER_QUANTILE) / Z) ** 2
        largest = ratio(mm, n)
        return np.asarray(np.fmax(1, np.stack([np.fmin(seen, largest), largest], axis=-1)))

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Return what there is, by name. `Tally(**arrays)` is the way back."""
        return {name: array for name, array in vars(self).items() if array is not None}

    def coarsened(self, bins: int) -> Self:
        """Merge neighbouring bins of `standard_edges`, so that `bins` are left."""
        if self.edges is None or len(self.edges) - 1 == bins:
            return self
        step = (len(self.edges) - 1) // bins
        merged: dict[str, Any] = {
            name: array.reshape(*array.shape[:-1], bins, step).sum(axis=-1)
            for name, array in self.arrays().items()
            if name.endswith(("bins", "spreads"))
        }
        merged |= {name: a / step**2 for name, a in merged.items() if name.endswith("spreads")}
        return replace(self, edges=self.edges[::step], **merged)

    def __add__(self, other: "Tally") -> "Tally":
        """Add the counts of other people at the same clients, such as another fold's."""
        ours, theirs = _in_common([self, other])
        ways = dict.fromkeys(("edges", "fewest", "effects"), np.maximum)
        return Tally(**{n: ways.get(n, np.add)(a, theirs[n]) for n, a in ours.items()})

    @staticmethod
    def of_clients(tallies: Mapping[int, "Tally"], clients: int) -> "Tally":
        """Join tallies of one client each. A client that has none gets zeros."""
        parts = _in_common(list(tallies.values()))
        joined = dict(parts[0])
        for name in joined.keys() - {"edges"}:
            rows = np.concatenate([part[name] for part in parts])
            joined[name] = np.zeros((clients, *rows.shape[1:]), rows.dtype)
            joined[name][list(tallies)] = rows
        return Tally(**joined)


def _in_common(tallies: Sequence[Tally]) -> list[dict[str, NDArray[Any]]]:
    """Keep what all have, in the coarsest bins: wider bins alone would lower a site's AUC."""
    bins = min((len(t.edges) - 1 for t in tallies if t.edges is not None), default=0)
    parts = [tally.coarsened(bins).arrays() for tally in tallies]
    if any("effects" in part for part in parts):
        for tally, part in zip(tallies, parts, strict=True):
            if part.pop("repeats", None) is not None:
                part["effects"] = tally.design_effects()
    for name in ("fewest", "rest", "effects", "own", "spreads", "rival_spreads"):
        sample = next((part[name] for part in parts if name in part), None)
        for part in parts if sample is not None else ():
            if name in ("fewest", "rest", "effects") or "bins" in part:
                part.setdefault(name, np.zeros_like(sample))
    if levels := max(part["repeats"].shape[1] if "repeats" in part else 0 for part in parts):
        parts = [{"repeats": _one_row_each(part, levels)} | part for part in parts]
    common = set(parts[0]).intersection(*parts)
    return [{name: a for name, a in part.items() if name in common} for part in parts]


def _one_row_each(part: Mapping[str, NDArray[Any]], levels: int) -> Integers:
    """Return `repeats` for clients that know no people, so that those of the others are kept."""
    cells = np.stack([part["count"], part["count"], part["correct"], part["correct"]], axis=-1)
    return at_each_level(cells, levels - cells.shape[1] - 1)


def at_each_level(cells: NDArray[Any], labels: int) -> NDArray[Any]:
    """Add to [K, G, ...] its sums by label and by client."""
    by_label = cells.reshape(len(cells), labels, -1, *cells.shape[2:]).sum(axis=2)
    return np.concatenate([cells, by_label, cells.sum(axis=1, keepdims=True)], axis=1)


def bins_for(layout: Layout) -> int:
    """Return how many bins to use: all, unless there are thousands of subgroups."""
    return int(np.clip(_MAX_BINNED_CELLS // np.prod(layout.shape), 16, MAX_BINS))


def edges_to_send(layout: Layout, limit: int | None) -> Floats | None:
    """Return the bins of a client that sends at most `limit`. One bin would say nothing."""
    bins = bins_for(layout) if limit is None else min(bins_for(layout), limit)
    return standard_edges(bins) if bins > 1 else None


@cache
def standard_edges(most: int = MAX_BINS) -> Floats:
    """Return the edges of a power of two of bins, so that each coarser set is part of the finer.

    logit(edge) = 1.5 tan(u), for u evenly spaced. That keeps very confident scores apart.
    """
    bins = 2 ** (min(most, MAX_BINS).bit_length() - 1)
    edges = np.asarray(expit(1.5 * np.tan(np.linspace(-0.5, 0.5, bins + 1) * np.pi)))
    edges.flags.writeable = False
    return edges


def fitted_edges(scores: Floats, most: int) -> Floats:
    """Add quantiles to the standard edges, where all the scores are in one place."""
    ordered = np.sort(scores, axis=None)
    quantiles = ordered[np.linspace(0, len(ordered) - 1, 2 * most).astype(int)]
    return np.append(np.union1d(standard_edges(most), quantiles), 1.0)


def count_rows(
    layout: Layout,
    sites: Integers,
    groups: Integers,
    predictions: Integers,
    scores: Floats | None = None,
    people: Integers | None = None,
    *,
    edges: Floats | None = None,
    resample: bool = False,
) -> Tally:
    """Count rows.

    Args:
        layout: The names that the other arguments number.
        sites: Each row's client.
        groups: Each row's group, which includes its true label.
        predictions: Each row's predicted label. Decisions come from this alone, never from `scores`.
        scores: Probabilities, a column per label. With two labels, the positive one's will do.
        people: The same number for all the rows of one person.
        edges: The score bins. Unset: `standard_edges`.
        resample: Whether to fill `Tally.resamples`.
    """
    clients, labels, strata = layout.shape
    shape, true = (clients, labels * strata), groups // strata
    cells, is_correct = sites * shape[1] + groups, predictions == true
    sums: dict[str, Any] = {
        "count": counted(cells, shape),
        "correct": counted(cells[is_correct], shape),
    }
    if people is not None:
        people = np.unique(people, return_inverse=True)[1]
        levels = [(cells, shape[1]), (sites * labels + true, labels), (sites, 1)]
        parts = [_repeats(keys, (clients, size), people, is_correct) for keys, size in levels]
        sums["repeats"] = np.concatenate(parts, axis=1)
    if scores is not None:
        edges = standard_edges() if edges is None else edges
        sums |= binned(layout, cells, scores, edges)
        keys, coins = sums["bins"], np.random.default_rng(0).integers(2, size=len(cells))
        # A person stays in one half. Other rows are sorted, so that their order is no matter.
        halved = 2 * np.sort(keys) + coins if people is None else 2 * keys + coins[people]
        bins = counted(halved, (*shape, len(edges) - 1, 2))
        sums["bins"] = np.ascontiguousarray(bins.swapaxes(2, 3))
        sums |= from_sites_rows(layout, sites, true, scores, people, resample)
    if resample:
        units = np.arange(len(cells)) if people is None else people
        draws = np.random.default_rng(0).integers(2**RESAMPLES, size=len(cells))[units]
        # Each byte of a draw is counted once, which gives the counts of its eight bits.
        keys = (2 * cells + is_correct) * 256
        by_byte = [
            counted(keys + (draws >> at & 255), (*shape, 2, 256)) for at in range(0, RESAMPLES, 8)
        ]
        wrong, right = np.moveaxis(
            np.concatenate([each @ _BITS for each in by_byte], axis=-1), 2, 0
        )
        sums["resamples"] = np.stack([wrong + right, right], axis=2)
    return Tally(**sums)


def members_of(sites: Integers, clients: int) -> list[Integers]:
    return np.split(np.argsort(sites, kind="stable"), counted(sites, (clients,)).cumsum()[:-1])


def from_sites_rows(
    layout: Layout,
    sites: Integers,
    true: Integers,
    scores: Floats,
    people: Integers | None,
    resample: bool,
    fewest: int = 0,
) -> dict[str, Any]:
    """Return `Tally.fits` and `Tally.pairing`, where they apply."""
    if not layout.scale.gives_probabilities:
        return {}
    sums, members = {}, members_of(sites, len(layout.clients))
    if layout.is_binary:
        risks = scores if scores.ndim == 1 else scores[:, layout.positive]
        each = [site_fits(risks[rows], true[rows] == layout.positive, fewest) for rows in members]
        sums["fits"] = np.array(each)
    if resample and scores.ndim > 1:
        halves: Any = np.random.default_rng(0).integers(2, size=(len(sites), RESAMPLES), dtype="u1")
        if people is not None:  # a person's rows stay together
            halves = halves[np.unique(people, return_inverse=True)[1]]
        each = [pairing.sums(true[rows], scores[rows], halves[rows], fewest) for rows in members]
        sums["pairing"] = np.array(each)
    return sums


def counted(keys: Integers, shape: tuple[int, ...], weights: Any = None) -> NDArray[Any]:
    return np.bincount(keys, weights, minlength=math.prod(shape)).reshape(shape)


def _repeats(
    keys: Integers, shape: tuple[int, int], people: Integers, is_correct: NDArray[np.bool_]
) -> Integers:
    pairs, pair = np.unique(keys * len(people) + people, return_inverse=True)
    m, c = np.bincount(pair), np.bincount(pair, is_correct)
    sums = [counted(pairs // len(people), shape, w) for w in (None, m * m, m * c, c * c)]
    return np.stack(sums, axis=-1).astype(np.int64)


def binned(layout: Layout, cells: Integers, scores: Floats, edges: Floats) -> dict[str, Any]:
    """Return the sums that follow from the scores. `bins` is each row's place, not yet counted."""
    clients, labels, strata = layout.shape
    size = len(edges) - 1
    site, true, stratum = np.indices(layout.shape).reshape(3, -1)

    def keyed(cell: Integers, values: Floats) -> Integers:
        return cell * size + np.searchsorted(edges[1:-1], values, side="right")

    sums = {"edges": edges}
    if layout.is_binary:
        own = scores if scores.ndim == 1 else scores[:, layout.positive]
        sums["score_sums"] = counted((site * strata + stratum)[cells], (clients, strata), own)
    else:
        true = true[cells]
        own = scores[np.arange(len(cells)), true]
        rivals = [
            keyed(cells + (label - true) * strata, scores[:, label])[true != label]
            for label in range(labels)
        ]
        sums["rival_bins"] = counted(np.concatenate(rivals), (clients, labels * strata, size))
    return sums | {"bins": keyed(cells, own)}
