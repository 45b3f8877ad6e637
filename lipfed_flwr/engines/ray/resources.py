"""How many clients Ray runs at once, and what share of a GPU each one gets."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.gpu_memory import Gpu
from lipfed_flwr.engines.flower.link import MAX_NODES

if TYPE_CHECKING:
    from lipfed_flwr.server.plan import Plan

_NODES_PER_WORKER = 8  # Flower hands each node one message every 0.1 s


def gpus_for(plans: Sequence["Plan"]) -> list[Gpu]:
    """Return the GPUs that these runs would train on. Asking imports PyTorch, which takes seconds."""
    devices = {plan.settings.device for plan in plans if plan.training_bytes} - {"cpu"}
    if not devices:
        return []
    from lipfed_flwr.training.device import choose_device, visible_gpus

    return visible_gpus() if any(choose_device(each).type == "cuda" for each in devices) else []


def worker_count(
    clients: int, cores: int, threads: int, at_once: int | None, gpus: Sequence[Gpu], needed: int
) -> int:
    """Give each worker a core per thread, and spread the workers evenly over the GPUs.

    `needed` is a client's memory, in bytes.
    """
    workers = min(clients, at_once or max(1, cores // threads, len(gpus)), most_workers(cores))
    if gpus and not at_once:
        # Ray gives every GPU the same number, so the fullest one decides.
        room = [gpu.workers_that_fit(needed) for gpu in gpus]
        if min(room) == 0 < max(room):
            raise InputError(
                f"GPU {room.index(0)} has too little free memory for a client. Name the others in "
                "CUDA_VISIBLE_DEVICES."
            )
        workers = min(workers, max(1, min(room)) * len(gpus))
        # Ray fills one GPU after the other, so with a remainder the last could stay idle.
        workers -= workers % len(gpus) if workers > len(gpus) else 0
    return workers


def advise_on_share(
    share: float, most: int, gpus: Sequence[Gpu], bytes_per_client: int, console: Console
) -> None:
    """Under `flwr run` the user sets the share. `most` clients could train at once but for the GPUs."""
    # Ray fills one GPU after the other, and Flower gives work to as few workers as it can.
    at_once = min(most, max(1, int(1 / share)))
    fit = max(1, min(gpu.workers_that_fit(bytes_per_client) for gpu in gpus))
    best = min(fit, math.ceil(most / len(gpus)))
    value = f"client-resources-num-gpus={gpu_share(best, 1)} in --federation-config"
    if at_once > fit:
        console.warn(
            f"client-resources-num-gpus={share:g} puts {at_once} workers on a GPU that has room for "
            f"{fit}, so it may run out of memory. Set {value}."
        )
    elif at_once < best:
        console.say(f"A GPU has room for {best} clients at once. For that, set {value}.")


def most_workers(cores: int) -> int:
    """Flower feeds its workers from a default ThreadPoolExecutor, and any more would stay idle."""
    return min(32, cores + 4)


def gpu_share(workers: int, gpus: int) -> float:
    # A share cannot span two GPUs, and Ray counts in steps of 0.0001, so round down.
    return math.floor(10_000 / math.ceil(workers / gpus)) / 10_000 if gpus else 0.0


def nodes_for(clients: int, workers: int) -> int:
    """Flower's simulated nodes queue the requests for the workers."""
    return min(clients, MAX_NODES, _NODES_PER_WORKER * workers)
