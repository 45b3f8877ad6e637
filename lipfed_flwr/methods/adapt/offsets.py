"""The offset b that brings a site's two TPRs nearest to the federation's.

A row's margin is its log-odds of the positive label minus the threshold's, and the row is called
positive if margin + b >= 0. With n_y rows of label y, the federation's rate t_y, and v_y the
variance that privacy noise gives t_y, b minimises

    J(b) = sum over y of (TPR_y(b) - t_y)^2 / (t_y (1 - t_y) / n_y + v_y)  +  (b / PRIOR_SD)^2.

Every pair here is in the order (negative, positive).
"""

from dataclasses import dataclass

import numpy as np

from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.types import Floats, Indices

MIN_ROWS_OF_A_LABEL = 20
MIN_ROWS_TO_MATCH = 50
"""With fewer of a label, matching the TPRs costs a site more accuracy than it closes of the gap."""
PRIOR_SD = 0.5
MIN_GAIN = 4.0
"""The fall in J that a gap of two standard errors gives. A smaller one could be luck."""
MAX_ACCURACY_COST = 0.02

Margins = tuple[Floats, Floats]


@dataclass(frozen=True)
class Target:
    """The federation's t and v, and the sensitivity that an offset must reach."""

    rates: Floats
    variances: Floats | float = 0.0
    least_sensitivity: float = 0.0

    @classmethod
    def of(
        cls, counts: Indices, correct: Floats, settings: Settings, noise: float = 0
    ) -> "Target | None":
        """Return the mean TPRs of the sites that have enough rows of both labels, if any has.

        `counts` and `correct` are sites by labels, and `noise` is the variance of one `correct`.
        """
        is_used = (counts >= MIN_ROWS_OF_A_LABEL).all(axis=1)
        if not is_used.any():
            return None
        counts, correct = counts[is_used], correct[is_used]
        variances = (noise / np.square(counts)).sum(axis=0) / len(counts) ** 2
        rates, sensitivity = (correct / counts).mean(axis=0), settings.sensitivity
        if settings.class_weight == "balanced" and settings.threshold is None:
            rates[:] = rates.mean()  # the user wants both labels served alike
        # These sites may have made up for smaller ones, so together they must find no fewer.
        least = max(sensitivity, correct[:, 1].sum() / counts[:, 1].sum()) if sensitivity else 0
        return cls(rates, variances, float(least))


def has_enough(margins: Margins) -> bool:
    return min(map(len, margins)) >= MIN_ROWS_OF_A_LABEL


def correct_at(margins: Margins, offsets: Floats) -> Indices:
    """Return the rows that are decided correctly, offsets by labels."""
    negatives, positives = (np.searchsorted(np.sort(each), -offsets) for each in margins)
    return np.stack([negatives, len(margins[1]) - positives], axis=1)


def fit_offset(
    margins: Margins,
    target: Target,
    also_reaching: Margins | None = None,
    accuracy_before: float = 1,
) -> float:
    """Return b, or 0 if the rows are too few or show no clear gap.

    The least sensitivity comes before all else. It must also hold on `also_reaching`. Next, the
    accuracy may fall only a little below its value without b, or `accuracy_before` if that is lower.
    """
    if not has_enough(margins):
        return 0.0
    both = [margins, also_reaching or margins]
    values = np.unique(np.concatenate([*both[0], *both[1]]))
    offsets = np.concatenate([[0, 1 - values[0]], -(values[1:] + values[:-1]) / 2])
    counts, correct = np.array([len(each) for each in margins]), correct_at(margins, offsets)

    rates = target.rates.clip(1 / counts, 1 - 1 / counts)  # at 0 or 1 the variance would vanish
    variances = rates * (1 - rates) / counts + target.variances
    cost = (np.square(correct / counts - target.rates) / variances).sum(axis=1)
    cost += np.square(offsets / PRIOR_SD)
    cost[0] -= MIN_GAIN

    found = np.min([correct_at(each, offsets)[:, 1] / len(each[1]) for each in both], axis=0)
    reaches = found >= target.least_sensitivity
    accuracy = correct.sum(axis=1) / counts.sum()
    nearest = np.where(reaches, np.abs(offsets), np.inf).argmin()
    is_allowed = reaches & (accuracy >= min(accuracy[nearest], accuracy_before) - MAX_ACCURACY_COST)
    return float(offsets[np.where(is_allowed, cost, np.inf).argmin()])
