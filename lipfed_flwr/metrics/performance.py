"""The usual figures of a classifier, with intervals, for any part of the data."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lipfed_flwr.core.types import Floats
from lipfed_flwr.metrics.curves import auc, middles
from lipfed_flwr.metrics.evidence import Evidence, Rate
from lipfed_flwr.metrics.intervals import Figure, Z, ratio, wilson_interval
from lipfed_flwr.metrics.risks import FITS, fits, logits

ALL = slice(None)
_OF_RISKS = ["observed_over_expected", "calibration_slope", "calibration_intercept"]
_OF_RISKS += ["brier", "expected_auc", "net_benefit"]


def largest_effect(evidence: Evidence, clients: Any = ALL) -> float:
    if len(effects := evidence.largest_effects[clients]) == 1:
        return float(effects[0])
    return float(_Parts(evidence.for_pooling, clients, ALL).largest_effect[0])


def auc_and_size(evidence: Evidence, clients: Any = ALL, strata: Any = ALL) -> tuple[float, float]:
    """Return the AUC, and the number of rows at which a share would be as uncertain."""
    if evidence.bins is None:
        return np.nan, 0
    tally, layout = evidence.tally, evidence.layout
    is_site = _Parts(evidence, clients, strata).is_site
    if is_site and tally.own is not None and (told := tally.own[clients][0])[1]:
        value, size = told[0] / told[1], told[1]  # from its rows, as merged bins are rough
    else:
        own, rivals = (bins[clients].sum(axis=0)[:, strata].sum(axis=1) for bins in evidence.bins)
        labels = [layout.positive] if layout.is_binary else ALL
        value, size = auc(own[labels], rivals[labels])
    return value, size / largest_effect(evidence, clients)


def area_under_roc(evidence: Evidence, clients: Any = ALL, strata: Any = ALL) -> Figure:
    return Figure.of_share(*auc_and_size(evidence, clients, strata))


def performance(
    evidence: Evidence, clients: Any = ALL, strata: Any = ALL, threshold: float = 0.5
) -> dict[str, Figure]:
    """Return each figure for some clients and strata, pooled, by its name in `sites.csv`.

    Each is a slice or a mask. `threshold` weighs the false alarms in the net benefit.
    """
    pooled = evidence if len(evidence.answered[clients]) == 1 else evidence.for_pooling
    return _Parts(pooled, clients, strata).figures(threshold)[0]


def performance_by_client(evidence: Evidence, threshold: float = 0.5) -> list[dict[str, Figure]]:
    return _Parts(evidence, None, ALL).figures(threshold)


@dataclass(frozen=True)
class _Parts:
    """Some clients pooled as one part or, with None, each client as a part. Arrays are [parts, ...]."""

    evidence: Evidence
    clients: Any
    strata: Any

    def summed(self, array: NDArray[Any]) -> NDArray[Any]:
        return array if self.clients is None else array[self.clients].sum(axis=0, keepdims=True)

    def in_strata(self, array: NDArray[Any]) -> NDArray[Any]:
        """Sum [clients, labels, strata, ...]."""
        return np.asarray(self.summed(array)[:, :, self.strata].sum(axis=2))

    def mean(self, effects: Floats, rows: NDArray[Any]) -> Floats:
        return np.fmax(1, ratio(self.summed(rows * effects), self.summed(rows)))

    @property
    def has_all_strata(self) -> bool:
        return self.strata is ALL or self.evidence.layout.shape[2] == 1

    @property
    def is_site(self) -> bool:
        is_one = self.clients is None or len(self.evidence.whole[self.clients]) == 1
        return is_one and self.has_all_strata

    @cached_property
    def largest_effect(self) -> Floats:
        return self.mean(self.evidence.largest_effects, self.evidence.by_label.count.sum(axis=1))

    def figures(self, threshold: float) -> list[dict[str, Figure]]:
        arrays = self._arrays(threshold)
        parts = np.transpose([*arrays.values()], (2, 0, 1)).tolist()
        return [dict(zip(arrays, map(Figure._make, part), strict=True)) for part in parts]

    def _arrays(self, threshold: float) -> dict[str, Floats]:
        """Return each figure as [value, low and high; parts]."""
        evidence, layout = self.evidence, self.evidence.layout
        cells, is_whole = evidence.cells, evidence.whole[:, None]
        rates = Rate(*map(self.in_strata, vars(cells).values()))
        count, correct = (self.in_strata(x * is_whole) for x in (cells.count, cells.correct))
        effect = self.mean(evidence.client_effects, cells.count[:, :, self.strata].sum(axis=(1, 2)))
        every, right = rates.count.sum(axis=1), rates.correct.sum(axis=1)
        if self.strata is ALL:
            rates = Rate(*map(self.summed, vars(evidence.by_label).values()))
            every, right = self.summed(evidence.counts.sizes), self.summed(evidence.counts.right)
        elif layout.is_binary:
            every, right = count.sum(axis=1), correct.sum(axis=1)
        each = [[k] for k in range(len(every))] if self.clients is None else [self.clients]
        figures = {
            "accuracy": _share(ratio(right, every), every / effect),
            "balanced_accuracy": _balanced(rates, effect, evidence.fewest),
            "auc": _share(*np.transpose([auc_and_size(evidence, k, self.strata) for k in each])),
        }
        if not layout.is_binary:
            return figures

        yes, no, effect = layout.positive, 1 - layout.positive, self.largest_effect
        rows, hits, false_alarms = count.sum(axis=1), correct[:, yes], (count - correct)[:, no]
        flagged = hits + false_alarms
        figures |= {
            "sensitivity": _share(rates.value[:, yes], rates.size[:, yes]),
            "specificity": _share(rates.value[:, no], rates.size[:, no]),
            "ppv": _share(ratio(hits, flagged), flagged / effect),
            "npv": _share(ratio(correct[:, no], rows - flagged), (rows - flagged) / effect),
            "selection_rate": _share(ratio(flagged, rows), rows / effect),
        }
        figures |= dict.fromkeys(_OF_RISKS, np.full((3, len(rows)), np.nan))
        if evidence.whole_bins is None or not layout.scale.gives_probabilities:
            return figures
        figures["net_benefit"] = _net_benefit(hits, false_alarms, rows, threshold, effect)
        return figures | self._of_risks(self.in_strata(evidence.whole_bins))

    def _of_risks(self, bins: NDArray[Any]) -> dict[str, Floats]:
        """A site's figures come from its rows. Those of several, and of strata, come from the bins."""
        tally, effect = self.evidence.tally, self.largest_effect
        assert tally.edges is not None and tally.score_sums is not None
        rows, positives = bins.sum(axis=1), bins[:, self.evidence.layout.positive]
        risks, sums = middles(tally.edges), np.zeros((len(rows), len(FITS), 2))
        if tally.fits is not None and self.has_all_strata:
            sums += self.summed(tally.fits)
        # Added folds may have fitted other rows than are whole in all of them.
        is_exact = sums[:, 0, 1] == rows.sum(axis=1)
        is_withheld = (tally.fits is not None) & (sums[:, 0, 1] == 0)
        for k in np.flatnonzero(~(self.is_site & (is_exact | is_withheld))):
            start = 2 if is_exact[k] else 0  # squared errors add up over sites
            sums[k, start:] = fits(logits(risks), positives[k], rows[k])[start:]
        value = dict(zip(FITS, ratio(sums[..., 0], sums[..., 1]).T, strict=True))
        size = dict(zip(FITS, sums[..., 1].T / effect, strict=True))
        brier, spread = value["brier"], value["brier_squares"] - value["brier"] ** 2
        expected = (self.summed(tally.score_sums * self.evidence.whole))[:, self.strata].sum(axis=1)
        seen = _observed_over_expected(positives, rows, risks, expected, effect)
        return {
            "observed_over_expected": seen,
            "brier": _share(brier, size["brier"] * np.fmax(1, ratio(brier * (1 - brier), spread))),
            "expected_auc": _normal(value["expected_auc"], np.nan),
        } | {name: _normal(value[name], ratio(1, size[name])) for name in FITS[-2:]}


