"""Did joining help a site? Each method against `local`, site by site, on the same test rows."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from lipfed_flwr.core.errors import listing
from lipfed_flwr.core.text import percent
from lipfed_flwr.core.types import Floats
from lipfed_flwr.metrics.evidence import Evidence, Rate
from lipfed_flwr.metrics.intervals import SIGNIFICANCE, Estimate, holm, ratio, smoothed_spread
from lipfed_flwr.metrics.tally import RESAMPLES
from lipfed_flwr.reporting.comparison import Variant, caveats, distinct, obstacle, paired_with
from lipfed_flwr.reporting.tables import Table, estimate_text

ALONE = "local"
METRICS = {"accuracy": "accuracy", "balanced_accuracy": "balanced accuracy"}


@dataclass(frozen=True)
class Gain:
    """One site under one variant, minus that site alone. The dicts are by metric."""

    variant: Variant
    site: str
    alone: dict[str, float]
    changes: dict[str, Estimate]
    p_values: dict[str, float]
    """Adjusted for all of this site's comparisons. Each site decides for itself, so not for the rest."""

    @property
    def clear(self) -> list[str]:
        return [metric for metric in METRICS if self.p_values[metric] < SIGNIFICANCE]

    @property
    def answer(self) -> str:
        signs = {self.changes[metric].mean > 0 for metric in self.clear}
        if len(signs) != 1:
            return "mixed" if signs else "unclear"
        return "helped" if signs.pop() else "hurt"


def site_gains(variants: Sequence[Variant]) -> list[Gain]:
    gains, shown = [], set(map(id, distinct(variants)))
    for variant, reference, seeds in paired_with(ALONE, variants):
        layout = variant.first.evidence.layout  # runs on other data get a warning of their own
        pairs = [(variant.runs[seed].evidence, reference.runs[seed].evidence) for seed in seeds]
        pairs = [(ours, theirs) for ours, theirs in pairs if ours.layout == theirs.layout == layout]
        if id(variant) not in shown or not pairs:
            continue
        found = {m: np.array([paired(*pair, m) for pair in pairs]) for m in METRICS}
        for k, site in enumerate(layout.clients):
            alone = {m: Estimate.of(each[:, 0, k]).mean for m, each in found.items()}
            changes = {
                m: _estimate(a[:, 1, k], a[:, 2, k], variant.test_share) for m, a in found.items()
            }
            gains.append(Gain(variant, site, alone, changes, {}))
    by_site: dict[str, list[tuple[Gain, str]]] = defaultdict(list)
    for gain in gains:
        by_site[gain.site] += [(gain, metric) for metric in METRICS]
    is_open = bool(gains and obstacle(variants))
    for tests in by_site.values():
        adjusted = holm([np.nan if is_open else g.changes[metric].p_value for g, metric in tests])
        for (gain, metric), p_value in zip(tests, adjusted.tolist(), strict=True):
            gain.p_values[metric] = p_value
    return gains


def paired(joined: Evidence, alone: Evidence, metric: str) -> tuple[Floats, Floats, Floats]:
    """Return for each site its value alone, the change, and that change's variance over test sets.

    Both metrics are sum_l w_l c_l over the correct rows c_l of some classes: one class with
    w = 1 / n, or the L labels with w_l = 1 / (L n_l). The variance comes from the random halves
    that both runs share, plus one row's worth, so that agreeing on a few rows proves nothing.
    Runs without such halves are taken to err independently, which is cautious.
    """
    one, other = _classes(joined, metric), _classes(alone, metric)
    is_there = (one.count > 0) & (other.count > 0)
    is_judged = (one.count * is_there).sum(axis=1) >= joined.min_size
    shares = np.where(is_judged[:, None], ratio(is_there, is_there.sum(1, keepdims=True)), np.nan)
    change = np.nan_to_num(one.value - other.value)
    ours, theirs = _halves(joined, metric), _halves(alone, metric)
    if ours is not None and theirs is not None and np.array_equal(ours[0], theirs[0]):
        weights = shares / np.maximum(one.count, 1)
        moved = 2 * (ours[1] - theirs[1] - change[..., None] * ours[0])
        variance = np.square((weights[..., None] * moved).sum(axis=1)).mean(axis=1)
        variance += np.square(weights).sum(axis=1)
    else:
        variance = (shares**2 * (_variance(one) + _variance(other))).sum(axis=1)
    return (shares * np.nan_to_num(other.value)).sum(axis=1), (shares * change).sum(1), variance


