"""What a site tells the server about its training rows, so that the sites can agree on a schema.

A profile holds counts and moments, under the rule of `fewest.py`. Even without that, a category that
only one row or person has is not named.
"""

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from lipfed_flwr.core.problems import Problem
from lipfed_flwr.core.schema import MAX_CATEGORIES
from lipfed_flwr.core.types import Floats, Indices, Marks
from lipfed_flwr.data.checks.columns import MAX_CODES, MIN_ROWS
from lipfed_flwr.data.checks.labels import SHARE_OF_ERRORS
from lipfed_flwr.data.fewest import Fewest, rounded
from lipfed_flwr.data.names import Names, by_key, key_of, numbered, vocabulary
from lipfed_flwr.data.splitting import Records, count_people
from lipfed_flwr.data.survey import ColumnProfile, Kind, Profile, Survey
from lipfed_flwr.data.tables.people import is_identifier
from lipfed_flwr.data.tables.reading.values import Column
from lipfed_flwr.data.tables.site import Site

_MIN_NAMED_COUNT, _MAX_CELLS, _MOST_LINKS = 2, 10**6, 5
_MOST_TOLD_BY_MOMENTS, _FARTHEST = 4, 10


def profile_site(site: Site, train: Records, survey: Survey) -> Profile:
    """`survey` has the labels as they may be told."""
    sheet, labels, named = site.sheet, numbered(train.labels), +survey.labels
    few = Fewest(sheet.settings.hide_below, train.people)
    people = rounded(count_people(train.ids, len(train)), few.least)
    last = key_of(train.labels[labels.argmax()])
    linked = next((name for name in named if key_of(name) == last), "")
    profile = Profile(sheet.source, {}, rounded(len(train), few.least), people, linked)
    are_linked = labels.max() == 1 and not survey.has_rare_labels
    guessing = len(labels) - np.bincount(labels).max()
    for name in () if sheet.settings.text_column else sheet.names:
        if key_of(name) not in site.roles.not_features:
            own = _profile_column(site, sheet.column(name, ""), train.rows, labels, few, are_linked)
            profile.columns[key_of(name)] = own
            if few.hides:
                _blur(own, named, people, guessing, few.least)
    return profile


def _profile_column(
    site: Site, column: Column, rows: Indices, labels: Indices, few: Fewest, are_linked: bool
) -> ColumnProfile:
    cells, is_code = column.codes[rows], key_of(column.name) in site.roles.categorical
    cell_kinds, people = column.text_kinds[cells], few.people
    kinds = np.bincount(cell_kinds, minlength=len(Kind)).tolist()
    told = Counter(dict(enumerate(few.counts(cell_kinds).tolist())))
    unit = column.unit if told[Kind.NUMBER] or not few.hides else ""
    profile = ColumnProfile(column.name, told, distinct=0, unit=unit)
    settings = site.sheet.settings
    one_each = rows if people is None else rows[np.unique(people, return_index=True)[1]]
    if not is_code and is_identifier(column, one_each):
        doubt = Problem("identifier", column=column.name)
        profile.is_identifier = not doubt.is_among(settings.accepted)
    if profile.is_identifier and kinds[Kind.TEXT] > kinds[Kind.NUMBER]:
        return replace(profile, distinct=len(one_each), label_errors=len(rows))
    has_decimal_comma = site.sheet.delimiter != "," or settings.decimal == "comma"
    profile.may_be_lists = column.may_be_lists and not has_decimal_comma
    kind = Kind.DATE if kinds[Kind.DATE] > kinds[Kind.NUMBER] else Kind.NUMBER
    values = (of_texts := column.values(kind)[0])[cells]
    known = values[is_known := ~np.isnan(values)]
    # A mean of IDs is near one of them.
    is_measured = not (is_code or (few.hides and profile.is_identifier))
    if len(known) >= _MIN_NAMED_COUNT and is_measured and few.are_enough(is_known):
        moments = _moments(known, few.among(is_known))
        profile.numbers, profile.mean, profile.squared_deviations = moments
        profile.is_whole = bool((known == np.rint(known)).all())
        profile.is_signed = bool(np.count_nonzero(known < 0) >= 0.1 * len(known))

    has_values = len(known) and kinds[kind]
    is_text = is_code or profile.may_be_lists or kinds[Kind.TEXT] or not has_values
    # Each text that occurs is looked at once, whatever its number of rows.
    used = np.flatnonzero(times := np.bincount(cells))
    by_text = np.zeros_like(times)
    by_text[used] = numbered(column.text_names[used]) if is_text else _ranks(of_texts[used])
    codes = by_text[cells]
    sizes = few.people_in(codes)
    profile.distinct = len(sizes) - bool(kinds[Kind.MISSING] if is_text else len(known) < len(rows))
    profile.label_errors = _label_errors(codes, labels, sizes > 1, are_ordered=not is_text)
    if (is_text or profile.distinct <= MAX_CODES) and not profile.is_identifier:
        common = used[sizes[by_text[used]] >= max(_MIN_NAMED_COUNT, few.least)]
        profile.categories = _categories(column.text_names[common], times[common], few)
    if are_linked and is_text:
        for code in np.argsort(-sizes)[:_MOST_LINKS]:
            is_common = sizes[code] >= max(MIN_ROWS, few.least) and few.are_enough(codes != code)
            if is_common and (name := column.names(rows[codes == code][:1])[0]):
                profile.links[key_of(name)] = _correlation(codes == code, labels)
    elif are_linked and len(known) >= MIN_ROWS and (profile.squared_deviations or not few.hides):
        # Of ranks, which no outlier can turn.
        profile.links[""] = _correlation(codes[is_known], labels[is_known])
    return profile


