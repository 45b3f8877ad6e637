"""The barrier once a round: its slopes weight the clients' models and their groups. This is ours.

A factor on a client's whole loss hardly moves the model that it returns: clipping removes the factor,
and many local steps lead to the same optimum. So the barrier's slope has to go into the average.
"""

from dataclasses import dataclass

import numpy as np

from lipfed_flwr.core.types import Floats
from lipfed_flwr.methods.lipfed.options import LipFedOptions

MAX_FACTOR = 4.0
"""No client's factor is over this many times another's, so that none can take the model over."""


@dataclass(frozen=True)
class Slopes:
    """For risks and references of clients by groups, which are NaN where they are unknown."""

    risks: Floats
    references: Floats
    constraints: Floats
    """C[k] = mean over g of max(R[k, g] - ref[k, g], 0), or 0 with nothing to compare."""
    bound: float
    """B = max(tolerance, largest C + slack, 4/3 largest C). It gives way, so every logarithm exists."""
    options: LipFedOptions

    @classmethod
    def of(cls, risks: Floats, references: Floats, options: LipFedOptions) -> "Slopes":
        gaps = np.maximum(risks - references, 0)
        constraints = np.nansum(gaps, axis=1) / np.maximum((~np.isnan(gaps)).sum(axis=1), 1)
        worst = constraints.max()
        bound = max(options.tolerance, worst + max(options.slack, worst / (MAX_FACTOR - 1)))
        return cls(risks, references, constraints, bound, options)

    def client_factors(self) -> Floats:
        """Return the slopes of -ln(B - C) as multiples of the least, with the excess times weight:

        m[k] = min(4, 1 + weight (C[k] - least C) / (B - C[k]))
        """
        excess = (self.constraints - self.constraints.min()) / (self.bound - self.constraints)
        return np.asarray(np.minimum(1 + self.options.weight * excess, MAX_FACTOR))

    def group_margins(self) -> Floats:
        """Return what training takes off the logit of each group's label, from a second barrier:

            d[k, g] = -s ln(largest R[k] + group-slack - R[k, g]),   s = (max C / (3 (B - max C)))^2

        Without it, a model that favours the worst clients gives up on their hardest group. s is 1
        when the bound gives way, and near 0 while all gaps are small, so the risks stay calibrated.
        """
        risks = np.where(np.isnan(self.risks), self.references, self.risks)
        known = np.maximum((~np.isnan(risks)).sum(axis=1, keepdims=True), 1)
        risks = np.where(np.isnan(risks), np.nansum(risks, axis=1, keepdims=True) / known, risks)
        worst, options = self.constraints.max(), self.options
        strength = options.weight * (worst / (self.bound - worst) / (MAX_FACTOR - 1)) ** 2
        margins = -strength * np.log(risks.max(axis=1, keepdims=True) + options.group_slack - risks)
        return np.asarray(margins - margins.min(axis=1, keepdims=True))
