"""How much of a model that was finished at a site the site should take.

With w the model before finishing and v the one after, a site uses w + share (v - w). It judges
each share on rows that finishing did not train on, by the Brier loss

    loss(row) = sum over labels y of (p_y - [y is the row's label])^2.
"""

from collections.abc import Mapping

import numpy as np
from scipy.special import softmax
from scipy.stats import sem

from lipfed_flwr.core.types import Floats, Indices, Weights

SHARES = (0.5, 1.0)
MIN_ROWS = 40


def blend(start: Weights, finished: Weights, share: float) -> Weights:
    """Return w + share (v - w). Counters and other integers are v's."""
    return {
        name: np.asarray(start[name] + share * (end - start[name]), end.dtype)
        if end.dtype.kind == "f"
        else end
        for name, end in finished.items()
    }


def brier_losses(logits: Floats, labels: Indices) -> Floats:
    """Return each row's loss. With two labels the logits are first shifted to the site's mix.

    That mix is the first thing that finishing learns, and the offset would only undo it. So every
    candidate is given it, and only telling the two labels apart counts as a gain.
    """
    truth, shifted = np.eye(logits.shape[1])[labels], logits.astype(np.float64)
    if logits.shape[1] == 2:
        for _ in range(50):  # iterative scaling, until a label is expected as often as it occurs
            expected = softmax(shifted, axis=1).sum(axis=0)
            shifted += np.log((truth.sum(axis=0) + 0.5) / (expected + 0.5))
    return np.asarray(np.square(softmax(shifted, axis=1) - truth).sum(axis=1))


def choose_share(losses: Mapping[float, Floats]) -> float:
    """Return the largest share that beats 0 by more than a standard error, or else 0.

    The largest, and not the best, since the trial models had only half the rows to learn from.
    """
    gains = {share: losses[0] - each for share, each in losses.items()}
    return max((share for share, gain in gains.items() if gain.mean() > sem(gain)), default=0)
