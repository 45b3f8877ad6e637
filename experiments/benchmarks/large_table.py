"""Time, memory and accuracy on a large table, at a tenth of its rows and at the whole.

    python -m experiments.benchmarks.large_table FOLDER OUT

FOLDER has one CSV per state, with the ten features of ACSIncome and the label PINCP. Run it on a
quiet machine. It needs scikit-learn, which is fitted on the same training rows, pooled.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

import lipfed_flwr
from experiments.common.measuring import LIPFED, watch
from experiments.common.paths import RESULTS
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.data.loading import open_data


def pooled_accuracy(run: lipfed_flwr.Run) -> float:
    """Return the mean accuracy over the sites of scikit-learn's model, on the run's own split."""
    data = open_data(resolve_settings(run.settings), Console.for_user(quiet=True))
    train, test = (
        [
            next(data.examples(run.task, k, split).in_order(10**9))
            for k in range(len(run.task.clients))
        ]
        for split in ("train", "evaluate")
    )
    features, labels, _ = map(np.concatenate, zip(*train, strict=True))
    model = LogisticRegression(max_iter=1000).fit(features, labels)
    return float(np.mean([model.score(site.features, site.labels) for site in test]))


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="one CSV file per state")
    parser.add_argument("out", type=Path, help="a new folder for the runs")
    parser.add_argument("--csv", type=Path, default=RESULTS / "large_table.csv")
    options = parser.parse_args(words)

    whole, out = options.folder, options.out
    (out / "tenth-data").mkdir(parents=True)
    for file in whole.glob("*.csv"):
        header, *lines = file.read_text().splitlines(keepends=True)
        (out / "tenth-data" / file.name).write_text(header + "".join(lines[::10]))

    rows = []
    for name, folder in (("tenth", out / "tenth-data"), ("whole", whole)):
        settings = ["--dataset=table", f"--data={folder}", "--label=PINCP", "--method=fedavg"]
        settings.append("--engine=ray")  # or the two sizes might get different engines
        samples = watch([*LIPFED, "run", *settings, "--quiet", f"--out={out / name}"])
        run = lipfed_flwr.Run(out / name)
        rows.append(
            {
                "size": name,
                "rows": sum(file.read_bytes().count(b"\n") - 1 for file in folder.glob("*.csv")),
                "seconds": round(samples[-1][0]),
                "peak_gb": round(max(gb for _, gb in samples), 2),
                "accuracy": run.metrics["accuracy"],
                "pooled_accuracy": pooled_accuracy(run),
            }
        )
    pd.DataFrame(rows).to_csv(options.csv, index=False)


if __name__ == "__main__":
    main()
