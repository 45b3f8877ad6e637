"""Refusing counts that no rows could have given."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lipfed_flwr.metrics.layout import Layout
from lipfed_flwr.metrics.pairing import PAIRED
from lipfed_flwr.metrics.risks import FITS
from lipfed_flwr.metrics.tally import RESAMPLES, Tally, standard_edges

_SIGNED = ("fits", "pairing")


def one_clients_tally(arrays: Mapping[str, Any], layout: Layout) -> Tally:
    """Return the tally that a client sent, or raise `ValueError` or `KeyError`."""
    _, labels, strata = layout.shape
    groups, size = labels * strata, np.size(arrays.get("edges", 0)) - 1
    shapes: dict[str, tuple[int, ...]] = {"count": (groups,), "correct": (groups,)}
    optional: dict[str, tuple[int, ...]]
    optional = {"repeats": (groups + labels + 1, 4), "resamples": (groups, 2, RESAMPLES)}
    optional |= {"fewest": (), "rest": (labels + 1, 2), "effects": (groups + labels + 1, 2)}
    optional |= {"small": (groups, 4), "small_resamples": (groups, 2, RESAMPLES)}
    if size:
        optional |= {"small_bins": (groups, 2, size)}
        optional |= {"own": (3,), "spreads": (groups, size), "rival_spreads": (groups, size)}
        optional |= {"fits": (len(FITS), 2), "pairing": (len(PAIRED), 2 + RESAMPLES)}
    shapes |= {name: shape for name, shape in optional.items() if name in arrays}
    if size:
        shapes["bins"] = (groups, 2, size)
        shapes |= {"score_sums": (strata,)} if layout.is_binary else {"rival_bins": (groups, size)}
    sums = {name: np.asarray(arrays[name]) for name in shapes}
    for name, array in sums.items():
        if array.shape != (1, *shapes[name]) or array.dtype.kind not in (
            "if" if name.endswith(("sums", "effects", "spreads", "own", *_SIGNED)) else "i"
        ):
            raise ValueError(f"'{name}' is not {np.prod(shapes[name])} whole numbers")
        if not ((array >= (-(2**53) if name in _SIGNED else 0)) & (array < 2**53)).all():
            raise ValueError(f"'{name}' is negative, or more than its examples allow")

    tally = Tally(**sums, edges=standard_edges(size) if size else None)
    by_stratum = tally.count.reshape(labels, strata).sum(axis=0)
    if not (tally.count.any() or np.any(sums.get("fewest", 0) > 1)):
        raise ValueError("it counts no test examples")
    if tally.own is not None and tally.own[0, 0] > tally.own[0, 1]:
        raise ValueError("its AUC is over 1")
    if tally.fits is not None:
        (totals, weights), shares = tally.fits[0].T, slice(FITS.index("calibration_slope"))
        if (weights < 0).any() or ((totals < 0) | (totals > weights * 1.001))[shares].any():
            raise ValueError("its Brier score or expected AUC is not between 0 and 1")
    if (tally.correct > tally.count).any() or (np.diff(sums.get("rest", [0])) > 0).any():
        raise ValueError("'correct' is more than its examples allow")
    if tally.edges is not None and tally.bins is not None:
        is_standard = len(tally.edges) == size + 1 and np.allclose(tally.edges, arrays["edges"])
        if not is_standard or (tally.bins.sum(axis=(2, 3)) != tally.count).any():
            raise ValueError("its score bins do not hold its examples")
    if tally.score_sums is not None and (tally.score_sums > by_stratum).any():
        raise ValueError("its scores add up to more than its examples allow")
    return tally
