"""Figure 6: AFL and TERM, with and without LipFed."""

from matplotlib.figure import Figure

from experiments.common.charts import dot_chart
from experiments.common.command import main
from experiments.common.profiles import PAPER_DATA
from experiments.common.results import Results, grid

EXPERIMENTS = grid(PAPER_DATA, ["afl", "afl+lipfed", "term", "term+lipfed"])


def draw(results: Results) -> Figure:
    return dot_chart("Figure 6: AFL and TERM, with and without LipFed", results, EXPERIMENTS)


if __name__ == "__main__":
    main()
