"""One check for every column: does it hold the same kind of values here as elsewhere?

A model does badly at a site with other units or codes, and that would pass for bias. Each site's
aggregates are compared with the other sites', and new or private data with the schema.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lipfed_flwr.core.errors import listing
from lipfed_flwr.core.problems import Problem
from lipfed_flwr.core.schema import MAX_STANDARD_SCORE, CategoryColumn, NumberColumn, Schema
from lipfed_flwr.data.checks.names import check_missing_words, check_spellings
from lipfed_flwr.data.names import (
    MISSING_NAME,
    key_of,
    natural_order,
    respelled,
    tally,
)
from lipfed_flwr.data.survey import Kind, Profile, Survey

_MIN_ROWS, _MAX_PEERS, _MANY = 10, 20, 10**9
_MAX_DAYS = 10**6
_SCALE_FACTOR, _SHIFT_IN_STDS, _SHARE_OF_OTHER_CODES = 5, 2.5, 0.2


@dataclass
class _Summary:
    """`names` counts a column's categories, or its numbers if they are few and whole."""

    rows: float
    filled: float
    names: Mapping[str, float] = field(default_factory=dict)
    mean: float = math.nan
    std: float = math.nan
    has_two_codes: bool = False
    is_date: bool = False

    def __post_init__(self) -> None:
        self.keys = {key_of(name): name for name in self.names if name}

    def __str__(self) -> str:
        if self.is_date and abs(self.mean) < _MAX_DAYS:  # else this site has numbers instead
            return f"dates around {np.datetime64(round(self.mean), 'D')}"
        if math.isnan(self.mean) or 0 < len(self.keys) <= 5:
            return listing(sorted(self.keys.values(), key=natural_order), 5)
        return f"mean {self.mean:.4g}, std {self.std:.3g}"


def _difference(column: str, own: _Summary, other: _Summary, where: str) -> Problem | None:
    code, shown = None, None
    if own.rows >= _MIN_ROWS and own.filled <= 0.02 * own.rows:
        is_filled_there = other.filled >= other.rows / 2
        return Problem("empty-column", None, column, {"where": where}) if is_filled_there else None
    if math.isnan(other.mean):
        if lone := _codes_only_here(own, other):
            code, shown = "other-codes", listing(lone, 5)
    elif _has_another_scale(own, other) or _codes_only_here(own, other):
        code = "other-scale"
    if code is None:
        return None
    facts = {"own": shown or str(own), "where": where, "other": str(other)}
    return Problem(code, None, column, {**facts})


def _codes_only_here(own: _Summary, other: _Summary) -> list[str]:
    """Return the codes that the other lacks, if they are too common here for that to be chance."""
    if not (own.filled and other.keys) or own.keys.keys() <= other.keys.keys():
        return []
    counts = {name: own.names[name] for key, name in own.keys.items() if key not in other.keys}
    lone = [name for name, n in counts.items() if n > 1 and n / own.filled * other.filled >= 4]
    share = sum(counts[name] for name in lone) / own.filled
    is_clear = share >= _SHARE_OF_OTHER_CODES and share * other.filled >= _MIN_ROWS
    return sorted(lone, key=natural_order) if is_clear else []


def _has_another_scale(own: _Summary, other: _Summary) -> bool:
    """Tell whether the means are far apart, one's values are many times the other's, or constant."""
    shift = abs(own.mean - other.mean)
    if own.filled < _MIN_ROWS:
        return own.filled > 0 and shift > MAX_STANDARD_SCORE * other.std > 0
    if own.has_two_codes and other.has_two_codes:  # a rare 1 among 0s has a tiny spread
        return math.floor(own.mean) != math.floor(other.mean)
    small, large = (other, own) if other.std < own.std else (own, other)
    sizes = math.hypot(small.mean, small.std), math.hypot(large.mean, large.std)
    is_wider = large.std > _SCALE_FACTOR * small.std > 0 and sizes[1] > _SCALE_FACTOR * sizes[0]
    spread = math.sqrt((own.std**2 + other.std**2) / 2) + 1e-9 * sizes[1]
    is_placeholder = not (small.std or large.has_two_codes) and shift > large.std + 1e-9 * sizes[1]
    return is_wider or is_placeholder or shift > _SHIFT_IN_STDS * spread


