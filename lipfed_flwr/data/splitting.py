"""Which of a site's rows train and which are scored, and making sites for data that has none."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.util import hash_array

from lipfed_flwr.config.sections import SplitSettings
from lipfed_flwr.config.split import USUAL_CLIENTS, VALIDATION_FRACTION
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.problems import Problems
from lipfed_flwr.core.randomness import derive_seed, stream
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Floats, Indices
from lipfed_flwr.data.holding_out import on_both_sides
from lipfed_flwr.data.names import Names, key_of
from lipfed_flwr.data.partition import (
    MIN_DIRICHLET_CLIENT_SIZE,
    dealt,
    dirichlet_split,
    hold_out,
    split_by_mix,
    turns,
)

Hashes = NDArray[np.uint64]


class Side(IntEnum):
    TRAIN, VALIDATION, TEST, UNUSED = range(4)


SIDE_NAMES = {
    **dict.fromkeys(("train", "training"), Side.TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev"), Side.VALIDATION),
    **dict.fromkeys(("test", "testing"), Side.TEST),
}


@dataclass(frozen=True)
class SiteRows:
    """What a split needs to know of one site. Each array has an entry for each row."""

    name: str
    labels: Indices
    place: Callable[[int], object]
    """Where the user finds a row."""
    contents: Callable[[Indices], Hashes]
    """Hashes some rows, each from itself alone."""
    ids: Names | None = None
    """Each row's person, or "" for a person who has no other row."""
    copies: Indices | None = None
    """Equal for identical images."""
    sides: Indices | None = None
    """The user's own split."""

    @cached_property
    def person_hashes(self) -> Hashes:
        assert self.ids is not None
        hashes: Hashes = hash_array(self.ids)
        if len(unnamed := np.flatnonzero(self.ids == "")):
            hashes[unnamed] = self.contents(unnamed)
        return hashes


def split_site(
    site: SiteRows, settings: SplitSettings, problems: Problems
) -> tuple[Indices, Indices]:
    """Return the rows to train on and the rows to score on.

    For validation the test rows are set aside unused. Unless the user has marked validation rows, a
    fifth of the rest is scored. A site that `hold-out-sites` names needs no split, so it has none.
    """
    rows = np.arange(len(site.labels))
    if site.ids is not None and len(unnamed := rows[site.ids == ""]):
        problems.add("no-id", site.place(unnamed[0]), len(unnamed))
    is_held_out = key_of(site.name) in map(key_of, settings.named_to_hold_out)
    if is_held_out or not settings.test_fraction:
        site, sides = replace(site, sides=None), np.full(len(rows), Side.TRAIN)
    elif site.sides is None:
        sides = np.where(_drawn(site, rows, Side.TEST, settings), Side.TEST, Side.TRAIN)
    else:
        sides = _without_overlap(site, site.sides, settings, problems)
    scored = Side[settings.evaluate_on.upper()]
    is_marked = sides == Side.VALIDATION
    # Under privacy, whether another row is marked must not decide where this one goes.
    must_be_marked = settings.is_private and site.sides is not None and not settings.test_after
    if scored == Side.VALIDATION and not (is_marked.any() or must_be_marked):
        rest = rows[sides == Side.TRAIN]
        sides[rest[_drawn(site, rest, Side.VALIDATION, settings)]] = Side.VALIDATION
    elif scored == Side.TEST and is_marked.any():
        problems.add("validation-unused", site.place(rows[is_marked][0]), is_marked.sum())
    for side in (Side.TRAIN, scored) if settings.is_tested and not is_held_out else ():
        if side not in sides:
            raise _empty_side(site, side, settings)
    least, train = settings.hide_below, rows[sides == Side.TRAIN]
    if least and count_people(site.ids, len(rows)) < least:
        raise too_few_people(f"Site {site.name}", least)
    if (
        least
        and count_people(site.ids if site.ids is None else site.ids[train], len(train)) < least // 2
    ):
        cause = (
            f"would train on fewer than {least // 2} people (half of hide-below). Change the split."
        )
        raise InputError(f"Site {site.name} {cause}").sent_as(f"it {cause}")
    return train, rows[sides == scored]


