"""A deployed round of ResNet-18 on three SuperNodes, with and without secure aggregation.

    python -m experiments.benchmarks.secure_round

Each node takes `--steps` steps on 64 images. Masks cost the same however long it trains, so fewer steps
raise the ratio. On two cores it takes about four minutes, and two more for each further round.
`seconds` needs a quiet machine. So does the CPU time of all processes, since Flower's keep polling while
they wait. That of the nodes' turns does not: it covers training, masking, storing the reply and handing
it to the SuperNode.
"""

import argparse
import signal
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import pandas as pd
import psutil

import lipfed_flwr
from experiments.common.local_deployment import LocalDeployment
from experiments.common.paths import RESULTS
from lipfed_flwr.storage.run_folder import CHECKPOINTS, SUMMARY, read_summary

SETTINGS = {"method": "fedavg", "model": "resnet18", "batch_size": 64}
SETTINGS |= {"evaluate_every": 1000, "divide_test": True}


def cpu_seconds() -> pd.Series:
    """Of what this process has started, with their children that have ended."""
    used = pd.Series({"cpu_of_turns": 0.0, "cpu_of_all": 0.0})
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            is_turn = "multiprocessing.forkserver" in " ".join(process.cmdline())
            used += [sum(process.cpu_times()[:4]) * counts for counts in (is_turn, True)]
    return used


def has_trained(out: Path, rounds: int) -> bool:
    return (out / SUMMARY).exists() and read_summary(out)["rounds_completed"] >= rounds


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--csv", type=Path, default=RESULTS / "secure_round.csv")
    options = parser.parse_args(words)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or `timeout` would leave the nodes

    sites, rows = ["0", "1", "2"], {}
    with tempfile.TemporaryDirectory() as name, LocalDeployment(folder := Path(name), sites) as lab:
        for site in sites:
            lab.add_site(site, partition_id=int(site), num_partitions=3)
            lab.register(site)
        lab.pin_roster(sites)
        for site in sites:
            lab.start_node(site)
        for kind in ("plain", "secure"):
            print(f"Starting the {kind} run", flush=True)
            own = {"rounds": options.rounds, "local_steps": options.steps}
            own["secure_aggregation"] = kind == "secure"
            run = lab.start_run(SETTINGS | own | {"out": (out := folder / kind)})
            lab.wait_until((out / CHECKPOINTS).exists, "run", 3600)  # the first is before round one
            before = cpu_seconds()
            lab.wait_until(partial(has_trained, out, options.rounds), "run", 3600)
            rows[kind] = (cpu_seconds() - before) / options.rounds
            run.wait()
            seconds = lipfed_flwr.Run(out).rounds["seconds"]
            rows[kind]["seconds"] = seconds.mean()
            print(f"Its rounds took {seconds.tolist()} s", flush=True)
    table = pd.DataFrame(rows).T
    table.round(1).to_csv(options.csv, index_label="round")
    print(f"{table}\nSecure over plain:\n{table.loc['secure'] / table.loc['plain']}")


if __name__ == "__main__":
    main()
