"""Why a site is served worse, where there are two labels and scores.

On the same ROC curve, one label's TPR can only be low if the other's is high. That is a matter of
the threshold. On a lower curve no threshold gives both. But right risks do the same at a site whose
patients are sicker, or more alike. So neither is blamed unless a score also means something else there.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy.special import expit, ndtr, ndtri

from lipfed_flwr.core.types import Floats, Indices
from lipfed_flwr.metrics.curves import middles, share_from
from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.findings import Comparison, Gaps
from lipfed_flwr.metrics.intervals import SIGNIFICANCE, Figure, Z, ratio
from lipfed_flwr.metrics.performance import ALL, area_under_roc, largest_effect
from lipfed_flwr.metrics.risks import FITS, line, logits, shift

Name = Literal["threshold", "separation", "case-mix", "reversed", "unclear"]
# A shift shows far more plainly than a flatter slope, so it needs less of the 5% of false blame.
_FALSE_SHIFT, _FALSE_FLATNESS = 0.005, 0.045
_ALIKE_LEVEL, _SMALL, _SUSPECT = 0.01, 0.1, 1.5


@dataclass(frozen=True)
class Cause:
    name: Name = "unclear"
    auc: float = math.nan
    auc_elsewhere: float = math.nan
    has_lower_auc: bool = False
    expected_rate: float = math.nan
    """The TPR that the site's own risks predict, if that explains the gap and nothing is blamed."""

    @property
    def is_expected(self) -> bool:
        return not math.isnan(self.expected_rate)


@dataclass(frozen=True)
class _Risks:
    """A site's outcomes against those that the same scores have elsewhere. NaN if that is unknown."""

    level: float = math.nan
    flatness: float = math.nan
    """In standard errors: how much more common the finding's label is than its scores say, and how
    much lower the calibration slope is. A difference under `_SMALL` counts as none."""
    at_their_threshold: float = math.nan
    at_their_risk: float = math.nan
    """What the TPR would gain if cases were flagged from the same score, or from the same risk."""
    expected_rate: float = math.nan
    expected_gap: float = math.nan


@dataclass(frozen=True)
class MovedThreshold:
    """A threshold for one whole client. The lists hold each label's TPR there."""

    threshold: float
    before: list[float]
    after: list[Figure]
    elsewhere: list[float]


def cause_of(finding: Comparison, evidence: Evidence) -> Cause:
    """Move along the client's ROC curve until the other label's TPR is what it is elsewhere.

    `threshold`: that closes most of the gap, the other label is clearly served better here, and
    cases are flagged from another risk than elsewhere.
    `separation`: most of the gap stays, and the AUC and the calibration slope are clearly lower here.
    `case-mix`: the site's own risks predict most of the gap, and come true as they do elsewhere.
    """
    if not evidence.layout.is_binary or evidence.bins is None:
        return Cause()
    client, label = finding.client, finding.label
    assert client is not None
    elsewhere, others = _others(client, evidence)
    strata = ALL if finding.stratum is None else [finding.stratum]
    ours, theirs = (
        area_under_roc(evidence, [client], strata),
        area_under_roc(elsewhere, others, strata),
    )
    if math.isnan(ours.value + theirs.value):
        return Cause()
    error = math.hypot(ours.high - ours.value, theirs.value - theirs.low) / Z
    has_lower_auc = bool(theirs.value - ours.value > -ndtri(SIGNIFICANCE) * error)

    other_label = client, 1 - label, strata
    other = Gaps.between(evidence.elsewhere[other_label], evidence.cells[other_label])
    if not finding.is_like_for_like:
        whole = client, 1 - label, None
        other = Gaps.between(evidence.labels_elsewhere[whole], evidence.by_label[whole])
    curve = _tpr_by_threshold(evidence.bins[0][client][:, strata].sum(axis=1), evidence)
    order = np.lexsort((-curve[label], curve[1 - label]))
    matched = np.interp(other.ours, curve[1 - label][order], curve[label][order])
    mostly_stays = finding.other_rate - matched >= finding.gap.value / 2

    risks, half = _risks(client, label, strata, evidence), finding.gap.value / 2
    # Case mix can make a finding anywhere, so the chance of false blame is shared among all places.
    sites, _, width = evidence.layout.shape
    places = sites * (width + (width > 1))
    is_shifted = risks.level > -ndtri(_FALSE_SHIFT / places)
    gain = risks.at_their_risk if is_shifted else risks.at_their_threshold
    facts = ours.value, theirs.value, has_lower_auc
    is_lower = mostly_stays and has_lower_auc
    flat = -ndtri(_FALSE_FLATNESS * _suspicion(client, error, evidence) * sites / places)
    if is_lower and not risks.flatness < flat:
        return Cause("separation", *facts)
    if not mostly_stays and other.p_value < SIGNIFICANCE and not gain < half:
        return Cause("threshold", *facts)
    if not risks.expected_gap >= half:
        return Cause("unclear", *facts)
    is_alike = np.fmax(abs(risks.level), abs(risks.flatness)) < -ndtri(_ALIKE_LEVEL / 2)
    is_alike &= not (is_lower and risks.flatness > -ndtri(SIGNIFICANCE))
    return Cause("case-mix" if is_alike else "unclear", *facts, risks.expected_rate)


def _others(client: int, evidence: Evidence) -> tuple[Evidence, Any]:
    """Return the counts, and the clients in them, that a client is compared with."""
    if evidence.reference:
        return evidence.reference, ALL
    return evidence, np.arange(len(evidence.layout.clients)) != client


