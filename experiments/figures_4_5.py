"""Figures 4 and 5: LipFed against AFL, TERM and GIFAIR-FL."""

from charts import dot_chart
from command import main
from matplotlib.figure import Figure
from pieces import Results, grid
from profiles import PAPER_DATA

PIECES = grid(PAPER_DATA, ["fedavg", "lipfed", "afl", "term", "gifair"])


def draw(results: Results) -> Figure:
    return dot_chart("Figures 4 and 5: LipFed against AFL, TERM and GIFAIR-FL", results, PIECES)


if __name__ == "__main__":
    main()
