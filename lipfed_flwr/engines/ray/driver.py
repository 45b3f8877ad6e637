"""The process that starts Ray, and runs Flower's simulation on it.

`launcher.py` starts it, with the job as one line on standard input. It answers with one JSON event
a line on standard output. All that Flower and Ray print goes to standard error.
"""

import json
import logging
import os
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any

import ray
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation
from pydantic import TypeAdapter

from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, MachineError, RunError
from lipfed_flwr.core.messages import WorkerDiedError
from lipfed_flwr.engines.choice import usable_cores
from lipfed_flwr.engines.flower.client_app import app as client_app
from lipfed_flwr.engines.flower.link import Link, SimulatedEngine
from lipfed_flwr.engines.ray.processes import end_this_session
from lipfed_flwr.engines.ray.resources import (
    gpu_share,
    gpus_for,
    most_workers,
    nodes_for,
    worker_count,
)
from lipfed_flwr.server.plan import Plan
from lipfed_flwr.server.serve import serve

Shares = tuple[int, int, int]
"""The workers, the cores of each, and the GPUs of all."""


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
        emit("done")  # with the start
        for plan in plans:
            try:
                serve(SimulatedEngine(Link(grid)), plan, console)
                emit("done")
            except InputError as error:
                emit("refused", error)
            except RunError as error:
                if isinstance(error.__cause__, WorkerDiedError):
                    emit("died", error)
                    return
                emit("machine" if isinstance(error, MachineError) else "failed", error)

    first, clients = plans[0].settings, max(plan.stacks for plan in plans)
    start = _join_cluster if first.ray_address else _start_own
    try:
        workers, cpus, gpus = start(plans, clients, max(p.settings.threads for p in plans), console)
    except InputError as error:
        emit("refused", error)
        return
    # On a cluster, only the number of nodes limits that of the workers.
    nodes = workers if first.ray_address and first.parallel_clients else nodes_for(clients, workers)
    each: dict[str, Any] = {"num_cpus": cpus, "num_gpus": gpu_share(workers, gpus)}
    run_simulation(server_app, client_app, nodes, backend_config={"client_resources": each})


def _start_own(plans: list[Plan], clients: int, threads: int, console: Console) -> Shares:
    gpus, needed = gpus_for(plans), max(plan.training_bytes for plan in plans)
    at_once = plans[0].settings.parallel_clients
    workers = worker_count(clients, usable_cores(), threads, at_once, gpus, needed)
    line = f"Starting Flower's Ray engine: {workers} clients at once"
    if gpus:
        free = ", ".join(f"{gpu.free / 1e9:.1f}" for gpu in gpus)
        line += f" on {len(gpus)} GPU(s) with {free} GB free. parallel-clients sets the number"
    console.say(line)
    # Ray's daemons get the launcher's scratch folder as their home. Its workers get the real one.
    home = {"HOME": str(Path.home())}
    os.environ["HOME"] = os.environ["RAY_TMPDIR"]
    has: dict[str, Any] = {"num_cpus": workers, "num_gpus": len(gpus)}
    ray.init("local", include_dashboard=False, runtime_env={"env_vars": home}, **has)
    os.environ |= home
    return workers, 1, len(gpus)


def _join_cluster(plans: list[Plan], clients: int, threads: int, console: Console) -> Shares:
    address = str(plans[0].settings.ray_address)
    host, _, port = address.rpartition(":")
    try:  # Ray itself would go on trying for minutes
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        path = {"env_vars": {"PYTHONPATH": os.environ["PYTHONPATH"]}}
        ray.init(address, runtime_env=path)
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(
            f"Cannot join a Ray cluster at {address}: {str(error).splitlines()[0].rstrip('.')}. "
            "Start one with `ray start --head`, and run `lipfed` on one of its machines."
        ) from None
    machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    devices = {plan.settings.device for plan in plans}
    gpus = sum(int(machine.get("GPU", 0)) for machine in machines) if devices != {"cpu"} else 0
    if "cuda" in devices and not gpus:
        raise InputError(f"The cluster at {address} has no GPU. Set device to auto.")
    cores = [int(m.get("CPU", 0)) for m in machines if m.get("GPU") or not gpus]
    if max(cores) < threads:
        raise InputError(f"No machine at {address} has {threads} CPUs. Add some, or lower threads.")

    # Flower fills the cluster with workers, so a small run makes each of them wider.
    at_once = plans[0].settings.parallel_clients
    wanted = min(clients, at_once or gpus or clients, most_workers(os.cpu_count() or 1))
    width = max(threads, min(sum(cores) // wanted, min(c for c in cores if c >= threads)))
    workers = min(wanted, sum(c // width for c in cores))
    _wait_until_idle(address, ["CPU", "GPU"] if gpus else ["CPU"], plans[0].settings.node_wait)
    console.say(f"Ray cluster at {address}: {len(machines)} machines, {workers} clients at once")
    return workers, width, gpus


def _wait_until_idle(address: str, kinds: list[str], seconds: float) -> None:
    """Flower's workers would wait for ever for what another job holds."""
    deadline, total = time.monotonic() + seconds, ray.cluster_resources()
    while any(ray.available_resources().get(kind, 0) < total[kind] for kind in kinds):
        if time.monotonic() > deadline:
            raise InputError(
                f"The Ray cluster at {address} was still busy after {seconds:g} s (node-wait), and "
                "Flower needs all of it. Wait for the other job to end."
            )
        time.sleep(1)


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
