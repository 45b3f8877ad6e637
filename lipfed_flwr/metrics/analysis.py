"""Everything that an audit or a run says about its sites, as plain values."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtri

from lipfed_flwr.metrics.causes import Cause, MovedThreshold, cause_of, moved_threshold
from lipfed_flwr.metrics.crowd import Crowd, overall
from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.fairness import fairness
from lipfed_flwr.metrics.findings import Comparison, Findings, find
from lipfed_flwr.metrics.intervals import SIGNIFICANCE, Figure, Z, ratio, wilson_interval
from lipfed_flwr.metrics.layout import Layout
from lipfed_flwr.metrics.mistakes import worse_than_guessing
from lipfed_flwr.metrics.new_site import new_site
from lipfed_flwr.metrics.performance import ALL, performance, performance_by_client

Row = dict[str, Any]
_CALIBRATION_LEVEL, _FAIR_SLOPE = 0.001, 0.8
CATEGORY_COLUMNS = ["column", "category", "metric", "label", "value", "low", "high"]


@dataclass(frozen=True)
class Analysis:
    evidence: Evidence
    min_gap: float
    threshold: float | None = None
    """The probability at which net benefit weighs false alarms against misses. Unset: a half."""

    @property
    def layout(self) -> Layout:
        return self.evidence.layout

    @property
    def threshold_used(self) -> float:
        return 0.5 if self.threshold is None else self.threshold

    @cached_property
    def crowd(self) -> Crowd | None:
        return Crowd.of(self.evidence)

    @cached_property
    def overall(self) -> Evidence:
        return overall(self.evidence)

    @property
    def has_spread(self) -> bool:
        """Whether many small sites differ in accuracy beyond chance, and by enough to matter."""
        crowd = self.crowd
        return bool(crowd and crowd.spread.low > 0 and crowd.spread.value >= self.min_gap)

    @cached_property
    def findings(self) -> Findings:
        level = SIGNIFICANCE / 2 if self.crowd else SIGNIFICANCE  # the spread has the other half
        return find(self.evidence, self.min_gap, self.overall, level)

    @cached_property
    def causes(self) -> dict[Comparison, Cause]:
        return {
            found: Cause("reversed")
            if found.client in self.reversed
            else cause_of(found, self.evidence)
            for found in self.findings.at_clients
        }

    @cached_property
    def reversed(self) -> dict[int | None, str]:
        """The figure that is worse than a guess, by client. None stands for all of them together."""
        clients = range(len(self.layout.clients))
        found: dict[int | None, str | None]
        found = {k: worse_than_guessing(self.evidence, slice(k, k + 1)) for k in clients}
        # One large site can turn the pooled figure round.
        is_sound = (f["auc"].low > 0.5 or f["balanced_accuracy"].low > 0.5 for f in self.by_client)
        if (pooled := worse_than_guessing(self.overall)) and clients[1:] and not any(is_sound):
            return {None: pooled}
        return {client: figure for client, figure in found.items() if figure}

    @cached_property
    def moved_thresholds(self) -> dict[int, MovedThreshold]:
        """By client, for those whose findings are all about one label, and not owed to their cases."""
        labels: dict[Any, set[int]] = {}
        for found in self.findings.at_clients:
            labels.setdefault(found.client, set()).add(found.label)
        one_sided = {client: min(each) for client, each in labels.items() if len(each) == 1}
        spared = {found.client for found, cause in self.causes.items() if cause.is_expected}
        spared |= self.reversed.keys()
        one_sided = {k: label for k, label in one_sided.items() if k not in spared}
        moved = {k: moved_threshold(k, label, self.evidence) for k, label in one_sided.items()}
        return {client: each for client, each in moved.items() if each}

    @cached_property
    def pooled(self) -> dict[str, Figure]:
        return performance(self.overall, threshold=self.threshold_used)

    @cached_property
    def by_client(self) -> list[dict[str, Figure]]:
        return performance_by_client(self.evidence, self.threshold_used)

    @cached_property
    def by_category(self) -> dict[tuple[str, str], dict[str, Figure]]:
        masks, at = self.layout.categories(), self.threshold_used
        return {name: performance(self.overall, ALL, mask, at) for name, mask in masks.items()}

    @cached_property
    def fairness(self) -> dict[str, float]:
        """Where hidden rows count, sites are compared as they are shown, and categories by all."""
        found = fairness(self.evidence)
        if self.overall is not self.evidence:
            found |= {name: each for name, each in fairness(self.overall).items() if ":" in name}
        if self.crowd:
            found["worst_tenth_accuracy"] = self.crowd.figures["worst_tenth_accuracy"]
        return found

    @cached_property
    def new_site(self) -> dict[str, dict[str, float]]:
        """Of a crowd, only the few sites with enough cases of both labels would be in it. Sites
        that score the same examples are no sample of sites."""
        if self.crowd or self.evidence.shares_test:
            return {}
        return new_site(self.evidence, self.by_client)

    @cached_property
    def wrong_slopes(self) -> dict[int | None, float]:
        """The calibration slopes that are far from 1 beyond chance: that of all sites, under None,
        or else each site's."""
        for parts in ({None: self.pooled}, dict(enumerate(self.by_client))):
            slopes = {k: f.get("calibration_slope", Figure()) for k, f in parts.items()}
            reach = -ndtri(_CALIBRATION_LEVEL / len(slopes)) / Z
            if found := {
                k: value
                for k, (value, _, high) in slopes.items()
                if abs(value - 1) > reach * (high - value)
                and not _FAIR_SLOPE <= value <= 1 / _FAIR_SLOPE
                and not self.reversed.keys() & {k, None}
            }:
                return found
        return {}

    @cached_property
    def miscalibrated(self) -> list[int]:
        """The clients whose observed over expected is 10% or more from 1, and far beyond chance."""
        if not self.layout.is_binary:
            return []
        value, low, high = np.array([f["observed_over_expected"] for f in self.by_client]).T
        errors = Z * ratio(np.abs(value - 1), np.where(value > 1, value - low, high - value))
        is_off = (errors > -ndtri(_CALIBRATION_LEVEL / len(value))) & (np.abs(value - 1) >= 0.1)
        return list(map(int, np.flatnonzero(is_off)))

    def _named(self, figures: dict[str, Figure]) -> dict[str, Figure]:
        """While it is unclear which label is positive, a figure is named after its label."""
        layout = self.layout
        if layout.is_positive_clear or not layout.is_binary:
            return figures
        yes, no = layout.labels[layout.positive], layout.labels[1 - layout.positive]
        names = {"sensitivity": f"tpr:{yes}", "specificity": f"tpr:{no}", "ppv": f"precision:{yes}"}
        names |= {"npv": f"precision:{no}", "selection_rate": f"selection_rate:{yes}"}
        return {names.get(metric, metric): figure for metric, figure in figures.items()}

    def site_rows(self) -> list[Row]:
        return [
            {"client": client, "metric": metric} | figure._asdict()
            for client, figures in zip(self.layout.clients, self.by_client, strict=True)
            for metric, figure in self._named(figures).items()
        ]

    def category_rows(self) -> list[Row]:
        rows = []
        for (column, category), strata in self.layout.categories().items():
            rates = self.overall.for_pooling.cells[:, :, strata].sum(axis=(0, 2))
            tprs = map(Figure.of_share, rates.value, rates.size)
            named = self._named(self.by_category[column, category])
            figures = [(metric, None, each) for metric, each in named.items()]
            by_label = [("tpr", *each) for each in zip(self.layout.labels, tprs, strict=True)]
            for metric, label, figure in (*figures, *by_label):
                names = {"column": column, "category": category, "metric": metric, "label": label}
                rows.append(names | figure._asdict())
        return rows

    def subgroup_columns(self) -> dict[str, Any]:
        """Return a table with a row per subgroup. Counts are NaN where `hide_below` hides them."""
        evidence, cells = self.evidence, self.evidence.cells
        low, high = wilson_interval(cells.value * cells.size, cells.size)
        is_hidden, rates = evidence.hidden, cells.value
        if evidence.tally.rounded is not None:
            is_rounded = evidence.tally.rounded.reshape(rates.shape) > 0
            steps = 10 ** np.ceil(np.log10(np.maximum(cells.count, 100)))
            rates = np.where(is_rounded, np.rint(rates * steps) / steps, rates)
            is_hidden = is_hidden | is_rounded
        counts = {"count": cells.count, "correct": cells.correct}
        if is_hidden.any():
            counts = {name: np.where(is_hidden, np.nan, each) for name, each in counts.items()}
        figures = {"tpr": rates, "low": low, "high": high, "judged": evidence.judged}
        clients, groups = self.layout.clients, self.layout.groups
        names = {"client": [c for c in clients for _ in groups], "group": groups * len(clients)}
        return names | {name: array.ravel() for name, array in (counts | figures).items()}

    def usual_prediction(self) -> tuple[int, float] | None:
        """With two labels: the one that is nearly always predicted, if any, and how often."""
        rates = self.overall.by_label.sum(axis=0)
        if not self.layout.is_binary or not rates.count.all():
            return None
        label = int(rates.value.argmax())
        predicted = rates.correct[label] + (rates.count - rates.correct)[1 - label]
        is_one_sided = rates.value[label] > 0.95 and rates.value[1 - label] < 0.25
        return (label, float(ratio(predicted, rates.count.sum()))) if is_one_sided else None

    def summary(self) -> Row:
        """Return the entries of `summary.json` that follow from the counts."""
        counts, layout, findings = self.evidence.counts, self.layout, self.findings
        worst = self.evidence.worst_interval
        left_open = [each.gap.high for each in findings.largest_open.values()]
        has_positive = layout.is_binary and layout.is_positive_clear
        turned = [k for k in range(len(layout.clients)) if self.reversed.keys() & {k, None}]
        summary: Row = counts.metrics() | self.fairness
        summary |= self.crowd.summary() if self.crowd else {}
        summary |= {
            "sampling_floor": counts.sampling_floor(),
            "subgroups_too_small": counts.too_small,
            "worst_subgroup_interval": None if math.isnan(worst[0]) else list(worst),
            "positive": layout.labels[layout.positive] if has_positive else None,
            "pooled": {name: figure._asdict() for name, figure in self._named(self.pooled).items()},
            "new_site": self.new_site,
            **self.finding_rows(),
            "largest_gap_not_ruled_out": max(left_open, default=None),
            "detectable_gap": findings.detectable,
            "reversed_clients": [layout.clients[k] for k in turned],
            "not_judged": [
                {"client": layout.clients[k], "label": layout.labels[label]}
                for k, label in findings.not_judged
            ],
        }
        return dict(_without_nan(summary))

    def finding_rows(self) -> dict[str, list[Row]]:
        at_clients = list(map(self._client_finding, self.findings.at_clients))
        return {
            "findings": [row for row in at_clients if "group" in row],
            "label_findings": [row for row in at_clients if "label" in row],
            "group_findings": list(map(self._category_finding, self.findings.in_categories)),
        }

    def _client_finding(self, found: Comparison) -> Row:
        assert found.client is not None
        layout, moved = self.layout, self.moved_thresholds.get(found.client)
        row: Row = {"client": layout.clients[found.client]}
        row["label" if found.stratum is None else "group"] = found.group_in(layout)
        row |= {"cause": self.causes[found].name} | _sizes(found) | {"moved_threshold": None}
        if moved:
            yes, no = moved.after[layout.positive], moved.after[1 - layout.positive]
            after = self._named({"sensitivity": yes, "specificity": no})
            row["moved_threshold"] = {"threshold": moved.threshold}
            row["moved_threshold"] |= {name: figure.value for name, figure in after.items()}
        return row

    def _category_finding(self, found: Comparison) -> Row:
        assert found.category is not None
        column, value = found.category
        label = self.layout.labels[found.label]
        return {"column": column, "value": value, "label": label} | _sizes(found)


def _sizes(found: Comparison) -> Row:
    gap, *interval = found.gap
    return {"tpr": found.rate, "gap": gap, "gap_interval": interval, "p_value": found.p_value}


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(each) for key, each in value.items()}
    return None if isinstance(value, float) and math.isnan(value) else value
