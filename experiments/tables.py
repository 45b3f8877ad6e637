"""Rewrite the manual's tables from the files in `results/`. A test keeps them in step.

A table follows a line `<!-- table: NAME -->`.
"""

import argparse
import re
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

from experiments.benchmarks import tables as speed_tables
from experiments.common.cells import (
    COLUMNS,
    WITH_GROUPS,
    changes,
    figures,
    floor,
    headed,
    markdown,
    read,
)
from experiments.common.charts import by_data
from experiments.common.paths import CHECKOUT, RESULTS
from experiments.common.profiles import DIGITS, PAPER_DATA
from experiments.common.results import Experiment, Results, grid
from experiments.paper import (
    ablation,
    appendix_g1,
    authors_setup,
    beyond_the_paper,
    claims,
    figure_6,
    figures_4_5,
    full_length,
    other_methods,
    table_1,
)
from experiments.sites import choosing

REDUCED, PAPER = Results(RESULTS / "reduced"), Results(RESULTS / "paper")
_TABLE = re.compile(r"^<!-- table: (\S+) -->\n+(?:\|.*\n)*\n*", re.MULTILINE)


def against_fedavg(experiments: Sequence[Experiment], columns: Mapping[str, str] = COLUMNS) -> str:
    rows = []
    for experiment in experiments:
        runs = REDUCED.runs(experiment)
        base = REDUCED.runs(Experiment(experiment.data, "fedavg", seeds=experiment.seeds))
        if count := len(runs.index.intersection(base.index)):
            rows.append([f"`{experiment.data}`", str(count), *changes(runs, base, columns)])
    return markdown(["Data", "Seeds", *columns.values()], rows)


def listed(experiments: Sequence[Experiment], hidden: Container[str] = ()) -> str:
    rows = []
    for first, experiment, runs in headed(REDUCED, experiments):
        shown = {k: v for k, v in experiment.changes.items() if k not in hidden}
        name = f"`{experiment.method}`"
        if shown:
            name += f", `{Experiment(experiment.data, '', shown).variant}`"
        rows.append([first, name, str(len(runs)), *figures(runs)])
    return markdown(["Data", "Method", "Seeds", *COLUMNS.values()], rows)


def no_harm() -> str:
    rows = []
    for name, pair in beyond_the_paper.NO_HARM.items():
        fedavg, levelup = map(REDUCED.runs, pair)
        is_same = fedavg[list(COLUMNS)].equals(levelup[list(COLUMNS)])
        rows.append([name, "FedAvg", *figures(fedavg)])
        rows.append(["", "change", *(["none"] * 4 if is_same else changes(levelup, fedavg))])
    return markdown(["Sites", "", *COLUMNS.values()], rows)


def privacy(experiments: Sequence[Experiment]) -> str:
    """Compare with each data set's first experiment, which has no noise."""
    rows = []
    for data, (first, *private) in by_data(REDUCED, experiments).items():
        exact = REDUCED.runs(first)
        rows.append([f"`{data}`", "no noise", "", *figures(exact), "", ""])
        for experiment in private:
            [(setting, value)] = experiment.changes.items() - first.changes.items()
            runs = REDUCED.runs(experiment)
            name = f"{value:g} {'in total' if 'total' in setting else 'a round'}"
            spent = f"{runs['dp_epsilon_spent'].max():g}"
            rows.append(["", name, spent, *figures(runs), *changes(runs, exact)[:2]])
    effects = ["Change in accuracy", "Change in discrepancy"]
    return markdown(["Data", "Epsilon", "Spent", *COLUMNS.values(), *effects], rows)


def resnet() -> str:
    runs = read("utkface-resnet18").groupby("method", sort=False)
    rows = [[f"`{method}`", *figures(run), floor(run)] for method, run in runs]
    return markdown(["Method", *COLUMNS.values(), "Floor"], rows)


def tables() -> dict[str, str]:
    pooled = [[f"`{p.data}`", figures(REDUCED.runs(p))[0]] for p in beyond_the_paper.POOLED]
    compared = figures_4_5.EXPERIMENTS + figure_6.EXPERIMENTS + appendix_g1.EXPERIMENTS
    compared += beyond_the_paper.AGAINST_BASELINES + beyond_the_paper.TUNED
    usual = grid(DIGITS, ["lipfed"])
    levelled = grid(DIGITS, ["levelup"])
    levelled += [each for each in beyond_the_paper.CLIPPED_NOISE if each.method == "levelup"]
    levelled += grid(beyond_the_paper.SMALL_DATA, ["levelup"], seeds=5)
    return {
        "headline": choosing.headline(REDUCED),
        "against-fedavg": against_fedavg(grid(PAPER_DATA, ["lipfed"]), WITH_GROUPS),
        "against-others": claims.against_others(REDUCED),
        "rounds-ahead": claims.rounds_ahead(REDUCED),
        "authors": authors_setup.comparison(REDUCED),
        "authors-chosen": authors_setup.chosen(),
        "other-methods": listed(other_methods.EXPERIMENTS, hidden=["evaluate_every"]),
        "methods": listed(compared, hidden=["lipfed_preset"]),
        "full-length": full_length.table(PAPER),
        "lipfed-ablation": listed([p for p in ablation.LIPFED if p not in usual]),
        "privacy": privacy(table_1.TUNED),
        "lift-privacy": privacy(table_1.LIFT),
        "small-data": against_fedavg(grid(beyond_the_paper.SMALL_DATA, ["lipfed"], seeds=5)),
        "resnet": resnet(),
        "real-sites": choosing.every_method(REDUCED),
        "barrier": choosing.barrier(REDUCED),
        "risks": choosing.risks(REDUCED),
        "wrong-labels": choosing.wrong_labels(REDUCED),
        "small-sites": choosing.small_sites(REDUCED),
        "levelup-gain": against_fedavg(levelled),
        "levelup-ablation": listed([p for p in ablation.LEVELUP if p.changes or "+" in p.method]),
        "long": listed(beyond_the_paper.LONG, hidden=["rounds"]),
        "pooled": markdown(["Data", "Accuracy at noise 1.5 (%)"], pooled),
        "no-harm": no_harm(),
        "scale": speed_tables.scale(),
        "sweep-memory": speed_tables.sweep_memory(),
        "speed": speed_tables.speed(),
        "server-memory": speed_tables.server_memory(),
        "deployed-round": speed_tables.deployed_round(),
    }


def pages() -> dict[Path, str]:
    """Return each page as it should be."""
    made = tables()

    def filled(old: re.Match[str]) -> str:
        # Markdown takes text right under a table for another row.
        return f"<!-- table: {old[1]} -->\n\n{made[old[1]]}\n"

    return {
        page: _TABLE.sub(filled, page.read_text("utf-8")).rstrip() + "\n"
        for page in [CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md")]
    }


def main(words: Sequence[str] | None = None) -> None:
    argparse.ArgumentParser(description=__doc__).parse_args(words)
    for page, text in pages().items():
        page.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
