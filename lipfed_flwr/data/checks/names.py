"""Names that may be another name in other words, or may mean nothing."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise

from lipfed_flwr.core.errors import listing
from lipfed_flwr.core.problems import Problem
from lipfed_flwr.data.names import GAP_WORDS, MISSING_WORDS, NO_VALUE_MARKS, key_of
from lipfed_flwr.data.survey import Survey

_MAX_SITES_COMPARED = 200
_YES_OR_NO = ({"yes", "y", "true", "t", "1"}, {"no", "n", "false", "f", "0"})


def check_spellings(what: str, names: Sequence[str]) -> Iterator[Problem]:
    keys = {key_of(name): name for name in names}
    words = sorted(key for key in keys if key.isalpha() and key.strip("ivx"))  # I and II differ
    alike = [[keys[a], keys[b]] for a, b in pairwise(words) if b.startswith(a) and len(a) <= 3]
    if set(keys) <= _YES_OR_NO[0] | _YES_OR_NO[1]:
        alike = [[keys[key] for key in keys if key in side] for side in _YES_OR_NO]
    if pairs := [" and ".join(same) for same in alike if len(same) > 1]:
        yield Problem("similar-names", facts={"what": what, "names": listing(pairs)})
    yield from check_missing_words(what, names)


def check_missing_words(what: str, names: Sequence[str]) -> Iterator[Problem]:
    if gaps := [n for n in names if key_of(n) in MISSING_WORDS | NO_VALUE_MARKS | GAP_WORDS]:
        yield Problem("missing-word", facts={"what": what, "names": listing(gaps)})


def check_labels(surveys: Sequence[Survey]) -> Iterator[Problem]:
    """Find sites with one class, and labels that may be another site's in other words."""
    keys = _label_keys(surveys)
    if single := [site for site, labels in keys.items() if len(labels) == 1]:
        yield Problem("one-label", facts={"sites": listing(single)})
    sites_with = Counter(label for labels in keys.values() for label in labels)
    if len(keys) > 1 and (lone := sorted(label for label, n in sites_with.items() if n == 1)):
        yield Problem("lone-label", facts={"labels": listing(lone)})
    if clash := label_clash(surveys):
        yield clash


def label_clash(surveys: Sequence[Survey]) -> Problem | None:
    """Find two sites that have several labels each and none in common."""
    kinds = {labels: site for site, labels in _label_keys(surveys).items() if len(labels) > 1}
    for pair in combinations(list(kinds)[:_MAX_SITES_COMPARED], 2):
        if not pair[0] & pair[1]:
            first, second = (f"{kinds[labels]} ({listing(sorted(labels))})" for labels in pair)
            return Problem("other-labels", facts={"first": first, "second": second})
    return None


def _label_keys(surveys: Sequence[Survey]) -> dict[str, frozenset[str]]:
    return {survey.site: frozenset(map(key_of, survey.labels)) for survey in surveys}
