"""Columns with codes for a missing value, or unlike those of other sites or of a model's training rows.

A model does badly at a site with other units or codes, and that would pass for bias. But real sites
differ, so only values that barely overlap count. That is judged from counts and moments.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np

from lipfed_flwr.core.errors import listing
from lipfed_flwr.core.problems import Problem
from lipfed_flwr.core.schema import CategoryColumn, ColumnSchema, NumberColumn
from lipfed_flwr.core.types import Floats
from lipfed_flwr.data.names import MISSING_NAME, by_key, natural_order, tally
from lipfed_flwr.data.survey import ColumnProfile, Kind

MIN_ROWS, MAX_CODES = 10, 10
_MAX_PEERS, _MAX_DAYS, _MANY = 20, 10**6, 10**9
_MOST_IN_OTHER_UNITS, _LEAST_THAT_SHIFT_TOGETHER = 10, 4
_REPEATED = [int(digit * length) for digit in "789" for length in range(2, 11)]
_SIZES = [*_REPEATED, *(10**n - 2 for n in range(2, 8)), 9, 99.9, 999.9, 9999.9, 999.99, 32767]
_CODES = np.sort([*_SIZES, *(-size for size in _SIZES), -1, -2, -7, -8, -32768, 65535, 2**31 - 1])
"""What usually stands for a missing value."""
_STDS_AWAY, _MIN_OTHERS = 8, 5


class Difference(Enum):
    EMPTY, OTHER_SCALE, OTHER_CODES = "empty-column", "other-scale", "other-codes"
    SHIFTED = "shifted-columns"
    """Clearly moved, with overlap left."""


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
        self.counts = by_key([self.names])
        del self.counts[""]

    def __str__(self) -> str:
        if self.is_date and abs(self.mean) < _MAX_DAYS:  # else this site has numbers instead
            return f"dates around {np.datetime64(round(self.mean), 'D')}"
        if math.isnan(self.mean) or 0 < len(self.counts) <= 5:
            return listing(sorted((name for name in self.names if name), key=natural_order), 5)
        return f"mean {self.mean:.4g}, std {self.std:.3g}"


Compared = tuple[Difference, Summary, Summary, str]
"""How a site's column differs from another one, the two, and where the other is."""


def of_names(names: Mapping[str, int], missing: str = MISSING_NAME) -> Summary:
    rows, filled = sum(names.values()), {n: c for n, c in names.items() if n != missing and c}
    has_rare = 0 in names.values()
    return Summary(rows, sum(filled.values()), filled, len(filled) + has_rare, has_rare=has_rare)


def of_profile(column: ColumnProfile, rows: int, rule: ColumnSchema) -> Summary:
    filled = column.kinds.total() - column.kinds[Kind.MISSING]
    own = Summary(rows, filled, column.categories, column.distinct, has_rare=column.has_rare)
    are_rare_codes = column.has_rare and column.distinct <= MAX_CODES
    if are_rare_codes and not column.numbers:
        own.rows = 0  # all of them, so it is not known to be empty
    if not isinstance(rule, CategoryColumn):
        own.filled, own.mean, own.is_date = column.numbers, column.mean, rule.type == "date"
        own.std = math.sqrt(column.squared_deviations / max(column.numbers, 1))
        own.is_signed = column.is_signed
        are_many = column.distinct > min(MAX_CODES, column.numbers / 3)
        if (are_many or not column.is_whole) and not are_rare_codes:
            own.counts.clear()  # a few rows of a measurement are no codes
    return own


def of_cells(rule: ColumnSchema, cells: Any) -> Summary:
    if isinstance(rule, CategoryColumn):
        return of_names(tally(cells), missing="")
    if not len(values := cells[~np.isnan(cells)]):
        return Summary(len(cells), 0)
    distinct, counts = np.unique(values, return_counts=True)
    codes = zip(distinct, counts, strict=True) if len(distinct) <= MAX_CODES else ()
    names = {f"{code:.15g}": count for code, count in codes}
    own = Summary(len(cells), len(values), names, len(distinct), values.mean(), values.std())
    own.is_date, own.is_signed = rule.type == "date", np.mean(values < 0) >= 0.1
    return own


