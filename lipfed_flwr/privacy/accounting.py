"""How much noise a site's training steps need, by Opacus's accountants."""

import math
import warnings
from functools import cache

from lipfed_flwr.config.settings import Settings
from lipfed_flwr.privacy.budget import USUAL_DELTA
from lipfed_flwr.training.private.steps import Mechanism

_LARGEST_FOR_PRV = 30  # that accountant is the tighter one, but its grid grows with epsilon


def mechanism_for(settings: Settings, noisy_size: int, planned_steps: int | None) -> Mechanism:
    """The exact size would show in the rate and the number of steps, so the released one decides."""
    assert settings.dp_model_epsilon
    batch_size = min(settings.batch_size, noisy_size)
    steps = planned_steps or settings.local_epochs * math.ceil(noisy_size / batch_size)
    # At a delta of 1 / size, a site could publish one record in every run.
    delta = settings.dp_delta or min(USUAL_DELTA, 0.1 / noisy_size)
    rate = batch_size / noisy_size
    noise = noise_multiplier(settings.dp_model_epsilon, delta, rate, steps * settings.rounds)
    return Mechanism(noise, rate, batch_size, steps, settings.rounds)


@cache
def noise_multiplier(epsilon: float, delta: float, sample_rate: float, steps: int) -> float:
    """Return one with which the steps cost from 99% to 100% of epsilon."""
    from opacus.accountants.utils import get_noise_multiplier  # slow to import

    prv = {"accountant": "prv", "eps_error": epsilon / 200} if epsilon <= _LARGEST_FOR_PRV else {}
    with warnings.catch_warnings(action="ignore"):  # they are about the trials of its search
        found: float = get_noise_multiplier(
            target_epsilon=epsilon,
            target_delta=delta,
            sample_rate=sample_rate,
            steps=steps,
            epsilon_tolerance=epsilon / 100,
            **prv,
        )
    return found
