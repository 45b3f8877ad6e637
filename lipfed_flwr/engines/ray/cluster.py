"""Starting Ray on this machine, or joining the user's cluster, with room for the planned runs."""

import os
import socket
import time
from pathlib import Path
from typing import Any

import ray

from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.engines.forked import usable_cores
from lipfed_flwr.engines.ray.resources import (
    gpu_share,
    gpus_for,
    most_workers,
    nodes_for,
    share_out,
)
from lipfed_flwr.server.plan import Plan

ClientResources = dict[str, Any]


def start_ray(plans: list[Plan], console: Console) -> tuple[int, ClientResources]:
    """Return the number of Flower's nodes, and what each of its workers takes."""
    clients = max(plan.stacks for plan in plans)
    threads = max(plan.settings.threads for plan in plans)
    if address := plans[0].settings.ray_address:
        return _join(address, plans, clients, threads, console)

    gpus = gpus_for(plans)
    needed = max(plan.training_bytes for plan in plans)
    at_once = plans[0].settings.parallel_clients
    shares = share_out(clients, usable_cores(), threads, at_once, gpus, needed)
    line = f"Starting Flower's Ray engine: {shares.workers} clients at once"
    if gpus:
        free = ", ".join(f"{gpu.free / 1e9:.1f}" for gpu in gpus)
        line += f" on {len(gpus)} GPU(s) with {free} GB free. parallel-clients sets the number"
    console.say(line)
    _start_own(num_cpus=shares.workers, num_gpus=len(gpus))
    return shares.nodes, {"num_cpus": 1, "num_gpus": shares.gpus_per_worker}


def _join(
    address: str, plans: list[Plan], clients: int, threads: int, console: Console
) -> tuple[int, ClientResources]:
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
        raise InputError(
            f"device is cuda, but the cluster at {address} has no GPU. Set it to auto."
        )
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
    nodes = workers if at_once else nodes_for(clients, workers)
    return nodes, {"num_cpus": width, "num_gpus": gpu_share(workers, gpus)}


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


def _start_own(**resources: Any) -> None:
    """Ray's daemons get the launcher's scratch folder as their home. Its workers get the real one."""
    homes = ("HOME", "USERPROFILE")
    real = {name: os.environ.get(name, str(Path.home())) for name in homes}
    os.environ |= dict.fromkeys(homes, os.environ["RAY_TMPDIR"])
    ray.init("local", include_dashboard=False, runtime_env={"env_vars": real}, **resources)
    os.environ |= real
