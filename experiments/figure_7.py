"""Figure 7: is there a trade-off between subgroup and group fairness?"""

from charts import MEANS, TITLES, by_data, panels, titled, with_means
from command import main
from matplotlib.figure import Figure
from pieces import Results, grid
from profiles import DIGITS, FACES

PIECES = grid([*DIGITS, *FACES], ["fedavg", "lipfed", "afl", "term", "gifair"])


def draw(results: Results) -> Figure:
    groups = by_data(results, PIECES)
    figure = titled("Figure 7: subgroup and group discrepancy, a dot per run", results, PIECES, 4.6)
    for axes, (data, group) in zip(
        *panels(figure, 1, max(len(groups), 1)), groups.items(), strict=False
    ):
        for piece in group:
            runs = results.runs(piece)
            name = with_means(piece, runs)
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
