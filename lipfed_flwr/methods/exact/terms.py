"""The terms of a regression's equation, and how they are made of a table's features."""

import re

import numpy as np

from lipfed_flwr.core.schema import CategoryColumn, Schema
from lipfed_flwr.core.types import Floats, Marks
from lipfed_flwr.data.names import natural_order
from lipfed_flwr.data.tables.encoding import MIN_INDICATOR_STD

INTERCEPT, _GAP = "(intercept)", "(missing)"


class Terms:
    """A number is a term, and so is each value of a category but the first.

    With x = (1, features), the terms are x @ `basis`. Like the features they are standardised, so
    in the user's units they are x @ `basis` * `scales` + `centres`.
    """

    def __init__(self, schema: Schema) -> None:
        size = 1 + schema.width
        self.names, self.basis = [INTERCEPT], np.eye(size)
        self.centres, self.scales = np.zeros(size), np.ones(size)
        self.compared_with: dict[str, str] = {}
        # The features have all the numbers first.
        for name, rule in sorted(schema.columns.items(), key=lambda c: c[1].type == "category"):
            if not isinstance(rule, CategoryColumn):
                self.centres[len(self.names)], self.scales[len(self.names)] = rule.mean, rule.std
                self.names += [name, f"{name}={_GAP}"][: rule.width]
            elif rule.width:
                self._add_category(name, rule)

    def _add_category(self, name: str, rule: CategoryColumn) -> None:
        """The first value's place goes to the rows whose value the schema does not list."""
        places, shares = len(self.names) + np.arange(rule.width), np.array(rule.shares or 0.0)
        spreads = np.sqrt(shares * (1 - shares)).clip(MIN_INDICATOR_STD) if rule.shares else 1
        first = rule.values.index(_first_value(rule.values))
        self.compared_with[name] = rule.values[first]
        self.basis[places, places], self.centres[places] = spreads, shares
        self.basis[places, places[first]] = -spreads
        self.centres[places[first]] = 1 - shares.sum()
        self.names += [f"{name}={value or _GAP}" for value in rule.values]
        self.names[places[first]] = f"{name}=(other)"

    def differ_from_0_and_1(self, design: Floats) -> Marks:
        """Return marks by value, term and row. `design` has a row's x in each column."""
        standardised, values = self.basis.T @ design, ([[0], [1]] - self.centres) / self.scales
        return np.abs(standardised - values[:, :, None]) > 1e-3

    def to_users_units(self) -> Floats:
        """Return the matrix that does that to the terms' coefficients."""
        matrix = np.diag(1 / self.scales)
        matrix[0] -= self.centres / self.scales
        return matrix


def _first_value(values: list[str]) -> str:
    """Return the value that the others are compared with: a schema file's first, or the lowest."""
    named = [value for value in values if value] or values
    if named != sorted(named, key=natural_order):
        return named[0]
    # That order has a grade such as 1/2 after all plain numbers.
    return min(named, key=lambda value: natural_order(re.sub(r"(?<=\d)[^\d.].*", "", value)))


def independent(products: Floats, candidates: Marks) -> Marks:
    """Mark the candidates that do not follow from those before them, by a Cholesky factor."""
    factor, least = np.zeros_like(products), 1e-8 * products.diagonal() + 1e-10 * products[0, 0]
    for at in np.flatnonzero(candidates):
        rest = products[at:, at] - factor[at:, :at] @ factor[at, :at]
        if rest[0] > least[at]:
            factor[at:, at] = rest / np.sqrt(rest[0])
    return factor.diagonal() > 0
