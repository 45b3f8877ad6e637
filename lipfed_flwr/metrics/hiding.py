"""`hide-below` for counts: how bins are merged, and what a report may know of what was sent.

`shown` runs once, before any figure is made, so that no figure can know more than it leaves.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import ndtri

from lipfed_flwr.core.types import Floats, Indices, Marks
from lipfed_flwr.metrics.layout import Layout
from lipfed_flwr.metrics.tally import Tally, counted

MANY, _SMALL = 20, 25


def is_small(rows: Any, layout: Layout) -> Marks:
    """Tell the sites whose scored rows are too few for figures of their own to say much."""
    return np.asarray(rows <= _SMALL * len(layout.labels))


def rough_effects(tally: Tally, fewest: int) -> Floats:
    """Round design effects to steps of 9%. That of a few errors would tell how many they are."""
    effects = tally.design_effects()
    count, correct = tally.at_each_level(effects.shape[1] - tally.count.shape[1] - 1)
    is_rough = np.minimum(correct, count - correct) <= fewest
    effects[is_rough, 0] = effects[is_rough, 1]
    return rough(effects)


def rough(effects: Floats) -> Floats:
    return np.asarray(2 ** (np.rint(8 * np.log2(effects)) / 8))


def merged(rows: Indices, heads: Indices, fewest: int) -> tuple[Indices, Floats]:
    """Merge bins, along the last axis, until each has `fewest` of the `heads`, which are people.

    Return each merged bin's rows in the bin of their mean, and their `Tally.spreads`.
    """
    if not rows.any():
        return rows, np.zeros(rows.shape)
    size = rows.shape[-1]
    heads, starts = heads.reshape(-1, size), np.zeros((size, rows.size // size), bool)
    above, held = heads[:, ::-1].cumsum(axis=1)[:, ::-1].T, np.full(len(heads), fewest)
    for place in np.flatnonzero(heads.any(axis=0)):
        starts[place] = (held >= fewest) & (above[place] >= fewest)
        held = np.where(starts[place], 0, held) + heads[:, place]
    at = np.flatnonzero(rows)
    cell, places = np.divmod(at, size)
    keys, part = np.unique(
        cell * (size + 1) + starts.cumsum(axis=0)[places, cell].clip(1), return_inverse=True
    )
    n, first, second = (np.bincount(part, rows.ravel()[at] * places**power) for power in range(3))
    middles = keys // (size + 1) * size + np.rint(first / n).astype(int)
    deviations = np.rint(np.sqrt(np.maximum(second / n - (first / n) ** 2, 0)))
    spreads = counted(middles, rows.shape, n * deviations**2).astype(float)
    return counted(middles, rows.shape, n).astype(np.int64), spreads


def shown(tally: Tally, layout: Layout, fewest: int) -> Tally:
    """Return the counts that figures are made from. Sums of these are left as they are."""
    if fewest < 2 or tally.rounded is not None:
        return tally
    arrays, is_kept = tally.arrays(), tally.people >= fewest
    # Counts that were made under a lower limit still have small subgroups.
    for name in arrays.keys() & {"count", "correct", "bins", "spreads", "resamples"}:
        arrays[name] = (arrays[name].T * is_kept.T).T
    for name in arrays.keys() & {"fits", "pairing"}:
        arrays[name] = arrays[name] * (arrays["count"] == tally.count).all(axis=1)[:, None, None]
    if tally.rival_bins is not None:
        is_cut = (arrays["count"] < tally.count).reshape(layout.shape).any(axis=1)
        arrays["rival_bins"] = tally.rival_bins * ~np.tile(is_cut, len(layout.labels))[..., None]
    if arrays.pop("repeats", None) is not None:
        arrays["effects"] = rough_effects(tally, fewest)
    if (spreads := arrays.pop("spreads", None)) is not None:
        bins = spread_out(arrays["bins"].sum(axis=2), spreads)
        half = np.random.default_rng(0).binomial(bins, 0.5)
        arrays["bins"] = np.stack([half, bins - half], axis=2)
    if (spreads := arrays.pop("rival_spreads", None)) is not None:
        arrays["rival_bins"] = spread_out(arrays["rival_bins"], spreads)
    arrays = {n: a for n, a in arrays.items() if not n.startswith("small")} | _pool(tally, fewest)
    if tally.rest is not None:
        count, correct = np.moveaxis(arrays["rest"], -1, 0)
        arrays["rest"] = np.stack([count, _rounded(count, correct, fewest)[0]], axis=-1)
    is_empty = arrays["count"].reshape(layout.shape) == 0
    arrays["partial"] = (is_empty.any(axis=1) & ~is_empty.all(axis=1)).astype(np.int64)
    pools = arrays.get("rest", np.zeros((len(is_empty), len(layout.labels) + 1, 2)))[..., 0] > 0
    labels = (~is_empty.all(axis=2) | pools[:, :-1]).sum(axis=1)
    arrays["lone"] = ((labels == 1) & ~pools[:, -1]).astype(np.int64)
    if "small" in arrays:
        rows = arrays["count"].sum(axis=1) + arrays["rest"][..., 0].sum(axis=1)
        arrays["lone"] |= is_small(rows, layout) & is_empty.any(axis=(1, 2))
    correct, is_rounded = _rounded(arrays["count"], arrays["correct"], fewest)
    return replace(Tally(**arrays), correct=correct, rounded=is_rounded.astype(np.int64))


def _pool(tally: Tally, fewest: int) -> dict[str, Any]:
    """Return the hidden subgroups that may count in sums over `MANY` small sites, if any.

    A total less the shown cells is a group's pool, so each pool is hidden and rounded like a cell.
    Those sites' own pools go, as two ways to add the same cells could be subtracted.
    """
    if tally.small is None or tally.rest is None:
        return {}
    people = tally.small[..., 2]
    is_kept = (people.sum(axis=0) >= fewest) & ((people > 0) & (people < fewest - 1)).any(axis=0)
    if (people * is_kept).any(axis=1).sum() < MANY:
        return {}
    pool: dict[str, Any] = {"small": tally.small * 1.0 * is_kept[:, None]}
    for name in tally.arrays().keys() & {"small_bins", "small_resamples"}:
        pool[name] = vars(tally)[name] * is_kept[:, None, None]
    count, correct = pool["small"][..., 0], pool["small"][..., 1]
    rows, right = count.sum(axis=0), correct.sum(axis=0)
    move = _rounded(rows, right, fewest)[0] - right
    few = np.where(2 * right < rows, correct, count - correct)
    correct += move * few / np.maximum(few.sum(axis=0), 1)
    return pool | {"rest": tally.rest * ~people[..., None].any(axis=1, keepdims=True)}


def _rounded(count: Indices, correct: Indices, fewest: int) -> tuple[Floats, Marks]:
    """Make 1 and 2 wrong answers alike as 1.5, 3 and 4 as 3.5, and so on. So too for right ones.

    Where the two series meet, three counts may be alike. No count but 0 is left alone.
    """
    wrong, top = count - correct, fewest // 2 * 2
    is_rounded = (np.minimum(wrong, correct) > 0) & (np.minimum(wrong, correct) <= top)
    by_wrong = np.where(
        (count % 2 == 0) & (correct <= 3) & (count <= 2 * top),
        np.minimum(2, count / 2),
        count - (wrong + 1) // 2 * 2 + 0.5,
    )
    rounded = np.where((count <= 2 * top) | (wrong <= top), by_wrong, (correct + 1) // 2 * 2 - 0.5)
    return np.where(is_rounded, rounded, correct), is_rounded


def spread_out(bins: Indices, spreads: Floats) -> Indices:
    """Put each merged bin's rows at the quantiles of a normal with their mean and deviation."""
    size, at = bins.shape[-1], np.flatnonzero(spreads * bins)
    n = bins.ravel()[at]
    part = np.repeat(np.arange(len(at)), n)
    z = ndtri((np.arange(len(part)) - (n.cumsum() - n)[part] + 0.5) / n[part])
    z *= np.sqrt(spreads.ravel()[at] / np.maximum(np.bincount(part, z**2), 1e-9))[part]
    places = (at // size * size)[part] + np.rint(at[part] % size + z).clip(0, size - 1).astype(int)
    return np.asarray(bins * (spreads == 0) + counted(places, bins.shape))
