"""How a run's epsilon is divided among its releases, and what that means for its user."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from lipfed_flwr.config.sections import PrivacySettings
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.payload import BOUNDED, CORRECT, CROSS_ENTROPY
from lipfed_flwr.core.types import Floats, Indices

USUAL_DELTA = 1e-5
MAX_SPREAD = 4.0
_MAX_USEFUL_NOISE = 0.05  # subgroups' risks typically differ by 0.05 to 0.3 of their range
_ONCE = 0.25
_ONCE_SHARE_OF_TOTAL = 0.1
_NEED_ONLY_COUNTS = {
    "fedavg",
    "fedavgm",
    "fedprox",
    "fedntd",
    "scaffold",
    "fedbn",
    "ditto",
    "local",
}
"""A private model's sampling rate and steps follow from the counts, so they get all of the budget."""


@dataclass(frozen=True)
class Budget:
    """Epsilon for one client's records. Releases compose by plain addition:

    total = once (counts) + once (variances) + releases * per_round + model

    The statistics are purely private, so `delta` is the model's.
    """

    once: float
    per_round: float
    releases: int
    statistics: float
    every: int
    model: float = 0
    delta: float = 0

    @classmethod
    def of(cls, settings: Settings) -> Self | None:
        """Return the run's budget, or None if privacy is off."""
        releases, model = math.ceil(settings.rounds / settings.dp_every), settings.dp_model_epsilon
        rest = settings.dp_every, model or 0, (settings.dp_delta or USUAL_DELTA) if model else 0
        if total := settings.dp_total_epsilon:
            if model and set(settings.method.split("+")) <= _NEED_ONLY_COUNTS:
                return cls(total, 0, 0, total, *rest)
            once = _ONCE_SHARE_OF_TOTAL * total
            return cls(once, (total - 2 * once) / releases, releases, total, *rest)
        if per_round := settings.dp_epsilon:
            total = rounded(2 * _ONCE + releases * per_round)
            return cls(_ONCE, per_round, releases, total, *rest)
        return None

    @property
    def total(self) -> float:
        return rounded(self.statistics + self.model) if self.model else self.statistics

    @property
    def min_count(self) -> float:
        """A noisy count below this is ignored. An empty group passes it under once in 250 times."""
        return max(20, 5 / self.once)

    def spent_by(self, round: int) -> float:
        """Return the most that a client can have spent once it has answered this round."""
        statistics = 2 * self.once + math.ceil(round / self.every) * self.per_round
        return rounded(min(statistics, self.statistics) + self.model)

    def __str__(self) -> str:
        statistics = (
            f"epsilon {self.per_round:.4g} a round in {self.releases} rounds, and {self.once:.4g} "
            f"each for counts and variances: at most {self.statistics:.6g} in total"
        )
        if not self.model:
            return statistics
        return (
            f"epsilon {self.total:.6g} and delta {self.delta:g} in all for each training record, of "
            f"which {self.model:g} is for the model and {self.statistics:.6g} for the statistics"
        )


def outside_the_guarantee(settings: Settings) -> str:
    """Say what depends on a record, leaves a site, and is not covered by the budget."""
    if not settings.dp_model_epsilon:
        return "Model updates are not differentially private."
    parts = settings.method.split("+")
    outside = [f"the {settings.evaluate_on} records, whose counts are exact"]
    if {"adapt", "ditto"} & {*parts} or any(":" in part for part in parts):
        outside.append("a model that a site trains for itself, and what its scores tell of it")
    if settings.start_from:
        outside.append("what the model of start-from had learnt before")
    return f"Outside the guarantee: {'; '.join(outside)}. A person's records add up."


def bounds(settings: PrivacySettings) -> dict[str, float]:
    """Return the most that one record can add to each of the sums of a round."""
    return {BOUNDED: 1.0, CORRECT: 1.0, CROSS_ENTROPY: settings.dp_loss_clip}


def spread_errors(budget: Budget, counts: ArrayLike) -> Floats:
    """Return the standard deviation of a mean spread: sqrt(2) MAX_SPREAD / (epsilon_once n)."""
    return np.asarray(math.sqrt(2) * MAX_SPREAD / (budget.once * np.maximum(counts, 1)))


def noise_warning(
    settings: PrivacySettings,
    budget: Budget,
    sizes: Indices,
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


def privacy_summary(
    settings: Settings,
    clients: list[str],
    is_deployed: bool,
    done: int,
    spent: dict[int, float],
    before: float,
) -> dict[str, Any]:
    """A client that has not said what it spent is taken to have answered the round under way."""
    if not (budget := Budget.of(settings)):
        return {"dp_epsilon_spent": None, "dp_delta": None, "privacy": None}
    bound = max(budget.spent_by(min(done + 1, settings.rounds)), before)
    by_client = {name: spent.get(k, bound) for k, name in enumerate(clients)}
    privacy = {
        "noise": "secure" if is_deployed else "seeded",
        "epsilon_per_round": budget.per_round,
        "epsilon_total": budget.total,
        "epsilon_model": budget.model or None,
        "outside": outside_the_guarantee(settings),
        "spent_by_client": by_client,
    }
    most = max(by_client.values())
    return {"dp_epsilon_spent": most, "dp_delta": budget.delta, "privacy": privacy}


def rounded(epsilon: float) -> float:
    """Drop the last digits of a sum, so that 0.1 + 0.2 does not pass a limit of 0.3."""
    return float(f"{epsilon:.13g}")
