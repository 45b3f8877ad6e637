"""The names behind the axes of the counts, and the scale of the scores."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit


@dataclass(frozen=True)
class Scale:
    """The scale of a model's scores. They are counted from 0 to 1, and shown on their own scale."""

    name: str = "probability"
    low: float = 0
    high: float = 1
    """Bounds on points, on which all sites have agreed."""

    @property
    def gives_probabilities(self) -> bool:
        return self.name != "points"

    def to_unit(self, scores: Any) -> Any:
        if self.name == "logit":
            return expit(scores)
        return (scores - self.low) / (100 if self.name == "percent" else self.high - self.low)

    def from_unit(self, score: float) -> float:
        if self.name == "logit":
            return float(logit(min(max(score, 1e-15), 1 - 1e-15)))
        return self.low + score * (100 if self.name == "percent" else self.high - self.low)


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
