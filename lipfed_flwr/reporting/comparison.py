"""The statistics of a sweep: means over seeds, and paired differences from FedAvg."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from lipfed_flwr.core.errors import clients_named
from lipfed_flwr.core.text import METRIC_TITLES
from lipfed_flwr.metrics.counts import SubgroupCounts
from lipfed_flwr.metrics.intervals import Estimate, holm
from lipfed_flwr.reporting.disclosures import privacy_limits

if TYPE_CHECKING:
    from lipfed_flwr.api.run_result import Run

BASELINE = "fedavg"
SIGNIFICANCE = 0.05
_NOTABLE_FALL = 0.002
VALIDATION_NOTE = "These are validation figures, for tuning. No test data was scored."


@dataclass(frozen=True)
class Variant:
    """One method at one value of the varied setting, with its completed runs by seed."""

    method: str
    varied: dict[str, str]
    runs: dict[int, "Run"]

    @property
    def key(self) -> dict[str, Any]:
        return {"method": self.method} | self.varied

    @property
    def condition(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.varied.items())

    @property
    def name(self) -> str:
        return f"{self.method} ({self.condition})" if self.varied else self.method

    @property
    def first(self) -> "Run":
        return next(iter(self.runs.values()))

    @property
    def too_small(self) -> int:
        """The most subgroups that any of the runs had to leave unjudged."""
        return max(run.counts.too_small for run in self.runs.values())

    @property
    def missing(self) -> list[str]:
        """The clients that any of the runs went on without."""
        each = (run.summary.get("missing_clients", ()) for run in self.runs.values())
        return list(dict.fromkeys(name for names in each for name in names))

    def estimate(self, metric: str) -> Estimate:
        values = [run.summary.get(metric) for run in self.runs.values()]
        return Estimate.of(np.array(values, dtype=float))

    @cached_property
    def subgroups(self) -> pd.DataFrame:
        """Each subgroup's TPR, with an interval over the seeds or, for one seed, Wilson's."""
        columns = ["client", "group", "count", "tpr", "low", "high", "judged"]
        if len(self.runs) == 1:
            return self.first.subgroups[columns].assign(interval="test examples")
        rows = []
        cells = pd.concat([run.subgroups for run in self.runs.values()])
        for (client, group), cell in cells.groupby(["client", "group"], sort=False):
            tpr = Estimate.of(cell["tpr"])
            bounds = np.clip([tpr.low, tpr.high], 0, 1)
            rows.append(
                [client, group, cell["count"].min(), tpr.mean, *bounds, cell["judged"].all()]
            )
        return pd.DataFrame(rows, columns=columns).assign(interval="seeds")


@dataclass(frozen=True)
class Difference:
    """An arm minus FedAvg, seed by seed."""

    arm: Variant
    baseline: Variant
    changes: dict[str, Estimate]
    lower_end: float
    upper_end: float
    """How far each group's lowest and highest TPR moved, on average over groups and seeds."""
    p_value: float
    """Of the change in subgroup discrepancy, adjusted for all the comparisons of the sweep."""

    @property
    def discrepancy(self) -> Estimate:
        return self.changes["subgroup_discrepancy"]

    @property
    def levels_down(self) -> str:
        """Did the gap narrow `only`, or `mostly`, because better subgroups got worse? Else `no`."""
        if not (self.discrepancy.mean < 0 and self.upper_end < -_NOTABLE_FALL):
            return "no"
        if self.lower_end < -self.upper_end / 10:
            return "only"
        return "mostly" if self.lower_end < -self.upper_end else "no"


