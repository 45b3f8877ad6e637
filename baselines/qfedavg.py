"""q-FedAvg (Li, Sanjabi, Beirami and Smith 2020)."""

import numpy as np

from lipfed_flwr import FedAvg, Update, Weights

from . import declarations


class QFedAvg(declarations.QFedAvg, FedAvg):
    """Minimises sum_k p_k F_k^(q + 1) / (q + 1). With d_k = w - w_k:

        w <- w - sum_k p_k F_k^q d_k / sum_k p_k F_k^q (1 + q L |d_k|^2 / F_k)

    The log's `step_size` is the step's length against a plain weighted average of the d_k.
    """

    needs_losses = True

    def aggregate(self, updates: list[Update]) -> Weights:
        q = self.options.q
        lipschitz = self.options.lipschitz or 1 / self.settings.learning_rate
        losses = np.array([update.loss for update in updates]) + 1e-10
        weights = np.array([update.size for update in updates]) * (losses / losses.max()) ** q

        direction, curvature = np.zeros_like(self.delta(updates[0])), 0.0
        for update, weight, loss in zip(updates, weights, losses, strict=True):
            delta = self.delta(update)
            direction += weight * delta
            curvature += weight * (1 + q * lipschitz * np.square(delta).sum() / loss)
        self.logged["step_size"] = float(weights.sum() / curvature)
        return self.descend(direction / curvature, updates)
