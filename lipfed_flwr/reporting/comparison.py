"""The statistics of a sweep: means over seeds, and paired differences from FedAvg."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from lipfed_flwr.config import catalog
from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.config.split import VALIDATION_FRACTION
from lipfed_flwr.core.errors import listing
from lipfed_flwr.core.text import METRIC_TITLES, MISSING
from lipfed_flwr.core.types import Floats
from lipfed_flwr.metrics.crowd import headline
from lipfed_flwr.metrics.intervals import Estimate, Z, holm, wilson_interval
from lipfed_flwr.metrics.objectives import is_constant
from lipfed_flwr.metrics.seeds import (
    change_over_seeds,
    paired_variances,
    sampling_variances,
    size_over_seeds,
)
from lipfed_flwr.reporting.words import CROWD_TITLES, TITLES, Subject
from lipfed_flwr.storage.stored_run import StoredRun
from lipfed_flwr.storage.stored_sweep import Run, StoredSweep

BASELINE = "fedavg"
_NOTABLE_FALL, _VALIDATION_SHARE = 0.002, 1 / 8


@dataclass(frozen=True)
class Variant:
    """One method in one condition, with its completed runs by seed."""

    method: str
    varied: dict[str, str]
    runs: dict[int, StoredRun]
    ignored: Collection[str] = ()
    """Varied settings without effect on it. Variants that differ only in these are the same runs."""

    @property
    def key(self) -> dict[str, Any]:
        return {"method": self.method} | self.varied

    @property
    def name(self) -> str:
        return self.name_without()

    def name_without(self, *left_out: str) -> str:
        shown = [f"{k}={v}" for k, v in self.varied.items() if k not in (*self.ignored, *left_out)]
        return f"{self.method} ({', '.join(shown)})" if shown else self.method

    @property
    def data(self) -> str:
        """The varied settings that change the data, and so what can be compared."""
        fields = DataSettings.model_fields
        return str(
            [value for name, value in self.varied.items() if name.replace("-", "_") in fields]
        )

    @property
    def first(self) -> StoredRun:
        return next(iter(self.runs.values()))

    @cached_property
    def is_crowd(self) -> bool:
        return all(run.analysis.crowd for run in self.runs.values())

    @property
    def metrics(self) -> list[str]:
        return [*(TITLES if self.is_crowd else METRIC_TITLES)]

    @cached_property
    def values(self) -> pd.DataFrame:
        """The metrics, and what chance alone would give, with a row for each seed."""
        names = [*TITLES, "sampling_floor", "worst_tenth_by_chance"]
        each = [
            run.summary | (crowd.summary() if (crowd := run.analysis.crowd) else {})
            for run in self.runs.values()
        ]
        return pd.DataFrame(each, list(self.runs), names, dtype=float)

    @property
    def test_share(self) -> float:
        """The share of the data that each seed draws to score on. 1 if all score the same rows."""
        run = self.first
        takes = catalog.DATASETS[run.setting("dataset")].takes
        is_given = any(map(run.setting, ("split_column", "test_after", "folds")))
        is_given |= not run.setting("test_fraction") or bool(run.task.turns)
        if is_given or run.task.has_split_folders or run.setting("split_seed") is not None:
            return 1
        is_validation = run.summary["evaluated_on"] == "validation"
        share = run.setting("test_fraction")
        if "dirichlet_test" in takes:  # a public image set, most of which bring their test images
            return _VALIDATION_SHARE if is_validation else share if "test_fraction" in takes else 1
        if run.summary.get("privacy"):
            return 1
        return float(VALIDATION_FRACTION * (1 - share) if is_validation else share)

    @cached_property
    def subjects(self) -> list[Subject]:
        return [Subject.of_run(run) for run in self.runs.values()]

    @property
    def reversed(self) -> list[str]:
        """The sites that look reversed in any of the runs. Made-up or public ones cannot be."""
        if self.first.task.is_dealt or catalog.DATASETS[self.first.setting("dataset")].is_public:
            return []
        return [each.layout.clients[k] for each in self.subjects for k in each.reversed]

    def reference(self, method: str, variants: Iterable["Variant"]) -> "Variant | None":
        """Return that method in this condition. Joined runs may each have varied other settings."""
        own = {name: str(value) for name, value in self.first.settings.items()} | self.varied
        alike = (other for other in variants if other.varied.items() <= own.items())
        return next((other for other in alike if other.method == method), None)

    @cached_property
    def sampling(self) -> pd.DataFrame:
        """Each metric's variance over test sets, with a row for each seed."""
        each = [sampling_variances(run.evidence) for run in self.runs.values()]
        return pd.DataFrame(each, list(self.runs))

    def estimate(self, metric: str) -> Estimate:
        variances = self.sampling[metric] if metric in self.metrics and len(self.runs) > 1 else 0.0
        return Estimate.of(self.values[metric], variances, self.test_share)

    @cached_property
    def fairness(self) -> dict[str, Estimate]:
        """The worst tenth of the sites, and the differences in odds and in parity."""
        values = pd.DataFrame(run.analysis.fairness for run in self.runs.values())
        variances = self.sampling if len(values) > 1 else 0 * values
        return {m: Estimate.of(values[m], variances[m], self.test_share) for m in values.columns}

    @cached_property
    def held_out(self) -> dict[str, Estimate]:
        """The figures of the sites that did not train, if others did."""
        apart = [run.held_out for run in self.runs.values() if run.held_out and run.task.held_out]
        if not apart:
            return {}
        values = pd.DataFrame(headline(each.evidence) for each in apart)
        variances = pd.DataFrame(sampling_variances(each.evidence) for each in apart)
        auc, low, high = np.transpose([each.pooled["auc"] for each in apart])
        found = {m: Estimate.of(values[m], variances[m]) for m in values.columns}
        return found | {"auc": Estimate.of(auc, ((high - low) / (2 * Z)) ** 2)}

    @cached_property
    def subgroups(self) -> pd.DataFrame:
        """Each subgroup's mean TPR, its interval, and the sample `size` that would give that."""
        runs = [r.subgroups.assign(size=r.evidence.cells.size.ravel()) for r in self.runs.values()]
        by_cell = pd.concat(runs).groupby(["client", "group"], sort=False)
        cells = by_cell.agg(tpr=("tpr", "mean"), judged=("judged", "all"))
        cells["count"] = by_cell["count"].min(skipna=False)
        cells["size"] = [
            size_over_seeds(cell["tpr"].to_numpy(), cell["size"].to_numpy(), self.test_share)
            for _, cell in by_cell
        ]
        cells["low"], cells["high"] = wilson_interval(cells["tpr"] * cells["size"], cells["size"])
        cells["interval"] = "seeds" if len(self.runs) > 1 else "test examples"
        return cells.reset_index()


