"""ROC, calibration and decision curves, from counts per score bin."""

import numpy as np

from lipfed_flwr.core.types import Floats, Indices
from lipfed_flwr.metrics.intervals import Figure, wilson_interval

_CALIBRATION_POINTS, _ROWS_PER_POINT = 10, 40


def auc(own: Indices, rivals: Indices) -> tuple[float, float]:
    """Return the chance that a row of `own` scores above one of `rivals`, and its effective size.

    Both are [labels, bins], and the result is the mean over the labels that have rows. A tie counts
    half. The size is that at which a share has DeLong's variance. That variance is too small with few
    rows, and zero at an AUC of 1, so it counts as at least Hanley and McNeil's.
    """
    present = own.any(axis=1) & rivals.any(axis=1)
    if not present.any():
        return np.nan, 0
    own, rivals, labels = own[present], rivals[present], int(present.sum())
    m, n = own.sum(axis=1), rivals.sum(axis=1)
    beats, is_beaten = _share_below(rivals), 1 - _share_below(own)
    each = (own * beats).sum(axis=1) / m
    from_own = (own * (beats - each[:, None]) ** 2).sum(axis=1) / np.maximum(m * (m - 1), 1)
    from_rivals = (rivals * (is_beaten - each[:, None]) ** 2).sum(1) / np.maximum(n * (n - 1), 1)
    # The labels share their rivals, so those errors are taken to add up in full.
    variance = (np.sqrt(from_own.sum()) + np.sqrt(from_rivals).sum()) ** 2 / labels**2
    if labels == 1:
        variance = from_own[0] + from_rivals[0]
    value, size = float(each.mean().clip(0, 1)), least_variance_size(each, m, n)
    if variance > 1e-15:
        size = min(size, value * (1 - value) / variance)
    return value, size


def least_variance_size(aucs: Floats | float, m: Indices, n: Indices) -> float:
    """Return the size that gives Hanley and McNeil's variance, for m rows and n rivals a label."""
    shape = (1 - aucs) / (2 - aucs) + aucs / (1 + aucs)
    least = (1 + ((m + n) / 2 - 1) * shape) / (m * n)
    return float(len(m) ** 2 / least.sum() / min(len(m), 2))


def _share_below(bins: Indices) -> Floats:
    return np.asarray((bins.cumsum(axis=1) - bins / 2) / bins.sum(axis=1, keepdims=True))


def middles(edges: Floats) -> Floats:
    return (edges[:-1] + edges[1:]) / 2


def share_from(bins: Indices) -> Floats:
    """For each edge, return the share of the rows that score at least that."""
    return np.asarray(np.append(bins[::-1].cumsum()[::-1], 0) / max(bins.sum(), 1))


def calibration(
    positives: Indices, negatives: Indices, edges: Floats, design_effect: float, least: int
) -> list[tuple[float, Figure]]:
    """Cut the rows into up to ten bands of score. Return each one's mean score and observed share.

    A band has at least `least` rows. Scores count as the middle of their bin.
    """
    rows = positives + negatives
    total, least = rows.cumsum(), max(least, _ROWS_PER_POINT)
    step, starts, done = max(least, total[-1] // _CALIBRATION_POINTS), [0], 0
    while (last := int(np.searchsorted(total, done + step))) < len(rows):
        done = total[last]
        if total[-1] - done < max(least, step / 2):
            break
        starts.append(last + 1)
    if total[-1] < least:
        return []
    sums = rows, positives, rows * middles(edges)
    n, seen, expected = (np.add.reduceat(each, starts) for each in sums)
    low, high = wilson_interval(seen / design_effect, n / design_effect)
    return list(zip(expected / n, map(Figure, seen / n, low, high), strict=True))


def net_benefits(
    positives: Indices, negatives: Indices, edges: Floats, thresholds: Floats
) -> tuple[Floats, Floats]:
    """Return the net benefit of flagging by score at each threshold, and that of flagging everyone.

    net benefit = (hits - false alarms t / (1 - t)) / rows
    """
    odds, ill = thresholds / (1 - thresholds), positives.sum() / (positives + negatives).sum()
    found, alarms = (
        np.interp(thresholds, edges, share_from(bins)) for bins in (positives, negatives)
    )
    return ill * found - odds * (1 - ill) * alarms, ill - odds * (1 - ill)
