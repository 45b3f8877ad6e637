"""Reading a user's PyTorch data sets into arrays: each item once, with the same draws every time."""

import math
import random
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import blake2b
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.task import Input
from lipfed_flwr.data.grouping import Attribute, parse_group_by
from lipfed_flwr.data.names import MISSING_NAME, Names, tidy
from lipfed_flwr.data.splitting import Hashes

MAX_BYTES, MAX_ITEMS = 2 * 2**30, 5_000_000
_READ_TWICE, _LARGEST = 16, np.finfo(np.float32).max
_LARGEST_WHOLE = 2**24  # from there on, float32 skips whole numbers

Values = dict[str | None, NDArray[Any]]
"""An input by its keys. One that is no dict has the key None."""


@dataclass(frozen=True)
class Items:
    features: NDArray[Any]
    """uint8 for images that came so, and else float32. A dict's values lie flat, side by side."""
    inputs: list[Input]
    labels: Names
    attributes: dict[str, Names]
    """The values of each `group-by` key."""
    ids: Names | None
    hashes: Hashes
    are_random: bool
    """Whether reading an item again gave other features."""
    place: Callable[[int], str]


@contextmanager
def same_draws() -> Iterator[None]:
    """Have the user's code compute the same in every process, and leave the caller's state alone."""
    python, numpy = random.getstate(), np.random.get_state()
    threads, dtype = torch.get_num_threads(), torch.get_default_dtype()
    try:
        with torch.random.fork_rng(devices=[]):
            for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                seed(0)
            torch.set_num_threads(1)
            torch.set_default_dtype(torch.float32)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_num_threads(threads)
        torch.set_default_dtype(dtype)


def named_keys(settings: DataSettings) -> list[str]:
    ids = [settings.id_column] if settings.id_column else []
    return ["label", *(attribute.name for attribute in parse_group_by(settings.group_by)), *ids]


def read_items(
    datasets: dict[str, Any],
    settings: DataSettings,
    console: Console,
    labelled: bool = True,
    ignored: Sequence[str] = (),
) -> Items:
    """Read the data sets, which are given by their titles. The `ignored` keys are no part of an input."""
    titles, starts = list(datasets), [0, *accumulate(map(len, datasets.values()))]
    if empty := [title for title in titles if not len(datasets[title])]:
        raise InputError(f"There is no item in {empty[0]}. Add some, or leave it out.")
    if (count := starts[-1]) > MAX_ITEMS:
        raise InputError(
            f"There are {count:,} items, and the limit is {MAX_ITEMS:,}. Return fewer."
        )
    sources = [(dataset, index) for dataset in datasets.values() for index in range(len(dataset))]

    def place(row: int) -> str:
        at = bisect_right(starts, row) - 1
        return f"item {row - starts[at]} of {titles[at]}"

    grouped = parse_group_by(settings.group_by)
    ids, keys = [settings.id_column] if settings.id_column else [], named_keys(settings)
    set_aside = {*keys, *ignored}
    if "label" in keys[1:]:
        raise InputError("Leave 'label' out of group-by and id-column: every group has a label.")

    def read(row: int) -> tuple[Values, list[str]]:
        dataset, index = sources[row]
        try:
            item = dataset[index]
            if not labelled:
                return _values(_input_of(item, set_aside)), [""] * len(keys)
            values, x = _named_values(item, keys), _input_of(item, set_aside)
            if not (label := _name(values["label"], "label")):
                raise InputError("it has no label. Leave the item out.")
            groups = (_group(values[attribute.name], attribute) for attribute in grouped)
            return _values(x), [label, *groups, *(_name(values[key], key) for key in ids)]
        except Exception as error:  # a user's data set can raise anything
            reason = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            raise InputError(f"Cannot use {place(row)}: {reason}") from error

    like, _ = read(0)
    first, form, kinds = _features(like), _form(like), set[str]()
    if (size := first.nbytes * count) > MAX_BYTES:
        raise InputError(
            f"The {count:,} items take {size / 2**30:.1f} GB, and the limit is "
            f"{MAX_BYTES / 2**30:g} GB. Return fewer or smaller ones, or images as uint8. "
            "dataset = images takes more images than fit in memory."
        )
    features = np.empty((count, *first.shape), first.dtype)
    names, hashes = np.empty((len(keys), count), object), np.empty(count, np.uint64)
    for row in console.progress(range(count), "Reading items"):
        values, names[:, row] = read(row)
        if _form(values) != form:
            raise InputError(
                f"Cannot use {place(row)}: it is {_described(values)}, but {place(0)} is "
                f"{_described(like)}. Convert, resize or pad them all alike."
            )
        kinds.add("".join([array.dtype.kind for array in values.values()]))
        features[row] = x = _features(values)
        hashes[row] = int.from_bytes(blake2b(x.tobytes(), digest_size=8).digest())
    again = [row for row, (_, index) in enumerate(sources) if index < _READ_TWICE]
    are_random = any(not np.array_equal(_features(read(row)[0]), features[row]) for row in again)
    attributes = {attribute.name: names[at] for at, attribute in enumerate(grouped, start=1)}
    inputs, people = _inputs(like, kinds, features, console), names[-1] if ids else None
    return Items(features, inputs, names[0], attributes, people, hashes, are_random, place)


