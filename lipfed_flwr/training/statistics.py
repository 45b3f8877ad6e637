"""The per-group aggregates of its training data that a client may share."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from lipfed_flwr.core.errors import RefusalError
from lipfed_flwr.core.payload import CROSS_ENTROPY
from lipfed_flwr.core.types import Floats, Indices, Marks
from lipfed_flwr.data.fewest import NO_RULE, Fewest, rounded

# Below this size a subgroup's mean comes close to one example's value, and its variance can be
# zero, which would give it all the weight in every reference.
MIN_SHARED_SIZE = 5

Risk = Literal["cross-entropy", "bounded"]


def bounded_risks(losses: Floats) -> Floats:
    """Turn each example's cross-entropy, -ln p, into 1 - p."""
    return -np.expm1(-losses)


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
    told: Indices
    """The measured examples per group as the server may know them. 0 for a group that is too small."""
    least: int
    has_rest: bool
    """Whether the groups that are too small have enough people between them."""

    @classmethod
    def of(
        cls,
        losses: ArrayLike,
        correct: ArrayLike,
        groups: ArrayLike,
        size: Indices,
        few: Fewest = NO_RULE,
    ) -> Self:
        """Sum up each measured example's cross-entropy and whether it was predicted correctly."""
        members, losses = np.asarray(groups), np.asarray(losses, np.float64)
        measured = np.bincount(members, minlength=len(size))
        told = few.counts(members, len(size)) * (measured >= MIN_SHARED_SIZE)
        values = losses, bounded_risks(losses), np.asarray(correct)
        loss, bounded, right = (np.bincount(members, v, len(size)).astype(float) for v in values)
        has_rest = few.are_enough(told[members] == 0)
        return cls(size, measured, loss, bounded, right, told, few.least, has_rest)

    @property
    def shared(self) -> Marks:
        return self.told > 0

    def as_told(self, sums: Floats) -> Floats:
        """Return the sums that `told` examples would have, with the same means."""
        scaled = sums * self.told / np.maximum(self.measured, 1)
        return np.where(self.told == self.measured, sums, scaled)

    def risk_sum(self, risk: Risk) -> Floats:
        return self.loss_sum if risk == CROSS_ENTROPY else self.bounded_sum

    def mean_risks(self, risk: Risk) -> Floats:
        """Return R for each group, or 0 for an empty one."""
        return self.risk_sum(risk) / np.maximum(self.measured, 1)

    def client_mean(self, sums: Floats) -> float:
        """Estimate the mean over the client's training data from one of the per-group sums."""
        if self.least > 1:
            return self._mean_of_enough(sums)
        included = self.measured > 0
        # With one withheld example, this mean and the shared groups would give its value away.
        if self.measured[~self.shared].sum() == 1:
            included = self.shared
        means = sums[included] / self.measured[included]
        return float(np.average(means, weights=self.size[included]))

    def _mean_of_enough(self, sums: Floats) -> float:
        """The small groups count as one, or not at all: the others' means could be taken off."""
        total, measured, size = (
            np.append(each[self.shared], each[~self.shared].sum() * self.has_rest)
            for each in (sums, self.measured, self.size)
        )
        if not size.any():
            raise too_few_for_a_mean(self.least)
        return float(np.average(total / measured.clip(min=1), weights=rounded(size, self.least)))


def too_few_for_a_mean(least: int) -> RefusalError:
    return RefusalError(
        f"it trains on fewer than {least} people (hide-below), and the method needs a mean over "
        "them. Choose another method, such as fedavg or lipfed, or leave the site out."
    )
