"""`patience`: which round's model is the best so far, by the sites' validation rows."""

import numpy as np

from lipfed_flwr.core.errors import RunError
from lipfed_flwr.core.types import Floats, Indices
from lipfed_flwr.training.statistics import MIN_SHARED_SIZE


def mean_loss(losses: Floats, sizes: Indices) -> float:
    """Return sum_k p_k L_k over the sites that have a loss, with p_k as in the models' average."""
    if not (is_known := ~np.isnan(losses)).any():
        raise RunError(
            f"no site that answered has the {MIN_SHARED_SIZE} validation rows that patience needs, and "
            "as many people among them as hide-below asks. Leave out patience."
        )
    return float(np.average(losses[is_known], weights=sizes[is_known]))


def is_lower(losses: Floats, best: Floats, sizes: Indices) -> bool:
    """Only sites that answered in both rounds count, or a hard site's absence would be a gain."""
    return bool(np.nansum(sizes * (losses - best)) < 0)
