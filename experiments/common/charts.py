"""The experiments' figures. A discrepancy always stands beside accuracy and the worst subgroup."""

from collections.abc import Callable, Sequence
from itertools import groupby

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.common.results import Experiment, Results
from lipfed_flwr.metrics.intervals import Estimate

TITLES = {
    "subgroup_discrepancy": "Subgroup discrepancy",
    "group_discrepancy": "Group discrepancy",
    "accuracy": "Accuracy",
    "worst_subgroup_tpr": "Worst subgroup",
}
MEANS = "Final accuracy, worst subgroup"


def by_data(results: Results, experiments: Sequence[Experiment]) -> dict[str, list[Experiment]]:
    """Group the experiments that have runs."""
    made = (experiment for experiment in experiments if len(results.runs(experiment)))
    ordered = sorted(
        made, key=lambda experiment: [p.data for p in experiments].index(experiment.data)
    )
    groups = groupby(ordered, lambda experiment: results.in_profile(experiment).data)
    return {data: list({label(p): p for p in group}.values()) for data, group in groups}


def label(experiment: Experiment) -> str:
    return f"{experiment.method}, {experiment.variant}" if experiment.changes else experiment.method


def counted(name: str, runs: pd.DataFrame) -> str:
    return f"{name} (n={len(runs)})"


def with_means(experiment: Experiment, runs: pd.DataFrame) -> str:
    """Name an experiment in a legend whose title is `MEANS`."""
    means = f"{runs['accuracy'].mean():.1%}, {runs['worst_subgroup_tpr'].mean():.1%}"
    return f"{counted(label(experiment), runs)}: {means}"


def titled(
    title: str, results: Results, experiments: Sequence[Experiment], height: float
) -> Figure:
    """Start a figure whose title says how much of it has been run."""
    figure = Figure(figsize=(12, height + 0.8), layout="constrained")
    left = sum(len(experiment.seeds) for experiment in results.missing(experiments))
    rest = f" {left} of its runs have not been made." if left else ""
    figure.suptitle(f"{title}\nThe {results.profile} profile.{rest}")
    return figure


def panels(figure: Figure, rows: int, columns: int, **options: object) -> list[list[Axes]]:
    return figure.subplots(rows, columns, squeeze=False, **options).tolist() if rows else []


def dot_chart(
    title: str,
    results: Results,
    experiments: Sequence[Experiment],
    named: Callable[[Experiment], str] = label,
) -> Figure:
    """One row of panels per data set, with each experiment's mean and its 95% interval over seeds."""
    groups = by_data(results, experiments)
    heights = [1.05 + 0.25 * len(group) for group in groups.values()]
    figure = titled(title, results, experiments, sum(heights))
    grid = panels(figure, len(groups), len(TITLES), sharey="row", height_ratios=heights)
    for row, (data, group) in zip(grid, groups.items(), strict=True):
        runs = [results.runs(experiment) for experiment in group]
        for axes, (metric, name) in zip(row, TITLES.items(), strict=True):
            for place, each in enumerate(runs):
                mean = Estimate.of(each[metric])
                axes.errorbar(mean.mean, -place, xerr=mean.high - mean.mean, fmt="o", color="C0")
            axes.set_title(f"{name}\n{data}", fontsize=9)
            axes.locator_params("x", nbins=4)
            axes.grid(alpha=0.3)
        names = [
            counted(named(experiment).replace("`", ""), each)
            for experiment, each in zip(group, runs, strict=True)
        ]
        row[0].set_yticks([-place for place in range(len(group))], names)
        row[0].set_ylim(0.5 - len(group), 0.5)
    return figure
