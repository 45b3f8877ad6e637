"""Table 1: LipFed with Laplace noise on its statistics."""

from matplotlib.figure import Figure

from experiments.common.charts import dot_chart
from experiments.common.command import main
from experiments.common.profiles import DIGITS
from experiments.common.results import Experiment, Results, grid

PAPER_BUDGETS = [{"dp_epsilon": epsilon} for epsilon in (0.8, 1.0, 1.4)]
BUDGETS = [*PAPER_BUDGETS, *({"dp_total_epsilon": epsilon} for epsilon in (1, 4, 10))]
TUNED = [each for budget in [{}, *BUDGETS] for each in grid(DIGITS, ["lipfed"], **budget)]
# Under the default preset the noise also moves each client's weight in the average.
LIFT = [
    Experiment("authors-fashion-mnist", "lipfed", budget)
    for budget in ({}, {"dp_epsilon": 1}, {"dp_total_epsilon": 1})
]
EXPERIMENTS = TUNED + LIFT


def draw(results: Results) -> Figure:
    return dot_chart("Table 1: LipFed with Laplace noise on its statistics", results, TUNED)


if __name__ == "__main__":
    main()
