"""Counts with their names, and with what a person's repeated rows are worth."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lipfed_flwr.core.types import Floats, Indices, Marks
from lipfed_flwr.metrics.counts import SubgroupCounts
from lipfed_flwr.metrics.hiding import shown
from lipfed_flwr.metrics.intervals import ratio, worst_interval
from lipfed_flwr.metrics.layout import Layout
from lipfed_flwr.metrics.tally import Tally


@dataclass(frozen=True)
class Rate:
    """Arrays of correct rows among rows.

    `weight` is the rows times their design effect, so the rate's variance is p (1 - p) weight / n^2.
    It can be added up like the other two.
    """

    correct: NDArray[Any]
    count: NDArray[Any]
    weight: NDArray[Any]

    @property
    def value(self) -> Floats:
        return ratio(self.correct, self.count)

    @property
    def size(self) -> Floats:
        """The effective sample size: how many independent rows would say as much."""
        return np.nan_to_num(ratio(self.count**2.0, self.weight))

    def __getitem__(self, index: Any) -> "Rate":
        return Rate(self.correct[index], self.count[index], self.weight[index])

    def sum(self, axis: Any = None) -> "Rate":
        return Rate(self.correct.sum(axis), self.count.sum(axis), self.weight.sum(axis))

    def transposed(self) -> "Rate":
        return Rate(self.correct.T, self.count.T, self.weight.T)

    def __sub__(self, part: "Rate") -> "Rate":
        return Rate(self.correct - part.correct, self.count - part.count, self.weight - part.weight)


@dataclass(frozen=True)
class Evidence:
    """What every figure, test and report reads. Arrays are [clients, labels, strata, ...].

    They know the counts only as `hiding.shown` leaves them.
    """

    layout: Layout
    received: Tally
    min_size: int = 1
    hide_below: int = 0
    reference: "Evidence | None" = None
    """What to compare with in place of the other clients, where there is only one."""
    shares_test: bool = False
    """Whether all clients score the same examples, if perhaps with other noise."""

    @cached_property
    def copies(self) -> int:
        """How many times each example was scored."""
        return max(int(self.answered.sum()), 1) if self.shares_test else 1

    @cached_property
    def for_pooling(self) -> "Evidence":
        """The same counts for sums over clients, in which an example's copies are worth one."""
        if self.copies == 1:
            return self
        tally = replace(self.tally, effects=self.effects * self.copies)
        return replace(self, received=tally, shares_test=False)

    @cached_property
    def fewest(self) -> int:
        """The `hide-below` in force. A site may have a higher one than the server."""
        own = self.received.fewest
        fewest = max(self.hide_below, 0 if own is None else int(own.max()))
        return fewest if fewest > 1 else 0

    @cached_property
    def tally(self) -> Tally:
        # A pool of hidden subgroups would take one person's copies for several people.
        tally = replace(self.received, small=None) if self.shares_test else self.received
        return shown(tally, self.layout, self.fewest)

    @cached_property
    def answered(self) -> Marks:
        """The clients that sent counts, even if they had to hide them all."""
        own = self.received.fewest
        return np.asarray(self.received.count.any(axis=1) | (False if own is None else own > 0))

    @cached_property
    def rest(self) -> NDArray[Any]:
        clients, labels, _ = self.layout.shape
        none = np.zeros((clients, labels + 1, 2), int)
        return none if self.tally.rest is None else self.tally.rest

    @cached_property
    def counts(self) -> SubgroupCounts:
        """The source of the paper's five metrics."""
        tally, (count, correct) = self.tally, self.rest.sum(axis=1).T
        rest = count, correct
        return SubgroupCounts(tally.count, tally.correct, self.min_size, rest, self.has_accuracy)

    @cached_property
    def has_accuracy(self) -> Marks:
        """A client that has to hide all labels but one has none: it would be that label's TPR."""
        lone = self.tally.lone
        return np.ones(len(self.tally.count), bool) if lone is None else np.asarray(lone == 0)

    @cached_property
    def hidden(self) -> Marks:
        """The subgroups of under `fewest` people, who may be none."""
        may_hide = self.answered[:, None, None] & (self.fewest > 0)
        return np.asarray((self.cells.count == 0) & may_hide)

    @cached_property
    def labels_that_occur(self) -> Marks:
        """Or that may, being hidden."""
        return np.asarray((self.hidden | (self.cells.count > 0)).any(axis=(0, 2)))

    @cached_property
    def whole(self) -> Marks:
        """[clients, strata] that have the true mix of labels, as none is hidden beside another."""
        partial = self.tally.partial
        return np.ones(self.layout.shape[::2], bool) if partial is None else partial == 0

    @cached_property
    def judged(self) -> Marks:
        return self.counts.judged.reshape(self.layout.shape)

    @cached_property
    def cells(self) -> Rate:
        count, correct = self._by_stratum(self.tally.count), self._by_stratum(self.tally.correct)
        return Rate(correct, count, count * self._by_stratum(self.effects[:, : count[0].size, 0]))

    @cached_property
    def worst_interval(self) -> tuple[float, float]:
        """The 95% interval of the lowest true TPR of any subgroup that is judged."""
        judged = self.cells[self.judged]
        return worst_interval(judged.value, judged.size)

    @cached_property
    def elsewhere(self) -> Rate:
        """For each cell, the same group at all the other clients."""
        if self.reference:
            return self.reference.for_pooling.cells.sum(axis=0)[None]
        return self._at_the_others(self.cells)

    @cached_property
    def by_label(self) -> Rate:
        """[clients, labels], allowing for people who are in several strata."""
        total, rest = self.cells.sum(axis=2), self.rest[:, :-1]
        count = total.count + rest[..., 0]
        return Rate(total.correct + rest[..., 1], count, count * self._label_effects)

    @cached_property
    def labels_elsewhere(self) -> Rate:
        if self.reference:
            return self.reference.for_pooling.by_label.sum(axis=0)[None]
        return self._at_the_others(self.by_label)

    def _at_the_others(self, rates: Rate) -> Rate:
        others = rates.sum(axis=0) - rates
        return replace(others, weight=others.weight * max(self.copies - 1, 1))

    @cached_property
    def cells_within_labels(self) -> Rate:
        """The cells, for combining a client's strata: their weights add up to the label's."""
        total = self.cells.sum(axis=2)
        extra = np.fmax(1, ratio(total.count * self._label_effects, total.weight))
        return Rate(self.cells.correct, self.cells.count, self.cells.weight * extra[..., None])

    @cached_property
    def client_effects(self) -> Floats:
        """The design effect of each client's accuracy."""
        return self.effects[:, -1, 0]

    @cached_property
    def largest_effects(self) -> Floats:
        """Each client's design effect if a person's rows were copies, sum(m^2) / n, in any label.

        Figures whose own design effect does not follow from the sums take this.
        """
        return np.asarray(self.effects[:, self.tally.count.shape[1] :, 1].max(axis=1))

    @cached_property
    def halves(self) -> Indices | None:
        """[clients, labels, strata, 2, bins]"""
        return None if self.tally.bins is None else self._by_stratum(self.tally.bins)

    @cached_property
    def bins(self) -> tuple[Indices, Indices] | None:
        """For each group, its own rows by score, and those that should score lower."""
        if self.halves is None:
            return None
        own = self.halves.sum(axis=3)
        if self.tally.rival_bins is None:
            return own, own[:, ::-1]
        return own, self._by_stratum(self.tally.rival_bins)

    @cached_property
    def whole_bins(self) -> Indices | None:
        """Each group's rows by score, but none where the mix of labels is not `whole`."""
        return None if self.bins is None else self.bins[0] * self.whole[:, None, :, None]

    def _by_stratum(self, array: NDArray[Any]) -> NDArray[Any]:
        return array.reshape(*self.layout.shape, *array.shape[2:])

    @cached_property
    def effects(self) -> Floats:
        """As `Tally.design_effects`, and 1 where people are not known."""
        if self.tally.effects is not None:
            return np.fmax(1, self.tally.effects)
        clients, labels, strata = self.layout.shape
        ones = np.ones((clients, labels * (strata + 1) + 1, 2))
        return ones if self.tally.repeats is None else self.tally.design_effects()

    @cached_property
    def _label_effects(self) -> Floats:
        return self.effects[:, self.tally.count.shape[1] : -1, 0]
