"""LipFed's arithmetic on the server: each subgroup's reference, and the barrier once a round.

Risks R and references are arrays of clients by groups, with NaN where they are unknown.
"""

import numpy as np

from lipfed_flwr.core.types import Floats
from lipfed_flwr.methods.group_report import MIN_VARIANCE
from lipfed_flwr.methods.lipfed.options import LipFedOptions

VARIANCE_POWER = {"inverse-variance": -1, "variance": 1, "uniform": 0}
MAX_FACTOR = 4.0
"""No client's factor is over this many times another's, so that none can take the model over."""


def reference_risks(
    risks: Floats, variances: Floats, weighting: str = "inverse-variance"
) -> Floats:
    """Return the risks of the same groups at the other clients, by the paper's Equation 5:

    ref[k, g] = sum_{j != k} w[j, g] R[j, g] / sum_{j != k} w[j, g],   w = 1 / AV
    """
    reported = ~np.isnan(risks)
    weights = np.where(reported, np.fmax(variances, MIN_VARIANCE) ** VARIANCE_POWER[weighting], 0)
    total = _sum_of_others(weights)
    weighted = _sum_of_others(np.where(reported, weights * risks, 0))
    return np.divide(weighted, total, out=np.full_like(total, np.nan), where=total > 0)


def without_the_misled(risks: Floats, num_labels: int) -> Floats:
    """Forget the bounded risks of clients at which the model does worse than guessing. This is ours.

    Their labels may be wrong, and serving them better would then harm all others.
    """
    return np.where(_mean_over_groups(risks) > 1 - 1 / num_labels, np.nan, risks)


def capped_references(references: Floats, margin: float) -> Floats:
    """Hold no group to a reference far worse than its client's other groups have. This is ours.

        ref[k, g] <- min(ref[k, g], mean over g' of ref[k, g'] + margin)

    Without it, giving up on the hardest label at every client is a cheap way to close its gap.
    """
    return np.asarray(np.minimum(references, _mean_over_groups(references) + margin))


def constraints_of(risks: Floats, references: Floats) -> Floats:
    """Return C[k] = mean over g of max(R[k, g] - ref[k, g], 0), or 0 with nothing to compare."""
    return _mean_over_groups(np.maximum(risks - references, 0))[:, 0]


def factors_and_margins(
    risks: Floats, references: Floats, options: LipFedOptions
) -> tuple[Floats, Floats]:
    """Return the slopes of two barriers, which weight the clients and their groups. This is ours.

        B       = max(tolerance, max C + slack, 4/3 max C), which gives way so that each log exists
        m[k]    = min(4, 1 + weight (C[k] - min C) / (B - C[k]))
        d[k, g] = -s ln(max R[k] + group-slack - R[k, g]),   s = (max C / (3 (B - max C)))^2

    m holds the slopes of -ln(B - C) as multiples of the least. They go into the average, since a
    factor on a client's loss hardly moves its model: clipping removes it, and many local steps lead
    to the same optimum.

    Training takes d off the logit of each group's label. Without it, a model that favours the worst
    clients gives up on their hardest group. s is 1 when the bound gives way, and near 0 while all
    gaps are small, so the risks stay calibrated.
    """
    worst = (constraints := constraints_of(risks, references)).max()
    bound = max(options.tolerance, worst + max(options.slack, worst / (MAX_FACTOR - 1)))
    excess = (constraints - constraints.min()) / (bound - constraints)
    factors = np.minimum(1 + options.weight * excess, MAX_FACTOR)

    risks = np.where(np.isnan(risks), references, risks)
    risks = np.where(np.isnan(risks), _mean_over_groups(risks), risks)
    strength = options.weight * (worst / (bound - worst) / (MAX_FACTOR - 1)) ** 2
    margins = -strength * np.log(risks.max(axis=1, keepdims=True) + options.group_slack - risks)
    return factors, margins - margins.min(axis=1, keepdims=True)


def _mean_over_groups(values: Floats) -> Floats:
    """Return a column, with 0 for a client of which nothing is known."""
    known = np.maximum((~np.isnan(values)).sum(axis=1), 1)
    return np.asarray(np.nansum(values, axis=1) / known)[:, None]


def _sum_of_others(values: Floats) -> Floats:
    # Subtracting a row from the total would lose the others' digits beside one huge weight.
    others = np.zeros_like(values)
    others[1:] += np.cumsum(values[:-1], axis=0)
    others[:-1] += np.cumsum(values[:0:-1], axis=0)[::-1]
    return others
