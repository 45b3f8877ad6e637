"""A deployed round on three SuperNodes, ours and stock Flower's. Run it on a quiet machine.

    python -m experiments.benchmarks.deployed_round

Both train LeNet for one epoch on 2,000 images a node, and score 1,000. The first round is left out.
Stock Flower reads MNIST from `$LIPFED_DATA_DIR`.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

import lipfed_flwr
from experiments.common.local_deployment import LocalDeployment
from experiments.common.paths import RESULTS

SETTINGS = {"method": "fedavg", "local_epochs": 1, "learning_rate": 0.03}
STOCK_APP = Path(__file__).with_name("stock-app")


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--csv", type=Path, default=RESULTS / "deployed_round.csv")
    options = parser.parse_args(words)

    sites = ["0", "1", "2"]
    with tempfile.TemporaryDirectory() as name, LocalDeployment(folder := Path(name), sites) as lab:
        for site in sites:
            lab.add_site(site, partition_id=int(site), num_partitions=3)
            lab.register(site)
            lab.start_node(site, runs_bundles=True)
        lab.start_run(SETTINGS | {"rounds": options.rounds, "out": folder / "ours"}).wait()
        lab.start_run({"rounds": options.rounds, "out": folder / "stock.txt"}, STOCK_APP).wait()
        rounds = pd.DataFrame(
            {
                "ours": lipfed_flwr.Run(folder / "ours").rounds["seconds"],
                "stock": np.diff(np.loadtxt(folder / "stock.txt")),
            }
        ).iloc[1:]
    rounds.round(1).to_csv(options.csv, index=False)
    print(f"{rounds}\nRatio of the means: {rounds['ours'].mean() / rounds['stock'].mean():.2f}")


if __name__ == "__main__":
    main()
