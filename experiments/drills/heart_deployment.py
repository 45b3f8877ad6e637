"""The four heart hospitals as four SuperNodes. One is killed mid-run, and is started again.

    python -m experiments.drills.heart_deployment OUT

Each node gets a copy of its own file alone and, where the machine allows it, a network namespace of
its own, on a bridge that leads nowhere else. The model must equal that of a simulation.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import lipfed_flwr
from experiments.common.local_deployment import LocalDeployment
from experiments.common.profiles import settings_of

HEART = settings_of("reduced", "heart")
SETTINGS = HEART | {"method": "scaffold+lipfed", "rounds": 4, "num_clients": 4}
UNSHARE = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
BRIDGE = "10.77.0.1"


def shell(script: str, *prefix: str) -> None:
    subprocess.run([*prefix, "sh", "-ec", script], check=True)


def can_isolate() -> bool:
    probe = "ip link add lab type bridge && ip link add one type veth peer name two"
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        return False
    return subprocess.run([*UNSHARE, "sh", "-c", probe], capture_output=True).returncode == 0


def own_network(number: int, stack: ExitStack) -> list[str]:
    """Make a namespace on the bridge, and return the words that run a command in it."""
    holder = subprocess.Popen(
        ["unshare", "--net", "sh", "-c", "echo; exec cat"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    stack.enter_context(holder).stdout.readline()
    shell(f"ip link add to{number} type veth peer name eth0 netns {holder.pid}")
    shell(f"ip link set to{number} master lab up")
    enter = ["nsenter", "--target", str(holder.pid), "--net"]
    address = f"10.77.0.{number + 2}/24"
    shell(f"ip link set lo up; ip addr add {address} dev eth0; ip link set eth0 up", *enter)
    return enter


def deploy(out: Path, is_isolated: bool) -> lipfed_flwr.Run:
    if is_isolated:
        shell("ip link set lo up; ip link add lab type bridge")
        shell(f"ip addr add {BRIDGE}/24 dev lab; ip link set lab up")
    with ExitStack() as stack:
        files = sorted(HEART["data"].glob("*.data"))
        networks = [own_network(k, stack) if is_isolated else [] for k in range(len(files))]
        lab = stack.enter_context(
            LocalDeployment(out / "lab", BRIDGE if is_isolated else "127.0.0.1")
        )
        nodes = {}
        for file, network in zip(files, networks, strict=True):
            copy = shutil.copy(file, lab.add_site(file.stem))
            nodes[file.stem] = {"data": copy}, network
            lab.start_node(file.stem, *nodes[file.stem])

        config = {name: value for name, value in SETTINGS.items() if name != "data"}
        run = lab.start_run(config | {"out": out / "deployed"})
        while (
            run.poll() is None and not (out / "deployed/checkpoints/round-2.safetensors").exists()
        ):
            time.sleep(0.5)
        time.sleep(4)  # well into round three
        lab.kill(victim := files[-1].stem)
        print(f"Killed {victim}, and starting it again", flush=True)
        lab.start_node(victim, *nodes[victim], restarts=True)
        run.wait(1200)
        print(lab.log("run"))
    return lipfed_flwr.Run(out / "deployed")


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new folder for the runs")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args(words)

    out, is_isolated = options.out.absolute(), options.isolated
    if not is_isolated and can_isolate():
        os.execvp("unshare", [*UNSHARE, sys.executable, *sys.orig_argv[1:], "--isolated"])
    print("Each node has its own network namespace" if is_isolated else "All nodes are on loopback")
    deployed = deploy(out, is_isolated)
    simulated = lipfed_flwr.run(out=out / "simulated", quiet=True, **SETTINGS)
    ours, theirs = (run.path / "model.safetensors" for run in (deployed, simulated))
    is_same = ours.exists() and ours.read_bytes() == theirs.read_bytes()
    print(f"Status: {deployed.status}. Same bits as the simulation: {is_same}.")
    sys.exit(not is_same)


if __name__ == "__main__":
    main()
