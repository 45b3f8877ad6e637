"""Counts that tell of a mistake in the data, and not of a poor model."""

import numpy as np
from scipy.special import ndtri

from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.performance import ALL, auc_and_size, largest_effect

_FALSE_ALARMS = 0.001
_MIN_ROWS = 20


def worse_than_guessing(evidence: Evidence, clients: slice = ALL) -> str | None:
    """Return the figure in which a client, or all together, clearly falls short of a guess.

    The errors are those of a model that does guess, whose AUC has the variance (m + n + 1) / (12 m n).
    """
    rates, labels = evidence.by_label[clients].sum(axis=0), len(evidence.layout.labels)
    is_there = rates.count > 0
    if is_there.sum() < 2:
        return None
    tests = 1 if clients is ALL else len(evidence.layout.clients)
    reach = -ndtri(_FALSE_ALARMS / tests) * largest_effect(evidence, clients) ** 0.5
    if labels == 2 and (auc := auc_and_size(evidence, clients)[0]) < 0.45:
        m, n = rates.count.astype(float)
        if auc < 0.5 - reach * np.sqrt((m + n + 1) / (12 * m * n)):
            return f"AUC {auc:.2f}"
    chance, right = 1 / labels, rates.value[is_there].mean()
    error = np.sqrt(chance * (1 - chance) * (1 / rates.count[is_there]).sum()) / is_there.sum()
    if not right < min(0.9 * chance, chance - reach * error):
        return None
    # A site may have only those labels that the model misses everywhere.
    elsewhere = (evidence.by_label.sum(axis=0) - rates).value[is_there]
    is_unusual = is_there.all() or np.nan_to_num(elsewhere).mean() > 2 * chance
    return f"balanced accuracy {right:.0%}" if is_unusual else None


def holds_confidences(evidence: Evidence, clients: slice = ALL) -> bool:
    """Tell scores that are max(p, 1 - p): none is under a half, yet many cases are negative.

    Scores that are only far too high still tell the cases apart, and thin out towards a half.
    """
    layout, edges = evidence.layout, evidence.tally.edges
    is_plain = layout.is_binary and layout.scale.name in ("probability", "percent")
    if not is_plain or evidence.bins is None or edges is None:
        return False
    by_label = (by_site := evidence.bins[0][clients]).sum(axis=(0, 2))
    rows = by_label.sum(axis=0)
    has_low = by_site[..., edges[:-1] < 0.5].any(axis=(1, 2, 3))
    if (own := evidence.tally.own) is not None:  # merged bins do not tell
        has_low = np.where(own[clients, 1] > 0, own[clients, 2] > 0, has_low)
    if rows.sum() < _MIN_ROWS or has_low.any():
        return False
    expected = rows @ (1 - edges[:-1])
    are_many = by_label[1 - layout.positive].sum() > expected + 3 * np.sqrt(expected) + 3
    starts_at_half = rows[edges[:-1] < 0.55].sum() > 0.02 * rows.sum()
    return bool(are_many and (starts_at_half or auc_and_size(evidence, clients)[0] < 0.7))
