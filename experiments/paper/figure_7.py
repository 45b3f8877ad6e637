"""Figure 7: is there a trade-off between subgroup and group fairness?"""

from matplotlib.figure import Figure

from experiments.common.charts import MEANS, TITLES, by_data, panels, titled, with_means
from experiments.common.command import main
from experiments.common.profiles import DIGITS, FACES
from experiments.common.results import Results, grid

EXPERIMENTS = grid([*DIGITS, *FACES], ["fedavg", "lipfed", "afl", "term", "gifair"])


def draw(results: Results) -> Figure:
    groups = by_data(results, EXPERIMENTS)
    figure = titled(
        "Figure 7: subgroup and group discrepancy, a dot per run", results, EXPERIMENTS, 4.6
    )
    for axes, (data, group) in zip(
        *panels(figure, 1, max(len(groups), 1)), groups.items(), strict=False
    ):
        for experiment in group:
            runs = results.runs(experiment)
            name = with_means(experiment, runs)
            axes.scatter(runs["subgroup_discrepancy"], runs["group_discrepancy"], label=name)
        axes.set(
            title=data, xlabel=TITLES["subgroup_discrepancy"], ylabel=TITLES["group_discrepancy"]
        )
        axes.locator_params("x", nbins=4)
        axes.legend(
            title=MEANS,
            title_fontsize=8,
            fontsize=8,
            loc="upper center",
            bbox_to_anchor=(0.5, -0.2),
        )
    return figure


if __name__ == "__main__":
    main()
