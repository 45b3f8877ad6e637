"""Figure 6: AFL and TERM, with and without LipFed."""

from charts import dot_chart
from command import main
from matplotlib.figure import Figure
from pieces import Results, grid
from profiles import PAPER_DATA

PIECES = grid(PAPER_DATA, ["afl", "afl+lipfed", "term", "term+lipfed"])


def draw(results: Results) -> Figure:
    return dot_chart("Figure 6: AFL and TERM, with and without LipFed", results, PIECES)


if __name__ == "__main__":
    main()
