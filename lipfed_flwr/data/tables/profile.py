"""What a site tells the server about its training rows, so that the sites can agree on a schema.

A profile holds counts and moments. A category that only one row has is not named in it.
"""

from collections import Counter

import numpy as np

from lipfed_flwr.core.schema import MAX_CATEGORIES
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.names import key_of, numbered, tally
from lipfed_flwr.data.survey import ColumnProfile, Profile
from lipfed_flwr.data.tables.reading.values import Column, Kind
from lipfed_flwr.data.tables.site import Site

_MIN_NAMED_COUNT, _MAX_CODES = 2, 10


def profile_site(site: Site, train: Indices) -> Profile:
    names = site.label_names(train)
    labels, unused = numbered(names), site.roles.not_features
    columns = [column for key, column in site.sheet.columns.items() if key not in unused]
    return Profile(
        site.sheet.source,
        tally(names),
        {a.name: tally(site.attribute_names(a, train)) for a in site.roles.attributes},
        {key_of(column.name): _profile_column(site, column, train, labels) for column in columns},
    )


def _profile_column(site: Site, column: Column, rows: Indices, labels: Indices) -> ColumnProfile:
    cells, is_code = column.codes[rows], key_of(column.name) in site.roles.categorical
    kinds = Counter(dict(enumerate(np.bincount(column.text_kinds[cells]).tolist())))
    profile = ColumnProfile(column.name, kinds, distinct=0, unit=column.unit)
    has_decimal_comma = site.sheet.delimiter != "," or site.sheet.settings.decimal == "comma"
    profile.may_be_lists = column.may_be_lists and not has_decimal_comma
    kind = Kind.DATE if kinds[Kind.DATE] > kinds[Kind.NUMBER] else Kind.NUMBER
    values = column.values(kind)[0][cells]
    known = values[~np.isnan(values)]
    if len(known) >= _MIN_NAMED_COUNT and not is_code:
        profile.numbers, profile.mean = len(known), float(known.mean())
        profile.squared_deviations = float(np.square(known - profile.mean).sum())
        profile.is_whole = bool((known == np.round(known)).all())

    has_values = len(known) and kinds[kind]
    is_text = is_code or profile.may_be_lists or kinds[Kind.TEXT] or not has_values
    codes = numbered(column.names(rows)) if is_text else np.unique(values, return_inverse=True)[1]
    sizes = np.bincount(codes)
    profile.distinct = len(sizes) - bool(kinds[Kind.MISSING] if is_text else len(known) < len(rows))
    profile.label_errors = _errors_by_value(codes, labels)
    if not is_text:
        profile.label_errors = min(profile.label_errors, _errors_by_order(codes, labels))
    if is_text or (profile.is_whole and profile.distinct <= _MAX_CODES):
        named = tally(column.names(rows[sizes[codes] >= _MIN_NAMED_COUNT]))
        profile.categories = Counter(dict(named.most_common(2 * MAX_CATEGORIES)))
    return profile


def _errors_by_value(codes: Indices, labels: Indices) -> int:
    """Give each value its commonest label. A value that only one row has proves nothing."""
    pairs, sizes = np.unique(codes * (labels.max() + 1) + labels, return_counts=True)
    commonest = np.zeros(codes.max() + 1, dtype=np.int64)
    np.maximum.at(commonest, pairs // (labels.max() + 1), sizes)
    return len(codes) - int(commonest[np.bincount(codes) > 1].sum())


def _errors_by_order(codes: Indices, labels: Indices) -> int:
    """Return 0 if thresholds on the value separate the labels, else all the rows."""
    ordered = labels[np.lexsort((labels, codes))]
    is_pure = len(np.unique(codes * (labels.max() + 1) + labels)) == codes.max() + 1
    return 0 if is_pure and np.count_nonzero(np.diff(ordered)) <= labels.max() else len(codes)
