"""A deployed round of ResNet-18 on three SuperNodes, with and without secure aggregation.

    python -m experiments.benchmarks.secure_round

Each node trains for one epoch on 2,000 images. The CPU time is that of the server, the proxy and
all nodes together, from the end of the first round to the end of the last.
"""

import argparse
import os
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
from lipfed_flwr.storage.run_folder import SUMMARY, read_summary

SETTINGS = {"method": "fedavg", "model": "resnet18", "local_epochs": 1, "batch_size": 64}
SETTINGS |= {"evaluate_every": 1000, "divide_test": True}


def cpu_seconds() -> float:
    """Of all that this process has started, with their children that have ended."""
    total = 0.0
    for process in psutil.Process(os.getpid()).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def has_trained(out: Path, rounds: int) -> bool:
    return (out / SUMMARY).exists() and read_summary(out)["rounds_completed"] >= rounds


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--csv", type=Path, default=RESULTS / "secure_round.csv")
    options = parser.parse_args(words)

    sites, rows = ["0", "1", "2"], {}
    with tempfile.TemporaryDirectory() as name, LocalDeployment(folder := Path(name), sites) as lab:
        for site in sites:
            lab.add_site(site, partition_id=int(site), num_partitions=3)
            lab.register(site)
        lab.pin_roster(sites)
        for site in sites:
            lab.start_node(site)
        for kind in ("plain", "secure"):
            own = {"rounds": options.rounds, "secure_aggregation": kind == "secure"}
            run, used = lab.start_run(SETTINGS | own | {"out": folder / kind}), []
            for rounds in (1, options.rounds):
                lab.wait_until(partial(has_trained, folder / kind, rounds), "run", 3600)
                used.append(cpu_seconds())
            run.wait()
            rows[kind] = {
                "seconds": lipfed_flwr.Run(folder / kind).rounds["seconds"].iloc[1:].mean(),
                "cpu_seconds": (used[1] - used[0]) / (options.rounds - 1),
            }
    table = pd.DataFrame(rows).T
    table.round(1).to_csv(options.csv, index_label="round")
    print(f"{table}\nSecure over plain:\n{table.loc['secure'] / table.loc['plain']}")


if __name__ == "__main__":
    main()
