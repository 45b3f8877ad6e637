"""The process in which `lipfed` checks its runs and then starts Flower's Ray engine.

`launcher.py` starts it, with the runs' settings as one line on standard input. It answers with one
JSON event a line on standard output. All that Flower and Ray print goes to standard error.
"""

import json
import logging
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from lipfed_flwr.client_app import app as client_app
from lipfed_flwr.console import Console
from lipfed_flwr.errors import InputError, RunError
from lipfed_flwr.federation.launcher import end_process_tree
from lipfed_flwr.federation.nodes import ClientError, GridNodes
from lipfed_flwr.federation.plan import Plan, make_plans
from lipfed_flwr.federation.resources import share_out
from lipfed_flwr.federation.server import serve
from lipfed_flwr.settings import Settings
from lipfed_flwr.training.device import choose_device

Emit = Callable[[str, Any], None]


def main() -> None:
    events = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def emit(kind: str, value: Any) -> None:
        events.write(json.dumps([kind, value]) + "\n")

    runs = [Settings.model_validate_json(text) for text in json.loads(sys.stdin.readline())]
    may_start = threading.Event()
    threading.Thread(target=_follow_launcher, args=[may_start], daemon=True).start()
    said: set[str] = set()

    def say_once(line: str) -> None:  # the runs of a sweep mostly have the same to say
        if line not in said or line.startswith(" "):
            said.add(line)
            emit("say", line)

    try:
        uses_gpu = [choose_device(settings.device).type == "cuda" for settings in runs]
        plans = make_plans(runs, Console(say_once))
    except InputError as error:
        emit("refused", str(error))
        return
    emit("checked", None)
    may_start.wait()
    _simulate(plans, torch.cuda.device_count() if any(uses_gpu) else 0, emit)


def _simulate(plans: list[Plan], gpus: int, emit: Emit) -> None:
    from flwr.simulation import run_simulation
    from ray._private.utils import get_num_cpus  # knows about a container's limits

    num_nodes = max(len(plan.task.clients) for plan in plans)
    threads = max(plan.settings.threads for plan in plans)
    cores = min(int(get_num_cpus()), _cores_allowed())
    resources = share_out(num_nodes, cores, threads, gpus, plans[0].settings.parallel_clients)
    console = Console(lambda line: emit("say", line))
    share = f", each with {resources.gpus_per_worker:g} of a GPU" if gpus else ""
    console.say(f"Starting Flower's Ray engine: {resources.workers} clients at once{share}")

    server_app = ServerApp()

    @server_app.main()
    def serve_all(grid: Grid, context: Context) -> None:
        nodes = GridNodes(grid)
        for plan in plans:
            emit("started", None)
            try:
                serve(nodes, plan, console)
                emit("finished", None)
            except (InputError, RunError) as error:
                emit("finished", str(error))
                if isinstance(error.__cause__, ClientError) and error.__cause__.node_is_lost:
                    break  # Flower never replaces a dead worker, so the launcher starts afresh
        emit("done", None)

    run_simulation(
        server_app,
        client_app,
        num_supernodes=num_nodes,
        backend_config={
            "client_resources": {"num_cpus": 1, "num_gpus": resources.gpus_per_worker},
            "init_args": {"address": "local", "num_cpus": resources.workers, "num_gpus": gpus},
        },
    )


def _cores_allowed() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _follow_launcher(may_start: threading.Event) -> None:
    """Wait for the launcher's go-ahead. If the launcher is killed, Ray must not outlive it."""
    while os.read(sys.stdin.fileno(), 64):
        may_start.set()
    end_process_tree(os.getpid())


if __name__ == "__main__":
    try:
        main()
    except BaseException:
        logging.exception("The engine failed")
    end_process_tree(os.getpid())  # Flower's threads would keep a failed engine alive
