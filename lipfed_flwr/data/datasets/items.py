"""Reading a user's PyTorch data sets into arrays: each item once, with the same draws every time."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.data.grouping import Attribute, parse_group_by
from lipfed_flwr.data.names import MISSING_NAME, Names, tidy
from lipfed_flwr.data.splitting import Hashes

MAX_BYTES, MAX_ITEMS = 2 * 2**30, 5_000_000
_READ_TWICE = 16


@dataclass(frozen=True)
class Items:
    features: NDArray[Any]
    """uint8 for images that came so, and else float32."""
    labels: Names
    attributes: dict[str, Names]
    """The values of each `group-by` key."""
    ids: Names | None
    hashes: Hashes
    are_random: bool
    """Whether reading an item again gave other features."""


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


def read_items(
    datasets: list[Any], settings: DataSettings, place: Callable[[int], str], console: Console
) -> Items:
    """Read the data sets one after the other. `place` tells where a row of the result came from."""
    if (count := sum(map(len, datasets))) > MAX_ITEMS:
        raise InputError(
            f"There are {count:,} items, and the limit is {MAX_ITEMS:,}. Return fewer."
        )
    sources = [(dataset, index) for dataset in datasets for index in range(len(dataset))]

    grouped = parse_group_by(settings.group_by)
    ids = [settings.id_column] if settings.id_column else []
    keys = ["label", *(attribute.name for attribute in grouped), *ids]
    if "label" in keys[1:]:
        raise InputError("Leave 'label' out of group-by and id-column: every group has a label.")

    def read(row: int) -> tuple[NDArray[Any], list[str]]:
        dataset, index = sources[row]
        try:
            x, values = _parts(dataset[index], keys)
            if not (label := _name(values["label"], "label")):
                raise InputError("it has no label. Leave the item out.")
            groups = (_group(values[attribute.name], attribute) for attribute in grouped)
            return _features(x), [label, *groups, *(_name(values[key], key) for key in ids)]
        except Exception as error:  # a user's data set can raise anything
            reason = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            raise InputError(f"Cannot use {place(row)}: {reason}") from error

    first, _ = read(0)
    if (size := first.nbytes * count) > MAX_BYTES:
        raise InputError(
            f"The {count:,} items take {size / 2**30:.1f} GB, and the limit is "
            f"{MAX_BYTES / 2**30:g} GB. Return fewer or smaller ones, or images as uint8. "
            "dataset = images takes more images than fit in memory."
        )
    features = np.empty((count, *first.shape), first.dtype)
    names, hashes = np.empty((len(keys), count), object), np.empty(count, np.uint64)
    for row in console.progress(range(count), "Reading items"):
        x, names[:, row] = read(row)
        if (x.shape, x.dtype) != (first.shape, first.dtype):
            raise InputError(
                f"Cannot use {place(row)}: it is {x.dtype} of shape {x.shape}, but {place(0)} is "
                f"{first.dtype} of shape {first.shape}. Convert and resize them all alike."
            )
        features[row] = x
        hashes[row] = int.from_bytes(blake2b(x.tobytes(), digest_size=8).digest())
    again = [row for row, (_, index) in enumerate(sources) if index < _READ_TWICE]
    are_random = any(not np.array_equal(read(row)[0], features[row]) for row in again)
    attributes = {attribute.name: names[at] for at, attribute in enumerate(grouped, start=1)}
    return Items(features, names[0], attributes, names[-1] if ids else None, hashes, are_random)


def _parts(item: Any, keys: list[str]) -> tuple[Any, Mapping[str, Any]]:
    """Return an item's features, and its other values by their keys."""
    if isinstance(item, tuple | list) and len(item) == 2 and not keys[1:]:
        return item[0], {"label": item[1]}
    if not isinstance(item, Mapping):
        form = "a dict" if keys[1:] else "a pair (features, label), or a dict"
        raise InputError(f"it must be {form} with {listing(keys)} and a key for the features.")
    if len(others := item.keys() - set(keys)) != 1 or not item.keys() >= set(keys):
        raise InputError(
            f"it has the keys {listing(item)}, and needs {listing(keys)} and one other. With Hugging "
            "Face, use rename_column and select_columns."
        )
    return item[others.pop()], item


def _features(x: Any) -> NDArray[Any]:
    """Return a vector, or an image as (channel, height, width)."""
    if isinstance(x, Image.Image):
        if x.mode not in ("L", "RGB"):
            raise InputError(f"it is an image of mode {x.mode}. Convert it to L or RGB.")
        return np.atleast_3d(np.asarray(x)).transpose(2, 0, 1)
    array = _array(x)
    if array.dtype.kind not in "biuf" or not 1 <= array.ndim <= 3 or not array.size:
        raise InputError("its features must be numbers, as a vector or an image.")
    if array.ndim == 2:
        array = array[None]
    if array.ndim == 3 and array.shape[0] > 4 and array.shape[2] in (1, 3, 4):
        raise InputError(f"its shape is {array.shape}. Put the channels first.")
    if array.ndim == 3 and array.dtype == np.uint8:
        return array
    if not (np.abs(array) <= np.finfo(np.float32).max).all():
        raise InputError("it has a missing or infinite value. Fill that in, or leave the item out.")
    return array.astype(np.float32)


def _name(given: Any, key: str) -> str:
    """Return a label, group or ID as text, or "" if it is missing."""
    value = array.item() if (array := _array(given)).size == 1 else array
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
    value = np.array([np.nan if given is None else float(given)])
    return MISSING_NAME if np.isnan(value[0]) else attribute.bands[attribute.band_of(value)[0]]


def _array(value: Any) -> NDArray[Any]:
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
