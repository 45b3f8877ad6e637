"""A site's side of an exact fit: its own part of the model, and the sums for a Newton step.

The site's coefficients are b + d, where b is shared and d is normal around 0 with the diagonal
covariance D. With g and H the gradient and information of its log-likelihood at the likeliest d,
that d is D g. So the site can eliminate it, and send g and M = (I + H D)^-1 H. With D = 0 those are
the sums of an ordinary logistic regression.
"""

from collections.abc import Iterator
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from lipfed_flwr.core.errors import RunError
from lipfed_flwr.core.schema import Schema
from lipfed_flwr.core.types import Floats, Indices, Weights
from lipfed_flwr.data.examples import Examples
from lipfed_flwr.methods.exact.terms import Terms
from lipfed_flwr.training.weights import BIAS, WEIGHT, Linear

VARIANCES = "variances"
"""In the model: those of the sites' intercepts, and of their slopes."""
SCALE = 2.0**12
"""A site sends its sums per row, times this, which centres them in a secure sum's range."""
TOLERANCE = 1e-8
"""A fit has converged once its squared step, in standard errors, is below this."""
_MAX_STEPS, _PEOPLE_IN_A_BATCH = 200, 1024


class Sums(NamedTuple):
    """They travel in the place of a site's update, as further entries of the model."""

    loss: Floats
    gradient: Floats
    information: Floats
    scatter: Floats
    """The gradient's covariance. It differs from the information where people have several rows."""
    of_variances: Floats
    """For the logarithm of each variance: its gradient, expected and observed information."""
    people: Floats
    """In round 1, at least how many people's value of each term is not 0, and is not 1."""


ENTRIES = (WEIGHT, BIAS, VARIANCES, *Sums._fields)


def empty_model(schema: Schema) -> Weights:
    shape = len(schema.labels) - 1, 1 + schema.width
    size = shape[0] * shape[1]
    shapes = (1,), (size,), (size, size), (size, size), (3, 2), (2, shape[1])
    sums = Sums(*(np.zeros(each) for each in shapes))
    return Linear.of(np.zeros(shape)).weights | {VARIANCES: np.zeros(2)} | sums._asdict()


class SiteFit:
    """Building one finds the site's own model, by Newton's method."""

    def __init__(self, model: Linear, examples: Examples) -> None:
        self._model, self._examples, shared = model, examples, model.coefficients
        self._is_slope = np.tile(np.arange(shared.shape[1]) > 0, len(shared))
        self._variances = variances = model.weights[VARIANCES][1 * self._is_slope]
        gradient = last = np.zeros(shared.size)
        self._loss = np.inf
        for _ in range(_MAX_STEPS):
            own = variances * gradient
            self._coefficients = shared + own.reshape(shared.shape)
            loss, slope, self._information = self._measured()
            if (loss := loss + own @ gradient / 2) > self._loss * (1 + 1e-12):
                gradient = (gradient + last) / 2  # the step was too long
                continue
            self._loss, last = loss, gradient
            gradient = self._eliminated(slope + self._information @ own)
            if (slope - last) @ (variances * gradient - own) < TOLERANCE:
                self._gradient = gradient
                self.own = Linear.of(shared + (variances * gradient).reshape(shared.shape))
                return
        raise RunError("its own part of the model does not converge. Choose the method regression.")

    def sums(self, terms: Terms | None) -> Sums:
        """With `terms` it also counts the people."""
        information = scatter = self._eliminated(self._information)
        if self._examples.people is not None:
            between_sites = self._information * self._variances @ self._information
            scatter = self._eliminated(self._eliminated(self._scatter() + between_sites).T)
        of_variances = np.zeros((3, 2))
        for kind, variance in enumerate(self._model.weights[VARIANCES]):
            at = self._is_slope == kind
            g, m = self._gradient[at] * variance**0.5, information[np.ix_(at, at)] * variance
            expected = np.square(m).sum() / 2
            of_variances[:, kind] = (g @ g - m.trace()) / 2, expected, g @ m @ g - expected
        people = self._people(terms) if terms else self._model.weights["people"]
        loss = np.array([self._loss])
        return Sums(loss, self._gradient, information, scatter, of_variances, people)

    def _eliminated(self, sums: Floats) -> Floats:
        if not self._variances.any():
            return sums
        return np.linalg.solve(np.eye(len(sums)) + self._information * self._variances, sums)

    def _measured(self) -> tuple[float, Floats, Floats]:
        """Return the loss, and the log-likelihood's gradient and information."""
        labels, width = self._coefficients.shape
        total, gradient = 0.0, np.zeros((labels, width))
        information = np.zeros((labels, width, labels, width))
        for rows in self._model.batches(self._examples):
            design, risks, residuals, loss = self._predicted(rows)
            total, gradient = total + loss, gradient + residuals @ design.T
            for a, b in combinations_with_replacement(range(labels), 2):
                rooted = design * np.sqrt(risks[a] * (1 - risks[a] if a == b else risks[b]))
                information[a, :, b] += rooted @ rooted.T * (1 if a == b else -1)
                information[b, :, a] = information[a, :, b]
        return total, gradient.ravel(), information.reshape(gradient.size, -1)

    def _predicted(self, rows: Indices) -> tuple[Floats, Floats, Floats, float]:
        """Return the rows' x, risks and residuals, with a column for each row, and their loss."""
        design = self._design(rows)
        logits = self._coefficients @ design
        top = logits.max(axis=0, initial=0)
        odds = np.exp(logits - top)
        risks = odds / (total := odds.sum(axis=0) + np.exp(-top))
        truth = self._examples.labels[rows] == np.arange(1, 1 + len(logits))[:, None]
        return design, risks, truth - risks, (np.log(total) + top).sum() - (logits * truth).sum()

    def _design(self, rows: Indices) -> Floats:
        design = np.ones((self._coefficients.shape[1], len(rows)))
        design[1:] = self._examples.features(rows, None).T
        return design

    def _scatter(self) -> Floats:
        """Add up the squares of each person's own gradient, as for a sandwich estimate."""
        scatter = np.zeros_like(self._information)
        for rows, firsts in self._whole_people():
            design, _, residuals, _ = self._predicted(rows)
            by_row = (residuals[:, None] * design).reshape(len(scatter), -1)
            scatter += (by_person := np.add.reduceat(by_row, firsts, axis=1)) @ by_person.T
        return scatter

    def _whole_people(self) -> Iterator[tuple[Indices, Indices]]:
        """Yield batches of rows, each with the places where its people start."""
        people = np.asarray(self._examples.people)
        order = np.argsort(people, kind="stable")
        firsts = np.unique(people[order], return_index=True)[1]
        for rows in np.split(order, firsts[::_PEOPLE_IN_A_BATCH][1:]):
            yield rows, np.unique(people[rows], return_index=True)[1]

    def _people(self, terms: Terms) -> Floats:
        """A person's rows count as one between them."""
        people, total = self._examples.people, np.zeros((2, len(terms.names)))
        shares = np.ones(len(self._examples)) if people is None else 1 / np.bincount(people)[people]
        for rows in self._model.batches(self._examples):
            total += terms.differ_from_0_and_1(self._design(rows)) @ shares[rows]
        return total
