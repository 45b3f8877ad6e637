"""Sites, cases and figures in the user's own words, and the sentences that several reports share."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from lipfed_flwr.config import catalog
from lipfed_flwr.config.values import is_frame
from lipfed_flwr.core.text import METRIC_TITLES, number, percent
from lipfed_flwr.data.layouts import is_positive_clear
from lipfed_flwr.metrics.analysis import Analysis
from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.findings import Comparison
from lipfed_flwr.metrics.intervals import Figure, worst_interval
from lipfed_flwr.storage.stored_run import StoredRun

Summary = Mapping[str, Any]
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
        case = "clip" if run.settings["dataset"] == "audio" else case
        return cls(run.setting("label"), column, case)

    def site(self, name: str) -> str:
        """A site that is only a number gets its column's name, as in "region 5"."""
        return f"{self.client_column or 'site'} {name}" if name.isdecimal() else name

    def group(self, name: str) -> str:
        """Name a label, or a group, which starts with its label."""
        column = self.label_column or "label"
        return name if name.startswith((f"{column} <= ", f"{column} > ")) else f"{column} = {name}"

    def cases(self, group: str) -> str:
        return f"{self.case}s with {self.group(group)}"


class Subject:
    """One model's analysis, with the user's words for it. `positive` is the setting."""

    def __init__(self, analysis: Analysis, summary: Summary, names: Names, positive: str | None):
        self.analysis, self.summary, self.names = analysis, summary, names
        self.layout, self.evidence = analysis.layout, analysis.evidence
        # If so, the second label counts as positive only because none was named.
        self.is_positive_doubtful = not is_positive_clear(self.layout.labels, positive)

    @classmethod
    def of_run(cls, run: StoredRun, held_out: Analysis | None = None) -> Self:
        """The findings are made anew, since the rules may have changed since the run."""
        analysis = held_out or run.analysis
        summary = run.summary | (run.summary["held_out"] if held_out else {})
        summary |= analysis.finding_rows() | (analysis.crowd.summary() if analysis.crowd else {})
        summary |= {"new_site": {}} if analysis.evidence.shares_test else {}
        return cls(analysis, summary, Names.of_run(run), run.setting("positive"))

    @cached_property
    def reversed(self) -> list[int]:
        named, clients = sites_with_reversed_data(self.summary), enumerate(self.layout.clients)
        return [k for k, name in clients if name in named or k in self.analysis.reversed]

    @property
    def is_all_case_mix(self) -> bool:
        return {cause.name for cause in self.analysis.causes.values()} == {"case-mix"}

    def site(self, client: Any) -> str:
        return self.names.site(self.layout.clients[client])

    def sites(self, clients: Iterable[Any]) -> str:
        return joined(map(self.site, clients))

    def label(self, label: int) -> str:
        return self.names.group(self.layout.labels[label])

    def cases(self, label: int) -> str:
        return self.names.cases(self.layout.labels[label])

    def compared(self, found: Comparison) -> str:
        """Name the cases that a comparison is about."""
        if found.category:
            return f"{self.cases(found.label)} and {' = '.join(found.category)}"
        return f"{self.names.cases(found.group_in(self.layout))} at {self.site(found.client)}"

    def score(self, value: float, digits: int = 6) -> str:
        unit = {"percent": "%", "points": " points", "logit": " (logit)"}
        digits = digits if self.layout.scale.gives_probabilities else 6
        return f"{value:.{digits}g}{unit.get(self.layout.scale.name, '')}"


def sites_with_reversed_data(summary: Summary) -> set[str]:
    """A model that has learnt a site's reversal hides it, but the checks on the data do not."""
    return {each["site"] for each in summary["problems"] if each["code"].startswith("reversed-")}


def doubts_about(site: str, summary: Summary) -> str:
    """Return the site's warnings that could explain a finding there."""
    codes = {problem["code"] for problem in summary["problems"] if problem["site"] == site}
    return "" if codes == {"same-person"} else " ".join(summary["site_warnings"].get(site, ()))


def doubted_sites(summary: Summary) -> list[str]:
    flagged = (each["client"] for each in (*summary["findings"], *summary["label_findings"]))
    return [site for site in dict.fromkeys(flagged) if doubts_about(site, summary)]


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


def joined(names: Iterable[str], most: int = 6) -> str:
    if len(parts := list(names)) > most:
        parts = [*parts[: most - 1], f"{len(parts) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def points(gap: float) -> str:
    return f"{100 * gap:z.1f}"


def figure_text(metric: str, figure: Figure) -> str:
    if math.isnan(figure.value):
        return "no figure"
    digits = DIGITS.get(metric)
    value, low, high = (f"{part:z.{digits}f}" if digits else points(part) for part in figure)
    value += "" if digits else "%"
    return value if math.isnan(figure.low) else f"{value} ({low} to {high})"


def worst_text(kind: str, name: Callable[[int], str], rates: Any, sizes: Any, judged: Any) -> str:
    """Tell the lowest of the `judged` rates, if there are any. `name` is given its place."""
    if not judged.any():
        return ""
    worst = int(np.where(judged, rates, np.inf).argmin())
    low, high = worst_interval(rates[judged], sizes[judged])
    return (
        f"The worst {kind} is {name(worst)}, with {rates.flat[worst]:.1%} right. Allowing for luck, "
        f"the lowest true rate is between {low:.1%} and {high:.1%}."
    )


def floor_text(floor: float, evidence: Evidence) -> str:
    """The floor draws each site's cases anew, so it is too high where they share them."""
    return f"about {number(floor)}{' or less' if evidence.shares_test else ''}"


def worst_tenth_text(figures: Summary) -> str:
    return (
        f"The worst tenth of the sites have {percent(figures['worst_tenth_accuracy'])}, where chance "
        f"alone would give equal sites about {percent(figures['worst_tenth_by_chance'])}."
    )


def paragraphs(*parts: Iterable[str]) -> list[str]:
    """Join each part's sentences, and leave out what is empty."""
    return [text for part in parts if (text := " ".join(filter(None, part)))]


def settings_text(settings: Summary) -> str:
    return "; ".join(f"{name} = {value}" for name, value in settings.items() if value != "auto")