@dataclass
class Difference:
    """A variant minus FedAvg, seed by seed."""

    variant: Variant
    baseline: Variant
    by_seed: dict[str, Floats]
    """By metric, [seeds, 2]: the change, and its variance over test sets."""
    lower_end: float
    upper_end: float
    """How far each group's lowest and highest TPR moved, on average over groups and seeds."""
    p_value: float = np.nan
    worst_p_value: float = np.nan
    """Of the change in subgroup discrepancy and in `worst`. Each is adjusted for all
    the methods and values of the sweep."""

    @property
    def name(self) -> str:
        return f"{self.variant.name} minus {self.baseline.name}"

    @cached_property
    def changes(self) -> dict[str, Estimate]:
        share = self.variant.test_share
        return {m: Estimate.of(each[:, 0], each[:, 1], share) for m, each in self.by_seed.items()}

    def to_tell(self, metric: str) -> Estimate:
        """A sentence can say that one seed's interval is for the test rows alone. A file cannot."""
        return change_over_seeds(self.by_seed[metric], self.variant.test_share)

    @property
    def seeds(self) -> int:
        return max(change.n for change in self.changes.values())

    @property
    def worst_metric(self) -> str:
        return "worst_tenth_accuracy" if self.is_crowd else "worst_subgroup_tpr"

    @property
    def worst(self) -> Estimate:
        return self.changes[self.worst_metric]

    @property
    def is_crowd(self) -> bool:
        return are_crowds([self.variant, self.baseline])

    @property
    def discrepancy(self) -> Estimate:
        return self.changes["subgroup_discrepancy"]

    @cached_property
    def levels_down(self) -> str:
        """Did the gap narrow `only`, or `mostly`, because better subgroups got worse? Else `no`."""
        if np.isnan(self.discrepancy.mean) or obstacle([self.variant, self.baseline]):
            return MISSING
        is_idle = all(is_constant(run.evidence) for run in self.variant.runs.values())
        if self.discrepancy.mean < 0 and is_idle:
            return "only"
        if not (self.discrepancy.mean < 0 and self.upper_end < -_NOTABLE_FALL):
            return "no"
        if self.lower_end < -self.upper_end / 10:
            return "only"
        return "mostly" if self.lower_end < -self.upper_end else "no"


