"""A site's records: which of them train and which are scored, and making sites for data that has none."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.util import hash_array

from lipfed_flwr.config.sections import SplitSettings
from lipfed_flwr.config.split import VALIDATION_FRACTION
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.problems import Problems
from lipfed_flwr.core.randomness import derive_seed, stream
from lipfed_flwr.core.types import Floats, Indices, Marks
from lipfed_flwr.data.grouping import Attribute
from lipfed_flwr.data.names import Names, key_of, numbered
from lipfed_flwr.data.partition import hold_out, split_by_mix, training_shares, turns

Hashes = NDArray[np.uint64]


class Side(IntEnum):
    TRAIN, VALIDATION, TEST, UNUSED = range(4)


SIDE_NAMES = {
    **dict.fromkeys(("train", "training"), Side.TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev"), Side.VALIDATION),
    **dict.fromkeys(("test", "testing"), Side.TEST),
}


@dataclass
class Records:
    """One site's usable rows, files or items. Each array has an entry for each."""

    name: str
    rows: Indices
    """The numbers under which their table, or their list of files or items, keeps them."""
    labels: Names
    attributes: dict[Attribute, Names]
    place: Callable[[int], object]
    """Tells where the user finds one of the `rows`."""
    contents: Callable[[Indices], Hashes]
    """Hashes some of the `rows`, each from itself alone."""
    ids: Names | None = None
    """Each record's person, or "" for a person who has no other."""
    copies: NDArray[Any] | None = None
    """Equal for identical images, clips or texts."""
    sides: Indices | None = None
    """The user's own split."""
    is_stray: bool = False
    """Whether it is no site at all, but a table's total or a note."""
    known: dict[str, Any] = field(default_factory=dict)
    """Fields of its `Survey` that were found with the records."""

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, which: Indices | Marks) -> "Records":
        names = ("rows", "labels", "ids", "copies", "sides")
        arrays = {n: vars(self)[n][which] for n in names if vars(self)[n] is not None}
        attributes = {attribute: values[which] for attribute, values in self.attributes.items()}
        return replace(self, attributes=attributes, **arrays)

    def note(self, problems: Problems, code: str, is_hit: Marks, **facts: Any) -> None:
        if len(hit := self.rows[is_hit]):
            problems.add(code, self.place(hit[0]), len(hit), **facts)

    @cached_property
    def people(self) -> Indices | None:
        return number_people(self.ids)

    @cached_property
    def person_hashes(self) -> Hashes:
        assert self.ids is not None
        hashes: Hashes = hash_array(self.ids)
        if (is_unnamed := self.ids == "").any():
            hashes[is_unnamed] = self.contents(self.rows[is_unnamed])
        return hashes


def number_people(ids: Names | None) -> Indices | None:
    """Return `Examples.people`. A row without an ID is a person of its own."""
    if ids is None:
        return None
    people = pd.factorize(ids, sort=True)[0]
    return np.where(ids == "", len(ids) + np.arange(len(ids)), people)


def count_people(ids: Names | None, rows: int) -> int:
    return rows if ids is None else len(set(ids) - {""}) + int((ids == "").sum())


def min_site_size(settings: SplitSettings) -> int:
    return max(3 if settings.evaluate_on == "test" else 4, settings.folds or 0, settings.hide_below)


def choose_sides(site: Records, settings: SplitSettings, problems: Problems) -> Indices:
    """Return each record's `Side`.

    For validation the test rows are set aside unused. Unless the user has marked validation rows, a
    fifth of the rest is scored. A site that `hold-out-sites` names needs no split, so it has none.
    """
    site, scored = _texts_as_people(site, settings), Side[settings.evaluate_on.upper()]
    if site.ids is not None:
        site.note(problems, "no-id", site.ids == "")
    is_held_out = key_of(site.name) in map(key_of, settings.named_to_hold_out)
    if is_held_out or not settings.test_fraction:
        site, sides = replace(site, sides=None), np.full(len(site), Side.TRAIN)
    elif site.sides is None:
        sides = np.where(_drawn(site, Side.TEST, settings), Side.TEST, Side.TRAIN)
    else:
        column = settings.split_column or settings.split_columns.get("test-after", "")
        site.note(problems, "no-side", site.sides == Side.UNUSED, column=column)
        sides = _without_overlap(site, site.sides.copy(), settings, problems)

    # Under privacy, whether another row is marked must not decide where this one goes.
    must_be_marked = settings.is_private and site.sides is not None and not settings.test_after
    if scored == Side.TEST:
        site.note(problems, "validation-unused", sides == Side.VALIDATION)
    elif not (Side.VALIDATION in sides or must_be_marked):
        rest = np.flatnonzero(sides == Side.TRAIN)
        sides[rest[_drawn(site.take(rest), Side.VALIDATION, settings)]] = Side.VALIDATION

    for side in (Side.TRAIN, scored) if settings.is_tested and not is_held_out else ():
        if side not in sides:
            raise _empty_side(site, side, settings)
    _check_people(site, site.take(sides == Side.TRAIN), settings.hide_below)
    return sides


