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
    """Return one with which the steps cost just under epsilon. Opacus's own search is slower."""
    from opacus.accountants import PRVAccountant, RDPAccountant  # slow to import
    from scipy.optimize import newton

    accountant = PRVAccountant() if epsilon <= _LARGEST_FOR_PRV else RDPAccountant()

    @cache
    def excess(log_multiplier: float) -> float:
        accountant.history = [(math.exp(log_multiplier), sample_rate, steps)]
        cost = accountant.get_epsilon(delta, eps_error=epsilon / 200)
        return math.log(cost / epsilon) if cost > 0 else -1  # a large delta can cover it all

    # Many steps come close to one Gaussian mechanism of this shift (Bu et al. 2020).
    shift = math.sqrt(2 * (epsilon - math.log(delta))) - math.sqrt(-2 * math.log(delta))
    guess = -math.log(math.log1p((1.15 * shift / sample_rate) ** 2 / steps)) / 2
    with warnings.catch_warnings(action="ignore"):  # they are about the search's trials
        found = newton(excess, guess, x1=guess + excess(guess) / 2, tol=0.01, disp=False) + 0.001
        while not excess(found) <= 0:  # the guarantee rests on this line, and not on the search
            found += 0.004
    return math.exp(found)
