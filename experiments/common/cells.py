"""Wording the cells of the manual's tables."""

from collections.abc import Iterable, Iterator, Sequence

import pandas as pd

from experiments.common.charts import by_data
from experiments.common.paths import RESULTS
from experiments.common.results import Experiment, Results
from lipfed_flwr.metrics.intervals import Estimate
from lipfed_flwr.reporting.tables import estimate_text

COLUMNS = {
    "accuracy": "Accuracy (%)",
    "subgroup_discrepancy": "Subgroup discrepancy",
    "worst_client_accuracy": "Worst client (%)",
    "worst_subgroup_tpr": "Worst subgroup (%)",
}
WITH_GROUPS = COLUMNS | {"group_discrepancy": "Group discrepancy"}


def read(name: str) -> pd.DataFrame:
    return pd.read_csv(RESULTS / f"{name}.csv")


def markdown(header: list[str], rows: list[list[str]]) -> str:
    head, *body = (f"| {' | '.join(row)} |\n" for row in [header, *rows])
    return "".join([head, "|---" * len(header) + "|\n", *body])


def method_name(experiment: Experiment) -> str:
    if experiment.changes.get("lipfed_preset") == "tuned":
        first, plus, _ = experiment.method.rpartition("+")
        return f"`{first}` with the barrier" if plus else "The paper's barrier"
    return f"`{experiment.method}`"


def figures(runs: pd.DataFrame, sign: str = "", metrics: Iterable[str] = COLUMNS) -> list[str]:
    return [estimate_text(metric, Estimate.of(runs[metric]), sign) for metric in metrics]


def floor(runs: pd.DataFrame) -> str:
    return f"{runs['sampling_floor'].mean():.3f}"


def headed(
    results: Results, experiments: Sequence[Experiment]
) -> Iterator[tuple[str, Experiment, pd.DataFrame]]:
    """Yield each row's first cell, experiment and runs. Only a data set's first row names it."""
    for data, made in by_data(results, experiments).items():
        for place, experiment in enumerate(made):
            runs = results.runs(experiment)
            yield "" if place else f"`{data}`, floor {floor(runs)}", experiment, runs


def change(runs: pd.DataFrame, base: pd.DataFrame, metric: str) -> str:
    """Word a paired difference. Both tables are indexed by seed."""
    difference = (runs[metric] - base[metric]).dropna()
    text = estimate_text(metric, Estimate.of(difference), "+")
    if metric.endswith("discrepancy"):
        text += f" ({difference.mean() / base[metric][difference.index].mean():+.1%})"
    return text


def changes(runs: pd.DataFrame, base: pd.DataFrame, metrics: Iterable[str] = COLUMNS) -> list[str]:
    return [change(runs, base, metric) for metric in metrics]