def differences_from_baseline(arms: Sequence[Variant]) -> list[Difference]:
    """Pair each arm with FedAvg at the same varied value, on the seeds that both completed."""
    baselines = {arm.condition: arm for arm in arms if arm.method == BASELINE}
    found = []
    for arm in arms:
        baseline = baselines.get(arm.condition, arm)
        pairs = [
            (run, baseline.runs[seed]) for seed, run in arm.runs.items() if seed in baseline.runs
        ]
        if baseline is arm or not pairs:
            continue
        changes = {
            metric: Estimate.of(
                [ours.metrics[metric] - base.metrics[metric] for ours, base in pairs]
            )
            for metric in METRIC_TITLES
        }
        moves = np.array([_ends(ours.counts) - _ends(base.counts) for ours, base in pairs])
        lower, upper = (Estimate.of(end).mean for end in moves.T)
        found.append(Difference(arm, baseline, changes, lower, upper, p_value=np.nan))
    adjusted = holm([difference.discrepancy.p_value for difference in found])
    return [replace(d, p_value=float(p)) for d, p in zip(found, adjusted, strict=True)]


def caveats(arms: Sequence[Variant]) -> list[str]:
    """Return what must be said wherever these arms' figures appear."""
    lines = []
    if small := max((arm.too_small for arm in arms), default=0):
        lines.append(
            f"Up to {small} subgroups a run are too small to judge, and are left out of the "
            "discrepancies and the worst subgroup."
        )
    summaries = [run.summary for arm in arms for run in arm.runs.values()]
    if missing := dict.fromkeys(name for arm in arms for name in arm.missing):
        lines.append(
            f"Some runs trained or were scored without {clients_named(missing)}. "
            "Their figures may cover fewer sites."
        )
    if private := [summary for summary in summaries if summary.get("privacy")]:
        most = max(private, key=lambda summary: summary["dp_epsilon_spent"])
        lines.append(
            f"In the runs with Laplace noise a client spent an epsilon of up to "
            f"{most['dp_epsilon_spent']:.6g} a run, at {most['privacy']['epsilon_per_round']:.4g} a "
            f"round. {privacy_limits(most)}"
        )
    is_validation = any(arm.first.summary["evaluated_on"] == "validation" for arm in arms)
    return lines + [VALIDATION_NOTE] * is_validation


def _ends(counts: SubgroupCounts) -> np.ndarray:
    tpr = counts.tpr[:, ~np.isnan(counts.group_gaps)]
    if not tpr.size:
        return np.full(2, np.nan)
    return np.array([np.nanmin(tpr, axis=0).mean(), np.nanmax(tpr, axis=0).mean()])


def summary_frame(arms: Sequence[Variant]) -> pd.DataFrame:
    return pd.DataFrame(
        arm.key
        | {"seeds": len(arm.runs)}
        | _columns({metric: arm.estimate(metric) for metric in METRIC_TITLES})
        | {
            "sampling_floor": arm.estimate("sampling_floor").mean,
            "subgroups_too_small": arm.too_small,
        }
        | _marked(arm)
        for arm in arms
    )


def differences_frame(differences: Sequence[Difference]) -> pd.DataFrame:
    return pd.DataFrame(
        difference.arm.key
        | {"seeds": difference.changes["accuracy"].n}
        | _columns(difference.changes)
        | {
            "p_value": difference.p_value,
            "lower_end": difference.lower_end,
            "upper_end": difference.upper_end,
            "levels_down": difference.levels_down,
        }
        | _marked(difference.arm, difference.baseline)
        for difference in differences
    )


def _marked(*arms: Variant) -> dict[str, str]:
    missing = dict.fromkeys(name for arm in arms for name in arm.missing)
    return {"missing_clients": "; ".join(missing)} if missing else {}


def subgroups_frame(arms: Sequence[Variant]) -> pd.DataFrame:
    tables = [
        arm.subgroups.assign(**arm.key)[[*arm.key, *arm.subgroups]].assign(**_marked(arm))
        for arm in arms
    ]
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


def _columns(estimates: dict[str, Estimate]) -> dict[str, float]:
    columns: dict[str, float] = {}
    for name, estimate in estimates.items():
        columns |= {name: estimate.mean, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
    return columns
