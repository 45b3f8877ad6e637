"""`dataset = package.module:function`: PyTorch data sets, one per site or one to be dealt out."""

from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from hashlib import blake2b
from typing import Any

import numpy as np
import pandas as pd

from lipfed_flwr.config.importing import import_object
from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.config.split import refuse_dealing, ways_to_split
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.problems import Problem, Problems, confirmed
from lipfed_flwr.core.schema import MAX_CLASSES
from lipfed_flwr.core.task import Input, Task
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.datasets.items import Items, read_items, same_draws
from lipfed_flwr.data.examples import Examples, FederatedData, Split
from lipfed_flwr.data.grouping import group_names, known_groups, parse_group_by, values_of
from lipfed_flwr.data.holding_out import (
    on_both_sides,
    sites_to_hold_out,
    unseen_labels,
    with_sites_held_out,
)
from lipfed_flwr.data.images.examples import ImageExamples, Images
from lipfed_flwr.data.images.shifts import Shift
from lipfed_flwr.data.names import (
    Names,
    key_of,
    natural_order,
    numbered,
    positions,
    tidy,
    vocabulary,
)
from lipfed_flwr.data.partition import check_sites
from lipfed_flwr.data.splitting import (
    SIDE_NAMES,
    Side,
    SiteRows,
    deal_out,
    note_people_on_both_sides,
    number_people,
    split_site,
)
from lipfed_flwr.data.survey import Survey

Parts = dict[Side, Any]
"""One site's data sets."""
_NO_SITE = ""
_FORMS = (
    'Return a list of items or another data set, or {"train": ..., "test": ...}. For several sites, '
    "return a list of either, or a dict by the sites' names."
)
_FOR_IMAGES = {"noise-clip": False, "blur-std": "auto", "contrast": "auto", "resolution": "auto"}


