"""What a site tells the server about its training rows, so that the sites can agree on a schema.

A profile holds counts and moments. A category that only one row has is not named in it.
"""

from collections import Counter

import numpy as np
import pandas as pd

from lipfed_flwr.core.schema import MAX_CATEGORIES
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.names import Names, numbered
from lipfed_flwr.data.survey import ColumnProfile, Profile
from lipfed_flwr.data.tables.reading.values import Column, Kind
from lipfed_flwr.data.tables.site import Site

_MIN_NAMED_COUNT = 2


def profile_site(site: Site, train: Indices) -> Profile:
    names = site.label_names(train)
    labels = numbered(names)
    return Profile(
        site.sheet.source,
        tally(names),
        {a.name: tally(site.attribute_names(a, train)) for a in site.roles.attributes},
        {
            key: _profile_column(column, train, labels, key in site.roles.categorical)
            for key, column in site.sheet.columns.items()
            if key not in site.roles.not_features
        },
    )


def name_every_group(profile: Profile, site: Site) -> None:
    """Add the other rows' labels and groups, uncounted, so that all folds score every row."""
    profile.labels.update(dict.fromkeys(tally(site.label_names(site.rows)), 0))
    for attribute in site.roles.attributes:
        names = tally(site.attribute_names(attribute, site.rows))
        profile.attributes[attribute.name].update(dict.fromkeys(names, 0))


def tally(names: Names) -> Counter[str]:
    codes, distinct = pd.factorize(names)
    return Counter(dict(zip(distinct, np.bincount(codes).tolist(), strict=True)))


def _profile_column(column: Column, rows: Indices, labels: Indices, is_code: bool) -> ColumnProfile:
    kinds = Counter(dict(enumerate(np.bincount(column.kinds(rows), minlength=5).tolist())))
    profile = ColumnProfile(column.name, kinds, distinct=0)
    values = column.numbers(rows)
    known = values[~np.isnan(values)]
    if len(known) >= _MIN_NAMED_COUNT and not is_code:
        profile.numbers, profile.mean = len(known), float(known.mean())
        profile.squared_deviations = float(np.square(known - profile.mean).sum())
        profile.is_whole = bool((known == np.round(known)).all())

    if is_code or kinds[Kind.TEXT] or not len(known):
        codes, _ = pd.factorize(column.keys(rows))
        sizes = np.bincount(codes)
        named = tally(column.names(rows)[sizes[codes] >= _MIN_NAMED_COUNT])
        profile.categories = Counter(dict(named.most_common(2 * MAX_CATEGORIES)))
        profile.distinct = len(sizes) - bool(kinds[Kind.MISSING])
        profile.label_errors = _errors_by_value(codes, labels)
    else:
        codes = np.unique(values, return_inverse=True)[1]
        profile.distinct = len(np.unique(known))
        profile.label_errors = min(_errors_by_value(codes, labels), _errors_by_order(codes, labels))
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
