"""All the checks on the sites' surveys, which a server can make without a row."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

from lipfed_flwr.core.errors import listing
from lipfed_flwr.core.problems import Problem
from lipfed_flwr.core.schema import Schema
from lipfed_flwr.data.checks import labels
from lipfed_flwr.data.checks.columns import compare_sites, of_names, of_profile
from lipfed_flwr.data.grouping import Attribute
from lipfed_flwr.data.names import GAP_WORDS, MISSING_NAME, NO_VALUE_WORDS, RARE_NAME, key_of
from lipfed_flwr.data.survey import ColumnProfile, Survey

_YES_OR_NO = ({"yes", "y", "true", "t", "1"}, {"no", "n", "false", "f", "0"})


def check_names(
    surveys: Sequence[Survey], label: str, attributes: Sequence[Attribute], are_real: bool = True
) -> list[Problem]:
    """Check the names that define the subgroups. Runs and audits both have these."""
    found = [p for survey in surveys for p in survey.problems if not _is_a_grade(p, surveys)]
    everyone = sum((survey.labels for survey in surveys), Counter[str]())
    if measured := [*labels.check_is_no_measurement(label, everyone)]:
        return found + measured
    found += _check_spellings("labels", list(everyone))
    named = [attribute.name for attribute in attributes if not attribute.cuts]
    for name in named:
        values = {value for survey in surveys for value in survey.attributes[name]}
        values -= {MISSING_NAME, RARE_NAME}
        found += _check_spellings(f"values of '{name}'", sorted(values))
    if not are_real:
        return found
    found += _check_missing_words("sites", [survey.site for survey in surveys])
    found += (of_labels := [*labels.check_labels(surveys)])
    columns = {s.site: {name: of_names(s.attributes[name]) for name in named} for s in surveys}
    if len(everyone) <= 4 and all(problem.code != "other-labels" for problem in of_labels):
        for survey in surveys:
            columns[survey.site][label] = own = of_names(+survey.labels, missing="")
            own.has_rare |= survey.has_rare_labels
    return [*found, *compare_sites(columns)]


def _check_spellings(what: str, names: Sequence[str]) -> Iterator[Problem]:
    keys = {key_of(name): name for name in names}
    words = sorted(key for key in keys if key.isalpha() and key.strip("ivx"))  # I and II differ
    alike = [[keys[a], keys[b]] for a, b in pairwise(words) if b.startswith(a) and len(a) <= 3]
    if set(keys) <= _YES_OR_NO[0] | _YES_OR_NO[1]:
        alike = [[keys[key] for key in keys if key in side] for side in _YES_OR_NO]
    if pairs := [" and ".join(same) for same in alike if len(same) > 1]:
        yield Problem("similar-names", facts={"what": what, "names": listing(pairs)})
    yield from _check_missing_words(what, names)


def _check_missing_words(what: str, names: Sequence[str]) -> Iterator[Problem]:
    if gaps := [n for n in names if key_of(n) in NO_VALUE_WORDS | GAP_WORDS]:
        yield Problem("missing-word", facts={"what": what, "names": listing(gaps)})


def _is_a_grade(problem: Problem, surveys: Sequence[Survey]) -> bool:
    """One site may have 1, 2 and 9 of a scale that others have more of."""
    if problem.code != "missing-code" or problem.facts.get("value") != "9":
        return False
    columns = (s.profile.columns.get(key_of(problem.column or "")) for s in surveys if s.profile)
    return any(column and (column.distinct > 4 or _hides_more_grades(column)) for column in columns)


def _hides_more_grades(column: ColumnProfile) -> bool:
    """A small site names few values. Only of five or more does its spread include the rare ones."""
    is_wide = column.squared_deviations > column.numbers
    return column.has_rare and is_wide and "9" not in column.categories


def check_features(
    surveys: Sequence[Survey], schema: Schema, label: str, are_real: bool
) -> Iterator[Problem]:
    yield from labels.find_copies(surveys, schema)
    if not are_real:
        return
    # A code for a missing value also moves its column.
    coded = {
        key_of(p.column or "") for s in surveys for p in s.problems if p.code == "missing-code"
    }
    profiles = {survey.site: survey.profile for survey in surveys if survey.profile}
    rules = {name: schema.columns[name] for name in schema.used_columns}
    summaries = {
        site: {name: of_profile(p.columns[key_of(name)], p.rows, rules[name]) for name in rules}
        for site, p in profiles.items()
    }
    for problem in compare_sites(summaries):
        if not problem.column or key_of(problem.column) not in coded:
            yield problem
    yield from labels.find_reversed(profiles, schema, label)