def _share(share: Floats, size: Floats) -> Floats:
    return np.array([share, *wilson_interval(share * size, size)])


def _normal(value: Floats, variance: Any) -> Floats:
    reach = Z * np.sqrt(variance)
    return np.array([value, value - reach, value + reach])


def _net_benefit(
    hits: Floats, false_alarms: Floats, rows: Floats, threshold: float, effect: Floats
) -> Floats:
    """(hits - false alarms t / (1 - t)) / rows. Its variance counts one more of each, so it is never 0."""
    odds = ratio(threshold, 1 - threshold)
    value = ratio(hits - odds * false_alarms, rows)
    squares = ratio(hits + 1 + odds**2 * (false_alarms + 1), rows)
    return _normal(value, ratio(squares - value**2, rows) * effect)


def _observed_over_expected(
    positives: Floats, rows: Floats, s: Floats, expected: Floats, effect: Floats
) -> Floats:
    """R = positive rows / sum of scores. Its interval is Wilson's for the positive share, at the
    size that gives the variance of y - R s, which counts as at least R s (1 - s)."""
    n, seen = rows.sum(axis=1), positives.sum(axis=1)
    r = ratio(seen, expected)
    squares = seen - 2 * r * (positives @ s) + r**2 * (rows @ s**2)
    size = np.fmax(n, ratio(seen * (n - seen), np.maximum(squares, r * (rows @ (s * (1 - s))))))
    return np.asarray(_share(ratio(seen, n), size / effect) * ratio(n, expected))


def _balanced(rates: Rate, effect: Floats, fewest: int) -> Floats:
    """The mean TPR of the labels that occur. The distances to their limits add in quadrature."""
    tpr, size = rates.value, np.minimum(rates.size, rates.count / effect[:, None])
    few = np.minimum(rates.correct, rates.count - rates.correct)
    # Rounding by half a case adds a quarter to a count's variance.
    size = size / (1 + np.nan_to_num(ratio(0.25 * (few <= fewest), rates.correct * (1 - tpr))))
    down, up = (
        np.nansum((end - tpr) ** 2, axis=1) ** 0.5 for end in wilson_interval(tpr * size, size)
    )
    labels = (rates.count > 0).sum(axis=1)
    return ratio(np.nansum(tpr, axis=1) + np.array([0 * up, -down, up]), labels * (labels > 1))
