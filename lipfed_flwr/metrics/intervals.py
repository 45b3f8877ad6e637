"""95% intervals, and tests of paired differences."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv, ndtri, stdtr, stdtrit

from lipfed_flwr.core.types import Floats

SIGNIFICANCE = 0.05
UPPER_QUANTILE = 1 - SIGNIFICANCE / 2
Z = float(ndtri(UPPER_QUANTILE))


class Figure(NamedTuple):
    """A value with its 95% interval. All are NaN where there is nothing to go on."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan

    @classmethod
    def of_share(cls, share: ArrayLike, size: ArrayLike) -> "Figure":
        """Give a share Wilson's interval, as if it came from `size` independent rows."""
        bounds = wilson_interval(np.multiply(share, size), size)
        return cls(*(float(np.asarray(part)) for part in (share, *bounds)))


def ratio(top: ArrayLike, bottom: ArrayLike) -> Floats:
    """Divide, with NaN where there is nothing to divide by."""
    return np.asarray(np.divide(top, np.where(np.asarray(bottom) > 0, bottom, np.nan)))


def smoothed_spread(rate: Any, size: Any) -> Floats:
    """Return p (1 - p) at Agresti and Coull's rate p, so that a perfect rate varies too."""
    smoothed = (np.nan_to_num(rate) * size + Z**2 / 2) / (size + Z**2)
    return np.asarray(smoothed * (1 - smoothed))


def wilson_interval(correct: ArrayLike, count: ArrayLike) -> tuple[Floats, Floats]:
    """Return Wilson's interval for a proportion, which stays sound near 0 and 1.

        (c + z^2 / 2 -+ z sqrt(c (n - c) / n + z^2 / 4)) / (n + z^2)

    An empty cell gives NaN.
    """
    c, n = np.asarray(correct, dtype=float), np.where(np.asarray(count) > 0, count, np.nan)
    centre, reach = c + Z**2 / 2, Z * np.sqrt(np.maximum(c * (n - c), 0) / n + Z**2 / 4)
    low, high = (centre - reach) / (n + Z**2), (centre + reach) / (n + Z**2)
    return np.minimum(low, c / n).clip(0, 1), np.maximum(high, c / n).clip(0, 1)


def worst_interval(rates: Floats, sizes: Floats) -> tuple[float, float]:
    """Return a 95% interval for the lowest true rate among several cells.

    The lower end is the lowest of the cells' own: the worst cell's holds, whichever that is.
    The lowest of many estimates is too low by luck, so the upper end must hold for all the c cells
    that could be the worst at once. It is their lowest Clopper-Pearson limit at 0.05 / (c + 1).
    That is 2.5% for one cell. For many it nears 5% in all, as the lower end then cannot fail.
    """
    if not len(rates):
        return math.nan, math.nan
    right, wrong = rates * sizes, (1 - rates) * sizes

    def upper(cells: int) -> float:
        limits = betaincinv(right + 1, wrong, 1 - SIGNIFICANCE / (cells + 1))
        return float(np.where(wrong > 0, limits, 1).min())

    low = wilson_interval(right, sizes)[0]
    return float(low.min()), upper(int((low <= upper(len(rates))).sum()))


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
    def of(
        cls, values: ArrayLike, variances: ArrayLike = 0.0, test_share: float = 1.0
    ) -> "Estimate":
        """Estimate from J values with variance s^2, whose finite test sets give them `variances`
        with the mean V.

        If every seed scores the same rows, `test_share` is 1, and more seeds do nothing about V:

            error^2 = s^2 / J + V

        If each draws a share f of one table, the seeds overlap (Nadeau and Bengio 2003):

            error^2 = max(s^2 (1 / J + f / (1 - f)), V ((1 - f) / J + f))

        The degrees of freedom are Satterthwaite's, with V taken as known.
        """
        known = _known(values)
        n, f = len(known), test_share
        if n < 2:
            return cls(n, float(known[0]) if n else math.nan)
        mean, spread = float(known.mean()), float(known.var(ddof=1))
        sampling = float(_known(variances).mean()) if _known(variances).size else 0.0
        seeds = spread / n if f == 1 else spread * (1 / n + f / (1 - f))
        variance = seeds + sampling if f == 1 else max(seeds, sampling * ((1 - f) / n + f))
        if variance < 1e-24:  # equal differences say nothing about their spread
            return cls(n, mean, mean, mean, math.nan if known.any() else 1.0)
        freedom, error = (n - 1) * (variance / max(seeds, variance / 1e3)) ** 2, math.sqrt(variance)
        return cls.with_error(n, mean, error, freedom)

    def clipped(self, lowest: float = -1) -> tuple[float, float]:
        """Return the interval within what is possible: a share is from 0, and a change from -1, to 1."""
        low, high = np.clip([self.low, self.high], lowest, 1)
        return low, high

    @classmethod
    def with_error(cls, n: int, mean: float, error: float, freedom: float) -> "Estimate":
        reach = float(stdtrit(freedom, UPPER_QUANTILE)) * error
        p_value = float(2 * stdtr(freedom, -abs(mean) / error))
        return cls(n, mean, mean - reach, mean + reach, p_value)


def _known(values: ArrayLike) -> Floats:
    array = np.asarray(values, dtype=float)
    return np.extract(~np.isnan(array), array)


def holm(p_values: ArrayLike) -> Floats:
    """Adjust p-values for having made several comparisons (Holm 1979). NaN stays NaN."""
    values = np.asarray(p_values, dtype=float)
    order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
    adjusted = np.full_like(values, np.nan)
    adjusted[order] = np.maximum.accumulate(values[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1)
