"""`threshold = "sensitivity=S"`: the highest threshold that finds that share of the positives."""

import numpy as np

from lipfed_flwr.core.types import Floats, Indices
from lipfed_flwr.data.fewest import NO_RULE, Fewest, rounded
from lipfed_flwr.metrics.tally import MAX_BINS, standard_edges

_WIDE_BIN = MAX_BINS // 32


def binned(scores: Floats, most: int | None = None, few: Fewest = NO_RULE) -> Indices:
    """Count the scores in the standard bins, which can be added up over the sites.

    With at `most` so many bins a score counts as its wider bin's lower edge, which errs on the safe side.
    """
    edges = standard_edges(most or MAX_BINS)
    places = np.searchsorted(edges[1:-1], scores, side="right")
    places *= MAX_BINS // (len(edges) - 1)
    return _merged(places, few) if few.hides else np.bincount(places, minlength=MAX_BINS)


def _merged(places: Indices, few: Fewest) -> Indices:
    """Move scores down until each bin has enough people, and round the counts on the safe side."""
    counts, top, told = np.zeros(MAX_BINS, np.int64), MAX_BINS, 0
    for place in np.unique(places)[::-1]:
        above = rounded(int((places >= place).sum()), few.least)
        if few.are_enough((place <= places) & (places < top)) and few.are_enough(places < place):
            counts[place], top, told = above - told, place, above
    if few.are_enough(places < top):  # in a wide bin, since the lowest score is one person's
        counts[rounded(places.min(), _WIDE_BIN)] = -rounded(-len(places), few.least) - told
    return counts


def threshold_for(sensitivity: float, positives: Indices) -> float | None:
    """Return the highest edge t with #(scores >= t) >= sensitivity * n. None if n is 0."""
    if not positives.any():
        return None
    found = positives[::-1].cumsum()[::-1] / positives.sum()
    return float(standard_edges()[np.flatnonzero(found >= sensitivity)[-1]])
