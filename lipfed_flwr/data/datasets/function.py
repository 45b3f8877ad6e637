"""`dataset = package.module:function`: PyTorch data sets, one per site or one to be dealt out."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from hashlib import blake2b
from typing import Any

import numpy as np

from lipfed_flwr.config.importing import import_object
from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.config.split import refuse_dealing, ways_to_split
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.problems import Problem, Problems, confirmed
from lipfed_flwr.core.schema import MAX_CLASSES
from lipfed_flwr.core.task import Input, Task
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.agreement import sites_to_hold_out, unseen_labels, with_sites_held_out
from lipfed_flwr.data.datasets.items import Items, read_items, same_draws
from lipfed_flwr.data.examples import Examples, Split
from lipfed_flwr.data.grouping import group_names, parse_group_by, values_of
from lipfed_flwr.data.images.examples import ImageExamples, Shift
from lipfed_flwr.data.names import Names, key_of, natural_order, tally, tidy, vocabulary
from lipfed_flwr.data.partition import check_sites
from lipfed_flwr.data.sites import SitesOfRecords
from lipfed_flwr.data.splitting import SIDE_NAMES, Hashes, Records, Side, dealt_out

Parts = dict[Side, Any]
"""One site's data sets."""
_NO_SITE = ""
_FORMS = (
    'Return a list of items or another data set, or {"train": ..., "test": ...}. For several sites, '
    "return a list of either, or a dict by the sites' names."
)
_FOR_IMAGES = {"noise-clip": False, "blur-std": "auto", "contrast": "auto", "resolution": "auto"}


class FunctionData(SitesOfRecords):
    """Every process calls the function for itself. The task's checksum shows that they agree."""

    _noun = "items"

    def __init__(self, settings: DataSettings, console: Console) -> None:
        console.say(f"Data: {settings.dataset}")
        with same_draws():
            given = _sites(_call(settings.dataset))
            check_sites(len(given))
            self._is_dealt = _NO_SITE in given
            if not self._is_dealt:
                refuse_dealing(settings)
            self._has_own_split = any(Side.TEST in parts for parts in given.values())
            if self._has_own_split and (ways := ways_to_split(settings)):
                raise InputError(f"{settings.dataset} gives its own test set. Leave out {ways[0]}.")
            self._items, sites = _read_sites(given, settings, console)
        used = [name for name, unset in _FOR_IMAGES.items() if settings.as_table()[name] != unset]
        if used and self._items.features.ndim == 2:
            raise InputError(
                f"{used[0]} goes with images, and the items are vectors. Leave it out."
            )
        if self._is_dealt:
            sites = dealt_out(sites[0], settings)
        super().__init__(settings, console, Problems(), (site.name for site in sites))
        self._sites = {site.name: site for site in sites}

        checksum = blake2b(self._items.hashes.tobytes(), digest_size=8)
        for names in (self._items.labels, *self._items.attributes.values()):
            checksum.update("\n".join(names).encode())
        for part in (part for name in self._names for part in self._split(name)):
            checksum.update(np.append(part.rows, -1).tobytes())
        self._checksum = checksum.hexdigest()

    def task(self) -> Task:
        """No site sends a survey, so any name may be told, and sites may have quite other labels."""
        items, settings = self._items, self._settings
        held_out = sites_to_hold_out(settings, self._names)
        by = parse_group_by(settings.group_by)
        named = [
            site if settings.folds or name in held_out else self._split(name)[0]
            for name, site in self._sites.items()
        ]
        labels = vocabulary(tally(site.labels) for site in named if site.name not in held_out)
        if not 2 <= len(labels) <= MAX_CLASSES:
            raise InputError(
                f"The training items have the labels {listing(labels)}, and there must be from 2 "
                f"to {MAX_CLASSES:,}. Check that each item is (features, label)."
            )
        unseen = unseen_labels({site.name: set(site.labels) for site in named}, labels)
        self._console.warn(*confirmed(unseen, settings.accepted))
        attributes = values_of(by, [{a.name: site.attributes[a] for a in by} for site in named])
        scored = [
            site.rows if name in held_out else self._split(name)[1].rows
            for name, site in self._sites.items()
        ]
        are_equal = len({np.sort(items.hashes[rows]).tobytes() for rows in scored}) == 1
        sites_scoring = np.bincount(np.concatenate(scored)).max(initial=0)
        task = Task(
            clients=self._names,
            labels=labels,
            groups=group_names(labels, attributes),
            attributes=attributes,
            input_shape=items.features.shape[1:],
            inputs=items.inputs,
            has_split_folders=self._has_own_split,
            is_dealt=self._is_dealt,
            shares_test=bool(sites_scoring and (are_equal or sites_scoring == len(scored))),
            checksum=self._checksum,
        )
        task = with_sites_held_out(task, settings)
        self.check(task)
        if items.are_random:
            self._console.warn(Problem("random-transform"))
        return task

    def resumed_task(self, stored: Task) -> Task:
        task = stored.model_copy(update={"checksum": self._checksum})
        return super().resumed_task(task) if task == stored else task

    @cached_property
    def _checksum_of_test_split(self) -> str:
        """With `patience`, a run that is scored on test rows also opens its validation split."""
        other = FunctionData(self._settings.changed(evaluate_on="test"), Console.for_user(True))
        return other._checksum if np.array_equal(other._items.hashes, self._items.hashes) else ""

    def _follow(self, task: Task) -> None:
        if task.checksum != self._checksum and task.checksum != self._checksum_of_test_split:
            raise InputError(
                f"{self._settings.dataset} gave other data when it was called again. It must always "
                "give the same: seed any generator of its own, and sort lists of files."
            )

    def _identity(self, site: Records) -> Hashes:
        return self._items.hashes[site.rows]

    def _examples(
        self, task: Task, client: int, split: Split, site: Records, labels: Indices, groups: Indices
    ) -> Examples:
        features = self._items.features
        shift = Shift.of(self._settings, task.place_of(client), split)
        return ImageExamples(labels, groups, features, site.rows, shift, people=site.people)


