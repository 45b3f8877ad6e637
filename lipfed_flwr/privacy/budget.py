"""How a run's epsilon is divided among its releases."""

import math
from dataclasses import dataclass
from typing import Any, Self

from lipfed_flwr.config.sections import PrivacySettings
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.payload import BOUNDED, CORRECT, CROSS_ENTROPY

_ONCE = 0.25
_ONCE_SHARE_OF_TOTAL = 0.1


@dataclass(frozen=True)
class Budget:
    """Pure epsilon for one client's records. Releases compose by plain addition:

    total = once (counts) + once (variances) + releases * per_round
    """

    once: float
    per_round: float
    releases: int
    total: float
    every: int

    @classmethod
    def of(cls, settings: Settings) -> Self | None:
        """Return the run's budget, or None if privacy is off."""
        releases = math.ceil(settings.rounds / settings.dp_every)
        if total := settings.dp_total_epsilon:
            once = _ONCE_SHARE_OF_TOTAL * total
            return cls(once, (total - 2 * once) / releases, releases, total, settings.dp_every)
        if per_round := settings.dp_epsilon:
            total = rounded(2 * _ONCE + releases * per_round)
            return cls(_ONCE, per_round, releases, total, settings.dp_every)
        return None

    @property
    def min_count(self) -> float:
        """A noisy count below this is ignored. An empty group passes it under once in 250 times."""
        return max(20, 5 / self.once)

    def spent_by(self, round: int) -> float:
        """Return the most that a client can have spent once it has answered this round."""
        return rounded(2 * self.once + math.ceil(round / self.every) * self.per_round)

    def __str__(self) -> str:
        return (
            f"epsilon {self.per_round:.4g} a round in {self.releases} rounds, and {self.once:.4g} "
            f"each for counts and variances: at most {self.total:.6g} in total"
        )


def bounds(settings: PrivacySettings) -> dict[str, float]:
    """Return the most that one record can add to each of the sums of a round."""
    return {BOUNDED: 1.0, CORRECT: 1.0, CROSS_ENTROPY: settings.dp_loss_clip}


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
        return {"dp_epsilon_spent": None, "privacy": None}
    bound = max(budget.spent_by(min(done + 1, settings.rounds)), before)
    by_client = {name: spent.get(k, bound) for k, name in enumerate(clients)}
    privacy = {
        "noise": "secure" if is_deployed else "seeded",
        "epsilon_per_round": budget.per_round,
        "epsilon_total": budget.total,
        "spent_by_client": by_client,
    }
    return {"dp_epsilon_spent": max(by_client.values()), "privacy": privacy}


def rounded(epsilon: float) -> float:
    """Drop the last digits of a sum, so that 0.1 + 0.2 does not pass a limit of 0.3."""
    return float(f"{epsilon:.13g}")
