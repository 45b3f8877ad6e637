"""Which engine simulates a job: Ray, or the local one."""

import sys
from collections.abc import Sequence
from importlib.util import find_spec

from lipfed_flwr.config import catalog
from lipfed_flwr.config.importing import MAIN
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.engines.forked import can_fork
from lipfed_flwr.server.plan import Plan

# Ray starts in about the time that a table's model takes for this many steps.
_MAX_LOCAL_STEPS = 100_000
_IS_WINDOWS = sys.platform == "win32"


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
        obstacle = (
            "Ray is not installed. To train clients in parallel: pip install 'flwr[simulation]'"
        )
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
