"""FairFed (Ezzeldin, Yan, He, Ferrara and Avestimehr 2023).

Unlike in the paper, the server sees each client's counts, and not only their secure sum.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lipfed_flwr import (
    Batch,
    FedAvg,
    Method,
    Turn,
    Update,
    Weights,
)

from . import declarations


class FairFedRule(FedAvg):
    """Favours clients whose equal opportunity difference, TPR(A=0) - TPR(A=1), is near the global one.

        u_k <- u_k - beta (gap_k - mean gap),   w <- sum_k u_k w_k / sum_k u_k

    gap_k compares the client's difference with that of the pooled counts. Where the client has
    none, it compares accuracies. u starts at the clients' shares of the data, and stays at 0 or more.
    """

    needs_accuracies = needs_only_sums = weighs_by_replies = True

    def summed_weights(self, updates: list[Update]) -> NDArray[np.float64]:
        weights, present = self._next_weights(updates), [update.client for update in updates]
        return self.factors(updates) * (weights if weights[present].any() else self.shares)[present]

    def aggregate(self, updates: list[Update]) -> Weights:
        model = self.average(updates, self.summed_weights(updates))
        self.state["weights"] = self._next_weights(updates)
        return model

    def _next_weights(self, updates: list[Update]) -> NDArray[np.float64]:
        sizes = np.array([update.group_sizes for update in updates])
        correct = np.nan_to_num(sizes * np.array([update.group_accuracies for update in updates]))
        positive = declarations.positive_label(self.settings, self.setup.task)
        pooled = _scores(correct.sum(axis=0), sizes.sum(axis=0), positive)
        gaps = np.abs(_scores(correct, sizes, positive) - pooled)
        gaps = np.where(np.isnan(gaps[:, 0]), gaps[:, 1], gaps[:, 0])

        weights = self.state.get("weights", self.shares).copy()
        present = np.array([update.client for update in updates])
        if (known := ~np.isnan(gaps)).any():
            weights[present[known]] -= self.options.beta * (gaps[known] - gaps[known].mean())
            weights.clip(min=0, out=weights)
        return weights


def _scores(
    correct: NDArray[np.float64], sizes: NDArray[np.int64], positive: int
) -> NDArray[np.float64]:
    """Return (equal opportunity difference, accuracy) along the last axis, or NaN for no data."""
    # The four groups are (label, attribute): (0, 0), (0, 1), (1, 0), (1, 1).
    groups = slice(2 * positive, 2 * positive + 2)
    with np.errstate(invalid="ignore"):
        tpr = correct[..., groups] / sizes[..., groups]
        return np.stack([tpr[..., 0] - tpr[..., 1], correct.sum(-1) / sizes.sum(-1)], axis=-1)


class FairFed(declarations.FairFed, Method):
    """Clients also reweigh their examples by P(A=a) P(Y=y) / P(A=a, Y=y), unless that is turned off."""

    server_rule = FairFedRule

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        noisy = turn.released if turn.settings.dp_model_epsilon else None
        sizes = (noisy.counts if noisy else turn.group_sizes).reshape(2, 2)
        if_independent = np.outer(sizes.sum(axis=1), sizes.sum(axis=0)) / max(sizes.sum(), 1)
        weights = np.where(sizes > 0, if_independent / np.maximum(sizes, 1), 1).ravel()
        self._weights = torch.tensor(weights, device=turn.device)

    def example_weights(self, batch: Batch) -> Tensor | None:
        return self._weights[batch.groups] if self.options.reweigh else None