def respelled_survey(survey: Survey, label: str, schema: Schema) -> Survey:
    """Return a survey with the schema's spellings, which a node does not know when it sends one."""
    survey, spellings = deepcopy(survey), {key_of(n): s for n, s in schema.spellings.items()}
    tallies = [(label, survey.labels)]
    if profile := survey.profile:
        tallies += profile.attributes.items()
        tallies += ((key, column.categories) for key, column in profile.columns.items())
    for name, names in tallies:
        meant = respelled(names, spellings.get(key_of(name), {}))
        counts = list(names.values())
        names.clear()
        for new, count in zip(meant, counts, strict=True):
            if new:
                names[new] += count
    return survey


def check_columns(surveys: Sequence[Survey], schema: Schema) -> Iterator[Problem]:
    yield from check_missing_words("sites", [survey.site for survey in surveys])
    yield from check_spellings("labels", schema.labels)
    for name, values in schema.groups.items():
        yield from check_spellings(f"values of '{name}'", [v for v in values if v != MISSING_NAME])
    yield from _compare_sites({s.site: s.profile for s in surveys if s.profile}, schema)


def _compare_sites(profiles: Mapping[str, Profile], schema: Schema) -> Iterator[Problem]:
    """Find each column in which a site differs from most of the others."""
    summaries = {site: _summaries(profile, schema) for site, profile in profiles.items()}
    largest = sorted(profiles, key=lambda site: -profiles[site].labels.total())[:_MAX_PEERS]
    for site, columns in summaries.items():
        for name, own in columns.items():
            peers = [p for p in largest if p != site and summaries[p][name].filled >= _MIN_ROWS]
            found = []
            for asked, peer in enumerate(peers, start=1):
                if problem := _difference(name, own, summaries[peer][name], f"at site {peer}"):
                    found.append(problem)
                elif asked - len(found) >= len(peers) / 2:  # no majority is left
                    break
            if len(found) > len(peers) / 2:
                yield replace(found[0], site=site)


def _summaries(profile: Profile, schema: Schema) -> dict[str, _Summary]:
    rows, found = profile.labels.total(), {}
    for name, rule in schema.columns.items():
        if not rule.width:
            continue
        column = profile.columns[key_of(name)]
        own = found[name] = _Summary(rows, rows - column.kinds[Kind.MISSING], column.categories)
        if not isinstance(rule, CategoryColumn):
            own.filled, own.mean, own.is_date = column.numbers, column.mean, rule.type == "date"
            own.std = math.sqrt(column.squared_deviations / max(column.numbers, 1))
            own.has_two_codes = column.is_whole and column.distinct == 2 and own.std < 0.5001
    features = set(map(key_of, found))
    for name, names in profile.attributes.items():
        if key_of(name) not in features:
            found[name] = _Summary(
                rows, rows - names[MISSING_NAME], names - Counter({MISSING_NAME: rows})
            )
    return found


def compare_with_schema(
    name: str, rule: NumberColumn | CategoryColumn, cells: Any
) -> Problem | None:
    """Tell whether a column's names, or its numbers, are unlike what a schema describes."""
    if isinstance(rule, CategoryColumn):
        names = tally(cells)
        own = _Summary(len(cells), len(cells) - names[""], names)
        shares = dict(zip(rule.values, rule.shares, strict=False))
        known = _Summary(_MANY, _MANY * (1 - shares.get("", 0)), dict.fromkeys(rule.values, 1))
    else:
        values = cells[~np.isnan(cells)]
        own, known = _Summary(len(cells), len(values)), _Summary(_MANY, _MANY)
        known.mean, known.std = rule.mean, rule.std
        own.is_date = known.is_date = rule.type == "date"
        if len(values):
            own.mean, own.std = values.mean(), values.std()
            own.has_two_codes = np.ptp(values) == 1 and not (values % 1).any()
        share = rule.mean % 1  # two codes in a row have the variance share * (1 - share)
        known.has_two_codes = math.isclose(rule.std**2, share * (1 - share), rel_tol=1e-6)
    return _difference(name, own, known, "in the model's schema")