class FunctionData(FederatedData):
    """Every process calls the function for itself. The task's checksum shows that they agree."""

    def __init__(self, settings: DataSettings, console: Console) -> None:
        self._settings, self._console, self._problems = settings, console, Problems()
        console.say(f"Data: {settings.dataset}")
        with same_draws():
            sites = _sites(_call(settings.dataset))
            self._check_settings(sites)
            if not settings.test_fraction:
                sites = _without_shared_parts(sites)
            rows_of = self._read(sites)
        if self._items.features.ndim == 2:
            _refuse_image_settings(settings)

        self._splits: dict[str, list[Indices]] = {}
        self._rows: dict[str, Indices] = {}
        for name, parts in sites.items():
            rows = np.concatenate([rows_of[id(dataset)] for dataset in parts.values()])
            sides = np.repeat(list(parts), [len(dataset) for dataset in parts.values()])
            shares = {name: np.arange(len(rows))}
            if self._is_dealt:
                shares = deal_out(self._to_split(name, rows, sides, len(parts) > 1), settings)
            for client, own in shares.items():
                site = self._to_split(client, rows[own], sides[own], len(parts) > 1)
                split = split_site(site, settings, self._problems)
                self._splits[client] = [rows[own][part] for part in split]
                self._rows[client] = rows[own]

        checksum = blake2b(self._items.hashes.tobytes(), digest_size=8)
        for names in (self._items.labels, *self._items.attributes.values()):
            checksum.update("\n".join(names).encode())
        for part in (part for parts in self._splits.values() for part in parts):
            checksum.update(np.append(part, -1).tobytes())
        self._checksum = checksum.hexdigest()

    def _check_settings(self, sites: dict[str, Parts]) -> None:
        check_sites(len(sites))
        self._is_dealt = _NO_SITE in sites
        if not self._is_dealt:
            refuse_dealing(self._settings)
        self._has_own_split = any(Side.TEST in parts for parts in sites.values())
        if self._has_own_split and (ways := ways_to_split(self._settings)):
            raise InputError(
                f"{self._settings.dataset} gives its own test set. Leave out {ways[0]}."
            )

    def _read(self, sites: dict[str, Parts]) -> dict[int, Indices]:
        """Return each data set's rows, by its `id`. One that several sites have is read once."""
        datasets, self._titles = {}, []
        for site, parts in sites.items():
            for side, dataset in parts.items():
                title = f"the {side.name.lower()} set" if len(parts) > 1 else "the data set"
                title += f" of site {site}" if site else ""
                if not len(dataset):
                    raise InputError(f"There is no item in {title}. Add some, or leave it out.")
                if id(dataset) not in datasets:
                    datasets[id(dataset)] = dataset
                    self._titles.append(title)
        self._starts = np.cumsum([0, *map(len, datasets.values())])
        self._items = read_items(
            list(datasets.values()), self._settings, self._place, self._console
        )
        return {key: np.arange(*self._starts[at : at + 2]) for at, key in enumerate(datasets)}

    def _place(self, row: int) -> str:
        at = np.searchsorted(self._starts, row, side="right") - 1
        return f"item {row - self._starts[at]} of {self._titles[at]}"

    def _to_split(self, name: str, rows: Indices, sides: Indices, is_marked: bool) -> SiteRows:
        """Equal vectors may well be different cases, so only images count as copies."""
        hashes = self._items.hashes[rows]
        return SiteRows(
            name,
            numbered(self._items.labels[rows]),
            place=lambda at: self._place(rows[at]),
            contents=lambda at: hashes[at],
            ids=None if self._items.ids is None else self._items.ids[rows],
            copies=pd.factorize(hashes)[0] if self._items.features.ndim > 2 else None,
            sides=sides if is_marked else None,
        )

    def task(self) -> Task:
        items, settings = self._items, self._settings
        held_out = sites_to_hold_out(settings, list(self._splits))
        sides = {name: self._sides(name, held_out) for name in self._splits}
        train, held = (np.concatenate(rows) for rows in zip(*sides.values(), strict=True))
        named = np.concatenate([train, held]) if settings.folds else train
        labels = vocabulary([Counter(items.labels[named])])
        if not 2 <= len(labels) <= MAX_CLASSES:
            raise InputError(
                f"The training items have the labels {listing(labels)}, and there must be from 2 "
                f"to {MAX_CLASSES:,}. Check that each item is (features, label)."
            )
        theirs = {name: set(items.labels[self._rows[name]]) for name in held_out}
        self._console.warn(*confirmed(unseen_labels(theirs, labels), settings.accepted))
        named = np.concatenate([named, *(self._rows[name] for name in held_out)])
        columns = {name: names[named] for name, names in items.attributes.items()}
        attributes = values_of(parse_group_by(self._settings.group_by), [columns])
        scored = {np.sort(items.hashes[rows]).tobytes() for _, rows in sides.values()}
        is_shared = len(scored) == 1 or np.bincount(held).max() == len(sides)
        task = Task(
            clients=list(self._splits),
            labels=labels,
            groups=group_names(labels, attributes),
            attributes=attributes,
            input_shape=items.features.shape[1:],
            inputs=items.inputs,
            has_split_folders=self._has_own_split,
            is_dealt=self._is_dealt,
            shares_test=bool(is_shared and len(held)),
            checksum=self._checksum,
        )
        self._check_scored(task := with_sites_held_out(task, settings), sides)
        return task

    def _sides(self, name: str, held_out: list[str]) -> list[Indices]:
        return [self._rows[name][:0], self._rows[name]] if name in held_out else self._splits[name]

    def resumed_task(self, stored: Task) -> Task:
        """A model that began on floats goes on with them."""
        return self.task().model_copy(update={} if stored.inputs else {"inputs": []})

    def _groups(self, task: Task, rows: Indices) -> Indices:
        columns = {name: names[rows] for name, names in self._items.attributes.items()}
        return known_groups(task, self._items.labels[rows], columns)

    def _check_scored(self, task: Task, sides: dict[str, list[Indices]]) -> None:
        train, held = (np.unique(np.concatenate(r)) for r in zip(*sides.values(), strict=True))
        items = self._items
        for name, (_, rows) in sides.items():
            if len(rows) and (self._groups(task, rows) < 0).all():
                raise InputError(
                    f"No training item has a label and group that site {name} is scored on, such as "
                    f"'{items.labels[rows[0]]}' ({self._place(rows[0])}). Label them all alike."
                )
        if len(unknown := held[self._groups(task, held) < 0]):
            place, where = self._place(unknown[0]), "no training item has"
            self._problems.add("unknown-group", place, len(unknown), what="items", where=where)
        seen = held[np.isin(items.hashes[held], items.hashes[train])]
        if task.turns:
            hashes = ([items.hashes[rows] for rows in parts] for parts in sides.values())
            seen = train[np.isin(items.hashes[train], [*on_both_sides(task, hashes)])]
        if len(seen):
            self._problems.add("scored-copy", self._place(seen[0]), len(seen))
        if (ids := items.ids) is not None:
            people = ([ids[rows] for rows in parts] for parts in sides.values())
            note_people_on_both_sides(task, people, self._problems)
        self._problems.tell(self._console.warn)
        if items.are_random:
            self._console.warn(Problem("random-transform"))

    @cached_property
    def _checksum_of_test_split(self) -> str:
        """With `patience`, a run that is scored on test rows also opens its validation split."""
        other = FunctionData(self._settings.changed(evaluate_on="test"), Console.for_user(True))
        return other._checksum if np.array_equal(other._items.hashes, self._items.hashes) else ""

    def surveys(self) -> list[Survey]:
        return [Survey("", task=self.task())]

    def examples(self, task: Task, client: int, split: Split) -> Examples:
        if task.checksum != self._checksum and task.checksum != self._checksum_of_test_split:
            raise InputError(
                f"{self._settings.dataset} gave other data when it was called again. It must always "
                "give the same: seed any generator of its own, and sort lists of files."
            )
        rows = self._sides(task.sites[client], task.held_out)[split != "train"]
        items, rows = self._items, rows[self._groups(task, rows) >= 0]
        labels = positions(items.labels[rows], task.labels)
        images = Images(items.features, rows, labels, self._groups(task, rows), rows)
        people = None if items.ids is None else number_people(items.ids[rows])
        return ImageExamples.of(
            images, Shift.of(self._settings, task.place_of(client), split), people
        )