def deal_out(whole: SiteRows, settings: SplitSettings) -> dict[str, Indices]:
    """Return the rows of each made-up site, which then splits them as a real one does.

    A person, or an image with its copies, goes to one site, by the label of its first row. Where the
    user has marked the sides, the training rows are dealt, and the others follow their label mixes.
    """
    keys: Any = np.arange(len(whole.labels)) if whole.copies is None else whole.copies
    if whole.ids is not None:
        keys = _joined(whole.person_hashes, whole.copies)
    units = pd.factorize(keys)[0]
    labels = whole.labels[np.unique(units, return_index=True)[1]]
    is_marked = whole.sides is not None and settings.test_fraction
    marked = whole.sides if is_marked else np.zeros_like(units)
    sides = pd.Series(marked).groupby(units).min().to_numpy()

    clients, train = settings.num_clients or USUAL_CLIENTS, np.flatnonzero(sides == Side.TRAIN)
    least = min_site_size(settings)
    if settings.partition == "dirichlet":
        least = max(least, MIN_DIRICHLET_CLIENT_SIZE)
    if len(train) < least * clients:
        raise InputError(
            f"The data cannot feed {clients} clients: each needs {least} of the {len(train):,} "
            f"{'different examples' if whole.ids is None else 'people'} that can be trained on. "
            "Lower num-clients."
        )
    generator = stream(settings.split_by, "partition")
    if settings.partition == "equal":
        shares = dealt(labels[train], clients, generator)
    else:
        alpha = settings.dirichlet_alpha
        shares = dirichlet_split(labels[train], clients, alpha, generator, least)
    mixes, owner = [labels[train[share]] for share in shares], np.zeros_like(labels)
    for client, share in enumerate(shares):
        owner[train[share]] = client
    # Site 0 gets the rows of any other side, and does not use them.
    if len(scored := np.flatnonzero(sides == Side[settings.evaluate_on.upper()])):
        for client, share in enumerate(split_by_mix(labels[scored], mixes, generator)):
            owner[scored[share]] = client
    return {str(client): np.flatnonzero(owner[units] == client) for client in range(clients)}


