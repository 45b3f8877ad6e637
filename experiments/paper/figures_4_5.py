"""Figures 4 and 5: LipFed against AFL, TERM and GIFAIR-FL."""

from matplotlib.figure import Figure

from experiments.common.charts import dot_chart
from experiments.common.command import main
from experiments.common.profiles import PAPER_DATA
from experiments.common.results import Results, grid

EXPERIMENTS = grid(PAPER_DATA, ["fedavg", "lipfed", "afl", "term", "gifair"])


def draw(results: Results) -> Figure:
    return dot_chart(
        "Figures 4 and 5: LipFed against AFL, TERM and GIFAIR-FL", results, EXPERIMENTS
    )


if __name__ == "__main__":
    main()
