"""Print the tables of docs/results.md from the files in `results/`. A test keeps them in step."""

from pathlib import Path

import pandas as pd

from lipfed_flwr.fairness.intervals import Estimate
from lipfed_flwr.results.tables import estimate_text

RESULTS = Path(__file__).with_name("results")
COLUMNS = {
    "accuracy": "Accuracy (%)",
    "subgroup_discrepancy": "Subgroup discrepancy",
    "worst_client_accuracy": "Worst client (%)",
    "worst_subgroup_tpr": "Worst subgroup (%)",
}


def read(name: str) -> pd.DataFrame:
    return pd.read_csv(RESULTS / f"{name}.csv")


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def figures(runs: pd.DataFrame, sign: str = "") -> list[str]:
    return [estimate_text(metric, Estimate.of(runs[metric]), sign) for metric in COLUMNS]


def floor(runs: pd.DataFrame) -> str:
    return f"{runs['sampling_floor'].mean():.3f}"


def paired(*names: str) -> str:
    rows = []
    for name in names:
        runs = read(name).set_index(["method", "seed"])
        fedavg, lipfed = (
            runs.loc[method].drop(columns="status") for method in ("fedavg", "lipfed")
        )
        change = lipfed["subgroup_discrepancy"].mean() / fedavg["subgroup_discrepancy"].mean() - 1
        difference = figures(lipfed - fedavg, sign="+")
        difference[1] += f" ({change:+.1%})"
        rows += [
            [f"`{name}`", "FedAvg", *figures(fedavg), floor(fedavg)],
            ["", "LipFed", *figures(lipfed), floor(lipfed)],
            ["", "difference", *difference, ""],
        ]
    return markdown(["Data", "Method", *COLUMNS.values(), "Floor"], rows)


def single(title: str, runs: dict[str, pd.DataFrame]) -> str:
    rows = [[f"`{name}`", *figures(run), floor(run)] for name, run in runs.items()]
    return markdown([title, *COLUMNS.values(), "Floor"], rows)


def tables() -> list[str]:
    sample = dict(iter(read("sample").groupby("method", sort=False)))
    real = ("acs-income", "acs-employment", "fer2013", "utkface", "utkface-resnet18")
    large = [
        [
            f"{r.rows:,}",
            str(r.seconds),
            f"{r.peak_gb:.2f}",
            f"{r.accuracy:.1%}",
            f"{r.pooled_accuracy:.1%}",
        ]
        for r in read("large_table").itertuples()
    ]
    memory = read("sweep_memory")
    return [
        paired("mnist", "fashion-mnist"),
        single("Method", sample),
        single("Sweep", {name: read(name) for name in real}),
        paired("heart"),
        markdown(["Rows", "Seconds", "Peak GB", "FedAvg", "scikit-learn, pooled"], large),
        markdown(
            ["Runs", *(f"{run - 4} to {run}" for run in memory["after_run"])],
            [["Peak GB", *(f"{gb:.2f}" for gb in memory["gb"])]],
        ),
    ]


if __name__ == "__main__":
    print("\n".join(tables()))
