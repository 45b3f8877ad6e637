"""Names of sites, labels and categories, which people spell in many ways."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Names = NDArray[np.object_]
INVISIBLE = "[\x00-\x08\x0e-\x1f\x7f\u00ad\u200b\u200e\u200f\u2060\ufeff]"
MISSING_NAME = "missing"
RARE_NAME = "(rare)"
"""Stands for all the values of a `group-by` column that no site may name."""
MISSING_WORDS = {"", "?", "na", "n/a", "nan", "null", "#n/a", "<na>", "nat", r"\n"}
NO_VALUE_WORDS = MISSING_WORDS | {".", "#value!", "#div/0!", "#ref!", "#num!", "#null!"}
"""With what SAS, Stata and spreadsheets write where they have no value."""
GAP_WORDS = {"none", "nil", "missing", "unknown", "n.a.", "-", "--", "\u2013", "\u2014"}
"""These can be names, so they count as missing only among numbers and dates."""


def tidy(text: str) -> str:
    """Return a name without stray spaces, invisible characters or variant encodings of accents."""
    if text.isascii() and text.isprintable():  # as nearly all are
        return " ".join(text.split())
    text = text.encode(errors="replace").decode()  # a file name need not be valid UTF-8
    return unicodedata.normalize("NFC", " ".join(re.sub(INVISIBLE, "", text).split()))


@lru_cache(maxsize=2**16)
def key_of(name: str) -> str:
    """Return what identifies a name, whatever its case, spacing and width of letters."""
    return unicodedata.normalize("NFKC", tidy(name)).casefold()


def natural_order(name: str) -> tuple[float, list[str], str]:
    """A sort key under which 2 comes before 10, and site2 before site10."""
    key = key_of(name)
    value = float(key) if re.fullmatch(r"-?\d+(\.\d+)?", key) else np.inf
    return value, [p.zfill(20) if p.isdigit() else p for p in re.split(r"(\d+)", key)], key


def vocabulary(tallies: Iterable[Counter[str]], most: int | None = None) -> list[str]:
    """Merge names that differ only in case, each in its commonest spelling, in natural order."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for tally in tallies:
        for name, count in tally.items():
            spellings[key_of(name)][name] += count
    commonest = sorted(spellings, key=lambda key: (-spellings[key].total(), key))[:most]
    names = (max(sorted(spellings[key]), key=spellings[key].__getitem__) for key in commonest)
    return sorted(names, key=natural_order)


def by_key(tallies: Iterable[Mapping[str, Any]]) -> Counter[str]:
    """Add up the counts of names, whatever their spelling."""
    totals: Counter[str] = Counter()
    for tally in tallies:
        for name, count in tally.items():
            totals[key_of(name)] += count
    return totals


def positions(names: Names, vocabulary: list[str]) -> NDArray[np.int64]:
    """Return each name's place in the vocabulary, or else that of `RARE_NAME`, or -1."""
    places = {key_of(name): index for index, name in enumerate(vocabulary)}
    cells, other = names.tolist(), places.get(RARE_NAME, -1)
    found = {name: places.get(key_of(name), other) for name in set(cells)}
    return np.fromiter(map(found.__getitem__, cells), np.int64, len(cells))


def respelled(names: Iterable[str], spellings: Mapping[str, str]) -> list[str]:
    """Replace each name that is a key of `spellings`, in any case, by what it stands for."""
    meant = {key_of(typed): name for typed, name in spellings.items()}
    return [meant.get(key_of(name), name) for name in names]


def tally(names: Names) -> Counter[str]:
    return Counter(names.tolist())


def numbered(names: Names) -> NDArray[np.int64]:
    """Number the names in their natural order."""
    return positions(names, vocabulary([tally(names)]))
