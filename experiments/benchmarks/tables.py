"""The manual's tables of time and memory."""

import pandas as pd

from experiments.common.cells import markdown, read

CONTENDERS = {
    "ours": "**FedAvg**",
    "ours-lipfed": "LipFed",
    "ours-levelup": "levelup",
    "ours-fresh": "FedAvg with `noise-fresh`",
    "ours-ray": "FedAvg with `engine = ray`",
    "ours-no-kernels": "FedAvg with `cpu-kernels = false`",
    "plain": "Peer: a plain PyTorch loop, one process per core",
    "pfl": "Peer: pfl 0.6.0, one process per core",
    "flower-cached": "Peer: stock Flower on Ray, tensors cached",
    "flower-tutorial": "Peer: stock Flower on Ray, with a DataLoader",
}
# What each work is, and the figure that is shown for it.
SCALE = {
    "rows-tenth": ("ACSIncome, 112,000 rows in 46 files", "seconds", "s"),
    "rows-whole": ("The same, 1.1 million rows", "seconds", "s"),
    "small-files": ("A dry run on 1,000 small site files", "cpu_seconds", "CPU s"),
    "codes": ("Five columns of 1,000 codes, 100,000 rows", "peak_gb", "GB"),
    "1000-clients": ("Each added client, from 100 to 1,000", "added_ms", "ms a round"),
}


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
    rows, found = [], medians("scale", "work")
    fewer = found.loc["100-clients", "round_seconds"]
    found["added_ms"] = 1000 * (found["round_seconds"] - fewer) / 900
    for work, (name, figure, unit) in SCALE.items():
        r = found.loc[work]
        accuracy = f"{r.accuracy:.1%}" if pd.notna(r.accuracy) else ""
        rows.append([name, f"{r[figure]:.3g} {unit}", f"{r.turns:.0f}", accuracy])
    return markdown(["Work", "Takes", "Turns", "Accuracy"], rows)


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
