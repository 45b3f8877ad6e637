"""Intersectional groups: a label combined with the values of some attributes (Example 1)."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lipfed_flwr.config.fields import split_list
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.names import MISSING_NAME, RARE_NAME, Names, positions, vocabulary

MAX_GROUPS, MAX_SUBGROUPS = 2000, 100_000


@dataclass(frozen=True)
class Attribute:
    """One entry of `group-by`: `sex`, or `age:40:60` for a number cut into bands."""

    name: str
    cuts: tuple[float, ...] = ()

    @property
    def bands(self) -> list[str]:
        cuts = [f"{cut:.15g}" for cut in self.cuts]
        between = [f"{low} to under {high}" for low, high in pairwise(cuts)]
        return [f"under {cuts[0]}", *between, f"{cuts[-1]} or more"]

    def band_of(self, values: NDArray[np.float64]) -> Indices:
        return np.searchsorted(self.cuts, values, side="right")


def values_of(
    attributes: Sequence[Attribute], tallies: Sequence[Mapping[str, Any]]
) -> dict[str, list[str]]:
    """Return each attribute's values, given those that each site has. Every band is among them."""
    found = {}
    for attribute in attributes:
        values = vocabulary(Counter(tally[attribute.name]) for tally in tallies)
        bands = attribute.bands if attribute.cuts else []
        if RARE_NAME in values:  # it goes last, unless the named values will have to do
            values.remove(RARE_NAME)
            are_two = len(values) == 2 and all(len(t[attribute.name]) <= 2 for t in tallies)
            values += [] if (MISSING_NAME in values if bands else are_two) else [RARE_NAME]
        found[attribute.name] = bands + [value for value in values if value not in bands]
    return found


def parse_group_by(text: str | None) -> list[Attribute]:
    attributes: list[Attribute] = []
    for entry in split_list(text):
        name, cuts = entry, set()
        while ":" in name:
            rest, _, last = name.rpartition(":")
            try:
                cuts.add(float(last))
            except ValueError:
                break
            name = rest.strip()
        if not all(map(math.isfinite, cuts)) or name.casefold() in (
            a.name.casefold() for a in attributes
        ):
            raise InputError(
                f"Bad value for group-by: '{entry}'. Name each column once, as in sex,age:40:60."
            )
        attributes.append(Attribute(name, tuple(sorted(cuts))))
    return attributes


def group_names(labels: Sequence[str], attributes: dict[str, list[str]]) -> list[str]:
    """Return every combination, label first, as in "yes, sex=F"."""
    total = len(labels) * math.prod(map(len, attributes.values()))
    if total > MAX_GROUPS:
        raise InputError(
            f"group-by makes {total:,} groups, and the limit is {MAX_GROUPS:,}. Group by fewer "
            "columns, or cut a number into bands, as in age:40:60."
        )
    named = [[f"{name}={value}" for value in values] for name, values in attributes.items()]
    return [", ".join(parts) for parts in product(labels, *named)]


def check_subgroups(sites: int, groups: int) -> None:
    if sites * groups > MAX_SUBGROUPS:
        raise InputError(
            f"{sites:,} sites times {groups:,} groups make {sites * groups:,} subgroups, and the limit "
            f"is {MAX_SUBGROUPS:,}. Check client-column, label and group-by, or merge sites or groups."
        )


def group_indices(labels: Indices, attributes: Sequence[tuple[Indices, int]]) -> Indices:
    """Return each example's place in `group_names`, from (value indices, number of values)."""
    groups = labels
    for indices, size in attributes:
        groups = groups * size + indices
    return groups


def known_groups(task: Task, label_names: Names, columns: dict[str, Names]) -> Indices:
    """Return each example's group from its names, or -1 if the task lacks it."""
    labels = positions(label_names, task.labels)
    attributes = [
        (positions(columns[column], values), len(values))
        for column, values in task.attributes.items()
    ]
    is_known = np.min([labels, *(places for places, _ in attributes)], axis=0) >= 0
    return np.where(is_known, group_indices(labels, attributes), -1)
