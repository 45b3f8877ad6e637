"""Ablation: the choices in LipFed and in levelup."""

from matplotlib.figure import Figure

from experiments.common.charts import dot_chart
from experiments.common.command import main
from experiments.common.profiles import DIGITS
from experiments.common.results import Results, grid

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
EXPERIMENTS = LEVELUP + LIPFED


def draw(results: Results) -> Figure:
    return dot_chart("Ablation: the choices in LipFed and in levelup", results, EXPERIMENTS)


if __name__ == "__main__":
    main()
