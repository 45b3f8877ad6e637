"""The manual's tables of time and memory."""

import pandas as pd

from experiments.common.cells import markdown, read

CONTENDERS = {
    "ours": "**lipfed-flwr, FedAvg**",
    "ours-lipfed": "lipfed-flwr, LipFed",
    "ours-levelup": "lipfed-flwr, levelup",
    "ours-no-kernels": "lipfed-flwr, FedAvg with `cpu-kernels = false`",
    "plain": "A plain PyTorch loop, one process per core",
    "pfl": "pfl 0.6.0, one process per core",
    "flower-cached": "Stock Flower on Ray, tensors cached",
    "flower-tutorial": "Stock Flower on Ray, with a transform and a DataLoader",
}


def speed(name: str) -> str:
    means = read(name).groupby("contender", sort=False).mean()
    ours = means.loc["ours"]
    rows = [
        [
            CONTENDERS[contender],
            f"{r.seconds:.0f}",
            f"{ours.seconds / r.seconds:.2f}",
            f"{r.peak_gb:.2f}",
            f"{ours.peak_gb / r.peak_gb:.2f}",
            f"{r.accuracy:.2%}",
        ]
        for contender, r in means.iterrows()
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


def large_table() -> str:
    rows = [
        [
            f"{r.rows:,}",
            str(r.seconds),
            f"{r.peak_gb:.2f}",
            f"{r.accuracy:.1%}",
            f"{r.pooled_accuracy:.1%}",
        ]
        for r in read("large_table").itertuples()
    ]
    return markdown(["Rows", "Seconds", "Peak GB", "FedAvg", "scikit-learn, pooled"], rows)


def sweep_memory() -> str:
    memory = read("sweep_memory")
    return markdown(
        ["Runs", *(f"{run - 4} to {run}" for run in memory["after_run"])],
        [["Peak GB", *(f"{gb:.2f}" for gb in memory["gb"])]],
    )
