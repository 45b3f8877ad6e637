"""Who is served worse by more than chance, with one error rate for all the comparisons."""

import math
from dataclasses import dataclass

import numpy as np

from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.gaps import Gaps
from lipfed_flwr.metrics.intervals import SIGNIFICANCE, Figure, holm

_Subject = tuple[int, int | None, int | None, tuple[str, str] | None, bool]


@dataclass(frozen=True)
class Comparison:
    """One label's TPR at a client against the other clients, or else in one category of a
    `group-by` column against its other categories at the same clients."""

    label: int
    client: int | None
    stratum: int | None
    """None for all of the client's strata together."""
    category: tuple[str, str] | None
    is_like_for_like: bool
    """If not, most of the client's rows are in strata that the others lack, so strata are ignored."""
    rate: float
    other_rate: float
    """Both are weighted so that they have the same mix of strata, or of clients."""
    gap: Figure
    p_value: float
    """Adjusted by Holm's method."""


@dataclass(frozen=True)
class Findings:
    """The lists have the largest gap first."""

    at_clients: list[Comparison]
    in_categories: list[Comparison]
    too_small_to_matter: int
    """How many gaps were more than chance, but under `min_gap`."""
    comparisons: int
    largest_open: dict[str, Comparison]
    """For "clients" and "categories": what is no finding, but could have the largest gap."""
    detectable: float
    """The gap that would probably have been found in the median subgroup of every label."""
    not_judged: list[tuple[int, ...]]
    """Each client and label that has too few rows for any comparison with other clients."""
    unmatched: list[int]
    """The clients that could not be compared like for like."""


def find(
    evidence: Evidence, min_gap: float, overall: Evidence | None = None, level: float = SIGNIFICANCE
) -> Findings:
    """Test every subgroup, every label at every client, and every `group-by` category.

    If all are served alike, the chance of any finding is at most `level`. Categories are
    compared in `overall`, if that is given.
    """
    cells, elsewhere = evidence.cells, evidence.elsewhere
    least = max(evidence.min_size, 1)
    subgroups = Gaps.between(cells[..., None], elsewhere[..., None])
    is_tested = evidence.judged & (elsewhere.count >= least)
    tests: list[tuple[Gaps, tuple[int, ...], _Subject]]
    tests = [(subgroups, i, (i[1], i[0], i[2], None, True)) for i in _places(is_tested)]

    if evidence.layout.shape[2] > 1:
        # A gap in all of a client's strata can be plain though each alone is too small to show it.
        rows = (cells.count * (elsewhere.count > 0)).sum(axis=2)
        has_rows = (rows >= least) & (elsewhere.count.sum(axis=2) >= least)
        whole = Gaps.between(evidence.cells_within_labels, elsewhere)
        own, others = evidence.by_label, evidence.labels_elsewhere
        unmatched = (cells.count * (elsewhere.count < np.minimum(least, cells.count / 2))).sum(
            axis=2
        )
        unmatched = unmatched + evidence.rest[:, :-1, 0]
        is_apart = (2 * unmatched >= own.count) | ~has_rows
        is_apart &= (own.count >= least) & (others.count >= least)
        tests += [(whole, i, (i[1], i[0], None, None, True)) for i in _places(has_rows & ~is_apart)]
        crude = Gaps.between(own[..., None], others[..., None])
        tests += [(crude, i, (i[1], i[0], None, None, False)) for i in _places(is_apart)]
    every = (overall or evidence).for_pooling.cells
    for category, strata in evidence.layout.categories().items():
        ours, theirs = (every[:, :, mask].sum(axis=2).transposed() for mask in (strata, ~strata))
        both = (ours.count > 0) & (theirs.count > 0)
        has_rows = np.minimum((ours.count * both).sum(1), (theirs.count * both).sum(1)) >= least
        gaps = Gaps.between(ours, theirs)
        tests += [(gaps, i, (i[0], None, None, category, True)) for i in _places(has_rows)]

    adjusted = holm([gaps.p_value[i] for gaps, i, _ in tests])
    compared = [
        Comparison(*what, float(gaps.ours[i]), float(gaps.theirs[i]), gaps.figure(i), float(p))
        for (gaps, i, what), p in zip(tests, adjusted, strict=True)
    ]
    compared.sort(key=lambda c: -c.gap.value)
    clear = [c for c in compared if c.p_value < level]
    found = [c for c in clear if c.gap.value >= min_gap]
    named = {(c.client, c.label) for c in found if c.stratum is not None}
    at_clients = [
        c
        for c in found
        if c.category is None and (c.stratum is not None or (c.client, c.label) not in named)
    ]
    rest = [c for c in compared if c.p_value >= level or c.gap.value < min_gap]
    rest.sort(key=lambda c: c.gap.high)
    detectable = subgroups.detectable(level / max(len(tests), 1))
    by_label = (detectable[:, y][is_tested[:, y]] for y in range(len(evidence.layout.labels)))
    typical = [float(np.median(gaps)) for gaps in by_label if gaps.size]
    tested = {(c.client, c.label) for c in compared}
    occurs = (evidence.hidden | (cells.count > 0)).any(axis=(0, 2))
    return Findings(
        at_clients,
        [c for c in found if c.category],
        len(clear) - len(found),
        len(tests),
        {"categories" if c.category else "clients": c for c in rest},
        max(*typical, min_gap) if typical else math.nan,
        [cell for cell in _places(np.outer(evidence.answered, occurs)) if cell not in tested],
        sorted({c.client or 0 for c in compared if not c.is_like_for_like}),
    )


def _places(mask: np.ndarray) -> list[tuple[int, ...]]:
    return list(map(tuple, np.argwhere(mask).tolist()))