def _drawn(site: SiteRows, rows: Indices, side: Side, settings: SplitSettings) -> NDArray[np.bool_]:
    """Mark those of the rows that go to the test or the validation side."""
    share = settings.test_fraction if side == Side.TEST else VALIDATION_FRACTION
    if settings.is_private:
        # Under a stratified split one more record would move many others, and the exact test counts
        # would give the training counts away. With a seed, one run would score another's training.
        hashes = site.contents(rows) if site.ids is None else site.person_hashes[rows]
        return np.asarray(_spread(hashes if side == Side.TEST else hashes // 5) < share)

    purpose, folds = side.name.lower(), settings.folds
    units: Any = None if site.copies is None else site.copies[rows]
    if site.ids is not None:
        # By the ID alone, so that all sites put a person on the same side without telling each other.
        units = _joined(site.person_hashes[rows], units)
        spread = _spread(hash_array(units ^ np.uint64(derive_seed(settings.split_by, purpose))))
        # A site that is too small to leave to chance draws among its own people, below.
        if folds and len(np.unique(fold := (spread * folds).astype(int) + 1)) == folds:
            return np.asarray(fold == settings.fold)
        if not folds and spread.min(initial=1) < share <= spread.max(initial=0):
            return spread < share
    generator = stream(settings.split_by, purpose, key_of(site.name))
    if folds:
        turn = turns(site.labels[rows], generator, units)
        if turn.max() + 1 < folds:
            raise InputError(
                f"Site {site.name} has {turn.max() + 1} people, which is too few for {folds} folds. "
                "Lower folds, or remove the site."
            )
        return np.asarray(turn % folds + 1 == settings.fold)
    _, held = hold_out(site.labels[rows], share, generator, units)
    return np.bincount(held, minlength=len(rows)) > 0


def _spread(hashes: Hashes) -> Floats:
    """Spread hashes evenly over [0, 1). The multiples of 5, a private run's usual test rows, are first."""
    return np.asarray((hashes % 5 + hashes // 25 % 10**6 / 10**6) / 5)


def _joined(people: Hashes, copies: Indices | None) -> Hashes:
    """Take people who share an image for one person."""
    if copies is None or not len(people):
        return people
    from scipy.sparse import coo_array  # slow to import
    from scipy.sparse.csgraph import connected_components

    (hashes, person), image = np.unique(people, return_inverse=True), pd.factorize(copies)[0]
    size = len(hashes) + len(copies)
    links = coo_array((np.ones(len(person)), (person, len(hashes) + image)), shape=(size, size))
    linked = connected_components(links, directed=False)[1][person]
    return pd.Series(people).groupby(linked).transform("min").to_numpy(np.uint64)


def _without_overlap(
    site: SiteRows, given: Indices, settings: SplitSettings, problems: Problems
) -> Indices:
    """Return the user's own split, in which no person and no image is on two sides."""
    sides = given.copy()
    people = None if site.ids is None else site.person_hashes
    for keys, code in ((people, "earlier-rows"), (site.copies, "copy-across-split")):
        if keys is None:
            continue
        first_side = pd.Series(sides).groupby(keys).transform("min").to_numpy()
        if not len(rows := np.flatnonzero((sides > first_side) & (sides != Side.UNUSED))):
            continue
        place = site.place(rows[0])
        if settings.is_private:  # no row may move another
            problems.add("on-both-sides", place, len(rows))
        elif keys is people and settings.id_column and not settings.test_after:
            split = f"'{settings.split_column}'" if settings.split_column else "the split"
            raise InputError(
                f"{place}: this person has rows on two sides of {split}, which would flatter the "
                f"results ({len(rows):,} such rows at site {site.name}). Give each person one side, "
                f"or leave out {'split-column' if settings.split_column else 'your test set'}."
            )
        else:
            problems.add(code, place, len(rows))
            sides[rows] = Side.UNUSED
    return sides


def _empty_side(site: SiteRows, side: Side, settings: SplitSettings) -> InputError:
    if site.sides is None:
        what = "rows" if site.ids is None else "people"
        return InputError(f"Site {site.name} has too few {what} to both train and test. Remove it.")
    source = "test-after" if settings.test_after else "split-column"
    if not (settings.test_after or settings.split_column):
        source = "its folders or data sets"
    return InputError(
        f"By {source}, site {site.name} has no {side.name.lower()} rows, and every site must both "
        "train and be scored. Change the split, or remove the site. To only score it, name it in "
        "hold-out-sites."
    )


def number_people(ids: Names | None) -> Indices | None:
    """Return `Examples.people`. A row without an ID is a person of its own."""
    if ids is None:
        return None
    people = pd.factorize(ids, sort=True)[0]
    return np.where(ids == "", len(ids) + np.arange(len(ids)), people)


def count_people(ids: Names | None, rows: int) -> int:
    return rows if ids is None else len(set(ids) - {""}) + int((ids == "").sum())


def too_few_people(site: str, least: int) -> InputError:
    cause = f"has fewer than {least} people with a label, which it needs to take part (hide-below)."
    return InputError(f"{site} {cause}").sent_as(f"it {cause}")


def note_people_on_both_sides(
    task: Task, parts: Iterable[Sequence[Any]], problems: Problems
) -> None:
    """`parts` has each site's training and scored IDs. Only the user knows if sites share them."""
    if shared := on_both_sides(task, parts) - {""}:
        problems.add("id-at-two-sites", "see id-column", len(shared))


def min_site_size(settings: SplitSettings) -> int:
    return max(3 if settings.evaluate_on == "test" else 4, settings.folds or 0, settings.hide_below)
