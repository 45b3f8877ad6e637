"""GIFAIR-FL, the global form with one client per group (Yue, Nouiehed and Al Kontar 2023).

Unlike in the paper, the ranks are one round old, and the scale is applied after clipping.
"""

from typing import ClassVar

import numpy as np

from lipfed_flwr import FedAvg, Method, Payload, Update, Weights

from . import declarations


class GIFAIRRule(FedAvg):
    """Minimises sum_k p_k F_k + lambda sum_{i<j} |F_i - F_j| by scaling each client's loss:

        a_k = 1 + lambda r_k / p_k,   r_k = sum_j sign(F_k - F_j)

    lambda is a fraction of min_k p_k / (K - 1), the most that keeps every a_k positive. The ranks
    use each client's latest loss, and leave out clients that have sent none yet.
    """

    needs_losses = needs_only_sums = True

    def instruct(self, client: int) -> Payload:
        losses = self.state.setdefault("losses", np.full(len(self.shares), np.nan))
        rank = np.nansum(np.sign(losses[client] - losses))
        strength = self.options.fraction * self.shares.min() / max(len(losses) - 1, 1)
        return {"gifair.scale": 1 + strength * rank / self.shares[client]}

    def aggregate(self, updates: list[Update]) -> Weights:
        for update in updates:
            self.state["losses"][update.client] = update.loss
        return super().aggregate(updates)


class GIFAIR(declarations.GIFAIR, Method):
    server_rule = GIFAIRRule
    site_instructions: ClassVar = {"gifair.scale": (0.25, 2)}

    def correct_gradients(self) -> None:
        # Scaling the loss instead would let the clipping undo it.
        for parameter in self.turn.parameters.values():
            assert parameter.grad is not None
            parameter.grad *= self.turn.received["gifair.scale"]
