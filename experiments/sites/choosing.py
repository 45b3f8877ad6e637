"""LipFed, adapt and the other methods on real sites: the runs and the tables of docs/choosing.md.

Each other method gets three tries on validation data, and its best is then run on test data.
"""

import argparse
import sys
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from experiments.common.cells import COLUMNS, changes, figures, floor, markdown
from experiments.common.profiles import REAL_SITES, REVERSED
from experiments.common.results import Experiment, Results
from lipfed_flwr.metrics.intervals import Estimate
from lipfed_flwr.reporting.tables import estimate_text

DATA = ("blood-cells", "digits", "ist", "acs-income", "gusto", "impact", "heart", "sample", "mnist")
SEEDS, TUNING_SEEDS = (0, 1, 2, 3, 4), (100,)
# The setting that each method is tuned on, with its default first. fedbn has none.
GRIDS = {
    "ditto": ("ditto_strength", (0.1, 0.01, 1.0)),
    "afl": ("afl_step", (0.01, 0.1, 1.0)),
    "levelup": ("levelup_power", (8.0, 2.0, 4.0)),
}
METHODS = ("fedavg", "lipfed", "pooled", "local", "adapt", "fedbn", *GRIDS)
RISKS = [
    Experiment(data, method, own, SEEDS)
    for data, own in {"ist": {"class_weight": "none"}, "gusto": {}, "impact": {}}.items()
    for method in ("fedavg", "lipfed")
]
WRONG_LABELS = [Experiment(data, m, seeds=SEEDS) for data in REVERSED for m in ("fedavg", "lipfed")]
SMALL_SITES = [Experiment("heart", m, seeds=tuple(range(20))) for m in ("fedavg", "adapt")]
# Pretrained networks. Their settings were chosen on the validation data of seed 100.
RESNET = {"model": "timm:resnet18.a1_in1k", "optimizer": "adam"}
_FROZEN = {"freeze_backbone": True, "image_size": 128}
_WHOLE = {"image_size": 64, "learning_rate": 0.001, "rounds": 5, "local_epochs": 1}
PRETRAINED = [
    Experiment("blood-cells", "adapt", RESNET | _FROZEN, SEEDS),
    Experiment("blood-cells", "adapt", RESNET | _WHOLE | {"adapt_steps": 50}, SEEDS),
]


def tries(data: str, method: str) -> list[Experiment]:
    setting, values = GRIDS.get(method, ("", ()))
    tried = ({"evaluate_on": "validation", setting: value} for value in values)
    return [Experiment(data, method, each, TUNING_SEEDS) for each in tried]


def made_tries(results: Results, data: str, method: str) -> list[Experiment]:
    return [each for each in tries(data, method) if len(results.runs(each))]


def tuned(results: Results, data: str, method: str) -> Experiment:
    """Take the try with the highest accuracy + worst client - discrepancy, or else the defaults."""

    def merit(experiment: Experiment) -> float:
        mean = results.runs(experiment)[list(COLUMNS)].mean().fillna(0)
        return float(
            mean["accuracy"] + mean["worst_client_accuracy"] - mean["subgroup_discrepancy"]
        )

    chosen = {}
    if best := max(made_tries(results, data, method), key=merit, default=None):
        setting, (default, *_) = GRIDS[method]
        chosen = {} if best.changes[setting] == default else {setting: best.changes[setting]}
    return Experiment(data, method, chosen, SEEDS)


def with_equal_sites(data: str, method: str) -> Experiment:
    """Images have that by default."""
    is_default = REAL_SITES.get(data, {}).get("dataset") == "images"
    return Experiment(data, method, {} if is_default else {"site_weights": "equal"}, SEEDS)


def shown(results: Results, data: str, method: str) -> list[Experiment]:
    """FedAvg and pooled with equal sites tell what LipFed's barrier adds, and how much it could."""
    if method == "pooled":
        return [with_equal_sites(data, method)]
    best, equal = tuned(results, data, method), with_equal_sites(data, method)
    return [best, equal] if method == "fedavg" and equal != best else [best]


