"""Ablation: the choices in LipFed and in levelup."""

from charts import dot_chart
from command import main
from matplotlib.figure import Figure
from pieces import Results, grid
from profiles import DIGITS

LEVELUP = [
    *grid(DIGITS, ["fedavg", "fedavgm", "levelup", "levelup+lipfed"]),
    *grid(DIGITS, ["levelup"], levelup_momentum=0),
    *grid(DIGITS, ["levelup"], levelup_group_power=0),
]
LIPFED = [
    *grid(DIGITS, ["lipfed"]),
    *grid(DIGITS, ["lipfed"], lipfed_weighting="variance"),
    *grid(DIGITS, ["lipfed"], lipfed_weighting="uniform"),
    *grid(DIGITS, ["lipfed"], tolerance=0.01),
    *grid(DIGITS, ["lipfed"], tolerance=0.3),
    *grid(DIGITS, ["lipfed"], lipfed_preset="paper"),
]
PIECES = LEVELUP + LIPFED


def draw(results: Results) -> Figure:
    return dot_chart("Ablation: the choices in LipFed and in levelup", results, PIECES)


if __name__ == "__main__":
    main()
