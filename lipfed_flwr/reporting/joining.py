"""Did joining help a site? Each method against `local`, site by site, on the same test rows."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from lipfed_flwr.core.errors import listing
from lipfed_flwr.core.text import number, percent
from lipfed_flwr.core.types import Floats
from lipfed_flwr.metrics.evidence import Evidence, Rate
from lipfed_flwr.metrics.intervals import SIGNIFICANCE, Estimate, holm, ratio, smoothed_spread
from lipfed_flwr.metrics.pairing import PAIRED
from lipfed_flwr.metrics.tally import RESAMPLES
from lipfed_flwr.reporting.comparison import Variant, caveats, distinct, obstacle, paired_with
from lipfed_flwr.reporting.tables import Table, estimate_text

ALONE = "local"
METRICS = {"accuracy": "accuracy", "balanced_accuracy": "balanced accuracy"}
METRICS |= {"log_loss": "log loss", "auc": "AUC"}


@dataclass(frozen=True)
class Gain:
    """One site under one variant, minus that site alone. The dicts are by metric."""

    variant: Variant
    site: str
    alone: dict[str, float]
    changes: dict[str, Estimate]
    p_values: dict[str, float]
    """Adjusted for all of this site's comparisons. Each site decides for itself, so not for the rest."""
    by_seed: dict[str, Floats]
    """[seeds, 2]: the change, and its variance."""

    @property
    def seeds(self) -> int:
        return max(change.n for change in self.changes.values())

    @property
    def clear(self) -> list[str]:
        return [metric for metric in METRICS if self.p_values[metric] < SIGNIFICANCE]

    @property
    def answer(self) -> str:
        signs = {(self.changes[m].mean > 0) != (m == "log_loss") for m in self.clear}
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
            by_seed = {m: each[:, 1:, k] for m, each in found.items()}
            changes = {m: _estimate(each, variant.test_share) for m, each in by_seed.items()}
            if not variant.is_crowd or any(change.n for change in changes.values()):
                gains.append(Gain(variant, site, alone, changes, {}, by_seed))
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

    Both accuracies are sum_l w_l c_l over the correct rows c_l of some classes: one class with
    w = 1 / n, or the L labels with w_l = 1 / (L n_l). The variance comes from the random halves
    that both runs share, plus one row's worth, so that agreeing on a few rows proves nothing.
    Runs without such halves are taken to err independently, which is cautious.
    """
    if metric in PAIRED:
        return _paired_scores(joined, alone, PAIRED.index(metric))
    one, other = _classes(joined, metric), _classes(alone, metric)
    is_there = (one.count > 0) & (other.count > 0)
    is_judged = (one.count * is_there).sum(axis=1) >= joined.min_size
    if metric == "balanced_accuracy" and joined.fewest:  # or it would be one label's TPR
        is_judged &= is_there.sum(axis=1) > 1
    shares = np.where(is_judged[:, None], ratio(is_there, is_there.sum(1, keepdims=True)), np.nan)
    change = np.nan_to_num(one.value - other.value)
    ours, theirs = _halves(joined, metric), _halves(alone, metric)
    if ours is not None and theirs is not None and np.array_equal(ours[0], theirs[0]):
        weights = shares / np.maximum(one.count, 1)
        moved = 2 * (ours[1] - theirs[1] - change[..., None] * ours[0])
        variance = np.square((weights[..., None] * moved).sum(axis=1)).mean(axis=1)
        # The pooled rows of small subgroups are in no half.
        pools = joined.rest[..., 0]
        pools = pools.sum(axis=1, keepdims=True) if metric == "accuracy" else pools[:, :-1]
        unpaired = pools * one.count
        variance += (weights**2 * (1 + unpaired * (_variance(one) + _variance(other)))).sum(axis=1)
    else:
        variance = (shares**2 * (_variance(one) + _variance(other))).sum(axis=1)
    return (shares * np.nan_to_num(other.value)).sum(axis=1), (shares * change).sum(1), variance


def _paired_scores(joined: Evidence, alone: Evidence, place: int) -> tuple[Floats, Floats, Floats]:
    """Runs that lack `Tally.pairing`, or have it of other rows, give NaN."""
    ours, theirs = joined.tally.pairing, alone.tally.pairing
    if ours is None or theirs is None:
        return (nothing := np.full(len(joined.layout.clients), np.nan)), nothing, nothing
    rows = ours[:, place, 0] * (ours[:, place, 0] == theirs[:, place, 0])
    rows = np.where(rows >= max(joined.min_size, 1), rows, np.nan)
    change = (ours - theirs)[:, place, 1:] / rows[:, None]
    variance = np.square(change[:, 1:]).mean(axis=1) + rows**-2.0
    return theirs[:, place, 1] / rows, change[:, 0], variance


def _classes(evidence: Evidence, metric: str) -> Rate:
    if metric == "balanced_accuracy":
        return evidence.by_label
    counts = evidence.counts
    return Rate(counts.right, counts.sizes, counts.sizes * evidence.client_effects)[:, None]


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


def _estimate(by_seed: Floats, test_share: float) -> Estimate:
    """One seed's interval allows only for the test rows, so it holds for these two models alone."""
    changes, variances = by_seed.T
    estimate = Estimate.of(changes, variances, test_share)
    if estimate.n != 1:
        return estimate
    return Estimate.with_error(1, estimate.mean, Estimate.of(variances).mean ** 0.5, RESAMPLES)


