"""How well a model serves each subgroup, from test counts alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lipfed_flwr.core.types import Floats, Indices, Marks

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
    hidden: Marks | None = None
    """Cells that are not judged either, since their figures must not be shown."""

    @property
    def judged(self) -> Marks:
        is_large = self.count >= max(self.min_size, 1)
        return is_large if self.hidden is None else is_large & ~self.hidden

    @property
    def too_small(self) -> int:
        return int(((self.count > 0) & ~self.judged).sum())

    @property
    def tpr(self) -> Floats:
        """TPR[k, g] = correct / count, or NaN where the cell is not judged."""
        return np.where(self.judged, self.correct / np.maximum(self.count, 1), np.nan)

    @property
    def client_accuracy(self) -> Floats:
        total = self.count.sum(axis=1)
        return np.where(total > 0, self.correct.sum(axis=1) / np.maximum(total, 1), np.nan)

    @property
    def group_gaps(self) -> Floats:
        """For each group, the largest minus the smallest TPR over the clients."""
        return _ranges(self.tpr, axis=0)

    @property
    def client_gaps(self) -> Floats:
        """For each client, the largest minus the smallest TPR over the groups."""
        return _ranges(self.tpr, axis=1)

    def metrics(self) -> dict[str, float]:
        """Return the five headline figures.

        subgroup_discrepancy = median over g of (max_k TPR[k, g] - min_k TPR[k, g])
        group_discrepancy    = median over k of (max_g TPR[k, g] - min_g TPR[k, g])
        accuracy             = plain mean over the clients
        """
        accuracies = _known(self.client_accuracy)
        return {
            "accuracy": float(accuracies.mean()),
            "subgroup_discrepancy": float(np.median(_known(self.group_gaps))),
            "group_discrepancy": float(np.median(_known(self.client_gaps))),
            "worst_client_accuracy": float(accuracies.min()),
            "worst_subgroup_tpr": float(_known(self.tpr).min()),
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
            gaps.append(_ranges(np.where(count > 0, drawn / np.maximum(count, 1), np.nan), axis=1))
        known = np.concatenate(gaps)[:, ~np.isnan(self.group_gaps)]
        return float(np.median(known, axis=1).mean()) if known.size else np.nan


def _ranges(values: Floats, axis: int) -> Floats:
    # One cell has a range of zero, which would pass for fairness, so a range needs two.
    comparable = (~np.isnan(values)).sum(axis=axis) >= 2
    return np.where(comparable, np.fmax.reduce(values, axis) - np.fmin.reduce(values, axis), np.nan)


def _known(values: Floats) -> Floats:
    known = values[~np.isnan(values)]
    return known if known.size else np.array([np.nan])
