"""`hide-below` for scored rows: what a site may send, and what a report may know of that.

`count_for_sending` runs where the rows are. `shown` runs once, before any figure is made, so that no
figure can know more than it leaves.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import ndtri

from lipfed_flwr.core.types import Marks
from lipfed_flwr.metrics.curves import auc, least_variance_size
from lipfed_flwr.metrics.layout import Layout
from lipfed_flwr.metrics.people import one_row_a_person, people_by
from lipfed_flwr.metrics.tally import (
    Floats,
    Integers,
    Tally,
    at_each_level,
    binned,
    count_rows,
    counted,
    from_sites_rows,
    members_of,
)

MANY, _SMALL = 20, 25
_QUANTILES, _WIDEST_AUC_STEP = 1024, 0.003


def is_small(rows: Any, layout: Layout) -> Marks:
    """Tell the sites whose scored rows are too few for figures of their own to say much."""
    return np.asarray(rows <= _SMALL * len(layout.labels))


def count_for_sending(
    layout: Layout,
    sites: Integers,
    groups: Integers,
    predictions: Integers,
    scores: Floats | None = None,
    people: Integers | None = None,
    *,
    fewest: int,
    edges: Floats | None = None,
    resample: bool = False,
    is_named: Marks | None = None,
    with_small: bool = False,
) -> Tally:
    """Count rows as `count_rows` does, but describe no group of under `fewest` people.

    A small subgroup looks like an empty one. `edges` are standard ones. A row that is not `is_named`
    has a `group-by` value that the layout lacks, so only the label of its group counts. `with_small`
    fills `Tally.small`, and is only for a server that has the rows anyway.
    """
    if fewest < 2:
        return count_rows(
            layout, sites, groups, predictions, scores, people, edges=edges, resample=resample
        )
    clients, labels, strata = layout.shape
    shape, true = (clients, labels * strata), groups // strata
    cells, named = sites * shape[1] + groups, slice(None) if is_named is None else is_named

    def of(rows: Any) -> Integers | None:
        return None if people is None else people[rows]

    parts = sites[named], groups[named], predictions[named], None, of(named)
    exact = count_rows(layout, *parts, resample=resample)
    heads = exact.count if exact.repeats is None else exact.repeats[:, : shape[1], 0]
    is_sent = heads >= fewest
    is_shown = is_sent.ravel()[cells] & (True if is_named is None else is_named)

    # Small subgroups are pooled by label, and what is still too small by site.
    rest, rows = np.zeros((clients, labels + 1, 2), np.int64), np.flatnonzero(~is_shown)
    levels = cells, sites * labels + true, sites
    for finer, keys, pool in zip(levels, levels[1:], (rest[:, :-1], rest[:, -1:]), strict=False):
        size = clients * pool.shape[1]
        # If every part had the most that can be hidden, their sum would tell each.
        is_full = people_by(finer[rows], of(rows))[finer[rows]] == fewest - 1
        is_safe = np.bincount(keys[rows[~is_full]], minlength=size) > 0
        is_safe &= people_by(keys[rows], of(rows), size) >= fewest
        pooled, rows = rows[is_safe[keys[rows]]], rows[~is_safe[keys[rows]]]
        for place, each in enumerate((pooled, pooled[predictions[pooled] == true[pooled]])):
            pool[..., place] = counted(keys[each], pool.shape[:2])

    count = exact.count * is_sent
    sums: dict[str, Any] = {"rest": rest, "fewest": np.full(clients, fewest)}
    by_label = count.reshape(layout.shape).sum(axis=2) + rest[:, :-1, 0]
    if exact.repeats is not None:
        is_told = np.hstack([is_sent, by_label > 0, by_label.any(axis=1, keepdims=True)])
        sums["effects"] = np.where(is_told[..., None], _rough_effects(exact, labels, fewest), 1.0)
    if exact.resamples is not None:
        sums["resamples"] = exact.resamples * is_sent[..., None, None]
    if with_small:
        is_pooled = ~is_sent & is_small(counted(sites, (clients,)), layout)[:, None]
        totals = np.maximum(exact.count.sum(axis=1, keepdims=True), 1)
        squares = totals if exact.repeats is None else exact.repeats[:, -1:, 1]
        small = exact.count, exact.correct, heads, -(-exact.count * squares // totals)
        sums["small"] = np.stack(small, axis=-1) * is_pooled[..., None]
        if exact.resamples is not None:
            sums["small_resamples"] = exact.resamples * is_pooled[..., None, None]
    if scores is not None and edges is not None:
        own = scores[:, layout.positive] if layout.is_binary and scores.ndim > 1 else scores
        kept = slice(None) if is_shown.all() else is_shown

        def by_score(rows: Any) -> dict[str, Any]:
            found = binned(layout, cells[rows], own[rows], edges)
            return found | {"bins": counted(found["bins"], (*shape, len(edges) - 1))}

        def by_person(rows: Marks) -> dict[str, Any]:
            """A person counts in the bin of one row."""
            once = one_row_a_person((sites * strata + groups % strata)[rows], of(rows))
            return by_score(np.flatnonzero(rows)[once])

        if with_small and layout.is_binary:
            is_in = is_pooled.ravel()[cells] & (True if is_named is None else is_named)
            both = by_score(is_in)["bins"], by_person(is_in)["bins"]
            sums["small_bins"] = np.stack(both, axis=2, dtype="i2")
        every = by_score(kept)
        first = every if people is None else by_person(is_shown)
        sums |= every
        bins, sums["spreads"] = merged(every["bins"], first["bins"], fewest)
        sums["bins"] = np.stack([bins, 0 * bins], axis=2)
        if layout.is_binary:
            is_whole = np.asarray(is_sent.reshape(layout.shape).all(axis=1))
            sums["score_sums"] = sums["score_sums"] * is_whole
            if not is_whole.all():
                kept = is_shown & is_whole[sites, groups % strata]
        else:
            rivals = merged(sums["rival_bins"], first["rival_bins"], fewest)
            sums["rival_bins"], sums["rival_spreads"] = rivals
        # Only rows that the counts describe, so that no figure tells of a hidden one.
        described = sites[kept], true[kept], scores[kept], of(kept)
        sums |= from_sites_rows(layout, *described, resample, fewest)
        members = members_of(sites, clients)
        is_common = people_by(levels[1], people, clients * labels).reshape(clients, -1) >= fewest
        each_site: Any = zip(members, is_common, by_label, map(all, is_sent), strict=True)
        sums["own"] = np.array([_own(layout, true[r], own[r], fewest, *x) for r, *x in each_site])
    return Tally(count, exact.correct * is_sent, **sums)


def _rough_effects(tally: Tally, labels: int, fewest: int) -> Floats:
    """Round design effects to steps of 9%. That of a few errors would tell how many they are."""
    effects = tally.design_effects()
    count, correct = (at_each_level(each, labels) for each in (tally.count, tally.correct))
    is_rough = np.minimum(correct, count - correct) <= fewest
    effects[is_rough, 0] = effects[is_rough, 1]
    return rough(effects)


def rough(effects: Floats) -> Floats:
    return np.asarray(2 ** (np.rint(8 * np.log2(effects)) / 8))


def merged(rows: Integers, heads: Integers, fewest: int) -> tuple[Integers, Floats]:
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


def _own(
    layout: Layout,
    true: Integers,
    scores: Floats,
    fewest: int,
    is_common: Marks,
    told: Integers,
    is_whole: bool,
) -> list[float]:
    """Return a site's `Tally.own`, from all its rows. `told` are the rows it sends of each label."""
    if is_common.sum() < 2:
        return [0, 0, 0]
    bins, labels = [], [layout.positive] if layout.is_binary else np.flatnonzero(is_common)
    for label in labels:
        column = scores if layout.is_binary else scores[:, label]
        sides = [np.sort(column.compress(rows)) for rows in (true == label, true != label)]
        places = np.linspace(0, 1, min(_QUANTILES, len(true)))
        cuts = np.sort(
            [side[np.rint(places * (len(side) - 1)).astype(int)] for side in sides], None
        )
        bins.append([np.diff(np.searchsorted(side, cuts), append=len(side)) for side in sides])
    own, rivals = np.swapaxes(bins, 0, 1)
    value, size = auc(own, rivals)
    if not is_whole:  # exact figures would tell the number of rows, and so those that are hidden
        m, n = (np.maximum(each[labels], fewest) for each in (told, told.sum() - told))
        share = size / least_variance_size(value, own.sum(axis=1), rivals.sum(axis=1))
        step = np.clip(1 / (m * n).min(), 1e-4, _WIDEST_AUC_STEP)
        value = float(np.clip(1 - np.rint((1 - value) / step) * step, 0, 1))
        size = np.clip(round(share, 1), 0.1, 1) * least_variance_size(value, m, n)
    return [value * size, size, float(scores.min() < 0.5)]


