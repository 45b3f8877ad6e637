"""Did joining help a site? Each method against `local`, site by site, on the same test rows."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from lipfed_flwr.core.text import MISSING
from lipfed_flwr.core.types import Floats
from lipfed_flwr.metrics.evidence import Evidence, Rate
from lipfed_flwr.metrics.intervals import SIGNIFICANCE, Estimate, holm, ratio, smoothed_spread
from lipfed_flwr.metrics.pairing import PAIRED
from lipfed_flwr.metrics.seeds import change_over_seeds
from lipfed_flwr.reporting.comparison import Variant, difference, distinct, obstacle, paired_with
from lipfed_flwr.reporting.document import Table, Text
from lipfed_flwr.reporting.tables import estimate_text, name_cells, title_cell
from lipfed_flwr.reporting.words import joined as listed

ALONE = "local"
METRICS = {"accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy"}
METRICS |= {"log_loss": "Log loss", "auc": "AUC"}
_ONE_SEED = " With one seed the interval allows for the test rows, but not for training."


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
    def answer(self) -> str:
        clear = [metric for metric in METRICS if self.p_values[metric] < SIGNIFICANCE]
        verdicts = {_verdict(metric, self.changes[metric]) for metric in clear} or {"unclear"}
        return verdicts.pop() if len(verdicts) == 1 else "mixed"


def _verdict(metric: str, change: Estimate) -> str:
    return "helped" if (change.mean > 0) != (metric == "log_loss") else "hurt"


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
            changes = {
                m: change_over_seeds(each, variant.test_share) for m, each in by_seed.items()
            }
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
    columns: dict[Text, Sequence[Text]] = {"Method": name_cells([gain.variant for gain in gains])}
    columns["Site"] = [gain.site for gain in gains]
    for metric, title in METRICS.items():
        if metric not in PAIRED or any(gain.changes[metric].n for gain in gains):
            share, change = ("", "") if metric in PAIRED else (" (%)", " (points)")
            alone = [estimate_text(metric, Estimate(1, gain.alone[metric])) for gain in gains]
            changes = [estimate_text(metric, gain.changes[metric], "+") for gain in gains]
            columns[title_cell(f"{title} alone{share}")] = alone
            columns[title_cell(f"{title} change{change}")] = changes
    columns["Joining"] = [gain.answer for gain in gains]
    caption = (
        "Each site under each method, minus that site training alone, ± half its own 95% interval. "
        "Balanced accuracy counts every label alike, and a lower log loss is better. Helped or hurt means "
        "that a change is more than chance, allowing for all of that site's comparisons, and mixed that two "
        "disagree. Of the sites to which joining makes no difference, up to one in twenty gets such "
        "an answer by chance. Unclear does not mean no effect: the interval says what is possible."
    )
    if any(gain.seeds == 1 for gain in gains):
        caption += _ONE_SEED
    return Table.of(caption, columns, name_columns=2)


def joining_overview(variants: Sequence[Variant], gains: Sequence[Gain]) -> Table:
    """Return a row for each method: whom it helped and hurt, and what it did for the average site."""
    rows = []
    for each in distinct(difference(*pair) for pair in paired_with(ALONE, variants)):
        own = [gain for gain in gains if gain.variant.name == each.variant.name]
        sites = [
            listed([gain.site for gain in own if gain.answer in (answer, "mixed")] or ["none"], 3)
            for answer in ("helped", "hurt")
        ]
        means = [estimate_text("accuracy", each.to_tell("accuracy"), "+")]
        means += (_over_sites(own, metric) for metric in PAIRED)
        rows.append([each.variant.name, *sites, *means])
    caption = (
        "Each method against training alone: the sites that it clearly helped or hurt, and the change "
        "at the average site, ± half its 95% interval. For the other sites the data cannot tell."
    )
    if any(gain.answer == "mixed" for gain in gains):
        caption += " A site that is named twice gained in one figure and lost in another."
    if any(gain.seeds == 1 for gain in gains):
        caption += _ONE_SEED
    if any(gain.answer == "unclear" and gain.variant.test_share < 1 for gain in gains):
        caption += " With --folds 5, every row is tested, so smaller changes would show."
    return Table(
        caption, ["Method", "Helped", "Hurt", "Accuracy (points)", "Log loss", "AUC"], rows, 3
    )


def _over_sites(gains: Sequence[Gain], metric: str) -> str:
    """Changes that are too small to tell at each site can be plain in their mean."""
    if not (known := [gain for gain in gains if gain.changes[metric].n]):
        return MISSING
    each, variant = np.array([gain.by_seed[metric] for gain in known]), known[0].variant
    # The sites share each seed's model. Their mean is surer only if they have their own test rows.
    powers = [1, 1 if variant.first.evidence.shares_test else 2]
    by_seed = ratio(np.nansum(each, axis=0), np.isfinite(each).sum(axis=0) ** np.array(powers))
    change = change_over_seeds(by_seed, variant.test_share)
    text = estimate_text(metric, change, "+")
    is_clear = change.p_value < SIGNIFICANCE / len(PAIRED)
    return f"{text}, {_verdict(metric, change)}" if is_clear else text
