"""Print the manual's tables from the files in `results/`. A test keeps them in step."""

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

CONTENDERS = {
    "ours": "**lipfed-flwr, FedAvg**",
    "ours-lipfed": "lipfed-flwr, LipFed",
    "ours-no-kernels": "lipfed-flwr, FedAvg with `cpu-kernels = false`",
    "plain": "A plain PyTorch loop, one process per core",
    "pfl": "pfl 0.6.0, one process per core",
    "flower-cached": "Stock Flower on Ray, tensors cached",
    "flower-tutorial": "Stock Flower on Ray, with a transform and a DataLoader",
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


def privacy(plain: str, prefix: str) -> list[list[str]]:
    """Each budget's figures, and how far they lie from LipFed's without noise on the same seeds."""
    exact = read(plain).query("method == 'lipfed'").set_index("seed")
    rows = [[f"`{plain}`", "no noise", "", *figures(exact), "", ""]]
    for name, setting in (("per-round", "dp-epsilon"), ("total", "dp-total-epsilon")):
        for value, runs in read(f"{prefix}privacy-{name}").set_index("seed").groupby(setting):
            changes = figures(runs[list(COLUMNS)] - exact[list(COLUMNS)], sign="+")[:2]
            spent = f"{runs['dp_epsilon_spent'].max():g}"
            budget = f"{value:g} {'in total' if name == 'total' else 'a round'}"
            rows.append(["", budget, spent, *figures(runs), *changes])
    return rows


def speed() -> str:
    means = read("speed-cpu").groupby("contender", sort=False).mean()
    ours = means.loc["ours"]
    rows = [
        [
            CONTENDERS[name],
            f"{r.seconds:.0f}",
            f"{ours.seconds / r.seconds:.2f}",
            f"{r.peak_gb:.2f}",
            f"{ours.peak_gb / r.peak_gb:.2f}",
            f"{r.accuracy:.2%}",
        ]
        for name, r in means.iterrows()
    ]
    return markdown(["Contender", "Seconds", "Ours ÷ it", "Peak GB", "Ours ÷ it", "Accuracy"], rows)


def many_clients() -> list[str]:
    runs = read("many_clients")
    lenet, resnet = (runs[runs["model"] == name] for name in ("lenet", "resnet18"))
    added = 1000 * lenet["round_seconds"].diff() / lenet["clients"].diff()
    rows = [
        [
            f"{r.clients:,}",
            f"{r.round_seconds:.1f}",
            "" if pd.isna(ms) else f"{ms:.0f}",
            f"{r.peak_gb:.2f}",
        ]
        for r, ms in zip(lenet.itertuples(), added, strict=True)
    ]
    return [
        markdown(["Clients", "Seconds a round", "ms per added client", "Peak GB"], rows),
        markdown(
            ["Clients", "Server's peak GB"],
            [[str(r.clients), f"{r.peak_gb:.2f}"] for r in resnet.itertuples()],
        ),
    ]


def deployed_round() -> str:
    ours, stock = read("deployed_round").mean()
    row = [f"{ours:.1f}", f"{stock:.1f}", f"{ours / stock:.2f}"]
    return markdown(["Ours (s)", "Stock Flower (s)", "Ratio"], [row])


def tables() -> list[str]:
    sample = dict(iter(read("sample").groupby("method", sort=False)))
    real = ("acs-income", "acs-employment", "fer2013", "utkface")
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
        single("Method", dict(iter(read("utkface-resnet18").groupby("method")))),
        paired("heart"),
        markdown(
            [
                "Data",
                "Epsilon",
                "Spent",
                *COLUMNS.values(),
                "Change in accuracy",
                "Change in discrepancy",
            ],
            privacy("mnist", "") + privacy("fashion-mnist", "fashion-"),
        ),
        markdown(["Rows", "Seconds", "Peak GB", "FedAvg", "scikit-learn, pooled"], large),
        markdown(
            ["Runs", *(f"{run - 4} to {run}" for run in memory["after_run"])],
            [["Peak GB", *(f"{gb:.2f}" for gb in memory["gb"])]],
        ),
        speed(),
        *many_clients(),
        deployed_round(),
    ]


if __name__ == "__main__":
    print("\n".join(tables()))
