"""A site's log loss and AUC, in a form that tells how much a change in them owes to the test rows."""

import numpy as np

from lipfed_flwr.core.types import Floats, Indices

PAIRED = ("log_loss", "auc")
_ROWS_OF_A_LABEL = 10


def sums(true: Indices, scores: Floats, halves: Indices, fewest: int) -> Floats:
    """Return for each of `PAIRED`: the rows, and times that, its value and its moves in random halves.

    `scores` has a column per label, and `halves` is 0 or 1 for each row and half. A move is the sum
    of the rows' influences, plus within the half and minus outside it. So the mean square of two
    runs' difference in moves is the variance of their difference: for the AUC, DeLong's.
    """
    n, result = len(true), np.zeros((len(PAIRED), 2 + halves.shape[1]))
    if len(np.unique(scores[:, 0])) < max(fewest, 1):  # few values would give the errors away
        return result
    losses = -np.log(scores[np.arange(n), true].clip(np.finfo(float).tiny))
    result[0] = n, losses.sum(), *(2 * (losses - losses.mean()) @ halves)
    counts = np.bincount(true)
    labels = np.flatnonzero(np.minimum(counts, n - counts) >= _ROWS_OF_A_LABEL)
    labels = labels[:1] if scores.shape[1] == 2 else labels
    area, influences = 0.0, np.zeros(n)
    for label in labels:
        order = scores[:, label].argsort()
        ordered, is_own = scores[order, label], true[order] == label
        own, rivals = ordered[is_own], ordered[~is_own]
        beats, is_beaten = _share_below(own, rivals), 1 - _share_below(rivals, own)
        area += beats.mean()
        influences[order[is_own]] += (beats - beats.mean()) / len(own)
        influences[order[~is_own]] += (is_beaten - beats.mean()) / len(rivals)
    if len(labels):
        result[1] = n * np.array([len(labels), area, *(2 * influences @ halves)]) / len(labels)
    return result


def _share_below(values: Floats, ordered: Floats) -> Floats:
    below = np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")
    return below / (2 * len(ordered))
