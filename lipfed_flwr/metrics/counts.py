"""How well a model serves each subgroup, from test counts alone."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lipfed_flwr.core.types import Floats, Indices, Marks
from lipfed_flwr.metrics.intervals import ratio

_DRAWS, _MAX_DRAWN_CELLS = 400, 2**20


@dataclass(frozen=True)
class SubgroupCounts:
    """Test examples and correct predictions, each as a clients-by-groups array.

    A cell with fewer than `min_size` examples is too small to judge. It counts towards accuracy,
    but not towards a discrepancy or the worst subgroup. A metric with nothing to go on is NaN.
    """

    count: Indices
    correct: NDArray[Any]
    min_size: int = 1
    rest: tuple[Any, Any] = (0, 0)
    """Each client's rows, and correct ones, that count towards its accuracy but are in no cell."""
    has_accuracy: Marks | bool = True

    @property
    def judged(self) -> Marks:
        return self.count >= max(self.min_size, 1)

    @cached_property
    def sizes(self) -> Indices:
        """The rows that each client's accuracy rests on."""
        return np.asarray((self.count.sum(axis=1) + self.rest[0]) * self.has_accuracy)

    @cached_property
    def right(self) -> Floats:
        """The correct ones among `sizes`."""
        return np.asarray((self.correct.sum(axis=1) + self.rest[1]) * self.has_accuracy)

    @property
    def too_small(self) -> int:
        return int(((self.count > 0) & ~self.judged).sum())

    @property
    def tpr(self) -> Floats:
        """TPR[k, g] = correct / count, or NaN where the cell is not judged."""
        return np.where(self.judged, ratio(self.correct, self.count), np.nan)

    @property
    def client_accuracy(self) -> Floats:
        return ratio(self.right, self.sizes)

    @property
    def group_gaps(self) -> Floats:
        """For each group, the largest minus the smallest TPR over the clients."""
        return ranges(self.tpr, axis=0)

    @property
    def client_gaps(self) -> Floats:
        """For each client, the largest minus the smallest TPR over the groups."""
        return ranges(self.tpr, axis=1)

    def metrics(self) -> dict[str, float]:
        """Return the five headline figures.

        subgroup_discrepancy = median over g of (max_k TPR[k, g] - min_k TPR[k, g])
        group_discrepancy    = median over k of (max_g TPR[k, g] - min_g TPR[k, g])
        accuracy             = plain mean over the clients
        """
        each = self.metrics_with(self.correct[None])
        return {name: float(values[0]) for name, values in each.items()}

    def accuracies_with(self, correct: NDArray[Any]) -> Floats:
        """Return [draws, clients], for several draws of `correct`."""
        return ratio(correct.sum(axis=2) + self.rest[1], self.sizes)

    def metrics_with(self, correct: NDArray[Any]) -> dict[str, Floats]:
        """Return the five figures for each of several draws of `correct`, along its first axis."""
        tpr = np.where(self.judged, ratio(correct, self.count), np.nan)
        accuracies = _known(self.accuracies_with(correct))
        return {
            "accuracy": accuracies.mean(axis=1),
            "subgroup_discrepancy": np.median(_known(ranges(tpr, axis=1)), axis=1),
            "group_discrepancy": np.median(_known(ranges(tpr, axis=2)), axis=1),
            "worst_client_accuracy": accuracies.min(axis=1),
            "worst_subgroup_tpr": _known(tpr).min(axis=1),
        }

    def sampling_floor(self) -> float:
        """Return the subgroup discrepancy that a perfectly fair model would show on average.

        Every cell is drawn as Binomial(count, its group's pooled TPR), independently.
        """
        count, correct = self.count * self.judged, self.correct * self.judged
        pooled = correct.sum(axis=0) / np.maximum(count.sum(axis=0), 1)
        generator = np.random.default_rng(0)
        at_once = max(1, _MAX_DRAWN_CELLS // count.size)
        gaps = []
        for start in range(0, _DRAWS, at_once):
            drawn = generator.binomial(count, pooled, (min(at_once, _DRAWS - start), *count.shape))
            gaps.append(ranges(ratio(drawn, count), axis=1))
        return float(np.median(_known(np.concatenate(gaps)), axis=1).mean())


def ranges(values: Floats, axis: int) -> Floats:
    # One cell has a range of zero, which would pass for fairness, so a range needs two.
    comparable = (~np.isnan(values)).sum(axis=axis) >= 2
    return np.where(comparable, np.fmax.reduce(values, axis) - np.fmin.reduce(values, axis), np.nan)


def _known(draws: Floats) -> Floats:
    """Return [draws, values] without what is NaN, which is the same in every draw."""
    known = draws[:, ~np.isnan(draws[0])]
    return known if known.size else np.full((len(draws), 1), np.nan)