class ComparedSweep(StoredSweep[Run]):
    """A sweep's folder, with its statistics."""

    @property
    def summary(self) -> pd.DataFrame:
        """Each method's mean over the seeds, with the 95% interval in `*_low` and `*_high`."""
        return pd.DataFrame(
            variant.key
            | {"seeds": len(variant.runs)}
            | _columns({metric: variant.estimate(metric) for metric in variant.metrics}, lowest=0)
            | {"sampling_floor": variant.estimate("sampling_floor").mean}
            | {"subgroups_too_small": max(run.counts.too_small for run in variant.runs.values())}
            | _marked(variant)
            for variant in self.variants
        )

    @property
    def fairness(self) -> pd.DataFrame:
        """Each method's worst tenth of the sites, and its equalised-odds and parity differences."""
        rows = (v.key | _columns(v.fairness, lowest=0) | _marked(v) for v in self.tested)
        return pd.DataFrame(rows)

    @property
    def differences(self) -> pd.DataFrame:
        """Each method minus FedAvg, paired by seed, with `p_value` and `levels_down`."""
        return pd.DataFrame(
            each.variant.key
            | {"seeds": each.seeds}
            | _columns(each.changes)
            | {"p_value": each.p_value}
            | {f"worst_{'tenth' if each.is_crowd else 'subgroup'}_p_value": each.worst_p_value}
            | {name: getattr(each, name) for name in ("lower_end", "upper_end", "levels_down")}
            | _marked(each.variant, each.baseline)
            for each in self.paired
        )

    @property
    def subgroups(self) -> pd.DataFrame:
        """Each method's TPR for each subgroup, with its 95% interval."""
        shown = ["client", "group", "count", "tpr", "low", "high", "judged", "interval"]
        tables = [
            pd.DataFrame(v.key | dict(v.subgroups[shown]) | _marked(v)) for v in self.variants
        ]
        return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()

    @cached_property
    def variants(self) -> list[Variant]:
        found: dict[str, Variant] = {}
        for (method, varied, seed, _), run, status in self._results:
            empty = Variant(method, varied, {}, self.layout.ignored.get(method, ()))
            variant = found.setdefault(str(empty.key), empty)
            if run and status == "completed":
                variant.runs[seed] = run
        return [variant for variant in found.values() if variant.runs]

    @property
    def tested(self) -> list[Variant]:
        """Without test rows, a variant has figures only for its held-out sites."""
        return [variant for variant in self.variants if variant.first.is_tested]

    @property
    def levelled_down(self) -> set[str]:
        return {each.variant.name for each in self.paired if each.levels_down == "only"}

    @cached_property
    def paired(self) -> list[Difference]:
        found = [difference(*pair) for pair in paired_with(BASELINE, self.tested)]
        tests = {test.name: test for test in distinct(found)}
        p_values = [(test.discrepancy.p_value, test.worst.p_value) for test in tests.values()]
        by_kind = map(holm, np.transpose(p_values))
        adjusted = dict(zip(tests, zip(*by_kind, strict=True), strict=True))
        for each in () if obstacle(self.variants) else found:
            each.p_value, each.worst_p_value = adjusted[each.name]
        return found