def deal_out(whole: Records, settings: SplitSettings) -> dict[str, Indices]:
    """Return the places of each made-up site's records, which it then splits as a real one does.

    A person, or an image with its copies, goes to one site, by the label of its first row. Where the
    user has marked the sides, the training rows are dealt, and the others follow their label mixes.
    """
    whole = _texts_as_people(whole, settings)
    keys = _units(whole)
    units = np.arange(len(whole)) if keys is None else pd.factorize(keys)[0]
    labels = numbered(whole.labels)[np.unique(units, return_index=True)[1]]
    is_marked = whole.sides is not None and settings.test_fraction
    marked = whole.sides if is_marked else np.zeros_like(units)
    sides = pd.Series(marked).groupby(units).min().to_numpy()

    train, generator = np.flatnonzero(sides == Side.TRAIN), stream(settings.split_by, "partition")
    what = "different examples" if whole.ids is None else "people"
    shares = training_shares(labels[train], settings, min_site_size(settings), what, generator)
    owner = np.zeros_like(labels)  # site 0 gets the rows of any other side, and does not use them
    for client, share in enumerate(shares):
        owner[train[share]] = client
    if len(scored := np.flatnonzero(sides == Side[settings.evaluate_on.upper()])):
        mixes = [labels[train[share]] for share in shares]
        for client, share in enumerate(split_by_mix(labels[scored], mixes, generator)):
            owner[scored[share]] = client
    return {str(client): np.flatnonzero(owner[units] == client) for client in range(len(shares))}


def dealt_out(whole: Records, settings: SplitSettings) -> list[Records]:
    return [replace(whole.take(at), name=name) for name, at in deal_out(whole, settings).items()]


def _texts_as_people(site: Records, settings: SplitSettings) -> Records:
    """A person's side follows from the ID alone, so all sites then agree on a text's side too."""
    if settings.text_column and site.ids is None and site.sides is None:
        return replace(site, ids=np.asarray(site.copies).astype(str).astype(object), copies=None)
    return site


def _units(site: Records) -> Any:
    """Return a key for the records that stay together. People who share an image are as one."""
    if site.ids is None:
        return site.copies
    if site.copies is None or not len(site):
        return site.person_hashes
    from scipy.sparse import coo_array  # slow to import
    from scipy.sparse.csgraph import connected_components

    person, image = (pd.factorize(keys)[0] for keys in (site.person_hashes, site.copies))
    size = len(site)
    links = coo_array((np.ones(size), (person, size + image)), shape=(2 * size, 2 * size))
    linked = connected_components(links, directed=False)[1][person]
    return pd.Series(site.person_hashes).groupby(linked).transform("min").to_numpy(np.uint64)


def _drawn(site: Records, side: Side, settings: SplitSettings) -> Marks:
    """Mark the records that go to the test or the validation side."""
    share = settings.test_fraction if side == Side.TEST else VALIDATION_FRACTION
    if settings.is_private:
        # Under a stratified split one more record would move many others, and the exact test counts
        # would give the training counts away. With a seed, one run would score another's training.
        hashes = site.contents(site.rows) if site.ids is None else site.person_hashes
        return _spread(hashes if side == Side.TEST else hashes // 5) < share

    purpose, folds, units = side.name.lower(), settings.folds, _units(site)
    if site.ids is not None:
        # By the ID alone, so that all sites put a person on the same side without telling each other.
        spread = _spread(hash_array(units ^ np.uint64(derive_seed(settings.split_by, purpose))))
        # A site that is too small to leave to chance draws among its own people, below.
        if folds and len(np.unique(fold := (spread * folds).astype(int) + 1)) == folds:
            return np.asarray(fold == settings.fold)
        if not folds and spread.min(initial=1) < share <= spread.max(initial=0):
            return spread < share
    labels, generator = numbered(site.labels), stream(settings.split_by, purpose, key_of(site.name))
    if not folds:
        return np.bincount(hold_out(labels, share, generator, units)[1], minlength=len(site)) > 0
    turn = turns(labels, generator, units)
    if turn.max() + 1 < folds:
        raise InputError(
            f"Site {site.name} has {turn.max() + 1} people, which is too few for {folds} folds. "
            "Lower folds, or remove the site."
        )
    return np.asarray(turn % folds + 1 == settings.fold)


def _spread(hashes: Hashes) -> Floats:
    """Spread hashes evenly over [0, 1). The multiples of 5, a private run's usual test rows, are first."""
    return np.asarray((hashes % 5 + hashes // 25 % 10**6 / 10**6) / 5)


def _without_overlap(
    site: Records, sides: Indices, settings: SplitSettings, problems: Problems
) -> Indices:
    """Return the user's own split, in which no person and no image is on two sides."""
    people = None if site.ids is None else site.person_hashes
    for keys, code in ((people, "earlier-rows"), (site.copies, "copy-across-split")):
        if keys is None:
            continue
        first_side = pd.Series(sides).groupby(keys).transform("min").to_numpy()
        is_late = (sides > first_side) & (sides != Side.UNUSED)
        if settings.is_private:  # no row may move another
            site.note(problems, "on-both-sides", is_late)
        elif is_late.any() and keys is people and settings.id_column and not settings.test_after:
            split = f"'{settings.split_column}'" if settings.split_column else "the split"
            raise InputError(
                f"{site.place(site.rows[is_late][0])}: this person has rows on two sides of {split}, "
                f"which would flatter the results ({is_late.sum():,} such rows at site {site.name}). "
                "Give each person one side, or leave out "
                f"{'split-column' if settings.split_column else 'your test set'}."
            )
        else:
            site.note(problems, code, is_late)
            sides[is_late] = Side.UNUSED
    return sides


def _empty_side(site: Records, side: Side, settings: SplitSettings) -> InputError:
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


def _check_people(site: Records, train: Records, least: int) -> None:
    if count_people(site.ids, len(site)) < least:
        cause = f"has fewer than the {least} people with a label that it needs (hide-below)."
        raise InputError(f"Site {site.name} {cause}").sent_as(f"it {cause}")
    if count_people(train.ids, len(train)) < (half := least // 2):
        cause = f"would train on fewer than {half} people (half of hide-below). Change the split."
        raise InputError(f"Site {site.name} {cause}").sent_as(f"it {cause}")
