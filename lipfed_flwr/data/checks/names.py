"""Names that may be another name in other words, or may mean nothing."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from lipfed_flwr.core.errors import listing
from lipfed_flwr.core.problems import Problem
from lipfed_flwr.data.names import GAP_WORDS, MISSING_WORDS, NO_VALUE_MARKS, key_of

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
