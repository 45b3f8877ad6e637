"""The counts that sites send, and that every figure is made from.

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

from lipfed_flwr.core.types import Floats, Indices
from lipfed_flwr.metrics.intervals import UPPER_QUANTILE, Z, ratio
from lipfed_flwr.metrics.layout import Layout

MAX_BINS = 512
RESAMPLES = 32
_MAX_BINNED_CELLS = 2**22


@dataclass(frozen=True)
class Tally:
    """Sums over rows, for K clients, L labels, A strata, G = L A groups and B score bins."""

    count: Indices
    correct: NDArray[Any]
    """Both [K, G]: the rows, and those whose predicted label is the true one."""
    repeats: Indices | None = None
    """[K, G + L + 1, 4], if people are known. For each group, each label and the whole client:
    sums over people of 1, m^2, m c and c^2, where a person has m rows, and c are correct."""
    edges: Floats | None = None
    """[B + 1]. Bin b holds the scores from edges[b] to under edges[b + 1]."""
    bins: Indices | None = None
    """[K, G, 2, B]: rows by score, in two random halves. The score is that for the positive label
    or, with more than two labels, for the row's own."""
    score_sums: Floats | None = None
    """[K, A], with two labels: the number of positive rows that the scores expect."""
    rival_bins: Indices | None = None
    """[K, G, B], with more labels: the stratum's other rows, by their score for the group's label."""
    resamples: Indices | None = None
    """[K, G, 2, RESAMPLES]: `count` and `correct` in random halves. The same rows fall into the
    same halves in every run, so a sweep can tell how much a difference owes to its test rows."""
    fewest: Indices | None = None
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
    small_bins: Indices | None = None
    """[K, G, 2, B], with two labels: their rows by score, and their people."""
    small_resamples: Indices | None = None
    rounded: Indices | None = None
    """[K, G], after `hiding.shown`: nonzero where `correct` is not exact."""
    partial: Indices | None = None
    """[K, A], likewise: nonzero where some labels are hidden, and others are not."""
    lone: Indices | None = None
    """[K], likewise: nonzero where a client shows just one label, if only in one fold."""

    @property
    def people(self) -> Indices:
        """[K, G]: the people in each subgroup, or its rows if they are not known."""
        return self.count if self.repeats is None else self.repeats[:, : self.count.shape[1], 0]

    def at_each_level(self, labels: int) -> tuple[Indices, Indices]:
        """Return `count` and `correct` as [K, G + L + 1], with their sums by label and by client."""
        both = np.stack([self.count, self.correct], axis=-1)
        by_label = both.reshape(len(both), labels, -1, 2).sum(axis=2)
        sums = np.concatenate([both, by_label, both.sum(axis=1, keepdims=True)], axis=1)
        return sums[..., 0], sums[..., 1]

    def design_effects(self) -> Floats:
        """Return [K, G + L + 1, 2]: the design effect d, and the largest that it could be.

            d = sum((c - p m)^2) / (n p (1 - p)) * J / (J - 1) * (t / z)^2

        The sum is over the J people, and Student's t allows for d being estimated from them. d is
        kept between 1 and sum(m^2) / n, which also stands in where p is 0 or 1.
        """
        assert self.repeats is not None
        labels = self.repeats.shape[1] - self.count.shape[1] - 1
        (n, correct), (people, mm, mc, cc) = (
            self.at_each_level(labels),
            self.repeats.transpose(2, 0, 1),
        )
        p = ratio(correct, n)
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
        for tally, part in zip(tallies, parts, strict=True):  # without people, each row is one
            rows, correct = tally.at_each_level(levels - tally.count.shape[1] - 1)
            part.setdefault("repeats", np.stack([rows, rows, correct, correct], axis=-1))
    common = set(parts[0]).intersection(*parts)
    return [{name: a for name, a in part.items() if name in common} for part in parts]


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


def counted(keys: Indices, shape: tuple[int, ...], weights: Any = None) -> NDArray[Any]:
    return np.bincount(keys, weights, minlength=math.prod(shape)).reshape(shape)
