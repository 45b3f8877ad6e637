"""`hide-below` on training rows: what fewer people share is left out, and counts are rounded down.

Exact counts would give the rest away: a total less its parts, or a label less its groups.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np

from lipfed_flwr.core.types import Floats, Indices, Marks
from lipfed_flwr.data.names import RARE_NAME, Names, positions, tally, vocabulary
from lipfed_flwr.metrics.people import people_by

Count = TypeVar("Count", int, Indices)


def rounded(count: Count, least: int) -> Count:
    return count - count % max(least, 1)


def with_rest(sizes: Sequence[int] | Indices, rest: int) -> Indices:
    """Estimate a site's groups: the rows that their rounded sizes lack are shared out evenly."""
    each, more = divmod(rest, len(sizes))
    return np.asarray(np.add(sizes, each) + (np.arange(len(sizes)) < more))


@dataclass(frozen=True)
class Fewest:
    """The rule for some rows. Without `people`, each row is a person."""

    least: int
    people: Indices | None = None

    @property
    def hides(self) -> bool:
        return self.least > 1

    def among(self, rows: Indices | Marks) -> Self:
        return type(self)(self.least, None if self.people is None else self.people[rows])

    def people_in(self, cells: Indices, size: int = 0) -> Indices:
        return people_by(cells, self.people, size)

    def are_enough(self, marks: Marks) -> bool:
        if not self.hides or self.people is None:
            return not self.hides or bool(marks.sum() >= self.least)
        people = self.people[marks]  # of many, the first few will do
        return any(len(set(some.tolist())) >= self.least for some in (people[:1000], people))

    def counts(self, cells: Indices, size: int = 0) -> Indices:
        """Return each cell's rows as they may be told: rounded down, or 0 for too few people."""
        rows = np.bincount(cells, minlength=size)
        if not self.hides:
            return rows
        return rounded(rows, self.least) * (self.people_in(cells, size) >= self.least)

    def named(self, names: Names) -> Counter[str]:
        """Count the names that may be told. `RARE_NAME`, uncounted, says that there are others."""
        if not self.hides:
            return tally(names)
        known = vocabulary([tally(names)])
        counts = self.counts(positions(names, known), len(known)).tolist()
        return Counter({n if c else RARE_NAME: c for n, c in zip(known, counts, strict=True)})

    def highest_shared(self, values: Floats) -> float:
        """Return the highest value that enough people reach. There must be enough in all."""
        if self.people is not None:
            order = np.argsort(-values)
            values = values[order[np.unique(self.people[order], return_index=True)[1]]]
        place = -max(self.least, 1)
        return float(np.partition(values, place)[place])


NO_RULE = Fewest(0)
