"""Counts with their names, and with what a person's repeated rows are worth."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from lipfed_flwr.metrics.counts import SubgroupCounts
from lipfed_flwr.metrics.intervals import UPPER_QUANTILE, Z, ratio
from lipfed_flwr.metrics.layout import Layout
from lipfed_flwr.metrics.tally import Floats, Integers, Tally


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

    A subgroup of fewer than `hide_below` people is taken out here, and so out of every total too.
    """

    layout: Layout
    tally: Tally
    min_size: int = 1
    hide_below: int = 0
    reference: "Evidence | None" = None
    """What to compare with in place of the other clients, where there is only one."""

    @cached_property
    def counts(self) -> SubgroupCounts:
        """The source of the paper's five metrics."""
        hidden = self.hidden.reshape(self.tally.count.shape)
        return SubgroupCounts(self.tally.count, self.tally.correct, self.min_size, hidden)

    @cached_property
    def hidden(self) -> NDArray[np.bool_]:
        people = self.tally.count
        if self.tally.repeats is not None:
            people = self.tally.repeats[:, : people.shape[1], 0]
        return ((people > 0) & (people < self.hide_below)).reshape(self.layout.shape)

    @cached_property
    def whole(self) -> NDArray[np.bool_]:
        """[clients, strata] with no hidden subgroup. Only these have the true mix of labels."""
        return np.asarray(~self.hidden.any(axis=1))

    @cached_property
    def judged(self) -> NDArray[np.bool_]:
        return self.counts.judged.reshape(self.layout.shape)

    @cached_property
    def cells(self) -> Rate:
        count, correct = self._shown(self.tally.count), self._shown(self.tally.correct)
        return Rate(correct, count, count * self._design_effects[0].reshape(count.shape))

    @cached_property
    def elsewhere(self) -> Rate:
        """For each cell, the same group at all the other clients."""
        if self.reference:
            return self.reference.cells.sum(axis=0)[None]
        return self.cells.sum(axis=0) - self.cells

    @cached_property
    def by_label(self) -> Rate:
        """[clients, labels], allowing for people who are in several strata."""
        total = self.cells.sum(axis=2)
        return Rate(total.correct, total.count, total.count * self._design_effects[1])

    @cached_property
    def labels_elsewhere(self) -> Rate:
        if self.reference:
            return self.reference.by_label.sum(axis=0)[None]
        return self.by_label.sum(axis=0) - self.by_label

    @cached_property
    def cells_within_labels(self) -> Rate:
        """The cells, for combining a client's strata: their weights add up to the label's."""
        extra = np.fmax(1, ratio(self.by_label.weight, self.cells.weight.sum(axis=2)))
        return Rate(self.cells.correct, self.cells.count, self.cells.weight * extra[..., None])

    @cached_property
    def client_effects(self) -> Floats:
        """The design effect of each client's accuracy."""
        return self._design_effects[2][:, 0]

    @cached_property
    def largest_effects(self) -> Floats:
        """Each client's design effect if a person's rows were copies, sum(m^2) / n, in any label.

        Figures whose own design effect does not follow from the sums take this.
        """
        if self.tally.repeats is None:
            return np.ones(len(self.layout.clients))
        groups = self.tally.count.shape[1]
        effects = ratio(self.tally.repeats[..., 1], self._at_each_level(self.tally.count))
        return np.asarray(np.nan_to_num(effects[:, groups:], nan=1).max(axis=1))

    @cached_property
    def halves(self) -> Integers | None:
        """[clients, labels, strata, 2, bins]"""
        return None if self.tally.bins is None else self._shown(self.tally.bins)

    @cached_property
    def bins(self) -> tuple[Integers, Integers] | None:
        """For each group, its own rows by score, and those that should score lower."""
        if self.halves is None:
            return None
        own = self.halves.sum(axis=3)
        if self.tally.rival_bins is None:
            return own, own[:, ::-1]
        is_whole = np.expand_dims(self.whole, (1, 3))
        return own * is_whole, self._shown(self.tally.rival_bins) * is_whole

    def _shown(self, array: Integers) -> Integers:
        array = array.reshape(*self.layout.shape, *array.shape[2:]).copy()
        array[self.hidden] = 0
        return array

    def _at_each_level(self, cells: Integers) -> Integers:
        by_label = cells.reshape(self.layout.shape).sum(axis=2)
        return np.concatenate([cells, by_label, cells.sum(axis=1, keepdims=True)], axis=1)

    @cached_property
    def _design_effects(self) -> list[Floats]:
        """Return them for the groups, the labels and the whole clients.

            d = sum((c - p m)^2) / (n p (1 - p)) * J / (J - 1) * (t / z)^2

        The sum is over the J people, and Student's t allows for d being estimated from them. d is
        kept between 1 and sum(m^2) / n, which also stands in where p is 0 or 1.
        """
        n = self._at_each_level(self.tally.count)
        effects: Floats = np.ones(n.shape)
        if self.tally.repeats is not None:
            people, mm, mc, cc = np.moveaxis(self.tally.repeats, -1, 0)
            p = ratio(self._at_each_level(self.tally.correct), n)
            seen = ratio((cc - 2 * p * mc + p**2 * mm) * people, n * p * (1 - p) * (people - 1))
            seen *= (stdtrit(np.maximum(people - 1, 1), UPPER_QUANTILE) / Z) ** 2
            effects = np.fmax(1, np.fmin(seen, ratio(mm, n)))
        return list(np.split(effects, [self.tally.count.shape[1], -1], axis=1))
