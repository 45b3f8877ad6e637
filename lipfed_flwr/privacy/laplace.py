"""The discrete Laplace mechanism: P(noise = z) is proportional to exp(-|z| epsilon / sensitivity)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lipfed_flwr.core.extras import require_extra
from lipfed_flwr.core.randomness import stream
from lipfed_flwr.core.types import Indices

LEVELS = 2**16


@dataclass(frozen=True)
class Query:
    """One whole number per group. A record lies in one group, and adds 0 to `sensitivity` there.

    These exact totals never leave a client. Whole numbers can take exact discrete noise,
    while floating-point noise leaks through its low bits.
    """

    totals: Indices
    sensitivity: int


def counts(groups: Indices, num_groups: int) -> Query:
    """N[g] = the number of records in group g."""
    return Query(np.bincount(groups, minlength=num_groups), 1)


def clipped_sums(values: ArrayLike, bound: float, groups: Indices, num_groups: int) -> Query:
    """S[g] = sum over g's records of round(LEVELS * clip(value, 0, bound) / bound).

    A value that is not finite counts as the bound.
    """
    values = np.asarray(values, dtype=np.float64)
    shares = np.where(np.isfinite(values), values.clip(0, bound) / bound, 1)
    totals = np.zeros(num_groups, dtype=np.int64)
    np.add.at(totals, groups, np.rint(LEVELS * shares).astype(np.int64))
    return Query(totals, LEVELS)


def scale_for(sensitivity: int, epsilon: float) -> float:
    """Return sensitivity / epsilon, rounded up: more noise is the safe side."""
    return math.nextafter(sensitivity / epsilon, math.inf)


class SecureNoise:
    """OpenDP's exact sampler, on the operating system's randomness. It takes no seed."""

    def __init__(self) -> None:
        require_extra("dp", "Privacy at a node")

    def add(self, query: Query, epsilon: float, purpose: str) -> list[int]:
        """Return the query's totals, noised so that the release is epsilon-private."""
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


Noise = SecureNoise | SeededNoise
