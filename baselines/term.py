"""Tilted empirical risk minimisation over clients (Li, Beirami, Sanjabi and Smith 2021)."""

import numpy as np

from lipfed_flwr import FedAvg, Update, Weights

from . import declarations


class TERM(declarations.TERM, FedAvg):
    """Minimises (1 / t) ln sum_k p_k exp(t F_k).

    w <- sum_k a_k w_k,   with a_k in proportion to p_k exp(t F_k)
    """

    needs_losses = True

    def aggregate(self, updates: list[Update]) -> Weights:
        tilted = self.options.tilt * np.array([update.loss for update in updates])
        sizes = np.array([update.size for update in updates])
        return self.average(updates, sizes * np.exp(tilted - tilted.max()))
