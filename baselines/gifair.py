"""GIFAIR-FL, the global form with one client per group (Yue, Nouiehed and Al Kontar 2023)."""

from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field

from lipfed_flwr import FedAvg, Method, Payload, Search, Update, Weights


class GIFAIRRule(FedAvg):
    """Minimises sum_k p_k F_k + lambda sum_{i<j} |F_i - F_j| by scaling each client's loss:

        a_k = 1 + lambda r_k / p_k,   r_k = sum_j sign(F_k - F_j)

    lambda is a fraction of min_k p_k / (K - 1), the most that keeps every a_k positive. The ranks
    use each client's latest loss, and leave out clients that have sent none yet.
    """

    needs_losses = True

    def instruct(self, client: int) -> Payload:
        losses = self.state.setdefault("losses", np.full(len(self.shares), np.nan))
        rank = np.nansum(np.sign(losses[client] - losses))
        strength = self.options.fraction * self.shares.min() / max(len(losses) - 1, 1)
        return {"gifair.scale": 1 + strength * rank / self.shares[client]}

    def aggregate(self, updates: list[Update]) -> Weights:
        for update in updates:
            self.state["losses"][update.client] = update.loss
        return super().aggregate(updates)


class GIFAIR(Method):
    class Options(BaseModel):
        fraction: Annotated[float, Search(0.05, 0.95)] = Field(
            0.5, ge=0, lt=1, description="lambda, as a share of its limit."
        )

    server_rule = GIFAIRRule
    needs_sgd = True  # Adam would cancel a_k, as it does any factor on the gradients

    def correct_gradients(self) -> None:
        # Scaling the loss instead would let the clipping undo it.
        for parameter in self.turn.parameters.values():
            assert parameter.grad is not None
            parameter.grad *= self.turn.received["gifair.scale"]
