"""A deployed round on three SuperNodes, ours and stock Flower's. Run it on a quiet machine.

    python -m experiments.benchmarks.deployed_round

Both train LeNet for one epoch on 2,000 images a node, and score 1,000. The first round is left out.
Our nodes run through `lipfed start`, with secure aggregation.
Stock Flower reads MNIST from `$LIPFED_DATA_DIR`.
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd

import lipfed_flwr
from experiments.common.local_deployment import LocalDeployment
from experiments.common.paths import RESULTS

SETTINGS = {
    "method": "fedavg",
    "local_epochs": 1,
    "learning_rate": 0.03,
    "secure_aggregation": True,
}
STOCK_APP = Path(__file__).with_name("stock-app")


@contextmanager
def deployment(runs_bundles: bool) -> Iterator[LocalDeployment]:
    sites = ["0", "1", "2"]
    with tempfile.TemporaryDirectory() as folder, LocalDeployment(Path(folder), sites) as lab:
        for site in sites:
            lab.add_site(site, partition_id=int(site), num_partitions=3)
            lab.register(site)
        lab.pin_roster(sites)
        for site in sites:
            lab.start_node(site, runs_bundles)
        yield lab


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--csv", type=Path, default=RESULTS / "deployed_round.csv")
    options = parser.parse_args(words)

    with deployment(runs_bundles=False) as lab:
        lab.start_run(SETTINGS | {"rounds": options.rounds, "out": lab.folder / "ours"}).wait()
        ours = lipfed_flwr.Run(lab.folder / "ours").rounds["seconds"]
    with deployment(runs_bundles=True) as lab:
        lab.start_run({"rounds": options.rounds, "out": lab.folder / "times"}, STOCK_APP).wait()
        stock = np.diff(np.loadtxt(lab.folder / "times"))
    rounds = pd.DataFrame({"ours": ours, "stock": stock}).iloc[1:]
    rounds.round(1).to_csv(options.csv, index=False)
    print(f"{rounds}\nRatio of the means: {rounds['ours'].mean() / rounds['stock'].mean():.2f}")


if __name__ == "__main__":
    main()
