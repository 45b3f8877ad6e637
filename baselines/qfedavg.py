"""q-FedAvg (Li, Sanjabi, Beirami and Smith 2020).

Unlike in the paper, clients are weighted by size, and L is not 1 / learning rate by default.
"""

import numpy as np
from numpy.typing import NDArray

from lipfed_flwr import FedAvg, Update, Weights

from . import declarations


class QFedAvg(declarations.QFedAvg, FedAvg):
    """Minimises sum_k p_k F_k^(q + 1) / (q + 1). With d_k = w - w_k:

        w <- w - sum_k p_k F_k^q d_k / sum_k p_k F_k^q (1 + q L |d_k|^2 / F_k)

    The log's `step_size` is the step's length against a plain weighted average of the d_k.
    """

    needs_losses = needs_lengths = needs_only_sums = weighs_by_replies = True

    def summed_weights(self, updates: list[Update]) -> NDArray[np.float64]:
        losses = np.array([update.loss for update in updates]) + 1e-10
        sizes = np.array([update.size for update in updates])
        return np.stack([sizes * (losses / losses.max()) ** self.options.q, sizes, sizes])

    def aggregate(self, updates: list[Update]) -> Weights:
        q = self.options.q
        lipschitz = self.options.lipschitz or 1 / self.settings.learning_rate
        losses = np.array([update.loss for update in updates]) + 1e-10
        weights = self.summed_weights(updates)[0]

        direction, curvature = np.zeros_like(self.delta(updates[0])), 0.0
        for update, weight, loss in zip(updates, weights, losses, strict=True):
            direction += weight * self.delta(update)
            curvature += weight * (1 + q * lipschitz * self.squared_length(update) / loss)
        self.logged["step_size"] = float(weights.sum() / curvature)
        return self.descend(direction / curvature, updates)
