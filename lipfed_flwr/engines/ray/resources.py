"""How many clients Ray runs at once, and what share of a GPU each one gets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.gpu_memory import Gpu
from lipfed_flwr.engines.flower.simulated import MAX_NODES

_NODES_PER_WORKER = 8  # Flower hands each node one message every 0.1 s


@dataclass(frozen=True)
class Resources:
    workers: int
    gpus_per_worker: float
    nodes: int
    """Flower's simulated nodes. They queue the requests for the workers."""


def share_out(
    clients: int,
    cores: int,
    threads: int,
    at_once: int | None,
    gpus: Sequence[Gpu] = (),
    bytes_per_client: int = 0,
) -> Resources:
    """Give each worker a core per thread, and spread the workers evenly over the GPUs."""
    workers = min(clients, at_once or max(1, cores // threads, len(gpus)), most_workers(cores))
    if gpus and not at_once:
        # Ray gives every GPU the same number, so the fullest one decides.
        room = [gpu.workers_that_fit(bytes_per_client) for gpu in gpus]
        if min(room) == 0 < max(room):
            raise InputError(
                f"GPU {room.index(0)} has too little free memory for a client. Name the others in "
                "CUDA_VISIBLE_DEVICES."
            )
        workers = min(workers, max(1, min(room)) * len(gpus))
        # Ray fills one GPU after the other, so with a remainder the last could stay idle.
        workers -= workers % len(gpus) if workers > len(gpus) else 0
    return Resources(workers, gpu_share(workers, len(gpus)), nodes_for(clients, workers))


def most_workers(cores: int) -> int:
    """Flower feeds its workers from a default ThreadPoolExecutor, and any more would stay idle."""
    return min(32, cores + 4)


def gpu_share(workers: int, gpus: int) -> float:
    # A share cannot span two GPUs, and Ray counts in steps of 0.0001, so round down.
    return math.floor(10_000 / math.ceil(workers / gpus)) / 10_000 if gpus else 0.0


def nodes_for(clients: int, workers: int) -> int:
    return min(clients, MAX_NODES, _NODES_PER_WORKER * workers)
