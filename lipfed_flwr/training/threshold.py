"""`threshold = "sensitivity=S"`: the highest threshold that finds that share of the positives."""

import numpy as np

from lipfed_flwr.core.types import Floats, Indices
from lipfed_flwr.data.fewest import NO_RULE, Fewest, rounded
from lipfed_flwr.metrics.hiding import merged, spread_out
from lipfed_flwr.metrics.tally import MAX_BINS, standard_edges

DEVIATIONS = ".deviations"
"""Ends the name under which a reply has the second part of `binned`."""


def binned(
    scores: Floats, most: int | None = None, few: Fewest = NO_RULE
) -> tuple[Indices, Indices]:
    """Count the scores in the standard bins, and give the deviation, in bins, of those in each.

    With at `most` so many bins a score counts as its wider bin's lower edge, which errs on the safe side.
    Bins of too few people are merged, at their mean. At their lower edge, the lowest tenth of a
    hundred would lie under every score, and an aim of 90% would flag everyone.
    """
    edges = standard_edges(most or MAX_BINS)
    places = np.searchsorted(edges[1:-1], scores, side="right")
    places *= MAX_BINS // (len(edges) - 1)
    counts = np.bincount(places, minlength=MAX_BINS) * few.are_enough(places >= 0)
    if not (few.hides and counts.any()):
        return counts, 0 * counts
    once = places if few.people is None else places[np.unique(few.people, return_index=True)[1]]
    counts, spreads = merged(counts, np.bincount(once, minlength=MAX_BINS), few.least)
    return rounded(counts, few.least), np.rint(np.sqrt(spreads / counts.clip(1))).astype(np.int64)


def threshold_for(sensitivity: float, *sites: tuple[Indices, Indices]) -> float | None:
    """Return the highest edge t with #(scores >= t) >= sensitivity * n. None if n is 0."""
    positives = np.sum([spread_out(n, n * deviations**2.0) for n, deviations in sites], axis=0)
    if not positives.any():
        return None
    found = positives[::-1].cumsum()[::-1] / positives.sum()
    return float(standard_edges()[np.flatnonzero(found >= sensitivity)[-1]])
