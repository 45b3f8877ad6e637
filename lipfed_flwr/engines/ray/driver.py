"""The process that starts Ray, and runs Flower's simulation on it.

`launcher.py` starts it, with the job as one line on standard input. It answers with one JSON event
a line on standard output. All that Flower and Ray print goes to standard error.
"""

import json
import logging
import os
import sys
import threading

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation
from pydantic import TypeAdapter

from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, MachineError, RunError
from lipfed_flwr.core.messages import WorkerDiedError
from lipfed_flwr.engines.flower.client_app import app as client_app
from lipfed_flwr.engines.flower.link import Link
from lipfed_flwr.engines.flower.simulated import SimulatedEngine
from lipfed_flwr.engines.ray.cluster import start_ray
from lipfed_flwr.engines.ray.processes import end_this_session
from lipfed_flwr.server.plan import Plan
from lipfed_flwr.server.serve import serve


def main() -> None:
    events = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    job = json.loads(sys.stdin.readline())
    plans = TypeAdapter(list[Plan]).validate_python(job["plans"])
    threading.Thread(target=_end_with_launcher, args=[job["scratch"]], daemon=True).start()

    def emit(kind: str, text: object = "") -> None:
        try:
            events.write(json.dumps([kind, str(text)]) + "\n")
        except BrokenPipeError:
            end_this_session(job["scratch"])

    console, server_app = Console(lambda line: emit("say", line)), ServerApp()
    console.round_saved = lambda: emit("round")

    @server_app.main()
    def serve_all(grid: Grid, context: Context) -> None:
        for plan in plans:
            emit("started")
            try:
                serve(SimulatedEngine(Link(grid)), plan, console)
                emit("completed")
            except InputError as error:
                emit("refused", error)
            except RunError as error:
                if isinstance(error.__cause__, WorkerDiedError):
                    emit("died", error)
                    break
                emit("machine" if isinstance(error, MachineError) else "failed", error)
        emit("done")

    try:
        nodes, resources = start_ray(plans, console)
    except InputError as error:
        emit("refused", error)
        return
    run_simulation(server_app, client_app, nodes, backend_config={"client_resources": resources})


def _end_with_launcher(scratch: list[str]) -> None:
    """Standard input closes if the launcher is killed, and nothing may outlive it."""
    os.read(sys.stdin.fileno(), 1)
    end_this_session(scratch)


if __name__ == "__main__":
    try:
        main()
    except BaseException:
        logging.exception("The engine failed")
    end_this_session([])  # Flower's threads would keep a failed engine alive
