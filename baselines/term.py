"""Tilted empirical risk minimisation over clients (Li, Beirami, Sanjabi and Smith 2021).

Unlike in the paper, clients take several local steps, and there is no running estimate of the
normaliser.
"""

import numpy as np
from numpy.typing import ArrayLike

from lipfed_flwr import FedAvg, Update, Weights

from . import declarations


class TERM(declarations.TERM, FedAvg):
    """Minimises (1 / t) ln sum_k p_k exp(t F_k).

    w <- sum_k a_k w_k,   with a_k in proportion to p_k exp(t F_k)
    """

    needs_losses = needs_only_sums = weighs_by_replies = True

    def summed_weights(self, updates: list[Update]) -> ArrayLike:
        tilted = self.options.tilt * np.array([update.loss for update in updates])
        sizes = np.array([update.size for update in updates])
        return np.asarray(sizes * np.exp(tilted - tilted.max()))

    def aggregate(self, updates: list[Update]) -> Weights:
        return self.average(updates, self.summed_weights(updates))