def every_method(results: Results) -> str:
    rows = []
    for data, method in product(DATA, METHODS):
        for each in shown(results, data, method):
            if len(runs := results.runs(each)):
                is_first = method == "fedavg" and not each.changes
                first = f"`{data}`, floor {floor(runs)}" if is_first else ""
                name = f"`{method}`" + (f", `{each.variant}`" if each.changes else "")
                name += ", tuned" if made_tries(results, data, method) else ""
                rows.append([first, name, str(len(runs)), *figures(runs)])
    return markdown(["Data", "Method", "Seeds", *COLUMNS.values()], rows)


def barrier(results: Results) -> str:
    """LipFed's paired change from FedAvg with the same recipe, and with equal weights."""
    rows = []
    for data in (name for name in DATA if name in REAL_SITES):
        lipfed = results.runs(Experiment(data, "lipfed", seeds=SEEDS))
        for place, each in enumerate(shown(results, data, "fedavg")):
            weights = "equal" if each == with_equal_sites(data, "fedavg") else "by size"
            cells = changes(lipfed, results.runs(each))
            rows.append(["" if place else f"`{data}`", weights, *cells])
    return markdown(["Data", "FedAvg's weights", *COLUMNS.values()], rows)


def risks(results: Results) -> str:
    rows = []
    for each in RISKS:
        mean = results.runs(each).mean(numeric_only=True)
        shares = (f"{100 * mean[name]:.1f}" for name in ("observed_share", "mean_risk"))
        scores = (f"{mean[name]:.4f}" for name in ("brier", "scikit_learn_brier"))
        rows.append([f"`{each.data}`", f"`{each.method}`", *shares, *scores])
    header = ["Observed (%)", "Mean risk (%)", "Brier score", "That of scikit-learn"]
    return markdown(["Data", "Method", *header], rows)


def wrong_labels(results: Results) -> str:
    rows = []
    for pair in zip(WRONG_LABELS[::2], WRONG_LABELS[1::2], strict=True):
        fedavg, lipfed = (results.runs(each)["others_accuracy"] for each in pair)
        columns = ((fedavg, ""), (lipfed, ""), (lipfed - fedavg, "+"))
        cells = (estimate_text("accuracy", Estimate.of(values), sign) for values, sign in columns)
        rows.append([REVERSED[pair[0].data], *cells])
    return markdown(["Reversed", "`fedavg`", "`lipfed`", "Change"], rows)


def small_sites(results: Results) -> str:
    fedavg, adapt = map(results.runs, SMALL_SITES)
    rows = [["`fedavg`", *figures(fedavg)], ["Change under `adapt`", *changes(adapt, fedavg)]]
    return markdown([f"`heart`, {len(adapt)} splits", *COLUMNS.values()], rows)


def headline(results: Results) -> str:
    rows = []
    for data, method in product(DATA[:3], ("fedavg", "lipfed", "pooled", "adapt")):
        for each in shown(results, data, method):
            if len(results.runs(each)) < len(SEEDS):
                continue
            cells = [
                f"{v:.2f}" if name == "subgroup_discrepancy" else f"{100 * v:.0f}"
                for name, v in results.runs(each)[list(COLUMNS)].mean().items()
            ]
            is_equal = method in ("fedavg", "pooled") and each == with_equal_sites(data, method)
            first = f"`{data}`" if method == "fedavg" and not each.changes else ""
            rows.append([first, f"`{method}`" + (", sites equal" if is_equal else ""), *cells])
    return markdown(["Data", "Method", *COLUMNS.values()], rows)


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/experiments"), help="for the runs")
    parser.add_argument("--results", type=Path, help="for the tables (default: OUT/results)")
    parser.add_argument("--data", nargs="+", choices=[*DATA, *REVERSED], default=[*DATA, *REVERSED])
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
        for method in options.methods if data in DATA else ():
            make(tries(data, method))
            make(shown(results, data, method))
        others = (*RISKS, *WRONG_LABELS, *SMALL_SITES)
        make([each for each in others if each.data == data and each.method in options.methods])
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