AnySweep = ComparedSweep[Any]
Named = TypeVar("Named", Variant, Difference)


def distinct(items: Iterable[Named]) -> list[Named]:
    """Leave out what only repeats the runs of an earlier condition."""
    found: dict[str, Named] = {}
    for item in items:
        found.setdefault(item.name, item)
    return list(found.values())


def are_crowds(variants: Sequence[Variant]) -> bool:
    return bool(variants) and all(variant.is_crowd for variant in variants)


def titles_for(variants: Sequence[Variant]) -> dict[str, str]:
    return CROWD_TITLES if are_crowds(variants) else METRIC_TITLES


def missing_from(variants: Iterable[Variant]) -> list[str]:
    """Return the clients that any of the runs went on without."""
    runs = (run for variant in variants for run in variant.runs.values())
    return list(dict.fromkeys(name for run in runs for name in run.summary["missing_clients"]))


def obstacle(variants: Sequence[Variant]) -> str | None:
    """Return why no method may be called better or worse than another, if that is so."""
    if sites := dict.fromkeys(site for variant in variants for site in variant.reversed):
        return (
            f"The labels look reversed at {listing(sites)}, so there is no verdict on the methods: "
            "one that follows the reversal would seem to win. Check how they are coded there."
        )
    runs = (run for variant in variants for run in variant.runs.values())
    if len({tuple(np.flatnonzero(~r.evidence.answered)) for r in runs}) > 1:
        return (
            "The runs did not all score the same sites, so there is no verdict on the methods: one "
            "that lacks a hard site would seem to win."
        )
    return None


def paired_with(
    method: str, variants: Sequence[Variant]
) -> Iterator[tuple[Variant, Variant, list[int]]]:
    """Yield each variant, that method in the same condition, and the seeds that both completed."""
    for variant in variants:
        reference = variant.reference(method, variants) or variant
        if reference is not variant and (seeds := [s for s in variant.runs if s in reference.runs]):
            yield variant, reference, seeds


def difference(variant: Variant, baseline: Variant, seeds: list[int]) -> Difference:
    pairs = [(variant.runs[seed], baseline.runs[seed]) for seed in seeds]
    moves = variant.values.loc[seeds] - baseline.values.loc[seeds]
    ends = pd.DataFrame(_ends(ours) - _ends(base) for ours, base in pairs).mean()
    # Runs that cannot be paired row by row are taken to err independently, which is cautious.
    variances = pd.DataFrame(
        (variant.sampling + baseline.sampling).to_dict("index")[seed]
        | paired_variances(ours.evidence, base.evidence)
        for seed, (ours, base) in zip(seeds, pairs, strict=True)
    )
    metrics = [metric for metric in variant.metrics if metric in baseline.metrics]
    by_seed = {m: np.column_stack([moves[m], variances[m]]) for m in metrics}
    return Difference(variant, baseline, by_seed, ends["lower"], ends["upper"])


def _ends(run: StoredRun) -> "pd.Series[float]":
    """Return the mean over the groups of their lowest and highest TPR."""
    tpr = run.tpr.loc[:, ~np.isnan(run.counts.group_gaps)]
    return pd.Series({"lower": tpr.min().mean(), "upper": tpr.max().mean()})


def _marked(*variants: Variant) -> dict[str, str]:
    return {"missing_clients": "; ".join(names)} if (names := missing_from(variants)) else {}


def _columns(estimates: dict[str, Estimate], lowest: float = -1) -> dict[str, float]:
    columns: dict[str, float] = {}
    for name, estimate in estimates.items():
        low, high = estimate.clipped(lowest)
        columns |= {name: estimate.mean, f"{name}_low": low, f"{name}_high": high}
    return columns
