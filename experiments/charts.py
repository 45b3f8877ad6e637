"""The experiments' figures. A discrepancy always stands beside accuracy and the worst subgroup."""

from collections.abc import Sequence
from itertools import groupby

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from pieces import Piece, Results

from lipfed_flwr.metrics.intervals import Estimate

TITLES = {
    "subgroup_discrepancy": "Subgroup discrepancy",
    "group_discrepancy": "Group discrepancy",
    "accuracy": "Accuracy",
    "worst_subgroup_tpr": "Worst subgroup",
}
MEANS = "Final accuracy, worst subgroup"


def by_data(results: Results, pieces: Sequence[Piece]) -> dict[str, list[Piece]]:
    """Group the pieces that have runs."""
    made = (piece for piece in pieces if len(results.runs(piece)))
    ordered = sorted(made, key=lambda piece: [p.data for p in pieces].index(piece.data))
    groups = groupby(ordered, lambda piece: results.sized(piece).data)
    return {data: list({label(p): p for p in group}.values()) for data, group in groups}


def label(piece: Piece) -> str:
    return f"{piece.method}, {piece.variant}" if piece.changes else piece.method


def counted(name: str, runs: pd.DataFrame) -> str:
    return f"{name} (n={len(runs)})"


def with_means(piece: Piece, runs: pd.DataFrame) -> str:
    """Name a piece in a legend whose title is `MEANS`."""
    means = f"{runs['accuracy'].mean():.1%}, {runs['worst_subgroup_tpr'].mean():.1%}"
    return f"{counted(label(piece), runs)}: {means}"


def titled(title: str, results: Results, pieces: Sequence[Piece], height: float) -> Figure:
    """Start a figure whose title says how much of it has been run."""
    figure = Figure(figsize=(12, height + 0.8), layout="constrained")
    left = sum(len(piece.seeds) for piece in results.missing(pieces))
    rest = f" {left} of its runs have not been made." if left else ""
    figure.suptitle(f"{title}\nThe {results.profile} profile.{rest}")
    return figure


def panels(figure: Figure, rows: int, columns: int, **options: object) -> list[list[Axes]]:
    return figure.subplots(rows, columns, squeeze=False, **options).tolist() if rows else []


def dot_chart(title: str, results: Results, pieces: Sequence[Piece]) -> Figure:
    """One row of panels per data set, with each piece's mean and its 95% interval over seeds."""
    groups = by_data(results, pieces)
    heights = [1.05 + 0.25 * len(group) for group in groups.values()]
    figure = titled(title, results, pieces, sum(heights))
    grid = panels(figure, len(groups), len(TITLES), sharey="row", height_ratios=heights)
    for row, (data, group) in zip(grid, groups.items(), strict=True):
        runs = [results.runs(piece) for piece in group]
        for axes, (metric, name) in zip(row, TITLES.items(), strict=True):
            for place, each in enumerate(runs):
                mean = Estimate.of(each[metric])
                axes.errorbar(mean.mean, -place, xerr=mean.high - mean.mean, fmt="o", color="C0")
            axes.set_title(f"{name}\n{data}", fontsize=9)
            axes.locator_params("x", nbins=4)
            axes.grid(alpha=0.3)
        names = [counted(label(piece), each) for piece, each in zip(group, runs, strict=True)]
        row[0].set_yticks([-place for place in range(len(group))], names)
        row[0].set_ylim(0.5 - len(group), 0.5)
    return figure
