"""`threshold = "sensitivity=S"`: the highest threshold that finds that share of the positives."""

import numpy as np

from lipfed_flwr.core.types import Floats, Indices
from lipfed_flwr.metrics.tally import MAX_BINS, standard_edges


def binned(scores: Floats, most: int | None = None) -> Indices:
    """Count the scores in the standard bins, which can be added up over the sites.

    With at `most` so many bins a score counts as its wider bin's lower edge, which errs on the safe side.
    """
    edges = standard_edges(most or MAX_BINS)
    places = np.searchsorted(edges[1:-1], scores, side="right")
    return np.bincount(places * (MAX_BINS // (len(edges) - 1)), minlength=MAX_BINS)


def threshold_for(sensitivity: float, positives: Indices) -> float | None:
    """Return the highest edge t with #(scores >= t) >= sensitivity * n. None if n is 0."""
    if not positives.any():
        return None
    found = positives[::-1].cumsum()[::-1] / positives.sum()
    return float(standard_edges()[np.flatnonzero(found >= sensitivity)[-1]])
