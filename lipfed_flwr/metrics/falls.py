"""Does a model do clearly worse on new data than on its run's own test data?"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from scipy.special import ndtri

from lipfed_flwr.metrics.intervals import Figure, Z

_LEVEL = 0.005
_LEAST = {"auc": 0.02, "balanced_accuracy": 0.02, "observed_over_expected": 0.1, "filled": 0.05}

Figures = Callable[[Any], Mapping[str | None, Figure]]
"""One metric for a list of clients' numbers: by column, or else under None."""


def find_falls(
    metric: str, before: Figures, now: Figures, places: Mapping[str, int | None]
) -> Iterator[dict[str, Any]]:
    """Compare all the new data, and then each site. `places` has each site's number in the run.

    Sites that the run had are compared with themselves, and any other with all of the run's.
    """
    known = [place for place in places.values() if place is not None]
    parts: list[tuple[str | None, Any, Any]]
    parts = [(None, known if len(known) == len(places) else slice(None), slice(None))]
    for k, (site, place) in enumerate(places.items() if len(places) > 1 else ()):
        parts.append((site, slice(None) if place is None else [place], [k]))
    for client, theirs, ours in parts:
        earlier, later = before(theirs), now(ours)
        tests = len(earlier) * (len(places) if client else 1)
        for column, old in earlier.items():
            if _has_fallen(metric, old, new := later[column], tests):
                about = {"metric": metric, "client": client, "column": column}
                yield about | {"before": old.value, "now": new.value}


def _has_fallen(metric: str, old: Figure, new: Figure, tests: int) -> bool:
    """Calibration falls when it moves away from 1. Both figures' sampling errors count."""
    loss, (lower, higher) = old.value - new.value, sorted((old, new))
    if metric == "observed_over_expected":
        loss = abs(new.value - 1) - abs(old.value - 1)
    error = math.hypot(lower.high - lower.value, higher.value - higher.low) / Z
    is_clear = higher.value - lower.value > -ndtri(_LEVEL / tests) * error
    return bool(loss >= _LEAST[metric] and is_clear)
