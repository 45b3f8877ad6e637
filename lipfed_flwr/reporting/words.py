"""Sites, cases and figures in the user's own words."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from lipfed_flwr.config import catalog
from lipfed_flwr.config.values import is_frame
from lipfed_flwr.core.text import METRIC_TITLES, percent
from lipfed_flwr.metrics.intervals import Figure
from lipfed_flwr.storage.stored_run import StoredRun

CROWD_TITLES = {
    "accuracy": "Accuracy",
    "accuracy_spread": "Spread beyond chance",
    "worst_tenth_accuracy": "Worst tenth of sites",
    "worst_group_tpr": "Worst group",
}
TITLES = METRIC_TITLES | CROWD_TITLES
# The metrics that are no percentages.
DIGITS = {"auc": 2, "expected_auc": 2, "observed_over_expected": 2, "brier": 3, "net_benefit": 3}
DIGITS |= {"calibration_slope": 2, "calibration_intercept": 2}


@dataclass(frozen=True)
class Names:
    label_column: str | None = None
    client_column: str | None = None
    case: str = "case"
    """What one example is, such as an image."""

    @classmethod
    def of_run(cls, run: StoredRun) -> Self:
        case = "image" if len(run.task.input_shape) == 3 else "text" if run.task.text else "case"
        column = "client" if has_made_up_sites(run) else run.setting("client_column")
        return cls(
            run.setting("label"), column, "clip" if run.settings["dataset"] == "audio" else case
        )

    def site(self, name: str) -> str:
        """A site that is only a number gets its column's name, as in "region 5"."""
        return f"{self.client_column or 'site'} {name}" if name.isdecimal() else name

    def group(self, name: str) -> str:
        """Name a label, or a group, which starts with its label."""
        column = self.label_column or "label"
        return name if name.startswith((f"{column} <= ", f"{column} > ")) else f"{column} = {name}"

    def cases(self, group: str) -> str:
        return f"{self.case}s with {self.group(group)}"


def has_made_up_sites(run: StoredRun) -> bool:
    is_public = catalog.DATASETS[run.settings["dataset"]].is_public
    return run.task.is_dealt or (is_public and not run.task.table)


def data_name(run: StoredRun) -> str:
    if run.settings["dataset"] not in catalog.OWN_DATA:
        return str(run.settings["dataset"])
    if run.summary["deployed"] or is_frame(run.setting("data")):
        return "a table" if run.task.table else f"{Names.of_run(run).case}s"
    return Path(run.settings["data"]).name


def headline_metrics(is_crowd: bool) -> list[str]:
    """A discrepancy says little alone, so these are always shown together."""
    if is_crowd:
        return ["accuracy", "worst_tenth_accuracy", "worst_group_tpr"]
    return ["accuracy", "subgroup_discrepancy", "worst_subgroup_tpr"]


def joined(parts: list[str], most: int = 6) -> str:
    if len(parts) > most:
        parts = [*parts[: most - 1], f"{len(parts) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def points(gap: float) -> str:
    return f"{100 * gap:z.1f}"


def figure_text(metric: str, figure: Figure) -> str:
    if math.isnan(figure.value):
        return "no figure"
    digits = DIGITS.get(metric)
    value, low, high = (f"{part:z.{digits}f}" if digits else points(part) for part in figure)
    value += "" if digits else "%"
    return value if math.isnan(figure.low) else f"{value} ({low} to {high})"


def worst_sentence(kind: str, place: str, tpr: float, low: float, high: float) -> str:
    return (
        f"The worst {kind} is {place}, with {tpr:.1%} right. Allowing for luck, the lowest true "
        f"rate is between {low:.1%} and {high:.1%}."
    )


def worst_tenth_sentence(tenth: float, by_chance: float) -> str:
    return (
        f"The worst tenth of the sites have {percent(tenth)}, where chance alone would give equal "
        f"sites about {percent(by_chance)}."
    )