def shown(tally: Tally, layout: Layout, fewest: int) -> Tally:
    """Return the counts that figures are made from. Sums of these are left as they are."""
    if fewest < 2 or tally.rounded is not None:
        return tally
    groups, arrays = tally.count.shape[1], tally.arrays()
    # Counts that were made under a lower limit still have small subgroups.
    is_kept = (tally.count if tally.repeats is None else tally.repeats[:, :groups, 0]) >= fewest
    for name in arrays.keys() & {"count", "correct", "bins", "spreads", "resamples"}:
        arrays[name] = (arrays[name].T * is_kept.T).T
    for name in arrays.keys() & {"fits", "pairing"}:
        arrays[name] = arrays[name] * (arrays["count"] == tally.count).all(axis=1)[:, None, None]
    if tally.rival_bins is not None:
        is_cut = (arrays["count"] < tally.count).reshape(layout.shape).any(axis=1)
        arrays["rival_bins"] = tally.rival_bins * ~np.tile(is_cut, len(layout.labels))[..., None]
    if arrays.pop("repeats", None) is not None:
        arrays["effects"] = _rough_effects(tally, len(layout.labels), fewest)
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


def _rounded(count: Integers, correct: Integers, fewest: int) -> tuple[Floats, Marks]:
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


def spread_out(bins: Integers, spreads: Floats) -> Integers:
    """Put each merged bin's rows at the quantiles of a normal with their mean and deviation."""
    size, at = bins.shape[-1], np.flatnonzero(spreads * bins)
    n = bins.ravel()[at]
    part = np.repeat(np.arange(len(at)), n)
    z = ndtri((np.arange(len(part)) - (n.cumsum() - n)[part] + 0.5) / n[part])
    z *= np.sqrt(spreads.ravel()[at] / np.maximum(np.bincount(part, z**2), 1e-9))[part]
    places = (at // size * size)[part] + np.rint(at[part] % size + z).clip(0, size - 1).astype(int)
    return np.asarray(bins * (spreads == 0) + counted(places, bins.shape))
