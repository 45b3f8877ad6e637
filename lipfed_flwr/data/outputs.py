"""What a model's outputs mean: which label a column or a prediction names, and the scores' scale."""

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.problems import Problem
from lipfed_flwr.core.types import Floats, Indices
from lipfed_flwr.data.names import Names, key_of, positions, tally, vocabulary

Span = tuple[float, float]
_NO = ("0", "-1", "false", "no", "n", "negative", "neg", "absent")
_YES = ("1", "true", "yes", "y", "positive", "pos", "present")
_MIN_ROWS = 20


def is_no_and_yes(labels: Sequence[str]) -> bool:
    return len(labels) == 2 and key_of(labels[0]) in _NO and key_of(labels[1]) in _YES


def label_places(names: Names, labels: list[str]) -> Indices:
    """Return each name's place among the labels, or -1. Of no and yes, True and 1 are yes too."""
    places = positions(names, labels)
    if is_no_and_yes(labels) and (places < 0).any():
        other = positions(names, [*_NO, *_YES])
        # In a model that says -1, 0 and 1, the first two are not the same.
        if len(np.unique(other[other < len(_NO)])) <= 1:
            return np.where(other < 0, -1, other >= len(_NO))
    return places


def known_predictions(
    predictions: Names, true: Indices, sites: Names, labels: list[str]
) -> Indices:
    """Among many labels a model may name one that no row has, which is an error like any other.

    It is another spelling if a common label is never predicted at that site.
    """
    places = label_places(predictions, labels)
    members = pd.Series(places).groupby(sites).indices if (places < 0).any() else {}
    for site, rows in members.items():
        own = places[rows]
        doubts = min((own < 0).sum(), np.isin(true[rows], own, invert=True).sum())
        if (own < 0).any() and (len(labels) == 2 or doubts > max(2, 0.05 * len(own))):
            unknown = listing(vocabulary([tally(predictions[rows][own < 0])]), 4)
            advice = "Spell them alike. For probabilities, set score instead."
            raise InputError(
                f"At site {site}, the predictions include {unknown}, but the labels are "
                f"{listing(labels)}. {advice}"
            ).sent_as(f"some of its predictions are none of the labels. {advice}")
    return places


def classes_named(columns: Sequence[str], labels: list[str]) -> list[str]:
    """Return the class of each column, as in p0,p1 or cat_prob,dog_prob. Some may have no row."""
    keys, known = [*map(key_of, columns)], {key_of(label): label for label in labels}
    for names in (
        known,
        *([dict(zip("01", labels, strict=True))] if is_no_and_yes(labels) else []),
    ):
        for key in keys:
            for match in re.finditer(re.escape(next(iter(names))), key):
                pattern = f"{re.escape(key[: match.start()])}(.+){re.escape(key[match.end() :])}"
                inner = [found[1] for each in keys if (found := re.fullmatch(pattern, each))]
                if len(inner) == len(keys) and names.keys() <= set(inner):
                    return [names.get(name, name) for name in inner]
    longest_first = sorted(known, key=len, reverse=True)
    ends = [
        next(
            (known[k] for k in longest_first if re.search(rf"(?<![^\W_]){re.escape(k)}\W?$", key)),
            "",
        )
        for key in keys
    ]
    if sorted(ends) != sorted(labels):
        raise InputError(
            f"There are {len(labels)} labels: {listing(labels)}. So score needs a column for each, "
            f"whose name ends in that label, as in p_{labels[0]}. Or set prediction in its place. If "
            "there should be two labels, correct the others."
        )
    return ends


def span_of(scores: Floats) -> Span:
    """Return bounds on the scores. They are 0 or powers of two, so that they quote no row."""
    low, high = (2.0 ** np.ceil(np.log2(x)) if x > 0 else 0 for x in (-scores.min(), scores.max()))
    return 0.0 - float(low), float(high)


def other_scales(
    spans: Mapping[str, Span], rows: Mapping[str, int], scale: str, column: str
) -> Iterator[Problem]:
    """Find the sites whose scores do not fit `score-scale`, or span far more or less than most."""
    sizes = {s: max(-low, high) for s, (low, high) in spans.items() if rows[s] >= _MIN_ROWS}
    ordered, factor = sorted(sizes, key=sizes.__getitem__), 8 if scale == "points" else 32
    for site, size in sizes.items():
        usual, (low, high) = ordered[len(ordered) // 2], spans[site]
        facts = {"own": f"within {low:g} to {high:g}", "where": "score-scale says", "other": scale}
        if (scale == "percent" and max(sizes.values()) <= 1) or (
            scale == "logit" and low == 0 and not 1 < high < 64
        ):
            yield Problem("other-scale", site, column, facts)
        elif scale != "logit" and max(size, sizes[usual]) >= factor * min(size, sizes[usual]) > 0:
            other = "within {:g} to {:g}".format(*spans[usual])
            facts |= {"where": f"at site {usual}", "other": other}
            yield Problem("other-scale", site, column, facts)
