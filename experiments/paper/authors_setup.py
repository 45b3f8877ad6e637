"""The paper's comparison in its authors' set-up, after the same search for every method.

The search was made by `lipfed tune`. Its `tuning.json`, with the settings, is kept with the results.
"""

from matplotlib.figure import Figure

from experiments.common.cells import WITH_GROUPS, changes, figures, floor, markdown, method_name
from experiments.common.charts import by_data, dot_chart
from experiments.common.command import main
from experiments.common.paths import RESULTS
from experiments.common.profiles import AUTHORS
from experiments.common.results import Experiment, Results, as_in_paper
from lipfed_flwr.config.resolve import by_setting_name
from lipfed_flwr.storage.sweep_layout import Tuning

SEEDS = (0, 1, 2, 3, 4)
SEARCH = Tuning.read(RESULTS / "authors-tuning")
# This is the default. Naming it keeps these rows apart from those of release 0.2.0's lift.
WITH_MARGINS = {"lipfed_group_slack": 0.2}


def winner(data: str, method: str) -> Experiment:
    return Experiment(data, method, by_setting_name(SEARCH.chosen(method)), SEEDS)


EXPERIMENTS = [
    experiment
    for data in AUTHORS
    for experiment in (
        Experiment(data, "fedavg", seeds=SEEDS),
        as_in_paper(data, "lipfed", len(SEEDS)),
        Experiment(data, "lipfed", WITH_MARGINS, SEEDS),
        Experiment(data, "lipfed", seeds=SEEDS),
        *(winner(data, method) for method in ("lipfed", "afl", "term", "levelup")),
    )
]


def chosen() -> str:
    rows = [
        [f"`{method}`", f"`{winner('', method).variant}`"]
        for method in SEARCH.tried
        if SEARCH.ranges[method]
    ]
    return markdown(["Method", "Chosen"], rows)


def name_of(experiment: Experiment) -> str:
    name = method_name(experiment)
    if experiment.changes == WITH_MARGINS:
        return f"{name}, with margins"
    is_searched = experiment.changes and experiment == winner(experiment.data, experiment.method)
    return f"{name}, searched" if is_searched else name


def comparison(results: Results) -> str:
    rows = []
    for data, (fedavg, *others) in by_data(results, EXPERIMENTS).items():
        base = results.runs(fedavg)
        cells = figures(base, metrics=WITH_GROUPS)
        rows.append([f"`{data}`, floor {floor(base)}", "`fedavg`", str(len(base)), *cells])
        for experiment in others:
            runs, name = results.runs(experiment), name_of(experiment)
            rows.append(["", name, str(len(runs)), *changes(runs, base, WITH_GROUPS)])
    return markdown(["Data", "Method", "Seeds", *WITH_GROUPS.values()], rows)


def draw(results: Results) -> Figure:
    return dot_chart("The authors' set-up", results, EXPERIMENTS, name_of)


if __name__ == "__main__":
    main()
