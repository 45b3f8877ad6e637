"""How much a run's metrics owe to its finite test set. More seeds do not remove that."""

from collections.abc import Callable
from functools import partial

import numpy as np

from lipfed_flwr.metrics.crowd import Crowd
from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.fairness import fairness_with
from lipfed_flwr.metrics.intervals import Estimate, Z, ratio, smoothed_spread
from lipfed_flwr.metrics.tally import RESAMPLES, Floats

_DRAWS = 100
_Figures = Callable[[Floats], dict[str, Floats]]


def sampling_variances(evidence: Evidence) -> dict[str, float]:
    """Return each metric's variance over test sets like this one."""
    found = _variances(evidence, partial(fairness_with, evidence), can_resample=False)
    if (crowd := Crowd.of(evidence)) and crowd.has_hidden:
        each = _variances(crowd.together, partial(fairness_with, crowd.together), False)
        found |= {name: variance for name, variance in each.items() if ":" in name}
    for source, figures in _sources(evidence):
        found |= _variances(source, figures)
    if crowd:  # draws around the observed rates would add their noise to the spread
        found["accuracy_spread"] = ((crowd.spread.high - crowd.spread.low) / (2 * Z)) ** 2
    return found


def _sources(evidence: Evidence) -> list[tuple[Evidence, _Figures]]:
    own: list[tuple[Evidence, _Figures]] = [(evidence, evidence.counts.metrics_with)]
    return [*own, (crowd.whole, crowd.figures_with)] if (crowd := Crowd.of(evidence)) else own


def _variances(
    evidence: Evidence, figures: _Figures, can_resample: bool = True
) -> dict[str, float]:
    """Cells are drawn afresh. Clients that share their test rows vary together, which only the
    resamples show, so the larger counts."""
    counts = evidence.counts
    size = np.maximum(evidence.cells.size.reshape(counts.count.shape), 1)
    rate = np.nan_to_num(ratio(counts.correct, counts.count))
    noise = np.random.default_rng(0).standard_normal((_DRAWS, *size.shape))
    error = np.sqrt(smoothed_spread(rate, size) / size)
    drawn = figures((rate + noise * error) * counts.count)
    variances = {name: float(values.var(ddof=1)) for name, values in drawn.items()}
    if evidence.tally.resamples is None or not can_resample:
        return variances
    resampled = _resampled(evidence, figures, seed=0)
    return variances | {n: max(variances[n], float(v.var(ddof=1))) for n, v in resampled.items()}


def paired_variances(ours: Evidence, theirs: Evidence) -> dict[str, float] | None:
    """Return the variance of each difference between two runs, if they can be paired row by row."""
    found = {}
    for own, others in zip(_sources(ours), _sources(theirs), strict=False):
        first, second = own[0].tally.resamples, others[0].tally.resamples
        if first is None or second is None or not np.array_equal(first[:, :, 0], second[:, :, 0]):
            return None
        one, other = _resampled(*own, seed=0), _resampled(*others, seed=1)
        found |= {name: float((one[name] - other[name]).var(ddof=1)) for name in one}
    return found


def size_over_seeds(rates: Floats, sizes: Floats, test_share: float) -> float:
    """Return the sample size at which a subgroup's mean TPR is as uncertain as `Estimate` says."""
    rates, sizes = rates[sizes > 0], sizes[sizes > 0]
    if len(rates) < 2:
        return float(sizes.sum())
    size = sizes.mean()
    spread = smoothed_spread(rates.mean(), size)
    estimate = Estimate.of(rates, spread / size, test_share)
    return float(spread * (Z / (estimate.high - estimate.mean)) ** 2)


def _resampled(evidence: Evidence, figures: _Figures, seed: int) -> dict[str, Floats]:
    """A random half differs from the whole about as much as the whole does from the truth.

    Each cell also moves by about half a row, so that runs that agree on a few rows are not taken
    to agree on all.
    """
    counts = evidence.counts
    assert evidence.tally.resamples is not None
    count, correct = evidence.tally.resamples.transpose(2, 3, 0, 1)
    rate = np.nan_to_num(ratio(counts.correct, counts.count))
    jitter = np.random.default_rng(seed).normal(0, 0.5, (RESAMPLES, *rate.shape))
    moved = 2 * (correct - rate * count) + jitter
    return figures(counts.correct + moved * (counts.count > 0))
