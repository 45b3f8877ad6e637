"""Appendix G.1: LipFed against FedNTD and SCAFFOLD."""

from charts import dot_chart
from command import main
from matplotlib.figure import Figure
from pieces import Results, grid
from profiles import DIGITS, FACES

PIECES = grid([*DIGITS, *FACES], ["fedavg", "lipfed", "fedntd", "scaffold"])


def draw(results: Results) -> Figure:
    return dot_chart("Appendix G.1: LipFed against FedNTD and SCAFFOLD", results, PIECES)


if __name__ == "__main__":
    main()