def new_items(
    function: str,
    task: Task,
    settings: DataSettings,
    console: Console,
    labelled: bool,
    ignored: list[str],
) -> tuple[Items, Names]:
    """Return the items for a trained model, and their sites. Of a split they are the test sets."""
    with same_draws():
        given = _sites(_call(function))
        datasets = [own[Side.TEST if Side.TEST in own else Side.TRAIN] for own in given.values()]
        if not all(sizes := [len(each) for each in datasets]):
            raise InputError(f"{function} gave a data set without items. Leave that out.")
        sites = np.repeat(np.array([*given], object), sizes)

        def place(row: int) -> str:
            site = sites[row]
            return f"item {(sites[:row] == site).sum()} of {f'site {site}' if site else function}"

        items = read_items(datasets, settings, place, console, labelled, ignored)
    found = items.inputs or [Input(None, items.features.shape[1:], "float32")]
    wanted = task.inputs or [Input(None, task.input_shape, "float32")]
    if len(found) != len(wanted) or any(
        own[:2] != usual[:2] or usual.type not in (own.type, "float32")
        for own, usual in zip(found, wanted, strict=True)
    ):
        now, before = (
            listing(f"{key or 'an input'} ({type} of shape {shape})" for key, shape, type in each)
            for each in (found, wanted)
        )
        raise InputError(
            f"{function} gives {now}, and the model was trained on {before}. Prepare them alike."
        )
    return items, sites


def _call(name: str) -> Any:
    function = import_object(name)
    try:
        return function()
    except Exception as error:  # a user's function can raise anything
        raise InputError(
            f"{name}, which is called without arguments, raised {type(error).__name__}: {error}"
        ) from error


def _sites(given: Any) -> dict[str, Parts]:
    """Return what the function gave by site and side."""
    if isinstance(given, tuple) and len(given) == 2:
        raise InputError(f"A pair could be two sites, or training and test data. {_FORMS}")
    if parts := _by_side(given):
        if not isinstance(train := parts.get(Side.TRAIN), list | Mapping) or _is_of_items(train):
            return {_NO_SITE: _checked(parts)}
        return {n: _checked(parts | {Side.TRAIN: own}) for n, own in _by_name(train).items()}
    if not isinstance(given, list | tuple | Mapping) or _is_of_items(given):
        return {_NO_SITE: _checked({Side.TRAIN: given})}
    return {n: _checked(_by_side(own) or {Side.TRAIN: own}) for n, own in _by_name(given).items()}


def _is_of_items(given: Any) -> bool:
    """Tell a list that is a data set from a list of sites."""
    if not (isinstance(given, list) and given):
        return False
    if isinstance(first := given[0], Mapping):
        return not _by_side(first)
    if isinstance(first, tuple | list) and first:  # a site's last is an item, and an item's a label
        return np.isscalar(first[-1]) or first[-1] is None or hasattr(first[-1], "ndim")
    return hasattr(first, "ndim")


def _without_shared_parts(sites: dict[str, Parts]) -> dict[str, Parts]:
    """When all rows train, a test set that sites share is none of theirs."""
    uses = Counter(id(dataset) for parts in sites.values() for dataset in parts.values())
    return {
        name: {s: data for s, data in parts.items() if s == Side.TRAIN or uses[id(data)] == 1}
        for name, parts in sites.items()
    }


def _by_side(given: Any) -> Parts | None:
    if not isinstance(given, Mapping):
        return None
    parts = {SIDE_NAMES.get(key_of(str(key))): dataset for key, dataset in given.items()}
    if not parts.keys() & {Side.TRAIN, Side.TEST}:
        return None
    if None in parts or len(parts) < len(given):
        raise InputError(
            f"The dataset function gave the parts {listing(given)}. Keep only train, test and "
            "perhaps validation."
        )
    return {side: parts[side] for side in Side if side in parts}


def _by_name(given: Any) -> dict[str, Any]:
    pairs = given.items() if isinstance(given, Mapping) else enumerate(given)
    sites = {tidy(str(name)): own for name, own in pairs}
    if not sites or len(set(map(key_of, sites)) - {""}) < len(given):
        raise InputError(f"The dataset function must give sites with different names. {_FORMS}")
    return {name: sites[name] for name in sorted(sites, key=natural_order)}


def _checked(parts: Parts) -> Parts:
    for dataset in parts.values():
        is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if not is_indexed or hasattr(dataset, "ndim") or isinstance(dataset, tuple | Mapping):
            raise InputError(
                f"The dataset function gave a {type(dataset).__name__} in place of a data set. {_FORMS}"
            )
    if parts.keys() != {Side.TRAIN} and not parts.keys() >= {Side.TRAIN, Side.TEST}:
        raise InputError(f"A split of your own needs both train and test. {_FORMS}")
    return parts


def _refuse_image_settings(settings: DataSettings) -> None:
    table = settings.as_table()
    if used := [name for name, unset in _FOR_IMAGES.items() if table[name] != unset]:
        raise InputError(f"{used[0]} goes with images, and the items are vectors. Leave it out.")
