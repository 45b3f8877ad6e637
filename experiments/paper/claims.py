"""The tables and the plot behind the verdicts on the paper. Each change is paired by seed."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from experiments.common.cells import WITH_GROUPS, changes, figures, floor, markdown
from experiments.common.charts import counted, titled
from experiments.common.command import main
from experiments.common.profiles import AUTHORS, PAPER_DATA
from experiments.common.results import Experiment, Results, as_in_paper, grid
from experiments.paper import authors_setup
from lipfed_flwr.metrics.intervals import Estimate

GAP = "subgroup_discrepancy"
_SHOWN = {name: title for name, title in WITH_GROUPS.items() if name != "worst_client_accuracy"}
_RIVALS = ("afl", "term", "gifair", "fedntd", "scaffold", "afl+lipfed", "term+lipfed", "levelup")


def _default(data: str, seeds: int) -> Experiment:
    return Experiment(data, "lipfed", seeds=tuple(range(seeds)))


EXPERIMENTS = grid(PAPER_DATA, ["fedavg", "lipfed"]) + [_default(data, 3) for data in PAPER_DATA]


def _pairs(results: Results) -> Iterator[tuple[str, str, pd.DataFrame, pd.DataFrame]]:
    """Yield the data, a method's name, and its and FedAvg's runs on the seeds that both have."""
    for data in (*PAPER_DATA, *AUTHORS):
        seeds = 5 if data in AUTHORS else 3
        base = results.runs(as_in_paper(data, "fedavg", seeds))
        others = [as_in_paper(data, "lipfed", seeds), _default(data, seeds)]
        others += [authors_setup.winner(data, m) for m in ("afl", "term") if data in AUTHORS]
        others += [as_in_paper(data, method) for method in _RIVALS if data == "mnist"]
        others += [as_in_paper(data, "levelup")] if data in AUTHORS else []
        for experiment in others:
            runs, name = results.runs(experiment), authors_setup.name_of(experiment)
            if len(shared := runs.index.intersection(base.index)):
                yield data, name, runs.loc[shared], base.loc[shared]


def against_fedavg(results: Results) -> str:
    rows, last = [], ""
    for data, name, runs, base in _pairs(results):
        if data != last:
            rows.append([f"`{data}`, floor {floor(base)}", "`fedavg`", *figures(base, "", _SHOWN)])
        rows.append(["", name, *changes(runs, base, _SHOWN)])
        last = data
    return markdown(["Data", "Method", *_SHOWN.values()], rows)


def draw(results: Results) -> Figure:
    pairs = list(_pairs(results))
    title = "Each method minus FedAvg, with 95% intervals over the seeds"
    figure = titled(title, results, EXPERIMENTS, 1 + 0.3 * len(pairs))
    titles = {
        GAP: "Subgroup discrepancy (%): left is better",
        "accuracy": "Accuracy (points)",
        "worst_subgroup_tpr": "Worst subgroup (points)",
    }
    for axes, (metric, name) in zip(
        figure.subplots(1, 3, sharey=True), titles.items(), strict=True
    ):
        for place, (_, method, runs, base) in enumerate(pairs):
            unit = base[metric].mean() if metric == GAP else 1
            mean = Estimate.of(100 * (runs[metric] - base[metric]) / unit)
            style = {"The paper's barrier": "oC0", "`lipfed`": "sC1"}.get(method, "^C7")
            axes.errorbar(mean.mean, -place, xerr=mean.high - mean.mean, fmt=style)
        names = [counted(f"{data}: {m}".replace("`", ""), runs) for data, m, runs, _ in pairs]
        axes.set_yticks([-place for place in range(len(pairs))], names)
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set_title(name, fontsize=10)
        axes.grid(alpha=0.3)
    return figure


if __name__ == "__main__":
    main()
