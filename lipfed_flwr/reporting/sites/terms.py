"""Sites, cases and figures in the user's own words."""

import math
from dataclasses import dataclass

from lipfed_flwr.data.layouts import is_positive_clear
from lipfed_flwr.metrics.findings import Comparison
from lipfed_flwr.metrics.intervals import Figure
from lipfed_flwr.metrics.layout import Layout

# The metrics that are no percentages.
DIGITS = {"auc": 2, "expected_auc": 2, "observed_over_expected": 2, "brier": 3, "net_benefit": 3}
DIGITS |= {"calibration_slope": 2, "calibration_intercept": 2}


@dataclass(frozen=True)
class Terms:
    layout: Layout
    label_column: str | None = None
    client_column: str | None = None
    positive: str | None = None

    @property
    def is_positive_doubtful(self) -> bool:
        """Whether the second label counts as positive only because none was named."""
        return not is_positive_clear(self.layout.labels, self.positive)

    def site(self, client: int | None) -> str:
        """A site that is only a number gets its column's name, as in "region 5"."""
        assert client is not None
        name = self.layout.clients[client]
        return f"{self.client_column or 'site'} {name}" if name.isdecimal() else name

    def label(self, label: int) -> str:
        name, column = self.layout.labels[label], self.label_column or "label"
        return name if name.startswith((f"{column} <= ", f"{column} > ")) else f"{column} = {name}"

    def cases(self, label: int, stratum: int | None = None) -> str:
        values = () if stratum is None else self.layout.stratum_values[stratum]
        pairs = zip(self.layout.attributes, values, strict=False)
        return f"cases with {joined([self.label(label), *(f'{c} = {v}' for c, v in pairs)])}"

    def group(self, group: int) -> str:
        label, stratum = divmod(group, self.layout.shape[2])
        return self.cases(label, stratum).removeprefix("cases with ")

    def compared(self, comparison: Comparison) -> str:
        """Name the cases that a comparison is about."""
        if comparison.category:
            return f"{self.cases(comparison.label)} and {' = '.join(comparison.category)}"
        cases = self.cases(comparison.label, comparison.stratum)
        return f"{cases} at {self.site(comparison.client)}"

    def metric(self, label: int) -> str:
        if not self.layout.is_binary:
            return "rate of right answers"
        if self.is_positive_doubtful:
            return f"rate of right answers for {self.label(label)}"
        return self.key(label)

    def key(self, label: int) -> str:
        """Return the name under which `performance` has a label's TPR, if there are two."""
        return "sensitivity" if label == self.layout.positive else "specificity"

    def score(self, value: float, digits: int = 6) -> str:
        unit = {"percent": "%", "points": " points", "logit": " (logit)"}
        digits = digits if self.layout.scale.gives_probabilities else 6
        return f"{value:.{digits}g}{unit.get(self.layout.scale.name, '')}"


def joined(parts: list[str], most: int = 6) -> str:
    if len(parts) > most:
        parts = [*parts[: most - 1], f"{len(parts) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def points(gap: float) -> str:
    return f"{100 * gap:z.1f}"


def worst_sentence(place: str, tpr: float, low: float, high: float) -> str:
    return (
        f"The worst subgroup is {place}, where the model gets {tpr:.1%} right. Allowing for luck, "
        f"the lowest true rate of any subgroup is between {low:.1%} and {high:.1%}."
    )


def figure_text(metric: str, figure: Figure) -> str:
    if math.isnan(figure.value):
        return "no figure"
    if digits := DIGITS.get(metric):
        value, low, high = (f"{part:z.{digits}f}" for part in figure)
        return value if math.isnan(figure.low) else f"{value} ({low} to {high})"
    return f"{figure.value:.1%} ({points(figure.low)} to {points(figure.high)})"
