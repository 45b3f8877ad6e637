"""Tables of one model's figures at its sites."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from lipfed_flwr.metrics.analysis import Analysis
from lipfed_flwr.metrics.intervals import Figure
from lipfed_flwr.reporting.sites.plots import Part
from lipfed_flwr.reporting.sites.terms import Terms, figure_text
from lipfed_flwr.reporting.tables import Table

GROUPS = "Groups, pooled over the sites"
_TITLES = {
    "accuracy": "Accuracy",
    "auc": "AUC",
    "expected_auc": "Expected AUC",
    "calibration_slope": "Calibration slope",
    "calibration_intercept": "Calibration intercept",
    "brier": "Brier score",
    "selection_rate": "Selection rate",
    "net_benefit": "Net benefit",
}


def more_figures(parts: Sequence[Part], analysis: Analysis) -> Table:
    meanings = {
        "expected_auc": "The expected AUC is what the model would reach if its risks came true. It is "
        "lower where patients are more alike.",
        "brier": "The Brier score is the mean squared error of the risks, and 0 is perfect.",
        "selection_rate": "The selection rate is the share of cases that the model flags.",
        "net_benefit": "The net benefit is the right alarms per case, less the false ones weighed by "
        f"the odds of a risk of {analysis.threshold_used:.3g}.",
    }
    known = _known(parts, [*meanings])
    beside = ["auc"] if "expected_auc" in known else []
    return _table(parts, beside + known, " ".join(meanings[metric] for metric in known))


def held_out_table(parts: Sequence[Part]) -> Table:
    caption = "The sites that did not train, on all their rows, with 95% intervals."
    sites = [part for part in parts if part.kind == "site"]
    return _table(sites, ["accuracy", "auc", "calibration_slope", "calibration_intercept"], caption)


def groups_table(terms: Terms, **columns: Analysis | None) -> Table:
    """Return each group's TPR over all the sites of each crowd."""
    crowds = {title: each.crowd.groups for title, each in columns.items() if each and each.crowd}
    rows = [
        [
            terms.group(group),
            *(
                figure_text("tpr", Figure.of_share(each.value.flat[group], each.size.flat[group]))
                for each in crowds.values()
            ),
        ]
        for group in range(len(terms.layout.groups) if crowds else 0)
    ]
    caption = "The share of each group that the model gets right, with its 95% interval."
    return Table(caption, ["Group", *(title.replace("_", " ") for title in crowds)], rows)


def new_site_table(summary: Mapping[str, Any]) -> Table:
    rows = [
        [
            _TITLES[metric],
            figure_text(metric, Figure(each["value"], each["low"], each["high"])),
            new_site_range(each),
            f"{each['i_squared']:.0%}",
        ]
        for metric, each in summary.get("new_site", {}).items()
    ]
    caption = (
        "A random-effects summary. Of other sites like these, 19 in 20 would have a true value within "
        "the range. It is rough with fewer than ten sites. I² is the share of the differences between "
        "sites that is not chance."
    )
    if summary.get("kind") != "audit" and "held_out" not in summary:
        caption += " These sites trained the model, which flatters it. hold-out-sites avoids that."
    return Table(
        caption, ["Figure", "Typical site (95% interval)", "Range at a new site", "I²"], rows
    )


def new_site_range(figures: Mapping[str, float]) -> str:
    return f"{figures['new_site_low']:z.2f} to {figures['new_site_high']:z.2f}"


def _known(parts: Sequence[Part], metrics: list[str]) -> list[str]:
    return [m for m in metrics if any(not math.isnan(_of(part, m).value) for part in parts)]


def _of(part: Part, metric: str) -> Figure:
    return part.figures.get(metric, Figure())


def _table(parts: Sequence[Part], metrics: list[str], caption: str) -> Table:
    metrics = _known(parts, metrics)
    rows = [[part.name, *(figure_text(m, _of(part, m)) for m in metrics)] for part in parts]
    return Table(
        caption, ["Site", *(_TITLES[metric] for metric in metrics)], rows if metrics else []
    )
