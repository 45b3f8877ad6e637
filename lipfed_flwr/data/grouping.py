"""Intersectional groups: a label combined with the values of some attributes (Example 1)."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, product
from typing import Any

import numpy as np

from lipfed_flwr.config.fields import split_list
from lipfed_flwr.config.sections import TableSettings
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.types import Floats, Indices
from lipfed_flwr.data.names import MISSING_NAME, RARE_NAME, Names, key_of, vocabulary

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

    def bands_of(self, values: Floats) -> Names:
        places = np.where(np.isnan(values), -1, np.searchsorted(self.cuts, values, side="right"))
        return np.array([*self.bands, MISSING_NAME], dtype=object)[places]


@dataclass(frozen=True)
class Roles:
    """What each column is for."""

    label: str
    threshold: float | None = None
    attributes: list[Attribute] = field(default_factory=list)
    categorical: set[str] = field(default_factory=set)
    not_features: set[str] = field(default_factory=set)
    """Both sets hold `key_of` the names."""
    value_names: dict[str, dict[str, str]] = field(default_factory=dict)
    """Words for the codes of an attribute."""

    @classmethod
    def of(cls, settings: TableSettings) -> "Roles":
        unused = [settings.label, settings.client_column, *split_list(settings.drop_columns)]
        return cls(
            settings.label or "label",
            settings.label_threshold,
            parse_group_by(settings.group_by),
            {key_of(name) for name in split_list(settings.categorical)},
            {key_of(name or "") for name in (*unused, *settings.split_columns.values())},
        )

    @property
    def threshold_labels(self) -> list[str]:
        return [f"{self.label} {sign} {self.threshold:.15g}" for sign in ("<=", ">")]

    def cut_labels(self, values: Floats) -> Names:
        """Return the side of the threshold on which each number lies, or "" for a missing one."""
        places = np.where(np.isnan(values), 2, values > float(self.threshold or 0))
        return np.array([*self.threshold_labels, ""], dtype=object)[places]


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
        is_repeated = name.casefold() in (attribute.name.casefold() for attribute in attributes)
        if is_repeated or not all(map(math.isfinite, cuts)):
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
