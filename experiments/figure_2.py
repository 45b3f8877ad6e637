"""Figure 2: subgroup bias under FedAvg."""

from charts import dot_chart
from command import main
from matplotlib.figure import Figure
from pieces import Results, grid
from profiles import DIGITS, FACES

PIECES = grid([*DIGITS, *FACES], ["fedavg"])


def draw(results: Results) -> Figure:
    return dot_chart("Figure 2: subgroup bias under FedAvg", results, PIECES)


if __name__ == "__main__":
    main()
