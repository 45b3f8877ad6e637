"""How much a run's metrics owe to its finite test set. More seeds do not remove that."""

import numpy as np

from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.fairness import fairness_with
from lipfed_flwr.metrics.intervals import Estimate, Z, ratio, smoothed_spread
from lipfed_flwr.metrics.tally import RESAMPLES, Floats

_DRAWS = 100


def sampling_variances(evidence: Evidence) -> dict[str, float]:
    """Return each metric's variance over test sets like this one.

    Cells are drawn afresh. Clients that share their test rows vary together, which only the
    resamples show, so the larger counts.
    """
    counts = evidence.counts
    size = np.maximum(evidence.cells.size.reshape(counts.count.shape), 1)
    rate = np.nan_to_num(ratio(counts.correct, counts.count))
    noise = np.random.default_rng(0).standard_normal((_DRAWS, *size.shape))
    error = np.sqrt(smoothed_spread(rate, size) / size)
    correct = (rate + noise * error) * counts.count
    drawn = counts.metrics_with(correct) | fairness_with(evidence, correct)
    variances = {name: float(values.var(ddof=1)) for name, values in drawn.items()}
    if evidence.tally.resamples is None:
        return variances
    resampled = _resampled(evidence, seed=0)
    return variances | {n: max(variances[n], float(v.var(ddof=1))) for n, v in resampled.items()}


def paired_variances(ours: Evidence, theirs: Evidence) -> dict[str, float] | None:
    """Return the variance of each difference between two runs, if they can be paired row by row."""
    first, second = ours.tally.resamples, theirs.tally.resamples
    if first is None or second is None or not np.array_equal(first[:, :, 0], second[:, :, 0]):
        return None
    one, other = _resampled(ours, seed=0), _resampled(theirs, seed=1)
    return {name: float((one[name] - other[name]).var(ddof=1)) for name in one}


def size_over_seeds(rates: Floats, sizes: Floats, test_share: float) -> float:
    """Return the sample size at which a subgroup's mean TPR is as uncertain as `Estimate` says."""
    rates, sizes = rates[sizes > 0], sizes[sizes > 0]
    if len(rates) < 2:
        return float(sizes.sum())
    size = sizes.mean()
    spread = smoothed_spread(rates.mean(), size)
    estimate = Estimate.of(rates, spread / size, test_share)
    return float(spread * (Z / (estimate.high - estimate.mean)) ** 2)


def _resampled(evidence: Evidence, seed: int) -> dict[str, Floats]:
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
    return counts.metrics_with(counts.correct + moved * (counts.count > 0))
