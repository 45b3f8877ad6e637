"""The model `logistic` in NumPy, for the exact methods, which do without PyTorch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from lipfed_flwr.core.types import Floats, Indices, Weights
from lipfed_flwr.data.examples import Examples, Features

WEIGHT, BIAS = "1.weight", "1.bias"
_FEATURES_IN_A_BATCH = 2**16


@dataclass(frozen=True)
class Linear:
    """During a run, `weights` has entries of the method's beside those of the state dict."""

    weights: Weights

    @classmethod
    def of(cls, coefficients: Floats) -> Self:
        """Each row has the intercept and the slopes of a label's log-odds against the first's."""
        rows = np.vstack([np.zeros(coefficients.shape[1]), coefficients])
        return cls({WEIGHT: rows[:, 1:].copy(), BIAS: rows[:, 0].copy()})

    @property
    def coefficients(self) -> Floats:
        return np.column_stack([self.weights[BIAS], self.weights[WEIGHT]])[1:].astype(np.float64)

    @property
    def state_dict(self) -> Weights:
        """As a run stores it, and as PyTorch's `logistic` loads it."""
        return {name: self.weights[name].astype(np.float32) for name in (WEIGHT, BIAS)}

    def __call__(self, features: Features) -> Floats:
        return np.asarray(features.astype(np.float64) @ self.weights[WEIGHT].T + self.weights[BIAS])

    def batches(self, examples: Examples) -> Iterator[Indices]:
        """Yield the examples' numbers, in parts whose features stay in the cache."""
        size = max(_FEATURES_IN_A_BATCH // self.weights[WEIGHT].shape[1], 1024)
        return (np.arange(s, min(s + size, len(examples))) for s in range(0, len(examples), size))