def joining_frame(gains: Sequence[Gain]) -> pd.DataFrame:
    rows = []
    for gain in gains:
        row = gain.variant.key | {"client": gain.site, "seeds": gain.seeds}
        for metric, change in gain.changes.items():
            low, high = (change.low, change.high) if metric == "log_loss" else change.clipped()
            values = {"alone": gain.alone[metric], "change": change.mean, "low": low, "high": high}
            values["p_value"] = gain.p_values[metric]
            row |= {f"{metric}_{name}": value for name, value in values.items()}
        rows.append(row | {"joining": gain.answer})
    return pd.DataFrame(rows)


def joining_table(gains: Sequence[Gain]) -> Table:
    rows, header = [], ["Method", "Site"]
    metrics = [m for m in METRICS if m not in PAIRED or any(gain.changes[m].n for gain in gains)]
    for metric in metrics:
        title, is_share = METRICS[metric][0].upper() + METRICS[metric][1:], metric not in PAIRED
        header += (
            [f"{title} alone (%)", "Change (points)"] if is_share else [f"{title} alone", "Change"]
        )
    for gain in gains:
        row = [gain.variant.name, gain.site]
        for metric in metrics:
            alone, change = Estimate(1, gain.alone[metric]), gain.changes[metric]
            row += [estimate_text(metric, alone), estimate_text(metric, change, sign="+")]
        rows.append([*row, gain.answer])
    variants = list({gain.variant.name: gain.variant for gain in gains}.values())
    caption = [
        "Each site under each method, minus that site training alone, ± half its own 95% interval. "
        "Balanced accuracy counts every label alike, and a lower log loss is better. Helped or hurt means "
        "that a change is more than chance, allowing for all of that site's comparisons, and mixed that two "
        "disagree. Of the sites to which joining makes no difference, up to one in twenty gets such "
        "an answer by chance. Unclear does not mean no effect: the interval says what is possible."
    ]
    if any(gain.seeds == 1 for gain in gains):
        caption.append("With one seed the interval allows for the test rows, but not for training.")
    return Table(" ".join(caption + caveats(variants)), [*header, "Joining"], rows, name_columns=2)


def joining_verdict(gains: Sequence[Gain]) -> list[str]:
    lines = []
    for name in dict.fromkeys(gain.variant.name for gain in gains):
        own = [gain for gain in gains if gain.variant.name == name]
        parts = []
        for answer, verb in (("helped", "helped"), ("hurt", "hurt"), ("mixed", "was mixed for")):
            if sites := [_with_figures(gain) for gain in own if gain.answer == answer]:
                parts.append(f"{verb} {listing(sites, most=5)}")
        text = f"the data cannot tell if {name} helped or hurt any one site."
        if not any(gain.seeds for gain in own):
            text = f"no site has enough test cases to judge {name}."
        elif parts:
            text = f"{name} {'; and '.join(parts)}."
            if unclear := sum(gain.answer == "unclear" for gain in own):
                text += f" For {unclear} of the {len(own)} sites the data cannot tell."
        lines.append(f"Against training alone, {text}{_over_sites(own)}")
    if any(gain.answer == "unclear" and gain.variant.test_share < 1 for gain in gains):
        lines.append(
            "Set folds to judge each site on all its rows, which tells far smaller changes."
        )
    return lines


def _over_sites(gains: Sequence[Gain]) -> str:
    """Changes that are too small to tell at each site can be plain in their mean."""
    text = ""
    for metric in PAIRED:
        known = [gain for gain in gains if gain.changes[metric].n]
        if len(known) > 1:
            # Sites have their own test rows, but share each seed's model.
            each = np.array([gain.by_seed[metric] for gain in known])
            sites = np.isfinite(each).sum(axis=0)
            by_seed = ratio(np.nansum(each, axis=0), sites ** np.array([1, 2]))
            change = _estimate(by_seed, known[0].variant.test_share)
            means = np.array([gain.changes[metric].mean for gain in known])
            better = (means < 0 if metric == "log_loss" else means > 0).sum()
            if change.p_value < SIGNIFICANCE / len(PAIRED):
                verb = "helped" if (change.mean > 0) != (metric == "log_loss") else "hurt"
                text += f" By {METRICS[metric]}, joining {verb} the average site."
            text += (
                f" The {METRICS[metric]} was better at {better} of {len(means)} sites, and changed by "
                f"{change.mean:+z.3f} on average (95% interval {change.low:+z.3f} to {change.high:+z.3f})."
            )
    return text


def _with_figures(gain: Gain) -> str:
    shown = gain.clear if gain.answer == "mixed" else gain.clear[:1]
    figures = []
    for metric in shown:
        text, alone = number if metric in PAIRED else percent, gain.alone[metric]
        joined = alone + gain.changes[metric].mean
        figures.append(f"{METRICS[metric]} {text(alone)} alone, {text(joined)} joined")
    return f"{gain.site} ({'; '.join(figures)})"