def _inputs(like: Values, kinds: set[str], features: NDArray[Any], console: Console) -> list[Input]:
    """A value is whole if it is so in every item. One array of floats needs no description."""
    inputs, end, flat = [], 0, features.reshape(len(features), -1)
    for (key, array), found in zip(like.items(), map(set, zip(*kinds, strict=True)), strict=True):
        own = flat[:, end : (end := end + array.size)]
        is_whole = found <= set("biu") and not _is_image(array)
        if is_whole and max(own.max(), -own.min()) >= _LARGEST_WHOLE:
            is_whole = False
            console.warn(
                f"The items' {key or 'input'} has whole numbers of {_LARGEST_WHOLE:,} or more, so the "
                "model gets it rounded, as float32. If they are codes, number them from 0."
            )
        whole: Any = "bool" if found == {"b"} else "int64"
        inputs.append(Input(key, array.shape, whole if is_whole else "float32"))
    return [] if inputs == [Input(None, features.shape[1:], "float32")] else inputs


def _named_values(item: Any, keys: list[str]) -> Mapping[str, Any]:
    if isinstance(item, tuple | list) and len(item) == 2 and not keys[1:]:
        return {"label": item[1]}
    if not isinstance(item, Mapping):
        form = "a dict" if keys[1:] else "a pair (features, label), or a dict"
        raise InputError(f"it must be {form} with {listing(keys)} and a key for the features.")
    if not item.keys() > set(keys):
        raise InputError(
            f"it has the keys {listing(item)}, and needs {listing(keys)} and the input's. With Hugging "
            "Face, use rename_column and select_columns."
        )
    return item


def _input_of(item: Any, set_aside: set[str]) -> Any:
    """Return the input of an item, which need not have a label."""
    if isinstance(item, Mapping):
        others = {key: value for key, value in item.items() if key not in set_aside}
        return next(iter(others.values())) if len(others) == 1 else others
    is_pair = isinstance(item, list) and len(item) == 2 and not isinstance(item[0], int | float)
    return item[0] if is_pair or isinstance(item, tuple) else item


def _values(x: Any) -> Values:
    if not (isinstance(x, Mapping) and x):
        return {None: _vector_or_image(x)}
    values: Values = {}
    for key in sorted(x):
        is_picture = isinstance(x[key], Image.Image)
        values[str(key)] = _vector_or_image(x[key]) if is_picture else _numbers(x[key], key)
    return values


def _features(values: Values) -> NDArray[Any]:
    if (only := values.get(None)) is not None:
        return only if _is_image(only) else only.astype(np.float32, copy=False)
    parts = (each / np.float32(255) if _is_image(each) else each for each in values.values())
    return np.concatenate([*parts], axis=None, dtype=np.float32)


def _is_image(array: NDArray[Any]) -> bool:
    return array.ndim == 3 and array.dtype == np.uint8


def _form(values: Values) -> list[object]:
    return [(key, array.shape, _is_image(array)) for key, array in values.items()]


def _described(values: Values) -> str:
    return " and ".join(
        f"{key or array.dtype} of shape {array.shape}" for key, array in values.items()
    )


def _numbers(x: Any, name: str) -> NDArray[Any]:
    array = x.numpy(force=True) if isinstance(x, torch.Tensor) else np.asarray(x)
    if array.dtype.kind not in "biuf" or not array.size:
        raise InputError(f"its {name} must be numbers. Convert it, or leave it out.")
    if array.dtype.kind == "f" and not np.abs(array).max() <= _LARGEST:
        raise InputError("it has a missing or infinite value. Fill that in, or leave the item out.")
    return array


def _vector_or_image(x: Any) -> NDArray[Any]:
    """Return a vector, or an image as (channel, height, width)."""
    if isinstance(x, Image.Image):
        if x.mode not in ("L", "RGB"):
            raise InputError(f"it is an image of mode {x.mode}. Convert it to L or RGB.")
        return np.atleast_3d(np.asarray(x)).transpose(2, 0, 1)
    if not 1 <= (array := _numbers(x, "input")).ndim <= 3:
        raise InputError("its features must be numbers, as a vector or an image.")
    if array.ndim == 2:
        array = array[None]
    if array.ndim == 3 and array.shape[0] > 4 and array.shape[2] in (1, 3, 4):
        raise InputError(f"its shape is {array.shape}. Put the channels first.")
    return array


def _name(given: Any, key: str) -> str:
    """Return a label, group or ID as text, or "" if it is missing."""
    array = given if isinstance(given, torch.Tensor) else np.asarray(given)
    value = array.item() if math.prod(array.shape) == 1 else array
    if value is None or (isinstance(value, float) and np.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, int | str):
        raise InputError(
            f"its {key} is {repr(given)[:60]}. It must be one whole number or one name."
        )
    return tidy(str(value))


def _group(given: Any, attribute: Attribute) -> str:
    if not attribute.cuts:
        return _name(given, attribute.name) or MISSING_NAME
    return str(attribute.bands_of(np.array([np.nan if given is None else float(given)]))[0])
