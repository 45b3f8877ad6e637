"""How much a run's metrics owe to its finite test set. More seeds do not remove that."""

from collections.abc import Callable
from functools import partial

import numpy as np

from lipfed_flwr.core.types import Floats
from lipfed_flwr.metrics.crowd import Crowd
from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.fairness import fairness_with
from lipfed_flwr.metrics.intervals import Estimate, Z, ratio, smoothed_spread
from lipfed_flwr.metrics.tally import RESAMPLES

_DRAWS = 100
_Figures = Callable[[Floats], dict[str, Floats]]


def sampling_variances(evidence: Evidence) -> dict[str, float]:
    """Return each metric's variance over test sets like this one."""
    found = _drawn(evidence, partial(fairness_with, evidence))
    if (crowd := Crowd.of(evidence)) and crowd.has_hidden:
        each = _drawn(crowd.together, partial(fairness_with, crowd.together))
        found |= {name: variance for name, variance in each.items() if ":" in name}
    for source in _sources(evidence):
        found |= _drawn(*source[:2])
        # Clients that share their test rows vary together, which only the resamples show.
        if source[0].tally.resamples is not None:
            halves = _resampled(*source, seed=0)
            found |= {n: max(found[n], float(v.var(ddof=1))) for n, v in halves.items()}
    if evidence.tally.resamples is None:
        found["accuracy"] *= evidence.copies
    if crowd:  # draws around the observed rates would add their noise to the spread
        reach = max(abs(end - crowd.spread.value) for end in crowd.spread)
        found["accuracy_spread"] = (reach / Z) ** 2
    return found


def _sources(evidence: Evidence) -> list[tuple[Evidence, _Figures, bool]]:
    """Return the counts behind each set of figures, and whether those pool the sites."""
    own, crowd = (evidence, evidence.counts.metrics_with, False), Crowd.of(evidence)
    return [own, (crowd.whole, crowd.figures_with, True)] if crowd else [own]


def _drawn(evidence: Evidence, figures: _Figures) -> dict[str, float]:
    """Return the variances if every cell is drawn afresh."""
    counts = evidence.counts
    size = np.maximum(evidence.cells.size.reshape(counts.count.shape), 1)
    rate = np.nan_to_num(ratio(counts.correct, counts.count))
    noise = np.random.default_rng(0).standard_normal((_DRAWS, *size.shape))
    error = np.sqrt(smoothed_spread(rate, size) / size)
    drawn = figures((rate + noise * error) * counts.count)
    return {name: float(values.var(ddof=1)) for name, values in drawn.items()}


def paired_variances(ours: Evidence, theirs: Evidence) -> dict[str, float]:
    """Return the variance of each difference between two runs, if they can be paired row by row."""
    found: dict[str, float] = {}
    for own, others in zip(_sources(ours), _sources(theirs), strict=False):
        first, second = own[0].tally.resamples, others[0].tally.resamples
        if first is None or second is None or not np.array_equal(first[:, :, 0], second[:, :, 0]):
            return {}
        one, other = _resampled(*own, seed=0), _resampled(*others, seed=1)
        found |= {name: float((one[name] - other[name]).var(ddof=1)) for name in one}
    return {name: variance for name, variance in found.items() if name != "accuracy_spread"}


def change_over_seeds(by_seed: Floats, test_share: float) -> Estimate:
    """Estimate from [seeds, 2]: a change, and its variance over test sets.

    One seed's interval allows only for the test rows, so it holds for these two models alone.
    """
    changes, variances = by_seed.T
    estimate, error = (
        Estimate.of(changes, variances, test_share),
        Estimate.of(variances).mean ** 0.5,
    )
    is_single = estimate.n == 1 and error > 0
    return Estimate.with_error(1, estimate.mean, error, RESAMPLES) if is_single else estimate


def size_over_seeds(rates: Floats, sizes: Floats, test_share: float) -> float:
    """Return the sample size at which a subgroup's mean TPR is as uncertain as `Estimate` says."""
    rates, sizes = rates[sizes > 0], sizes[sizes > 0]
    if len(rates) < 2:
        return float(sizes.sum())
    size = sizes.mean()
    spread = smoothed_spread(rates.mean(), size)
    estimate = Estimate.of(rates, spread / size, test_share)
    return float(spread * (Z / (estimate.high - estimate.mean)) ** 2)


def _resampled(
    evidence: Evidence, figures: _Figures, is_pooled: bool, seed: int
) -> dict[str, Floats]:
    """A random half differs from the whole about as much as the whole does from the truth.

    Each cell also moves by about half a row, so that runs that agree on a few rows are not taken
    to agree on all. Of a crowd, each pooled group does.
    """
    counts = evidence.counts
    assert evidence.tally.resamples is not None
    count, correct = evidence.tally.resamples.transpose(2, 3, 0, 1)
    rate = np.nan_to_num(ratio(counts.correct, counts.count))
    cells = len(rate) if is_pooled else 1
    jitter = np.random.default_rng(seed).normal(0, 0.5 / cells**0.5, (RESAMPLES, *rate.shape))
    moved = 2 * (correct - rate * count) + jitter
    return figures(counts.correct + moved * (counts.count > 0))