def _suspicion(client: int, error: float, evidence: Evidence) -> float:
    """Return a site's share of the chance of false blame for a flat slope, whose AUC has `error`.

    A site whose scores lie closer together than elsewhere gets more, since a lost signal does that.
    The shares follow from the scores and not the outcomes, so the chance over all sites stays the same.
    """
    if evidence.tally.fits is None:
        return 1 / len(evidence.layout.clients)
    total, rows = evidence.tally.fits[:, FITS.index("expected_auc")].T
    shortfall = ratio(total.sum() - total, rows.sum() - rows) - ratio(total, rows)
    errors = np.nan_to_num(shortfall * np.sqrt(ratio(rows, rows[client])) / error)
    weights = ndtr(np.maximum(errors, 0) - _SUSPECT)
    return float(weights[client] / weights.sum())


def _risks(client: int, label: int, strata: Any, evidence: Evidence) -> _Risks:
    """Scores are first recalibrated to the other sites, so a fault that all share blames none."""
    (elsewhere, others), yes = _others(client, evidence), evidence.layout.positive
    if elsewhere.whole_bins is None:
        return _Risks()
    ours, x, edges, rates = _side(evidence, [client], strata)
    if not ours.any(axis=1).all():  # what is hidden is no evidence of a fault
        return _Risks(0, 0, 0, 0)
    theirs, their_x, their_edges, their_rates = _side(elsewhere, others, strata)
    (a, b), covariance = line(their_x, theirs[yes], theirs.sum(axis=0))
    rows, effect = ours.sum(axis=0), largest_effect(evidence, [client])
    level, variance = shift(a + b * x, ours[yes], rows)
    if not b > 0 or math.isnan(level):
        return _Risks()
    (_, slope), own_covariance = line(x, ours[yes], rows)
    covariance, p = covariance * largest_effect(elsewhere, others), expit(a + b * x)
    centre = np.array([1, np.average(x, weights=rows * p * (1 - p))])
    level_error = math.sqrt(effect * variance + centre @ covariance @ centre)
    slope_error = math.sqrt(effect * own_covariance[1, 1] + covariance[1, 1])

    misfit = np.abs(_tpr_by_threshold(theirs, evidence) - their_rates[:, None]).sum(axis=0)
    cut = np.median(their_edges[misfit == misfit.min()])
    curve = _tpr_by_threshold(ours, evidence)[label]
    same_score, same_risk = np.interp([cut, cut - level / b], edges, curve) - rates[label]
    drawn = np.array([rows * (1 - p), rows * p])[[1 - yes, yes]]
    expected = float(np.interp(cut, edges, _tpr_by_threshold(drawn, evidence)[label]))
    return _Risks(
        (abs(level) >= _SMALL) * (1 if label == yes else -1) * level / level_error,
        (abs(slope / b - 1) >= _SMALL) * (b - slope) / slope_error,
        same_score,
        same_risk,
        expected,
        their_rates[label] - expected,
    )


def _side(evidence: Evidence, clients: Any, strata: Any) -> tuple[Indices, Floats, Floats, Floats]:
    """Return rows as [labels, bins], the bins' middles and edges as logits or points, and the TPRs."""
    edges = evidence.tally.edges
    assert evidence.whole_bins is not None and edges is not None
    bins = evidence.whole_bins[clients].sum(axis=0)[:, strata].sum(axis=1)
    right = (evidence.cells.correct * evidence.whole[:, None])[clients][:, :, strata]
    scale = logits if evidence.layout.scale.gives_probabilities else np.asarray
    rates = ratio(right.sum(axis=(0, 2)), bins.sum(axis=1))
    return bins, scale(middles(edges)), scale(edges), rates


def moved_threshold(client: int, label: int, evidence: Evidence) -> MovedThreshold | None:
    """Find the threshold that brings a label's TPR at a client to what it is elsewhere.

    Its effect is cross-fitted: each half of the people is scored at the other half's threshold.
    There is none if the client has too few rows, or if no threshold would raise that TPR.
    """
    edges, cells = evidence.tally.edges, evidence.cells
    if not evidence.layout.is_binary or evidence.halves is None or edges is None:
        return None
    halves, now = evidence.halves[client].sum(axis=1), evidence.by_label[client]
    elsewhere = Gaps.between(cells[client], evidence.elsewhere[client]).theirs
    is_enough = now.count.min() >= evidence.min_size and halves.any(axis=2).all()
    if not is_enough or np.isnan(elsewhere).any():
        return None

    def fitted(bins: Indices) -> int:
        curve = _tpr_by_threshold(bins, evidence)
        distance = np.abs(curve[label] - elsewhere[label]).round(12)
        return int(np.lexsort((-curve[1 - label], distance))[0])

    right = sum(
        _tpr_by_threshold(halves[:, half], evidence)[:, fitted(halves[:, 1 - half])]
        * halves[:, half].sum(axis=1)
        for half in (0, 1)
    )
    binned = halves.sum(axis=(1, 2))
    after = list(map(Figure.of_share, right / binned, now.size * binned / now.count))
    if after[label].value <= now.value[label]:
        return None
    edge, scale = fitted(halves.sum(axis=1)), evidence.layout.scale
    if not scale.gives_probabilities:  # points are far apart, so name the lowest that counts
        edge += int(np.append(halves.any(axis=(0, 1)), True)[edge:].argmax())
    threshold = scale.from_unit(float(edges[edge]))
    return MovedThreshold(threshold, now.value.tolist(), after, elsewhere.tolist())


def _tpr_by_threshold(bins: Indices, evidence: Evidence) -> Floats:
    """Return [labels, edges]: each label's TPR, if scores from that edge up count as positive."""
    flagged = np.array([share_from(row) for row in bins])
    flagged[1 - evidence.layout.positive] = 1 - flagged[1 - evidence.layout.positive]
    return flagged
