"""The exact statistics, in a form whose sensitivity is known. They never leave a client."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Integers = NDArray[np.int64]

LEVELS = 2**16
MAX_SPREAD = 4.0


@dataclass(frozen=True)
class Query:
    """One whole number per group. A record lies in one group, and adds 0 to `sensitivity` there.

    Whole numbers can take exact discrete noise. Floating-point noise leaks through its low bits.
    """

    totals: Integers
    sensitivity: int


def counts(groups: Integers, num_groups: int) -> Query:
    """N[g] = the number of records in group g."""
    return Query(np.bincount(groups, minlength=num_groups), 1)


def clipped_sums(values: ArrayLike, bound: float, groups: Integers, num_groups: int) -> Query:
    """S[g] = sum over g's records of round(LEVELS * clip(value, 0, bound) / bound).

    A value that is not finite counts as the bound.
    """
    values = np.asarray(values, dtype=np.float64)
    shares = np.where(np.isfinite(values), values.clip(0, bound) / bound, 1)
    totals = np.zeros(num_groups, dtype=np.int64)
    np.add.at(totals, groups, np.rint(LEVELS * shares).astype(np.int64))
    return Query(totals, LEVELS)


def spreads(features: NDArray[np.float32], centre: float) -> NDArray[np.float64]:
    """Return each record's mean over features of (x - centre)^2.

    It stands in for the variance, which is taken about a mean that depends on the other records.
    """
    rows = features.reshape(len(features), -1).astype(np.float64)
    return np.asarray(np.square(rows - centre).mean(axis=1))
