"""95% intervals, and tests of paired differences."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtri, stdtr, stdtrit

_UPPER_QUANTILE = 0.975


def wilson_interval(
    correct: ArrayLike, count: ArrayLike
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return Wilson's interval for a proportion, which stays sound near 0 and 1.

        (c + z^2 / 2 -+ z sqrt(c (n - c) / n + z^2 / 4)) / (n + z^2)

    An empty cell gives NaN.
    """
    c, n = np.asarray(correct, dtype=float), np.where(np.asarray(count) > 0, count, np.nan)
    z = ndtri(_UPPER_QUANTILE)
    centre, reach = c + z**2 / 2, z * np.sqrt(c * (n - c) / n + z**2 / 4)
    return ((centre - reach) / (n + z**2)).clip(0, 1), ((centre + reach) / (n + z**2)).clip(0, 1)


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds with Student's t interval. With one seed there is none: it is NaN."""

    n: int
    mean: float
    low: float = math.nan
    high: float = math.nan
    p_value: float = math.nan
    """Two-sided, against a true mean of zero. On paired differences this is the paired t-test."""

    @classmethod
    def of(cls, values: ArrayLike) -> "Estimate":
        known = np.asarray(values, dtype=float)
        known = known[~np.isnan(known)]
        n = len(known)
        if n < 2:
            return cls(n, float(known[0]) if n else math.nan)
        mean, error = float(known.mean()), float(known.std(ddof=1)) / math.sqrt(n)
        reach = float(stdtrit(n - 1, _UPPER_QUANTILE)) * error
        # Equal differences say nothing about their spread, so they are never called significant.
        p_value = float(2 * stdtr(n - 1, -abs(mean) / error)) if error > 1e-12 else math.nan
        return cls(n, mean, mean - reach, mean + reach, 1.0 if not known.any() else p_value)


def holm(p_values: ArrayLike) -> NDArray[np.float64]:
    """Adjust p-values for having made several comparisons (Holm 1979). NaN stays NaN."""
    values = np.asarray(p_values, dtype=float)
    order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
    adjusted = np.full_like(values, np.nan)
    adjusted[order] = np.maximum.accumulate(values[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1)
