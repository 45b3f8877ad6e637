"""What the server can tell a user about a private run, from the budget and the noisy counts."""

import math
from collections.abc import Collection

import numpy as np

from lipfed_flwr.privacy.budget import Budget
from lipfed_flwr.privacy.queries import Integers
from lipfed_flwr.privacy.release import MIN_NOISY_COUNT, bounds
from lipfed_flwr.settings import Settings

# Subgroups' risks typically differ by 0.05 to 0.3 of their range.
_MAX_USEFUL_NOISE = 0.05


def drowning_warning(
    settings: Settings, budget: Budget, sizes: Integers, asked: Collection[str]
) -> str | None:
    """Say if the noise hides the signal. As a share of its range, a mean over n records has

    sd = sqrt(2) / (epsilon n) from its sum, and up to sqrt(2) / (epsilon_once n) from its count.
    """
    sums = len(bounds(settings).keys() & asked)
    if not sums:
        return None
    advice = "Raise the budget or dp-every, lower rounds, or use fewer groups."
    # Noise lifts some empty subgroups over the threshold. The median is that of the rest.
    usable = sizes[sizes >= MIN_NOISY_COUNT]
    if not usable.size or 2 * usable.sum() < sizes.sum():
        return (
            f"The noise will drown the signal: most examples lie in subgroups of under "
            f"{MIN_NOISY_COUNT}, whose statistics are ignored. Use fewer groups or clients."
        )
    size = float(np.median(usable))
    noise = math.sqrt(2) * math.hypot(sums / budget.per_round, 1 / budget.once) / size
    if noise <= _MAX_USEFUL_NOISE:
        return None
    return (
        f"The noise will drown the signal: at a typical subgroup of {size:,.0f} examples, the standard "
        f"deviation of a shared risk is about {noise:.0%} of its whole range. {advice}"
    )
