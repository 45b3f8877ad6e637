"""Which engine simulates a job, Ray or the local one, and how many workers the local one has."""

import multiprocessing
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import loky
import psutil

from lipfed_flwr.config import catalog
from lipfed_flwr.config.importing import MAIN
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.server.plan import Plan

# Ray starts in about the time that a table's model takes for this many steps.
_MAX_LOCAL_STEPS = 100_000
_IS_WINDOWS, _IS_LINUX = sys.platform == "win32", sys.platform == "linux"
_FEWEST_ROWS_OF_AN_EXACT_FIT = 200_000  # with fewer, forking takes longer than it saves
_BYTES_OF_A_PROCESS = 200 * 2**20
# A container's limit, under either version of cgroups. psutil tells the host's memory.
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def uses_ray(plans: Sequence[Plan], console: Console) -> bool:
    """Follow `engine`. `auto` takes Ray only where the local engine cannot fork, for a long job."""
    first = plans[0].settings
    names = [n for p in plans for n in (p.settings.model, *p.settings.method.split("+"))]
    names += [plan.settings.dataset for plan in plans]
    obstacle = None
    if in_main := [name for name in names if name.startswith(MAIN)]:
        obstacle = (
            f"Ray's workers cannot import {in_main[0]} from the running script or notebook. To "
            "train clients in parallel, it must be in a .py file"
        )
    if find_spec("ray") is None:
        obstacle = "Ray is not installed. For parallel clients: pip install 'flwr[simulation]'"
    if _IS_WINDOWS:  # the launcher ends Ray through POSIX sessions, and could hang without them
        obstacle = "The Ray engine does not run on Windows. To train clients in parallel, use WSL 2"

    if first.engine == "local" and first.ray_address:
        raise InputError("ray-address needs Ray, but engine is local. Remove one of the two.")
    if first.engine == "ray" or first.ray_address:
        if obstacle:
            raise InputError(f"{obstacle}. Or set engine to local.")
        return True
    forks = all(can_fork(plan.settings.threads) for plan in plans)
    needing_ray = ["round-deadline"] if forks else ["parallel-clients", "round-deadline"]
    ray_settings = [name for name in needing_ray if first.as_table()[name] != "auto"]
    if first.engine == "auto" and (ray_settings or not (forks or all(map(_is_small, plans)))):
        if not obstacle:
            return True
        console.say(f"{obstacle}.")
    for name in ray_settings:
        console.warn(f"{name} has no effect on the local engine here.")
    return False


def _is_small(plan: Plan) -> bool:
    """One stack keeps a GPU as busy as several workers would."""
    settings = plan.settings
    if plan.stack_size > 1 or catalog.is_exact(settings.method):
        return True
    if plan.rows is None or settings.model not in catalog.MODELS:
        return False
    epochs = settings.rounds * settings.local_epochs * settings.fraction_fit
    return epochs * plan.rows / settings.batch_size <= _MAX_LOCAL_STEPS


def can_fork(threads: int) -> bool:
    """Neither CUDA nor OpenMP's threads survive a fork, and only Linux's libraries allow one."""
    is_allowed = _IS_LINUX and not multiprocessing.current_process().daemon
    return is_allowed and threads == 1 and not _has_usable_gpu()


def _has_usable_gpu() -> bool:
    if "torch" not in sys.modules:  # the plan has imported it, if the method needs it
        return False
    from lipfed_flwr.training.device import choose_device

    return choose_device("auto").type == "cuda"


def usable_cores() -> int:
    return int(loky.cpu_count())


def _free_memory() -> int:
    free, own = psutil.virtual_memory().available, psutil.Process().memory_info().rss
    for file in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):
            free = min(free, int(Path(file).read_text()) - own)
    return int(free)


def worker_count(plan: Plan) -> int:
    """Return how many clients train at once: one per core, as far as the free memory goes."""
    is_exact, asked = catalog.is_exact(plan.settings.method), plan.settings.parallel_clients
    if is_exact and not asked and (plan.rows or 0) < _FEWEST_ROWS_OF_AN_EXACT_FIT:
        return 1
    if not can_fork(plan.settings.threads):
        return 1
    room = _free_memory() // (_BYTES_OF_A_PROCESS + plan.training_bytes)
    return max(1, min(asked or min(usable_cores(), room), plan.stacks))
