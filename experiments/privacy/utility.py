"""Accuracy, the worst subgroup and the discrepancy against epsilon, for FedAvg and LipFed.

Every arm takes the best of its tries on validation data, and then runs on test data. Rows are stored
as they come, so the command can be stopped and repeated. The data must lie in `$LIPFED_DATA_DIR`.
"""

import argparse
import json
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

import lipfed_flwr
from experiments.common.charts import TITLES
from experiments.common.measuring import add_row
from experiments.common.paths import CHECKOUT, RESULTS
from experiments.privacy import opacus_fedavg
from lipfed_flwr.api.simulate import simulate
from lipfed_flwr.config.resolve import default_data_dir, resolve_settings
from lipfed_flwr.core.console import Console

METRICS = ("accuracy", "worst_subgroup_tpr", "subgroup_discrepancy")
SEEDS, TUNING_SEED, NONE = (0, 1, 2), 100, float("inf")
EPSILONS = (1, 3, 8, NONE)
DATA: dict[str, dict[str, Any]] = {
    "acs-income": {"dataset": "acs-income", "group_by": "sex", "batch_size": 512},
    "digits": {"dataset": "images", "data": "digits", "image_size": 64, "batch_size": 256}
    | {"model": "timm:resnet18.a1_in1k", "freeze_backbone": True, "rounds": 10},
}
RATES = {"acs-income": (0.1, 0.3, 1, 3), "digits": (0.03, 0.1, 0.3, 1, 3)}
# The statistics' share of epsilon. FedAvg needs only the sizes.
SHARES = {"fedavg": 0.05, "lipfed": 0.25}


class Rows:
    """The stored results. Asking for one that is missing makes it."""

    def __init__(self, file: Path) -> None:
        self.file = file

    def get(self, data: str, method: str, epsilon: float, seed: int, **changes: Any) -> pd.Series:
        side = "validation" if seed == TUNING_SEED else "test"
        key = {"data": data, "method": method, "epsilon": epsilon, "side": side, "seed": seed}
        key["changes"] = json.dumps(changes)
        if self.file.exists():
            stored = pd.read_csv(self.file)
            if len(found := stored[(stored[[*key]] == pd.Series(key)).all(axis=1)]):
                return found.iloc[0]
        settings = DATA[data] | changes | {"evaluate_on": side, "seed": seed}
        add_row(self.file, row := key | measured(method, epsilon, settings))
        return pd.Series(row)

    def best_rate(self, data: str, method: str, epsilon: float) -> float:
        def accuracy(rate: float) -> float:
            return round(
                self.get(data, method, epsilon, TUNING_SEED, learning_rate=rate).accuracy, 4
            )

        return max(RATES[data], key=accuracy)


def measured(method: str, epsilon: float, settings: dict[str, Any]) -> dict[str, float]:
    if "data" in settings:
        settings["data"] = Path(default_data_dir(), settings["data"])
    # A huge budget for the statistics alone gives a plain run the private one's split.
    settings |= {"dp_total_epsilon": 1e9, "evaluate_every": 1000, "parallel_clients": 1}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        settings["out"] = Path(folder, "run")
        if method == "opacus":
            return {"accuracy": opacus_fedavg.accuracy(resolve_settings(settings), epsilon)}
        if epsilon != NONE:
            statistics = SHARES[method] * epsilon
            settings |= {"dp_total_epsilon": statistics, "dp_model_epsilon": epsilon - statistics}
        run = resolve_settings(settings | {"method": method, "engine": "local"})
        if error := simulate([run], Console.for_user(quiet=True), False, reports=False)[0]:
            raise error
        metrics = lipfed_flwr.load(run.folder).metrics
        return {name: metrics[name] for name in METRICS}


def results_on(data: str, rows: Rows) -> pd.DataFrame:
    """LipFed takes FedAvg's learning rate, so that they differ in the method alone."""
    found = []
    for epsilon in EPSILONS:
        rate = rows.best_rate(data, "fedavg", epsilon)
        found += [rows.get(data, m, epsilon, s, learning_rate=rate) for s in SEEDS for m in SHARES]
    if "freeze_backbone" in DATA[data]:
        rate = rows.best_rate(data, "opacus", 8)
        found += [rows.get(data, "opacus", 8, seed, learning_rate=rate) for seed in SEEDS]
    return pd.DataFrame(found)


def plot(results: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    figure.suptitle("Lines are means, and dots single seeds. ε is the whole run's, with δ = 1e-5.")
    grid = figure.subplots(results["data"].nunique(), len(METRICS), squeeze=False, sharex=True)
    for row, (data, own) in zip(grid, results.groupby("data"), strict=True):
        for axes, metric in zip(row, METRICS, strict=True):
            for k, (method, name) in enumerate({"fedavg": "FedAvg", "lipfed": "LipFed"}.items()):
                runs = own[own["method"] == method]
                places = runs["epsilon"].map(EPSILONS.index) + 0.1 * k - 0.05
                axes.plot(places, runs[metric], ".", color=f"C{k}", alpha=0.5)
                axes.plot(runs[metric].groupby(places).mean(), color=f"C{k}", label=name)
            axes.set_title(f"{TITLES[metric]}, {data}", fontsize=10)
            axes.set_xticks(
                range(len(EPSILONS)), [*(f"ε = {e}" for e in EPSILONS[:-1]), "no noise"]
            )
            axes.grid(alpha=0.3)
    grid[0, 0].legend()
    return figure


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", choices=DATA, default=[*DATA])
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--plot", type=Path, default=CHECKOUT / "docs/privacy.png")
    options = parser.parse_args(words)
    rows = Rows(options.results / "privacy-utility.csv")
    results = pd.concat([results_on(data, rows) for data in options.data], ignore_index=True)
    arms = results.groupby(["data", "epsilon", "method", "changes"])
    print(arms[[*METRICS]].agg(["mean", "std"]).round(4).to_string())
    plot(results).savefig(options.plot, dpi=90)


if __name__ == "__main__":
    main()
