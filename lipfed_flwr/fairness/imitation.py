"""levelup's arithmetic: whose noise each client imitates, and which groups count more.

None of this is in the paper. Arrays are clients by groups, with a count of 0 where none was reported.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lipfed_flwr.fairness.references import MIN_VARIANCE

Floats = NDArray[np.float64]

# Samples of one population differ in variance too, and that must not pass for noise.
MIN_VARIANCE_RATIO = 1.25
# A client gets a fixed number of noise levels, however many peers it has.
NUM_LEVELS = 100


def excess_risks(risks: Floats, counts: Floats) -> Floats:
    """Return how much worse each client is served than all are, on its own mix of groups.

    excess[k] = mean over k's examples of (R[k, g] - mean over all examples of R[., g])
    """
    return _mean(risks - _mean(risks, counts, axis=0), counts, axis=1)


@dataclass(frozen=True)
class Imitation:
    """Both arrays are clients by peers."""

    chances: Floats
    """That one of the client's examples imitates the peer. The rest of a row stays as it is."""
    noise_stds: Floats

    @classmethod
    def of(
        cls, variances: Floats, counts: Floats, excess: Floats, power: float, keep: float
    ) -> "Imitation":
        """Let k imitate each peer j that is worse served, and noisier by a ratio r of 1.25 or more.

            chance[k, j] = (1 - keep) w[k, j] / sum over j' of w[k, j']
            w[k, j]      = r^power for such a peer, else 1
            std[k, j]    = sqrt(AV[j] - AV[k])

        A pair's AVs are means over the groups that both have, weighted by n[k, g] n[j, g], so that
        another mix of labels is not taken for noise.
        """
        shared = counts @ counts.T
        own = np.maximum((counts * variances) @ counts.T / np.maximum(shared, 1), MIN_VARIANCE)
        ratios = own.T / own
        is_target = (ratios >= MIN_VARIANCE_RATIO) & (excess > excess[:, None])
        # As logarithms, since a ratio can be in the millions.
        logs = np.where(is_target, power * np.log(ratios), np.where(shared > 0, 0, -np.inf))
        weights = np.exp(logs - logs.max(axis=1, keepdims=True, initial=0))
        shares = weights / np.maximum(weights.sum(axis=1, keepdims=True), 1)
        return cls((1 - keep) * shares * is_target, np.sqrt((own.T - own) * is_target))

    def levels(self, client: int) -> Floats:
        """Return equally likely noise levels for a client: the quantiles of its row."""
        order = np.argsort(-self.noise_stds[client], kind="stable")
        quantiles = (np.arange(NUM_LEVELS) + 0.5) / NUM_LEVELS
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


def _mean(values: Floats, weights: Floats, axis: int) -> Floats:
    total = weights.sum(axis=axis)
    sums = np.where(weights > 0, values * weights, 0).sum(axis=axis)
    return np.asarray(sums / np.where(total > 0, total, 1))
