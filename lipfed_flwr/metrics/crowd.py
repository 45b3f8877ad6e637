"""Many small sites. One site's figures are mostly chance there, so all are judged together."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtri

from lipfed_flwr.core.types import Floats, Marks
from lipfed_flwr.metrics.curves import middles
from lipfed_flwr.metrics.evidence import Evidence, Rate
from lipfed_flwr.metrics.hiding import MANY, is_small, merged, rough, spread_out
from lipfed_flwr.metrics.intervals import UPPER_QUANTILE, Figure, ratio
from lipfed_flwr.metrics.tally import Tally

_SHARES, _DRAWS, _FEWEST_SITES = np.linspace(0, 1, 101) ** 2, 200, 3


def headline(evidence: Evidence) -> dict[str, float]:
    """Return the paper's five metrics, and a crowd's figures if the sites are one."""
    crowd = Crowd.of(evidence)
    return evidence.counts.metrics() | (crowd.figures if crowd else {})


def overall(evidence: Evidence) -> Evidence:
    """Return what the figures over all sites are made of."""
    return evidence if evidence.tally.small is None else Crowd(evidence).together


@dataclass(frozen=True)
class Crowd:
    shown: Evidence

    @classmethod
    def of(cls, evidence: Evidence) -> "Crowd | None":
        """It takes `MANY` sites with an accuracy. Half must be small, unless hidden rows count."""
        if len(evidence.layout.clients) < MANY:
            return None
        are_small = (crowd := cls(evidence)).are_small[evidence.counts.sizes > 0]
        is_one = crowd.has_hidden or (len(are_small) >= MANY and are_small.mean() >= 0.5)
        return crowd if is_one else None

    @property
    def has_hidden(self) -> bool:
        return self.shown.tally.small is not None

    @cached_property
    def are_small(self) -> Marks:
        shown, small = self.shown, self.shown.tally.small
        rows = shown.tally.count.sum(axis=1) + shown.rest[..., 0].sum(axis=1)
        return is_small(rows, shown.layout) | (small is not None and small.any(axis=(1, 2)))

    @cached_property
    def whole(self) -> Evidence:
        """The counts with the hidden ones. Only sums over many sites may be made of these."""
        tally = self.shown.tally
        if tally.small is None:
            return self.shown
        count, correct, _, weight = np.moveaxis(tally.small, -1, 0)
        own = ratio(weight.sum(axis=1), count.sum(axis=1))[:, None, None]
        sums = {name: vars(tally)[name] for name in ("rest", "rounded", "partial")}
        sums["effects"] = np.fmax(self.shown.effects, own)
        sums["lone"] = ~self.shown.has_accuracy & ~self.are_small
        if tally.resamples is not None and tally.small_resamples is not None:
            sums["resamples"] = tally.resamples + tally.small_resamples
        return replace(
            self.shown, received=Tally(tally.count + count, tally.correct + correct, **sums)
        )

    @cached_property
    def together(self) -> Evidence:
        """The small sites as one, after any others. Its intervals allow for sites that differ."""
        tally, layout, few = self.whole.tally, self.shown.layout, self.are_small

        def joined(array: NDArray[Any], last: Any = None) -> NDArray[Any]:
            return np.concatenate([array[~few], [array[few].sum(axis=0) if last is None else last]])

        count, correct = joined(tally.count), joined(tally.correct)
        m, c = Tally(tally.count[few], tally.correct[few]).at_each_level(len(layout.labels))
        by_site = np.stack([m > 0, m * m, m * c, c * c], axis=-1).sum(axis=0)[None]
        effects = rough(Tally(count[-1:], correct[-1:], by_site).design_effects()[0, :, [0, 0]].T)
        effects += self.shown.copies - 1
        is_empty = count[-1].reshape(layout.shape[1:]) == 0
        sums: dict[str, Any] = {
            "effects": joined(self.whole.effects, effects),
            "rest": joined(self.whole.rest),
            "partial": joined(~self.shown.whole, is_empty.any(axis=0) & (self.shown.fewest > 0)),
            "rounded": 0 * count,
        }
        own = self.shown.tally
        if own.small_bins is not None and own.bins is not None and own.edges is not None:
            bins = joined(own.bins)
            rows, heads = own.small_bins.sum(axis=0).swapaxes(0, 1)
            bins[-1, :, 0] += spread_out(*merged(rows, heads, self.shown.fewest))
            by_stratum = bins.sum(axis=2).reshape(len(bins), *layout.shape[1:], -1).sum(axis=1)
            sums |= {"edges": own.edges, "bins": bins}
            sums["score_sums"] = by_stratum @ middles(own.edges)
        layout = replace(layout, clients=[""] * len(count))
        return Evidence(
            layout, Tally(count, correct, **sums), self.shown.min_size, self.shown.fewest
        )

    @cached_property
    def groups(self) -> Rate:
        """[labels, strata], pooled over the sites."""
        return self.together.cells.sum(axis=0)

    @cached_property
    def sizes(self) -> Floats:
        """For each site with an accuracy, the independent rows that it is worth.

        Rounding by half a case adds a quarter to a count's variance.
        """
        whole, counts = self.whole, self.whole.counts
        rate, is_rounded = counts.right.sum() / counts.sizes.sum(), whole.tally.rounded
        rounding = 0 if is_rounded is None else is_rounded.sum(axis=1) / 4
        weight = counts.sizes * whole.client_effects + rounding / max(rate * (1 - rate), 0.05)
        return np.fmax(1, ratio(counts.sizes**2, weight)[counts.sizes > 0])

    def figures_with(self, correct: NDArray[Any]) -> dict[str, Floats]:
        """Return the figures for each of several draws of `whole`'s correct rows."""
        accuracies, rows = self._accuracies(correct), self.whole.tally.count.sum(axis=0)
        groups = ratio(correct.sum(axis=1), rows * (rows >= self.shown.min_size))
        return {
            "accuracy": accuracies.mean(axis=1),
            "accuracy_spread": self._spread(accuracies, len(self.sizes) - 1),
            "worst_tenth_accuracy": np.sort(accuracies)[:, : self._tenth].mean(axis=1),
            "worst_group_tpr": np.fmin.reduce(groups, axis=1),
        }

    @cached_property
    def figures(self) -> dict[str, float]:
        each = self.figures_with(self.whole.tally.correct[None])
        found = {name: self._told(values[0]) for name, values in each.items()}
        if self.has_hidden and self._tenth < 10:
            found["worst_tenth_accuracy"] = round(found["worst_tenth_accuracy"], 2)
        return found

    @cached_property
    def _tenth(self) -> int:
        """A tenth of the sites, or as many more as keep it from telling of a few hidden people."""
        tenth, small = math.ceil(len(self.sizes) / 10), self.shown.tally.small
        if small is None:
            return tenth
        order = self._accuracies(self.whole.tally.correct[None])[0].argsort(kind="stable")
        rows, *_, weight = small[self.whole.counts.sizes > 0][order].sum(axis=1).T
        people, sites = (rows**2 / np.maximum(weight, 1)).cumsum(), (rows > 0).cumsum()
        is_safe = (sites == 0) | ((sites >= _FEWEST_SITES) & (people >= self.shown.fewest))
        return tenth + int(is_safe[tenth - 1 :].argmax())

    @cached_property
    def spread(self) -> Figure:
        """The standard deviation of the sites' true accuracies, with its 95% interval."""
        accuracies, freedom = self._accuracies(self.whole.tally.correct[None]), len(self.sizes) - 1
        targets = freedom, *chdtri(freedom, [1 - UPPER_QUANTILE, UPPER_QUANTILE])
        return Figure(*(self._told(self._spread(accuracies, target)[0]) for target in targets))

    @cached_property
    def worst_tenth_by_chance(self) -> float:
        """What the worst tenth would be on average if all sites had the same true accuracy."""
        sizes = np.rint(self.sizes).astype(int)
        shape, rate = (_DRAWS, len(sizes)), self.figures["accuracy"]
        drawn = np.random.default_rng(0).binomial(sizes, rate, shape)
        return self._told(np.sort(drawn / sizes)[:, : self._tenth].mean())

    def summary(self) -> dict[str, Any]:
        rates = zip(self.groups.value.ravel(), self.groups.size.ravel(), strict=True)
        groups = dict(zip(self.shown.layout.groups, rates, strict=True))
        return self.figures | {
            "accuracy_spread_interval": list(self.spread[1:]),
            "worst_tenth_by_chance": self.worst_tenth_by_chance,
            "pooled_groups": {g: Figure.of_share(*each)._asdict() for g, each in groups.items()},
        }

    def _told(self, value: float) -> float:
        """All the digits of a mean of fractions would give its terms away."""
        return round(float(value), 3) if self.has_hidden else float(value)

    def _accuracies(self, correct: NDArray[Any]) -> Floats:
        counts = self.whole.counts
        return counts.accuracies_with(correct)[:, counts.sizes > 0]

    def _spread(self, y: Floats, target: float) -> Floats:
        """Solve Q(r) = target, and return sqrt(r p (1 - p)), for a mean p and sites of m rows:

            Q(r) = sum m (y - p)^2 / (p (1 - p) (1 + (m - 1) r))

        At the true r, Q is chi-squared. This is Paule and Mandel's estimate, and the Q-profile.
        """
        weights = self.sizes[:, None] / (1 + np.outer(self.sizes - 1, _SHARES))
        p = y @ weights / weights.sum(axis=0)
        q = np.nan_to_num(ratio(y**2 @ weights - p**2 * weights.sum(axis=0), p * (1 - p)))
        shares = np.array([np.interp(-target, -each, _SHARES) for each in q])
        return np.asarray(np.sqrt(np.maximum(shares * p[:, 0] * (1 - p[:, 0]), 0)))
