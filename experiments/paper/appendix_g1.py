"""Appendix G.1: LipFed against FedNTD and SCAFFOLD."""

from matplotlib.figure import Figure

from experiments.common.charts import dot_chart
from experiments.common.command import main
from experiments.common.profiles import DIGITS, FACES
from experiments.common.results import Results, grid

EXPERIMENTS = grid([*DIGITS, *FACES], ["fedavg", "lipfed", "fedntd", "scaffold"])


def draw(results: Results) -> Figure:
    return dot_chart("Appendix G.1: LipFed against FedNTD and SCAFFOLD", results, EXPERIMENTS)


if __name__ == "__main__":
    main()
