"""The tables and the plot behind the verdicts on the paper. Each change is paired by seed."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from experiments.common.cells import markdown
from experiments.common.charts import counted, titled
from experiments.common.command import main
from experiments.common.profiles import AUTHORS, DIGITS, PAPER_DATA
from experiments.common.results import Experiment, Results, as_in_paper, grid
from experiments.paper import figure_10
from lipfed_flwr.metrics.intervals import Estimate

GAP = "subgroup_discrepancy"
EXPERIMENTS = grid(PAPER_DATA, ["fedavg", "lipfed"])
# Each column's method, and what it is compared with.
_RIVALS = {
    "Against AFL": ("lipfed", "afl"),
    "Against TERM": ("lipfed", "term"),
    "Against GIFAIR-FL": ("lipfed", "gifair"),
    "Against FedNTD": ("lipfed", "fedntd"),
    "Against SCAFFOLD": ("lipfed", "scaffold"),
    "Added to AFL": ("afl+lipfed", "afl"),
    "Added to TERM": ("term+lipfed", "term"),
}


def _pairs(results: Results) -> Iterator[tuple[str, str, pd.DataFrame, pd.DataFrame]]:
    """Yield the data, the preset, and LipFed's and FedAvg's runs on the seeds that both have."""
    for data in (*PAPER_DATA, *AUTHORS):
        seeds = 5 if data in AUTHORS else 3
        base, tuned = (results.runs(as_in_paper(data, m, seeds)) for m in ("fedavg", "lipfed"))
        lift = results.runs(Experiment(data, "lipfed", seeds=tuple(range(seeds))))
        for preset, runs in {"tuned": tuned, "lift": lift}.items():
            if len(shared := runs.index.intersection(base.index)):
                yield data, preset, runs.loc[shared], base.loc[shared]


def against_others(results: Results) -> str:
    def cell(data: str, methods: tuple[str, str]) -> str:
        runs, base = (results.runs(as_in_paper(data, method))[GAP] for method in methods)
        if runs.empty or base.empty:
            return ""
        percent = Estimate.of(100 * (runs - base).dropna() / base.mean())
        half = percent.high - percent.mean
        return f"{percent.mean:+.0f}" + (f" ± {half:.0f}" if pd.notna(half) else "")

    rows = [[f"`{data}`", *(cell(data, pair) for pair in _RIVALS.values())] for data in PAPER_DATA]
    return markdown(["Data", *_RIVALS], rows)


def rounds_ahead(results: Results) -> str:
    rows = []
    for data in DIGITS:
        curves = {
            experiment.method: results.rounds(experiment).groupby("round")[GAP].mean()
            for experiment in figure_10.EXPERIMENTS
            if experiment.data == data
        }
        lowest = pd.DataFrame(curves).dropna().idxmin(axis=1)
        rows.append([f"`{data}`", f"{(lowest == 'lipfed').sum()} of {len(lowest)}"])
    return markdown(["Data", "Scored rounds in which LipFed's discrepancy is the lowest"], rows)


def draw(results: Results) -> Figure:
    pairs = list(_pairs(results))
    title = "LipFed minus FedAvg, with 95% intervals over the seeds"
    figure = titled(title, results, EXPERIMENTS, 1 + 0.3 * len(pairs))
    titles = {
        GAP: "Subgroup discrepancy (%): left is better",
        "accuracy": "Accuracy (points)",
        "worst_subgroup_tpr": "Worst subgroup (points)",
    }
    for axes, (metric, name) in zip(
        figure.subplots(1, 3, sharey=True), titles.items(), strict=True
    ):
        for place, (_, preset, runs, base) in enumerate(pairs):
            unit = base[metric].mean() if metric == GAP else 1
            mean = Estimate.of(100 * (runs[metric] - base[metric]) / unit)
            style = "oC0" if preset == "tuned" else "sC1"
            axes.errorbar(mean.mean, -place, xerr=mean.high - mean.mean, fmt=style)
        names = [counted(f"{data}, {preset}", runs) for data, preset, runs, _ in pairs]
        axes.set_yticks([-place for place in range(len(pairs))], names)
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set_title(name, fontsize=10)
        axes.grid(alpha=0.3)
    return figure


if __name__ == "__main__":
    main()
