"""Columns in which a site differs from the other sites, or new data from a model's training rows.

A model does badly at a site with other units or codes, and that would pass for bias.
"""

import math
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from lipfed_flwr.core.errors import listing
from lipfed_flwr.core.problems import Problem
from lipfed_flwr.core.schema import CategoryColumn, ColumnSchema, Schema
from lipfed_flwr.data.checks.overlap import MAX_CODES, MIN_ROWS, Difference, Summary, difference
from lipfed_flwr.data.names import MISSING_NAME, key_of, respelled, tally
from lipfed_flwr.data.survey import Kind, Profile, Survey

_MAX_PEERS, _MANY = 20, 10**9
_MOST_IN_OTHER_UNITS, _LEAST_THAT_SHIFT_TOGETHER = 10, 4
_CODES = {Difference.OTHER_SCALE: "other-scale", Difference.OTHER_CODES: "other-codes"}

Compared = tuple[Difference, Summary, Summary, str]
"""How a site's column differs from another one, the two, and where the other is."""


def respelled_survey(survey: Survey, label: str, schema: Schema) -> Survey:
    """Return a survey with the schema's spellings, which a node does not know when it sends one."""
    survey, spellings = deepcopy(survey), {key_of(n): s for n, s in schema.spellings.items()}
    tallies = [(label, survey.labels), *survey.attributes.items()]
    if profile := survey.profile:
        [profile.linked_label] = respelled([profile.linked_label], spellings.get(key_of(label), {}))
        tallies += ((key, column.categories) for key, column in profile.columns.items())
    for name, names in tallies:
        meant = respelled(names, spellings.get(key_of(name), {}))
        counts = list(names.values())
        names.clear()
        for new, count in zip(meant, counts, strict=True):
            if new:
                names[new] += count
    return survey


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
            yield Problem("empty-column", site, name, {"where": where})
        elif kind is Difference.SHIFTED or (kind is Difference.OTHER_SCALE and are_many):
            low, high = sorted((own.mean, other.mean))
            if are_many or (high > 5 * low > 0 and not own.is_date):
                shifted[name] = where
        else:
            facts = {"own": str(own), "where": where, "other": str(other)}
            yield Problem(_CODES[kind], site, name, facts)
    if shifted:
        facts = {"columns": listing(shifted), "where": next(iter(shifted.values()))}
        yield Problem("shifted-columns", site, facts=facts)


def of_names(names: Mapping[str, int], missing: str = MISSING_NAME) -> Summary:
    rows, filled = sum(names.values()), {n: c for n, c in names.items() if n != missing and c}
    has_rare = 0 in names.values()
    return Summary(rows, sum(filled.values()), filled, len(filled) + has_rare, has_rare=has_rare)


def of_profile(profile: Profile, schema: Schema) -> dict[str, Summary]:
    found = {}
    for name, rule in schema.columns.items():
        if not rule.width:
            continue
        column = profile.columns[key_of(name)]
        filled = column.kinds.total() - column.kinds[Kind.MISSING]
        own = found[name] = Summary(profile.rows, filled, column.categories, column.distinct)
        own.has_rare = column.has_rare
        are_rare_codes = column.has_rare and column.distinct <= MAX_CODES
        if are_rare_codes and not column.numbers:
            own.rows = 0  # all of them, so it is not known to be empty
        if not isinstance(rule, CategoryColumn):
            own.filled, own.mean, own.is_date = column.numbers, column.mean, rule.type == "date"
            own.std = math.sqrt(column.squared_deviations / max(column.numbers, 1))
            own.is_signed = column.is_signed
            are_many = column.distinct > min(MAX_CODES, column.numbers / 3)
            if (are_many or not column.is_whole) and not are_rare_codes:
                own.counts = {}  # a few rows of a measurement are no codes
    return found


def of_cells(rule: ColumnSchema, cells: Any) -> Summary:
    if isinstance(rule, CategoryColumn):
        return of_names(tally(cells), missing="")
    values = cells[~np.isnan(cells)]
    if not len(values):
        return Summary(len(cells), 0)
    distinct, counts = np.unique(values, return_counts=True)
    names = {f"{v:.15g}": n for v, n in zip(distinct[: MAX_CODES + 1], counts, strict=False)}
    return Summary(
        len(cells),
        len(values),
        names if len(distinct) <= MAX_CODES else {},
        len(distinct),
        values.mean(),
        values.std(),
        is_date=rule.type == "date",
        is_signed=np.mean(values < 0) >= 0.1,
    )


def of_rule(rule: ColumnSchema) -> Summary:
    """Return what a schema tells of the training rows."""
    if isinstance(rule, CategoryColumn):
        shares = dict(zip(rule.values, rule.shares or [0] * rule.width, strict=True))
        names = {name: _MANY * share for name, share in shares.items()}
        return Summary(_MANY, _MANY - names.get("", 0), names, rule.width)
    low, share = divmod(rule.mean, 1)
    names = {}
    if math.isclose(
        rule.std**2, share * (1 - share), rel_tol=1e-6
    ):  # as only two codes in a row give
        names = {f"{low:.0f}": _MANY * (1 - share), f"{low + 1:.0f}": _MANY * share}
    return Summary(
        _MANY, _MANY, names, len(names) or _MANY, rule.mean, rule.std, rule.type == "date"
    )
