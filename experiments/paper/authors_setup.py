"""The paper's comparison in its authors' set-up, where AFL and TERM first had a search.

The search was made by `lipfed tune`. Its `tuning.json`, with the settings, is kept with the results.
"""

from matplotlib.figure import Figure

from experiments.common.cells import method_name
from experiments.common.charts import dot_chart
from experiments.common.command import main
from experiments.common.paths import RESULTS
from experiments.common.profiles import AUTHORS
from experiments.common.results import Experiment, Results, as_in_paper
from lipfed_flwr.config.resolve import by_setting_name
from lipfed_flwr.storage.sweep_layout import Tuning

SEEDS = (0, 1, 2, 3, 4)
SEARCH = Tuning.read(RESULTS / "authors-tuning")
_SEARCHED = ("afl", "term")


def winner(data: str, method: str) -> Experiment:
    return Experiment(data, method, by_setting_name(SEARCH.chosen(method)), SEEDS)


EXPERIMENTS = [
    experiment
    for data in AUTHORS
    for experiment in (
        Experiment(data, "fedavg", seeds=SEEDS),
        as_in_paper(data, "lipfed", len(SEEDS)),
        Experiment(data, "lipfed", seeds=SEEDS),
        *(winner(data, method) for method in _SEARCHED),
    )
]


def name_of(experiment: Experiment) -> str:
    name = method_name(experiment)
    is_searched = experiment.data in AUTHORS and experiment.method in _SEARCHED
    return f"{name}, tuned" if is_searched else name


def draw(results: Results) -> Figure:
    return dot_chart("The authors' set-up", results, EXPERIMENTS, name_of)


if __name__ == "__main__":
    main()
