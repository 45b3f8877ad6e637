"""Labels that are no classes, that a column gives away, or that one site has the other way round."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from statistics import NormalDist

import numpy as np

from lipfed_flwr.core.errors import listing
from lipfed_flwr.core.problems import Problem
from lipfed_flwr.core.schema import Schema
from lipfed_flwr.core.types import Floats, Marks
from lipfed_flwr.data.names import key_of
from lipfed_flwr.data.survey import Profile, Survey

FALSE_STOPS = 0.002
"""The chance that a test stops data in which no site has a link between features and label."""
_MAX_SITES_COMPARED, _MOST_GRADES, _FULL_WEIGHT_FROM = 200, 12, 200
_MIN_ERRORS, SHARE_OF_ERRORS = 30, 0.05


def check_labels(surveys: Sequence[Survey]) -> Iterator[Problem]:
    """Find sites with one class, and labels that may be another site's in other words."""
    keys = {survey.site: frozenset(map(key_of, +survey.labels)) for survey in surveys}
    with_rare = {survey.site for survey in surveys if survey.has_rare_labels}
    if single := [s for s, labels in keys.items() if len(labels) == 1 and s not in with_rare]:
        yield Problem("one-label", facts={"sites": listing(single)})
    sites_with = Counter(label for labels in keys.values() for label in labels)
    lone = sorted(label for label, n in sites_with.items() if n == 1)
    if len(keys) > 1 and (lone := [n for n in lone if all(n in keys[s] for s in with_rare)]):
        yield Problem("lone-label", facts={"labels": listing(lone)})
    # With many labels, small sites can miss each other's by chance.
    large = (s.site for s in surveys if 1 < len(keys[s.site]) <= max(2, s.labels.total() / 10))
    kinds = {keys[site]: site for site in large}
    for pair in combinations(list(kinds)[:_MAX_SITES_COMPARED], 2):
        if not pair[0] & pair[1]:
            own, other = sorted(pair, key=lambda labels: sum(sites_with[key] for key in labels))
            facts = {"own": listing(sorted(own)), "other": listing(sorted(other))}
            yield Problem("other-labels", kinds[own], facts={**facts, "peer": kinds[other]})
            return


def check_is_no_measurement(column: str, counts: Mapping[str, int]) -> Iterator[Problem]:
    """Numbered classes start at 0 or 1, have no gaps, and are all in use."""
    if len(counts) <= _MOST_GRADES or not all(re.fullmatch(r"-?\d+([.,]\d+)?", n) for n in counts):
        return
    numbers = sorted(float(name.replace(",", ".")) for name in counts)
    are_numbered = numbers[0] in (0, 1) and set(np.diff(numbers)) == {1}
    if not (are_numbered and min(counts.values()) >= 0.1 * max(counts.values())):
        yield Problem("measurement", column=column, facts={"values": f"{len(counts):,}"})


def find_copies(surveys: Sequence[Survey], schema: Schema) -> Iterator[Problem]:
    """Find the columns that alone get nearly every label right, at all sites or at one."""
    profiles = {s.site: s.profile for s in surveys if s.profile and s.labels.total()}
    guessing = {s.site: s.labels.total() - max(s.labels.values(), default=0) for s in surveys}
    in_people = {site: guessing[site] * p.people / p.rows for site, p in profiles.items()}
    can_tell = sum(in_people.values()) >= _MIN_ERRORS / 3
    for name in schema.used_columns:
        errors = {site: p.columns[key_of(name)].label_errors for site, p in profiles.items()}
        if can_tell and sum(errors.values()) <= SHARE_OF_ERRORS * sum(guessing.values()):
            yield Problem("label-copy", column=name)
            continue
        for site, own in errors.items():
            if in_people[site] >= _MIN_ERRORS and own <= SHARE_OF_ERRORS / 2 * guessing[site]:
                yield Problem("label-copy", site, name)


def find_reversed(profiles: Mapping[str, Profile], schema: Schema, label: str) -> Iterator[Problem]:
    """Find the sites whose features go with the label the other way than at the other sites.

    With r a site's correlations and q the others' mean ones, the test takes the mean of r sign(q),
    weighted by q^2. Its standard error is at most 1 / sqrt(people), however the features are related.
    A mean of several features gets up to 0.3 of that off, since a real site's mean is above 0 anyway.
    """
    used = [*map(key_of, schema.used_columns)]
    links = {
        site: {
            (key, value): r if key_of(profile.linked_label) == key_of(schema.labels[-1]) else -r
            for key in used
            for value, r in profile.columns[key].links.items()
        }
        for site, profile in profiles.items()
    }
    features = list({feature for own in links.values() for feature in own})
    if len(schema.labels) != 2 or len(links) < 2 or not features:
        return
    r = np.array([[own.get(feature, np.nan) for feature in features] for own in links.values()])
    people = np.array([max(profile.people, 1) for profile in profiles.values()])
    # One large site that is reversed must not outvote the rest.
    weights = people.clip(max=_FULL_WEIGHT_FROM)[:, None] * ~np.isnan(r)
    r = np.nan_to_num(r)
    evidence = weights.sum(axis=0) - weights
    others = ((weights * r).sum(axis=0) - weights * r) / evidence.clip(min=1)
    emphasis = np.square(others) * (abs(others) * np.sqrt(evidence) > 3) * (weights > 0)
    emphasis /= emphasis.sum(axis=1, keepdims=True).clip(min=1e-12)
    own, usual = ((emphasis * np.sign(others) * each).sum(axis=1) for each in (r, others))
    errors = np.sqrt((2 * np.square(emphasis).sum(axis=1)).clip(0.5, 1) / people)
    is_reversed = (own < -_critical(len(links)) * errors) & (own < -usual / 3)
    for site in np.array(list(links), dtype=object)[is_reversed]:
        facts = {"where": "at the other sites", "label": label}
        yield Problem("reversed-labels", site, facts=facts)


def auc_if_reversed(scores: Floats, is_positive: Marks, people: int, sites: int) -> float | None:
    """Return the AUC if it is clearly below that of a guess, at one of so many sites."""
    negatives, positives = np.sort(scores[~is_positive]), scores[is_positive]
    if not (pairs := len(negatives) * len(positives)):
        return None
    below = (negatives.searchsorted(positives) + negatives.searchsorted(positives, "right")).sum()
    auc = below / 2 / pairs
    error = math.sqrt((len(scores) + 1) / (12 * pairs) * len(scores) / people)
    return float(auc) if auc < min(0.45, 0.5 - _critical(sites) * error) else None


def _critical(sites: int) -> float:
    return NormalDist().inv_cdf(1 - FALSE_STOPS / sites)
