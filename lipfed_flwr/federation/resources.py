"""How many clients Ray runs at once, and what share of a GPU each one gets."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Resources:
    workers: int
    gpus_per_worker: float


def share_out(clients: int, cores: int, threads: int, gpus: int, at_once: int | None) -> Resources:
    """Give each worker a core per thread, and spread the workers evenly over the GPUs."""
    workers = min(clients, at_once or max(1, cores // threads))
    if not gpus:
        return Resources(workers, 0.0)
    # A share cannot span two GPUs, and Ray counts in steps of 0.0001, so round down.
    return Resources(workers, math.floor(10_000 / math.ceil(workers / gpus)) / 10_000)
