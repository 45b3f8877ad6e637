"""Why a site is served worse, where there are two labels and scores.

On the same ROC curve, one label's TPR can only be low if the other's is high. That is a matter of
the threshold. On a lower curve no threshold gives both.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import ndtri

from lipfed_flwr.metrics.curves import share_from
from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.findings import Comparison
from lipfed_flwr.metrics.gaps import Gaps
from lipfed_flwr.metrics.intervals import SIGNIFICANCE, Figure, Z
from lipfed_flwr.metrics.performance import ALL, area_under_roc
from lipfed_flwr.metrics.tally import Floats, Integers


@dataclass(frozen=True)
class Cause:
    name: Literal["threshold", "separation", "reversed", "unclear"] = "unclear"
    auc: float = math.nan
    auc_elsewhere: float = math.nan
    has_lower_auc: bool = False


@dataclass(frozen=True)
class MovedThreshold:
    """A threshold for one whole client. The lists hold each label's TPR there."""

    threshold: float
    before: list[float]
    after: list[Figure]
    elsewhere: list[float]


def cause_of(finding: Comparison, evidence: Evidence) -> Cause:
    """Move along the client's ROC curve until the other label's TPR is what it is elsewhere.

    `threshold`: that closes most of the gap, and the other label is clearly served better here.
    `separation`: most of the gap stays, and the AUC is clearly lower here.
    """
    if not evidence.layout.is_binary or evidence.bins is None:
        return Cause()
    client, label = finding.client, finding.label
    here = np.arange(len(evidence.layout.clients)) == client
    strata = ALL if finding.stratum is None else [finding.stratum]
    ours = area_under_roc(evidence, here, strata)
    theirs = area_under_roc(
        evidence.reference or evidence, ALL if evidence.reference else ~here, strata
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
    name: Literal["threshold", "separation", "unclear"] = "unclear"
    if mostly_stays and has_lower_auc:
        name = "separation"
    elif not mostly_stays and other.p_value < SIGNIFICANCE:
        name = "threshold"
    return Cause(name, ours.value, theirs.value, has_lower_auc)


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

    def fitted(bins: Integers) -> int:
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


def _tpr_by_threshold(bins: Integers, evidence: Evidence) -> Floats:
    """Return [labels, edges]: each label's TPR, if scores from that edge up count as positive."""
    flagged = np.array([share_from(row) for row in bins])
    flagged[1 - evidence.layout.positive] = 1 - flagged[1 - evidence.layout.positive]
    return flagged
