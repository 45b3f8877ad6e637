"""The discrete Laplace mechanism: P(noise = z) is proportional to exp(-|z| epsilon / sensitivity)."""

import math
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Protocol

import numpy as np

from lipfed_flwr.core.errors import RefusalError
from lipfed_flwr.core.randomness import stream
from lipfed_flwr.privacy.queries import Query


class Noise(Protocol):
    def add(self, query: Query, epsilon: float, purpose: str) -> list[int]:
        """Return the query's totals, noised so that the release is epsilon-private."""


def scale_for(sensitivity: int, epsilon: float) -> float:
    """Return sensitivity / epsilon, rounded up: more noise is the safe side."""
    return math.nextafter(sensitivity / epsilon, math.inf)


class SecureNoise:
    """OpenDP's exact sampler, on the operating system's randomness. It takes no seed."""

    def __init__(self) -> None:
        if find_spec("opendp") is None:
            raise RefusalError(
                "privacy in a deployment needs OpenDP, which this node lacks. In a checkout on the "
                "node, run: pip install '.[dp]'"
            )

    def add(self, query: Query, epsilon: float, purpose: str) -> list[int]:
        return list(self.mechanism(query.sensitivity, epsilon)(query.totals.tolist()))

    @staticmethod
    def mechanism(sensitivity: int, epsilon: float) -> Any:
        from opendp import domains, measurements, metrics, mod

        mod.enable_features("contrib")
        vectors = domains.vector_domain(domains.atom_domain(T="i64"))
        distance = metrics.l1_distance(T="i64")
        return measurements.make_laplace(vectors, distance, scale=scale_for(sensitivity, epsilon))


@dataclass(frozen=True)
class SeededNoise:
    """The same distribution, for repeatable simulations. Whoever knows the seed can remove it."""

    seed: int
    client: int

    def add(self, query: Query, epsilon: float, purpose: str) -> list[int]:
        generator = stream(self.seed, "laplace", self.client, purpose)
        # The floor of an exponential is geometric, and two of those differ by a discrete Laplace.
        draws = generator.standard_exponential((2, len(query.totals)))
        up, down = np.floor(draws * scale_for(query.sensitivity, epsilon)).astype(np.int64)
        return list((query.totals + up - down).tolist())
