"""What more clients cost, when they divide the same data. Run it on a quiet machine.

python -m experiments.benchmarks.many_clients
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import psutil

import lipfed_flwr
from experiments.common.measuring import LIPFED, peak_gb, watch
from experiments.common.paths import RESULTS

COMMON = "run --quiet --method fedavg --divide-test --local-epochs 1"
LENET = "--dataset mnist --rounds 4"
RESNET = "--dataset sample --model resnet18 --rounds 1 --batch-size 256"
CASES = [("lenet", 10), ("lenet", 100), ("lenet", 1000), ("resnet18", 10), ("resnet18", 50)]


def is_the_server(process: psutil.Process) -> bool:
    return "lipfed_flwr.engines.ray.driver" in process.cmdline()


def measure(model: str, clients: int) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as folder:
        words = f"{COMMON} {LENET if model == 'lenet' else RESNET} --num-clients {clients}"
        watched = {} if model == "lenet" else {"counts": is_the_server, "every": 0.25}
        samples = watch([*LIPFED, *words.split(), "--out", folder], **watched)
        seconds = lipfed_flwr.Run(folder).rounds["seconds"].median()
    row = {"model": model, "clients": clients, "round_seconds": round(float(seconds), 2)}
    print(row := row | {"peak_gb": peak_gb(samples)}, flush=True)
    return row


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--csv", type=Path, default=RESULTS / "many_clients.csv")
    options = parser.parse_args(words)

    pd.DataFrame([measure(*case) for case in CASES]).to_csv(options.csv, index=False)


if __name__ == "__main__":
    main()
