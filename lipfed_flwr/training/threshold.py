"""`threshold = "sensitivity=S"`: the highest threshold that finds that share of the positives."""

import numpy as np
from scipy.special import expit

from lipfed_flwr.core.types import Floats, Indices

BINS = 512
_EDGES = expit(1.5 * np.tan(np.linspace(-0.5, 0.5, BINS + 1) * np.pi))


def binned(scores: Floats) -> Indices:
    """Count the scores in fixed bins, which can be added up over the sites."""
    return np.bincount(np.searchsorted(_EDGES[1:-1], scores, side="right"), minlength=BINS)


def threshold_for(sensitivity: float, positives: Indices) -> float | None:
    """Return the highest edge t with #(scores >= t) >= sensitivity * n. None if n is 0."""
    if not positives.any():
        return None
    found = positives[::-1].cumsum()[::-1] / positives.sum()
    return float(_EDGES[np.flatnonzero(found >= sensitivity)[-1]])
