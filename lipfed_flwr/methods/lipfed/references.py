"""The risk that each subgroup is held to: that of the same group at the other clients."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from lipfed_flwr.methods.group_report import MIN_VARIANCE

Weighting = Literal["inverse-variance", "variance", "uniform"]
VARIANCE_POWER = {"inverse-variance": -1, "variance": 1, "uniform": 0}


def reference_risks(
    risks: NDArray[np.float64],
    variances: NDArray[np.float64],
    weighting: Weighting = "inverse-variance",
) -> NDArray[np.float64]:
    """Return the references of the paper's Equation 5, as a clients-by-groups array.

        ref[k, g] = sum_{j != k} w[j, g] R[j, g] / sum_{j != k} w[j, g],   w = 1 / AV

    `risks` is NaN where a client has not reported a group. The reference is NaN where no other
    client has.
    """
    reported = ~np.isnan(risks)
    weights = np.where(reported, np.fmax(variances, MIN_VARIANCE) ** VARIANCE_POWER[weighting], 0)
    total = _sum_of_others(weights)
    weighted = _sum_of_others(np.where(reported, weights * risks, 0))
    return np.divide(weighted, total, out=np.full_like(total, np.nan), where=total > 0)


def without_the_misled(risks: NDArray[np.float64], num_labels: int) -> NDArray[np.float64]:
    """Forget the bounded risks of clients at which the model does worse than guessing. This is ours.

    Their labels may be wrong, and serving them better would then harm all others.
    """
    means = np.nansum(risks, axis=1) / np.maximum((~np.isnan(risks)).sum(axis=1), 1)
    return np.where((means > 1 - 1 / num_labels)[:, None], np.nan, risks)


def capped_references(references: NDArray[np.float64], margin: float) -> NDArray[np.float64]:
    """Hold no group to a reference far worse than its client's other groups have. This is ours.

        ref[k, g] <- min(ref[k, g], mean over g' of ref[k, g'] + margin)

    Without it, giving up on the hardest label at every client is a cheap way to close its gap.
    """
    known = np.maximum((~np.isnan(references)).sum(axis=1, keepdims=True), 1)
    capped: NDArray[np.float64] = np.minimum(
        references, np.nansum(references, axis=1, keepdims=True) / known + margin
    )
    return capped


def _sum_of_others(values: NDArray[np.float64]) -> NDArray[np.float64]:
    # Subtracting a row from the total would lose the others' digits beside one huge weight.
    others = np.zeros_like(values)
    others[1:] += np.cumsum(values[:-1], axis=0)
    others[:-1] += np.cumsum(values[:0:-1], axis=0)[::-1]
    return others
