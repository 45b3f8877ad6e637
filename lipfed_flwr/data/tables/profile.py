"""What a site tells the server about its training rows, so that the sites can agree on a schema.

A profile holds counts and moments. A category that only one row or person has is not named in it.
"""

from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd

from lipfed_flwr.core.problems import Problem
from lipfed_flwr.core.schema import MAX_CATEGORIES
from lipfed_flwr.core.types import Floats, Indices, Marks
from lipfed_flwr.data.checks.overlap import MAX_CODES, MIN_ROWS
from lipfed_flwr.data.names import key_of, numbered, tally
from lipfed_flwr.data.splitting import number_people
from lipfed_flwr.data.survey import ColumnProfile, Profile
from lipfed_flwr.data.tables.people import is_identifier
from lipfed_flwr.data.tables.reading.values import Column, Kind
from lipfed_flwr.data.tables.site import Site

_MIN_NAMED_COUNT, _MAX_CELLS, _MOST_LINKS = 2, 10**6, 5


def profile_site(site: Site, train: Indices) -> Profile:
    names = site.label_names(train)
    labels, unused = numbered(names), site.roles.not_features
    people = number_people(site.ids(train))
    columns = [column for key, column in site.sheet.columns.items() if key not in unused]
    return Profile(
        site.sheet.source,
        tally(names),
        {a.name: tally(site.attribute_names(a, train)) for a in site.roles.attributes},
        {
            key_of(column.name): _profile_column(site, column, train, labels, people)
            for column in columns
        },
        len(train) if people is None else len(np.unique(people)),
        names[labels.argmax()],
    )


def name_every_group(profile: Profile, site: Site) -> None:
    """Add the other rows' labels and groups, uncounted, so that all folds score every row."""
    profile.labels.update(dict.fromkeys(tally(site.label_names(site.rows)), 0))
    for attribute in site.roles.attributes:
        names = tally(site.attribute_names(attribute, site.rows))
        profile.attributes[attribute.name].update(dict.fromkeys(names, 0))


def _profile_column(
    site: Site, column: Column, rows: Indices, labels: Indices, people: Indices | None
) -> ColumnProfile:
    cells, is_code = column.codes[rows], key_of(column.name) in site.roles.categorical
    kinds = Counter(dict(enumerate(np.bincount(column.text_kinds[cells]).tolist())))
    profile = ColumnProfile(column.name, kinds, distinct=0, unit=column.unit)
    is_kept = is_code or Problem("identifier", column=column.name).is_among(
        site.sheet.settings.accepted
    )
    one_each = rows if people is None else rows[np.unique(people, return_index=True)[1]]
    profile.is_identifier = not is_kept and is_identifier(column, one_each)
    if profile.is_identifier and kinds[Kind.TEXT] > kinds[Kind.NUMBER]:
        return replace(profile, distinct=len(one_each), label_errors=len(rows))
    has_decimal_comma = site.sheet.delimiter != "," or site.sheet.settings.decimal == "comma"
    profile.may_be_lists = column.may_be_lists and not has_decimal_comma
    kind = Kind.DATE if kinds[Kind.DATE] > kinds[Kind.NUMBER] else Kind.NUMBER
    values = column.values(kind)[0][cells]
    known = values[~np.isnan(values)]
    if len(known) >= _MIN_NAMED_COUNT and not is_code:
        profile.numbers, profile.mean = len(known), float(known.sum() / len(known))
        profile.squared_deviations = float(np.square(known - profile.mean).sum())
        profile.is_whole = bool((known == np.rint(known)).all())
        profile.is_signed = bool(np.mean(known < 0) >= 0.1)

    has_values = len(known) and kinds[kind]
    is_text = is_code or profile.may_be_lists or kinds[Kind.TEXT] or not has_values
    codes = numbered(column.names(rows)) if is_text else _ranks(values)
    firsts = slice(None) if people is None else ~pd.DataFrame({0: codes, 1: people}).duplicated()
    sizes = np.bincount(codes[firsts])  # of people
    profile.distinct = len(sizes) - bool(kinds[Kind.MISSING] if is_text else len(known) < len(rows))
    profile.label_errors = _label_errors(codes, labels, sizes > 1, are_ordered=not is_text)
    if (is_text or profile.distinct <= MAX_CODES) and not profile.is_identifier:
        named = tally(column.names(rows[sizes[codes] >= _MIN_NAMED_COUNT]))
        profile.categories = Counter(dict(named.most_common(2 * MAX_CATEGORIES)))
    if labels.max() == 1 and is_text:
        for code in np.argsort(-sizes)[:_MOST_LINKS]:
            if sizes[code] >= MIN_ROWS and (name := column.names(rows[codes == code][:1])[0]):
                profile.links[key_of(name)] = _correlation(codes == code, labels)
    elif labels.max() == 1 and len(known) >= MIN_ROWS:  # ranks, which no outlier can turn
        is_known = ~np.isnan(values)
        profile.links[""] = _correlation(codes[is_known], labels[is_known])
    return profile


def _correlation(values: Indices | Marks, labels: Indices) -> float:
    spread = values.std() * labels.std()
    return (
        round(float((values - values.mean()) @ labels / len(labels) / spread), 3) if spread else 0
    )


def _ranks(values: Floats) -> Indices:
    """Number the different values in rising order. All NaN count as one, the last."""
    ordered = np.sort(values)
    is_first = np.concatenate([[True], ordered[1:] != ordered[:-1]])
    return np.asarray(ordered[is_first].searchsorted(values))


def _label_errors(codes: Indices, labels: Indices, is_shared: Marks, are_ordered: bool) -> int:
    """Count the errors when each value gets its commonest label, or 0 if thresholds make none.

    A value that only one person has proves nothing.
    """
    classes = int(labels.max()) + 1
    if len(is_shared) * classes <= _MAX_CELLS:
        counts = np.bincount(codes * classes + labels)
        sizes = counts[pairs := counts.nonzero()[0]]
    else:
        pairs, sizes = np.unique(codes * classes + labels, return_counts=True)
    is_pure = len(pairs) == len(is_shared)
    if (
        are_ordered
        and is_pure
        and len(is_shared) >= 2 * MIN_ROWS
        and np.count_nonzero(np.diff(pairs % classes)) < classes
    ):
        return 0
    commonest = np.zeros(len(is_shared), dtype=np.int64)
    np.maximum.at(commonest, pairs // classes, sizes)
    return len(codes) - int(commonest[is_shared].sum())
