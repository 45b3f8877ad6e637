"""A sweep's charts. Matplotlib is slow to import, so only drawing one imports `figures.py`."""

from collections.abc import Sequence
from dataclasses import dataclass

from lipfed_flwr.reporting.comparison import Variant
from lipfed_flwr.reporting.sites.plots import MAX_HEAT_PANELS

DPI, VARIED = 150, "varied"


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    drawn_by: str
    """A function in `figures.py`."""

    def render(self, variants: Sequence[Variant], formats: Sequence[str]) -> dict[str, bytes]:
        from lipfed_flwr.reporting import figures

        return figures.rendered(getattr(figures, self.drawn_by), variants, formats, DPI)


CHARTS = {
    "discrepancy": Chart(
        "Discrepancy",
        "Each box holds the gaps of all groups (left) or clients (right), from all seeds. "
        "Further left is fairer.",
        "discrepancy",
    ),
    "accuracy": Chart(
        "Accuracy", "The mean over seeds with its 95% interval. Each tick is one seed.", "accuracy"
    ),
    VARIED: Chart(
        "Against the varied settings",
        "Means over seeds, with 95% intervals. A level dashed line is a method that ignores the "
        "setting, and was trained once.",
        "against_varied",
    ),
    "trade-off": Chart(
        "Subgroup against group fairness",
        "Means over seeds, with 95% intervals. The lower left is fairer on both counts.",
        "trade_off",
    ),
    "convergence": Chart(
        "Convergence", "The global model after each round, as a mean over any seeds.", "convergence"
    ),
    "heat-map": Chart(
        "Who is served how well",
        "Each subgroup's TPR, as a mean over seeds. Grey is empty or too small to judge. "
        f"At most {MAX_HEAT_PANELS} panels are drawn.",
        "heat_map",
    ),
}
