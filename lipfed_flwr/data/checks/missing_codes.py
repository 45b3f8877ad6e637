"""Numbers such as -9999, which stand for a missing value and would be taken for a measurement."""

from collections.abc import Iterator

import numpy as np

from lipfed_flwr.core.problems import Problem
from lipfed_flwr.core.schema import NumberColumn
from lipfed_flwr.core.types import Floats

_REPEATED = [int(digit * length) for digit in "789" for length in range(2, 11)]
_SIZES = [*_REPEATED, *(10**n - 2 for n in range(2, 8)), 9, 99.9, 999.9, 9999.9, 999.99, 32767]
_CODES = np.sort([*_SIZES, *(-size for size in _SIZES), -1, -2, -7, -8, -32768, 65535, 2**31 - 1])
_STDS_AWAY, _MIN_OTHERS = 8, 5


def find_missing_codes(
    column: str, values: Floats, trained: NumberColumn | None = None
) -> Iterator[Problem]:
    """Compare the usual codes with the column's other values, or with those that a model knows."""
    known = values[~np.isnan(values)]
    is_code = _CODES.take(_CODES.searchsorted(known), mode="clip") == known
    if not is_code.any():
        return
    others = known[~is_code]
    if trained is None and len(others) < _MIN_OTHERS:
        return
    mean, std = (trained.mean, trained.std) if trained else (others.mean(), others.std())
    for code, count in zip(*np.unique(known[is_code], return_counts=True), strict=True):
        is_far = abs(code - mean) > _STDS_AWAY * std and _stands_alone(code, others)
        is_far &= abs(code) != 9 or std < 1  # as among 1 and 2, for yes and no
        # One 99 may be a real extreme, where one 9999 hardly is.
        if (is_far and (count >= 3 or abs(code) > 900)) or _is_lone_negative(code, count, others):
            yield Problem("missing-code", column=column, facts={"value": f"{code:.15g}"})


def _stands_alone(code: float, others: Floats) -> bool:
    """In a long tail, other values come near."""
    return not len(others) or bool(abs(others - code).min() > np.ptp(others) / 2)


def _is_lone_negative(code: float, count: int, others: Floats) -> bool:
    """A scale that really goes below 0 has no more rows at -1 than just above it."""
    if code > 0 or len(np.unique(others[:1000])) <= 10 or others.min() < 0:
        return False
    return bool(code < -90 or count >= max(3, 3 * int((others <= -code).sum())))