def _read_sites(
    given: dict[str, Parts], settings: DataSettings, console: Console
) -> tuple[Items, list[Records]]:
    """A data set that several sites have is read once. When all rows train, it is none of theirs."""
    uses = Counter(id(dataset) for parts in given.values() for dataset in parts.values())
    datasets, rows_of, end = {}, {}, 0
    for name, parts in given.items():
        for side, dataset in list(parts.items()):
            if side != Side.TRAIN and uses[id(dataset)] > 1 and not settings.test_fraction:
                del parts[side]
            elif id(dataset) not in rows_of:
                title = f"the {side.name.lower()} set" if len(parts) > 1 else "the data set"
                datasets[title + (f" of site {name}" if name else "")] = dataset
                rows_of[id(dataset)] = range(end, end + len(dataset))
                end += len(dataset)
    items = read_items(datasets, settings, console)
    attributes = {a: items.attributes[a.name] for a in parse_group_by(settings.group_by)}
    # Equal vectors may well be different cases, so only images count as copies.
    copies = items.hashes if items.features.ndim > 2 else None
    whole = Records(
        "",
        np.arange(end),
        items.labels,
        attributes,
        items.place,
        items.hashes.take,
        items.ids,
        copies,
    )
    sites = []
    for name, parts in given.items():
        site = whole.take(np.concatenate([rows_of[id(dataset)] for dataset in parts.values()]))
        sides = np.repeat(list(parts), [*map(len, parts.values())]) if len(parts) > 1 else None
        sites.append(replace(site, name=name, sides=sides))
    return items, sites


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
        datasets = {
            f"site {name}" if name else function: own[Side.TEST if Side.TEST in own else Side.TRAIN]
            for name, own in given.items()
        }
        items = read_items(datasets, settings, console, labelled, ignored)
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
    return items, np.repeat(np.array([*given], object), [*map(len, datasets.values())])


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
