"""The process in which `lipfed` checks its runs and then starts Flower's Ray engine.

`launcher.py` starts it, with the job as one line on standard input. It answers with one JSON event
a line on standard output. All that Flower and Ray print goes to standard error.
"""

import json
import logging
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from lipfed_flwr.client_app import app as client_app
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, RunError
from lipfed_flwr.core.messages import WorkerDiedError
from lipfed_flwr.engines.flower.simulated import SimulatedNodes
from lipfed_flwr.engines.ray.cluster import start_ray
from lipfed_flwr.engines.ray.processes import end_this_session
from lipfed_flwr.server.plan import Plan, make_plans
from lipfed_flwr.server.serve import serve
from lipfed_flwr.training.device import choose_device

Emit = Callable[[str, Any], None]


def main() -> None:
    events = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    job = json.loads(sys.stdin.readline())

    def emit(kind: str, value: Any) -> None:
        try:
            events.write(json.dumps([kind, value]) + "\n")
        except BrokenPipeError:
            end_this_session(job["scratch"])

    runs = [Settings.model_validate_json(text) for text in job["runs"]]
    may_start = threading.Event()
    threading.Thread(target=_follow_launcher, args=[may_start, job["scratch"]], daemon=True).start()
    said: set[str] = set()

    def say_once(line: str) -> None:  # the runs of a sweep mostly have the same to say
        if line not in said or line.startswith(" "):
            said.add(line)
            emit("say", line)

    console = Console(lambda line: emit("say", line))
    try:
        for settings in (settings for settings in runs if not settings.ray_address):
            choose_device(settings.device)
        plans = make_plans(runs, Console(say_once), job["resumes"])
        nodes, client_resources = start_ray(plans, console)
    except InputError as error:
        emit("refused", str(error))
        return
    emit("checked", None)
    may_start.wait()

    from flwr.simulation import run_simulation

    run_simulation(
        _server_app(plans, emit, console),
        client_app,
        num_supernodes=nodes,
        backend_config={"client_resources": client_resources},
    )


def _server_app(plans: list[Plan], emit: Emit, console: Console) -> ServerApp:
    app = ServerApp()

    @app.main()
    def serve_all(grid: Grid, context: Context) -> None:
        nodes = SimulatedNodes(grid)
        for plan in plans:
            emit("started", None)
            try:
                serve(nodes, plan, console)
                emit("finished", None)
            except InputError as error:
                emit("turned-away", str(error))
            except RunError as error:
                if isinstance(error.__cause__, WorkerDiedError):
                    emit("worker-died", str(error))
                    return
                emit("finished", str(error))
        emit("done", None)

    return app


def _follow_launcher(may_start: threading.Event, scratch: list[str]) -> None:
    """Wait for the launcher's go-ahead. If the launcher is killed, nothing may outlive it."""
    while os.read(sys.stdin.fileno(), 64):
        may_start.set()
    end_this_session(scratch)


if __name__ == "__main__":
    try:
        main()
    except BaseException:
        logging.exception("The engine failed")
    end_this_session([])  # Flower's threads would keep a failed engine alive
