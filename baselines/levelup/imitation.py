"""levelup's arithmetic: whose noise each client imitates, and which groups count more.

None of this is in the paper. Arrays are clients by groups, with a count of 0 where none was reported.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lipfed_flwr.core.types import Floats
from lipfed_flwr.methods.group_report import MIN_VARIANCE

# Samples of one population differ in variance too, and that must not pass for noise.
_MIN_VARIANCE_RATIO = 1.25
_MIN_WORTH = 0.1
# A client gets a fixed number of noise levels, however many peers it has.
_NUM_LEVELS = 100


def excess_risks(risks: Floats, counts: Floats) -> Floats:
    """Return how much worse each client is served than all are, on its own mix of groups.

    excess[k] = mean over k's examples of (R[k, g] - mean over all examples of R[., g])
    """
    return _mean(risks - _mean(risks, counts, axis=0), counts, axis=1)


@dataclass(frozen=True)
class Federation:
    """What the server knows of the clients."""

    counts: Floats
    risks: Floats
    variances: Floats
    is_worse_served: NDArray[np.bool_]
    """At [k, j], whether j is served worse than k."""
    privacy_errors: Floats
    """The standard deviation of the privacy noise in each variance."""
    num_labels: int

    def paired(self, values: Floats) -> Floats:
        """Return at [k, j] the mean of k's values, with each group weighted by n[k, g] n[j, g].

        Transposed, it is j's mean with the same weights. So another mix of labels is no difference.
        """
        return np.asarray((self.counts * values) @ self.counts.T / np.maximum(self.overlap, 1))

    @cached_property
    def overlap(self) -> Floats:
        return self.counts @ self.counts.T

    def variance_margins(self) -> Floats:
        """Return for each pair how far its variances can differ through sampling and privacy noise.

        That is three standard errors, or each group's error in full, since small groups are biased.
        """
        counts = self.counts
        errors = np.hypot(self.variances * np.sqrt(2 / np.maximum(counts, 1)), self.privacy_errors)
        standard = np.sqrt((counts * errors) ** 2 @ (counts**2).T) / np.maximum(self.overlap, 1)
        in_full = self.paired(errors)
        return np.asarray(np.maximum(3 * np.hypot(standard, standard.T), in_full + in_full.T))


@dataclass(frozen=True)
class Imitation:
    """Both arrays are clients by peers."""

    chances: Floats
    """That one of the client's examples imitates the peer. The rest of a row stays as it is."""
    noise_stds: Floats

    @classmethod
    def of(cls, clients: Federation, power: float, keep: float) -> "Imitation":
        """Let k imitate each peer j that is noisier, worse served, and not hopeless.

        std[k, j]    = sqrt(AV[j] - AV[k])
        chance[k, j] = (1 - keep) worth[k, j] w[k, j] / sum over j' of w[k, j']
        w[k, j]      = (AV[j] / AV[k])^power for such a peer, else 1
        """
        own = np.maximum(clients.paired(clients.variances), MIN_VARIANCE)
        is_noisier = (_MIN_VARIANCE_RATIO * own <= own.T) & (
            own.T - own > clients.variance_margins()
        )
        worth = _worth(clients)
        is_target = is_noisier & clients.is_worse_served & (worth > _MIN_WORTH)
        # As logarithms, since a ratio can be in the millions.
        logs = np.where(is_target, power * np.log(own.T / own), 0)
        weights = np.exp(logs - logs.max(axis=1, keepdims=True)) * (clients.overlap > 0)
        shares = weights / np.maximum(weights.sum(axis=1, keepdims=True), 1)
        chances = (1 - keep) * worth * shares * is_target
        chances *= chances.sum(axis=1, keepdims=True) > 0.5 / _NUM_LEVELS  # less fills no level
        return cls(chances, np.sqrt((own.T - own) * is_target))

    def levels(self, client: int) -> Floats:
        """Return equally likely noise levels for a client: the quantiles of its row."""
        order = np.argsort(-self.noise_stds[client], kind="stable")
        quantiles = (np.arange(_NUM_LEVELS) + 0.5) / _NUM_LEVELS
        places = np.searchsorted(np.cumsum(self.chances[client, order]), quantiles)
        return np.append(self.noise_stds[client, order], 0)[places]

    def group_weights(self, risks: Floats, counts: Floats, power: float) -> Floats:
        """Return a loss weight for each group, with a mean of 1 over the imitated examples.

        weight[g] is in proportion to H[g]^power, where H is the risk at the imitated clients
        """
        demand = self.chances.sum(axis=0)[:, None] * counts
        totals = demand.sum(axis=0)
        # The floor keeps a group that has been learnt from being forgotten.
        hardness = np.maximum(_mean(risks, demand, axis=0), 0.05) ** power
        return np.where(totals > 0, hardness / np.average(hardness, weights=totals), 1)


def thinned(levels: Floats, skill_ratio: float) -> Floats:
    """Turn off a share of a client's noise levels, if its own trial finds them too hard.

    share kept = clip((skill under the highest level / skill without noise - 0.3) / 0.2, 0, 1)

    The server's `_worth` cannot tell this where a small, noisy peer has been memorised.
    """
    share = np.clip((skill_ratio - 0.3) / 0.2, 0, 1)
    is_kept = np.diff(np.floor(share * np.arange(len(levels) + 1))) > 0  # evenly spread
    return np.asarray(levels * is_kept)


def _worth(clients: Federation) -> Floats:
    """Noise under which little can be learnt would only waste a client's examples.

    worth[k, j] = min(1, 2 skill[j] / skill[k]),   skill = 1 - R - 1 / labels, which is 0 for a guess
    """
    skill = (1 - clients.paired(clients.risks) - 1 / clients.num_labels).clip(min=0)
    return np.asarray(np.minimum(1, 2 * skill.T / np.maximum(skill, 1e-6)))


def _mean(values: Floats, weights: Floats, axis: int) -> Floats:
    total = weights.sum(axis=axis)
    sums = np.where(weights > 0, values * weights, 0).sum(axis=axis)
    return np.asarray(sums / np.where(total > 0, total, 1))
