"""The per-group aggregates of its training data that a client may share."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from lipfed_flwr.core.payload import CROSS_ENTROPY
from lipfed_flwr.core.types import Floats, Indices, Marks

# Below this size a subgroup's mean comes close to one example's value, and its variance can be
# zero, which would give it all the weight in every reference.
MIN_SHARED_SIZE = 5

Risk = Literal["cross-entropy", "bounded"]


def example_risks(losses: Tensor, risk: Risk) -> Tensor:
    """Turn each example's cross-entropy, -ln p, into the chosen risk: -ln p or 1 - p."""
    return losses if risk == CROSS_ENTROPY else -torch.expm1(-losses)


@dataclass(frozen=True)
class Released:
    """A private client's estimates, by statistic. They are made from noisy totals alone."""

    counts: Indices
    """Examples per group, or 0 where that seems too few to go by."""
    means: dict[str, Floats]
    client_means: dict[str, float]


@dataclass(frozen=True)
class GroupLosses:
    """Sums over the measured examples of each group, for the model that the client received."""

    size: Indices
    """Training examples per group, measured or not."""
    measured: Indices
    loss_sum: Floats
    bounded_sum: Floats
    correct: Floats

    @classmethod
    def of(cls, losses: Tensor, correct: Tensor, groups: Tensor, size: Indices) -> "GroupLosses":
        """Sum up each measured example's cross-entropy and whether it was predicted correctly."""
        members = groups.cpu().numpy()

        def sums(values: Tensor) -> Floats:
            weights = values.detach().cpu().double().numpy()
            return np.bincount(members, weights, minlength=len(size)).astype(np.float64)

        measured = np.bincount(members, minlength=len(size))
        return cls(
            size, measured, sums(losses), sums(example_risks(losses, "bounded")), sums(correct)
        )

    @property
    def shared(self) -> Marks:
        return self.measured >= MIN_SHARED_SIZE

    def risk_sum(self, risk: Risk) -> Floats:
        return self.loss_sum if risk == CROSS_ENTROPY else self.bounded_sum

    def mean_risks(self, risk: Risk) -> Floats:
        """Return R for each group, or 0 for an empty one."""
        return self.risk_sum(risk) / np.maximum(self.measured, 1)

    def client_mean(self, sums: Floats) -> float:
        """Estimate the mean over the client's training data from one of the per-group sums."""
        included = self.measured > 0
        # With one withheld example, this mean and the shared groups would give its value away.
        if self.measured[~self.shared].sum() == 1:
            included = self.shared
        means = sums[included] / self.measured[included]
        return float(np.average(means, weights=self.size[included]))
