"""Figure 10: how the subgroup discrepancy moves over the rounds."""

from matplotlib.figure import Figure

from experiments.common.charts import MEANS, TITLES, by_data, panels, titled, with_means
from experiments.common.command import main
from experiments.common.profiles import DIGITS, FACES
from experiments.common.results import Results, grid

EXPERIMENTS = grid([*DIGITS, *FACES], ["fedavg", "lipfed", "afl", "term", "gifair"])
_SHOWN = ("subgroup_discrepancy", "accuracy")


def draw(results: Results) -> Figure:
    groups = by_data(results, EXPERIMENTS)
    figure = titled("Figure 10: test figures by round", results, EXPERIMENTS, 3 * len(groups))
    for row, (data, group) in zip(panels(figure, len(groups), 2), groups.items(), strict=True):
        rounds = {
            with_means(experiment, results.runs(experiment)): results.rounds(experiment)
            for experiment in group
        }
        for axes, metric in zip(row, _SHOWN, strict=True):
            for name, each in rounds.items():
                axes.plot(each.groupby("round")[metric].mean(), marker="o", label=name)
            axes.set(title=f"{TITLES[metric]}, {data}", xlabel="Round")
            axes.locator_params("x", integer=True)
        row[1].legend(title=MEANS, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


if __name__ == "__main__":
    main()
