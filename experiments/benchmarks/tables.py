"""The manual's tables of time and memory."""

import pandas as pd

from experiments.common.cells import markdown, read

CONTENDERS = {
    "ours": "**FedAvg**",
    "ours-lipfed": "LipFed",
    "ours-levelup": "levelup",
    "ours-fresh": "FedAvg with `noise-fresh`",
    "ours-ray": "FedAvg with `engine = ray`",
    "ours-flwr-run": "FedAvg through `flwr run`",
    "ours-no-kernels": "FedAvg with `cpu-kernels = false`",
    "plain": "Peer: a plain PyTorch loop, one process per core",
    "pfl": "Peer: pfl 0.6.0, one process per core",
    "flower-cached": "Peer: stock Flower on Ray, tensors cached",
    "flower-tutorial": "Peer: stock Flower on Ray, with a DataLoader",
}
SCALE = {
    "bare": "The bare `lipfed run`",
    "rows-tenth": "ACSIncome, 112,000 rows in 46 files",
    "rows-whole": "The same, 1.1 million rows",
    "codes": "Five columns of 1,000 codes, 100,000 rows",
    "100-clients": "100 clients of 60 rows",
    "1000-clients": "1,000 clients of 60 rows",
}
AT_SCALE = CONTENDERS | {"ours": "**LipFed**", "ours-ray": "LipFed with `engine = ray`"}


def medians(name: str, *keys: str) -> pd.DataFrame:
    turns = read(name).groupby(list(keys), sort=False)
    return turns.median().assign(turns=turns.size())


def speed() -> str:
    rows, found = [], medians("speed", "work", "contender")
    for work in found.index.unique("work"):
        plain = found.loc[work].loc["plain"]
        for name in (name for name in CONTENDERS if (work, name) in found.index):
            r = found.loc[work].loc[name]
            time = [f"{r.seconds:.0f}", f"{r.seconds / plain.seconds:.2f}"]
            memory = [f"{r.peak_gb:.2f}", f"{r.peak_gb / plain.peak_gb:.2f}"]
            first = f"`{work}`" if name == "ours" else ""
            rows.append(
                [first, CONTENDERS[name], f"{r.turns:.0f}", *time, *memory, f"{r.accuracy:.1%}"]
            )
    header = ["Seconds", "÷ the loop's", "Peak GB", "÷ the loop's", "Accuracy"]
    return markdown(["Model", "Contender", "Turns", *header], rows)


def scale() -> str:
    rows, found = [], medians("scale", "work", "contender")
    for work, title in SCALE.items():
        for name in (name for name in AT_SCALE if (work, name) in found.index):
            r = found.loc[work].loc[name]
            figures = [
                f"{r.turns:.0f}",
                f"{r.seconds:.1f}",
                f"{r.peak_gb:.2f}",
                f"{r.accuracy:.1%}",
            ]
            rows.append([title if name == "ours" else "", AT_SCALE[name], *figures])
    return markdown(["Work", "Contender", "Turns", "Seconds", "Peak GB", "Accuracy"], rows)


def server_memory() -> str:
    rows = [[str(r.clients), f"{r.peak_gb:.2f}"] for r in read("server_memory").itertuples()]
    return markdown(["Clients", "Server's peak GB"], rows)


def deployed_round() -> str:
    ours, stock = read("deployed_round").mean()
    row = [f"{ours:.1f}", f"{stock:.1f}", f"{ours / stock:.2f}"]
    return markdown(["Ours (s)", "Stock Flower (s)", "Ratio"], [row])


def sweep_memory() -> str:
    memory = read("sweep_memory")
    return markdown(
        ["Runs", *(f"{run - 4} to {run}" for run in memory["after_run"])],
        [["Peak GB", *(f"{gb:.2f}" for gb in memory["gb"])]],
    )
