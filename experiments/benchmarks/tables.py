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
STUDIES = {
    "lipfed": "A table, with `lipfed`",
    "mixed": "The same, with `mixed+adapt`",
    "private": "The same, with a private model",
    "text": "3,000 sentences",
    "speech": "1,500 clips, for two rounds",
}
INTERFACES = {"command": "Command", "python": "Python", "flwr-run": "`flwr run`", "nodes": "Nodes"}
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
            memory = [f"{r.peak_gb:.2f}"]
            first = f"`{work}`" if name == "ours" else ""
            rows.append(
                [first, CONTENDERS[name], f"{r.turns:.0f}", *time, *memory, f"{r.accuracy:.1%}"]
            )
    header = ["Seconds", "÷ the loop's", "Peak GB", "Accuracy"]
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


def interfaces() -> str:
    seconds = medians("interfaces", "work", "interface")["seconds"]
    rows = [
        [title, *(f"{seconds[work, name]:.1f}" for name in INTERFACES)]
        for work, title in STUDIES.items()
    ]
    return markdown(["Study", *INTERFACES.values()], rows)
