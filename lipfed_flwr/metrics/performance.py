"""The usual figures of a classifier, with intervals, for any part of the data."""

from typing import Any

import numpy as np

from lipfed_flwr.metrics.curves import auc
from lipfed_flwr.metrics.evidence import Evidence, Rate
from lipfed_flwr.metrics.intervals import Figure, ratio, wilson_interval

ALL = slice(None)


def label_rates(evidence: Evidence, clients: Any = ALL, strata: Any = ALL) -> Rate:
    """Return each label's TPR in some clients and strata. Each is a slice or a mask."""
    if strata is ALL:
        return evidence.by_label[clients].sum(axis=0)
    return evidence.cells[clients][:, :, strata].sum(axis=(0, 2))


def largest_effect(evidence: Evidence, clients: Any = ALL) -> float:
    rows = evidence.by_label.count[clients].sum(axis=1)
    return float(np.fmax(1, ratio(rows @ evidence.largest_effects[clients], rows.sum())))


def area_under_roc(evidence: Evidence, clients: Any = ALL, strata: Any = ALL) -> Figure:
    if evidence.bins is None:
        return Figure()
    tally, layout = evidence.tally, evidence.layout
    is_site = len(evidence.whole[clients]) == 1 and (strata is ALL or layout.shape[2] == 1)
    if is_site and tally.own is not None and (told := tally.own[clients][0])[1]:
        value, size = told[0] / told[1], told[1]  # from its rows, as merged bins are rough
    else:
        own, rivals = (bins[clients][:, :, strata].sum(axis=(0, 2)) for bins in evidence.bins)
        labels = [layout.positive] if layout.is_binary else ALL
        value, size = auc(own[labels], rivals[labels])
    return Figure.of_share(value, size / largest_effect(evidence, clients))


def performance(evidence: Evidence, clients: Any = ALL, strata: Any = ALL) -> dict[str, Figure]:
    """Return each figure for some clients and strata, pooled, by its name in `sites.csv`."""
    layout, rates = evidence.layout, label_rates(evidence, clients, strata)
    is_whole = evidence.whole[clients][:, strata]
    cells = evidence.cells[clients][:, :, strata]
    count, correct = (
        (x * is_whole[:, None]).sum(axis=(0, 2)) for x in (cells.count, cells.correct)
    )
    rows = cells.count.sum(axis=(1, 2))
    effect = float(np.fmax(1, ratio(rows @ evidence.client_effects[clients], rows.sum())))
    every, right = rates.count.sum(), rates.correct.sum()
    if strata is ALL:
        every, right = evidence.counts.sizes[clients].sum(), evidence.counts.right[clients].sum()
    elif layout.is_binary:
        every, right = count.sum(), correct.sum()
    figures = {
        "accuracy": Figure.of_share(ratio(right, every), every / effect),
        "balanced_accuracy": _balanced(rates, effect, evidence.fewest),
        "auc": area_under_roc(evidence, clients, strata),
    }
    if not layout.is_binary:
        return figures

    yes, no, effect = layout.positive, 1 - layout.positive, largest_effect(evidence, clients)
    flagged = correct[yes] + count[no] - correct[no]
    return figures | {
        "sensitivity": Figure.of_share(rates.value[yes], rates.size[yes]),
        "specificity": Figure.of_share(rates.value[no], rates.size[no]),
        "ppv": Figure.of_share(ratio(correct[yes], flagged), flagged / effect),
        "observed_over_expected": _observed_over_expected(evidence, clients, strata, effect),
    }


def _observed_over_expected(evidence: Evidence, clients: Any, strata: Any, effect: float) -> Figure:
    """R = positive rows / sum of scores. Its interval is Wilson's for the positive share, at the
    size that gives the variance of y - R s, which counts as at least R s (1 - s)."""
    edges, sums = evidence.tally.edges, evidence.tally.score_sums
    if evidence.bins is None or edges is None or sums is None:
        return Figure()
    if not evidence.layout.scale.gives_probabilities:
        return Figure()
    is_whole = evidence.whole[clients][:, strata]
    bins = np.einsum("klab,ka->lb", evidence.bins[0][clients][:, :, strata], is_whole)
    rows, positives = bins.sum(axis=0), bins[evidence.layout.positive]
    n, seen, expected = rows.sum(), positives.sum(), (sums[clients][:, strata] * is_whole).sum()
    if not expected > 0:
        return Figure()
    r, s = seen / expected, (edges[:-1] + edges[1:]) / 2
    squares = max(seen - 2 * r * positives @ s + r**2 * rows @ s**2, r * rows @ (s * (1 - s)))
    size = max(n, seen * (n - seen) / squares) if squares > 0 else n
    return Figure(
        *(part * n / float(expected) for part in Figure.of_share(seen / n, size / effect))
    )


def _balanced(rates: Rate, effect: float, fewest: int) -> Figure:
    """The mean TPR of the labels that occur. The distances to their limits add in quadrature."""
    rates = rates[rates.count > 0]
    if len(rates.count) < 2:
        return Figure()
    tpr, size = rates.value, np.minimum(rates.size, rates.count / effect)
    few = np.minimum(rates.correct, rates.count - rates.correct)
    # Rounding by half a case adds a quarter to a count's variance.
    size = size / (1 + np.nan_to_num(ratio(0.25 * (few <= fewest), rates.correct * (1 - tpr))))
    down, up = (np.linalg.norm(end - tpr) / len(tpr) for end in wilson_interval(tpr * size, size))
    return Figure(float(tpr.mean()), float(tpr.mean() - down), float(tpr.mean() + up))