def _categories(names: Names, times: Indices, few: Fewest) -> Counter[str]:
    named = Counter[str]()
    for name, count in zip(names, times.tolist(), strict=True):
        named[name] += count
    if few.hides and named:  # each in its commonest spelling, with one rounded count
        totals = by_key([named])
        named = Counter({n: rounded(totals[key_of(n)], few.least) for n in vocabulary([named])})
        named = +named  # a common number can have a rare spelling, such as $2
    return Counter(dict(named.most_common(2 * MAX_CATEGORIES)))


def _moments(values: Floats, few: Fewest) -> tuple[int, float, float]:
    """Return the count, the mean and the sum of squared deviations, as they may be told."""
    ordered = np.sort(values) if few.hides else values
    are_few = few.hides and np.count_nonzero(ordered[1:] != ordered[:-1]) < _MOST_TOLD_BY_MOMENTS
    if are_few:  # their exact moments would give each one's count
        distinct = np.unique(ordered)
        values = distinct.repeat(few.counts(distinct.searchsorted(values)))
    if are_few or not few.hides:
        mean = float(values.sum() / max(len(values), 1))
        return len(values), mean, float(np.square(values - mean).sum())
    # Or one far value, or a few among zeros, could be read from the moments.
    median = (ordered[len(values) // 2] + ordered[(len(values) - 1) // 2]) / 2
    distances = abs(values - median)
    reach = _FARTHEST * max(few.highest_shared(distances), -few.highest_shared(-distances))
    values, count = values.clip(median - reach, median + reach), rounded(len(values), few.least)
    if not reach:
        return count, float(median), 0.0
    centred = values - (mean := float(values.sum()) / len(values))
    digits = 1 - math.floor(math.log10(std := math.sqrt(centred @ centred / len(values))))
    return count, round(mean, digits), count * round(std, digits) ** 2


def _blur(
    column: ColumnProfile, labels: Counter[str], people: int, guessing: int, least: int
) -> None:
    """Make the rest of a column's figures too coarse to count people. A guess errs `guessing` times."""
    named = len(column.categories.keys() - {""})
    column.has_rare = column.distinct > named
    is_code = column.distinct <= MAX_CODES
    column.distinct = named + column.has_rare if is_code else -rounded(-column.distinct, least)
    is_copy = column.label_errors <= SHARE_OF_ERRORS * guessing
    most = labels.total() - max(labels.values(), default=0)
    errors = rounded(column.label_errors, least) or (0 if is_copy else least)
    column.label_errors = min(errors, most)
    step = min(least / max(people, 1), 0.25)
    column.links = {name: round(step * round(r / step), 3) for name, r in column.links.items()}


def _correlation(values: Indices | Marks, labels: Indices) -> float:
    x, y = (each - each.sum() / len(each) for each in (values, labels))
    spread = math.sqrt((x @ x) * (y @ y))
    return round(float(x @ y / spread), 3) if spread else 0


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
    is_pure = len(pairs) == len(is_shared) >= 2 * MIN_ROWS
    if are_ordered and is_pure and np.count_nonzero(np.diff(pairs % classes)) < classes:
        return 0
    commonest = np.zeros(len(is_shared), dtype=np.int64)
    np.maximum.at(commonest, pairs // classes, sizes)
    return len(codes) - int(commonest[is_shared].sum())
