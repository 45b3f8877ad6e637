"""How many clients Ray runs at once, and what share of a GPU each one gets."""

import math
from dataclasses import dataclass

_MAX_WORKERS_PER_GPU = 10  # each one holds a CUDA context of its own


@dataclass(frozen=True)
class Resources:
    workers: int
    gpus_per_worker: float


def share_out(clients: int, cores: int, threads: int, gpus: int, at_once: int | None) -> Resources:
    """Give each worker a core per thread, and spread the workers evenly over the GPUs."""
    fitting = min(cores // threads, gpus * _MAX_WORKERS_PER_GPU or cores)
    workers = min(clients, at_once or max(1, fitting))
    if not gpus:
        return Resources(workers, 0.0)
    # A share cannot span two GPUs, and Ray counts in steps of 0.0001, so round down.
    return Resources(workers, math.floor(10_000 / math.ceil(workers / gpus)) / 10_000)
