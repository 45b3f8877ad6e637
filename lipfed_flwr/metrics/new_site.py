"""The range to expect at a site that was not seen, by a random-effects summary of those that were."""

import numpy as np
from scipy.special import expit, logit, stdtrit

from lipfed_flwr.core.types import Floats
from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.intervals import UPPER_QUANTILE, Figure, Z
from lipfed_flwr.metrics.performance import auc_and_size

_FEWEST_SITES, _GRID, _ZOOMS = 3, 33, 6


def new_site(evidence: Evidence, sites: list[dict[str, Figure]]) -> dict[str, dict[str, float]]:
    """Summarise each metric that three sites have. The AUC's `tau` is on the logit scale."""
    value, size = np.transpose([auc_and_size(evidence, [k]) for k in range(len(sites))])
    value = np.where(value * (1 - value) == 0, (value * size + 0.5) / (size + 1), value)
    known = {"auc": (logit(value), 1 / (size * value * (1 - value)))}
    for metric in ("calibration_slope", "calibration_intercept"):
        value, low, high = np.transpose([site.get(metric, Figure()) for site in sites])
        known[metric] = value, ((high - low) / (2 * Z)) ** 2
    found = {}
    for metric, (value, variance) in known.items():
        if (is_there := np.isfinite(value + variance)).sum() >= _FEWEST_SITES:
            ranges, spread = random_effects(value[is_there], variance[is_there])
            ranges = {k: float(expit(v)) for k, v in ranges.items()} if metric == "auc" else ranges
            found[metric] = ranges | spread
    return found


def random_effects(y: Floats, v: Floats) -> tuple[dict[str, float], dict[str, float]]:
    """Pool k values y with the variances v, whose true values have the variance tau^2.

    The mean's error is Knapp and Hartung's. With t at k - 1 degrees of freedom, a new site's true
    value lies within t sqrt(tau^2 + error^2) of the mean.
    """
    k, between = len(y), _between(y, v)
    weights = 1 / (v + between)
    mean = float(weights @ y / weights.sum())
    variance = float(weights @ (y - mean) ** 2 / weights.sum() / (k - 1))
    t = float(stdtrit(k - 1, UPPER_QUANTILE))
    near, far = t * variance**0.5, t * (variance + between) ** 0.5
    within = float((k - 1) / ((1 / v).sum() - (v**-2).sum() / (1 / v).sum()))
    ranges = {"value": mean, "low": mean - near, "high": mean + near}
    ranges |= {"new_site_low": mean - far, "new_site_high": mean + far}
    return ranges, {"tau": between**0.5, "i_squared": between / (between + within)}


def _between(y: Floats, v: Floats) -> float:
    """Return the REML estimate of tau^2. Ever finer grids always end, which Fisher scoring does not."""
    low, high = 0.0, float(np.ptp(y))
    for _ in range(_ZOOMS):
        taus = np.linspace(low, high, _GRID)
        weights = 1 / (v + taus[:, None] ** 2)
        total = weights.sum(axis=1)
        squares = (weights * (y - (weights @ y / total)[:, None]) ** 2).sum(axis=1)
        best = int(np.argmin(squares + np.log(total) - np.log(weights).sum(axis=1)))
        low, high = taus[max(best - 1, 0)], taus[min(best + 1, _GRID - 1)]
    return float(taus[best] ** 2)
