"""Random streams that can be made again instead of stored."""

import hashlib

import numpy as np


def derive_seed(seed: int, *purpose: str | int) -> int:
    """Return a 63-bit seed that depends only on the run's seed and on what it is for.

    For example `derive_seed(seed, "shuffle", client, round)`.
    """
    key = "/".join(str(part) for part in (seed, *purpose))
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:8]) >> 1


def stream(seed: int, *purpose: str | int) -> np.random.Generator:
    """Return a NumPy generator seeded by `derive_seed`."""
    return np.random.default_rng(derive_seed(seed, *purpose))
