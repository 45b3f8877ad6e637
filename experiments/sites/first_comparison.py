"""The README's first comparison, and the same with server momentum, which helps FedAvg."""

from matplotlib.figure import Figure

from experiments.common.cells import COLUMNS, changes, figures, markdown
from experiments.common.charts import dot_chart
from experiments.common.command import main
from experiments.common.results import Experiment, Results

FAINT_SITE = {"model": "logistic", "rounds": 60, "noise_std": 0, "contrast": "1," * 9 + "0.1"}
RECIPES = {"As in the README": {}, "With `server-momentum = 0.8`": {"server_momentum": 0.8}}
PAIRS = {
    name: [
        Experiment("sample", method, FAINT_SITE | recipe, (0, 1, 2, 3, 4))
        for method in ("fedavg", "lipfed")
    ]
    for name, recipe in RECIPES.items()
}
EXPERIMENTS = [experiment for pair in PAIRS.values() for experiment in pair]


def table(results: Results) -> str:
    rows = []
    for name, pair in PAIRS.items():
        fedavg, lipfed = map(results.runs, pair)
        rows.append([name, "`fedavg`", *figures(fedavg)])
        rows.append(["", "Change under `lipfed`", *changes(lipfed, fedavg)])
    return markdown(["Training", "Method", *COLUMNS.values()], rows)


def _name_of(experiment: Experiment) -> str:
    return experiment.method + ", with momentum" * ("server_momentum" in experiment.changes)


def draw(results: Results) -> Figure:
    return dot_chart("One faint site among ten", results, EXPERIMENTS, _name_of)


if __name__ == "__main__":
    main()
