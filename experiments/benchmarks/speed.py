"""The same work through each contender, in turns. Run it on a quiet machine.

    python -m experiments.benchmarks.speed [--device cuda] [--turns 2] [--only ours,pfl]

The work is FedAvg on MNIST in the reduced profile, with all ten clients scored after every round.
MNIST must lie in `$LIPFED_DATA_DIR`. pfl is left out unless it is installed.
"""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import pandas as pd

import lipfed_flwr
from experiments.common.measuring import LIPFED, peak_gb, watch
from experiments.common.paths import RESULTS

PEERS = "experiments.benchmarks.peers"
REDUCED = "run --quiet --dataset mnist --model lenet --local-epochs 2 --learning-rate 0.03"
CONTENDERS = {
    "ours": [*LIPFED, *REDUCED.split(), "--method=fedavg"],
    "ours-lipfed": [*LIPFED, *REDUCED.split(), "--method=lipfed"],
    "ours-levelup": [*LIPFED, *REDUCED.split(), "--method=levelup"],
    "plain": [sys.executable, "-m", f"{PEERS}.plain_pytorch"],
    "pfl": [sys.executable, "-m", f"{PEERS}.with_pfl"],
    "flower-cached": [sys.executable, "-m", f"{PEERS}.stock_flower"],
    "flower-tutorial": [sys.executable, "-m", f"{PEERS}.stock_flower", "--loader=tutorial"],
    "ours-no-kernels": [*LIPFED, *REDUCED.split(), "--method=fedavg", "--cpu-kernels=false"],
}


def measure(name: str, device: str, rounds: int) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        command = [*CONTENDERS[name], f"--device={device}", f"--rounds={rounds}"]
        is_ours = name.startswith("ours")
        samples = watch([*command, f"--out={folder}"] if is_ours else command, output)
        output.seek(0)
        printed = output.read().split()
        accuracy = lipfed_flwr.Run(folder).metrics["accuracy"] if is_ours else float(printed[-1])
    seconds = round(samples[-1][0], 1)
    return {
        "contender": name,
        "seconds": seconds,
        "peak_gb": peak_gb(samples),
        "accuracy": accuracy,
    }


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--turns", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", default=",".join(CONTENDERS))
    parser.add_argument("--csv", type=Path, help="default: results/speed-DEVICE.csv")
    options = parser.parse_args(words)
    names = [name for name in options.only.split(",") if name != "pfl" or find_spec("pfl")]
    rows = []
    for turn in range(1, options.turns + 1):
        for name in names:
            rows.append({"turn": turn} | measure(name, options.device, options.rounds))
            print(rows[-1], flush=True)
            file = options.csv or RESULTS / f"speed-{options.device}.csv"
            pd.DataFrame(rows).to_csv(file, index=False)
    means = pd.DataFrame(rows).drop(columns="turn").groupby("contender", sort=False).mean()
    print(f"\n{names[0]} as a multiple of each contender:\n{(means.iloc[0] / means).round(3)}")


if __name__ == "__main__":
    main()
