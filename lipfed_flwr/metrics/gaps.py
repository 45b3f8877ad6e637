"""Is one set of rows served worse than another, like for like?"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import gammaincc, ndtri

from lipfed_flwr.metrics.evidence import Rate
from lipfed_flwr.metrics.intervals import Figure, ratio, wilson_interval
from lipfed_flwr.metrics.tally import Floats

POWER = 0.8


@dataclass(frozen=True)
class Gaps:
    """Comparisons of our rate with their rate, as arrays. NaN where there is nothing to compare."""

    ours: Floats
    theirs: Floats
    our_size: Floats
    their_size: Floats
    p_value: Floats
    """One-sided, against equal rates in every stratum."""

    @classmethod
    def between(cls, ours: Rate, theirs: Rate) -> "Gaps":
        """Compare within the strata of the last axis, and combine them as Mantel and Haenszel do.

        A stratum weighs n1 n0 / (n1 + n0). Under equal rates, our errors in it are hypergeometric.
        Their sum's tail is that of the gamma distribution with its first three moments, after half
        an error is taken off. The usual normal tail is far too thin where errors are rare.
        """
        both = (ours.count > 0) & (theirs.count > 0)
        n1, n0 = ours.size * both, theirs.size * both
        p1, p0 = np.nan_to_num(ours.value), np.nan_to_num(theirs.value)
        n = np.maximum(n1 + n0, 2)
        weight, p = n1 * n0 / n, (n1 * p1 + n0 * p0) / n
        total = weight.sum(axis=-1)

        variances = weight * p * (1 - p) * n / (n - 1)
        thirds = variances * (2 * p - 1) * (n0 - n1) / np.maximum(n - 2, 1)
        variance = variances.sum(axis=-1)
        z = ratio((weight * (p0 - p1)).sum(axis=-1) - 0.5, np.sqrt(variance))
        shape = 4 / np.fmax(ratio(thirds.sum(axis=-1), variance**1.5), 0.01) ** 2
        tail = np.nan_to_num(gammaincc(shape, np.maximum(shape + z * np.sqrt(shape), 0)), nan=1)

        def size(sizes: Floats) -> Floats:
            return ratio(total**2, np.nansum(ratio(weight**2, sizes), axis=-1))

        rates = (ratio((weight * rate).sum(axis=-1), total).clip(0, 1) for rate in (p1, p0))
        return cls(next(rates), next(rates), size(n1), size(n0), np.where(total > 0, tail, np.nan))

    def figure(self, index: tuple[int, ...]) -> Figure:
        return Figure(*(float(part[index]) for part in self._gap_with_interval))

    @cached_property
    def _gap_with_interval(self) -> tuple[Floats, Floats, Floats]:
        """The interval is Newcombe's."""
        gap = (self.theirs - self.ours).round(12)  # so that 85% - 83% is no less than 0.02
        our_low, our_high = wilson_interval(self.ours * self.our_size, self.our_size)
        their_low, their_high = wilson_interval(self.theirs * self.their_size, self.their_size)
        return (
            gap,
            gap - np.hypot(self.theirs - their_low, our_high - self.ours),
            gap + np.hypot(their_high - self.theirs, self.ours - our_low),
        )

    def detectable(self, level: float) -> Floats:
        """Return the gap that a test at this level finds with `POWER`, by the arcsine formula."""
        spread = 1 / self.our_size + 1 / self.their_size
        reach = (ndtri(POWER) - ndtri(level)) * np.sqrt(spread) / 2
        found = np.sin(np.maximum(np.arcsin(np.sqrt(self.theirs)) - reach, 0)) ** 2
        return np.asarray(np.minimum(self.theirs - found + spread / 2, self.theirs))
