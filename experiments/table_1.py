"""Table 1: LipFed with Laplace noise on its statistics."""

from charts import dot_chart
from command import main
from matplotlib.figure import Figure
from pieces import Results, grid
from profiles import DIGITS

BUDGETS = [{"dp_epsilon": epsilon} for epsilon in (0.8, 1.0, 1.4)]
BUDGETS += [{"dp_total_epsilon": epsilon} for epsilon in (1, 4, 10)]  # these are not in the paper
PIECES = [piece for budget in [{}, *BUDGETS] for piece in grid(DIGITS, ["lipfed"], **budget)]


def draw(results: Results) -> Figure:
    return dot_chart("Table 1: LipFed with Laplace noise on its statistics", results, PIECES)


if __name__ == "__main__":
    main()
