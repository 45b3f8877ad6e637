"""Whether a column holds the same kind of values in two places, judged from counts and moments.

Real sites differ, so only values that barely overlap count as other units or other codes.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from lipfed_flwr.core.errors import listing
from lipfed_flwr.data.names import key_of, natural_order

MIN_ROWS, MAX_CODES = 10, 10
_MAX_DAYS = 10**6


class Difference(Enum):
    EMPTY = auto()
    SHIFTED = auto()
    """Clearly moved, with overlap left."""
    OTHER_SCALE = auto()
    OTHER_CODES = auto()


@dataclass
class Summary:
    """`names` counts a column's categories, or its numbers if they are few."""

    rows: float
    filled: float
    names: Mapping[str, float] = field(default_factory=dict)
    distinct: float = math.inf
    mean: float = math.nan
    std: float = math.nan
    is_date: bool = False
    is_signed: bool = False
    has_rare: bool = False
    """Whether it has other values, which too few people share to be named."""

    def __post_init__(self) -> None:
        self.counts: dict[str, float] = {}
        for name, count in self.names.items():
            if name:
                self.counts[key_of(name)] = self.counts.get(key_of(name), 0) + count

    def __str__(self) -> str:
        if self.is_date and abs(self.mean) < _MAX_DAYS:  # else this site has numbers instead
            return f"dates around {np.datetime64(round(self.mean), 'D')}"
        if math.isnan(self.mean) or 0 < len(self.counts) <= 5:
            return listing(sorted((name for name in self.names if name), key=natural_order), 5)
        return f"mean {self.mean:.4g}, std {self.std:.3g}"


def difference(own: Summary, other: Summary) -> Difference | None:
    if own.rows >= MIN_ROWS and own.filled <= 0.02 * own.rows:
        return Difference.EMPTY if other.filled >= other.rows / 2 else None
    if not own.filled:
        return None
    if math.isnan(other.mean) or (own.counts and other.counts):
        return _in_codes(own, other)
    found = _in_numbers(own, other)
    return Difference.SHIFTED if found and own.is_date else found


def _in_codes(own: Summary, other: Summary) -> Difference | None:
    """Other codes take the place of the usual ones, where a new category only joins them."""
    lone, lacking = _share_only_in(own, other), _share_only_in(other, own)
    if own.filled < MIN_ROWS and not (len(other.counts) <= 2 and lone == 1):
        return None
    are_two = len(own.counts) == len(other.counts) == 2
    if not (lone >= 0.8 or min(lone, lacking) >= 0.2 or (are_two and lone and lacking)):
        return None
    are_few = max(own.distinct, other.distinct) <= MAX_CODES
    return Difference.OTHER_CODES if are_few else Difference.SHIFTED


def _share_only_in(first: Summary, second: Summary) -> float:
    """Return the share of rows with codes that the second lacks, unless chance could explain that."""
    are_apart = first.counts.keys().isdisjoint(second.counts)
    if second.has_rare and not (are_apart and min(len(first.counts), len(second.counts)) > 1):
        return 0
    lone = sum(count for key, count in first.counts.items() if key not in second.counts)
    share = lone / max(first.filled, 1)
    is_common = lone >= min(5, first.filled)
    return share if is_common and (1 - share) ** second.filled < 1e-4 else 0


def _in_numbers(own: Summary, other: Summary) -> Difference | None:
    """Means that are 1.25 times the sum of the two spreads apart leave a tenth of overlap each way.

    Units multiply, so positive values are also compared on a logarithmic scale.
    """
    scales = [((own.mean, own.std), (other.mean, other.std))]
    if all(0 < s.mean > s.std / 3 and not s.is_signed for s in (own, other)):
        scales.append((_logarithmic(own), _logarithmic(other)))
    rows, found = min(own.filled, other.filled), None
    if rows < MIN_ROWS and other.std > abs(other.mean) and other.mean > 0 and not other.is_signed:
        del scales[0]  # a few rows may come from a long tail
    for (mean, std), (other_mean, other_std) in scales:
        shift = abs(mean - other_mean) - 1e-9 * abs(mean)
        spreads = other_std + (std if rows >= MIN_ROWS else max(std, other_std))
        apart = 1.25 + (2 if rows >= MIN_ROWS else 4) / math.sqrt(rows)
        # A site of only the oldest patients is narrow, but lies within the others' range.
        if shift > max(apart * spreads, 2.5 * other_std):
            return Difference.OTHER_SCALE
        if rows >= MIN_ROWS and shift > (0.5 + 3 / math.sqrt(rows)) * spreads:
            found = Difference.SHIFTED
    is_placeholder = own.filled >= MIN_ROWS and own.mean == own.std == 0
    if is_placeholder and other.distinct > MAX_CODES and other.mean > other.std:
        return Difference.OTHER_SCALE
    are_centred = own.is_signed and min(own.distinct, other.distinct) >= 2 * MIN_ROWS
    if are_centred and max(own.std, other.std) > 15 * min(own.std, other.std):
        return Difference.OTHER_SCALE
    return found


def _logarithmic(values: Summary) -> tuple[float, float]:
    """Return the mean and spread of the logarithm of a log-normal with these moments."""
    variance = math.log1p((values.std / values.mean) ** 2)
    return math.log(values.mean) - variance / 2, math.sqrt(variance)
