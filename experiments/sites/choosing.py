"""The recommended methods on real sites, beside `fedavg`, `local` and `pooled`.

These are the runs of docs/results.md#real-sites. `--methods` can name other baselines, and one that
has a setting to tune first gets three tries on validation data.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from experiments.common.cells import COLUMNS, figures, floor, markdown
from experiments.common.profiles import REAL_SITES
from experiments.common.results import Experiment, Results

SEEDS, TUNING_SEEDS = (0, 1, 2, 3, 4), (100,)
# The setting that each baseline is tuned on, with its default first.
GRIDS = {
    "ditto": ("ditto_strength", (0.1, 0.01, 1.0)),
    "afl": ("afl_step", (0.01, 0.1, 1.0)),
    "levelup": ("levelup_power", (8.0, 2.0, 4.0)),
}
# Pretrained networks. Their settings were chosen on the validation data of seed 100.
_RESNET = {"model": "timm:resnet18.a1_in1k", "optimizer": "adam"}
_FROZEN = {"freeze_backbone": True, "image_size": 128}
_WHOLE = {"image_size": 64, "learning_rate": 0.001, "rounds": 5, "local_epochs": 1}
PRETRAINED = [
    Experiment("blood-cells", "adapt", _RESNET | _FROZEN, SEEDS),
    Experiment("blood-cells", "adapt", _RESNET | _WHOLE | {"adapt_steps": 50}, SEEDS),
]


def with_site_models(data: str) -> str:
    """Return the method that the manual recommends for this data."""
    settings = REAL_SITES.get(data, {})
    is_table = settings.get("dataset") == "table" and "text_column" not in settings
    return "mixed+adapt" if is_table else "adapt"


def methods_for(data: str) -> list[str]:
    own = with_site_models(data)
    return ["local", "pooled", "fedavg", "lipfed", *["mixed"] * (own != "adapt"), own]


def tries(data: str, method: str) -> list[Experiment]:
    setting, values = GRIDS.get(method, ("", ()))
    tried = ({"evaluate_on": "validation", setting: value} for value in values)
    return [Experiment(data, method, each, TUNING_SEEDS) for each in tried]


def tuned(results: Results, data: str, method: str) -> Experiment:
    """Take the try with the highest accuracy + worst client - discrepancy, or else the defaults."""

    def merit(experiment: Experiment) -> float:
        mean = results.runs(experiment)[list(COLUMNS)].mean().fillna(0)
        return float(
            mean["accuracy"] + mean["worst_client_accuracy"] - mean["subgroup_discrepancy"]
        )

    chosen = {}
    if best := max(tries(data, method), key=merit, default=None):
        setting, (default, *_) = GRIDS[method]
        chosen = {} if best.changes[setting] == default else {setting: best.changes[setting]}
    return Experiment(data, method, chosen, SEEDS)


def complete_runs(results: Results, data: str, method: str) -> pd.DataFrame:
    runs = results.runs(Experiment(data, method, seeds=SEEDS))
    assert len(runs) == len(SEEDS), f"{method} on {data} lacks a seed"
    return runs


def real_sites(results: Results) -> str:
    rows = []
    for data in REAL_SITES:
        first = f"`{data}`, floor {floor(complete_runs(results, data, 'fedavg'))}"
        first = first.removesuffix(", floor nan")  # no subgroup is large enough to judge
        for place, method in enumerate(methods_for(data)):
            runs = complete_runs(results, data, method)
            rows.append(["" if place else first, f"`{method}`", *figures(runs)])
    return markdown(["Data", "Method", *COLUMNS.values()], rows)


def headline(results: Results) -> str:
    rows = []
    for data in ("ist", "blood-cells", "digits"):
        for place, method in enumerate(["fedavg", "lipfed", with_site_models(data)]):
            means = complete_runs(results, data, method)[list(COLUMNS)].mean()
            cells = [
                f"{value:.2f}" if name == "subgroup_discrepancy" else f"{100 * value:.0f}"
                for name, value in means.items()
            ]
            rows.append(["" if place else f"`{data}`", f"`{method}`", *cells])
    return markdown(["Data", "Method", *COLUMNS.values()], rows)


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/experiments"), help="for the runs")
    parser.add_argument("--results", type=Path, help="for the tables (default: OUT/results)")
    data = [*REAL_SITES, "acs-income", "sample", "mnist"]
    parser.add_argument("--data", nargs="+", choices=data, default=[*REAL_SITES])
    parser.add_argument("--methods", nargs="+", help="default: those of the published table")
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
    for name in () if options.pretrained else options.data:
        for method in options.methods or methods_for(name):
            make(tries(name, method))
            make([tuned(results, name, method)])
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
