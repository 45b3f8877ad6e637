"""The arithmetic of the privacy experiments."""

import numpy as np
import pytest

from experiments.privacy import planted


def test_the_membership_test_finds_what_a_known_mechanism_gives_away():
    random, is_in = np.random.default_rng(0), planted.IS_IN
    assert planted.lower_bound(random.random(len(is_in)), is_in) == 0
    # Randomised response that lies with a chance of 1 / (1 + e^2) has an epsilon of exactly 2.
    told = is_in ^ (random.random(len(is_in)) < 1 / (1 + np.e**2))
    assert 1.5 < planted.lower_bound(told + random.random(len(is_in)) / 2, is_in) < 2
    # A Gaussian of sensitivity 1 and sigma 3.73 has an epsilon of 1 at a delta of 1e-5.
    is_in = np.arange(10**6) % 2 == 0
    found = planted.gaussian_estimate(is_in + 3.73 * random.normal(size=len(is_in)), is_in)
    assert found == pytest.approx(1, abs=0.03)