def of_rule(rule: ColumnSchema) -> Summary:
    """Return what a schema tells of the training rows."""
    if isinstance(rule, CategoryColumn):
        shares = zip(rule.values, rule.shares or [0] * rule.width, strict=True)
        names = {name: _MANY * share for name, share in shares}
        return Summary(_MANY, _MANY - names.get("", 0), names, rule.width)
    (low, share), names = divmod(rule.mean, 1), {}
    # Only two codes in a row give this spread.
    if math.isclose(rule.std**2, share * (1 - share), rel_tol=1e-6):
        names = {f"{low:.0f}": _MANY * (1 - share), f"{low + 1:.0f}": _MANY * share}
    is_date = rule.type == "date"
    return Summary(_MANY, _MANY, names, len(names) or _MANY, rule.mean, rule.std, is_date)


def compare_sites(sites: Mapping[str, Mapping[str, Summary]]) -> Iterator[Problem]:
    """Find each column in which a site differs from most of the others."""
    found: dict[str, dict[str, Compared]] = {site: {} for site in sites}
    for name in next(iter(sites.values()), ()):
        columns = {site: own[name] for site, own in sites.items()}
        peers = sorted(columns, key=lambda site: -columns[site].filled)[:_MAX_PEERS]
        peers = [site for site in peers if columns[site].filled >= MIN_ROWS]
        if _describes_sites([columns[site] for site in peers]):
            yield Problem("site-column", column=name)
            continue
        for site, own in columns.items():
            if compared := _from_most(own, {p: columns[p] for p in peers if p != site}):
                found[site][name] = compared
    for site, differing in found.items():
        yield from problems_of(site, differing, sites[site])


def _describes_sites(columns: list[Summary]) -> bool:
    """Tell a column that is constant at each site, or in which no two sites are alike."""
    if len(columns) > 1 and all(column.distinct == 1 for column in columns):
        return any(difference(column, columns[0]) for column in columns)
    if len(columns) < (3 if columns and math.isnan(columns[0].mean) else 4):
        return False
    return all(difference(a, b) for k, a in enumerate(columns) for b in columns[:k])


def _from_most(own: Summary, peers: Mapping[str, Summary]) -> Compared | None:
    if own.filled < 3 and own.rows < MIN_ROWS:
        return None
    found: list[Compared] = []
    for asked, (peer, other) in enumerate(peers.items(), start=1):
        if kind := difference(own, other):
            found.append((kind, own, other, f"at site {peer}"))
        elif asked - len(found) >= len(peers) / 2:  # no majority is left
            return None
    sure = [each for each in found if each[0] is not Difference.SHIFTED]
    mild = (each for each in found if each[0] is Difference.SHIFTED)
    return sure[0] if len(sure) > len(peers) / 2 else next(mild, None)


def problems_of(
    site: str | None, differing: Mapping[str, Compared], columns: Mapping[str, Summary]
) -> Iterator[Problem]:
    """Other units move one column or a few. Many that move together are other patients or devices."""
    moved = [n for n, (kind, *_) in differing.items() if kind is not Difference.EMPTY]
    scaled = [n for n in moved if differing[n][0] is Difference.OTHER_SCALE]
    numbers = [n for n, column in columns.items() if not math.isnan(column.mean)]
    many = max(_LEAST_THAT_SHIFT_TOGETHER, len(numbers) / 4)
    are_many = len(scaled) > _MOST_IN_OTHER_UNITS or len({*moved} & {*numbers}) >= many
    shifted = {}
    for name, (kind, own, other, where) in differing.items():
        if kind is Difference.EMPTY:
            yield Problem(kind.value, site, name, {"where": where})
        elif kind is Difference.SHIFTED or (kind is Difference.OTHER_SCALE and are_many):
            low, high = sorted((own.mean, other.mean))
            if are_many or (high > 5 * low > 0 and not own.is_date):
                shifted[name] = where
        else:
            facts = {"own": str(own), "where": where, "other": str(other)}
            yield Problem(kind.value, site, name, facts)
    if shifted:
        facts = {"columns": listing(shifted), "where": next(iter(shifted.values()))}
        yield Problem("shifted-columns", site, facts=facts)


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


def find_missing_codes(
    column: str, values: Floats, trained: NumberColumn | None = None
) -> Iterator[Problem]:
    """Compare the usual codes with the column's other values, or with those that a model knows."""
    known = values[~np.isnan(values)]
    is_code = _CODES.take(_CODES.searchsorted(known), mode="clip") == known
    others = known[~is_code]
    if not is_code.any() or (trained is None and len(others) < _MIN_OTHERS):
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
