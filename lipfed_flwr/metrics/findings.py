"""Who is served worse by more than chance, with one error rate for all the comparisons."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import gammaincc, ndtri

from lipfed_flwr.core.types import Floats
from lipfed_flwr.metrics.evidence import Evidence, Rate
from lipfed_flwr.metrics.intervals import SIGNIFICANCE, Figure, holm, ratio, wilson_interval
from lipfed_flwr.metrics.layout import Layout

POWER = 0.8
_Subject = tuple[int, int | None, int | None, tuple[str, str] | None, bool]


@dataclass(frozen=True)
class Gaps:
    """Comparisons of our rate with their rate, as arrays. NaN where there is nothing to compare."""

    ours: Floats
    theirs: Floats
    our_size: Floats
    their_size: Floats
    p_value: Floats
    """One-sided, against equal rates in every stratum."""

    @classmethod
    def between(cls, ours: Rate, theirs: Rate) -> "Gaps":
        """Compare within the strata of the last axis, and combine them as Mantel and Haenszel do.

        A stratum weighs n1 n0 / (n1 + n0). Under equal rates, our errors in it are hypergeometric.
        Their sum's tail is that of the gamma distribution with its first three moments, after half
        an error is taken off. The usual normal tail is far too thin where errors are rare.
        """
        both = (ours.count > 0) & (theirs.count > 0)
        n1, n0 = ours.size * both, theirs.size * both
        p1, p0 = np.nan_to_num(ours.value), np.nan_to_num(theirs.value)
        n = np.maximum(n1 + n0, 2)
        weight, p = n1 * n0 / n, (n1 * p1 + n0 * p0) / n
        total = weight.sum(axis=-1)

        variances = weight * p * (1 - p) * n / (n - 1)
        thirds = variances * (2 * p - 1) * (n0 - n1) / np.maximum(n - 2, 1)
        variance = variances.sum(axis=-1)
        z = ratio((weight * (p0 - p1)).sum(axis=-1) - 0.5, np.sqrt(variance))
        shape = 4 / np.fmax(ratio(thirds.sum(axis=-1), variance**1.5), 0.01) ** 2
        tail = np.nan_to_num(gammaincc(shape, np.maximum(shape + z * np.sqrt(shape), 0)), nan=1)

        def size(sizes: Floats) -> Floats:
            return ratio(total**2, np.nansum(ratio(weight**2, sizes), axis=-1))

        rates = (ratio((weight * rate).sum(axis=-1), total).clip(0, 1) for rate in (p1, p0))
        return cls(next(rates), next(rates), size(n1), size(n0), np.where(total > 0, tail, np.nan))

    def figure(self, index: tuple[int, ...]) -> Figure:
        return Figure(*(float(part[index]) for part in self._gap_with_interval))

    @cached_property
    def _gap_with_interval(self) -> tuple[Floats, Floats, Floats]:
        """The interval is Newcombe's."""
        gap = (self.theirs - self.ours).round(12)  # so that 85% - 83% is no less than 0.02
        our_low, our_high = wilson_interval(self.ours * self.our_size, self.our_size)
        their_low, their_high = wilson_interval(self.theirs * self.their_size, self.their_size)
        return (
            gap,
            gap - np.hypot(self.theirs - their_low, our_high - self.ours),
            gap + np.hypot(their_high - self.theirs, self.ours - our_low),
        )

    def detectable(self, level: float) -> Floats:
        """Return the gap that a test at this level finds with `POWER`, by the arcsine formula."""
        spread = 1 / self.our_size + 1 / self.their_size
        reach = (ndtri(POWER) - ndtri(level)) * np.sqrt(spread) / 2
        found = np.sin(np.maximum(np.arcsin(np.sqrt(self.theirs)) - reach, 0)) ** 2
        return np.asarray(np.minimum(self.theirs - found + spread / 2, self.theirs))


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

    def group_in(self, layout: Layout) -> str:
        """Return the name of its group or, if it is about a whole label, of that."""
        if self.stratum is None:
            return layout.labels[self.label]
        return layout.groups[self.label * layout.shape[2] + self.stratum]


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
        is_rare_elsewhere = elsewhere.count < np.minimum(least, cells.count / 2)
        unmatched = (cells.count * is_rare_elsewhere).sum(axis=2) + evidence.rest[:, :-1, 0]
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
    # A whole label is no news where one of its subgroups is a finding.
    named = {(c.client, c.label) for c in found if c.stratum is not None}
    at_clients = [c for c in found if c.category is None]
    at_clients = [
        c for c in at_clients if c.stratum is not None or (c.client, c.label) not in named
    ]
    rest = [c for c in compared if c.p_value >= level or c.gap.value < min_gap]
    rest.sort(key=lambda c: c.gap.high)
    detectable = subgroups.detectable(level / max(len(tests), 1))
    by_label = (detectable[:, y][is_tested[:, y]] for y in range(len(evidence.layout.labels)))
    typical = [float(np.median(gaps)) for gaps in by_label if gaps.size]
    tested = {(c.client, c.label) for c in compared}
    expected = np.outer(evidence.answered, evidence.labels_that_occur)
    return Findings(
        at_clients,
        [c for c in found if c.category],
        len(clear) - len(found),
        len(tests),
        {"categories" if c.category else "clients": c for c in rest},
        max(*typical, min_gap) if typical else math.nan,
        [cell for cell in _places(expected) if cell not in tested],
        sorted({c.client or 0 for c in compared if not c.is_like_for_like}),
    )


def _places(mask: np.ndarray) -> list[tuple[int, ...]]:
    return list(map(tuple, np.argwhere(mask).tolist()))
