"""The server's side of preprocessing: one schema from the sites' profiles, and warnings."""

import math
from collections import Counter
from collections.abc import Sequence

from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.problems import Problem
from lipfed_flwr.core.schema import (
    MAX_CATEGORIES,
    MAX_CLASSES,
    CategoryColumn,
    NumberColumn,
)
from lipfed_flwr.data.checks.overlap import MAX_CODES, MIN_ROWS
from lipfed_flwr.data.names import key_of, vocabulary
from lipfed_flwr.data.survey import ColumnProfile, Kind, Profile
from lipfed_flwr.data.tables.site import Roles

_MIN_ROWS_TO_JUDGE = 20


def agree_on_columns(
    profiles: Sequence[Profile], roles: Roles
) -> tuple[dict[str, NumberColumn | CategoryColumn], list[Problem]]:
    problems = []
    keys = sorted({key for profile in profiles for key in profile.columns})
    columns: dict[str, NumberColumn | CategoryColumn] = {}
    for key in keys:
        having = [profile for profile in profiles if key in profile.columns]
        name = having[0].columns[key].name
        if lacking := [profile for profile in profiles if key not in profile.columns]:
            raise InputError(
                f"{lacking[0].source} has no column '{name}', but {having[0].source} has. "
                "Give it the same name in both, or list it in drop-columns."
            )
        sites = [profile.columns[key] for profile in profiles]
        if _identifies(sites):
            columns[name] = CategoryColumn(values=[])
            problems.append(Problem("identifier", column=name))
            continue
        is_code = key in roles.categorical
        if not is_code and (is_code := _holds_lists(sites)):
            problems.append(Problem("several-answers", column=name))
        columns[name] = column = _column(sites, is_code)
        if not column.width:
            problems.append(Problem("unused-column", column=name))
        elif column.width == MAX_CATEGORIES:
            problems.append(Problem("many-categories", None, name, {"most": f"{MAX_CATEGORIES:,}"}))
    return columns, problems


def agree_on_labels(profiles: Sequence[Profile], roles: Roles) -> list[str]:
    labels = vocabulary(profile.labels for profile in profiles)
    if len(labels) < 2 and any(profile.has_rare_labels for profile in profiles):
        if roles.threshold is not None:
            return roles.threshold_labels
        raise InputError(
            f"Fewer than two values of '{roles.label}' are shared by enough people at one site to be "
            "named (hide-below). List the labels in a schema-file, or cut a number in two with "
            "label-threshold."
        )
    if len(labels) < 2:
        raise InputError(
            f"Every training row has the label '{labels[0]}', so there is nothing to learn. "
            "Check label and label-threshold."
        )
    rows = sum(profile.labels.total() for profile in profiles)
    is_mostly_distinct = len(labels) > max(_MIN_ROWS_TO_JUDGE, rows / 2)
    if len(labels) > MAX_CLASSES or is_mostly_distinct:
        raise not_classes(roles.label, len(labels), rows)
    return labels if roles.threshold is None else roles.threshold_labels


def not_classes(label: str, values: int, rows: int) -> InputError:
    return InputError(
        f"The label column '{label}' has {values:,} different values in {rows:,} rows, so they are "
        f"not classes (the limit is {MAX_CLASSES:,}). Choose another label, or turn a number into two "
        "classes with label-threshold."
    )


def _identifies(sites: Sequence[ColumnProfile]) -> bool:
    """In a small site alone, the values of a category can all differ."""
    rows = [site.kinds.total() for site in sites]
    doubting = (n for site, n in zip(sites, rows, strict=True) if site.is_identifier)
    return sum(doubting) >= sum(rows) / 2


def _holds_lists(sites: Sequence[ColumnProfile]) -> bool:
    are_codes = (s.may_be_lists or (s.is_whole and s.categories) or not s.numbers for s in sites)
    return any(site.may_be_lists for site in sites) and all(are_codes)


def _are_grades(sites: Sequence[ColumnProfile]) -> bool:
    """Tell a few values of which some are text, such as 1/2, 3 and 4."""
    names = {key_of(name) for site in sites for name in site.categories} - {""}
    are_few = all(site.distinct <= MAX_CODES for site in sites) and 0 < len(names) <= MAX_CODES
    named = sum(site.categories.total() for site in sites)
    are_named = named >= 0.9 * sum(site.kinds.total() for site in sites)
    # A site with only text has other codes. If it is too small to show that, its text is refused.
    are_mixed = all(s.kinds[Kind.NUMBER] or not 5 <= s.kinds[Kind.TEXT] < MIN_ROWS for s in sites)
    return are_few and are_named and are_mixed and sum(site.kinds[Kind.TEXT] for site in sites) > 1


def _column(sites: Sequence[ColumnProfile], is_code: bool) -> NumberColumn | CategoryColumn:
    kinds: Counter[int] = sum((site.kinds for site in sites), Counter())
    kind = Kind.DATE if kinds[Kind.DATE] > kinds[Kind.NUMBER] else Kind.NUMBER
    # One site of numbers is enough: text at the others is then refused, not silently mixed in.
    tallies = [kinds, *(site.kinds for site in sites if site.kinds[kind] >= _MIN_ROWS_TO_JUDGE)]
    if (
        is_code
        or _are_grades(sites)
        or not any(tally[kind] > tally[Kind.TEXT] for tally in tallies)
    ):
        has_values = kinds[Kind.TEXT] + kinds[Kind.BOUND] + kinds[kind] > 0
        values = vocabulary((site.categories for site in sites), MAX_CATEGORIES)
        if not (has_values and any(values)):
            return CategoryColumn(values=[])
        counts: Counter[str] = Counter()
        for site in sites:
            for name, count in site.categories.items():
                counts[key_of(name)] += count
        shares = [round(counts[key_of(value)] / kinds.total(), 6) for value in values]
        return CategoryColumn(values=values, shares=shares)

    count = max(sum(site.numbers for site in sites), 1)
    mean = math.fsum(site.numbers * site.mean for site in sites) / count
    spread = math.fsum(s.squared_deviations + s.numbers * (s.mean - mean) ** 2 for s in sites)
    std = math.sqrt(spread / count)
    return NumberColumn(
        type="date" if kind == Kind.DATE else "number",
        mean=mean,
        std=std if std > 1e-12 * abs(mean) else 1,
        missing=kinds[Kind.MISSING] + kinds[Kind.GAP] > 0,
        unit=next((site.unit for site in sites if site.unit), ""),
    )
