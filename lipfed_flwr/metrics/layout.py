"""The names behind the axes of the counts."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product

import numpy as np
from numpy.typing import NDArray

from lipfed_flwr.metrics.scale import Scale


@dataclass(frozen=True)
class Layout:
    """A stratum is one combination of `group-by` values, and a group is one label in one stratum.

    Groups are numbered label first: group = label * strata + stratum.
    """

    clients: list[str]
    labels: list[str]
    attributes: dict[str, list[str]] = field(default_factory=dict)
    """The values of each `group-by` column."""
    positive: int = 1
    """With two labels, the place of the one that the scores are for."""
    is_positive_clear: bool = True
    """If not, it is only the second in order, and no figure is called a sensitivity."""
    scale: Scale = field(default_factory=Scale)

    @property
    def is_binary(self) -> bool:
        return len(self.labels) == 2

    @cached_property
    def stratum_values(self) -> list[tuple[str, ...]]:
        """Each stratum's value in each column. Without `group-by` there is one stratum."""
        return list(product(*self.attributes.values()))

    @cached_property
    def groups(self) -> list[str]:
        """Names such as "yes, sex=F"."""
        named = [[f"{name}={v}" for v in values] for name, values in self.attributes.items()]
        return [", ".join(parts) for parts in product(self.labels, *named)]

    @property
    def shape(self) -> tuple[int, int, int]:
        """The numbers of clients, labels and strata."""
        return len(self.clients), len(self.labels), math.prod(map(len, self.attributes.values()))

    def categories(self) -> dict[tuple[str, str], NDArray[np.bool_]]:
        """For each `group-by` column and value, mark the strata that have it."""
        places = np.indices([len(values) for values in self.attributes.values()])
        return {
            (column, value): place.ravel() == index
            for place, (column, values) in zip(places, self.attributes.items(), strict=True)
            for index, value in enumerate(values)
        }
