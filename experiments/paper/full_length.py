"""Table 1 at the paper's length, on one seed: in its authors' set-up, and MNIST in ours."""

from matplotlib.figure import Figure

from experiments.common.cells import COLUMNS, figures, headed, markdown, method_name
from experiments.common.charts import dot_chart
from experiments.common.command import main
from experiments.common.profiles import AUTHORS
from experiments.common.results import Experiment, Results, grid
from experiments.paper.table_1 import PAPER_BUDGETS

PROFILE = "paper"
EXPERIMENTS = [
    *grid(AUTHORS, ["fedavg", "lipfed"], seeds=1),
    *(each for budget in PAPER_BUDGETS for each in grid(AUTHORS, ["lipfed"], seeds=1, **budget)),
    *(Experiment(data, "lipfed", seeds=(0,)) for data in AUTHORS),
    *grid(["mnist"], ["fedavg", "lipfed", "levelup"], seeds=1),
]


def name_of(experiment: Experiment) -> str:
    name, epsilon = method_name(experiment), experiment.changes.get("dp_epsilon")
    return f"{name}, ε = {epsilon:g}" if epsilon else name


def table(results: Results) -> str:
    rows = [
        [first, name_of(experiment), *figures(runs)]
        for first, experiment, runs in headed(results, EXPERIMENTS)
        if experiment.changes.get("dp_epsilon") in (None, PAPER_BUDGETS[0]["dp_epsilon"])
    ]
    return markdown(["Data", "Method", *COLUMNS.values()], rows)


def draw(results: Results) -> Figure:
    return dot_chart("Table 1 at full length", results, EXPERIMENTS, name_of)


if __name__ == "__main__":
    main()
