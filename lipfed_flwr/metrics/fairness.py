"""Measures of fairness from other work: the worst tenth of sites, and Fairlearn's two differences."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lipfed_flwr.core.types import Floats
from lipfed_flwr.metrics.counts import ranges
from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.intervals import ratio


def fairness(evidence: Evidence) -> dict[str, float]:
    each = fairness_with(evidence, evidence.counts.correct[None])
    return {name: float(values[0]) for name, values in each.items()}


def fairness_with(evidence: Evidence, correct: NDArray[Any]) -> dict[str, Floats]:
    """Return the figures for each of several draws of `Tally.correct`, along its first axis.

        worst_tenth_accuracy          = the mean accuracy of the worst tenth of the sites, rounded up
        equalized_odds_difference     = the larger of the ranges of sensitivity and of specificity
        demographic_parity_difference = the range of the selection rate

    A range is over the sites or, under a name such as `equalized_odds_difference:sex`, over a
    `group-by` column's values. A rate of under `min_size` rows is left out.
    """
    counts, layout = evidence.counts, evidence.layout
    tenth = max(math.ceil(np.count_nonzero(counts.sizes) / 10), 1)
    found = {
        "worst_tenth_accuracy": np.sort(counts.accuracies_with(correct))[:, :tenth].mean(axis=1)
    }
    if not layout.is_binary:
        return found

    count, right = evidence.cells.count[None], correct.reshape(-1, *layout.shape)
    yes, no, whole = layout.positive, 1 - layout.positive, evidence.whole[:, None]
    flagged = (right[:, :, [yes]] + count[:, :, [no]] - right[:, :, [no]]) * whole
    sums = right, count, flagged, count.sum(axis=2, keepdims=True) * whole
    # Each is [draws, the groups to compare, labels].
    by_site, pools = [each.sum(axis=3) for each in sums], evidence.rest[:, :-1]
    groupings = {"": [by_site[0] + pools[..., 1], by_site[1] + pools[..., 0], *by_site[2:]]}
    masks = layout.categories()
    for column, values in layout.attributes.items():
        members = np.array([masks[column, value] for value in values])
        groupings[f":{column}"] = [members @ each.sum(axis=1).swapaxes(1, 2) for each in sums]

    def widest(top: Floats, rows: Floats) -> Floats:
        rates = ratio(top, rows * (rows >= evidence.min_size))
        return np.asarray(ranges(rates, axis=1).max(axis=1))

    for suffix, each in groupings.items():
        found[f"equalized_odds_difference{suffix}"] = widest(*each[:2])
        found[f"demographic_parity_difference{suffix}"] = widest(*each[2:])
    return found
