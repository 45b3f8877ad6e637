"""FedMinMax (Papadaki, Martinez, Bertran, Sapiro and Rodrigues 2022).

Unlike in the paper, clients take several local steps in place of one on all their rows, the weights
have a floor, and the result is the last model.
"""

import numpy as np
import torch
from torch import Tensor

from lipfed_flwr import Batch, FedAvg, Method, Payload, Setup, Turn, Update, Weights

from . import declarations
from .simplex import project

FLOOR = 1e-3


class FedMinMaxRule(FedAvg):
    """Minimises the worst mixture of the risks R_g of groups that span the clients.

        v_g = mu_g / rho_g,   mu <- Proj(mu + gamma R)

    rho_g is a group's share of all the data, and mu starts there. A group that no present client
    reported keeps its entry.
    """

    needs_losses = needs_only_sums = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._group_shares = setup.counted_group_sizes.sum(axis=0) / setup.sizes.sum()
        self.state["mixture"] = self._group_shares.copy()

    def instruct(self, client: int) -> Payload:
        mixture, shares = self.state["mixture"], self._group_shares
        weights = np.divide(mixture, shares, out=np.ones_like(shares), where=shares > 0)
        return {"fedminmax.weights": weights}

    def aggregate(self, updates: list[Update]) -> Weights:
        counted = self.setup.sizes / self.setup.group_sizes.sum(axis=1)  # 1, if sites count by size
        sizes = np.array([update.group_sizes * counted[update.client] for update in updates])
        losses = np.array([update.group_losses for update in updates])
        known, step = sizes.sum(axis=0) > 0, self.options.step
        if step and known.any():
            risks = np.nansum(sizes * losses, axis=0)[known] / sizes.sum(axis=0)[known]
            mixture = self.state["mixture"]
            mixture[known] = project(mixture[known] + step * risks, mixture[known].sum(), FLOOR)
        return super().aggregate(updates)


class FedMinMax(declarations.FedMinMax, Method):
    """Each client minimises the mean over its batch of v_g times an example's loss."""

    server_rule = FedMinMaxRule

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        self._weights = torch.tensor(turn.received["fedminmax.weights"], device=turn.device)

    def example_weights(self, batch: Batch) -> Tensor:
        return self._weights[batch.groups]
