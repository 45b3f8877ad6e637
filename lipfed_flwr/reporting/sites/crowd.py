"""Many small sites in words: what they show together, and never which one did worst by chance."""

from collections.abc import Mapping

import numpy as np

from lipfed_flwr.core.text import METRIC_TITLES, percent
from lipfed_flwr.metrics.analysis import Analysis
from lipfed_flwr.metrics.crowd import Crowd
from lipfed_flwr.metrics.intervals import worst_interval
from lipfed_flwr.reporting.sites.terms import Terms, points

CROWD_TITLES = {
    "accuracy": "Accuracy",
    "accuracy_spread": "Spread beyond chance",
    "worst_tenth_accuracy": "Worst tenth of sites",
    "worst_group_tpr": "Worst group",
}
TITLES = METRIC_TITLES | CROWD_TITLES
POOLED_NOTE = (
    "Subgroups under hide-below count in the figures over all sites, and are never shown singly. "
    "A group that is that small even over all the small sites is in no figure."
)


def plotted(is_crowd: bool) -> list[str]:
    """Return the three metrics that are followed over the rounds."""
    usual = ["accuracy", "subgroup_discrepancy", "worst_subgroup_tpr"]
    return ["accuracy", "worst_tenth_accuracy", "worst_group_tpr"] if is_crowd else usual


def spread(analysis: Analysis, crowd: Crowd) -> list[str]:
    value, low, high = map(points, crowd.spread)
    size = f"{value} points (95% interval {low} to {high})"
    verdict = (
        f"They differ by more than chance: the standard deviation of their true accuracies is {size}."
        if analysis.has_spread
        else "No difference that matters shows between them: beyond chance, the standard deviation "
        f"of their accuracies is {size}."
    )
    return [
        f"Accuracy is {percent(crowd.figures['accuracy'])} on average over {len(crowd.sizes):,} sites. "
        "Many are too small to judge alone, so they are judged together.",
        verdict,
        worst_tenth(crowd.summary()),
    ]


def worst_tenth(figures: Mapping[str, float]) -> str:
    return (
        f"The worst tenth of them have {percent(figures['worst_tenth_accuracy'])}, where chance alone "
        f"would give equal sites about {percent(figures['worst_tenth_by_chance'])}."
    )


def worst_group(crowd: Crowd, terms: Terms) -> list[str]:
    groups = crowd.groups
    if not (is_judged := groups.count >= max(crowd.shown.min_size, 1)).any():
        return []
    rates = np.where(is_judged, groups.value, np.inf)
    low, high = worst_interval(groups[is_judged].value, groups[is_judged].size)
    return [
        f"Pooled over the sites, the worst group is the cases with {terms.group(int(rates.argmin()))}, "
        f"where the model gets {rates.min():.1%} right. Allowing for luck, the lowest true rate of any "
        f"group is between {low:.1%} and {high:.1%}."
    ]