def _classes(evidence: Evidence, metric: str) -> Rate:
    if metric == "balanced_accuracy":
        return evidence.by_label
    total = evidence.by_label.sum(axis=1)
    correct, count = (each * evidence.has_accuracy for each in (total.correct, total.count))
    return Rate(correct, count, count * evidence.client_effects)[:, None]


def _halves(evidence: Evidence, metric: str) -> Floats | None:
    """Return [count and correct, clients, classes, halves]."""
    if (resamples := evidence.tally.resamples) is None:
        return None
    cells = resamples.reshape(*evidence.layout.shape, 2, -1)
    by_label: Floats = np.moveaxis(cells.sum(axis=2), 2, 0)
    return by_label if metric == "balanced_accuracy" else by_label.sum(axis=2, keepdims=True)


def _variance(rate: Rate) -> Floats:
    size = np.maximum(rate.size, 1)
    return np.asarray(smoothed_spread(rate.value, size) / size)


def _estimate(changes: Floats, variances: Floats, test_share: float) -> Estimate:
    """One seed's interval allows only for the test rows, so it holds for these two models alone."""
    estimate = Estimate.of(changes, variances, test_share)
    if estimate.n != 1:
        return estimate
    return Estimate.with_error(1, estimate.mean, Estimate.of(variances).mean ** 0.5, RESAMPLES)


def joining_frame(gains: Sequence[Gain]) -> pd.DataFrame:
    rows = []
    for gain in gains:
        row = gain.variant.key | {"client": gain.site, "seeds": gain.changes["accuracy"].n}
        for metric, change in gain.changes.items():
            low, high = change.clipped()
            values = {"alone": gain.alone[metric], "change": change.mean, "low": low, "high": high}
            values["p_value"] = gain.p_values[metric]
            row |= {f"{metric}_{name}": value for name, value in values.items()}
        rows.append(row | {"joining": gain.answer})
    return pd.DataFrame(rows)


def joining_table(gains: Sequence[Gain]) -> Table:
    rows = []
    for gain in gains:
        row = [gain.variant.name, gain.site]
        for metric, change in gain.changes.items():
            alone = Estimate(1, gain.alone[metric])
            row += [estimate_text(metric, alone), estimate_text(metric, change, sign="+")]
        rows.append([*row, gain.answer])
    header = ["Method", "Site", "Accuracy alone (%)", "Change (points)"]
    header += ["Balanced accuracy alone (%)", "Change (points)", "Joining"]
    variants = list({gain.variant.name: gain.variant for gain in gains}.values())
    caption = [
        "Each site under each method, minus that site training alone, ± half its own 95% interval. "
        "Balanced accuracy counts every label alike. Helped or hurt means that a change in either is "
        "more than chance, allowing for all of that site's comparisons, and mixed that the two "
        "disagree. Of the sites to which joining makes no difference, up to one in twenty gets such "
        "an answer by chance. Unclear does not mean no effect: the interval says what is possible."
    ]
    if any(gain.changes["accuracy"].n == 1 for gain in gains):
        caption.append("With one seed the interval allows for the test rows, but not for training.")
    return Table(" ".join(caption + caveats(variants)), header, rows, name_columns=2)


def joining_verdict(gains: Sequence[Gain]) -> list[str]:
    lines = []
    for name in dict.fromkeys(gain.variant.name for gain in gains):
        own = [gain for gain in gains if gain.variant.name == name]
        parts = []
        for answer, verb in (("helped", "helped"), ("hurt", "hurt"), ("mixed", "was mixed for")):
            if sites := [_with_figures(gain) for gain in own if gain.answer == answer]:
                parts.append(f"{verb} {listing(sites, most=5)}")
        text = f"the data cannot tell if {name} helped or hurt any site."
        if all(np.isnan(gain.changes["accuracy"].mean) for gain in own):
            text = f"no site has enough test cases to judge {name}."
        elif parts:
            text = f"{name} {'; and '.join(parts)}."
            if unclear := sum(gain.answer == "unclear" for gain in own):
                text += f" For {unclear} of the {len(own)} sites the data cannot tell."
        lines.append(f"Against training alone, {text}")
    return lines


def _with_figures(gain: Gain) -> str:
    shown = gain.clear if gain.answer == "mixed" else gain.clear[:1]
    figures = (
        f"{METRICS[m]} {percent(gain.alone[m])} alone, "
        f"{percent(gain.alone[m] + gain.changes[m].mean)} joined"
        for m in shown
    )
    return f"{gain.site} ({'; '.join(figures)})"
