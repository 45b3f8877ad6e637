"""What the server can tell a user about a private run, from the budget and the noisy counts."""

import math
from collections.abc import Collection

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lipfed_flwr.config.sections import PrivacySettings
from lipfed_flwr.privacy.budget import Budget, bounds
from lipfed_flwr.privacy.queries import MAX_SPREAD, Integers

# Subgroups' risks typically differ by 0.05 to 0.3 of their range.
_MAX_USEFUL_NOISE = 0.05


def spread_errors(budget: Budget, counts: ArrayLike) -> NDArray[np.float64]:
    """Return the standard deviation of a mean spread: sqrt(2) MAX_SPREAD / (epsilon_once n)."""
    return np.asarray(math.sqrt(2) * MAX_SPREAD / (budget.once * np.maximum(counts, 1)))


def noise_warning(
    settings: PrivacySettings,
    budget: Budget,
    sizes: Integers,
    asked: Collection[str],
    remedy: str | None,
) -> str | None:
    """Say if the noise hides the signal. As a share of its range, a mean over n records has

    sd = sqrt(2) / (epsilon n) from its sum, and up to sqrt(2) / (epsilon_once n) from its count.
    `remedy` is what helps against noisy variances, or None if the method uses none.
    """
    start, advice = "The noise will drown the signal", "Raise the budget, or use fewer groups"
    total_noise = math.sqrt(2 * sizes.shape[1]) / budget.once / max(np.median(sizes.sum(axis=1)), 1)
    if total_noise > 2 * _MAX_USEFUL_NOISE:
        return f"{start}: even the clients' weights are off by about {total_noise:.0%}. {advice}."
    sums = len(bounds(settings).keys() & asked)
    if not sums:
        return None
    # Noise lifts some empty subgroups over the threshold. The median is that of the rest.
    usable = sizes[sizes >= budget.min_count]
    if not usable.size or 2 * usable.sum() < sizes.sum():
        return (
            f"{start}: most examples lie in subgroups of under {budget.min_count:.0f}, whose "
            f"statistics are ignored. {advice}."
        )
    size = float(np.median(usable))
    start += f": at a typical subgroup of {size:,.0f} examples, the standard deviation of"
    risk_noise = math.sqrt(2) * math.hypot(sums / budget.per_round, 1 / budget.once) / size
    if risk_noise > _MAX_USEFUL_NOISE:
        return (
            f"{start} a shared risk is about {risk_noise:.0%} of its whole range. Raise the budget or "
            "dp-every, lower rounds, or use fewer groups."
        )
    variance_noise = float(spread_errors(budget, size))
    if remedy and variance_noise > 0.15:
        return (
            f"{start} a shared variance is {variance_noise:.2f}, and variances are near 1 or below. "
            f"Raise dp-total-epsilon, or {remedy}."
        )
    return None
