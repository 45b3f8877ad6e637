"""Figure 2: subgroup bias under FedAvg."""

from matplotlib.figure import Figure

from experiments.common.charts import by_data, counted, titled
from experiments.common.command import main
from experiments.common.profiles import DIGITS, FACES
from experiments.common.results import Results, grid

EXPERIMENTS = grid([*DIGITS, *FACES], ["fedavg"])


def draw(results: Results) -> Figure:
    runs = {
        data: results.runs(experiment)
        for data, [experiment] in by_data(results, EXPERIMENTS).items()
    }
    figure = titled("Figure 2: subgroup bias under FedAvg", results, EXPERIMENTS, 3.2)
    axes = figure.subplots()
    names = [counted(data, each) for data, each in runs.items()]

    def means(metric: str) -> list[float]:
        return [each[metric].mean() for each in runs.values()]

    gaps = means("subgroup_discrepancy")
    span = "Subgroup discrepancy: from a group's worst client to its best, as a mean over groups"
    bars = axes.barh(names, gaps, 0.4, means("lower_end"), color="lightsteelblue", label=span)
    axes.bar_label(bars, fmt="%.3f", padding=4)
    axes.plot(means("accuracy"), names, "o", color="C0", label="Accuracy")
    axes.plot(means("worst_subgroup_tpr"), names, "X", color="C3", label="Worst subgroup")
    axes.set(xlim=(-0.02, 1.06), xlabel="True positive rate")
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=3)
    return figure


if __name__ == "__main__":
    main()
