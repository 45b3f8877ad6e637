"""Agnostic federated learning (Mohri, Sivek and Suresh 2019).

Unlike in the paper, clients take several local steps, and the result is the last model, not the
mean of all.
"""

import numpy as np
from numpy.typing import ArrayLike

from lipfed_flwr import FedAvg, Update, Weights

from . import declarations
from .simplex import project


class AFL(declarations.AFL, FedAvg):
    """Minimises the worst mixture of the clients' losses.

        w <- sum_k lambda_k w_k,   then   lambda <- Proj(lambda + gamma F)

    lambda starts at the clients' shares of the data. Absent clients keep their entries.
    """

    needs_losses = needs_only_sums = True

    def summed_weights(self, updates: list[Update]) -> ArrayLike:
        mixture, present = self.state.get("mixture", self.shares), [u.client for u in updates]
        return self.factors(updates) * (mixture if mixture[present].any() else self.shares)[present]

    def aggregate(self, updates: list[Update]) -> Weights:
        model = self.average(updates, self.summed_weights(updates))
        mixture = self.state.setdefault("mixture", self.shares.copy())
        present = [update.client for update in updates]
        mass = mixture[present].sum()
        losses = np.array([update.loss for update in updates])
        mixture[present] = project(mixture[present] + self.options.step * losses, total=mass)
        return model
