"""adapt and the other methods on real sites: the runs and the tables of docs/choosing.md.

Each other method gets three tries on validation data, and its best is then run on test data.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from experiments.common.cells import COLUMNS, figures, floor, markdown
from experiments.common.results import Experiment, Results

DATA = ("blood-cells", "digits", "ist", "acs-income", "gusto", "heart", "sample", "mnist")
SEEDS, TUNING_SEEDS = (0, 1, 2, 3, 4), (100,)
# The setting that each method is tuned on, with its default first. fedbn has none.
GRIDS = {
    "ditto": ("ditto_strength", (0.1, 0.01, 1.0)),
    "afl": ("afl_step", (0.01, 0.1, 1.0)),
    "lipfed": ("lipfed_weight", (1.0, 0.3, 3.0)),
    "levelup": ("levelup_power", (8.0, 2.0, 4.0)),
}
METHODS = ("fedavg", "local", "adapt", "fedbn", *GRIDS)
# The runs of docs/training.md. Their settings were chosen on the validation data of seed 100.
RESNET = {"model": "timm:resnet18.a1_in1k", "optimizer": "adam"}
_FROZEN = {"freeze_backbone": True, "image_size": 128}
_WHOLE = {"image_size": 64, "learning_rate": 0.001, "rounds": 5, "local_epochs": 1}
PRETRAINED = [
    Experiment("blood-cells", "adapt", RESNET | _FROZEN, SEEDS),
    Experiment("blood-cells", "adapt", RESNET | _WHOLE | {"adapt_steps": 50}, SEEDS),
]


def tries(data: str, method: str) -> list[Experiment]:
    setting, values = GRIDS.get(method, ("", ()))
    changes = ({"evaluate_on": "validation", setting: value} for value in values)
    return [Experiment(data, method, each, TUNING_SEEDS) for each in changes]


def made_tries(results: Results, data: str, method: str) -> list[Experiment]:
    return [each for each in tries(data, method) if len(results.runs(each))]


def tuned(results: Results, data: str, method: str) -> Experiment:
    """Take the try with the highest accuracy + worst client - discrepancy, or else the defaults."""

    def merit(experiment: Experiment) -> float:
        mean = results.runs(experiment)[list(COLUMNS)].mean().fillna(0)
        return float(
            mean["accuracy"] + mean["worst_client_accuracy"] - mean["subgroup_discrepancy"]
        )

    changes = {}
    if best := max(made_tries(results, data, method), key=merit, default=None):
        setting, (default, *_) = GRIDS[method]
        changes = {} if best.changes[setting] == default else {setting: best.changes[setting]}
    return Experiment(data, method, changes, SEEDS)


def every_method(results: Results) -> str:
    rows = []
    for data in DATA:
        for method in METHODS:
            if len(runs := results.runs(best := tuned(results, data, method))):
                first = f"`{data}`, floor {floor(runs)}" if method == "fedavg" else ""
                name = f"`{method}`" + (f", `{best.variant}`" if best.changes else "")
                is_tuned = "yes" if made_tries(results, data, method) else ""
                rows.append([first, name, is_tuned, str(len(runs)), *figures(runs)])
    return markdown(["Data", "Method", "Tuned", "Seeds", *COLUMNS.values()], rows)


def headline(results: Results) -> str:
    rows = []
    for data in ("blood-cells", "digits", "ist"):
        for method in ("fedavg", "lipfed", "adapt"):
            means = results.runs(Experiment(data, method, seeds=SEEDS))[list(COLUMNS)].mean()
            cells = [
                f"{v:.2f}" if name == "subgroup_discrepancy" else f"{100 * v:.0f}"
                for name, v in means.items()
            ]
            rows.append([f"`{data}`" if method == "fedavg" else "", f"`{method}`", *cells])
    return markdown(["Data", "Method", *COLUMNS.values()], rows)


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/experiments"), help="for the runs")
    parser.add_argument("--results", type=Path, help="for the tables (default: OUT/results)")
    parser.add_argument("--data", nargs="+", choices=DATA, default=DATA)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--profile", choices=("reduced", "tiny"), default="reduced")
    parser.add_argument("--engine", choices=("auto", "ray", "local"), default="auto")
    parser.add_argument("--pretrained", action="store_true", help="only the pretrained networks")
    options = parser.parse_args(words)
    results = Results((options.results or options.out / "results") / options.profile)
    failures: list[str] = []

    def make(experiments: Sequence[Experiment]) -> None:
        for experiment in results.missing(experiments):
            failed = results.make(experiment, options.out, options.engine)
            failures.extend(f"Failed: {experiment.data}, {k}: {v}" for k, v in failed.items())

    make(PRETRAINED if options.pretrained else [])
    for data in () if options.pretrained else options.data:
        for method in options.methods:
            make(tries(data, method))
            make([tuned(results, data, method)])
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
