"""The server's side of preprocessing: one schema from the sites' profiles, and warnings."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.problems import Problem, Warn
from lipfed_flwr.core.schema import (
    MAX_CATEGORIES,
    MAX_CLASSES,
    CategoryColumn,
    NumberColumn,
    Schema,
)
from lipfed_flwr.data.grouping import values_of
from lipfed_flwr.data.names import key_of, vocabulary
from lipfed_flwr.data.survey import ColumnProfile, Kind, Profile
from lipfed_flwr.data.tables.site import Roles

_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid|mrn|ssn|index|serialno)$|^id[\W_]|(patient|subject|record|row).?(id|n))"
    r"|[a-z]I[dD]$"
)
_MAX_FRACTIONAL_LABELS = 20
_MIN_ROWS_TO_JUDGE = 20


def agree_on_schema(profiles: Sequence[Profile], roles: Roles, warn: Warn) -> Schema:
    labels = _labels(profiles, roles)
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
        is_code = key in roles.categorical or _holds_lists(sites, warn)
        columns[name] = column = _column(sites, is_code)
        _warn_about(name, column, sites, profiles, warn)

    groups = values_of(roles.attributes, [profile.attributes for profile in profiles])
    return Schema(labels=labels, groups=groups, columns=columns)


def _labels(profiles: Sequence[Profile], roles: Roles) -> list[str]:
    labels = vocabulary(profile.labels for profile in profiles)
    if len(labels) < 2:
        raise InputError(
            f"Every training row has the label '{labels[0]}', so there is nothing to learn. "
            "Check label and label-threshold."
        )
    is_measured = sum(bool(re.fullmatch(r"-?\d+\.\d+", label)) for label in labels)
    rows = sum(profile.labels.total() for profile in profiles)
    is_mostly_distinct = len(labels) > max(_MIN_ROWS_TO_JUDGE, rows / 2)
    if len(labels) > MAX_CLASSES or is_measured > _MAX_FRACTIONAL_LABELS or is_mostly_distinct:
        raise not_classes(roles.label, len(labels), rows)
    return labels if roles.threshold is None else roles.threshold_labels


def not_classes(label: str, values: int, rows: int) -> InputError:
    return InputError(
        f"The label column '{label}' has {values:,} different values in {rows:,} rows, so they are "
        f"not classes (the limit is {MAX_CLASSES:,}). Choose another label, or turn a number into two "
        "classes with label-threshold."
    )


def _holds_lists(sites: Sequence[ColumnProfile], warn: Warn) -> bool:
    are_codes = (s.may_be_lists or (s.is_whole and s.categories) or not s.numbers for s in sites)
    if not (any(site.may_be_lists for site in sites) and all(are_codes)):
        return False
    warn(Problem("several-answers", column=sites[0].name))
    return True


def _column(sites: Sequence[ColumnProfile], is_code: bool) -> NumberColumn | CategoryColumn:
    kinds: Counter[int] = sum((site.kinds for site in sites), Counter())
    kind = Kind.DATE if kinds[Kind.DATE] > kinds[Kind.NUMBER] else Kind.NUMBER
    # One site of numbers is enough: text at the others is then refused, not silently mixed in.
    tallies = [kinds, *(site.kinds for site in sites if site.kinds[kind] >= _MIN_ROWS_TO_JUDGE)]
    if is_code or not any(tally[kind] > tally[Kind.TEXT] for tally in tallies):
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


def _warn_about(
    name: str,
    column: NumberColumn | CategoryColumn,
    sites: Sequence[ColumnProfile],
    profiles: Sequence[Profile],
    warn: Warn,
) -> None:
    filled = sum(n for site in sites for kind, n in site.kinds.items() if kind > Kind.GAP)
    distinct = sum(site.distinct for site in sites)
    # Whole numbers that lie close together and still never repeat have been counted off.
    is_counted = column.type == "number" and all(s.is_whole for s in sites) and column.std < filled
    is_all_different = distinct >= 0.98 * filled and (
        column.type == "category" or is_counted or key_of(name).endswith("id")
    )
    is_named_id = _ID_NAME.search(name) and distinct >= 0.2 * filled
    guessing_errors = sum(p.labels.total() - max(p.labels.values()) for p in profiles)

    if filled >= _MIN_ROWS_TO_JUDGE and (is_all_different or is_named_id):
        warn(Problem("identifier", column=name))
    elif not column.width:
        warn(Problem("unused-column", column=name))
    elif column.width == MAX_CATEGORIES:
        warn(Problem("many-categories", column=name, facts={"most": f"{MAX_CATEGORIES:,}"}))
    errors = sum(site.label_errors for site in sites)
    if guessing_errors >= _MIN_ROWS_TO_JUDGE / 2 and errors <= 0.02 * guessing_errors:
        warn(Problem("label-copy", column=name))
